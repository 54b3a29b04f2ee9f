"""A guard that Dynamo lacks: it would not notice a method that is patched or reloaded in a layer's class."""

from collections.abc import Collection, Iterable
from types import CodeType, FunctionType
from typing import Any

from torch import nn
from torch.nn.utils import parametrize

_PASSED_OVER = ("__call__", "__getattr__", "__getattribute__")
"""Dynamo does not trace these where they are torch's own."""


class Methods:
    """Those in the classes of some modules that a graph has been traced through."""

    def __init__(self, modules: Iterable[nn.Module], traced: Collection[CodeType]) -> None:
        # Dynamo does guard the class that each parametrized layer gets. That would keep its layer alive.
        bases = {base for kind in set(map(type, modules)) for base in kind.__mro__}
        functions = {
            base: {
                n: f for n, value in vars(base).items() if (f := _function(value)) and f.__code__ in traced
            }
            for base in bases
            if not is_made_for_a_layer(base)
        }
        # By subclass too, which may come to override one.
        places = [
            (kind, name)
            for kind in functions
            for name in {*_PASSED_OVER, *(name for base in kind.__mro__ for name in functions.get(base, ()))}
            if issubclass(kind, nn.Module) or name in functions[kind]
        ]
        self._classes, self._names = [kind for kind, _ in places], [name for _, name in places]
        self._methods = list(map(getattr, self._classes, self._names))
        self._code = [(f, f.__code__) for named in functions.values() for f in named.values()]

    def are_in_place(self, _: object) -> bool:
        return list(map(getattr, self._classes, self._names)) == self._methods

    def have_their_code(self, _: object) -> bool:
        for function, code in self._code:  # noqa: SIM110  `all` takes twice as long.
            if function.__code__ is not code:
                return False
        return True


def is_made_for_a_layer(kind: type) -> bool:
    return kind.__module__ == parametrize.__name__ and kind is not parametrize.ParametrizationList


def _function(value: Any) -> FunctionType | None:
    if isinstance(value, property):
        value = value.fget
    elif isinstance(value, staticmethod | classmethod):
        value = value.__func__
    return value if isinstance(value, FunctionType) else None
