"""The base schedule for norms whose statistics run over all positions: group and response norm."""

from abc import abstractmethod
from collections.abc import Callable

from tvm.script.ir_builder import tirx as T

from normfuse.kernels.cpu.call import Call, Line, Norm
from normfuse.kernels.cpu.loops import (
    Array,
    Span,
    Variable,
    index,
    loop,
    opaque,
    pieces,
    quotient,
    share,
    smaller,
    when,
    zeros,
)
from normfuse.kernels.cpu.moments import (
    Scaling,
    Summaries,
    Summary,
    number,
)
from normfuse.kernels.cpu.schedules.schedule import Schedule
from normfuse.kernels.formula import Expr

SummariesOf = Callable[[Expr], Summaries]
"""A callback that gives the summaries of one part of a slab."""


class SlabSchedule(Schedule):
    """A slab is the data that shares its statistics. A unit is a slab, or a part of one if slabs are few.

    The first stage computes each part's statistics, and the second writes the parts. But a thread that has
    all the parts of a slab writes it at once, while it is still in the cache.
    """

    ENOUGH_UNITS = 32
    PART_ELEMENTS = 32768
    SHORTEST_PART = 16

    def __init__(
        self, call: Call, slabs: Expr, elements: Expr, extent: Expr, step: int, summaries: int
    ) -> None:
        """Parts cut a slab's `extent` at multiples of `step`, and each part has `summaries` statistics."""
        super().__init__(call)
        self.extent, self.step, self.summaries = extent, step, summaries
        wanted = quotient(slabs + (self.ENOUGH_UNITS - 1), slabs)
        worthwhile = quotient(elements, self.PART_ELEMENTS // (2 if call.keeps_before else 1))
        most = smaller(smaller(wanted, worthwhile), quotient(extent, max(step, self.SHORTEST_PART)))
        # The number of parts is a power of two, as the size of a thread pool usually is.
        self.parts = index(1)
        for power in range(1, self.ENOUGH_UNITS.bit_length()):
            self.parts = opaque(T.Select(most >= 2**power, index(2**power), self.parts))
        self.units, self.stages = slabs * self.parts, smaller(self.parts, 2)
        self.unit_bytes = summaries * Summaries.BYTES
        self.workspace_bytes = (self.stages - 1) * self.units * (self.unit_bytes + 1)

    def run(self, begin: Expr, end: Expr) -> None:
        call, stack = self.call, Summaries(self.summaries)
        is_written = Array("uint8", address=call.fields["workspace"] + self.units * self.unit_bytes)
        with pieces(begin, end, self.parts) as (slab, first, stop):
            unit = slab * self.parts
            shared = call.fields["workspace"] + unit * self.unit_bytes
            address = T.Bind(T.Select(self.parts > 1, shared, stack.address))

            def summaries_of(part: Expr) -> Summaries:
                return Summaries(self.summaries, address + self.slot(part) * self.unit_bytes)

            writes = Variable(T.cast(stop - first >= self.parts, "uint8"))
            with T.If(call.stage < 1):
                with T.Then(), loop(first, stop) as part:
                    self.summarize(slab, *self.range_of(part), summaries_of(part))
                    with when(self.parts > 1):
                        is_written.store(unit + part, writes.get())
                with T.Else():
                    writes.set(is_written.load(unit + first) ^ T.uint8(1))
            with when(writes.get() > T.uint8(0)):
                self.write(slab, self.range_of(first)[0], self.range_of(stop - 1)[1], summaries_of)

    def slot(self, part: Expr) -> Expr:
        """The index of the summaries in which `part` stores its statistics."""
        return part

    def range_of(self, part: Expr) -> tuple[Expr, Expr]:
        return share(self.extent, part, self.parts, self.step)

    def merged(self, summaries_of: SummariesOf, span: Span) -> Summary:
        """Merge the parts' statistics.

        Sums are taken around the first part's mean, so a constant stays exact.
        """
        first = summaries_of(0).load(span)
        mean, variance = Variable(first.mean), Variable(first.variance)

        def average(term: Callable[[Summary], Expr]) -> Expr:
            total = Variable(zeros(span.width, "float64"))
            with loop(0, self.parts) as part:
                start, stop = self.range_of(part)
                total.add(term(summaries_of(part).load(span)) * number(stop - start, first.mean))
            return total.get() / number(self.extent, first.mean)

        with when(self.parts > 1):
            whole = T.Bind(first.mean + average(lambda part: part.mean - first.mean))
            variance.set(average(lambda part: part.variance + (part.mean - whole) * (part.mean - whole)))
            mean.set(whole)
        return Summary(mean.get(), variance.get())

    def norm_of(self, line: Line, scaling: Scaling) -> Norm:
        """The `Norm` callback for a line that holds one channel, and so has a single weight and bias."""
        if self.spec.rounds_before_weight:
            return lambda value, span: line.affine(scaling.apply(value), span)
        whole = scaling.with_affine(line, Span(0, 1))
        return lambda value, _: whole.apply(value)

    @abstractmethod
    def summarize(self, slab: Expr, start: Expr, stop: Expr, summaries: Summaries) -> None: ...

    @abstractmethod
    def write(self, slab: Expr, start: Expr, stop: Expr, summaries_of: SummariesOf) -> None: ...
