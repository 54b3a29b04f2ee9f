"""The base class of CPU schedules, and the schedule for kernels with no statistics."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from functools import partial

from normfuse.kernels.cpu.call import Call, Line, Norm
from normfuse.kernels.cpu.loops import UNROLL, Span, cover, loop, pieces
from normfuse.kernels.cpu.padding import write_padded
from normfuse.kernels.formula import Expr


class Schedule(ABC):
    units: Expr
    stages: Expr = 1
    workspace_bytes: Expr = 0

    def __init__(self, call: Call) -> None:
        self.call, self.spec, self.formula = call, call.spec, call.formula

    @abstractmethod
    def run(self, begin: Expr, end: Expr) -> None: ...


def write(
    line: Line, start: Expr, stop: Expr, norm: Norm, meanwhile: Callable[[Span], None] = lambda span: None
) -> None:
    """Store the outputs for a range of a line. A spec that swaps halves always writes the whole line."""

    def body(span: Span) -> None:
        meanwhile(span)
        line.write(span, norm)

    if line.call.spec.swaps:
        cover(
            0,
            line.call.spec.channels // 2,
            line.call.width,
            partial(line.write_halves, norm=norm),
            UNROLL // 2,
        )
    elif line.call.spec.pads:
        write_padded(line, start, stop, lambda first, last: cover(first, last, line.call.width, body))
    else:
        cover(start, stop, line.call.width, body)


class Lines(Schedule):
    """The schedule for an affine kernel, in either layout. One unit of work is one line."""

    def __init__(self, call: Call) -> None:
        super().__init__(call)
        self.units = call.batch * call.lines

    def run(self, begin: Expr, end: Expr) -> None:
        with pieces(begin, end, self.call.lines) as (sample, start, stop), loop(start, stop) as number:
            line = Line(self.call, sample, number)
            write(line, 0, self.call.length, line.affine)
