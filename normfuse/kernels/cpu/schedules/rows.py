"""The CPU schedule for channels-last norms with one statistic for each row."""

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

# These sizes are chosen for an L1 cache of 32 kB.
_BATCH_BYTES = 6144
"""The input bytes in one batch of rows. Two batches fit in L1 beside the outputs and the parameters."""
_LONG_ROW_BYTES, _LONG_PARAMETER_BYTES = 16384, 12288
"""A row is long if its inputs or its parameters reach these sizes. It then evicts the parameters from L1."""

_LONG_ROWS_A_BATCH, _CHUNK = 4, 1024
_MAX_UPCAST_CHANNELS = 8192


class Rows(Schedule):
    """Normalizes each row on its own. One unit of work is one row."""

    def __init__(self, call: Call) -> None:
        super().__init__(call)
        self.units = call.batch * call.positions

    def run(self, begin: Expr, end: Expr) -> None:
        calls = [self.call, *([self.call.then()] if self.spec.then else [])]
        if self.spec.channels <= _MAX_UPCAST_CHANNELS:
            for call in calls:
                call.upcast_parameters()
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
    """Normalizes one sample's rows in batches.

    Short rows share a square root, and long ones their parameters.
    """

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
        # Only AVX-512 has enough registers to overlap the passes, and only a memory-bound kernel gains by it.
        is_light = row_bytes <= _BATCH_BYTES and not (is_long or spec.needs_rows or call.is_costly)
        self.can_overlap = is_light and call.processor == AVX512
        self._batch = Batch(call, self.size, channels, channels, self._add)

    def run_overlapped(self, start: Expr, stop: Expr) -> None:
        """Write each row in the loop that sums a row of the next batch, so reads and writes overlap."""
        batch, size = self._batch, self.size
        batch.measure(start, smaller(stop - start, size))
        with loop(start, stop, size) as first:
            count = smaller(stop - first, size)
            batch.finalize(first, count)
            with loop(0, count) as i:
                line, norm = self._line_and_norm(first, i)
                # The last rows have no row ahead of them, so they sum themselves again, which is the cheapest
                # read.
                ahead = first + i + T.Select(first + i + size < stop, index(size), index(0))
                batch.measure_one(i, lambda sums: self._add(sums, ahead, partial(line.write, norm=norm)))

    def run_batch(self, first: Expr, count: Expr, ahead: int) -> None:
        """Normalize `count` rows from `first` on, and prefetch the inputs `ahead` rows further on."""
        call, channels = self._call, self._channels
        self._batch.measure(first, count)
        self._batch.finalize(first, count)
        with loop(0, channels, _CHUNK if self._is_long else channels) as at, loop(0, count) as i:
            line, norm = self._line_and_norm(first, i)

            def prefetch(span: Span) -> None:
                # The hardware prefetcher handles long rows just as well, unless they come from main memory.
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
