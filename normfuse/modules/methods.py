"""A guard that Dynamo lacks: it would not notice a method that is patched or reloaded in a layer's class."""

from collections.abc import Collection, Iterable
from types import CodeType, FunctionType
from typing import Any

from torch import nn
from torch.nn.utils import parametrize

_PASSED_OVER = ("__call__", "__getattr__", "__getattribute__")
"""Methods that Dynamo skips when they are torch's own, so they never show in the traced code."""


class Methods:
    """The methods of some modules' classes that a trace went through, with tests that they are unchanged."""

    def __init__(self, modules: Iterable[nn.Module], traced: Collection[CodeType]) -> None:
        # Dynamo guards the class of a parametrized layer itself, and holding it would keep the layer alive.
        bases = {base for kind in set(map(type, modules)) for base in kind.__mro__}
        functions = {
            base: {
                n: f for n, value in vars(base).items() if (f := _function(value)) and f.__code__ in traced
            }
            for base in bases
            if not is_made_for_a_layer(base)
        }
        # Each name is also looked up on the subclasses, as one of them may override the method later.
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
