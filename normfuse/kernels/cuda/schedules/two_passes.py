"""Data that does not fit in registers is read twice: once for its sums, and once to normalize it.

A long run is cut into chunks, for two launches. `gather` leaves each chunk's sums in the scratch memory, and
each block of `apply` reduces those of its run. So no block waits for another, and no counter needs clearing.
The second pass goes backward, so that it starts on what the first has left in the L2 cache.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace

from tvm.script.ir_builder import tirx as T

from normfuse.formats.cuda_program import (
    MULTIPROCESSORS,
    UNLIMITED,
    WARP,
    Extent,
    Launch,
    LaunchPlan,
    ceil_div,
)
from normfuse.kernels.cuda.schedules import response
from normfuse.kernels.cuda.schedules.block import Block, Partials
from normfuse.kernels.cuda.schedules.kernel import (
    KernelBody,
    Module,
    Normalizers,
    as_int64,
    divide,
    intrinsic,
    join,
    when,
)
from normfuse.kernels.cuda.schedules.statistics import PivotSums
from normfuse.kernels.cuda.schedules.tiles import (
    Column,
    Slot,
    add_pieces,
    after_operands,
    is_rounded,
    registers,
)
from normfuse.kernels.cuda.schedules.tilings import Tiling
from normfuse.kernels.formula import Expr
from normfuse.passes import expression

_IN_FLIGHT, _MOST_REGISTERS_IN_FLIGHT = 4, 48
_LONGEST_WHOLE = 48 * 1024
"""The most elements of a run that is still in the L2 cache for its second pass, on a busy GPU."""
_SMALL_BLOCK = 128


def one_launch_plans(module: Module, tiling: Tiling, *, is_fallback: bool) -> list[LaunchPlan]:
    """Plans in which one block reads its run twice, for calls that `one_pass` cannot vectorize or hold."""
    most_positions = (
        tiling.most_positions(_LONGEST_WHOLE // tiling.lanes) if tiling.is_splittable else UNLIMITED
    )
    # Channels-last calls are unfit for vectors only if they are misaligned, which is too rare to compile for.
    if not (tiling.fixed_length or is_fallback) or tiling.keeps_channels or not most_positions:
        return []
    threads = tiling.most_threads()

    def twice(k: KernelBody) -> None:
        block = Block(k, tiling, threads)
        sweep = _Sweep(block, T.cast(k.block, "int32"), T.int64(0), tiling.length(k))
        sweep.write(block.normalizers(sweep.gather()))

    launch = module.launch(twice, tiling.lanes, tiling.runs, threads)
    warps = tiling.tiles(WARP // tiling.width * 2 * _IN_FLIGHT)
    return [module.plan(tiling.lanes, replace(launch, warps=warps), most_positions=most_positions)]


def split_plans(module: Module, tiling: Tiling) -> list[LaunchPlan]:
    """Plans that split each run into chunks across several launches. The last plan admits every size."""
    spec, large = module.variant.spec, tiling.most_threads()
    is_short = tiling.fixed_length and tiling.most_positions(_LONGEST_WHOLE // tiling.lanes)
    if not tiling.is_splittable or (is_short and spec.kind != "affine"):
        return []
    stash = _stash(module)

    def gather(k: KernelBody) -> None:
        block, chunk = Block(k, tiling, large), Chunk.of(k, tiling)
        partials = chunk.sweep(block, stash).gather()
        with block.each_group(partials) as (group, total, thread_in_group, _), when(thread_in_group == 0):
            k.scratch.store(chunk.record(group, chunk.index), total.fields)

    def respond(k: KernelBody) -> None:
        response.write_factors(k, Chunk.of(k, tiling).count, tiling.runs.times, large)

    def apply(k: KernelBody) -> None:
        block, chunk = Block(k, tiling, large), Chunk.of(k, tiling, backward=True)
        sweep, normalizers = chunk.sweep(block, stash), []
        if spec.kind == "response":
            normalizers = [response.read_factor(k, chunk.record(group, 0)) for group in block.own_groups()]
        elif spec.kind != "affine":
            partials = Partials(lambda *at: PivotSums(*k.scratch.load(chunk.record(*at))), chunk.count)
            normalizers = block.normalizers(block.spread(partials))
        sweep.write(normalizers)

    steps: dict[str, list[Callable[[KernelBody], None]]] = {
        "affine": [apply],
        "response": [gather, respond, apply],
    }
    kernels = [
        module.launch(step, tiling.lanes, tiling.runs, large)
        for step in steps.get(spec.kind, [gather, apply])
    ]
    if tiling.fixed_length:
        return [_split_plan(module, tiling, kernels, large)]
    # Large blocks leave fewer sums to reduce, and small ones spread little data over more multiprocessors.
    small = min(large, max(_SMALL_BLOCK, ceil_div(4 * tiling.width, WARP) * WARP))
    tile = large * _IN_FLIGHT * tiling.lanes
    return [
        _split_plan(
            module,
            tiling,
            kernels,
            small,
            most_positions=tiling.most_positions(4 * large * _IN_FLIGHT // tiling.width),
        ),
        _split_plan(module, tiling, kernels, small, most_rows=MULTIPROCESSORS * tile // spec.channels),
        _split_plan(module, tiling, kernels, large),
    ]


def _split_plan(
    module: Module, tiling: Tiling, kernels: Sequence[Launch], threads: int, **limits: int
) -> LaunchPlan:
    tiles = tiling.tiles(threads // tiling.width * _IN_FLIGHT, tiling.runs.times)
    if tiling.fixed_length:
        blocks = Extent(min(tiles.times, 512), per=1)
    else:
        # A channels-last block reduces many groups, so only as many blocks are launched as can run at once.
        reduces_slabs = tiling.keeps_channels and module.variant.spec.kind == "group"
        threads_per_multiprocessor = 1024 if reduces_slabs else 4096
        blocks = replace(tiles, most_per_multiprocessor=threads_per_multiprocessor // threads)
    groups = tiling.groups if len(kernels) > 1 else 0
    records = replace(
        blocks, times=blocks.times * groups, most_per_multiprocessor=blocks.most_per_multiprocessor * groups
    )
    launches = (replace(kernel, blocks=blocks, warps=Extent(threads // WARP)) for kernel in kernels)
    return module.plan(tiling.lanes, *launches, records=records, **limits)


def _stash(module: Module) -> str:
    """The output in which the first pass stores the norm's input for the second, or "" for none."""
    variant, spec = module.variant, module.variant.spec
    if spec.kind == "affine" or not is_rounded(variant):
        return ""
    addends = {*spec.before_operands} & {*spec.tensors} - {*variant.uniform}
    if addends and "before" in spec.after:
        name = spec.outputs[spec.after.index("before")]
    elif module.schedule.activates_once and {*expression.functions(expression.parse(spec.before))} - {
        *expression.SYMBOLS
    }:
        name = "y"
    else:
        return ""
    return name if variant.dtype_of(name) == spec.dtype else ""


