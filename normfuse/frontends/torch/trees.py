"""Nested arguments and results, taken apart into their tensors and a template for the rest."""

import copy
from collections.abc import Iterator
from typing import Any

from normfuse.errors import NormfuseError
from normfuse.formats.templates import LEAVES, Branch, Fixed, Leaf, Template, keys, split, unflatten

MAX_DEPTH = 32
ModuleCall = tuple[tuple[Any, ...], dict[str, Any]]


def flatten(value: Any) -> tuple[list[Any], Template]:
    """The tensors and symbolic numbers in `value`, and what `unflatten` needs to put them back.

    A `Fixed` in `value` is left as it is.
    """
    leaves: list[Any] = []

    def visit(item: Any, depth: int) -> Template:
        if depth > MAX_DEPTH:
            raise NormfuseError(
                f"A {type(value).__name__} refers to itself or is nested more than {MAX_DEPTH} deep; "
                "pass and return tensors in plain containers."
            )
        if isinstance(item, Fixed):
            return item
        if isinstance(item, LEAVES):
            leaves.append(item)
            return Leaf(len(leaves) - 1)
        if (parts := split(item)) is None:
            return Fixed(item)
        children, context = parts
        return Branch(type(item), copy.copy(context), tuple(visit(child, depth + 1) for child in children))

    return leaves, visit(value, 0)


def clone(value: Any) -> Any:
    """A copy of `value` with new containers, and cloned tensors that carry no autograd history."""
    leaves, template = flatten(value)
    return unflatten([leaf.detach().clone() for leaf in leaves], template)


def walk(value: Any) -> Iterator[tuple[tuple[Any, ...], Any]]:
    """Everything in `value` that `split` cannot open, with its path. Safe on cycles."""
    pending: list[tuple[tuple[Any, ...], Any]] = [((), value)]
    opened = {}  # Holds the containers too, so that no id is reused.
    while pending:
        path, item = pending.pop()
        if id(item) in opened:
            continue
        if (parts := split(item)) is None:
            yield path, item
        else:
            opened[id(item)] = item
            pending += [((*path, key), child) for key, child in zip(keys(*parts), parts[0], strict=True)]


def items(value: Any) -> list[Any]:
    return [item for _, item in walk(value)]
