"""Moments down the columns of a block, where a statistic runs across its lines."""

from functools import partial

from tvm.script.ir_builder import tirx as T

from normfuse.kernels.cpu.call import Call, Line
from normfuse.kernels.cpu.loops import (
    Array,
    Span,
    Variable,
    cover,
    index,
    larger,
    loop,
    quotient,
    smaller,
    when,
    zeros,
)
from normfuse.kernels.cpu.moments import CHAIN_LENGTH, Moments, Sums
from normfuse.kernels.formula import Expr, cast, splat

Range = tuple[Expr, Expr]


class Columns:
    """Computes the moments of each column in a rectangle of one sample, of at most `capacity` columns.

    The pivot is the mean of the first eighth of the lines, which is within three deviations of the mean of
    all, whatever the data. It takes at least 16 lines, so that chance seldom leads it that far.
    """

    def __init__(self, call: Call, sample: Expr, lines: Range, columns: Range, capacity: int) -> None:
        self._call, self._sample, self._first = call, sample, lines[0]
        self._start, self._length = columns[0], columns[1] - columns[0]
        self._count, self._centred = lines[1] - lines[0], call.formula.centred
        is_short = isinstance(self._count, int) and self._count <= CHAIN_LENGTH**2
        self._dtype = "float32" if is_short else "float64"
        size = capacity + call.width
        self._pivots = Array("float32", size=size)
        self._totals = [Array(self._dtype, size=size) for _ in range(1 + self._centred)]
        if self._centred:
            cover(0, self._length, call.width, self._find_pivots)
        self._measure()

    def moments(self, at: Expr) -> Moments:
        """The moments of one vector of columns, starting `at` columns into the rectangle."""
        totals = [total.load(at, self._call.width) for total in self._totals]
        if not self._centred:
            return Moments.of(None, None, totals[0], self._count)
        return Moments.of(self._pivots.load(at, self._call.width), totals[0], totals[1], self._count)

    def _find_pivots(self, span: Span) -> None:
        """Average the first lines as distances from the very first, so that a constant column is exact."""
        place = span.moved(self._start)
        count = smaller(larger(quotient(self._count + 7, 8), CHAIN_LENGTH), self._count)
        first, total = Variable(zeros(span.width)), Variable(zeros(span.width))
        with loop(0, count) as i:
            value = Line(self._call, self._sample, self._first + i).measured(place)
            with when(i < 1):
                first.set(value)
            total.add(value - first.get())
        share = splat(T.float32(1) / T.cast(index(count), "float32"), span.width)
        self._pivots.store(span.at, span.cleared(first.get() + total.get() * share))

    def _measure(self) -> None:
        width = self._call.width
        with loop(0, self._length, width) as at:
            for total in self._totals:
                total.store(at, zeros(width, self._dtype))
        end = self._first + self._count
        with loop(self._first, end, CHAIN_LENGTH) as first:
            cover(0, self._length, width, partial(self._add, first, smaller(first + CHAIN_LENGTH, end)))

    def _add(self, first: Expr, stop: Expr, span: Span) -> None:
        call, place = self._call, span.moved(self._start)
        pivot = self._pivots.load(span.at, span.width) if self._centred else None
        sums = Sums(call.formula, span.width, "float32", pivot)
        with loop(first, stop) as number:
            sums.add(Line(call, self._sample, number).measured(place), place)
        for total, value in zip(self._totals, sums.totals, strict=True):
            total.add(span.at, cast(value, self._dtype))