class _Sweep:
    """A block's passes over `count` items of a run, from `start` on."""

    def __init__(self, block: Block, run: Expr, start: Expr, count: Expr, stash: str = "") -> None:
        self.block, self.k, self.stash = block, block.k, stash
        self.column: Column = block.column(run, start, count, block.height)

    def gather(self) -> Partials:
        k, totals = self.k, self.block.accumulators()
        self.column.hold_parameters(k.spec.before_operands)
        with self._tiles(k.spec.before_operands) as tile:
            for slot in tile:
                with when(slot.valid):
                    add_pieces(
                        totals, self._stashed(slot) if self.stash else slot.read(), is_first=slot is tile[0]
                    )
        return self.block.share(totals)

    def write(self, normalizers: Normalizers) -> None:
        k, stash = self.k, self.stash
        self.column.hold_parameters(k.spec.before_operands)
        normalizers = self.column.folded(normalizers)
        is_finished = stash and k.spec.after[k.spec.outputs.index(stash)] == "before"
        names = [*([stash] if stash else k.spec.before_operands), *after_operands(k.spec)]
        with self._tiles(list(dict.fromkeys(names)), backward=True) as tile:
            for slot in tile:
                with when(slot.valid):
                    values = k.tensors[stash].unpack(slot.place.fetched[stash]) if stash else slot.read()
                    slot.write(values, normalizers, skip=stash if is_finished else "")

    def _stashed(self, slot: Slot) -> list[Expr]:
        tensor, words = self.k.tensors[self.stash], list(map(T.Bind, slot.read_words()))
        T.buffer_store(tensor.buffer, join(words), [slot.place.offset])
        return tensor.unpack(words)

    @contextmanager
    def _tiles(self, names: Sequence[str], *, backward: bool = False) -> Iterator[list[Slot]]:
        k, block, column = self.k, self.block, self.column
        each = registers(k.variant, block.tiling, names)
        slots = max(1, min(_IN_FLIGHT, _MOST_REGISTERS_IN_FLIGHT // each))
        step = T.Bind(block.height * slots)
        # TVM's analysis cannot see through a register, which saves it seconds of simplifying the indices.
        first = T.alloc_buffer((1,), "int32", scope="local")
        T.buffer_store(first, T.truncdiv(column.end - 1, step) * step if backward else 0, [0])
        with T.While(first[0] >= 0 if backward else first[0] < column.end):
            tile = column.tile(first[0] + block.down, slots)
            column.fetch(tile, names)
            yield tile
            T.buffer_store(first, first[0] - step if backward else first[0] + step, [0])


@dataclass(frozen=True)
class Chunk:
    """A block's part of a run: number `index` of `count`. The last few may be short or empty."""

    tiling: Tiling
    run: Expr
    index: Expr
    count: Expr

    @staticmethod
    def of(k: KernelBody, tiling: Tiling, *, backward: bool = False) -> "Chunk":
        blocks, block = T.cast(intrinsic("grid_size", "uint32"), "int32"), T.cast(k.block, "int32")
        runs = k.batch * tiling.runs.times * (k.positions if tiling.runs.per else 1)
        count = T.Bind(T.truncdiv(blocks, T.cast(runs, "int32")))
        # Neighbouring blocks take the same positions of neighbouring slabs, which lie side by side in memory.
        rest, slab = divide(
            blocks - 1 - block if backward else block, tiling.runs.times if tiling.keeps_channels else 1
        )
        outer, index = divide(rest, count)
        return Chunk(
            tiling, T.Bind(outer * tiling.runs.times + slab) if tiling.keeps_channels else outer, index, count
        )

    def record(self, group: Expr, index: Expr) -> Expr:
        """The index of the scratch record in which chunk number `index` stores a group's sums."""
        return (as_int64(self.run) * self.tiling.groups + as_int64(group)) * as_int64(self.count) + as_int64(
            index
        )

    def sweep(self, block: Block, stash: str) -> _Sweep:
        length, count = self.tiling.length(block.k), as_int64(self.count)
        unit = ceil_div(8, self.tiling.width)  # This many items fill a cache line.
        share = T.Bind(T.truncdiv(length + unit * count - 1, unit * count) * unit)
        start = T.Bind(T.min(as_int64(self.index) * share, length))
        return _Sweep(block, self.run, start, T.min(share, length - start), stash)
