"""Sums of values and of their squares, and their reduction across threads.

Sums are taken around a pivot near the mean, so that a large mean costs the variance no bits. They are added
in a fixed order and with no atomics, so every run gives the same result.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import reduce
from operator import add

from tvm.script.ir_builder import tirx as T

from normfuse.formats.cuda_program import WARP
from normfuse.kernels.cuda.schedules.kernel import GpuFormula, KernelBody, Normalizer, when
from normfuse.kernels.formula import Expr

Indices = tuple[Expr, Expr, Expr | None]
"""The start, stop and step of a range. A step of None means that the range has at most one index."""


def power_of_two(least: int) -> int:
    return 1 << (least - 1).bit_length()


def barrier() -> None:
    T.evaluate(T.tvm_storage_sync("shared"))


def shuffle_xor(value: Expr, lane_xor: Expr) -> Expr:
    return T.Bind(T.tvm_warp_shuffle_xor(T.uint32(0xFFFFFFFF), value, lane_xor, WARP, WARP))


def tree_sum(values: Sequence[Expr]) -> Expr:
    half = len(values) // 2
    return T.Bind(tree_sum(values[:half]) + tree_sum(values[half:])) if half else values[0]


def warp_allreduce(values: Sequence[Expr], subwarp_size: int) -> list[Expr]:
    """All-reduce `values` over `subwarp_size` neighbouring threads of a warp. Each gets the same bits."""
    for step in range(subwarp_size.bit_length() - 1):
        values = [T.Bind(value + shuffle_xor(value, 1 << step)) for value in values]
    return list(values)


@dataclass(frozen=True)
class PivotSums:
    """The sums of (value - pivot) and of its square over `count` values.

    An uncentred norm's pivot is zero.
    """

    count: Expr
    pivot: Expr
    first: Expr
    second: Expr

    @property
    def fields(self) -> list[Expr]:
        return [self.count, self.pivot, self.first, self.second]

    def around(self, pivot: Expr) -> "PivotSums":
        gap = T.Bind(self.pivot - pivot)
        first = T.Bind(self.first + self.count * gap)
        return PivotSums(self.count, pivot, first, T.Bind(self.second + gap * (self.first + first)))

    def rough_mean(self, formula: GpuFormula) -> Expr:
        return T.Bind(self.pivot + formula.quotient(self.first, T.max(self.count, T.float32(1))))

    def normalizer(self, formula: GpuFormula) -> Normalizer:
        mean_square, zero = T.Bind(self.second / self.count), T.float32(0)
        if not formula.centred:
            return Normalizer(zero, zero, formula.rstd(mean_square))
        low = T.Bind(self.first / self.count)
        return Normalizer(self.pivot, low, formula.rstd(mean_square - low * low))


class Accumulator:
    """A thread's sums so far, in registers."""

    def __init__(self, formula: GpuFormula, start: PivotSums | None = None) -> None:
        self._formula = formula
        self._state = T.alloc_buffer((4,), "float32", scope="local")
        self.assign(start or PivotSums(*[T.float32(0)] * 4))

    @property
    def sums(self) -> PivotSums:
        return PivotSums(*(T.Bind(self._state[i]) for i in range(4)))

    def add(self, values: Sequence[Expr], *, moves_pivot: bool) -> None:
        """Add `values` to the sums. Set `moves_pivot` for the first values, and again every few vectors.

        The pivot is then the mean of a fair share of the values, which limits the cancellation from an
        outlier.
        """
        sums = self.sums
        if self._formula.centred:
            if moves_pivot:
                own_mean = tree_sum(values) * T.float32(1 / len(values))
                sums = sums.around(T.Bind(T.Select(sums.count > 0, sums.rough_mean(self._formula), own_mean)))
            values = [T.Bind(value - sums.pivot) for value in values]
        first = sums.first + tree_sum(values) if self._formula.centred else sums.first
        second = sums.second + reduce(add, (value * value for value in values))
        # A response norm takes no mean, and counting for each of its channels would cost it registers.
        count = sums.count if self._formula.spec.kind == "response" else sums.count + T.float32(len(values))
        self.assign(PivotSums(count, sums.pivot, first, second))

    def merge(self, other: PivotSums) -> None:
        own = self.sums
        other = other.around(own.pivot) if self._formula.centred else other
        self.assign(
            PivotSums(own.count + other.count, own.pivot, own.first + other.first, own.second + other.second)
        )

    def assign(self, sums: PivotSums) -> None:
        for i, value in enumerate(sums.fields):
            T.buffer_store(self._state, value, [i])


def reduce_sums(
    formula: GpuFormula,
    own: PivotSums,
    lane: Expr,
    subwarp_size: int,
    add_rest: Callable[[Accumulator], None] | None = None,
) -> PivotSums:
    """Reduce sums over `subwarp_size` neighbouring threads, which must all call this.

    The first thread's sums may be empty only if all are. The mean of the `own` sums becomes the common pivot,
    so the further sums that `add_rest` merges can simply be added.
    """
    if formula.centred:
        sample = own.around(shuffle_xor(own.pivot, lane)) if subwarp_size > 1 else own
        count, first = warp_allreduce([sample.count, sample.first], subwarp_size)
        own = own.around(PivotSums(count, sample.pivot, first, None).rough_mean(formula))
    if add_rest:
        add_rest(total := Accumulator(formula, own))
        own = total.sums
    count, second, *first = warp_allreduce(
        [own.count, own.second, *[own.first] * formula.centred], subwarp_size
    )
    return PivotSums(count, own.pivot, first[0] if first else own.first, second)


def reduce_stored(
    k: KernelBody, load: Callable[[Expr], PivotSums], indices: Indices, lane: Expr, subwarp_size: int
) -> PivotSums:
    """Reduce stored sums, of which each of `subwarp_size` neighbouring threads loads its own `indices`."""
    first, end, step = indices
    own = Accumulator(k.formula)
    with when(first < end):
        own.assign(load(first))

    def add_rest(total: Accumulator) -> None:
        # The compiler would unroll until registers spill, and scalar kernels have few to spare.
        unrolling = {"pragma_unroll": 4 if k.lanes > 1 else 1}
        with T.serial(T.truncdiv(end - 1 - first, step), annotations=unrolling) as turn:
            total.merge(load(T.Bind((turn + 1) * step + first)))

    return reduce_sums(k.formula, own.sums, lane, subwarp_size, None if step is None else add_rest)
