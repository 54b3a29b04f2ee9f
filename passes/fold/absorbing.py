"""How layers, affines and norms absorb a per-channel affine into their constants."""

from dataclasses import replace

import numpy as np

from normfuse.passes import int8
from normfuse.passes.fold.quantized import rescale
from normfuse.passes.ir import norms, ops
from normfuse.passes.ir.graph import Graph, Node, Value, constant
from normfuse.passes.ir.maps import ChannelMap
from normfuse.passes.ir.shapes import static
from normfuse.passes.notes import Note, Topic
from normfuse.passes.operators import has_operator
from normfuse.passes.plans import Veto
from normfuse.passes.remarks import Reason
from normfuse.passes.rounding import (
    check_flushing,
    check_join,
    check_mean,
    check_storable,
    flushed,
    rounded,
    subnormal,
)
from normfuse.passes.target import Target

ABSORBERS = (ops.Linear, ops.Affine, ops.Norm)


def absorb(
    node: Node, before: ChannelMap | None, after: ChannelMap | None, target: Target, notes: list[Note]
) -> Node:
    """A node that computes `after(node(before(x)))` on its own. Raises a `Veto` if there is none."""
    if isinstance(node.op, ops.Linear):
        node = _into_layer(node, before, after, notes)
    elif isinstance(node.op, ops.Affine):
        node = _into_affine(node, node.op, before, after)
    else:
        node = replace(_into_norm(node, before, after), parts=())
        if not has_operator(node, target):
            raise Veto(Reason.NO_ABSORBER, node, f"no operator computes {node.name} with it inside")
    return replace(node, parts=())


