"""What an expression may stand for while a module's code is read: a set of possibilities.

A possibility is one of the classes here, a tuple of such sets, or a module, function or constant itself.
"""

import inspect
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from types import BuiltinFunctionType, FunctionType, MethodType, ModuleType
from typing import Any

from torch import nn

Value = frozenset[Any]
ANY: Value = frozenset({...})
_LONGEST_RANGE = 40
"""The longest `range` that is unrolled. A longer one is likely to count channels, and not layers."""
_CONTAINERS = (nn.Sequential, nn.ModuleList, nn.ModuleDict)


@dataclass(frozen=True)
class Output:
    module: nn.Module


@dataclass(frozen=True)
class WeightRead:
    module: nn.Module


@dataclass(frozen=True)
class Within:
    """Stands for any one of `module.modules()`."""

    module: nn.Module


@dataclass(frozen=True)
class Chain:
    """An `nn.Sequential` that the code makes."""

    steps: tuple[Value, ...]


@dataclass(frozen=True)
class Super:
    module: nn.Module
    kind: type


def one(item: Any) -> Value:
    return frozenset({item})


def either(values: Iterable[Value]) -> Value:
    return frozenset().union(*values)


def only(value: Value) -> Any:
    return next(iter(value)) if len(value) == 1 else ...


def of(item: Any) -> Value:
    """The abstract value of an attribute or a global. A flag or a None is unknown, as it may be set later."""
    if isinstance(item, list | tuple) and all(isinstance(each, nn.Module | str) for each in item):
        return one(tuple(map(of, item)))
    kinds = (nn.Module, str, type, FunctionType, BuiltinFunctionType, MethodType, ModuleType)
    return one(item) if isinstance(item, kinds) or type(item) is int else ANY


def some_of(value: Value) -> Value:
    """A sequence of unknown length."""
    return frozenset({(), (value,)})


def elements(item: Any) -> tuple[Value, ...] | None:
    """The values that a loop over `item` gives, or None if they are unknown."""
    if isinstance(item, _CONTAINERS):
        return tuple(map(of, item))
    return item.steps if isinstance(item, Chain) else item if isinstance(item, tuple) else None


def leaves(value: Value) -> Iterator[Any]:
    """The possibilities in `value` and in its nested sequences, other than those sequences."""
    while value:
        nested = {item for item in value if isinstance(item, tuple | Chain)}
        yield from value - nested
        value = either(each for item in nested for each in elements(item) or ())


def holds_modules(value: Value) -> bool:
    return any(
        isinstance(each.__self__ if inspect.ismethod(each) else each, nn.Module) for each in leaves(value)
    )


def is_container(module: nn.Module) -> bool:
    """True for a module whose children generic code can reach, such as a `Sequential` or a `ModuleList`."""
    return isinstance(module, _CONTAINERS) or type(module).forward is nn.Module.forward


def builtin(function: Any, args: list[Value]) -> Value | None:
    """The result of a function that only arranges its arguments, if it is known."""
    known = [only(each) for each in args]
    if function is range and known and all(type(each) is int for each in known):
        return one(tuple(map(one, range(*known)))) if len(range(*known)) <= _LONGEST_RANGE else None
    rows = [row for row in map(elements, known) if row is not None]
    if function is nn.Sequential:
        return one(Chain(tuple(args)))
    if not rows or len(rows) != len(args):
        return None
    if function is zip:
        return one(tuple(map(one, zip(*rows, strict=False))))
    if function is enumerate:
        return one(tuple(one((one(index), each)) for index, each in enumerate(rows[0])))
    if function is list or function is tuple or function is reversed:
        return one(rows[0][::-1] if function is reversed else rows[0])
    return one(len(rows[0])) if function is len else None
