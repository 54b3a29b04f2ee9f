"""What an ONNX model says about its inputs, in their declarations and in how it uses them."""

from collections.abc import Iterator

import onnx_ir as ir

from normfuse.verification.inputs.signature import Dim, InputSpec, Signature, with_cache_lengths
from normfuse.verification.onnx.scaler import expected_moments

_KEEPS_VALUES = frozenset(
    {
        "Cast",
        "Identity",
        "Reshape",
        "Flatten",
        "Squeeze",
        "Unsqueeze",
        "Transpose",
        "Slice",
        "Expand",
        "Concat",
    }
)


def read_signature(model: ir.Model) -> Signature:
    """The model's inputs, except those with an initializer, which keep that value."""
    return with_cache_lengths(tuple(_spec(each) for each in model.graph.inputs if each.const_value is None))


def _spec(value: ir.Value) -> InputSpec:
    name = str(value.name)
    if not isinstance(value.type, ir.TensorType):
        return InputSpec(name, None, None)
    shape = None if value.shape is None else tuple(_dim(value, axis) for axis in range(len(value.shape)))
    table_size = min(_table_sizes(value), default=None)
    return InputSpec(name, value.type.dtype.numpy(), shape, table_size, expected_moments(value))


def _dim(value: ir.Value, axis: int) -> Dim:
    assert value.shape is not None
    dim = value.shape[axis]
    if isinstance(dim, int) and dim >= 0:
        return dim
    if (size := _size_from_weights(value, axis, len(value.shape))) is not None:
        return size
    name = None if isinstance(dim, int) else dim.value
    return 3 if axis and name and "channel" in name.lower() else name or f"axis {axis}"


def _size_from_weights(value: ir.Value, axis: int, rank: int) -> int | None:
    """The size that the first layer's weight requires of an axis that the exporter left dynamic."""
    for node, position in value.uses():
        weight = _constant_shape(node.inputs[1]) if position == 0 and len(node.inputs) > 1 else ()
        if node.op_type == "Conv" and axis == 1 and len(weight) > 2:
            return weight[1] * (node.attributes.get_int("group") or 1)
        if node.op_type in ("MatMul", "Gemm") and 0 < axis == rank - 1 and len(weight) == 2:
            return weight[node.attributes.get_int("transB") or 0]
    return None


def _table_sizes(value: ir.Value) -> Iterator[int]:
    pending, seen = [value], set()
    while pending:
        for node, position in pending.pop().uses():
            if node.op_type in _KEEPS_VALUES and position == 0 and node not in seen:
                seen.add(node)
                pending.append(node.outputs[0])
            elif node.op_type == "Gather" and position == 1 and (table := _constant_shape(node.inputs[0])):
                yield table[node.attributes.get_int("axis") or 0]
            elif node.op_type == "EmbedLayerNormalization" and position < 2:
                yield from _constant_shape(node.inputs[2 + 2 * position])[:1]


def _constant_shape(value: ir.Value | None) -> tuple[int, ...]:
    while (
        value is not None
        and (node := value.producer())
        and node.op_type in ("Cast", "Identity", "DequantizeLinear")
    ):
        value = node.inputs[0]
    tensor = None if value is None else ir.convenience.get_const_tensor(value)
    return () if tensor is None else tuple(tensor.shape.numpy())
