"""Global response norm: an extra launch between an instance norm's two, which reduces across channels."""

from collections.abc import Iterator
from contextlib import contextmanager

from tvm.script.ir_builder import tirx as T

from normfuse.formats.cuda_program import WARP
from normfuse.kernels.cuda.schedules.kernel import KernelBody, Normalizer, as_int64, divide, intrinsic, when
from normfuse.kernels.cuda.schedules.statistics import PivotSums, barrier, warp_allreduce
from normfuse.kernels.formula import Expr


def write_factors(k: KernelBody, chunks: Expr, runs: int, most_threads: int) -> None:
    """Replace the first of each channel's `chunks` records with its factor, using one block for each sample.

    The launch has the same grid as the other two, because the grid size tells how many records a channel has.
    """
    channels, threads = k.spec.channels, T.cast(intrinsic("block_size", "uint32"), "int32")
    sample, within = divide(T.cast(k.block, "int32"), T.Bind(chunks * runs))
    warp, lane = divide(k.thread, WARP)
    warp_totals = T.alloc_buffer((most_threads // WARP,), "float32", scope="shared")

    @contextmanager
    def each_channel() -> Iterator[Expr]:
        """Loop over this thread's channels, and yield the index of each one's first record."""
        with T.serial(T.truncdiv(channels - 1 - k.thread + threads, threads)) as turn:
            yield T.Bind(
                (as_int64(sample) * channels + as_int64(turn * threads + k.thread)) * as_int64(chunks)
            )

    with when(within == 0):
        own = _zero()
        with each_channel() as first:
            squares = _zero()
            with T.serial(chunks, annotations={"pragma_unroll": 4}) as chunk:
                T.buffer_store(
                    squares, squares[0] + PivotSums(*k.scratch.load(first + as_int64(chunk))).second, [0]
                )
            length = T.Bind(T.sqrt(squares[0]))
            k.scratch.store(first, [length] * 4)
            T.buffer_store(own, own[0] + length, [0])
        (of_warp,) = warp_allreduce([own[0]], WARP)
        with when(lane == 0):
            T.buffer_store(warp_totals, of_warp, [warp])
        barrier()
        of_lane = T.Bind(T.if_then_else(lane * WARP < threads, warp_totals[lane], T.float32(0)))
        divisor = T.Bind(warp_allreduce([of_lane], WARP)[0] / T.float32(channels) + T.float32(k.spec.eps))
        with each_channel() as first:
            k.scratch.store(first, [T.Bind(k.scratch.load(first)[0] / divisor)] * 4)


def read_factor(k: KernelBody, record: Expr) -> Normalizer:
    return Normalizer(T.float32(0), T.float32(0), k.scratch.load(record)[0])


def _zero() -> Expr:
    variable = T.alloc_buffer((1,), "float32", scope="local")
    T.buffer_store(variable, T.float32(0), [0])
    return variable
