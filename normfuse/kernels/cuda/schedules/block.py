"""A thread block at work on one run: its threads' positions, and the reduction of their sums per group."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

from tvm.script.ir_builder import tirx as T

from normfuse.formats.cuda_program import UNLIMITED, WARP
from normfuse.kernels.cuda.schedules.kernel import (
    KernelBody,
    Normalizer,
    divide,
    intrinsic,
    join,
    split,
    when,
)
from normfuse.kernels.cuda.schedules.statistics import (
    Accumulator,
    PivotSums,
    barrier,
    power_of_two,
    reduce_stored,
    reduce_sums,
)
from normfuse.kernels.cuda.schedules.tiles import Column
from normfuse.kernels.cuda.schedules.tilings import Tiling
from normfuse.kernels.formula import Expr


@dataclass(frozen=True)
class Partials:
    """Stored partial sums that are still to be reduced: `count` of them for each group of the run."""

    load: Callable[[Expr, Expr], PivotSums]
    """Loads one partial sum, given the group and the index within that group."""
    count: Expr
    most: int = UNLIMITED
    """A compile-time upper bound on `count`."""


class Records:
    """An array of float4 records in shared memory."""

    def __init__(self, count: int) -> None:
        self.buffer = T.alloc_buffer((count,), "float32x4", scope="shared")

    def load(self, index: Expr) -> list[Expr]:
        return split(T.Bind(self.buffer[index]), 4)

    def store(self, index: Expr, fields: Sequence[Expr]) -> None:
        T.buffer_store(self.buffer, join(fields), [index])


class Block:
    """A thread block, as rows of `tiling.width` threads.

    Its size is chosen at launch, up to `most_threads`, and threads beyond the last whole row are idle.
    """

    def __init__(self, k: KernelBody, tiling: Tiling, most_threads: int) -> None:
        self.k, self.tiling, self.most_threads = k, tiling, most_threads
        self.threads = T.Bind(T.cast(intrinsic("block_size", "uint32"), "int32"))
        self.height = T.Bind(T.truncdiv(self.threads, tiling.width))
        self.down, self.across = divide(k.thread, tiling.width)

    def column(self, run: Expr, start: Expr, count: Expr, step: Expr) -> Column:
        """This thread's share of `count` items from `start` on."""
        k, tiling = self.k, self.tiling
        is_busy = tiling.has_column(k, run, self.across)
        if WARP % tiling.width:
            is_busy = T.And(is_busy, self.down < self.height)
        end = k.formula.opaque(T.Select(is_busy, T.cast(count, "int32"), T.int32(0)))
        return Column(k, tiling, tiling.placer(k, run, self.across, start), step, end)

    def accumulators(self) -> list[Accumulator]:
        return [Accumulator(self.k.formula) for _ in range(self.tiling.pieces)]

    def share(self, totals: Sequence[Accumulator]) -> Partials:
        """Put the threads' sums where the whole block can read them."""
        if not self._is_one_column:
            return self._share_by_thread(totals)
        return self._share_by_warp(reduce_sums(self.k.formula, totals[0].sums, self._lane, WARP))

    def spread(self, partials: Partials) -> Partials:
        """Reduce a single group's partial sums with all warps first, since there may be a thousand."""
        if not self._is_one_column:
            return partials
        indices = (self.k.thread, partials.count, self.threads)
        return self._share_by_warp(
            reduce_stored(self.k, lambda i: partials.load(0, i), indices, self._lane, WARP)
        )

    @contextmanager
    def each_group(self, partials: Partials) -> Iterator[tuple[Expr, PivotSums, Expr, int]]:
        """Loop over the groups, each of which is reduced by a few neighbouring threads.

        Yields the group, its total, this thread's index among those threads, and their number.
        """
        groups = self.tiling.groups
        threads_per_group = max(
            1, min(WARP, power_of_two(partials.most), self.most_threads // power_of_two(groups))
        )
        (own, thread_in_group), groups_per_step = (
            divide(self.k.thread, threads_per_group),
            T.Bind(T.truncdiv(self.threads, threads_per_group)),
        )
        # All threads of a warp loop together, since shuffles need them all. A warp with no group skips the
        # loop.
        warps_first = T.Bind(T.truncdiv(self.k.thread, WARP) * (WARP // threads_per_group))
        done = T.alloc_buffer((1,), "int32", scope="local")
        T.buffer_store(done, 0, [0])
        with T.While(done[0] + warps_first < groups):
            wanted = T.Bind(done[0] + own)
            group = T.Bind(T.min(wanted, groups - 1))
            indices = (
                thread_in_group,
                partials.count,
                threads_per_group if partials.most > threads_per_group else None,
            )
            total = reduce_stored(
                self.k, lambda i: partials.load(group, i), indices, thread_in_group, threads_per_group
            )
            with when(wanted == group):
                yield group, total, thread_in_group, threads_per_group
            T.buffer_store(done, done[0] + groups_per_step, [0])

    def normalizer_table(self) -> Records:
        return Records(self.tiling.groups)

    def tabulate(self, partials: Partials, table: Records) -> None:
        """Write each group's normalizer, for `look_up` to read."""
        with self.each_group(partials) as (group, total, thread_in_group, _), when(thread_in_group == 0):
            self.enter(table, group, total)

    def enter(self, table: Records, group: Expr, total: PivotSums) -> None:
        each = total.normalizer(self.k.formula)
        table.store(group, [each.high, each.low, each.factor, T.float32(0)])

    def look_up(self, table: Records) -> list[Normalizer]:
        """Wait for `table` to be written, and read the normalizer of each of this thread's pieces."""
        barrier()
        fields = [table.load(group) for group in self.own_groups()]
        if not self.k.formula.centred:
            return [Normalizer(T.float32(0), T.float32(0), factor) for _, _, factor, _ in fields]
        return [Normalizer(*each[:3]) for each in fields]

    def normalizers(self, partials: Partials) -> list[Normalizer]:
        self.tabulate(partials, table := self.normalizer_table())
        return self.look_up(table)

    def own_groups(self) -> list[Expr]:
        pieces, group_pieces = self.tiling.pieces, self.tiling.group_pieces
        return [T.Bind(T.truncdiv(self.across * pieces + piece, group_pieces)) for piece in range(pieces)]

    @property
    def _is_one_column(self) -> bool:
        return self.tiling.width == self.tiling.pieces == 1

    @property
    def _lane(self) -> Expr:
        return T.Bind(self.k.thread & (WARP - 1))

    def _share_by_warp(self, total: PivotSums) -> Partials:
        records = Records(self.most_threads // WARP)
        with when(self._lane == 0):
            records.store(T.truncdiv(self.k.thread, WARP), total.fields)
        barrier()
        warps = T.Bind(T.truncdiv(self.threads, WARP))
        return Partials(lambda _, i: PivotSums(*records.load(i)), warps, self.most_threads // WARP)

    def _share_by_thread(self, totals: Sequence[Accumulator]) -> Partials:
        tiling = self.tiling
        rows = -(-self.most_threads // tiling.width)
        records = Records(rows * tiling.pitch)
        for piece, total in enumerate(totals):
            records.store(self.down * tiling.pitch + piece * tiling.width + self.across, total.sums.fields)
        barrier()

        def load(group: Expr, i: Expr) -> PivotSums:
            row, within = divide(i, tiling.group_pieces)
            across, piece = divide(group * tiling.group_pieces + within, tiling.pieces)
            return PivotSums(*records.load(row * tiling.pitch + piece * tiling.width + across))

        return Partials(load, T.Bind(self.height * tiling.group_pieces), rows * tiling.group_pieces)
