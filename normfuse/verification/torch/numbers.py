"""Following a size or a value that has left its tensor, to the tests that Python code makes on it."""

import inspect
import operator
import sys
from collections.abc import Callable
from types import FrameType, ModuleType
from typing import Any

import torch

from normfuse import torch_internals

OnTest = Callable[[float, float], float]
"""A callback that gets a watched number and its bound, and returns the number to use in the comparison."""

_COMPARISONS = ("lt", "le", "gt", "ge", "eq", "ne")
_ARITHMETIC = ("add", "sub", "mul", "truediv", "floordiv", "pow")
_LONGEST_ATTRIBUTE_PATH = 2
_NOT_THE_MODEL = sys.stdlib_module_names | {"normfuse", "numpy", "torch"}


class _Watched:
    """A number that reports each comparison with a plain number, as do the numbers computed from it."""

    on_test: OnTest

    def __reduce__(self) -> tuple[Any, ...]:
        return type(_plain(self)), (_plain(self),)


def _comparison(name: str) -> Callable[[Any, Any], Any]:
    def compare(self: Any, other: Any) -> Any:
        number = _plain(self)
        if type(other) in (int, float) and _is_the_model(sys._getframe(1)):
            number = self.on_test(number, other)
        return getattr(operator, name)(number, _plain(other))

    return compare


def _arithmetic(name: str, *, is_reflected: bool = False) -> Callable[..., Any]:
    def compute(self: Any, *others: Any) -> Any:
        operands = [_plain(each) for each in (self, *others)]
        return watched(getattr(operator, name)(*operands[:: -1 if is_reflected else 1]), self.on_test)

    return compute


_METHODS = (
    {f"__{name}__": _comparison(name) for name in _COMPARISONS}
    | {f"__{name}__": _arithmetic(name) for name in (*_ARITHMETIC, "abs", "neg")}
    | {f"__r{name}__": _arithmetic(name, is_reflected=True) for name in _ARITHMETIC}
)
_WATCHED_TYPES: dict[type, type] = {
    kind: type(kind.__name__, (_Watched, kind), {**_METHODS, "__hash__": kind.__hash__})
    for kind in (int, float)
}


def watched(value: Any, on_test: OnTest) -> Any:
    """Wrap a number, or each number of a shape or a list, so that its comparisons call `on_test`."""
    if type(value) in (torch.Size, list):
        return type(value)([watched(each, on_test) for each in value])
    if type(value) not in _WATCHED_TYPES:
        return value
    number = _WATCHED_TYPES[type(value)](value)
    number.on_test = on_test
    return number


def unwatched(tree: Any) -> Any:
    return torch_internals.pytree.tree_map(_plain, tree)


def _plain(value: Any) -> Any:
    if not isinstance(value, _Watched):
        return value
    return int.__int__(value) if isinstance(value, int) else float.__float__(value)  # type: ignore[arg-type]


def numbers_named_by_caller() -> set[float]:
    """The constants of the model's calling function, and the numbers in its variables and attributes.

    The results of `len`, `int`, `float` and NumPy cannot be watched, and may be compared with any of them.
    """
    if (frame := _caller()) is None:
        return set()
    code = frame.f_code
    values: list[Any] = [*frame.f_locals.values(), *(frame.f_globals.get(name) for name in code.co_names)]
    holders = values
    for _ in range(_LONGEST_ATTRIBUTE_PATH):
        objects = (each for each in holders if not isinstance(each, ModuleType | torch.Tensor | None))
        holders = [inspect.getattr_static(each, name, None) for each in objects for name in code.co_names]
        values += holders
    return {each for each in (*code.co_consts, *values) if type(each) in (int, float)}


def caller_name() -> str:
    frame = _caller()
    return "Python code" if frame is None else f"{frame.f_code.co_qualname}, line {frame.f_lineno}"


def _caller() -> FrameType | None:
    """The innermost frame of the model's own code, within the call that is being watched."""
    frame = inspect.currentframe()
    while frame is not None and not _is_the_model(frame):
        if frame.f_globals.get("__name__") == "normfuse.verification.torch.runner":
            return None
        frame = frame.f_back
    return frame


def _is_the_model(frame: FrameType) -> bool:
    """True if a frame runs the model's own code. Code without a module is torch's generated input checks."""
    return str(frame.f_globals.get("__name__", "torch")).partition(".")[0] not in _NOT_THE_MODEL
