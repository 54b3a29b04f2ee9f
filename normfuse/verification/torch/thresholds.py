"""The thresholds that one eager call meets. A traced graph has lost branches and slices that cut nothing."""

import math
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import Any

import numpy as np
import torch

from normfuse.verification.running.thresholds import Origins, Thresholds
from normfuse.verification.torch.numbers import (
    caller_name,
    numbers_named_by_caller,
    unwatched,
    watched,
)
from normfuse.verification.torch.origins import OriginMode
from normfuse.verification.torch.tensors import to_array

_SIZES = frozenset({"numel", "shape", "size"})
_TO_PYTHON = _SIZES | {"__array__", "__float__", "__int__", "__len__", "item", "numpy", "tolist"}


class ThresholdMode(OriginMode):
    def __init__(self, overrides: Mapping[float, float]) -> None:
        """Watch for threshold tests.

        `overrides` maps a bound to the number that Python code tests against it.
        """
        super().__init__()
        self._overrides = overrides
        self.found = Thresholds()
        self.operators: list[str] = []

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        plain_args, plain_kwargs = unwatched((args, kwargs))
        result = super().__torch_function__(func, types, plain_args, plain_kwargs)
        # A property comes as the `__get__` of its descriptor.
        if (name := getattr(func, "__name__", "")) == "__get__":
            name = getattr(getattr(func, "__self__", None), "__name__", "")
        if name not in _TO_PYTHON or not (origins := self.origins(args[0])):
            return result
        if name in _SIZES:
            return watched(result, self._note_size_test)
        if name in ("item", "tolist"):
            return watched(result, partial(self._note_value_test, origins))
        note = self._note_size_test if name == "__len__" else partial(self._note_value_test, origins)
        for bound in numbers_named_by_caller():
            number = note(result, bound)
            if bound in self._overrides:
                return (
                    np.full_like(result, number) if isinstance(result, np.ndarray) else type(result)(number)
                )
        return result

    def _note_size_test(self, size: float, bound: float) -> float:
        self.found.note_size_test(caller_name(), int(size), bound, is_in_python=True)
        return self._overrides.get(bound, size)

    def _note_value_test(self, origins: Origins, value: Any, bound: float) -> Any:
        self.found.note_value_test(caller_name(), origins, bound, [bool(np.any(value > bound))])
        return self._overrides.get(bound, value)

    def result_origins(self, op: str, operands: list[Any], result: Any) -> Origins:
        self.operators.append(op)
        for size, start, end in _slices(op, operands):
            if all(isinstance(each, int | None) for each in (start, end)):
                origins = self.origins(operands[0])
                self.found.note_slice("slice", size, start or 0, math.inf if end is None else end, origins)
                if not origins and end is not None:
                    self.found.note_table(caller_name(), size, int(unwatched(end)), origins)
        for table, axis, indices in _lookups(op, operands):
            if not self.origins(table):
                self.found.note_lookup(
                    caller_name(), table.shape[axis], to_array(indices), self.origins(indices)
                )
        if op in ("max", "min"):  # A plain number there is an axis.
            operands = [each for each in operands if isinstance(each, torch.Tensor)]
        return self.found.note(op, op, [(each, self.origins(each)) for each in operands], result, to_array)


def _lookups(op: str, operands: list[Any]) -> Iterator[tuple[torch.Tensor, int, Any]]:
    """Yield the table, the indexed axis and the indices of each lookup in an operator."""
    if op == "embedding":  # The function and the operator take the two in opposite orders.
        indices, table = sorted(operands[:2], key=torch.is_floating_point)
        yield table, 0, indices
    elif op == "index_select" and len(operands) == 3 and isinstance(operands[1], int):
        yield operands[0], operands[1], operands[2]
    elif op in ("getitem", "index"):
        table, index = operands[:2]
        for axis, each in _indexed_axes(table, index):
            if isinstance(each, torch.Tensor):
                yield table, axis, each


def _slices(op: str, operands: list[Any]) -> Iterator[tuple[int, Any, Any]]:
    """Yield the size, the start and the end of each axis that an operator slices."""
    if op == "slice" and len(operands) > 3:
        tensor, axis, start, end, *_ = operands
        yield tensor.shape[axis], start, end
    elif op == "getitem":
        tensor, index = operands
        for axis, each in _indexed_axes(tensor, index):
            if isinstance(each, slice):
                yield tensor.shape[axis], each.start, each.stop


def _indexed_axes(tensor: torch.Tensor, index: Any) -> Iterator[tuple[int, Any]]:
    items = [each for each in (index if isinstance(index, tuple | list) else [index]) if each is not None]
    skipped = 0
    for position, item in enumerate(items):
        if item is Ellipsis:
            skipped = tensor.ndim - len(items)
        elif position + skipped < tensor.ndim:
            yield position + skipped, item
