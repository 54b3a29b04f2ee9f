"""How each kind of kernel splits into units of work, and what a unit does."""

from abc import ABC, abstractmethod
from collections.abc import Callable

from tvm.script.ir_builder import tirx as T

from normfuse.kernels.cpu.call import Call, Line
from normfuse.kernels.cpu.loops import (
    Array,
    divide,
    loop,
    quotient,
    smaller,
    sweep,
    transposed,
    when,
    with_width,
)
from normfuse.kernels.cpu.moments import (
    Columns,
    Patch,
    Scaling,
    Scalings,
    Summaries,
    Summary,
    merged,
    overall,
)
from normfuse.kernels.formula import Expr, lanes


class Schedule(ABC):
    units: Expr
    stages: Expr = 1
    workspace_bytes: Expr = 0

    def __init__(self, call: Call) -> None:
        self.call, self.spec, self.formula = call, call.spec, call.formula

    @abstractmethod
    def run(self, begin: Expr, end: Expr) -> None: ...


def schedule_for(call: Call) -> Schedule:
    kind, last = call.spec.kind, call.variant.layout == "last"
    if kind == "group":
        return InterleavedGroups(call) if last else ContiguousGroups(call)
    if last:
        return Rows(call)
    return Planes(call) if kind == "affine" else Tiles(call)


def _share(positions: Expr, part: Expr, parts: Expr, step: int) -> tuple[Expr, Expr]:
    """The start and length of one of `parts` near-equal ranges, which start at multiples of `step`."""
    steps = quotient(positions, step)
    start, stop = (quotient(steps * i, parts) * step for i in (part, part + 1))
    return T.Bind(start), T.Bind(T.Select(part + 1 < parts, stop, positions) - start)


