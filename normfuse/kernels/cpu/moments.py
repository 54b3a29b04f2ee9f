"""Means and variances that stay accurate at any length and any offset.

Sums are taken of the distances d from a pivot. The variance mean(d^2) - mean(d)^2 cancels only if the pivot
is far from the mean, so each method here makes sure that it is near.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass

from tvm.script.ir_builder import tirx as T

from normfuse.kernels.cpu.call import Call, Line
from normfuse.kernels.cpu.loops import (
    UNROLL,
    Array,
    Span,
    Variable,
    any_lane,
    cover,
    evens_and_odds,
    index,
    joined,
    loop,
    neighbour_sums,
    quotient,
    smaller,
    split,
    tree_sum,
    when,
    zeros,
)
from normfuse.kernels.formula import Arithmetic, Expr, cast, lanes, splat

CHAIN_LENGTH = 16
"""The most terms in a float32 sum. After an outlier, a longer one loses the small terms."""
_LONG_PATCH = 8192
_RECENTRINGS = 2
"""The most repeated passes. The first finds the mean up to rounding; the second makes a constant row zero."""


def number(value: Expr, like: Expr) -> Expr:
    """`value` as a vector with the dtype and width of `like`."""
    return splat(T.cast(index(value), like.ty.dtype.with_lanes(1)), lanes(like))


@dataclass(frozen=True)
class Moments:
    """A mean and a variance, as scalars or vectors.

    The mean is `pivot + offset`, kept apart for precision.
    """

    pivot: Expr
    offset: Expr
    variance: Expr

    @staticmethod
    def of(pivot: Expr, distances: Expr, squares: Expr, count: Expr) -> "Moments":
        """The moments from sums over `count` elements.

        `distances` is None for a norm that subtracts no mean.
        """
        share = T.Bind(number(1, squares) / number(count, squares))
        pivot, square = zeros(lanes(squares)) if pivot is None else pivot, T.Bind(squares * share)
        if distances is None:
            return Moments(pivot, number(0, squares), square)
        offset = T.Bind(distances * share)
        return Moments(pivot, offset, T.Bind(square - offset * offset))


def recentred(first: Moments, about: Callable[[Expr], Moments], count: Expr, mask: Expr = None) -> Moments:
    """Recompute the moments `about` a nearer pivot, for as long as the mean is far from the current one.

    Most data is near enough to zero. A lane that is near enough keeps its pivot, and so its exact result.
    """
    # This is the largest squared distance, in variances. A long sum tolerates more, as its errors cancel.
    reach = T.Bind(T.Select(index(count) < _LONG_PATCH, T.float32(0.25), T.float32(4)))
    pivot, offset, variance = map(Variable, (first.pivot, first.offset, first.variance))
    with loop(0, _RECENTRINGS):
        distance, spread = offset.get(), variance.get()
        is_near = distance * distance <= spread * number(reach, spread)
        is_far = T.Not(T.And(is_near, spread < number(math.inf, spread)))
        is_far = is_far if mask is None else T.And(is_far, mask)
        with when(T.Not(any_lane(is_far))):
            T.evaluate(T.break_loop())
        again = about(T.Bind(T.Select(is_far, pivot.get() + cast(distance, "float32"), pivot.get())))
        pivot.set(again.pivot)
        offset.set(again.offset)
        variance.set(again.variance)
    return Moments(pivot.get(), offset.get(), variance.get())


class Sums:
    """Per-lane sums of d and d^2, where d is the distance from the pivot. Uncentred norms need only d^2."""

    def __init__(self, formula: Arithmetic, width: int, dtype: str, pivot: Expr = None) -> None:
        self._formula, self._width, self._dtype, self._pivot = formula, width, dtype, pivot
        # Adding to minus zero changes nothing, so LLVM drops each first addition.
        self._totals = [Variable(splat(T.cast(-0.0, dtype), width)) for _ in range(1 + formula.centred)]

    @property
    def totals(self) -> list[Expr]:
        return [total.get() for total in self._totals]

    def add(self, value: Expr, span: Span) -> None:
        pivot = self._pivot
        distance = span.cleared(value if pivot is None else T.Bind(value - splat(pivot, span.width)))
        self._totals[-1].add(distance * distance)
        for total in self._totals[:-1]:
            total.add(distance)

    def add_range(
        self,
        read: Callable[[Span], Expr],
        start: Expr,
        stop: Expr,
        meanwhile: Callable[[Span], None] = lambda span: None,
    ) -> None:
        """Add the elements of a range. `meanwhile` generates other work on each span, in the same loop."""

        def read_and_work(span: Span) -> Expr:
            value = read(span)
            meanwhile(span)
            return value

        wide = UNROLL * self._width
        end = start + quotient(stop - start, wide) * wide
        with loop(start, end, CHAIN_LENGTH * wide) as first:
            chains = Sums(self._formula, wide, "float32", self._pivot)
            with loop(first, smaller(first + CHAIN_LENGTH * wide, end), wide) as at:
                chains.add(read_and_work(Span(at, wide)), Span(at, wide))
            self._take(chains)
        with when(index(end) < stop):
            self.add_chain(read_and_work, end, stop)

    def add_chain(self, read: Callable[[Span], Expr], start: Expr, stop: Expr) -> None:
        """Add the elements of a range of at most `CHAIN_LENGTH` vectors."""
        chain = Sums(self._formula, self._width, "float32", self._pivot)
        cover(start, stop, self._width, lambda span: chain.add(read(span), span), unroll=1)
        self._take(chain)

    def packed(self) -> Expr:
        """Pack all totals into one vector, for `unpacked` to finish."""
        return neighbour_sums(joined(self.totals), self._width)

    def _take(self, chains: "Sums") -> None:
        for total, value in zip(self._totals, chains.totals, strict=True):
            total.add(cast(tree_sum(split(value, self._width)), self._dtype))


def unpacked(packed: Expr, count: int, formula: Arithmetic) -> tuple[Expr, Expr]:
    """The sums of d and d^2, with one lane for each of `count` concatenated results of `Sums.packed`."""
    if formula.centred:
        return evens_and_odds(neighbour_sums(packed, 2 * count))
    return None, neighbour_sums(packed, count)


@dataclass(frozen=True)
class Summary:
    """A mean and a variance in float64, as scalars or vectors, for merging with those of other parts."""

    mean: Expr
    variance: Expr

    @staticmethod
    def of(moments: Moments) -> "Summary":
        pivot, offset, variance = (
            cast(v, "float64") for v in (moments.pivot, moments.offset, moments.variance)
        )
        return Summary(T.Bind(pivot + offset), T.Bind(variance))

    def moments(self) -> Moments:
        pivot = T.Bind(cast(self.mean, "float32"))
        return Moments(pivot, T.Bind(self.mean - cast(pivot, "float64")), self.variance)


class Summaries:
    """An array of `Summary`, at an address or on the stack."""

    BYTES = 16

    def __init__(self, size: int, address: Expr = None) -> None:
        self._size, self._array = size, Array("float64", address=address, size=2 * size)

    @property
    def address(self) -> Expr:
        return self._array.address_of(0)

    def load(self, span: Span) -> Summary:
        return Summary(*(self._array.load(span.at + i, span.width, span.mask) for i in (0, self._size)))

    def store(self, span: Span, summary: Summary) -> None:
        self._array.store(span.at, summary.mean, span.mask)
        self._array.store(span.at + self._size, summary.variance, span.mask)


@dataclass(frozen=True)
class Scaling:
    """The map (v - pivot) * factor + addend, in float32. Without centring there may be only the factor."""

    pivot: Expr
    factor: Expr
    addend: Expr

    @staticmethod
    def of(moments: Moments, formula: Arithmetic) -> "Scaling":
        variance, zero = cast(moments.variance, "float32"), zeros(lanes(moments.variance))
        factor = formula.rstd(T.Select(variance < zero, zero, variance))
        if not formula.centred:
            return Scaling(None, factor, None)
        return Scaling(moments.pivot, factor, T.Bind((zero - cast(moments.offset, "float32")) * factor))

    def apply(self, value: Expr) -> Expr:
        width = lanes(value)
        value = value if self.pivot is None else value - splat(self.pivot, width)
        value = value * splat(self.factor, width)
        return T.Bind(value if self.addend is None else value + splat(self.addend, width))

    def with_affine(self, line: Line, span: Span) -> "Scaling":
        """This scaling with the norm's weight and bias folded in, which saves an operation per element."""
        factor, addend = self.factor, self.addend
        if line.call.spec.weight:
            weight = line.operand("weight", span)
            factor, addend = T.Bind(factor * weight), None if addend is None else addend * weight
        if line.call.spec.bias:
            addend = line.operand("bias", span) if addend is None else addend + line.operand("bias", span)
        return Scaling(self.pivot, factor, None if addend is None else T.Bind(addend))


class Scalings:
    """An array of `Scaling` on the stack. It is padded by one vector, so no access needs a mask."""

    def __init__(self, call: Call, size: int) -> None:
        self._arrays = [Array("float32", size=size + call.width) for _ in range(3)]
        self._stored = [False] * 3

    def store(self, at: Expr, scaling: Scaling, width: int | None = None) -> None:
        for i, value in enumerate((scaling.pivot, scaling.factor, scaling.addend)):
            self._stored[i] = value is not None
            if value is not None:
                self._arrays[i].store(at, splat(value, width or lanes(value)))

    def load(self, at: Expr, width: int = 1) -> Scaling:
        """Load a scaling. It has the same fields set as the one that was stored last."""
        pairs = zip(self._arrays, self._stored, strict=True)
        return Scaling(*(array.load(at, width) if is_stored else None for array, is_stored in pairs))
