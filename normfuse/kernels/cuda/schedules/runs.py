"""Statistics whose data a block walks in memory order: groups, and rows too wide for registers.

A run of up to `LONGEST_WHOLE` elements takes one block, sized to it, and one launch. A longer one is cut
into chunks.
"""

from abc import ABC, abstractmethod
from math import gcd

from tvm.script.ir_builder import tirx as T

from normfuse.kernels.cuda.program import UNLIMITED, WARP, Count, Plan, ceil_div
from normfuse.kernels.cuda.schedules import streaming
from normfuse.kernels.cuda.schedules.kernel import Kernel, Module, Place, divide, when, wide
from normfuse.kernels.cuda.schedules.statistics import block_size, merge_across
from normfuse.kernels.cuda.schedules.streaming import BLOCK, DEPTH, IN_FLIGHT, Sweep
from normfuse.kernels.formula import Expr
from normfuse.kernels.variant import DTYPES

LONGEST_WHOLE = 48 * 1024
"""Short enough that the runs in flight on a whole GPU are still in its L2 cache for the second sweep."""

_CHUNK = BLOCK * DEPTH


class Runs(ABC):
    """How one layout is cut into runs."""

    def __init__(self, module: Module, lanes: int) -> None:
        self.module, self.lanes, self.spec = module, lanes, module.variant.spec
        self.channels = self.spec.channels // self.spec.groups

    @abstractmethod
    def sweep(self, k: Kernel, run: Expr, start: Expr, most: int) -> Sweep:
        """Up to `most` vectors of a run, from its vector `start` on."""

    @property
    def runs(self) -> Count:
        return Count(self.spec.groups)

    def tiles(self, vectors: int) -> Count:
        """How many tiles of that many vectors cover a run."""
        return Count(per=self.channels, tile=vectors * self.lanes)

    def whole_plan(self, **limits: int) -> Plan:
        # 1,024 threads get 64 registers each, too few to address and hold operands that broadcast.
        threads = 512 if self.module.variant.strided else 1024

        def whole(k: Kernel) -> None:
            sweep = self.sweep(k, k.block, T.int64(0), LONGEST_WHOLE)
            moments = sweep.moments()
            merge_across(k, moments, 1, threads)
            sweep.write([moments[0].normalizer()])

        launch = self.module.launch(whole, self.lanes, self.runs, threads, self.tiles(WARP * IN_FLIGHT))
        return self.module.plan(self.lanes, launch, **limits)

    def chunked_plan(self) -> Plan:
        module, lanes, chunks = self.module, self.lanes, self.tiles(_CHUNK)
        # Positions multiply either the runs or their length, never both.
        blocks = Count(self.runs.times * chunks.times, self.runs.per + chunks.per, chunks.tile)

        def chunk_of(k: Kernel) -> tuple[Expr, Sweep]:
            run, chunk = divide(k.block, streaming.records_of(k, chunks))
            return k.block - chunk, self.sweep(k, run, T.Bind(chunk * _CHUNK), _CHUNK)

        def gather(k: Kernel) -> None:
            moments = chunk_of(k)[1].moments()
            merge_across(k, moments, 1, BLOCK)
            with when(k.thread == 0):
                streaming.save(k, k.block, moments[0])

        def apply(k: Kernel) -> None:
            first_record, sweep = chunk_of(k)
            sweep.write([] if self.spec.kind == "affine" else [streaming.merged(k, first_record)])

        last = module.launch(apply, lanes, blocks, BLOCK)
        if self.spec.kind == "affine":
            return module.plan(lanes, last)
        merge = streaming.merge_launch(module, lanes, self.runs, chunks)
        return module.plan(lanes, module.launch(gather, lanes, blocks, BLOCK), merge, last, records=blocks)


class Planes(Runs):
    """Channels first: a group is contiguous. An affine map treats each sample as one group."""

    def sweep(self, k: Kernel, run: Expr, start: Expr, most: int) -> Sweep:
        plane = T.Bind(k.in_vectors(k.positions))
        batch, group = divide(run, self.spec.groups)
        planes_before, into_plane = divide(start, plane)
        # A block is shorter than 2^30 vectors, so capping planes there lets it divide in 32 bits.
        capped, left = (streaming.part(plane, done, 2**30) for done in (0, into_plane))

        def place(i: Expr) -> Place:
            crossed = T.Bind(
                wide(T.truncdiv(T.cast(i + (capped - left), "uint32"), T.cast(capped, "uint32")))
            )
            line = T.Bind(group * self.channels + planes_before + crossed)
            offset = run * self.channels * plane + start + wide(i)
            return Place(batch, line, into_plane + wide(i) - crossed * plane, offset)

        return Sweep(k, place, k.thread, block_size(), streaming.part(plane * self.channels, start, most))


class WideRows(Runs):
    @property
    def runs(self) -> Count:
        return Count(per=1)

    def tiles(self, vectors: int) -> Count:
        return Count(ceil_div(self.channels, vectors * self.lanes))

    def sweep(self, k: Kernel, run: Expr, start: Expr, most: int) -> Sweep:
        vectors = T.int64(self.channels // self.lanes)
        batch, line = divide(run, k.positions)

        def place(i: Expr) -> Place:
            return Place(batch, line, start + wide(i), run * vectors + start + wide(i))

        return Sweep(k, place, k.thread, block_size(), streaming.part(vectors, start, most))


class Strips(Runs):
    """Channels last: a group is a strip, a few channels wide, through all positions. It is never cut."""

    def sweep(self, k: Kernel, run: Expr, start: Expr, most: int) -> Sweep:
        width = self.channels // self.lanes
        batch, group = divide(run, self.spec.groups)

        def place(i: Expr) -> Place:
            line, across = map(wide, divide(i, width))
            index = T.Bind(group * width + across)
            return Place(
                batch, line, index, (batch * k.positions + line) * (width * self.spec.groups) + index
            )

        return Sweep(k, place, k.thread, block_size(), streaming.part(k.positions * width, start, most))


def plane_plans(module: Module, lanes: int) -> list[Plan]:
    planes = Planes(module, lanes)
    if planes.spec.kind == "affine":
        return [planes.chunked_plan()]
    return [planes.whole_plan(most_positions=LONGEST_WHOLE // planes.channels), planes.chunked_plan()]


def wide_row_plans(module: Module, lanes: int) -> list[Plan]:
    rows = WideRows(module, lanes)
    whole = rows.channels <= LONGEST_WHOLE and rows.spec.kind != "affine"
    return [rows.whole_plan() if whole else rows.chunked_plan()]


def strip_plans(module: Module, lanes: int) -> list[Plan]:
    """Narrow strips waste much of each sector, which saving two launches only repays on a small batch."""
    strips = Strips(module, gcd(lanes, module.variant.spec.channels // module.variant.spec.groups))
    strip_bytes = strips.channels * DTYPES[strips.spec.dtype]
    if strip_bytes < 16 or strips.lanes == 1:
        return []
    most_batch = UNLIMITED if strip_bytes >= 64 else 4
    return [strips.whole_plan(most_positions=LONGEST_WHOLE // strips.channels, most_batch=most_batch)]
