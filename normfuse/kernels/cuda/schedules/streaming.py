"""The steps of every schedule whose data does not stay in registers.

A block that sees all of a statistic's data sweeps it twice, the second time from cache. Where many blocks
share a statistic it takes three kernels: each block leaves records of its part in the scratch memory, `merge`
turns a statistic's records into one normalizer, and the blocks sweep again. Nothing is atomic, and no block
waits for another.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace

from tvm.script.ir_builder import tirx as T

from normfuse.kernels.cuda.program import WARP, Count, Launch
from normfuse.kernels.cuda.schedules.kernel import Kernel, Module, Normalizer, Place, when, wide
from normfuse.kernels.cuda.schedules.statistics import Moments, block_size, merge_across
from normfuse.kernels.formula import Expr

IN_FLIGHT = 4
"""Vectors that a thread loads before it uses any."""

BLOCK = 256
DEPTH = 2 * IN_FLIGHT
"""Vectors a thread, where blocks share a statistic."""


@dataclass(frozen=True)
class Sweep:
    """A thread's share of its block's `count` vectors: `first`, `first + step` and so on."""

    kernel: Kernel
    place: Callable[[Expr], Place]
    first: Expr
    step: Expr
    count: Expr

    def moments(self, pieces: int = 1) -> list[Moments]:
        """One statistic for each of `pieces` equal runs of lanes."""
        moments, size = [Moments(self.kernel) for _ in range(pieces)], self.kernel.lanes // pieces
        with self._tiles() as tile:
            for i, statistic in enumerate(moments):
                statistic.add([(valid, values[i * size : (i + 1) * size]) for valid, _, values in tile])
        return moments

    def write(self, normalizers: Sequence[Normalizer], wanted: Expr = True) -> None:
        with when(wanted), self._tiles() as tile:
            for _, place, values in tile:
                self.kernel.write(place, values, normalizers)

    @contextmanager
    def _tiles(self) -> Iterator[list[tuple[Expr, Place, list[Expr]]]]:
        start, count = _variable(self.first), _variable(self.count)
        with T.While(start[0] < count[0]):
            indices = [T.Bind(start[0] + i * self.step) for i in range(IN_FLIGHT)]
            # Past the end a thread redoes its first vector. Under a branch, each load would wait its turn.
            places = [self.place(T.Bind(T.Select(i < count[0], i, indices[0]))) for i in indices]
            yield [(i < count[0], at, self.kernel.read(at)) for i, at in zip(indices, places, strict=True)]
            T.buffer_store(start, start[0] + IN_FLIGHT * self.step, [0])


def _variable(value: Expr) -> Expr:
    """TVM cannot see through a register, which saves it seconds of simplifying what depends on it."""
    register = T.alloc_buffer((1,), "int32", scope="local")
    T.buffer_store(register, value, [0])
    return register


def part(total: Expr, done: Expr, most: int) -> Expr:
    """How many of `total` a block takes that starts at `done`."""
    return T.Bind(T.cast(T.min(total - done, most), "int32"))


def records_of(k: Kernel, records: Count) -> Expr:
    """How many records a statistic has."""
    tiles = (
        T.truncdiv(k.positions * records.per + (records.tile - 1), records.tile)
        if records.per
        else T.int64(1)
    )
    return T.Bind(tiles * records.times)


def save(k: Kernel, record: Expr, moments: Moments) -> None:
    k.scratch.store(record, moments.fields)


def merged(k: Kernel, first_record: Expr) -> Normalizer:
    """What `merge` left in place of a statistic's first record."""
    return Normalizer(*k.scratch.load(first_record)[:3])


def merge_launch(module: Module, lanes: int, statistics: Count, records: Count) -> Launch:
    """One block a statistic. `records` counts one statistic's, which lie together."""

    def merge(k: Kernel) -> None:
        count, total = records_of(k, records), Moments(k)
        first, threads = T.Bind(k.block * count), wide(block_size())
        with T.serial(T.truncdiv(count - wide(k.thread) + threads - 1, threads)) as turn:
            total.merge(k.scratch.load(first + turn * threads + wide(k.thread)))
        merge_across(k, [total], 1, BLOCK)
        with when(k.thread == 0):
            result = total.normalizer()
            k.scratch.store(first, [result.high, result.low, result.factor, T.float32(0)])

    return module.launch(merge, lanes, statistics, BLOCK, warps=replace(records, over=WARP))
