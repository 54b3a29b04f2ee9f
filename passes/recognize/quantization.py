"""Which values are quantized numbers that were widened again."""

from normfuse.passes.ir import ops
from normfuse.passes.ir.graph import Graph, Node, Value
from normfuse.passes.remarks import Reason

_STEPS = (ops.Reshape, ops.Transpose, ops.Cast, ops.Sum, ops.Product, ops.Affine)
_REACH = 6


def dequantizer(graph: Graph, value: Value) -> Node | None:
    """The node that widened a value, if only arithmetic with constants and changes of layout follow it."""
    for _ in range(_REACH):
        if value.is_constant or (node := graph.producer(value)) is None:
            break
        if isinstance(node.op, ops.Dequantize) or node.op == ops.Opaque(Reason.QUANTIZED):
            return node
        sources = [source for source in node.operands if source.is_float and not source.is_constant]
        if not isinstance(node.op, _STEPS) or not sources:
            break
        value = sources[0]
    return None


def is_quantized_weight(graph: Graph, value: Value) -> bool:
    node = dequantizer(graph, value)
    return node is not None and all(source.is_constant for source in node.operands)
