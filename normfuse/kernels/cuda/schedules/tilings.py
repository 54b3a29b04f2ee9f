"""How each layout is cut into runs, for all schedules except that of `rows.py`.

A run holds all the data of one or more statistics, and is a sequence of items that are each `width` vectors
wide. A block's threads form rows of `width`, and each thread steps down its own column of the run.

| Tiling    | A run                                         | An item    |
|-----------|-----------------------------------------------|------------|
| `Planes`  | a group of a channels-first tensor            | a vector   |
| `Slabs`   | a few groups of a channels-last tensor        | a position |
| `Strips`  | one such group, if it is wider than a block   | a vector   |
| `Pixels`  | a few positions of a channels-first tensor    | a channel  |
| `WideRows`| a row                                         | a vector   |
"""

from abc import ABC, abstractmethod
from collections.abc import Callable
from math import gcd, lcm

from tvm.script.ir_builder import tirx as T

from normfuse.formats.cuda_program import RECORD_BYTES, UNLIMITED, WARP, Extent, ceil_div
from normfuse.formats.variant import DTYPES
from normfuse.kernels.cuda.schedules.kernel import KernelBody, Module, Place, as_int64, divide
from normfuse.kernels.formula import Expr
from normfuse.passes.spec import KernelSpec

MOST_CLUSTER = 8
"""The largest cluster that CUDA calls portable."""

_MOST_SHARED_BYTES = 47 << 10
"""The shared memory for arrays. A kernel may declare 48 KB, of which alignment takes a little."""
_CACHE_LINE_BYTES = 128
_MOST_SPLIT_GROUPS = 16
"""The most groups in a two-pass slab, as each block of the second launch reduces all their sums."""

Placer = Callable[[Expr], Place]


class Tiling(ABC):
    width = 1
    pieces = 1
    """How many statistics a thread gathers, each from an equal share of its vector's lanes."""
    group_pieces = 1
    """How many neighbouring pieces across the block belong to one statistic."""
    keeps_channels = False
    """Whether a thread stays on the same channels."""
    is_splittable = True
    """Whether several blocks may share a run."""
    fixed_length = 0
    """The number of items in a run, or 0 if that depends on the call."""
    runs: Extent
    length_ratio: tuple[int, int]
    """A run's items per position if its length is not fixed, as a numerator and a power of two."""

    def __init__(self, spec: KernelSpec, lanes: int) -> None:
        self.spec, self.lanes, self.group_size = spec, lanes, spec.channels // spec.groups

    @abstractmethod
    def placer(self, k: KernelBody, run: Expr, across: Expr, start: Expr) -> Placer:
        """A function from an item's index, counted from `start`, to the place of this column's vector."""

    def has_column(self, k: KernelBody, run: Expr, across: Expr) -> Expr:
        return T.bool(True)

    def length(self, k: KernelBody) -> Expr:
        if self.fixed_length:
            return T.int64(self.fixed_length)
        times, over = self.length_ratio
        return T.Bind((k.positions * times) >> (over.bit_length() - 1))

    def tiles(self, items: int, times: int = 1) -> Extent:
        """The number of tiles of `items` items that cover a run, multiplied by `times`."""
        if self.fixed_length:
            return Extent(times * ceil_div(self.fixed_length, items))
        return Extent(times, per=self.length_ratio[0], tile=items * self.length_ratio[1])

    def most_positions(self, items: int) -> int:
        """The most positions for which a run has at most `items` items."""
        if self.fixed_length:
            return UNLIMITED if self.fixed_length <= items else 0
        return items * self.length_ratio[1] // self.length_ratio[0]

    @property
    def groups(self) -> int:
        """The number of statistics in a run."""
        return self.width * self.pieces // self.group_pieces

    @property
    def pitch(self) -> int:
        """The records from one row of threads to the next in shared memory.

        It is odd, to avoid bank conflicts.
        """
        return self.width * self.pieces | 1

    def most_threads(self, cluster: int = 1) -> int:
        """The largest block whose sums fit in shared memory, or 0 if none does."""
        for threads in (512, 256, 128):
            records = ceil_div(threads, self.width) * self.pitch + self.groups * (1 + cluster * (cluster > 1))
            if self.width <= threads and records * RECORD_BYTES <= _MOST_SHARED_BYTES:
                return threads
        return 0


class Planes(Tiling):
    """A run is one group of a channels-first tensor. An affine kernel treats each sample as one group."""

    def __init__(self, spec: KernelSpec, lanes: int) -> None:
        super().__init__(spec, lanes)
        self.runs, self.length_ratio = Extent(spec.groups), (self.group_size, lanes)

    def placer(self, k: KernelBody, run: Expr, across: Expr, start: Expr) -> Placer:
        plane = T.Bind(k.in_vectors(k.positions))
        batch, group = map(as_int64, divide(run, self.spec.groups))
        planes_before, into_plane = divide(start, plane)
        # A block takes fewer than 2^30 vectors, so capping planes there lets it divide in 32 bits.
        capped, left = (T.Bind(T.cast(T.min(plane - done, 2**30), "int32")) for done in (0, into_plane))
        first = T.Bind(as_int64(run) * self.group_size * plane + start)

        def place(i: Expr) -> Place:
            crossed = T.Bind(
                as_int64(T.truncdiv(T.cast(i + (capped - left), "uint32"), T.cast(capped, "uint32")))
            )
            line = T.Bind(group * self.group_size + planes_before + crossed)
            return Place(batch, line, into_plane + as_int64(i) - crossed * plane, first + as_int64(i))

        return place


