"""Global response norm: a launch between the two of an instance norm, where the channels meet."""

from collections.abc import Iterator
from contextlib import contextmanager

from tvm.script.ir_builder import tirx as T

from normfuse.formats.cuda_program import WARP
from normfuse.kernels.cuda.schedules.kernel import KernelBody, Normalizer, divide, intrinsic, when, wide
from normfuse.kernels.cuda.schedules.statistics import PivotSums, barrier, lane_sums
from normfuse.kernels.formula import Expr


def write_factors(k: KernelBody, chunks: Expr, runs: int, most_threads: int) -> None:
    """Replace the first of each channel's `chunks` records with its factor. One block a sample does that.

    The launch has the grid of the other two, as that tells how many records a channel has.
    """
    channels, threads = k.spec.channels, T.cast(intrinsic("block_size", "uint32"), "int32")
    sample, within = divide(T.cast(k.block, "int32"), T.Bind(chunks * runs))
    warp, lane = divide(k.thread, WARP)
    warp_totals = T.alloc_buffer((most_threads // WARP,), "float32", scope="shared")

    @contextmanager
    def each_channel() -> Iterator[Expr]:
        """Gives the first record of each of this thread's channels."""
        with T.serial(T.truncdiv(channels - 1 - k.thread + threads, threads)) as turn:
            yield T.Bind((wide(sample) * channels + wide(turn * threads + k.thread)) * wide(chunks))

    with when(within == 0):
        own = _zero()
        with each_channel() as first:
            squares = _zero()
            with T.serial(chunks, annotations={"pragma_unroll": 4}) as chunk:
                T.buffer_store(
                    squares, squares[0] + PivotSums(*k.scratch.load(first + wide(chunk))).second, [0]
                )
            length = T.Bind(T.sqrt(squares[0]))
            k.scratch.store(first, [length] * 4)
            T.buffer_store(own, own[0] + length, [0])
        (of_warp,) = lane_sums([own[0]], WARP)
        with when(lane == 0):
            T.buffer_store(warp_totals, of_warp, [warp])
        barrier()
        of_lane = T.Bind(T.if_then_else(lane * WARP < threads, warp_totals[lane], T.float32(0)))
        divisor = T.Bind(lane_sums([of_lane], WARP)[0] / T.float32(channels) + T.float32(k.spec.eps))
        with each_channel() as first:
            k.scratch.store(first, [T.Bind(k.scratch.load(first)[0] / divisor)] * 4)


def read_factor(k: KernelBody, record: Expr) -> Normalizer:
    return Normalizer(T.float32(0), T.float32(0), k.scratch.load(record)[0])


def _zero() -> Expr:
    variable = T.alloc_buffer((1,), "float32", scope="local")
    T.buffer_store(variable, T.float32(0), [0])
    return variable
