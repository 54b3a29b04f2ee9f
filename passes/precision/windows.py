"""The exponents at which a value neither overflows nor underflows float16."""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from normfuse.passes.ir.graph import Node, Value
from normfuse.passes.ir.shapes import elements
from normfuse.passes.precision.laws import Laws, is_lookup, is_sum
from normfuse.passes.precision.masks import Masks
from normfuse.passes.precision.ranges import Reach, TensorRange
from normfuse.passes.rounding import LARGEST

LEAST_HEADROOM, WANTED_HEADROOM = 4, 64
"""The required and the wanted factor between a measured peak and float16's maximum. Constants need none."""
HEADROOM_FOR_GUESSES = 1024
"""The headroom wanted when ranges come from generated inputs, which real ones may far exceed."""
_FREE_BITS = 8
"""The bits of headroom beyond the wanted amount that a region may get if it is rescaled anyway."""
SPARE_BITS = 2
"""The bits of headroom that may be given up for precision, or to save a multiplication."""

# How small a typical row may become. Float16 has all its bits down to 2**-14, and other rows may be smaller.
_SMALL_ACTIVATION, _SMALL_WEIGHT = 2.0**-8, 2.0**-11
_UNDERFLOWING, SMALLEST_HALF = 2.0**-13, 2.0**-24
# An addend that is over this many times smaller than its sum need not keep all its bits.
_NEGLIGIBLE = 16
# An epsilon is multiplied by the square of a factor, which beyond this exponent would leave float32.
_FARTHEST = 48
# A nonlinear function tells apart numbers of this size, however large the others are.
_ABSOLUTE = 1.0
_LARGEST_COPIED_TABLE = 1 << 16


@dataclass(frozen=True)
class Exponents:
    """A window of allowed exponents, from `low` to `high` inclusive."""

    low: int
    high: int
    precise: int
    """The lowest exponent at which rows that are smaller than the typical one keep all their bits too."""
    roomy: int
    """The highest exponent with the wanted headroom."""

    def __bool__(self) -> bool:
        return self.low <= self.high

    def __contains__(self, exponent: float) -> bool:
        return self.low <= exponent <= self.high

    def __and__(self, other: "Exponents") -> "Exponents":
        low, precise = max(self.low, other.low), max(self.precise, other.precise)
        return Exponents(low, min(self.high, other.high), precise, min(self.roomy, other.roomy))

    def nearest(self, exponent: float) -> int:
        return int(min(max(exponent, self.low), self.high))

    @property
    def is_pinned(self) -> bool:
        return self.low == self.high == 0

    @property
    def is_comfortable(self) -> bool:
        return self.precise <= self.high and bool(self)

    @property
    def best(self) -> int:
        """The preferred exponent: 0 if that has the wanted headroom, else the lowest that costs no accuracy.

        Overflow is worse than underflow, so precision gets only some of the room.
        """
        lowest = 0 if self.roomy >= 0 else self.roomy - _FREE_BITS
        return self.nearest(max(lowest, min(self.precise, self.high - SPARE_BITS)))


def between(low: int, high: int) -> Exponents:
    return Exponents(low, high, low, high)


ANY, PINNED, NONE = between(-2 * _FARTHEST, 2 * _FARTHEST), between(0, 0), between(1, 0)


def common(windows: Iterable[Exponents]) -> Exponents:
    found = ANY
    for window in windows:
        found &= window
    return found


