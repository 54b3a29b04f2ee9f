"""CPU schedules for group norm, which includes instance norm."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial

from tvm.script.ir_builder import tirx as T

from normfuse.kernels.cpu.batches import Batch
from normfuse.kernels.cpu.call import Call, Line
from normfuse.kernels.cpu.columns import Columns
from normfuse.kernels.cpu.loops import (
    Span,
    Variable,
    cover,
    divide,
    index,
    loop,
    neighbour_sums,
    pieces,
    smaller,
    zeros,
)
from normfuse.kernels.cpu.moments import (
    CHAIN_LENGTH,
    Moments,
    Scaling,
    Scalings,
    Summaries,
    Summary,
    Sums,
    recentred,
    unpacked,
)
from normfuse.kernels.cpu.schedules.schedule import write
from normfuse.kernels.cpu.schedules.slabs import SlabSchedule, SummariesOf
from normfuse.kernels.formula import Expr, splat


class ContiguousGroups(SlabSchedule):
    """Channels first: a slab is one group, and a part is a range of its elements."""

    def __init__(self, call: Call) -> None:
        self.channels = call.spec.channels // call.spec.groups
        # Groups up to this size take less time than their square root, so they are batched.
        self.short = CHAIN_LENGTH * call.width
        elements = T.Bind(self.channels * call.positions)
        super().__init__(call, call.batch * call.spec.groups, elements, elements, 64, summaries=1)

    def run(self, begin: Expr, end: Expr) -> None:
        if self.spec.pads or self.channels > self.short:
            super().run(begin, end)
            return
        with T.If(self.extent <= self.short):
            with T.Then():
                self._run_in_batches(begin, end)
            with T.Else():
                super().run(begin, end)

    def _run_in_batches(self, begin: Expr, end: Expr) -> None:
        call = self.call

        @contextmanager
        def lines(slab: Expr) -> Iterator[Line]:
            sample, group = divide(slab, self.spec.groups)
            with loop(0, self.channels) as channel:
                yield Line(call, sample, group * self.channels + channel)

        def add(sums: Sums, slab: Expr) -> None:
            with lines(slab) as line:
                sums.add_chain(line.measured, 0, call.positions)

        batch = Batch(call, call.width, self.extent, self.short, add)
        with loop(begin, end, call.width) as first:
            count = smaller(end - first, call.width)
            batch.measure(first, count)
            batch.finalize(first, count)
            with loop(0, count) as i, lines(first + i) as line:
                norm = self.norm_of(line, batch.scalings.load(i))
                cover(0, call.positions, call.width, partial(line.write, norm=norm), unroll=1)

    def summarize(self, slab: Expr, start: Expr, stop: Expr, summaries: Summaries) -> None:
        call, (sample, group) = self.call, divide(slab, self.spec.groups)

        def about(pivot: Expr) -> Moments:
            sums = Sums(self.formula, call.width, "float64", pivot)
            # With `x` as the only operand, the group's channels are one contiguous range.
            if self.spec.before_operands == ("x",):
                sums.add_range(Line(call, sample, group * self.channels).measured, start, stop)
            else:
                with pieces(start, stop, call.positions) as (channel, first, last):
                    sums.add_range(Line(call, sample, group * self.channels + channel).measured, first, last)
            return Moments.of(pivot, *unpacked(sums.packed(), 1, self.formula), stop - start)

        summaries.store(Span(0, 1), Summary.of(recentred(about(None), about, stop - start)))

    def write(self, slab: Expr, start: Expr, stop: Expr, summaries_of: SummariesOf) -> None:
        call, (sample, group) = self.call, divide(slab, self.spec.groups)
        scaling = Scaling.of(self.merged(summaries_of, Span(0, 1)).moments(), self.formula)
        with pieces(start, stop, call.positions) as (channel, first, last):
            line = Line(call, sample, group * self.channels + channel)

            def prefetch(span: Span) -> None:
                """Prefetch the next group, if the arithmetic is slow enough to leave the memory idle."""
                if call.is_costly:
                    line.prefetch(span.moved(T.Select(self.parts > 1, index(0), self.extent)))

            write(line, first, last, self.norm_of(line, scaling), prefetch)


class InterleavedGroups(SlabSchedule):
    """Channels last: a slab is one sample, and a part is a range of its lines."""

    def __init__(self, call: Call, groups: int | None = None) -> None:
        self.groups = groups or call.spec.groups
        self.channels = call.spec.channels // self.groups
        elements = call.positions * call.spec.channels
        super().__init__(call, call.batch, elements, call.positions, 1, summaries=self.groups)

    def summarize(self, slab: Expr, start: Expr, stop: Expr, summaries: Summaries) -> None:
        call, channels = self.call, self.spec.channels
        columns = Columns(call, slab, (start, stop), (0, channels), channels)
        each = summaries if self.channels == 1 else Summaries(channels)
        cover(0, channels, call.width, lambda span: each.store(span, Summary.of(columns.moments(span.at))), 1)
        if self.channels > 1:
            with loop(0, self.groups) as group:
                summaries.store(Span(group, 1), self._of_group(each, group * self.channels))

    def _of_group(self, each: Summaries, first: Expr) -> Summary:
        width = min(self.call.width // 2, 1 << self.channels.bit_length() - 1)

        def average(term: Callable[[Summary], Expr]) -> Expr:
            total = Variable(zeros(width, "float64"))
            cover(
                0,
                self.channels,
                width,
                lambda span: total.add(span.cleared(term(each.load(span.moved(first))))),
                1,
            )
            return neighbour_sums(total.get(), 1) * T.float64(1 / self.channels)

        pivot = each.load(Span(first, 1)).mean
        mean = T.Bind(pivot + average(lambda channel: channel.mean - splat(pivot, width)))

        def spread(channel: Summary) -> Expr:
            gap = T.Bind(channel.mean - splat(mean, width))
            return channel.variance + gap * gap

        return Summary(mean, T.Bind(average(spread)))

    def scalings(self, summaries_of: SummariesOf) -> Scalings:
        """The scaling of each channel, from the statistics of its group."""
        call, of_groups = self.call, Scalings(self.call, self.groups)

        def finalize(span: Span) -> None:
            of_groups.store(span.at, Scaling.of(self.merged(summaries_of, span).moments(), self.formula))

        cover(0, self.groups, call.width, finalize, 1)
        if self.channels == 1:
            return of_groups
        of_channels = Scalings(call, self.spec.channels)
        with loop(0, self.groups) as group, loop(0, self.channels, call.width) as at:
            # Lanes that spill into the next group are overwritten when that group's turn comes.
            of_channels.store(group * self.channels + at, of_groups.load(group), call.width)
        return of_channels

    def write(self, slab: Expr, start: Expr, stop: Expr, summaries_of: SummariesOf) -> None:
        call, scalings, folds = self.call, self.scalings(summaries_of), not self.spec.rounds_before_weight
        if folds:
            first = Line(call, slab, start)
            plain, scalings = scalings, Scalings(call, self.spec.channels)
            cover(
                0,
                self.spec.channels,
                call.width,
                lambda s: scalings.store(s.at, plain.load(s.at, s.width).with_affine(first, s)),
                1,
            )
        with loop(start, stop) as position:
            line = Line(call, slab, position)

            def norm(value: Expr, span: Span) -> Expr:
                value = scalings.load(span.at, span.width).apply(value)
                return value if folds else line.affine(value, span)

            write(line, 0, self.spec.channels, norm)
