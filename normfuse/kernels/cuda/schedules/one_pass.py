"""One launch that reads its data once: a block, or a cluster of blocks, holds a run in registers.

Each block of a cluster writes its groups' sums to the shared memory of all the others. After one barrier they
all reduce the same sums in the same order, and so get the same statistics.
"""

from collections.abc import Iterator
from dataclasses import replace

from tvm.script.ir_builder import tirx as T

from normfuse.formats.cuda_program import (
    MULTIPROCESSORS,
    UNLIMITED,
    WARP,
    Launch,
    LaunchPlan,
    ceil_div,
)
from normfuse.formats.variant import DTYPES
from normfuse.kernels.cuda.schedules.block import Block, Partials, Records
from normfuse.kernels.cuda.schedules.kernel import KernelBody, Module, Normalizer, intrinsic, when
from normfuse.kernels.cuda.schedules.statistics import PivotSums
from normfuse.kernels.cuda.schedules.tiles import after_operands, is_rounded, registers
from normfuse.kernels.cuda.schedules.tilings import MOST_CLUSTER, Slabs, Tiling
from normfuse.kernels.formula import Expr

_MOST_SLOTS = 8
_DATA_REGISTERS = 64
"""The registers for data. Each of 512 threads can have 128, and the rest hold addresses and coefficients."""
_LARGEST_BLOCK, _FEW_DATA_REGISTERS = 640, 48
"""A block of 640 threads has 96 registers each, enough to hold a U-Net's 80 KB group without clusters."""
_CLUSTERS = (1, 2, 4, MOST_CLUSTER)
_SMALL_BLOCK = 256
"""Several blocks of this size share a multiprocessor, so that one loads while another computes."""
_NEARLY_ALL = MULTIPROCESSORS * 3 // 4


