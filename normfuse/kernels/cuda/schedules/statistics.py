"""Statistics of data that streams past. They merge in a fixed order, so every run gives the same bits."""

from collections.abc import Callable, Iterable, Sequence
from functools import reduce
from operator import add

from tvm.script.ir_builder import tirx as T

from normfuse.formats.cuda_program import WARP, ceil_div
from normfuse.kernels.cuda.schedules.kernel import KernelBody, Normalizer, divide, when
from normfuse.kernels.formula import Expr

Tile = Sequence[tuple[Expr, Sequence[Expr]]]
"""Runs of values, each with whether it counts. Those that count come first."""


def power_of_two(least: int) -> int:
    return 1 << (least - 1).bit_length()


def barrier() -> None:
    T.evaluate(T.tvm_storage_sync("shared"))


def exchange(value: Expr, lane_xor: Expr) -> Expr:
    return T.Bind(T.tvm_warp_shuffle_xor(T.uint32(0xFFFFFFFF), value, lane_xor, WARP, WARP))


def block_size() -> Expr:
    return T.cast(T.call_pure_extern("uint32", "block_size"), "int32")


def grid_size() -> Expr:
    return T.call_pure_extern("uint32", "grid_size")


def tree_sum(values: Sequence[Expr]) -> Expr:
    half = len(values) // 2
    return T.Bind(tree_sum(values[:half]) + tree_sum(values[half:])) if half else values[0]


def masked_sum(term: Callable[[Expr], Expr], tile: Iterable[tuple[Expr, Sequence[Expr]]]) -> Expr:
    # A chain within a run, which becomes fused multiply-adds, and a tree across runs, which rounds less.
    return tree_sum(
        [T.Bind(T.Select(valid, reduce(add, map(term, run)), T.float32(0))) for valid, run in tile]
    )


class RunningMoments:
    """A count, a mean in two parts and the sum of squares around it. Uncentred, the mean stays zero."""

    def __init__(self, k: KernelBody) -> None:
        self._formula = k.formula
        self._state = T.alloc_buffer((4,), "float32", scope="local")
        self.clear()

    @property
    def fields(self) -> list[Expr]:
        return [T.Bind(self._state[i]) for i in range(4)]

    def clear(self) -> None:
        self._assign([T.float32(0)] * 4)

    def add(self, tile: Tile) -> None:
        zero = T.float32(0)
        count = tree_sum([T.Select(valid, T.float32(len(run)), zero) for valid, run in tile])
        if not self._formula.centred:
            return self.merge([count, zero, zero, masked_sum(lambda v: v * v, tile)])
        pivot = tile[0][1][0]
        low = self._share(masked_sum(lambda v: v - pivot, tile), count)
        self.merge([count, pivot, low, masked_sum(lambda v: (v - pivot - low) * (v - pivot - low), tile)])

    def merge(self, other: Sequence[Expr]) -> None:
        """Chan's update. Either side may be empty."""
        count, high, low, squares = self.fields
        other_count, other_high, other_low, other_squares = other
        total = T.Bind(count + other_count)
        if not self._formula.centred:
            return self._assign([total, high, low, squares + other_squares])
        base = T.Bind(T.Select(count > 0, high, other_high))
        gap = T.Bind((other_high - base) + (other_low - low))
        step = T.Bind(gap * self._share(other_count, total))
        rest = T.Bind(low + step)
        mean = T.Bind(base + rest)
        self._assign([total, mean, rest - (mean - base), squares + other_squares + count * step * gap])

    def merge_share(
        self, load: Callable[[Expr], Sequence[Expr]], own: Expr, sharers: Expr, count: Expr
    ) -> None:
        """Merge statistics number `own`, `own + sharers` and so on, out of `count`."""
        with T.serial(T.truncdiv(T.cast(count, "int32") - own + sharers - 1, sharers)) as turn:
            self.merge(load(T.Bind(turn * sharers + own)))

    def normalizer(self) -> Normalizer:
        count, high, low, squares = self.fields
        return Normalizer(high, low, self._formula.inverse_root(squares / count))

    def _share(self, part: Expr, count: Expr) -> Expr:
        """part / count, where an empty set has a part of zero."""
        return T.Bind(self._formula.quotient(part, T.max(count, T.float32(1))))

    def _assign(self, fields: Sequence[Expr]) -> None:
        for i, value in enumerate(fields):
            T.buffer_store(self._state, value, [i])


def merge_across(k: KernelBody, moments: Sequence[RunningMoments], width: int, most_threads: int) -> None:
    """Leave in each thread the totals over the block's threads whose number is the same modulo `width`."""
    band = max(width, WARP)  # Threads that shuffles alone can serve.
    merge_by_shuffles(moments, width, band // width)
    most_bands = most_threads // band
    if most_bands == 1:
        return
    shared = T.alloc_buffer((len(moments), 4, most_bands, width), "float32", scope="shared")
    own_band, in_band = divide(k.thread, band)
    height, column = divide(in_band, width)
    bands = T.Bind(T.truncdiv(block_size(), band))
    with when(bands > 1):
        with when(height == 0):
            for m, statistic in enumerate(moments):
                for i, value in enumerate(statistic.fields):
                    T.buffer_store(shared, value, [m, i, own_band, column])
        barrier()
        readers = min(band // width, power_of_two(most_bands))
        for m, statistic in enumerate(moments):
            statistic.clear()
            with T.serial(ceil_div(most_bands, readers)) as turn:
                source = T.Bind(turn * readers + T.truncmod(height, readers))
                with when(source < bands):
                    statistic.merge([T.Bind(shared[m, i, source, column]) for i in range(4)])
        merge_by_shuffles(moments, width, readers)


def merge_by_shuffles(moments: Sequence[RunningMoments], width: int, height: int) -> None:
    with T.serial(height.bit_length() - 1) as step:
        for statistic in moments:
            statistic.merge([exchange(value, width << step) for value in statistic.fields])
