"""Folding into quantized weights: s * (q * scale) = q * (s * scale), with a scale for each output channel."""

from dataclasses import replace

import numpy as np

from normfuse.passes.fold.crossing import TRANSFERS
from normfuse.passes.ir import ops
from normfuse.passes.ir.graph import Graph, Node, Value, constant
from normfuse.passes.ir.maps import ChannelMap
from normfuse.passes.ir.shapes import align, static
from normfuse.passes.plans import Veto
from normfuse.passes.remarks import Reason
from normfuse.passes.rounding import LARGEST, SMALLEST


def rescale(graph: Graph, weight: Value, wanted: ChannelMap, layer: Node) -> dict[Node, Node]:
    """Replacements for the nodes that dequantize `weight`. The last gives `weight * wanted.scale`."""

    def refusal(why: str) -> Veto:
        return Veto(Reason.QUANTIZED, layer, f"the weights of {layer.name} are quantized{why}")

    node = graph.producer(weight)
    if node is None or not (shape := static(weight.shape)) or node.x.shape is None:
        raise refusal("")
    if graph.sole_reader(weight) is None:
        raise refusal(" and shared")
    if isinstance(node.op, ops.Transpose | ops.Reshape):
        changes = rescale(graph, node.x, TRANSFERS[type(node.op)].backward(node.op, node, wanted), layer)
        return changes | {node: _reading(node, node.x, [*changes.values()][-1].y)}
    scales = _quantization_scales(node)
    if scales is None or scales.shape is None:
        raise refusal("")
    layout = align(scales.shape, len(shape))
    if isinstance(node.op, ops.Dequantize) and len(scales.shape) == 1:
        layout = tuple(scales.shape[0] if axis == node.op.axis else 1 for axis in range(len(shape)))
    if any(layout[axis] != shape[axis] for axis in wanted.axes):
        raise refusal(", with no scale for each output channel")
    # TensorRT accepts no negative scale, and a quantized bias is divided by the scale, so zero fails too.
    if not (wanted.scale > 0).all():
        raise refusal(", and their scales have to stay positive")
    old = scales.array().reshape(static(layout) or ())
    new = old * wanted.scale
    size = np.abs(new[old != 0])
    if not ((SMALLEST[str(scales.dtype)] <= size) & (size <= LARGEST[str(weight.dtype)] / 256)).all():
        raise Veto(Reason.PRECISION, layer, f"the new scales of {layer.name} would not fit {scales.dtype}")
    return {
        node: _reading(node, scales, constant(scales.name, new.reshape(scales.array().shape), scales.dtype))
    }


def _quantization_scales(node: Node) -> Value | None:
    """The quantization scales: the constant that `node` multiplies the integers by, if there is one."""
    if isinstance(node.op, ops.Dequantize):
        factors = node.operands[1:2]
    else:
        factors = node.operands if node.op == ops.Product((1, 1)) else ()
    return next((value for value in factors if value.is_constant and value.is_float), None)


def _reading(node: Node, old: Value, new: Value) -> Node:
    return replace(node.with_input(old, new), outputs=(node.y.fresh(),))