class Rows(Schedule):
    """Channels last, with statistics for each line. A unit is a line."""

    BATCH_ELEMENTS = 512
    """Narrow rows go several at a time, so that one's square root does not hold up the next one's sums."""

    def __init__(self, call: Call) -> None:
        super().__init__(call)
        self.units = call.batch * call.positions

    def run(self, begin: Expr, end: Expr) -> None:
        positions = self.call.positions
        with loop(quotient(begin, positions), quotient(end - 1, positions) + 1) as sample:
            base = sample * positions
            start, stop = T.Bind(T.max(begin - base, 0)), smaller(end - base, positions)
            with_width(self.spec.channels, self.call.widest, lambda w: self._lines(sample, start, stop, w))

    def _lines(self, sample: Expr, start: Expr, stop: Expr, width: int) -> None:
        call, channels = self.call, self.spec.channels
        if self.spec.kind == "affine":
            with loop(start, stop) as line:
                Line(call, sample, line).write(0, channels, width, lambda value, _: value)
            return
        together = min(max(self.BATCH_ELEMENTS // channels, 1), 16)
        scalings = Scalings(together)
        with loop(start, stop, together) as first:
            count = smaller(stop - first, together)
            with loop(0, count) as i:
                moments = overall(Patch(call, sample, first + i, 1, 0, channels, width))
                scalings.store(i, Scaling.of(moments, self.formula))
            with loop(0, count) as i:
                scaling = scalings.load(i)
                Line(call, sample, first + i).write(
                    0, channels, width, lambda v, _: scaling.apply(v, self.formula), together * channels
                )


class Planes(Schedule):
    """Channels first, with no statistics. A unit is a line."""

    def __init__(self, call: Call) -> None:
        super().__init__(call)
        self.units = call.batch * self.spec.channels

    def run(self, begin: Expr, end: Expr) -> None:
        def body(width: int) -> None:
            with loop(begin, end) as unit:
                line = Line(self.call, *divide(unit, self.spec.channels))
                line.write(0, self.call.positions, width, lambda value, _: value)

        with_width(self.call.positions, self.call.widest, body)


class Tiles(Schedule):
    """Channels first, with statistics for each position. A unit is all the channels at some positions."""

    LENGTH = 128

    def __init__(self, call: Call) -> None:
        super().__init__(call)
        self.tiles = T.Bind(T.max(quotient(call.positions, self.LENGTH), 1))
        self.units = call.batch * self.tiles

    def run(self, begin: Expr, end: Expr) -> None:
        call = self.call
        with loop(begin, end) as unit:
            sample, tile = divide(unit, self.tiles)
            start, length = _share(call.positions, tile, self.tiles, 16)
            with_width(
                length,
                call.widest,
                lambda w: self._tile(Patch(call, sample, 0, call.lines, start, length, w)),
            )

    def _tile(self, patch: Patch) -> None:
        capacity = 2 * self.LENGTH
        columns, scalings = Columns(patch, capacity, patch.lines), Scalings(capacity)
        with columns.each() as (at, moments):
            scalings.store(at, Scaling.of(moments, self.formula))
        (self._write_transposed if self.call.variant.transposes else self._write)(patch, scalings)

    def _write_transposed(self, patch: Patch, scalings: Scalings) -> None:
        """In squares of as many positions as channels, which are turned in registers."""
        call, width = self.call, patch.width
        with sweep(patch.start, patch.start + patch.length, width) as at:
            scaling = scalings.load(at - patch.start, width)
            with sweep(0, patch.lines, width) as first:
                lines = (patch.line(first + i) for i in range(width))
                rows = [line.output(scaling.apply(line.sum(at, width), self.formula), at) for line in lines]
                corner = (patch.sample * call.positions + at) * patch.lines + first
                for i, column in enumerate(transposed([T.Bind(row) for row in rows])):
                    call.tensors["y"].store(corner + i * patch.lines, self.formula.narrow(column))

    def _write(self, patch: Patch, scalings: Scalings) -> None:
        with loop(0, patch.lines) as line:
            patch.line(line).write(
                patch.start,
                patch.start + patch.length,
                patch.width,
                lambda value, at: scalings.load(at - patch.start, lanes(value)).apply(value, self.formula),
            )


class Groups(Schedule):
    """Group norm. A unit is a slab (a group or a sample), or a part of its positions where slabs are too few.

    Units summarize their part in the first stage and write it in the last. A whole slab needs just one stage,
    and is then still in cache when it is written.
    """

    ENOUGH_UNITS = 32
    PART_ELEMENTS = 32768
    PART_POSITIONS = 16

    def __init__(self, call: Call, slab_groups: int) -> None:
        super().__init__(call)
        self.slab_groups, self.group_channels = slab_groups, self.spec.channels // self.spec.groups
        slabs = call.batch * (self.spec.groups // slab_groups)
        wanted = quotient(slabs + (self.ENOUGH_UNITS - 1), slabs)
        worthwhile = quotient(call.positions * (slab_groups * self.group_channels), self.PART_ELEMENTS)
        possible = quotient(call.positions, self.PART_POSITIONS)
        self.parts = T.Bind(T.max(smaller(smaller(wanted, worthwhile), possible), 1))
        self.units = slabs * self.parts
        self.stages = smaller(self.parts, 2)
        self.unit_bytes = slab_groups * Summaries.FIELDS * 8
        self.workspace_bytes = (self.stages - 1) * self.units * self.unit_bytes

    def run(self, begin: Expr, end: Expr) -> None:
        with_width(self.call.length, self.call.widest, lambda width: self._units(begin, end, width))

    def _units(self, begin: Expr, end: Expr, width: int) -> None:
        # A whole slab keeps its summaries on the stack. Parts meet in the workspace.
        stack = Array("float64", size=Summaries.FIELDS * self.slab_groups)
        with loop(begin, end) as unit:
            slab, part = divide(unit, self.parts)
            shared = self.call.fields["workspace"] + (unit - part) * self.unit_bytes
            summaries = Summaries(T.Select(self.parts > 1, shared, stack.address))
            positions = _share(self.call.positions, part, self.parts, self.PART_POSITIONS)
            patch = self.patch(slab, *positions, width)

            def scaling_of(group: Expr) -> Scaling:
                whole = merged(self.parts, lambda p: summaries.load(p * self.slab_groups + group))
                return Scaling.of(whole.moments(), self.formula)

            with when(self.call.stage < 1):
                self.summarize(patch, summaries, part * self.slab_groups)
            with when(self.call.stage + 1 >= self.stages):
                self.write(patch, scaling_of)

    @abstractmethod
    def patch(self, slab: Expr, start: Expr, positions: Expr, width: int) -> Patch: ...

    @abstractmethod
    def summarize(self, patch: Patch, summaries: Summaries, at: Expr) -> None:
        """Store a summary of each group in the patch, from `at` on."""

    @abstractmethod
    def write(self, patch: Patch, scaling_of: Callable[[Expr], Scaling]) -> None: ...


class ContiguousGroups(Groups):
    """Channels first: a slab is one group."""

    def __init__(self, call: Call) -> None:
        super().__init__(call, slab_groups=1)

    def patch(self, slab: Expr, start: Expr, positions: Expr, width: int) -> Patch:
        sample, group = divide(slab, self.spec.groups)
        return Patch(
            self.call, sample, group * self.group_channels, self.group_channels, start, positions, width
        )

    def summarize(self, patch: Patch, summaries: Summaries, at: Expr) -> None:
        summaries.store(at, Summary.of(overall(patch), patch.lines * patch.length))

    def write(self, patch: Patch, scaling_of: Callable[[Expr], Scaling]) -> None:
        scaling = scaling_of(0)
        with loop(0, patch.lines) as line:
            patch.line(line).write(
                patch.start,
                patch.start + patch.length,
                patch.width,
                lambda value, _: scaling.apply(value, self.formula),
                self.call.positions * self.group_channels,
            )


class InterleavedGroups(Groups):
    """Channels last: a slab is one sample."""

    def __init__(self, call: Call) -> None:
        super().__init__(call, slab_groups=call.spec.groups)

    def patch(self, slab: Expr, start: Expr, positions: Expr, width: int) -> Patch:
        return Patch(self.call, slab, start, positions, 0, self.spec.channels, width)

    def summarize(self, patch: Patch, summaries: Summaries, at: Expr) -> None:
        channels = self.spec.channels
        means, variances = (Array("float64", size=channels) for _ in range(2))
        # The mean of an eighth of the lines is within three deviations of the mean of all, whatever the data.
        with Columns(patch, channels, quotient(patch.lines + 7, 8)).each() as (first, moments):
            summary = Summary.of(moments, patch.lines)
            means.store(first, summary.mean)
            variances.store(first, summary.variance)

        def channel(c: Expr) -> Summary:
            return Summary(summary.count, means.load(c), variances.load(c))

        with loop(0, self.spec.groups) as group:
            first = group * self.group_channels
            summaries.store(at + group, merged(self.group_channels, lambda i: channel(first + i)))

    def write(self, patch: Patch, scaling_of: Callable[[Expr], Scaling]) -> None:
        scalings = Scalings(self.spec.channels)
        with loop(0, self.spec.groups) as group:
            scaling = scaling_of(group)
            with loop(0, self.group_channels) as channel:
                scalings.store(group * self.group_channels + channel, scaling)
        with loop(0, patch.lines) as line:
            patch.line(line).write(
                0,
                self.spec.channels,
                patch.width,
                lambda value, at: scalings.load(at, lanes(value)).apply(value, self.formula),
            )
