"""A block on its run: where each thread stands, and how the threads' sums become each group's normalizer."""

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
    pool,
    pool_stored,
    power_of_two,
)
from normfuse.kernels.cuda.schedules.tiles import Column
from normfuse.kernels.cuda.schedules.tilings import Tiling
from normfuse.kernels.formula import Expr


@dataclass(frozen=True)
class Partials:
    """Stored sums that are yet to be pooled: `count` for each group of the run."""

    load: Callable[[Expr, Expr], PivotSums]
    """Takes the group, and the number of the sums within it."""
    count: Expr
    most: int = UNLIMITED
    """A bound on `count`."""


class Records:
    """An array of four floats each in shared memory."""

    def __init__(self, count: int) -> None:
        self.buffer = T.alloc_buffer((count,), "float32x4", scope="shared")

    def load(self, index: Expr) -> list[Expr]:
        return split(T.Bind(self.buffer[index]), 4)

    def store(self, index: Expr, fields: Sequence[Expr]) -> None:
        T.buffer_store(self.buffer, join(fields), [index])


class Block:
    """Its size is chosen at the launch, up to `most_threads`. Threads beyond the last whole row are idle."""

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
        return self._share_by_warp(pool(self.k.formula, totals[0].sums, self._lane, WARP))

    def spread(self, partials: Partials) -> Partials:
        """Let all warps pool a lone group's sums, of which there may be a thousand."""
        if not self._is_one_column:
            return partials
        indices = (self.k.thread, partials.count, self.threads)
        return self._share_by_warp(
            pool_stored(self.k, lambda i: partials.load(0, i), indices, self._lane, WARP)
        )

    @contextmanager
    def each_group(self, partials: Partials) -> Iterator[tuple[Expr, PivotSums, Expr, int]]:
        """A team of threads pools each group. Gives the group, its total, the member and the team size."""
        groups = self.tiling.groups
        team = max(1, min(WARP, power_of_two(partials.most), self.most_threads // power_of_two(groups)))
        (own, member), teams = divide(self.k.thread, team), T.Bind(T.truncdiv(self.threads, team))
        # A warp goes round as one, since shuffles need all its threads. One with no group does nothing.
        warps_first = T.Bind(T.truncdiv(self.k.thread, WARP) * (WARP // team))
        done = T.alloc_buffer((1,), "int32", scope="local")
        T.buffer_store(done, 0, [0])
        with T.While(done[0] + warps_first < groups):
            wanted = T.Bind(done[0] + own)
            group = T.Bind(T.min(wanted, groups - 1))
            indices = (member, partials.count, team if partials.most > team else None)
            total = pool_stored(self.k, lambda i: partials.load(group, i), indices, member, team)
            with when(wanted == group):
                yield group, total, member, team
            T.buffer_store(done, done[0] + teams, [0])

    def normalizer_table(self) -> Records:
        return Records(self.tiling.groups)

    def tabulate(self, partials: Partials, table: Records) -> None:
        """Write each group's normalizer, for `look_up` to read."""
        with self.each_group(partials) as (group, total, member, _), when(member == 0):
            self.enter(table, group, total)

    def enter(self, table: Records, group: Expr, total: PivotSums) -> None:
        each = total.normalizer(self.k.formula)
        table.store(group, [each.high, each.low, each.factor, T.float32(0)])

    def look_up(self, table: Records) -> list[Normalizer]:
        """The normalizer of each of this thread's pieces."""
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
