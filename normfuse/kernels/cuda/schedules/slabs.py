"""Groups of a channels-last tensor.

A block takes a slab, some channels by many positions, whatever groups that cuts. Each thread stays on one
vector of channels, so it loads gains and statistics once.
"""

from math import gcd

from tvm.script.ir_builder import tirx as T

from normfuse.kernels.cuda.program import Count, Plan, ceil_div
from normfuse.kernels.cuda.schedules import streaming
from normfuse.kernels.cuda.schedules.kernel import Kernel, Module, Place, divide, when, wide
from normfuse.kernels.cuda.schedules.statistics import merge_across, power_of_two
from normfuse.kernels.cuda.schedules.streaming import BLOCK, DEPTH, Sweep
from normfuse.kernels.formula import Expr
from normfuse.kernels.variant import DTYPES


def plans(module: Module, lanes: int) -> list[Plan]:
    spec = module.variant.spec
    vectors, group_size = spec.channels // lanes, spec.channels // spec.groups
    width = _slab_width(vectors, lanes * DTYPES[spec.dtype])
    slabs, length = ceil_div(vectors, width), BLOCK // width * DEPTH
    piece = gcd(lanes, group_size)  # So many neighbouring lanes are always of one group.
    pieces = lanes // piece
    records = Count(group_size // piece, per=1, tile=length)  # A group's, by piece and then by chunk.

    def locate(k: Kernel) -> tuple[Sweep, Expr, Expr, Expr, Expr]:
        """The thread's sweep, whether its channels exist, its first piece, its chunk, and the chunk count."""
        chunks = streaming.records_of(k, Count(per=1, tile=length))
        rest, slab = divide(k.block, slabs)
        batch, chunk = divide(rest, chunks)
        height, across = divide(k.thread, width)
        wanted = T.Bind(slab * width + wide(across))
        index = T.Bind(T.min(wanted, vectors - 1))

        def place(i: Expr) -> Place:
            line = T.Bind(chunk * length + wide(i))
            return Place(batch, line, index, (batch * k.positions + line) * vectors + index)

        k.hold_parameters(place(T.int32(0)))
        sweep = Sweep(k, place, height, BLOCK // width, streaming.part(k.positions, chunk * length, length))
        return sweep, wanted == index, T.Bind((batch * vectors + index) * pieces), chunk, chunks

    def gather(k: Kernel) -> None:
        sweep, wanted, first_piece, chunk, chunks = locate(k)
        moments = sweep.moments(pieces)
        merge_across(k, moments, width, BLOCK)
        with when(T.And(wanted, k.thread < width)):
            for i, statistic in enumerate(moments):
                streaming.save(k, (first_piece + i) * chunks + chunk, statistic)

    def apply(k: Kernel) -> None:
        sweep, wanted, first_piece, _, chunks = locate(k)
        groups = [T.truncdiv(first_piece + i, records.times) for i in range(pieces)]
        sweep.write([streaming.merged(k, group * records.times * chunks) for group in groups], wanted)

    blocks = Count(slabs, per=1, tile=length)
    launches = (
        module.launch(gather, lanes, blocks, BLOCK),
        streaming.merge_launch(module, lanes, Count(spec.groups), records),
        module.launch(apply, lanes, blocks, BLOCK),
    )
    return [module.plan(lanes, *launches, records=Count(spec.channels // piece, per=1, tile=length))]


def _slab_width(vectors: int, vector_bytes: int) -> int:
    """The power of two that leaves the fewest threads idle, of those that read 64 bytes or more in a row."""
    widths = [w for w in (32, 16, 8, 4) if w * vector_bytes >= 64]
    return min(power_of_two(vectors), min(widths, key=lambda w: ceil_div(vectors, w) * w))
