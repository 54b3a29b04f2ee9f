"""CPU schedules for global response norm."""

from collections.abc import Callable

from tvm.script.ir_builder import tirx as T

from normfuse.kernels.cpu.call import Call, Line
from normfuse.kernels.cpu.loops import (
    Array,
    Span,
    Variable,
    cover,
    larger,
    loop,
    neighbour_sums,
    quotient,
    smaller,
    zeros,
)
from normfuse.kernels.cpu.moments import (
    Moments,
    Scaling,
    Scalings,
    Summaries,
    Summary,
    Sums,
    number,
    unpacked,
)
from normfuse.kernels.cpu.schedules.groups import InterleavedGroups
from normfuse.kernels.cpu.schedules.schedule import write
from normfuse.kernels.cpu.schedules.slabs import SlabSchedule, SummariesOf
from normfuse.kernels.formula import Expr, cast, splat


def _responses(call: Call, mean_squares: Callable[[Span], Expr]) -> Scalings:
    """The factor of each channel: its L2 norm divided by the mean of all channels' L2 norms."""
    channels, width = call.spec.channels, call.width
    lengths, total = Array("float64", size=channels + width), Variable(zeros(width, "float64"))

    def measure(span: Span) -> None:
        squares = mean_squares(span)
        length = span.cleared(T.Bind(T.sqrt(squares * number(call.positions, squares))))
        lengths.store(span.at, length)
        total.add(length)

    cover(0, channels, width, measure, 1)
    mean = neighbour_sums(total.get(), 1) * T.float64(1 / channels)
    inverse, scalings = (
        splat(T.Bind(T.float64(1) / (mean + T.float64(call.spec.eps))), width),
        Scalings(call, channels),
    )
    with loop(0, channels, width) as at:
        scalings.store(at, Scaling(None, cast(lengths.load(at, width) * inverse, "float32"), None))
    return scalings


class InterleavedResponse(InterleavedGroups):
    """Channels-last response norm, whose statistics are taken like those of an instance norm."""

    def __init__(self, call: Call) -> None:
        super().__init__(call, groups=call.spec.channels)

    def scalings(self, summaries_of: SummariesOf) -> Scalings:
        return _responses(self.call, lambda span: self.merged(summaries_of, span).variance)


class ContiguousResponse(SlabSchedule):
    """Channels first: a slab is one sample, and a part is a range of its channels.

    All parts keep their channels in the first one's summaries, so there is nothing to merge.
    """

    ELEMENTS_AT_ONCE = 2048

    def __init__(self, call: Call) -> None:
        channels = call.spec.channels
        super().__init__(call, call.batch, call.positions * channels, channels, 1, summaries=channels)

    def slot(self, part: Expr) -> Expr:
        return 0

    def summarize(self, slab: Expr, start: Expr, stop: Expr, summaries: Summaries) -> None:
        call = self.call
        # A plane may be shorter than an unrolled span, so a costly `before` first runs over several as one
        # line.
        is_apart = call.keeps_before and self.spec.before_operands == ("x",)
        together = larger(quotient(self.ELEMENTS_AT_ONCE, call.positions), 1)
        with loop(0, quotient(stop - start + together - 1, together)) as step:
            first = T.Bind(start + step * together)
            count = smaller(stop - first, together)
            if is_apart:
                cover(0, count * call.positions, call.width, Line(call, slab, first).measured)
            with loop(first, first + count) as channel:
                line, sums = Line(call, slab, channel), Sums(self.formula, call.width, "float64")
                sums.add_range(line.before if is_apart else line.measured, 0, call.positions)
                moments = Moments.of(None, *unpacked(sums.packed(), 1, self.formula), call.positions)
                summaries.store(Span(channel, 1), Summary.of(moments))

    def write(self, slab: Expr, start: Expr, stop: Expr, summaries_of: SummariesOf) -> None:
        scalings = _responses(self.call, lambda span: summaries_of(0).load(span).variance)
        with loop(start, stop) as channel:
            line = Line(self.call, slab, channel)
            write(line, 0, self.call.positions, self.norm_of(line, scalings.load(channel)))
