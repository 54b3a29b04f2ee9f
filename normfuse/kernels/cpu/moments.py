"""Means and variances that stay accurate at any length and any offset.

Sums are taken of the distances d from a pivot. The variance mean(d^2) - mean(d)^2 cancels only if the pivot
is far from the mean, so each method here makes sure that it is near.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

from tvm.script.ir_builder import tirx as T

from normfuse.kernels.cpu.call import Call, Line
from normfuse.kernels.cpu.loops import (
    Array,
    Variable,
    index,
    lane_sum,
    last_lanes,
    loop,
    quotient,
    smaller,
    tree_sum,
    when,
    zeros,
)
from normfuse.kernels.formula import Arithmetic, Expr, cast, lanes, splat

_CHAINS = 4
"""Independent float32 sums, which hide the latency of an addition."""
_CHAIN_LENGTH = 16
"""The most terms in a float32 sum. After an outlier, a longer one loses the small terms."""
_LINES_AT_ONCE = 8
_RECENTRINGS = 2
"""The first finds the mean up to rounding, and the second makes a constant row exactly zero."""


@dataclass(frozen=True)
class Moments:
    """Scalars or vectors. The mean is left as a sum, which holds more bits than one float32."""

    pivot: Expr
    offset: Expr
    variance: Expr


@dataclass(frozen=True)
class Scaling:
    """normalize(v) = (v - pivot) * factor + addend, in float32."""

    pivot: Expr
    factor: Expr
    addend: Expr

    @staticmethod
    def of(moments: Moments, formula: Arithmetic) -> "Scaling":
        variance, zero = cast(moments.variance, "float32"), zeros(lanes(moments.variance))
        factor = formula.inverse_root(T.Select(variance < zero, zero, variance))
        return Scaling(moments.pivot, factor, T.Bind((zero - cast(moments.offset, "float32")) * factor))

    def apply(self, value: Expr, formula: Arithmetic) -> Expr:
        pivot, factor, addend = (splat(v, lanes(value)) for v in (self.pivot, self.factor, self.addend))
        return (value - pivot) * factor + addend if formula.centred else value * factor


class Scalings:
    """An array of `Scaling`, on the stack."""

    def __init__(self, size: int) -> None:
        self._arrays = [Array("float32", size=size) for _ in range(3)]

    def load(self, at: Expr, width: int = 1) -> Scaling:
        return Scaling(*(array.load(at, width) for array in self._arrays))

    def store(self, at: Expr, scaling: Scaling) -> None:
        for array, value in zip(self._arrays, (scaling.pivot, scaling.factor, scaling.addend), strict=True):
            array.store(at, value)


@dataclass(frozen=True)
class Patch:
    """A rectangle of one sample's block, read in vectors of `width`."""

    call: Call
    sample: Expr
    first_line: Expr
    lines: Expr
    start: Expr
    length: Expr
    width: int

    def line(self, offset: Expr) -> Line:
        return Line(self.call, self.sample, self.first_line + offset)


def overall(patch: Patch) -> Moments:
    """The moments of a whole patch. Most data is near enough to zero that one pass over it is enough."""
    first = _about(patch, None)
    if not patch.call.formula.centred:
        return first
    pivot, offset, variance = map(Variable, (first.pivot, first.offset, first.variance))
    with loop(0, _RECENTRINGS):
        distance, spread = offset.get(), variance.get()
        with when(T.And(distance * distance * 4 <= spread, spread < math.inf)):
            T.evaluate(T.break_loop())
        again = _about(patch, T.Bind(pivot.get() + cast(distance, "float32")))
        pivot.set(again.pivot)
        offset.set(again.offset)
        variance.set(again.variance)
    return Moments(pivot.get(), offset.get(), variance.get())


def _about(patch: Patch, pivot: Expr | None) -> Moments:
    width, block = patch.width, _CHAINS * _CHAIN_LENGTH * patch.width
    count = patch.lines * patch.length
    short = isinstance(count, int) and count <= _CHAIN_LENGTH * block
    dtype = "float32" if short else "float64"
    totals = [Variable(zeros(width, dtype)) for _ in range(2)]
    with loop(0, patch.lines) as offset:
        line = patch.line(offset)

        def distance(at: Expr) -> Expr:
            value = line.sum(patch.start + at, width)
            return value if pivot is None else T.Bind(value - splat(pivot, width))

        def add(start: Expr, length: Expr) -> None:
            for total, value in zip(totals, _block_sums(distance, start, length, width), strict=True):
                total.add(cast(value, dtype))

        whole = quotient(patch.length - 1, block) * block
        with loop(0, whole, block) as start:
            add(start, block)
        add(whole, patch.length - whole)
    share = T.Bind(T.cast(1, dtype) / T.cast(index(count), dtype))
    mean, square = (T.Bind(lane_sum(total.get()) * share) for total in totals)
    variance = T.Bind(square - mean * mean) if patch.call.formula.centred else square
    return Moments(zeros(1) if pivot is None else pivot, mean, variance)


