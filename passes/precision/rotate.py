"""Rotate channels, so that a few huge ones spread over all, and a quantizer's steps get finer.

    norm(x @ Q) = norm(x) @ Q

That holds for a norm with no weight and bias, and any orthogonal Q that keeps the all-ones vector.
"""

from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np

from normfuse.passes.ir import norms, ops
from normfuse.passes.ir.graph import Node, Value, constant
from normfuse.passes.ir.maps import ChannelMap
from normfuse.passes.ir.shapes import elements, static
from normfuse.passes.notes import Note, Topic
from normfuse.passes.operators import has_operator
from normfuse.passes.plans import Plan, Veto, view
from normfuse.passes.precision import layers, matrices
from normfuse.passes.precision.laws import FLOAT32, shape_sources
from normfuse.passes.precision.streams import Stream
from normfuse.passes.recognize.affines import as_affine
from normfuse.passes.remarks import Outcome, Reason
from normfuse.passes.target import Target

_LAYERS_FOR_A_PRODUCT = 3
"""The fewest layers that a stream must serve for each matrix product that its rotation adds at run time.

One product costs as much as a few int8 layers, so no post-norm stream is worth rotating.
"""

_NARROWEST, _WIDEST_BLOCK = 8, 64
_NEUTRAL = {ops.Product((1, 1)): 1.0, ops.Sum((1, 1)): 0.0}


def block_size(width: int) -> int | None:
    """The block size of the Hadamard transform for `width` channels, or None if no size divides it."""
    sizes = range(_WIDEST_BLOCK, _NARROWEST - 1, -1)
    return next((size for size in sizes if width % size == 0), None)


def rotate_blocks(readers: Sequence[Node], size: int) -> Plan:
    """W x = (W H) (H' x), for dense layers that read one value. H' x is computed at run time."""
    first, matrix = readers[0], matrices.hadamard(size)
    rotated = Value(first.x.name, FLOAT32, (*first.x.dims[:-1], layers.channels(first)[0]))
    product = _product(first.x, rotated, len(rotated.dims) - 1, matrix, first)
    return Plan(tuple(readers), (*product, *(layers.reading(each, rotated, matrix) for each in readers)))


def rotate_stream(stream: Stream, target: Target) -> list[Plan]:
    """The plans that rotate a stream: the rewrite first, then plans that only record what it made.

    Empty if the rotation is impossible or too costly.
    """
    products, served = len(stream.entries) + len(stream.exits), len(stream.readers) + len(stream.writers)
    if not stream.is_consistent or stream.width < _NARROWEST or not stream.readers:
        return []
    try:
        return _Rotation(stream, target).plans() if products * _LAYERS_FOR_A_PRODUCT <= served else []
    except Veto:
        return []


class _Rotation:
    def __init__(self, stream: Stream, target: Target) -> None:
        self._stream, self._target = stream, target
        self._matrix = matrices.mean_keeping_rotation(stream.width)
        self._rotated = {value: value.fresh() for value in stream.axes}
        for affine in stream.affines:
            self._rotated[affine.y] = self._rotated[affine.x]
        self._constants: dict[tuple[Value, int], Value] = {}
        self._views: list[Plan] = []
        self._notes: list[Note] = []

    def plans(self) -> list[Plan]:
        stream = self._stream
        changed = self._layers() | {node: self._tied(node) for node in stream.ties}
        for node in stream.shape_readers:
            changed[node] = self._with_shape_sources(changed.get(node, node))
        folded = [*stream.affines, *filter(None, stream.writers.values())]
        bare = [node for norm in stream.norms for node in self._bare(norm)]
        rewrite = Plan(
            (*changed, *folded, *stream.norms),
            (*changed.values(), *bare, *self._entries(), *self._exits()),
            _subjects(stream.norms),
            detail="its stream is rotated, and its weight moved into what reads it",
            notes=tuple(self._notes),
        )
        return [rewrite, *self._views, Plan((), (), _subjects(folded), Outcome.FOLDED, "into rotated layers")]

    def _layers(self) -> dict[Node, Node]:
        stream, changed = self._stream, {}
        for layer in stream.readers:
            pending = stream.pending.get(layer.x)
            scale, shift = (pending.scale, pending.shift) if pending else (None, None)
            changed[layer] = layers.reading(layer, self._rotated[layer.x], self._matrix, scale, shift)
        for layer, affine in stream.writers.items():
            scale, shift = affine.op.map.vectors(stream.width) if affine else (None, None)
            y = self._rotated[(affine or layer).y]
            changed[layer] = layers.writing(changed.get(layer, layer), y, self._matrix, scale, shift)
        return changed

    def _tied(self, node: Node) -> Node:
        data, op = self._stream.ties[node], node.op
        inputs = tuple(self._operand(node, v, data[v]) if v and v in data else v for v in node.inputs)
        changed = replace(node, inputs=inputs, outputs=tuple(self._rotated[y] for y in node.outputs))
        if not isinstance(op, ops.Affine):
            return changed
        axis = data[node.x]
        shape = [self._stream.width if each == axis else size for each, size in enumerate(op.map.shift.shape)]
        shift = matrices.times(np.broadcast_to(op.map.shift, shape), axis, self._matrix)
        return replace(changed, op=ops.Affine(ChannelMap.of(op.map.scale, shift)), origin=None, parts=())

    def _operand(self, node: Node, value: Value, axis: int) -> Value:
        if not value.is_constant:
            return self._rotated[value]
        if (value, axis) not in self._constants:
            self._constants[value, axis] = matrices.lazily_times(value, axis, self._matrix)
            others = set(self._stream.graph.readers(value)) - self._stream.ties.keys()
            if any(not isinstance(other.op, ops.ShapeOf) for other in others):
                self._notes.append(Note(Topic.COPIED, node.name, 4 * (elements(value.shape) or 0)))
        return self._constants[value, axis]

    def _with_shape_sources(self, node: Node) -> Node:
        for value in shape_sources(node):
            node = node.with_input(value, self._rotated.get(value, value))
        return node

    def _entries(self) -> Iterator[Node]:
        stream = self._stream
        for value in stream.entries:
            place = min(stream.graph.readers(value), key=lambda reader: reader.position)
            yield from _product(value, self._rotated[value], stream.axes[value], self._matrix, place)

    def _exits(self) -> Iterator[Node]:
        """Nodes that rotate each value back to its original basis.

        Those that nothing reads are not written.
        """
        stream, entries = self._stream, set(self._stream.entries)
        for value, axis in stream.axes.items():
            if value in entries or (place := stream.graph.producer(value)) is None:
                continue
            pending = stream.pending.get(value) or ChannelMap.identity(1)
            unshifted = value.fresh() if pending.shifts else value
            yield from _product(self._rotated[value], unshifted, axis, self._matrix.T, place, pending.scale)
            if pending.shifts:
                shift = pending.shift.reshape(-1, *(1,) * (len(value.dims) - 1 - axis))
                inputs = unshifted, constant(f"{place.name}.bias", shift, FLOAT32)
                yield Node(ops.Sum((1, 1)), inputs, (value,), f"{place.name}.bias", place.position)

    def _bare(self, norm: Node) -> list[Node]:
        """The nodes for a norm in the rotated basis, without its weight and bias."""
        bare = norm.with_operands(x=self._rotated[norm.x], weight=None, bias=None)
        op = replace(norm.op, along=(), rounds_before_weight=False)
        bare = replace(bare, op=op, outputs=(self._rotated[norm.y],), parts=())
        if has_operator(bare, self._target):
            return [bare]
        # A runtime fuses a decomposed norm only if its whole pattern is there, so its weight stays as ones.
        renamed, copies = {norm.y: bare.y}, []
        for part in _with_neutral_parameters(norm):
            for value in (each for each in part.operands if each.is_float and not each.is_constant):
                if value not in renamed and (value not in self._rotated or value in self._stream.pending):
                    raise _no_rotation(norm)
            inputs = tuple(v and renamed.get(v, self._rotated.get(v, v)) for v in part.inputs)
            if inputs != part.inputs:
                outputs = tuple(
                    y if y.is_constant else renamed.setdefault(y, y.fresh()) for y in part.outputs
                )
                copies.append(replace(part, inputs=inputs, outputs=outputs, keeps_operator=True))
        self._views += [view(copies, bare)] if norm.parts else []
        return copies


