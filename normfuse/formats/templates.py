"""The structure of nested arguments and results, as version 1 of the saved module stores it."""

from dataclasses import dataclass, fields, is_dataclass
from enum import Enum
from numbers import Number
from pathlib import PurePath
from types import EllipsisType, ModuleType, NoneType
from typing import Any

import numpy as np
import torch

from normfuse import torch_internals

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
    if kind in torch_internals.pytree.SUPPORTED_NODES:
        return torch_internals.pytree.SUPPORTED_NODES[kind].flatten_fn(value)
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
    if kind in torch_internals.pytree.SUPPORTED_NODES:
        return torch_internals.pytree.SUPPORTED_NODES[kind].unflatten_fn(children, context)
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


def unflatten(leaves: Any, template: Template) -> Any:
    if isinstance(template, Branch):
        return join(
            template.kind, template.context, [unflatten(leaves, child) for child in template.children]
        )
    return leaves[template.index] if isinstance(template, Leaf) else template.value


def same(a: Any, b: Any) -> bool:
    """Whether two fixed values are interchangeable: 1, 1.0 and True are not."""
    if a is b or type(a) is not type(b):
        return a is b
    if isinstance(a, np.ndarray | np.generic):
        return a.dtype == b.dtype and np.array_equal(a, b)
    return (a == b) is True


def keys(children: Any, context: Any) -> Any:
    return context if isinstance(context, list) and len(context) == len(children) else range(len(children))
