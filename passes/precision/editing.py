"""Carry a placement out in the frontend's own graph, by a few simple edits."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np

from normfuse.passes.ir.graph import Value
from normfuse.passes.precision.laws import Role, Slot
from normfuse.passes.precision.operations import WIDE, Operation, Operations
from normfuse.passes.precision.placing import Placement
from normfuse.passes.precision.windows import holds_mask
from normfuse.passes.rounding import LARGEST

# What a mask holds in place of float32's lowest number. A score that is added to it leaves it finite.
_MASKED = {"float16": -(2.0**15), "bfloat16": -(2.0**127)}
_LARGEST_STEP = 14
"""Its factor has to be a float16 number too."""


class Editor(Protocol):
    """An edit that makes a tensor returns the framework's object for it. `like` has the same shape."""

    def before(self, operation: Operation | None) -> None:
        """Put new nodes before this operator, or else at the end."""

    def constant(self, like: Value, load: Callable[[], np.ndarray], dtype: str) -> Any: ...

    def cast(self, x: Any, like: Value, dtype: str) -> Any: ...

    def multiply(self, x: Any, like: Value, factor: float) -> Any: ...

    def raise_finite(self, x: Any, like: Value, floor: float) -> Any:
        """max(x, floor), but minus infinity stays."""

    def repeat(self, operation: Operation, operands: Mapping[Slot, Any], dtype: str) -> Any:
        """A copy of an operator with one result."""

    def rewire(self, operation: Operation, operands: Mapping[Slot, Any], dtype: str) -> None:
        """Give an operator these operands in place of its own, and results of this type."""

    def set_epsilon(self, operation: Operation, epsilon: float) -> None: ...

    def mark_scaled(self, value: Value) -> None:
        """It no longer holds what its name stood for."""

    def replace_output(self, value: Value, new: Any) -> None: ...


@dataclass(frozen=True)
class _Form:
    exponent: int = 0
    dtype: str = WIDE
    is_mask: bool = False


def edit(editor: Editor, operations: Operations, placement: Placement, dtype: str) -> None:
    """`dtype` is that of the operators which are not wide. It is float32 to keep all types."""
    _Editing(editor, operations, placement, dtype).run()


class _Editing:
    def __init__(self, editor: Editor, operations: Operations, placement: Placement, dtype: str) -> None:
        self._editor, self._operations, self._placement, self._dtype = editor, operations, placement, dtype
        self._own: dict[Value, _Form] = {}
        self._made: dict[tuple[Value, _Form], Any] = {}

    def run(self) -> None:
        editor, placement = self._editor, self._placement
        for operation in self._operations.in_order:
            editor.before(operation)
            dtype = WIDE if operation in placement.wide else self._dtype
            reads = placement.reads.get(operation, {})
            operands = {}
            for slot, value in operation.operands.items():
                is_narrow = dtype != WIDE and slot not in operation.fixed
                is_mask = is_narrow and self._is_wide_mask(operation, slot)
                form = _Form(reads.get(slot, 0), dtype if is_narrow else WIDE, is_mask)
                if form != self._own.get(value, _Form()):
                    operands[slot] = self._get(value, form)
            editor.rewire(operation, operands, dtype)
            for factor in operation.law.factors:
                if shift := factor.epsilon_power * reads.get(factor.slots[0], 0):
                    editor.set_epsilon(operation, operation.epsilon * 2.0**shift)
            for value in operation.outputs:
                self._own[value] = _Form(placement.exponents.get(value, 0), dtype)
        editor.before(None)
        for value, form in self._own.items():
            if value in self._operations.graph.outputs and form != _Form():
                editor.replace_output(value, self._get(value, _Form()))
            elif form.exponent:
                editor.mark_scaled(value)

    def _is_wide_mask(self, operation: Operation, slot: Slot) -> bool:
        is_wide = self._own.get(operation.operands[slot], _Form()).dtype == WIDE
        return is_wide and holds_mask(self._operations, operation, slot)

    def _get(self, value: Value, form: _Form) -> Any:
        if (value, form) not in self._made:
            self._made[value, form] = (self._constant if value.is_constant else self._convert)(value, form)
        return self._made[value, form]

    def _constant(self, value: Value, form: _Form) -> Any:
        source = self._operations.producers.get(value)
        is_move = source is not None and source.law.role is Role.MOVE
        # A transposed weight stays a transpose, so that its other readers can share it. Arithmetic stays
        # in float32, where the runtime may round it otherwise than we would.
        if source and source.node.operands and (is_move or form.dtype == WIDE):
            factor = next((factor for factor in source.law.factors if factor.power == 1), None)
            if factor and len(source.node.outputs) == 1:
                slots = (*factor.slots, *source.law.addends)
                operands = {slot: self._get(source.operands[slot], form) for slot in slots}
                return self._editor.repeat(source, operands, form.dtype)
            if form.dtype == WIDE and not (is_move and source.operands):
                return self._convert(value, form)
        return self._editor.constant(value, _Scaled(value, form), form.dtype)

    def _convert(self, value: Value, form: _Form) -> Any:
        """A step is taken in the wider of the two types."""
        editor, x, own = self._editor, value.host, self._own.get(value, _Form())
        if own.dtype != form.dtype == WIDE:
            x = editor.cast(x, value, WIDE)
        distance = form.exponent - own.exponent
        while distance:
            step = min(max(distance, -_LARGEST_STEP), _LARGEST_STEP)
            x, distance = editor.multiply(x, value, 2.0**step), distance - step
        if form.is_mask:
            x = editor.raise_finite(x, value, _MASKED[form.dtype])
        return editor.cast(x, value, form.dtype) if own.dtype != form.dtype != WIDE else x


@dataclass(frozen=True)
class _Scaled:
    """Loads a constant in another form. Equal ones give equal arrays, so two graphs can share those."""

    value: Value
    form: _Form

    def __call__(self) -> np.ndarray:
        form = self.form
        assert self.value.load is not None
        array = np.ldexp(self.value.load(), form.exponent)
        if form.dtype == WIDE:
            return np.asarray(array)
        lowest, largest = _MASKED[form.dtype] if form.is_mask else -LARGEST[form.dtype], LARGEST[form.dtype]
        return np.where(np.isfinite(array), np.clip(array, lowest, largest), array)