def _with_neutral_parameters(norm: Node) -> list[Node]:
    """The operators of a norm in order. A weight and a bias among its last steps become ones and zeros."""
    parts = {part.y: part for part in sorted(norm.primitives, key=lambda part: part.position)}
    value, taken, untouched = norm.y, ChannelMap.identity(len(norm.y.dims)), set(parts.values())
    while part := parts.get(value):
        if isinstance(part.op, ops.Norm) and (own := norms.affine_of(part)):
            parts[value] = part.with_operands(weight=_filled(part.weight, 1), bias=_filled(part.bias, 0))
        elif part.op in _NEUTRAL and (found := as_affine(part)):
            own, neutral = found[1].map, _NEUTRAL[part.op]
            inputs = tuple(each if each is found[0] else _filled(each, neutral) for each in part.inputs)
            parts[value] = replace(part, inputs=inputs)
        elif isinstance(part.op, ops.Reshape) and part.x.shape == part.y.shape:
            own = ChannelMap.identity(taken.rank)
        else:
            break
        untouched.remove(part)
        taken = own.then(taken)
        if isinstance(part.op, ops.Norm):
            break
        value = next(each for each in part.operands if not each.is_constant)
    constants = (each for part in untouched for each in part.operands if each.is_constant and each.is_float)
    whole = norms.affine_of(norm)
    if not (whole and whole.equals(taken)) or any(elements(each.shape) != 1 for each in constants):
        raise _no_rotation(norm)
    return list(parts.values())


def _filled(value: Value | None, number: float) -> Value | None:
    return value and constant(value.name, np.full(static(value.shape) or (), float(number)), value.dtype)


def _product(
    x: Value, y: Value, axis: int, matrix: np.ndarray, place: Node, scale: np.ndarray | float = 1.0
) -> list[Node]:
    """The nodes for `y = (x @ matrix) * scale` along an axis, with the name and the position of `place`."""
    factor = Value(matrices.NAME, FLOAT32, matrix.shape, lambda: matrix * scale)

    def step(op: ops.Op, inputs: tuple[Value, ...], output: Value) -> Node:
        return Node(op, inputs, (output,), f"{place.name}.rotation", place.position)

    if axis == (last := len(y.dims) - 1):
        return [step(ops.Rotate(), (x, factor), y)]
    order = tuple({axis: last, last: axis}.get(each, each) for each in range(last + 1))
    before, after = (Value(y.name, FLOAT32, tuple(y.dims[each] for each in order)) for _ in range(2))
    swap = ops.Transpose(order)
    return [step(swap, (x,), before), step(ops.Rotate(), (before, factor), after), step(swap, (after,), y)]


def _subjects(nodes: Sequence[Node]) -> tuple:
    return tuple(subject for node in nodes for subject in node.subjects)


def _no_rotation(node: Node) -> Veto:
    return Veto(Reason.NO_OPERATOR, node, f"{node.name} cannot be written in a rotated basis")
