"""Writes a kernel's output into padded planes.

The unit that writes an element also writes its copies in the border, so no unit waits for another. A border
of zeros is written together with the edge next to it.
"""

from collections.abc import Callable

from tvm.script.ir_builder import tirx as T

from normfuse.kernels.cpu.call import Call, Line
from normfuse.kernels.cpu.loops import (
    Span,
    cover,
    index,
    loop,
    pieces,
    quotient,
    when,
    zeros,
)
from normfuse.kernels.formula import Expr, splat


def write_padded(line: Line, start: Expr, stop: Expr, write: Callable[[Expr, Expr], None]) -> None:
    """Calls `write(start, stop)` for each row of a plane in a range, with `y` moved to that row's place."""
    call, border = line.call, Border(line.call)
    area = T.Bind(border.height * border.width)
    first_plane = (line.sample * call.lines + line.number) * quotient(call.positions, area)
    with pieces(start, stop, area) as (plane, plane_start, plane_stop):
        corner = border.corner_of(first_plane + plane)
        with pieces(plane_start, plane_stop, border.width) as (row, first, last):
            passed = T.Bind(plane * area + row * border.width)
            line.starts["y"] = T.Bind(corner + row * border.pitch - passed)
            write(passed + first, passed + last)
            border.write(corner, row, first, last)


class Border:
    def __init__(self, call: Call) -> None:
        self._call, self._y, self._mode = call, call.tensors["y"], call.spec.pad_mode
        (self._top, self._bottom), (self._left, self._right) = ((0, 0), *call.spec.pads)[-2:]
        self.height, self.width = call.fields["height"], call.fields["width"]
        self.pitch = T.Bind(self.width + (self._left + self._right))

    def corner_of(self, plane: Expr) -> Expr:
        """The index in `y` of the plane's first element inside the border."""
        rows = plane * (self.height + (self._top + self._bottom)) + self._top
        return T.Bind(rows * self.pitch + self._left)

    def write(self, corner: Expr, row: Expr, first: Expr, last: Expr) -> None:
        """Write the border elements that repeat columns `first` to `last` of the row just written."""
        here, top, bottom = T.Bind(corner + row * self.pitch), self._top, self._bottom
        self._write_sides(here, here, first, last)
        if not (top or bottom):
            return
        with when(T.Or(row <= top, row >= self.height - 1 - bottom)), loop(0, top + bottom) as i:
            outer = T.Bind(T.Select(i < top, i - top, self.height + (i - top)))
            with when(T.EQ(self._source_of(outer), row)):
                there = T.Bind(corner + outer * self.pitch)

                def copy(span: Span) -> None:
                    self._y.store(there + span.at, self._repeated(span.moved(here)), span.mask)

                cover(first, last, self._call.width, copy, unroll=1)
                self._write_sides(here, there, first, last)

    def _source_of(self, row: Expr) -> Expr:
        if self._mode == "reflect":
            return T.Select(row < 0, 0 - row, 2 * (self.height - 1) - row)
        return T.Select(row < 0, index(0), self.height - 1)

    def _repeated(self, span: Span) -> Expr:
        if self._mode == "zeros":
            return self._call.formula.downcast(zeros(span.width))
        return self._y.load(span.at, span.width, span.mask)

    def _write_sides(self, source: Expr, target: Expr, first: Expr, last: Expr) -> None:
        """Write the side borders of the row at `target` that repeat these columns of the row at `source`."""
        y, end = self._y, self.width - 1
        if self._mode == "reflect":
            for count, edge, outward in ((self._left, 0, -1), (self._right, end, 1)):
                with loop(1, count + 1) as distance:
                    column = edge - outward * distance
                    with when(T.And(first <= column, column < last)):
                        y.store(target + edge + outward * distance, y.load(source + column))
            return
        with when(first < 1):
            self._fill(target - self._left, self._left, source)
        with when(last > end):
            self._fill(target + self.width, self._right, source + end)

    def _fill(self, start: Expr, count: int, source: Expr) -> None:
        value = T.Bind(self._repeated(Span(source, 1)))

        def fill(span: Span) -> None:
            self._y.store(start + span.at, splat(value, span.width), span.mask)

        cover(0, count, self._call.width if count > 2 else 1, fill, unroll=1)
