"""Rows that fit in registers: read once, written once. Narrow rows share a warp; a wide row takes a block."""

from collections.abc import Callable, Iterable, Sequence
from functools import reduce
from operator import add

from tvm.script.ir_builder import tirx as T

from normfuse.formats.cuda_program import VECTOR_BYTES, WARP, Extent, LaunchPlan, ceil_div
from normfuse.formats.variant import DTYPES
from normfuse.kernels.cuda.schedules.kernel import (
    KernelBody,
    Module,
    Normalizer,
    Place,
    as_int64,
    divide,
    when,
)
from normfuse.kernels.cuda.schedules.statistics import (
    barrier,
    power_of_two,
    shuffle_xor,
    tree_sum,
    warp_allreduce,
)
from normfuse.kernels.formula import Expr

_MOST_THREADS = 512
_BLOCK = 128
_LEAST_CONTIGUOUS_BYTES = 64


def plans(module: Module, lanes: int) -> list[LaunchPlan]:
    spec = module.variant.spec
    vectors = spec.channels // lanes
    threads_per_row = _threads_per_row(vectors, lanes * DTYPES[spec.dtype], module.schedule.vectors_a_thread)
    rows_per_block = _BLOCK // threads_per_row if threads_per_row <= WARP else 1

    def rows(k: KernelBody) -> None:
        row_in_block, thread_in_row = divide(k.thread, threads_per_row)
        wanted = T.Bind(k.block * rows_per_block + as_int64(row_in_block))
        # Shuffles need every thread, so threads past the end read the last vector again and write nothing.
        row = T.Bind(T.min(wanted, k.batch * k.positions - 1))
        batch, line = divide(row, k.positions)

        def place(index: Expr) -> Place:
            return Place(batch, line, index, row * vectors + index)

        places, inside = [], []
        for first in range(0, vectors, threads_per_row):
            index, full = as_int64(thread_in_row) + first, first + threads_per_row <= vectors
            places.append(place(index if full else T.Bind(T.min(index, vectors - 1))))
            inside.append(T.bool(True) if full else thread_in_row < vectors - first)

        def finish(
            k: KernelBody, values: Sequence[Sequence[Expr]], first: Callable[[], Expr]
        ) -> list[Normalizer]:
            normalizers = (
                [] if spec.kind == "affine" else [_normalizer(k, threads_per_row, values, inside, first)]
            )
            with when(wanted == row):
                for at, value, valid in zip(places, values, inside, strict=True):
                    with when(valid):
                        k.write(at, value, normalizers)
            return normalizers

        start, values = place(T.int64(0)), [k.read(at) for at in places]
        normalizers = finish(k, values, lambda: k.read(start)[0])

        def written(at: Place, value: Sequence[Expr]) -> list[Expr]:
            return [k.formula.rounded(y) for y in k.outputs(at, value, normalizers)[0]]

        if spec.then:
            finish(
                k.following(), list(map(written, places, values)), lambda: written(start, k.read(start))[0]
            )

    blocks = Extent(per=1, over=rows_per_block)
    return [module.plan(lanes, module.launch(rows, lanes, blocks, threads_per_row * rows_per_block))]


def _threads_per_row(vectors: int, vector_bytes: int, vectors_a_thread: int) -> int:
    """Choose how many threads share a row.

    They are few enough that each has several loads in flight, and enough to read whole sectors together.
    """
    threads = ceil_div(vectors, vectors_a_thread if vector_bytes == VECTOR_BYTES else 2 * vectors_a_thread)
    if threads > WARP:
        return min(_MOST_THREADS, WARP * ceil_div(threads, WARP))
    return power_of_two(max(threads, min(vectors, _LEAST_CONTIGUOUS_BYTES // vector_bytes)))


def _normalizer(
    k: KernelBody,
    threads_per_row: int,
    values: Sequence[Sequence[Expr]],
    inside: Sequence[Expr],
    first: Callable[[], Expr],
) -> Normalizer:
    """Reduce a row's statistics across its threads. `first` computes the first element of the row."""
    zero = T.float32(0)

    def means(*terms: Callable[[Expr], Expr]) -> list[Expr]:
        sums = [_masked_sum(term, zip(inside, values, strict=True)) for term in terms]
        return [
            T.Bind(total * T.float32(1 / k.spec.channels)) for total in _row_sums(k, threads_per_row, sums)
        ]

    if not k.formula.centred:
        return Normalizer(zero, zero, k.formula.rstd(*means(lambda v: v * v)))
    # Summing around an element makes a constant row exact. The second pass finds what the first rounded away.
    pivot = (
        shuffle_xor(values[0][0], k.thread & (threads_per_row - 1)) if threads_per_row <= WARP else first()
    )
    high = T.Bind(pivot + means(lambda v: v - pivot)[0])
    low, square = means(lambda v: v - high, lambda v: (v - high) * (v - high))
    return Normalizer(high, low, k.formula.rstd(square - low * low))


def _masked_sum(term: Callable[[Expr], Expr], runs: Iterable[tuple[Expr, Sequence[Expr]]]) -> Expr:
    # Sequential sums within a vector become fused multiply-adds, and a tree across vectors rounds less.
    return tree_sum(
        [T.Bind(T.Select(valid, reduce(add, map(term, run)), T.float32(0))) for valid, run in runs]
    )


def _row_sums(k: KernelBody, threads_per_row: int, sums: list[Expr]) -> list[Expr]:
    sums = warp_allreduce(sums, min(threads_per_row, WARP))
    if threads_per_row <= WARP:
        return sums
    warps = threads_per_row // WARP
    warp, lane = divide(k.thread, WARP)
    shared = T.alloc_buffer((len(sums), warps), "float32", scope="shared")
    with when(lane == 0):
        for i, value in enumerate(sums):
            T.buffer_store(shared, value, [i, warp])
    barrier()
    return [tree_sum([shared[i, w] for w in range(warps)]) for i in range(len(sums))]
