"""Channels last, with statistics for each line."""

from collections.abc import Callable
from functools import partial

from tvm.script.ir_builder import tirx as T

from normfuse.formats.variant import DTYPES
from normfuse.kernels.cpu.batches import Batch
from normfuse.kernels.cpu.call import Call, Line, Norm
from normfuse.kernels.cpu.loops import Span, index, loop, pieces, smaller, when
from normfuse.kernels.cpu.moments import Sums
from normfuse.kernels.cpu.processor import AVX512
from normfuse.kernels.cpu.schedules.schedule import Schedule, write
from normfuse.kernels.formula import Expr

# Sized for a first-level cache of 32 kB.
_BATCH_BYTES = 6144
"""Of inputs. Two such batches fit beside the outputs and the parameters."""
_LONG_ROW_BYTES, _LONG_PARAMETER_BYTES = 16384, 12288
"""From either on, a row pushes the parameters out."""

_LONG_ROWS_A_BATCH, _CHUNK = 4, 1024
_MOST_WIDENED_CHANNELS = 8192


class Rows(Schedule):
    """A unit is a line."""

    def __init__(self, call: Call) -> None:
        super().__init__(call)
        self.units = call.batch * call.positions

    def run(self, begin: Expr, end: Expr) -> None:
        calls = [self.call, *([self.call.then()] if self.spec.then else [])]
        if self.spec.channels <= _MOST_WIDENED_CHANNELS:
            for call in calls:
                call.widen_parameters()
        with pieces(begin, end, self.call.positions) as (sample, start, stop):
            norms = [SampleRows(call, sample) for call in calls]
            if norms[0].can_overlap:
                norms[0].run_overlapped(start, stop)
                return
            size = min(norm.size for norm in norms)
            with loop(start, stop, size) as first:
                for norm in norms:
                    norm.run_batch(first, smaller(stop - first, size), ahead=size if norm is norms[0] else 0)


class SampleRows:
    """One norm of a sample's rows, in batches. Short rows share a square root, long ones the parameters."""

    def __init__(self, call: Call, sample: Expr) -> None:
        spec, channels = call.spec, call.spec.channels
        self._call, self._sample, self._channels = call, sample, channels
        inputs = {*spec.before_operands} - {*spec.parameters} - call.uniform
        row_bytes = len(inputs) * channels * DTYPES[spec.dtype]
        parameter_bytes = len({*spec.own_operands} & {*spec.parameters}) * channels * DTYPES["float32"]
        is_long = row_bytes >= _LONG_ROW_BYTES or parameter_bytes >= _LONG_PARAMETER_BYTES
        self._is_long = is_long and not spec.swaps
        fitting = min(max((_BATCH_BYTES - 1) // row_bytes, 1), call.width)
        self.size = _LONG_ROWS_A_BATCH if self._is_long else fitting
        # Only AVX-512 has the registers for it, and only a kernel that waits for memory gains.
        is_light = row_bytes <= _BATCH_BYTES and not (is_long or spec.needs_rows or call.is_costly)
        self.can_overlap = is_light and call.processor == AVX512
        self._batch = Batch(call, self.size, channels, channels, self._add)

    def run_overlapped(self, start: Expr, stop: Expr) -> None:
        """Measures a row of the next batch in the loop that writes one, so reads and writes flow together."""
        batch, size = self._batch, self.size
        batch.measure(start, smaller(stop - start, size))
        with loop(start, stop, size) as first:
            count = smaller(stop - first, size)
            batch.settle(first, count)
            with loop(0, count) as i:
                line, norm = self._line_and_norm(first, i)
                # Past the end there is nothing to measure, and the row itself is the quickest to read.
                ahead = first + i + T.Select(first + i + size < stop, index(size), index(0))
                batch.measure_one(i, lambda sums: self._add(sums, ahead, partial(line.write, norm=norm)))

    def run_batch(self, first: Expr, count: Expr, ahead: int) -> None:
        """And prefetch the inputs so many rows `ahead`."""
        call, channels = self._call, self._channels
        self._batch.measure(first, count)
        self._batch.settle(first, count)
        with loop(0, channels, _CHUNK if self._is_long else channels) as at, loop(0, count) as i:
            line, norm = self._line_and_norm(first, i)

            def prefetch(span: Span) -> None:
                # The processor's own prefetcher serves long rows as well, unless they come from memory.
                if ahead and (call.is_costly or not self._is_long):
                    line.prefetch(span.moved(ahead * channels))
                elif ahead and call.streams is not None:
                    with when(call.streams):
                        line.prefetch(span.moved(ahead * channels))

            if self._is_long:
                write(line, at, smaller(at + _CHUNK, channels), norm, prefetch)
            else:
                write(line, 0, channels, norm, prefetch)

    def _add(self, sums: Sums, number: Expr, *meanwhile: Callable[[Span], None]) -> None:
        sums.add_range(Line(self._call, self._sample, number).measured, 0, self._channels, *meanwhile)

    def _line_and_norm(self, first: Expr, i: Expr) -> tuple[Line, Norm]:
        line, scaling = Line(self._call, self._sample, first + i), self._batch.scalings.load(i)
        return line, lambda value, span: line.affine(scaling.apply(value), span)
