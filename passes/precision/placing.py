"""Give every operator the exponents at which it reads and writes, so that its law holds.

Constants take up what they can of the distance to the region's exponent. An operand that is wanted at
another exponent than it has is multiplied, which is a *step*. Where neither helps, the operator is float32.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field

from normfuse.passes.ir.graph import Value
from normfuse.passes.precision.laws import Factor, Slot
from normfuse.passes.precision.operations import Operation, Operations, WideReason
from normfuse.passes.precision.regions import Regions
from normfuse.passes.precision.windows import ANY, SPARE_BITS, Exponents, Windows, common


@dataclass
class Placement:
    wide: dict[Operation, WideReason]
    exponents: dict[Value, int] = field(default_factory=dict)
    """Of the outputs of operators. Any that is missing is 0."""
    reads: dict[Operation, dict[Slot, int]] = field(default_factory=dict)
    """The exponent at which each operator takes each operand. Any that is missing is 0."""


def place(
    operations: Operations, windows: Windows, regions: Regions, wide: Mapping[Operation, WideReason]
) -> Placement:
    placement = Placement(dict(wide))
    for operation in operations.in_order:
        if operation in wide or not _Fitting(operation, placement, regions, windows).place():
            placement.wide[operation] = wide.get(operation) or _why_unfit(operation, windows)
            is_placed = _Fitting(operation, placement, regions, None).place()
            assert is_placed
    return placement


def _why_unfit(operation: Operation, windows: Windows) -> WideReason:
    extents = [windows.extent(value) for value in (*operation.operands.values(), *operation.outputs)]
    if any(extent and extent.is_bound for extent in extents):
        return WideReason.BOUND
    return WideReason.RANGE if all(extents) else WideReason.UNMEASURED


class _Fitting:
    def __init__(
        self, operation: Operation, placement: Placement, regions: Regions, windows: Windows | None
    ) -> None:
        """With no `windows` the operator is float32, and any exponent fits."""
        self._operation, self._placement, self._windows = operation, placement, windows
        self._factors = operation.law.factors
        self._region = regions.window(operation.results[0]) if operation.results else ANY
        self._allowed = {factor: self._window(factor.slots) for factor in self._factors}
        if operation.passed:
            self._allowed[self._factors[0]] &= self._output_window(operation.passed)
        self._chosen = {factor: self._start(factor, regions) for factor in self._factors}

    def place(self) -> bool:
        operation = self._operation
        fits = self._output_window(operation.results) & self._window(operation.law.addends)
        if not (fits and all(self._allowed.values()) and 0 in self._window(operation.pinned)):
            return False
        if operation.results:
            goal = fits.nearest(self._region.best)
            weights = [factor for factor in self._factors if not self._present(factor)]
            if self._windows or self._region != ANY:
                self._approach(goal, weights)
            # The square in a norm is followed by its mean and its epsilon. One step should serve them all.
            is_power = self._windows and any(factor.power > 1 for factor in self._factors)
            has_room = self._total <= goal + SPARE_BITS and self._total in self._region
            if self._total not in fits or (is_power and not has_room):
                self._approach(goal, [factor for factor in self._factors if factor not in weights])
            if self._total not in fits:
                return False
        if self._total % 1:
            return False
        total = int(self._total)
        reads = {slot: self._chosen[factor] for factor in self._factors for slot in factor.slots}
        self._placement.reads[operation] = reads | dict.fromkeys(operation.law.addends, total)
        self._placement.exponents.update(dict.fromkeys(operation.results, total))
        for value in operation.passed:
            self._placement.exponents[value] = self._chosen[self._factors[0]]
        return True

    @property
    def _total(self) -> float:
        return sum(factor.power * exponent for factor, exponent in self._chosen.items())

    def _start(self, factor: Factor, regions: Regions) -> int:
        """An exponent that one of the operands has already, if that fits."""
        operation = self._operation
        guides = operation.results if operation.is_tie else operation.passed
        wanted = regions.window(guides[0]).best if guides else 0
        had = min(self._present(factor), key=lambda exponent: abs(exponent - wanted), default=0)
        return self._nearest(factor, had)

    def _approach(self, goal: int, factors: list[Factor]) -> None:
        """Move the factors in turn, the one with the largest values first."""
        for factor in sorted(factors, key=lambda each: self._allowed[each].high - self._chosen[each]):
            if factor.power:
                wanted = self._chosen[factor] + (goal - self._total) // factor.power
                self._chosen[factor] = self._nearest(factor, wanted)

    def _nearest(self, factor: Factor, exponent: float) -> int:
        """A root needs an even exponent."""
        allowed = self._allowed[factor]
        found = allowed.nearest(exponent)
        if factor.power * found % 1:
            return found - 1 if found - 1 in allowed else allowed.nearest(found + 1)
        return found

    def _present(self, factor: Factor) -> list[int]:
        """The exponents that the factor's run-time operands have."""
        values = (self._operation.operands[slot] for slot in factor.slots)
        return [self._placement.exponents.get(value, 0) for value in values if not value.is_constant]

    def _window(self, slots: tuple[Slot, ...] | list[Slot]) -> Exponents:
        windows = self._windows
        return common(windows.of_operand(self._operation, slot) for slot in slots) if windows else ANY

    def _output_window(self, values: tuple[Value, ...]) -> Exponents:
        return common(map(self._windows.of_output, values)) if self._windows else ANY
