"""Find a residual stream: the values around some norms that can all be held in one rotated basis.

It is the region that float16 gives one exponent, as far as its ops treat all channels alike.
"""

from dataclasses import dataclass, field

import numpy as np

from normfuse.passes.ir import norms, ops
from normfuse.passes.ir.graph import Graph, Node, Value
from normfuse.passes.ir.maps import ChannelMap
from normfuse.passes.ir.shapes import elements, regroup
from normfuse.passes.precision.laws import FLOAT32, shape_sources
from normfuse.passes.precision.layers import is_dense, written_axis
from normfuse.passes.recognize.surroundings import is_plain_norm

Axes = dict[Value, int]
"""Values, each with the axis of its channels."""


def norm_axis(node: Node) -> int | None:
    """The channel axis of a norm that commutes with a rotation once its weight and bias are gone, or None."""
    if not is_plain_norm(node) or len(node.outputs) > 1 or not _are_float32(node.x, node.y):
        return None
    has_constants = all(value.is_constant for value in node.operands[1:])
    axis = norms.single_axis(node) if node.op.statistic and has_constants else None
    return axis if axis is not None and isinstance(node.x.dims[axis], int) else None


def tied_operands(node: Node, axis: int) -> Axes:
    """The operands for which `f(x @ Q) = f(x) @ Q` holds along this output axis, with their channel axes."""
    op = node.op
    if not node.inputs or not node.inputs[0] or not _are_float32(node.x, *node.outputs):
        return {}
    if node.parts and not isinstance(op, ops.Affine):
        return {}
    found = _tied_operands(node, axis)
    width = node.y.dims[axis]
    fits = all(
        _are_float32(v) and 0 <= own < len(v.dims) and v.dims[own] == width for v, own in found.items()
    )
    return found if fits else {}


def _tied_operands(node: Node, axis: int) -> Axes:
    x, rank = node.x, len(node.y.dims)

    def aligned(value: Value) -> int:
        return axis - rank + len(value.shape or ())

    match node.op:
        case ops.Sum():
            return {value: aligned(value) for value in node.operands}
        case ops.Product(exponents) if all(value.shape is not None for value in node.operands):
            factors = zip(node.operands, exponents, strict=True)
            varying = [(v, power) for v, power in factors if aligned(v) >= 0 and v.dims[aligned(v)] != 1]
            return {v: aligned(v) for v, power in varying if power == 1 and len(varying) == 1}
        case ops.Affine(found) if not np.ptp(found.scale, axis=axis).any():
            return {x: axis}
        case ops.Expand():
            return {x: aligned(x)}
        case ops.Reshape():
            sources = next((old for old, new in regroup(x.dims, node.y.dims) if new == [axis]), [])
            return {x: sources[0]} if len(sources) == 1 else {}
        case ops.Transpose(order):
            return {x: order[axis]}
        case ops.Concat(joined) if joined != axis:
            return dict.fromkeys(node.operands, axis)
        case ops.Stack(joined) if joined != axis:
            return dict.fromkeys(node.operands, axis - (axis > joined))
        case ops.Split(cut) if cut != axis:
            return {x: axis}
        case ops.Pool(axes, takes) if axis not in axes and takes != "max":
            return {x: axis}
        case ops.Reduce(statistics, axes) if set(statistics) <= {"mean", "sum", "pick"}:
            left = [each for each in range(len(x.dims)) if each not in axes or len(x.dims) == rank]
            return {} if left[axis] in axes else {x: left[axis]}
        case ops.Gather(axis=int(indexed)) if axis < indexed or aligned(x) > indexed:
            return {x: axis if axis < indexed else aligned(x)}
    return {}


def _are_float32(*values: Value) -> bool:
    return all(value.dtype == FLOAT32 and value.shape for value in values)


def _output_axis(node: Node, value: Value, axis: int) -> int | None:
    """The output axis that holds an operand's channels, or None if a rotation cannot cross the node."""
    axes = range(len(node.y.shape or ()))
    return next((each for each in axes if tied_operands(node, each).get(value) == axis), None)


def _passes_shifts(node: Node) -> bool:
    """Whether a node that commutes with a rotation also has `f(x + b) = f(x) + b`."""
    op = node.op
    if isinstance(op, ops.Pool):
        return op.takes == "average"
    if isinstance(op, ops.Reduce):
        return "sum" not in op.statistics
    return isinstance(op, ops.Reshape | ops.Expand | ops.Transpose | ops.Split | ops.Gather)


