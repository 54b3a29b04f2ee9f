"""Give every node the exponents at which it reads and writes, so that its law holds.

Constants take up what they can of the distance to the region's exponent. An operand that is wanted at
another exponent than it has is multiplied, which is a *step*. Where neither helps, the node is float32.
"""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field

from normfuse.passes.ir.graph import Node, Value
from normfuse.passes.precision.laws import Factor, Laws
from normfuse.passes.precision.regions import Regions
from normfuse.passes.precision.windows import ANY, SPARE_BITS, Exponents, Windows, common
from normfuse.passes.remarks import Float32Reason


@dataclass
class Placement:
    """The exponents and float32 nodes chosen for a graph. Any choice that obeys every law is exact."""

    in_float32: dict[Node, Float32Reason]
    exponents: dict[Value, int] = field(default_factory=dict)
    """The exponent at which each run-time value is produced. A missing value has the exponent 0."""
    reads: dict[Node, dict[Value, int]] = field(default_factory=dict)
    """The exponent at which each node reads each operand.

    A constant is stored scaled by that power of two.
    """

    def crosses(self, node: Node) -> bool:
        """Whether a node reads anything at another exponent than 0."""
        return any(self.reads.get(node, {}).values())

    def steps(self, laws: Laws) -> set[tuple[Value, int]]:
        """The run-time values that need a multiplication, each with the exponent that it leads to."""
        wanted = [(value, 0) for value in laws.graph.outputs]
        for node in laws.nodes:
            wanted += [(value, self.reads[node].get(value, 0)) for value in laws[node].run_time_operands]
        return {(value, exponent) for value, exponent in wanted if exponent != self.exponents.get(value, 0)}


def place(
    laws: Laws, windows: Windows, regions: Regions, in_float32: Mapping[Node, Float32Reason]
) -> Placement:
    placement = Placement(dict(in_float32))
    for node in laws.nodes:
        if node in in_float32 or not _Fitting(node, laws, placement, regions, windows).place():
            placement.in_float32[node] = in_float32.get(node) or _why_unfit(node, laws, windows)
            is_placed = _Fitting(node, laws, placement, regions, None).place()
            assert is_placed
    return placement


def _why_unfit(node: Node, laws: Laws, windows: Windows) -> Float32Reason:
    extents = [windows.extent(value) for value in (*laws[node].operands, *laws[node].outputs)]
    if any(extent and extent.is_bound for extent in extents):
        return Float32Reason.BOUND
    if not windows.of_statistics(node):
        return Float32Reason.STATISTICS
    return Float32Reason.RANGE if all(extents) else Float32Reason.UNMEASURED


class _Fitting:
    def __init__(
        self, node: Node, laws: Laws, placement: Placement, regions: Regions, windows: Windows | None
    ) -> None:
        """Prepare to choose a node's exponents.

        With no `windows` the node is float32, so any exponent fits.
        """
        self._node, self._placement, self._windows = node, placement, windows
        self._law = law = laws[node]
        self._region = regions.window(law.results[0]) if law.results else ANY
        self._allowed = {factor: self._window(factor.values) for factor in law.factors}
        if law.passed:
            self._allowed[law.factors[0]] &= self._output_window(law.passed)
        self._chosen = {factor: self._start(factor, regions) for factor in law.factors}

    def place(self) -> bool:
        law = self._law
        fits = self._output_window(law.results) & self._window(law.addends)
        if not (fits and all(self._allowed.values()) and 0 in self._window(law.pinned)):
            return False
        if law.results:
            goal = fits.nearest(self._region.best)
            if self._windows or self._region != ANY:
                self._approach(goal, [factor for factor in law.factors if not factor.run_time])
            # The square in a norm is followed by its mean and its epsilon. One step should serve them all.
            is_power = self._windows and any(power > 1 for power in law.powers)
            has_room = self._total <= goal + SPARE_BITS and self._total in self._region
            if self._total not in fits or (is_power and not has_room):
                self._approach(goal, [factor for factor in law.factors if factor.run_time])
            if self._total not in fits:
                return False
        if self._total % 1:
            return False
        total = int(self._total)
        reads = {value: self._chosen[factor] for factor in law.factors for value in factor.values}
        self._placement.reads[self._node] = reads | dict.fromkeys(law.addends, total)
        self._placement.exponents.update(dict.fromkeys(law.results, total))
        for value in law.passed:
            self._placement.exponents[value] = self._chosen[law.factors[0]]
        return True

    @property
    def _total(self) -> float:
        return sum(factor.power * exponent for factor, exponent in self._chosen.items())

    def _start(self, factor: Factor, regions: Regions) -> int:
        """A factor's first exponent: one that an operand already has, or the nearest one that fits."""
        guides = self._law.results if self._law.is_tie else self._law.passed
        wanted = regions.window(guides[0]).best if guides else 0
        present = (self._placement.exponents.get(value, 0) for value in factor.run_time)
        had = min(present, key=lambda exponent: abs(exponent - wanted), default=0)
        return self._nearest(factor, had)

    def _approach(self, goal: int, factors: list[Factor]) -> None:
        """Move the result's exponent toward `goal` by changing `factors`, least headroom first."""
        for factor in sorted(factors, key=lambda each: self._allowed[each].high - self._chosen[each]):
            if factor.power:
                wanted = self._chosen[factor] + (goal - self._total) // factor.power
                self._chosen[factor] = self._nearest(factor, wanted)

    def _nearest(self, factor: Factor, exponent: float) -> int:
        """The allowed exponent for `factor` that is nearest to `exponent`. Under a root it has to be even."""
        allowed = self._allowed[factor]
        found = allowed.nearest(exponent)
        if factor.power * found % 1:
            return found - 1 if found - 1 in allowed else allowed.nearest(found + 1)
        return found

    def _window(self, values: Iterable[Value]) -> Exponents:
        windows = self._windows
        return common(windows.of_operand(self._node, value) for value in values) if windows else ANY

    def _output_window(self, values: tuple[Value, ...]) -> Exponents:
        return common(map(self._windows.of_output, values)) if self._windows else ANY