class Slabs(Tiling):
    keeps_channels = True
    length_ratio = (1, 1)

    def __init__(self, spec: KernelSpec, lanes: int, width: int) -> None:
        super().__init__(spec, lanes)
        piece = gcd(lanes, self.group_size)
        self.width, self.pieces, self.group_pieces = width, lanes // piece, self.group_size // piece
        self.runs = Extent(spec.channels // lanes // width)
        self.item_bytes = width * lanes * DTYPES[spec.dtype]

    def placer(self, k: KernelBody, run: Expr, across: Expr, start: Expr) -> Placer:
        vectors = self.spec.channels // self.lanes
        batch, slab = divide(run, self.runs.times)
        index = T.Bind(as_int64(slab * self.width + across))
        first = T.Bind((as_int64(batch) * k.positions + start) * vectors + index)
        return lambda i: Place(as_int64(batch), start + as_int64(i), index, first + as_int64(i) * vectors)


class Strips(Tiling):
    def __init__(self, spec: KernelSpec, lanes: int) -> None:
        super().__init__(spec, gcd(lanes, spec.channels // spec.groups))
        self.runs, self.length_ratio = Extent(spec.groups), (self.group_size // self.lanes, 1)

    def placer(self, k: KernelBody, run: Expr, across: Expr, start: Expr) -> Placer:
        vectors = self.group_size // self.lanes
        batch, group = map(as_int64, divide(run, self.spec.groups))
        lines_before, into_line = divide(start, vectors)

        def place(i: Expr) -> Place:
            crossed, within = map(as_int64, divide(i + T.cast(into_line, "int32"), vectors))
            line, index = T.Bind(lines_before + crossed), T.Bind(group * vectors + within)
            return Place(
                batch, line, index, (batch * k.positions + line) * (vectors * self.spec.groups) + index
            )

        return place


class Pixels(Tiling):
    """A tiling in which each lane is a position with its own statistic, so accesses coalesce untransposed."""

    is_splittable = False

    def __init__(self, spec: KernelSpec, lanes: int, width: int) -> None:
        super().__init__(spec, lanes)
        self.width, self.pieces, self.fixed_length = width, lanes, spec.channels
        self.runs = Extent(per=1, tile=width * lanes)

    def placer(self, k: KernelBody, run: Expr, across: Expr, start: Expr) -> Placer:
        plane, (batch, index) = k.in_vectors(k.positions), self._locate(k, run, across)
        first = T.Bind(batch * self.spec.channels * plane + index)
        return lambda i: Place(batch, as_int64(i), index, first + as_int64(i) * plane)

    def has_column(self, k: KernelBody, run: Expr, across: Expr) -> Expr:
        return self._locate(k, run, across)[1] < k.in_vectors(k.positions)

    def _locate(self, k: KernelBody, run: Expr, across: Expr) -> tuple[Expr, Expr]:
        tiles = T.Bind(T.cast(T.truncdiv(k.in_vectors(k.positions) + (self.width - 1), self.width), "int32"))
        batch, tile = map(as_int64, divide(run, tiles))
        return batch, T.Bind(tile * self.width + as_int64(across))


class WideRows(Tiling):
    runs = Extent(per=1)

    def __init__(self, spec: KernelSpec, lanes: int) -> None:
        super().__init__(spec, lanes)
        self.fixed_length = spec.channels // lanes

    def placer(self, k: KernelBody, run: Expr, across: Expr, start: Expr) -> Placer:
        batch, line = divide(as_int64(run), k.positions)
        first = T.Bind(as_int64(run) * self.fixed_length + start)
        return lambda i: Place(batch, line, start + as_int64(i), first + as_int64(i))


def choose(module: Module, lanes: int) -> tuple[Tiling, Tiling]:
    """Choose a tiling with small runs for one pass, and one with long accesses for two passes."""
    spec = module.variant.spec
    if module.variant.layout == "last":
        if spec.kind in ("group", "response"):
            return _slabs(spec, lanes, module.schedule.least_slab_bytes)
        return (WideRows(spec, lanes),) * 2
    if spec.kind in ("group", "response", "affine"):
        return (Planes(spec, lanes),) * 2
    # A narrower block is taller, and so holds more channels.
    widths = (WARP,) if lanes == 1 else (16, 8, 4, 2)
    choices = [Pixels(spec, lanes, width) for width in widths]
    holding = (each for each in choices if each.most_threads() // each.width * 8 >= spec.channels)
    return next(holding, choices[0]), choices[0]


def _slabs(spec: KernelSpec, lanes: int, least_bytes: int) -> tuple[Tiling, Tiling]:
    unit, vectors = lcm(spec.channels // spec.groups, lanes) // lanes, spec.channels // lanes
    choices = [
        Slabs(spec, lanes, width)
        for width in range(unit, min(vectors, 512) + 1, unit)
        if vectors % width == 0
    ]
    choices = [each for each in choices if each.most_threads(MOST_CLUSTER)]
    if not choices:
        return (Strips(spec, lanes),) * 2

    def narrowest(item_bytes: int) -> Slabs:
        return next((each for each in choices if each.item_bytes >= item_bytes), choices[-1])

    few_groups = [each for each in choices if each.groups <= _MOST_SPLIT_GROUPS]
    return narrowest(least_bytes), max(
        [narrowest(_CACHE_LINE_BYTES), *few_groups], key=lambda each: each.width
    )