def _channel_affine(node: Node, axis: int, width: int) -> ChannelMap | None:
    """A node's scale and shift as two vectors, or None unless it is a float32 affine along `axis` alone."""
    if not isinstance(node.op, ops.Affine) or set(node.op.map.axes) - {axis} or node.y.dtype != FLOAT32:
        return None
    return ChannelMap(*node.op.map.vectors(width))


@dataclass
class Stream:
    graph: Graph
    width: int
    axes: Axes = field(default_factory=dict)
    """The run-time values that are rotated, and those between the norms and the layers that read them."""
    pending: dict[Value, ChannelMap] = field(default_factory=dict)
    """For each value between a norm and a layer, the norm's weight and bias that its readers must apply."""
    ties: dict[Node, Axes] = field(default_factory=dict)
    """The nodes that commute with the rotation, each with its rotated operands."""
    norms: list[Node] = field(default_factory=list)
    affines: list[Node] = field(default_factory=list)
    """The affines that follow a norm, and are treated as part of its weight and bias."""
    writers: dict[Node, Node | None] = field(default_factory=dict)
    """The layers that write to the stream, each with the affine between it and the stream, if any."""
    readers: list[Node] = field(default_factory=list)
    shape_readers: dict[Node, None] = field(default_factory=dict)
    entries: list[Value] = field(default_factory=list)
    """Values that no layer's weight can rotate, so each needs a matrix product at run time."""
    exits: dict[Value, None] = field(default_factory=dict)
    """Values that are needed in the original basis, so each needs a matrix product at run time."""
    is_consistent: bool = True
    """False if some value would have to be held in two ways."""

    @classmethod
    def around(cls, graph: Graph, norm: Node, axis: int) -> "Stream":
        stream = cls(graph, elements([norm.x.dims[axis]]) or 0)
        stream._grow(norm.x, axis)
        for each in stream.norms:
            stream._follow_norm(each)
        return stream

    def _grow(self, start: Value, start_axis: int) -> None:
        waiting = [(start, start_axis)]
        while waiting:
            value, axis = waiting.pop()
            if value.is_constant or not self._add(value, axis):
                continue
            producer = self.graph.producer(value)
            tied = [(producer, axis)] if producer and tied_operands(producer, axis) else []
            is_entry = not tied and not self._add_writer(producer, axis)
            self.entries += [value] * is_entry
            for reader in self.graph.readers(value):
                if (output_axis := _output_axis(reader, value, axis)) is not None:
                    tied.append((reader, output_axis))
                elif norm_axis(reader) == axis:
                    self.norms.append(reader)
                else:
                    self._add_reader(reader, value, is_entry=is_entry)
            for node, output_axis in tied:
                self.ties[node] = tied_operands(node, output_axis)
                waiting += [*self.ties[node].items(), *((y, output_axis) for y in node.outputs)]
            if value in self.graph.outputs and not is_entry:
                self.exits[value] = None

    def _follow_norm(self, norm: Node) -> None:
        own = norms.affine_of(norm)
        assert own is not None
        waiting = [(norm.y, self.axes[norm.x], ChannelMap(*own.vectors(self.width)))]
        while waiting:
            value, axis, pending = waiting.pop()
            if not self._add(value, axis):
                self.is_consistent = False
                return
            self.pending[value] = pending
            for reader in self.graph.readers(value):
                output_axis = _output_axis(reader, value, axis) if _passes_shifts(reader) else None
                if output_axis is not None:
                    self.ties[reader] = {value: axis}
                    waiting += [(y, output_axis, pending) for y in reader.outputs]
                elif after := _channel_affine(reader, axis, self.width):
                    self.affines.append(reader)
                    waiting.append((reader.y, axis, ChannelMap(*pending.then(after).vectors(self.width))))
                else:
                    self._add_reader(reader, value)
            if value in self.graph.outputs:
                self.exits[value] = None

    def _add(self, value: Value, axis: int) -> bool:
        is_new = value not in self.axes
        self.is_consistent &= self.axes.setdefault(value, axis) == axis
        return is_new

    def _add_writer(self, producer: Node | None, axis: int) -> bool:
        affine = producer if producer and _channel_affine(producer, axis, self.width) else None
        layer = self.graph.private_producer(affine.x) if affine else producer
        if layer is None or written_axis(layer) != axis or (affine and len(self.graph.readers(affine.x)) > 1):
            return False
        self.writers[layer] = affine
        return True

    def _add_reader(self, reader: Node, value: Value, *, is_entry: bool = False) -> None:
        if is_dense(reader) and self.axes[value] == len(value.dims) - 1:
            self.readers.append(reader)
        elif is_entry:
            return
        elif value in shape_sources(reader) and not reader.parts:
            self.shape_readers[reader] = None
        else:
            self.exits[value] = None
