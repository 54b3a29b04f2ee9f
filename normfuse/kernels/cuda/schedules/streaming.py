"""The steps of every schedule whose data does not stay in registers.

Such data is cut into runs, each of which holds all that its statistics need. A block that takes a whole run
sweeps it twice, the second time from cache. Where that would leave multiprocessors idle, or a run is long,
several blocks share it, in two kernels: `gather` leaves each block's statistics in the scratch memory, and
`apply` merges those of its run and sweeps again. Nothing is atomic, and no block waits for another.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

from tvm.script.ir_builder import tirx as T

from normfuse.formats.cuda_program import Extent, Launch, LaunchPlan, ceil_div
from normfuse.formats.variant import DTYPES
from normfuse.kernels.cuda.schedules.kernel import (
    IN_FLIGHT,
    KernelBody,
    Module,
    Normalizer,
    Place,
    divide,
    when,
    wide,
)
from normfuse.kernels.cuda.schedules.statistics import RunningMoments, grid_size
from normfuse.kernels.formula import Expr

LONGEST_WHOLE = 48 * 1024
"""Short enough that the runs in flight on a whole GPU are still in its L2 cache for the second sweep."""

_SMALL_BYTES = 2**19
"""A GPU reads this much in less time than a second launch takes."""


@dataclass(frozen=True)
class Sweep:
    """A thread's share of its block's `count` items. It is one of `sharers`, and `own` is its number."""

    kernel: KernelBody
    place: Callable[[Expr], Place]
    own: Expr
    sharers: Expr
    count: Expr
    consecutive: bool = False
    """The items that a thread has in flight are neighbours, instead of `sharers` apart."""

    def moments(self, pieces: int = 1) -> list[RunningMoments]:
        """One statistic for each of `pieces` equal runs of lanes."""
        moments, size = [RunningMoments(self.kernel) for _ in range(pieces)], self.kernel.lanes // pieces
        with self._tiles() as tile:
            for i, statistic in enumerate(moments):
                statistic.add([(valid, values[i * size : (i + 1) * size]) for valid, _, values in tile])
        return moments

    def write(self, normalizers: Sequence[Normalizer], wanted: Expr = True) -> None:
        with when(wanted), self._tiles() as tile:
            self.kernel.write([(place, values) for _, place, values in tile], normalizers)

    @contextmanager
    def _tiles(self) -> Iterator[list[tuple[Expr, Place, list[Expr]]]]:
        first, gap = (self.own * IN_FLIGHT, 1) if self.consecutive else (self.own, self.sharers)
        start, count = _variable(first), _variable(self.count)
        with T.While(start[0] < count[0]):
            indices = [T.Bind(start[0] + i * gap) for i in range(IN_FLIGHT)]
            # Past the end a thread redoes its first vector. Under a branch, each load would wait its turn.
            places = [self.place(T.Bind(T.Select(i < count[0], i, indices[0]))) for i in indices]
            yield [(i < count[0], at, self.kernel.read(at)) for i, at in zip(indices, places, strict=True)]
            T.buffer_store(start, start[0] + IN_FLIGHT * self.sharers, [0])


def _variable(value: Expr) -> Expr:
    """TVM cannot see through a register, which saves it seconds of simplifying what depends on it."""
    register = T.alloc_buffer((1,), "int32", scope="local")
    T.buffer_store(register, value, [0])
    return register


@dataclass(frozen=True)
class Chunk:
    """A block's part of a run: number `index` of `count`. The parts are whole tiles, shared out evenly."""

    run: Expr
    index: Expr
    count: Expr

    @staticmethod
    def of(k: KernelBody, runs: Extent, *, backward: bool = False) -> "Chunk":
        """A second sweep goes backward, so that it starts with what the first has left in the L2 cache."""
        blocks = wide(grid_size())
        count = T.Bind(T.truncdiv(blocks, k.batch * runs.times * (k.positions if runs.per else 1)))
        return Chunk(*divide(blocks - 1 - k.block if backward else k.block, count), count)

    def span(self, length: Expr, tile: Expr) -> tuple[Expr, Expr]:
        """Where it starts in a run of that length, and how long it is."""
        tile = T.Bind(wide(tile))
        tiles = T.Bind(T.truncdiv(length + tile - 1, tile))
        start, end = (T.Bind(T.truncdiv((self.index + i) * tiles, self.count) * tile) for i in (0, 1))
        return start, T.Bind(T.cast(T.min(end, length) - start, "int32"))


def whole_plans(module: Module, lanes: int, launch: Launch, most_positions: int) -> list[LaunchPlan]:
    """One launch with a block for each run: where there is a run for each multiprocessor, or little data."""
    spec = module.variant.spec
    least_batch = ceil_div(module.schedule.least_whole_runs, launch.blocks.times)
    most_rows = _SMALL_BYTES // (spec.channels * DTYPES[spec.dtype])
    return [
        module.plan(lanes, launch, most_positions=most_positions, least_batch=least_batch),
        module.plan(lanes, launch, most_positions=most_positions, most_rows=most_rows),
    ]
