"""Computes several short statistics at once, one in each lane, so that they share one vector square root."""

from collections.abc import Callable

from normfuse.kernels.cpu.call import Call
from normfuse.kernels.cpu.loops import UNROLL, Array, first_lanes, loop, zeros
from normfuse.kernels.cpu.moments import CHAIN_LENGTH, Moments, Scaling, Scalings, Sums, recentred, unpacked
from normfuse.kernels.formula import Expr

AddItem = Callable[[Sums, Expr], None]
"""A callback that adds the elements of the row or group with the given index to the sums."""


class Batch:
    def __init__(self, call: Call, size: int, elements: Expr, most_elements: int, add: AddItem) -> None:
        """Allocate sums for up to `size` rows or groups of `elements` elements each."""
        self._call, self._elements, self._add = call, elements, add
        self._lanes = 1 << (size - 1).bit_length()
        self._dtype = "float32" if most_elements <= CHAIN_LENGTH**2 * UNROLL * call.width else "float64"
        self._sums = Array(self._dtype, size=self._lanes * call.width)
        self._sums.store(0, zeros(self._lanes * call.width, self._dtype))
        self.scalings = Scalings(call, self._lanes)

    def measure_one(self, slot: Expr, add: Callable[[Sums], None], pivot: Expr = None) -> None:
        sums = Sums(self._call.formula, self._call.width, self._dtype, pivot)
        add(sums)
        self._sums.store(slot * self._call.width, sums.packed())

    def measure(self, first: Expr, count: Expr, pivots: Array | None = None) -> None:
        with loop(0, count) as i:
            self.measure_one(i, lambda sums: self._add(sums, first + i), pivots and pivots.load(i))

    def finalize(self, first: Expr, count: Expr) -> None:
        """Turn the sums into `scalings`, measuring again if a mean is far from zero."""
        formula = self._call.formula

        def moments(pivots: Expr) -> Moments:
            packed = self._sums.load(0, self._lanes * self._call.width)
            return Moments.of(pivots, *unpacked(packed, self._lanes, formula), self._elements)

        def about(pivots: Expr) -> Moments:
            array = Array("float32", size=self._lanes)
            array.store(0, pivots)
            self.measure(first, count, array)
            return moments(pivots)

        found = moments(None)
        if formula.centred:
            mask = first_lanes(count, self._lanes) if self._lanes > 1 else None
            found = recentred(found, about, self._elements, mask)
        self.scalings.store(0, Scaling.of(found, formula))