def plans(module: Module, tiling: Tiling) -> list[LaunchPlan]:
    variant, lanes = module.variant, tiling.lanes
    most_threads = tiling.most_threads(MOST_CLUSTER if tiling.is_splittable else 1)
    held = registers(variant, tiling, ["x"]) if is_rounded(variant) else lanes
    before = registers(variant, tiling, variant.spec.before_operands)
    after = registers(variant, tiling, after_operands(variant.spec))
    slots = max(1, min(_MOST_SLOTS, _DATA_REGISTERS // (held + after)))
    if tiling.fixed_length and not tiling.is_splittable:
        slots = min(slots, tiling.fixed_length)
    if tiling.width == tiling.pieces == 1 and slots * max(before, held + after) <= _FEW_DATA_REGISTERS:
        most_threads = _LARGEST_BLOCK
    in_flight = ceil_div(slots, ceil_div(slots * before, _DATA_REGISTERS))

    def hold(k: KernelBody) -> None:
        _hold(Block(k, tiling, most_threads), slots, in_flight)

    shapes = list(_Shapes(module, tiling, most_threads, slots).all())
    if not shapes or (tiling.fixed_length and not module.schedule.one_pass):
        return []
    # The kernel is compiled even for a candidate that never launches it, so that candidates share one image.
    kernel = module.launch(hold, lanes, tiling.runs, most_threads)
    return [
        replace(plan, launches=(replace(plan.launches[0], kernel=kernel.kernel),))
        for plan in shapes
        if module.schedule.one_pass
    ]


def _hold(block: Block, slots: int, in_flight: int) -> None:
    k, tiling = block.k, block.tiling
    size, rank, run = T.int32(1), T.int32(0), T.cast(k.block, "int32")
    if tiling.is_splittable:
        size, rank = intrinsic("cluster_size"), intrinsic("cluster_rank")
        # This divides by a cluster size of 1, 2, 4 or 8. %clusterid is not used, because the assembler
        # derives it in float32, which is inexact for a huge grid.
        run = T.Bind(run >> ((size >> 1) - (size >> 3)))
        with when(size > 1):
            _call("cluster_arrive_relaxed")
    column = block.column(run, T.int64(0), tiling.length(k), T.Bind(block.height * size))
    tile = column.tile(rank * block.height + block.down, slots)

    totals, kept = block.accumulators(), []
    for start in range(0, slots, in_flight):
        column.fetch(tile[start : start + in_flight], k.spec.before_operands)
        if start == 0:
            column.hold_parameters(k.spec.before_operands)
        kept += [slot.keep(totals, is_first=slot is tile[0]) for slot in tile[start : start + in_flight]]

    # These loads are in flight while the sums are reduced.
    column.fetch(tile, after_operands(k.spec))
    partials = block.share(totals)
    normalizers = (
        _across_cluster(block, partials, size, rank) if tiling.is_splittable else block.normalizers(partials)
    )
    folded = column.folded(normalizers)
    for slot, values in zip(tile, kept, strict=True):
        with when(slot.valid):
            slot.write(values(), folded)


def _across_cluster(block: Block, partials: Partials, size: Expr, rank: Expr) -> list[Normalizer]:
    groups, table = block.tiling.groups, block.normalizer_table()
    inbox = Records(groups * MOST_CLUSTER)
    with when(size > 1):
        _call("cluster_wait")  # A block's shared memory exists only once it has started.
    with block.each_group(partials) as (group, total, thread_in_group, threads_per_group):
        with when(T.And(size == 1, thread_in_group == 0)):
            block.enter(table, group, total)
        for first in range(0, MOST_CLUSTER, threads_per_group):
            with when(T.And(size > 1, first + thread_in_group < size)):
                place = T.address_of(inbox.buffer[group * MOST_CLUSTER + rank])
                _call("cluster_store", place, first + thread_in_group, *total.fields)
    with when(size > 1):
        # No block accesses another after this barrier, so each may exit on its own.
        _call("cluster_arrive")
        _call("cluster_wait")
        block.tabulate(
            Partials(lambda group, i: PivotSums(*inbox.load(group * MOST_CLUSTER + i)), size, MOST_CLUSTER),
            table,
        )
    return block.look_up(table)


def _call(name: str, *arguments: Expr) -> None:
    T.evaluate(T.call_extern("void", name, *arguments))


class _Shapes:
    """Chooses the sizes of blocks and clusters from the number of runs and their length."""

    def __init__(self, module: Module, tiling: Tiling, most_threads: int, slots: int) -> None:
        self.module, self.tiling, self.slots, self.largest = module, tiling, slots, most_threads
        self.large = min(2 * _SMALL_BLOCK, most_threads)
        self.small = self.large if tiling.width > WARP else min(_SMALL_BLOCK, most_threads)

    def all(self) -> Iterator[LaunchPlan]:
        """Yield the plans, best first: the smallest cluster that holds a run and keeps the GPU busy."""
        clusters, slots = _CLUSTERS if self.tiling.is_splittable else (1,), self.slots
        for cluster in clusters:
            yield from self._plan(cluster, self.small, slots, slots, least_blocks=4 * MULTIPROCESSORS)
            yield from self._plan(cluster, self.small, slots, 4, least_blocks=MULTIPROCESSORS + 1)
            yield from self._plan(cluster, self.large, min(slots, 4), 2, least_blocks=_NEARLY_ALL)
            yield from self._plan(cluster, self.large, min(slots, 2), 2)
        yield from self._plan(clusters[-1], self.large, slots, 2)
        # Without clusters, one full block still beats two launches unless most of the GPU would be idle.
        yield from self._plan(1, self.largest, slots, 4, least_blocks=_NEARLY_ALL // 3)

    def _plan(
        self, cluster: int, threads: int, most_slots: int, slots: int, least_blocks: int = 0
    ) -> Iterator[LaunchPlan]:
        """Yield a plan, if one fits, whose blocks grow up to `threads` threads with `slots` vectors each.

        For longer runs, each thread holds up to `most_slots`.
        """
        module, tiling, spec = self.module, self.tiling, self.module.variant.spec
        unit = ceil_div(tiling.width, WARP)  # This many warps hold one row of threads.
        most_warps = threads // WARP // unit * unit
        most_positions = tiling.most_positions(most_warps * WARP // tiling.width * most_slots * cluster)
        if not most_positions:
            return
        warps = tiling.tiles(unit * WARP // tiling.width * min(slots, most_slots) * cluster, unit)
        warps = replace(warps, times=min(warps.times, most_warps), most=most_warps)
        blocks = replace(tiling.runs, times=tiling.runs.times * cluster)
        most_rows, most_bytes = UNLIMITED, module.schedule.most_cluster_bytes
        if cluster > 1 and isinstance(tiling, Slabs):
            most_rows = most_bytes // (spec.channels * DTYPES[spec.dtype])
        yield module.plan(
            tiling.lanes,
            Launch("", blocks, most_warps, warps, cluster),
            most_positions=most_positions,
            # If the number of runs grows with the positions, there are assumed to be enough of them.
            least_batch=0 if tiling.runs.per else ceil_div(least_blocks, blocks.times),
            most_rows=most_rows,
        )
