"""Following, through one eager call, what each tensor was computed from."""

import weakref
from collections.abc import Callable, Hashable, Iterator
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from normfuse.frontends.torch import trees
from normfuse.verification.running.thresholds import Origins

_TO_PYTHON = frozenset(
    {"__array__", "__bool__", "__float__", "__index__", "__int__", "item", "numpy", "tolist"}
)


class OriginMode(TorchFunctionMode):
    """Propagates marks through torch calls, so that a result has the marks of all its operands."""

    def __init__(self) -> None:
        super().__init__()
        self._marks: dict[int, tuple[weakref.ref[torch.Tensor], Origins]] = {}
        self.escaped: set[Hashable] = set()
        """The marks that went where they cannot be followed: into Python, or into shared memory."""

    def mark(self, value: Any, origins: Origins) -> None:
        for tensor in _tensors(value):
            self._marks[id(tensor)] = weakref.ref(tensor), origins | self.origins(tensor)

    def origins(self, value: Any) -> Origins:
        found = ((self._marks[id(each)], each) for each in _tensors(value) if id(each) in self._marks)
        return frozenset().union(*(origins for (known, origins), tensor in found if known() is tensor))

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        name, kwargs = getattr(func, "__name__", "").partition(".")[0], kwargs or {}
        op, operands = name.strip("_"), [*args, *kwargs.values()]
        result = func(*args, **kwargs)
        written = operands[:1] if op == "setitem" else []
        is_in_place = written or "out" in kwargs or name == f"{op}_" or name.startswith("__i")
        if is_in_place or name in _TO_PYTHON:
            self.escaped |= self.origins(operands)
        self.mark([result, *written], self.result_origins(op, operands, result))
        return result

    def result_origins(self, op: str, operands: list[Any], result: Any) -> Origins:
        return self.origins(operands)


def _tensors(value: Any) -> Iterator[torch.Tensor]:
    return (item for item in trees.items(value) if isinstance(item, torch.Tensor))
