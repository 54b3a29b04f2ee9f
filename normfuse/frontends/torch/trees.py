"""Nested arguments and results, taken apart into their tensors and a template for the rest."""

import copy
from dataclasses import dataclass
from enum import Enum
from typing import Any

import numpy as np
import torch
from torch.utils import _pytree as pytree

from normfuse.errors import NormfuseError

MAX_DEPTH = 32
_LEAVES = (torch.Tensor, torch.SymInt, torch.SymFloat, torch.SymBool)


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
    if isinstance(value, tuple) and kind is not torch.Size and kind not in pytree.SUPPORTED_NODES:
        return list(value), None
    if kind in pytree.SUPPORTED_NODES:
        return pytree.SUPPORTED_NODES[kind].flatten_fn(value)
    if kind is torch.Size:
        return list(value), None
    if callable(value) or isinstance(value, (*_LEAVES, Enum)) or not hasattr(value, "__dict__"):
        return None
    if isinstance(value, dict | list):
        items = dict(value) if isinstance(value, dict) else list(value)
        return [items, *vars(value).values()], list(vars(value))
    return (list(vars(value).values()), list(vars(value))) if kind.__new__ is object.__new__ else None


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
    """The tensors and symbolic numbers in `value`, and what `unflatten` needs to put them back."""
    leaves: list[Any] = []

    def visit(item: Any, depth: int) -> Template:
        if depth > MAX_DEPTH:
            raise NormfuseError(
                f"A {type(value).__name__} refers to itself or is nested more than {MAX_DEPTH} deep; "
                "pass and return tensors in plain containers."
            )
        if isinstance(item, _LEAVES):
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
