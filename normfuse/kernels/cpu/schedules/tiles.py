"""The CPU schedule for channels-first norms with one statistic for each position."""

from tvm.script.ir_builder import tirx as T

from normfuse.kernels.cpu.call import Call, Line
from normfuse.kernels.cpu.columns import Columns
from normfuse.kernels.cpu.loops import (
    Span,
    cover,
    divide,
    index,
    larger,
    loop,
    opaque,
    quotient,
    share,
    smaller,
    transposed,
)
from normfuse.kernels.cpu.moments import Scaling, Scalings
from normfuse.kernels.cpu.schedules.schedule import Schedule, write
from normfuse.kernels.formula import Expr


class Tiles(Schedule):
    """Normalizes across channels. One unit of work is all channels of a tile of positions."""

    LENGTH = 192
    STEP = 32
    LINES_AT_ONCE = 4

    def __init__(self, call: Call) -> None:
        super().__init__(call)
        tiles = larger(quotient(call.positions, self.LENGTH), 1)
        # An even number of units gives two threads equal shares.
        self.tiles = opaque(
            tiles + T.Select(call.positions < 4 * self.STEP, index(0), call.batch * tiles & 1)
        )
        self.units = call.batch * self.tiles

    def run(self, begin: Expr, end: Expr) -> None:
        call, capacity = self.call, 2 * (self.LENGTH + self.STEP)
        with loop(begin, end) as unit:
            sample, tile = divide(unit, self.tiles)
            start, stop = share(call.positions, tile, self.tiles, self.STEP)
            columns = Columns(call, sample, (0, call.lines), (start, stop), capacity)
            scalings = Scalings(call, capacity)
            with loop(0, stop - start, call.width) as at:
                scalings.store(at, Scaling.of(columns.moments(at), self.formula))
            if call.variant.transposes:
                self._write_transposed(sample, start, stop, scalings)
            elif self.spec.pads:
                self._write_lines(sample, start, stop, scalings)
            else:
                self._write_blocks(sample, start, stop, scalings)

    def _write_blocks(self, sample: Expr, start: Expr, stop: Expr, scalings: Scalings) -> None:
        """Write a few channels at a time, so that each vector of scalings stays in registers."""
        call = self.call
        with loop(0, call.lines, self.LINES_AT_ONCE) as first:

            def write_block(span: Span) -> None:
                scaling = scalings.load(span.at - start, span.width)
                with loop(first, smaller(first + self.LINES_AT_ONCE, call.lines)) as number:
                    line = Line(call, sample, number)
                    line.write(span, lambda value, _: line.affine(scaling.apply(value), span))

            cover(start, stop, call.width, write_block)

    def _write_lines(self, sample: Expr, start: Expr, stop: Expr, scalings: Scalings) -> None:
        with loop(0, self.call.lines) as number:
            line = Line(self.call, sample, number)

            def norm(value: Expr, span: Span) -> Expr:
                return line.affine(scalings.load(span.at - start, span.width).apply(value), span)

            write(line, start, stop, norm)

    def _write_transposed(self, sample: Expr, start: Expr, stop: Expr, scalings: Scalings) -> None:
        """Write channels-last, transposing square tiles in registers. Edge tiles overlap their neighbours."""
        call, width = self.call, self.call.width
        with loop(start, stop, width) as position, loop(0, call.lines, width) as channel:
            span, first = Span(smaller(position, stop - width), width), smaller(channel, call.lines - width)
            scaling, rows = scalings.load(span.at - start, width), []
            for line in (Line(call, sample, first + i) for i in range(width)):
                before = line.before(span)
                rows += line.outputs(span, before=before, norm=line.affine(scaling.apply(before), span))
            corner = (sample * call.positions + span.at) * call.lines + first
            for i, column in enumerate(transposed(rows)):
                call.tensors["y"].store(corner + i * call.lines, self.formula.downcast(column))
