"""Rows that fit in registers: read once, written once. Narrow rows share a warp; a wide row takes a block."""

from collections.abc import Callable, Iterable, Sequence
from functools import reduce
from operator import add

from tvm.script.ir_builder import tirx as T

from normfuse.formats.cuda_program import VECTOR_BYTES, WARP, Extent, LaunchPlan, ceil_div
from normfuse.formats.variant import DTYPES
from normfuse.kernels.cuda.schedules.kernel import KernelBody, Module, Normalizer, Place, divide, when, wide
from normfuse.kernels.cuda.schedules.statistics import barrier, exchange, lane_sums, power_of_two, tree_sum
from normfuse.kernels.formula import Expr

_MOST_THREADS = 512
_BLOCK = 128
_LEAST_CONTIGUOUS_BYTES = 64


def plans(module: Module, lanes: int) -> list[LaunchPlan]:
    spec = module.variant.spec
    vectors = spec.channels // lanes
    team = _threads_a_row(vectors, lanes * DTYPES[spec.dtype], module.schedule.vectors_a_thread)
    rows_a_block = _BLOCK // team if team <= WARP else 1

    def rows(k: KernelBody) -> None:
        row_in_block, member = divide(k.thread, team)
        wanted = T.Bind(k.block * rows_a_block + wide(row_in_block))
        # Shuffles need every thread, so those past an end read the last vector again, and write nothing.
        row = T.Bind(T.min(wanted, k.batch * k.positions - 1))
        batch, line = divide(row, k.positions)

        def place(index: Expr) -> Place:
            return Place(batch, line, index, row * vectors + index)

        places, inside = [], []
        for first in range(0, vectors, team):
            index, full = wide(member) + first, first + team <= vectors
            places.append(place(index if full else T.Bind(T.min(index, vectors - 1))))
            inside.append(T.bool(True) if full else member < vectors - first)

        def finish(
            k: KernelBody, values: Sequence[Sequence[Expr]], first: Callable[[], Expr]
        ) -> list[Normalizer]:
            normalizers = [] if spec.kind == "affine" else [_normalizer(k, team, values, inside, first)]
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

    blocks = Extent(per=1, over=rows_a_block)
    return [module.plan(lanes, module.launch(rows, lanes, blocks, team * rows_a_block))]


def _threads_a_row(vectors: int, vector_bytes: int, vectors_a_thread: int) -> int:
    """Few enough that each has several loads in flight, and enough that together they read whole sectors."""
    threads = ceil_div(vectors, vectors_a_thread if vector_bytes == VECTOR_BYTES else 2 * vectors_a_thread)
    if threads > WARP:
        return min(_MOST_THREADS, WARP * ceil_div(threads, WARP))
    return power_of_two(max(threads, min(vectors, _LEAST_CONTIGUOUS_BYTES // vector_bytes)))


def _normalizer(
    k: KernelBody,
    team: int,
    values: Sequence[Sequence[Expr]],
    inside: Sequence[Expr],
    first: Callable[[], Expr],
) -> Normalizer:
    """`first` computes the first element of the row."""
    zero = T.float32(0)

    def means(*terms: Callable[[Expr], Expr]) -> list[Expr]:
        sums = [_masked_sum(term, zip(inside, values, strict=True)) for term in terms]
        return [T.Bind(total * T.float32(1 / k.spec.channels)) for total in _team_sums(k, team, sums)]

    if not k.formula.centred:
        return Normalizer(zero, zero, k.formula.inverse_root(*means(lambda v: v * v)))
    # Summing around an element makes a constant row exact. The second pass finds what the first rounded away.
    pivot = exchange(values[0][0], k.thread & (team - 1)) if team <= WARP else first()
    high = T.Bind(pivot + means(lambda v: v - pivot)[0])
    low, square = means(lambda v: v - high, lambda v: (v - high) * (v - high))
    return Normalizer(high, low, k.formula.inverse_root(square - low * low))


def _masked_sum(term: Callable[[Expr], Expr], runs: Iterable[tuple[Expr, Sequence[Expr]]]) -> Expr:
    # A chain within a run, which becomes fused multiply-adds, and a tree across runs, which rounds less.
    return tree_sum(
        [T.Bind(T.Select(valid, reduce(add, map(term, run)), T.float32(0))) for valid, run in runs]
    )


def _team_sums(k: KernelBody, team: int, sums: list[Expr]) -> list[Expr]:
    sums = lane_sums(sums, min(team, WARP))
    if team <= WARP:
        return sums
    warps = team // WARP
    warp, lane = divide(k.thread, WARP)
    shared = T.alloc_buffer((len(sums), warps), "float32", scope="shared")
    with when(lane == 0):
        for i, value in enumerate(sums):
            T.buffer_store(shared, value, [i, warp])
    barrier()
    return [tree_sum([shared[i, w] for w in range(warps)]) for i in range(len(sums))]