class Weights:
    """A layer's constants, with the weight seen as (groups, outputs, inputs, taps) whatever its layout."""

    def __init__(self, layer: Node, *, quantized: bool = False) -> None:
        weight, self.bias = layer.weight, layer.bias
        assert weight is not None
        shape = static(weight.shape)
        if not shape or 0 in shape or not all(v.is_constant for v in layer.operands[1 + quantized :]):
            raise Veto(Reason.NOT_CONSTANT, layer, f"the weights of {layer.name} are not constants")
        op = layer.op
        assert isinstance(op, ops.Conv | ops.Dense)
        self.layer, self.weight, self.shape = layer, weight, shape
        self.groups = op.groups if isinstance(op, ops.Conv) else 1
        self.inputs_first = op.transposed if isinstance(op, ops.Conv) else op.inputs_first
        self.writes_axis = 1 - len(shape) if isinstance(op, ops.Conv) else op.writes_axis
        self.reads_axis = self.writes_axis if isinstance(op, ops.Conv) else op.reads_axis
        sizes = shape[0], shape[1] * self.groups
        self.outputs, self.inputs = reversed(sizes) if self.inputs_first else sizes
        self._is_left_operand = isinstance(op, ops.Dense) and op.writes_axis == -2

    def grouped(self, array: np.ndarray) -> np.ndarray:
        array = array.reshape(self.groups, self.shape[0] // self.groups, self.shape[1], -1)
        return array.swapaxes(1, 2) if self.inputs_first else array

    def stored(self, grouped: np.ndarray) -> np.ndarray:
        return (grouped.swapaxes(1, 2) if self.inputs_first else grouped).reshape(self.shape)

    def offsets(self) -> np.ndarray:
        """The bias with output channels on its last axis.

        It is a vector unless it varies by row, as a Gemm's may.
        """
        bias = self.bias.array() if self.bias else np.zeros(())
        bias = np.atleast_2d(bias).T if self._is_left_operand else bias
        offsets = bias + np.zeros(self.outputs)
        return offsets.ravel() if offsets.size == self.outputs else offsets

    def new_bias(self, offsets: np.ndarray) -> Value | None:
        check_storable(offsets, self.weight, self.layer, rows=0)
        offsets = flushed(np.atleast_2d(offsets).T if self._is_left_operand else offsets, self.weight.dtype)
        name = self.bias.name if self.bias else f"{self.layer.name}.bias"
        return constant(name, offsets, self.weight.dtype) if offsets.any() else None


def _channel_vectors(
    layer: Node, crossing: ChannelMap | None, axis: int, size: int
) -> tuple[np.ndarray, np.ndarray]:
    crossing = crossing or ChannelMap.identity(0)
    if set(crossing.axes) - {crossing.rank + axis}:
        raise Veto(Reason.OTHER_AXIS, layer, f"it runs along another axis than the channels of {layer.name}")
    if crossing.scale.size not in (1, size):
        raise Veto(Reason.MISMATCH, layer, f"it has {crossing.scale.size} channels, and {layer.name} {size}")
    return crossing.vectors(size)


def _into_layer(layer: Node, before: ChannelMap | None, after: ChannelMap | None, notes: list[Note]) -> Node:
    """s2 * (W (s1 * x + t1) + b) + t2 = (s2 W s1) x + s2 * (W t1 + b) + t2"""
    own = Weights(layer)
    if after and isinstance(layer.op, ops.Dense) and layer.op.has_postprocessing:
        raise Veto(Reason.NONLINEAR, layer, f"{layer.name} does more than a linear map")
    s1, t1 = _channel_vectors(layer, before, own.reads_axis, own.inputs)
    s2, t2 = _channel_vectors(layer, after, own.writes_axis, own.outputs)
    weight, offsets = own.weight, own.offsets()
    if after:
        check_join(offsets, s2, t2, layer)
    if t1.any():
        op = layer.op
        if isinstance(op, ops.Conv) and (op.transposed or op.pads is None or np.any(op.pads)):
            raise Veto(
                Reason.ZERO_PADDING, layer, f"its shift would reach the zeros that {layer.name} pads with"
            )
        taps = own.grouped(weight.array()).sum(axis=3)
        offsets = offsets + np.einsum("goi,gi->go", taps, t1.reshape(own.groups, -1)).ravel()
    if (s1 != 1).any() or (s2 != 1).any():
        weight = _scaled_weight(own, s1 if before else None, s2, notes)
    return layer.with_operands(weight=weight, bias=own.new_bias(offsets * s2 + t2))


def _scaled_weight(own: Weights, s1: np.ndarray | None, s2: np.ndarray, notes: list[Note]) -> Value:
    layer, weight, load = own.layer, own.weight, own.weight.load
    assert load is not None

    def scale(array: np.ndarray) -> np.ndarray:
        grouped = own.grouped(array) * s2.reshape(own.groups, -1, 1, 1)
        if s1 is not None:
            grouped *= s1.reshape(own.groups, 1, -1, 1)
        return grouped

    old = load()
    # Small weights of an input channel may meet large values, so each such channel is checked alone.
    new, rows = (scale(old), 1) if s1 is None else (scale(old).swapaxes(1, 2), own.inputs)
    check_storable(new, weight, layer, rows=rows)
    subnormals = np.count_nonzero(subnormal(new, weight.dtype))
    flushes = subnormals and weight.dtype != "float16"
    if flushes:
        check_flushing(new, weight, layer, rows=rows)
        notes.append(Note(Topic.FLUSHED, layer.name))
    elif subnormals and subnormals > np.count_nonzero(subnormal(old, weight.dtype)):
        notes.append(Note(Topic.SUBNORMAL, layer.name))
    if int8.output_widens(s2, np.abs(own.grouped(old)).max(axis=(2, 3)).ravel().astype(np.float64)):
        notes.append(Note(Topic.INT8_PER_TENSOR, layer.name))

    def compute() -> np.ndarray:
        """Recompute the weight when it is written, so that all new weights are never in memory at once."""
        exact = own.stored(scale(load()))
        return flushed(exact, weight.dtype) if flushes else exact

    return Value(weight.name, weight.dtype, weight.shape, compute)


def into_quantized_layer(graph: Graph, layer: Node, after: ChannelMap) -> tuple[dict[Node, Node], Node]:
    """Fold s * (W x + b) + t by multiplying `s` into the quantization scales of `W`.

    Returns the replacements for the nodes that dequantize `W`, and the new layer.
    """
    own = Weights(layer, quantized=True)
    scale, shift = _channel_vectors(layer, after, own.writes_axis, own.outputs)
    if own.inputs_first and own.groups > 1:
        raise Veto(Reason.QUANTIZED, layer, f"the groups of {layer.name} share the scales of its weights")
    layout = [-1 if axis == own.inputs_first else 1 for axis in range(len(own.shape))]
    changes = rescale(graph, own.weight, ChannelMap.of(scale.reshape(layout), 0.0), layer)
    inputs = layer.x, [*changes.values()][-1].y, own.new_bias(own.offsets() * scale + shift)
    return changes, replace(layer, inputs=inputs, parts=())


def _into_affine(node: Node, op: ops.Affine, before: ChannelMap | None, after: ChannelMap | None) -> Node:
    if before:
        check_join(before.shift, op.map.scale, op.map.shift, node)
        op = ops.Affine(before).then(op)
    if after:
        check_join(op.map.shift, after.scale, after.shift, node)
        op = op.then(ops.Affine(after))
    return rewritten_affine(node, op)


def rewritten_affine(node: Node, op: ops.Affine) -> Node:
    """Give `node` the affine `op`, to be written as one scale and one shift.

    Raises a `Veto` if that is unsafe.
    """
    if len(op.map.axes) > 1:
        raise Veto(Reason.OTHER_AXIS, node, f"it runs along another axis than {node.name}")
    node = replace(node, op=op, inputs=(node.x,), origin=None, parts=())
    check_storable(op.map.scale, node.y, node, rows=op.map.scale.size)
    check_storable(op.map.shift, node.y, node, rows=0)
    if np.count_nonzero(rounded(op.map.scale, node.y.dtype)) < np.count_nonzero(op.map.scale):
        raise Veto(Reason.PRECISION, node, f"a scale of {node.name} would round to zero in {node.y.dtype}")
    if op.map.scales:
        check_mean(node, already_rounded=op.output_statistics is not None)
    return node


def _into_norm(node: Node, before: ChannelMap | None, after: ChannelMap | None) -> Node:
    op, own = node.op, norms.affine_of(node)
    if norms.has_prologue(node) or own is None or (after and norms.has_epilogue(node)):
        raise Veto(Reason.NO_ABSORBER, node, f"{node.name} has run-time operands")
    # Subtracting the mean cancels a shift that is constant along the axes of the mean.
    if before and (op.statistic != "variance" or before.scales or before.varies_along(op.axes)):
        raise Veto(Reason.NONLINEAR, node, f"nothing crosses the norm {node.name}")
    if not after:
        return node
    check_join(own.shift, after.scale, after.shift, node)
    own = own.then(after)
    node = norms.with_affine(node, own, norms.parameter_dtype(node))
    check_storable(np.stack([own.scale, own.shift]), node.y, node)
    return node
