"""Nested arguments and results, taken apart into their tensors and a template for the rest."""

import copy
from collections.abc import Iterator
from dataclasses import dataclass, fields, is_dataclass
from enum import Enum
from numbers import Number
from pathlib import PurePath
from types import EllipsisType, ModuleType, NoneType
from typing import Any

import numpy as np
import torch
from torch.utils import _pytree as pytree

from normfuse.errors import NormfuseError

MAX_DEPTH = 32
LEAVES = (torch.Tensor, torch.SymInt, torch.SymFloat, torch.SymBool)
_PLAIN = (
    *(NoneType, EllipsisType, Number, str, bytes, range, slice, Enum, type, PurePath, np.generic, np.ndarray),
    *(torch.dtype, torch.device, torch.layout, torch.memory_format),
)


@dataclass(frozen=True)
class Leaf:
    """A value that the graph takes or computes."""

    index: int


@dataclass(frozen=True)
class Fixed:
    """A value that is the same in every call."""

    value: Any


@dataclass(frozen=True)
class Branch:
    """A container, or an object such as a key-value cache. `context` holds its keys."""

    kind: type
    context: Any
    children: tuple["Template", ...]


Template = Leaf | Fixed | Branch


def split(value: Any) -> tuple[list[Any], Any] | None:
    """The children and context of a container or an ordinary object. None for anything else."""
    kind = type(value)
    if kind in pytree.SUPPORTED_NODES:
        return pytree.SUPPORTED_NODES[kind].flatten_fn(value)
    if isinstance(value, tuple):
        return list(value), None
    if callable(value) or isinstance(value, LEAVES + _PLAIN):
        return None
    if isinstance(value, dict | list):
        contents = dict(value) if isinstance(value, dict) else list(value)
        attributes = getattr(value, "__dict__", {})
        return [contents, *attributes.values()], list(attributes)
    if hasattr(value, "__dict__") and not isinstance(value, ModuleType):
        return list(vars(value).values()), list(vars(value))
    if is_dataclass(value):
        names = [field.name for field in fields(value)]
        return [getattr(value, name) for name in names], names
    return None


def join(kind: Any, context: Any, children: list[Any]) -> Any:
    """The inverse of `split`."""
    if kind in pytree.SUPPORTED_NODES:
        return pytree.SUPPORTED_NODES[kind].unflatten_fn(children, context)
    if issubclass(kind, tuple):
        return kind(*children) if hasattr(kind, "_fields") else kind(children)
    value = kind.__new__(kind)
    if isinstance(value, dict):
        for key, item in children.pop(0).items():
            value[key] = item
    elif isinstance(value, list):
        value.extend(children.pop(0))
    for name, child in zip(context, children, strict=True):
        object.__setattr__(value, name, child)
    return value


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


def unflatten(leaves: Any, template: Template) -> Any:
    if isinstance(template, Branch):
        return join(
            template.kind, template.context, [unflatten(leaves, child) for child in template.children]
        )
    return leaves[template.index] if isinstance(template, Leaf) else template.value


def clone(value: Any) -> Any:
    """`value` with fresh containers, and fresh tensors that carry no autograd history."""
    leaves, template = flatten(value)
    return unflatten([leaf.detach().clone() for leaf in leaves], template)


def same(a: Any, b: Any) -> bool:
    """Whether two fixed values are interchangeable: 1, 1.0 and True are not."""
    if a is b or type(a) is not type(b):
        return a is b
    if isinstance(a, np.ndarray | np.generic):
        return a.dtype == b.dtype and np.array_equal(a, b)
    return (a == b) is True


def is_plain(value: Any) -> bool:
    """Whether a value that `split` cannot open is sure to hide no tensor and no module."""
    return isinstance(value, _PLAIN) or (isinstance(value, set | frozenset) and all(map(is_plain, value)))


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


def keys(children: Any, context: Any) -> Any:
    return context if isinstance(context, list) and len(context) == len(children) else range(len(children))


def items(value: Any) -> list[Any]:
    return [item for _, item in walk(value)]


def snapshot(value: Any) -> dict[tuple[Any, ...], "_Identity"]:
    """Equal to a later snapshot unless something in `value` was added, removed or replaced."""
    return {path: _Identity(item) for path, item in walk(value)}


@dataclass(frozen=True, eq=False)
class _Identity:
    item: Any

    def __eq__(self, other: Any) -> bool:
        return self.item is other.item or (is_plain(self.item) and same(self.item, other.item))