def _block_sums(distance: Callable[[Expr], Expr], start: Expr, length: Expr, width: int) -> list[Expr]:
    """The sums of d and of d^2, lane by lane."""
    sums, squares = ([Variable(zeros(width)) for _ in range(_CHAINS)] for _ in range(2))

    def add(chain: int, d: Expr) -> None:
        sums[chain].add(d)
        squares[chain].add(d * d)

    stride = _CHAINS * width
    unrolled, whole = quotient(length, stride) * stride, quotient(length, width) * width
    with loop(0, unrolled, stride) as at:
        for chain in range(_CHAINS):
            add(chain, distance(start + at + chain * width))
    with loop(unrolled, whole, width) as at:
        add(0, distance(start + at))
    if width > 1:
        with when(index(whole) < length):
            fresh = last_lanes(index(length - whole), width)
            add(1, T.Bind(T.Select(fresh, distance(start + length - width), zeros(width))))
    return [tree_sum([chain.get() for chain in chains]) for chains in (sums, squares)]


class Columns:
    """The moments down each column of a patch, around the mean of its first `pivot_lines` lines."""

    def __init__(self, patch: Patch, longest: int, pivot_lines: Expr) -> None:
        self._patch, self._centred = patch, patch.call.formula.centred
        size = longest + patch.width
        self._pivots = Array("float32", size=size)
        self._sums, self._squares = (Array("float64", size=size) for _ in range(2))
        if self._centred:
            self._accumulate(pivot_lines, with_squares=False)
            with self._vectors() as (slot, _):
                self._pivots.store(slot, cast(self._mean(self._sums, slot, pivot_lines), "float32"))
        self._accumulate(patch.lines, with_squares=True)

    @contextmanager
    def each(self) -> Iterator[tuple[Expr, Moments]]:
        """A loop over vectors of columns: where each starts in the patch, and its moments."""
        width, lines = self._patch.width, self._patch.lines
        with self._vectors() as (slot, at):
            mean, square = (self._mean(array, slot, lines) for array in (self._sums, self._squares))
            if self._centred:
                yield at, Moments(self._pivots.load(slot, width), mean, T.Bind(square - mean * mean))
            else:
                yield at, Moments(zeros(width), mean, square)

    @contextmanager
    def _vectors(self) -> Iterator[tuple[Expr, Expr]]:
        """The last vector steps back to fit, but has a slot of its own, so that nothing is counted twice."""
        patch = self._patch
        with loop(0, patch.length, patch.width) as slot:
            yield slot, smaller(slot, patch.length - patch.width)

    def _mean(self, array: Array, slot: Expr, count: Expr) -> Expr:
        width = self._patch.width
        return T.Bind(array.load(slot, width) / splat(T.cast(index(count), "float64"), width))

    def _accumulate(self, count: Expr, *, with_squares: bool) -> None:
        patch = self._patch
        with self._vectors() as (slot, _):
            for array in (self._sums, self._squares):
                array.store(slot, zeros(patch.width, "float64"))
        whole = quotient(count, _LINES_AT_ONCE) * _LINES_AT_ONCE
        with loop(0, whole, _LINES_AT_ONCE) as first:
            self._add([patch.line(first + i) for i in range(_LINES_AT_ONCE)], with_squares)
        with loop(whole, count) as offset:
            self._add([patch.line(offset)], with_squares)

    def _add(self, lines: Sequence[Line], with_squares: bool) -> None:
        width = self._patch.width
        with self._vectors() as (slot, at):
            values = [line.sum(self._patch.start + at, width) for line in lines]
            if with_squares and self._centred:
                pivot = self._pivots.load(slot, width)
                values = [T.Bind(value - pivot) for value in values]
            if with_squares:
                self._squares.add(slot, cast(tree_sum([d * d for d in values]), "float64"))
            if self._centred:
                self._sums.add(slot, cast(tree_sum(values), "float64"))


@dataclass(frozen=True)
class Summary:
    """The count, mean and variance of some elements, in float64, for merging with others."""

    count: Expr
    mean: Expr
    variance: Expr

    @staticmethod
    def of(moments: Moments, count: Expr) -> "Summary":
        pivot, offset, variance = (
            cast(v, "float64") for v in (moments.pivot, moments.offset, moments.variance)
        )
        return Summary(T.cast(index(count), "float64"), T.Bind(pivot + offset), variance)

    def merge(self, other: "Summary") -> "Summary":
        count = T.Bind(self.count + other.count)
        ours, theirs = T.Bind(self.count / count), T.Bind(other.count / count)
        gap = T.Bind(other.mean - self.mean)
        variance = ours * self.variance + theirs * (other.variance + ours * gap * gap)
        return Summary(count, T.Bind(self.mean + theirs * gap), T.Bind(variance))

    def moments(self) -> Moments:
        pivot = T.Bind(cast(self.mean, "float32"))
        return Moments(pivot, T.Bind(self.mean - cast(pivot, "float64")), self.variance)


class Summaries:
    """An array of scalar `Summary`, at an address."""

    FIELDS = 3

    def __init__(self, address: Expr) -> None:
        self._array = Array("float64", address=address)

    def load(self, at: Expr) -> Summary:
        return Summary(*(self._array.load(at * self.FIELDS + i) for i in range(self.FIELDS)))

    def store(self, at: Expr, summary: Summary) -> None:
        for i, value in enumerate((summary.count, summary.mean, summary.variance)):
            self._array.store(at * self.FIELDS + i, value)


def merged(count: Expr, summary: Callable[[Expr], Summary]) -> Summary:
    """`summary(i)` merged over i below `count`."""
    state = [Variable(zeros(1, "float64")) for _ in range(3)]
    with loop(0, count) as i:
        both = Summary(*(variable.get() for variable in state)).merge(summary(i))
        for variable, value in zip(state, (both.count, both.mean, both.variance), strict=True):
            variable.set(value)
    return Summary(*(variable.get() for variable in state))