class Windows:
    def __init__(self, laws: Laws, masks: Masks, measured: dict[str, TensorRange], headroom: int) -> None:
        """Derive the windows from `measured`, the range of each run-time value by name.

        The ranges of weights are added to `measured`, so that later compilations can reuse them.
        """
        self._laws, self._masks, self._measured, self._headroom = laws, masks, measured, headroom
        self._constants: dict[Value, TensorRange] = {}
        self._significance: dict[Value, float] = {}
        for node in reversed(laws.nodes):
            for value in laws[node].outputs:
                self._significance[value] = self._smallest_that_matters(value)

    def range_of(self, value: Value) -> TensorRange | None:
        if value.load is None:
            return self._measured.get(value.name)
        # Only a weight of the model has a name that is unique.
        known: dict[Any, TensorRange] = self._constants if value.origin is None else self._measured
        key = value if value.origin is None else f"weight {value.name}"
        if key not in known:
            known[key] = TensorRange.of(value.load())
        return known[key]

    def extent(self, value: Value, *, masked: bool = False) -> Reach | None:
        if (magnitude := self.range_of(value.source or value)) is None:
            return None
        return magnitude.unmasked if masked else magnitude.whole

    def peak(self, value: Value) -> float:
        """The largest magnitude that is no mask and no bound, or 0 if the value was not measured."""
        extent = self.extent(value, masked=value in self._masks.scores)
        return extent.peak if extent and not extent.is_bound else 0.0

    def of_output(self, value: Value) -> Exponents:
        if value in self._masks.scores:  # The number that stands for "masked" cannot be scaled.
            return self._window(self.extent(value, masked=True), math.inf) & PINNED
        return self._window(self.extent(value), self._significance[value])

    def of_operand(self, node: Node, value: Value) -> Exponents:
        if self._masks.is_held_by(value, node):
            return self._window(self.extent(value, masked=True), math.inf, is_constant=value.is_constant)
        window = self._window(
            self.extent(value), self._matters_to(node, value), is_constant=value.is_constant
        )
        if self.reads_shared_table(node):
            return window & PINNED or window  # A multiplication of the rows saves a copy of the table.
        return window & self.of_statistics(node) if value is node.x else window

    def of_statistics(self, node: Node) -> Exponents:
        """The exponents of a norm's input at which its square fits and its epsilon does not round to zero."""
        if not self._laws.support[node].rounds_statistics or not (extent := self.extent(node.x)):
            return ANY
        high = math.floor(math.log2(math.sqrt(LARGEST["float16"]) / LEAST_HEADROOM / (extent.peak or 1)))
        low = math.ceil(_exponent_for(extent.typical**2, _UNDERFLOWING) / 2)
        if eps := getattr(node.op, "eps", None):
            low = max(low, math.ceil(lowest_exponent(eps) / 2))
        return between(low, high)

    def reads_shared_table(self, node: Node) -> bool:
        is_large = is_lookup(node) and (elements(node.x.shape) or 0) > _LARGEST_COPIED_TABLE
        return is_large and len(self._laws.graph.readers(node.x)) > 1

    def _smallest_that_matters(self, value: Value) -> float:
        readers, size = self._laws.readers[value], self._typical(value)
        if value not in self._laws.graph.outputs:
            size = min((self._matters_to(reader, value) for reader in readers), default=size)
        if size and any(value in self._laws[reader].pinned for reader in readers):
            return min(size, _ABSOLUTE)
        return size

    def _matters_to(self, node: Node, value: Value) -> float:
        """The size of the numbers in an operand that the node has to see with all their bits."""
        law, own = self._laws[node], self._typical(value)
        if not law.results:
            return own
        wanted, size = self._significance[law.results[0]], self._typical(law.results[0])
        if value in law.addends or (is_sum(node) and value not in law.pinned):
            return max(own, wanted / _NEGLIGIBLE)
        if value in law.pinned or not size or any(power != 1 for power in law.powers):
            return own
        return own * max(wanted / size, 1)

    def _typical(self, value: Value) -> float:
        extent = self.extent(value, masked=value in self._masks.scores)
        return extent.typical if extent else 0.0

    def _window(self, extent: Reach | None, typical: float, *, is_constant: bool = False) -> Exponents:
        if extent is None or extent.is_bound:
            return NONE
        if not extent.peak:
            return between(-_FARTHEST, _FARTHEST if is_constant else 0)
        room = math.log2(LARGEST["float16"] / extent.peak)
        high, roomy = (
            min(math.floor(room - (0 if is_constant else math.log2(headroom))), _FARTHEST)
            for headroom in (LEAST_HEADROOM, self._headroom)
        )
        low = _exponent_for(typical, _UNDERFLOWING)
        precise = _exponent_for(typical, _SMALL_WEIGHT if is_constant else _SMALL_ACTIVATION)
        # A value that does not underflow at its original scale is not scaled up.
        return Exponents(low, high, min(precise, high, 0 if low <= 0 else high), roomy)


def lowest_exponent(epsilon: float) -> int:
    """The lowest exponent at which an epsilon does not round to zero, which would make a row of zeros NaN."""
    return _exponent_for(epsilon, SMALLEST_HALF)


def _exponent_for(typical: float, size: float) -> int:
    if not 0 < typical < math.inf:
        return -_FARTHEST
    return max(math.ceil(math.log2(size / typical)), -_FARTHEST)
