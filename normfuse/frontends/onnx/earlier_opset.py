"""Fit a node to an earlier definition of its operator, or name what that definition lacks."""

from collections.abc import Sequence

import onnx
import onnx_ir as ir

from normfuse.errors import NormfuseError
from normfuse.frontends.onnx.read_node import DTYPES
from normfuse.passes.ir.graph import Value


def fit(node: ir.Node, current: int, opset: int, inputs: Sequence[Value | None]) -> None:
    """Remove the attributes that `opset` lacks. Refuses a node that needs one of them, or a newer type."""
    if not onnx.defs.has(node.op_type, opset):
        first = next(each for each in range(opset, current + 1) if onnx.defs.has(node.op_type, each))
        raise NormfuseError(
            f"{node.op_type} needs opset {first}, so choose that, or export the model without it."
        )
    schemas = {each: onnx.defs.get_schema(node.op_type, each) for each in range(opset, current + 1)}
    old, new = schemas[opset], schemas[current]

    def refusal(what: str, first: int) -> NormfuseError:
        return NormfuseError(
            f"{node.op_type} needs opset {first} for {what}, "
            f"so choose that, or export the model at opset {opset}."
        )

    for name in sorted(new.attributes.keys() - old.attributes.keys()):
        if not _is_idle(node, name, new.attributes[name].default_value, inputs):
            first = next(each for each, schema in schemas.items() if name in schema.attributes)
            raise refusal(f"its attribute {name}", first)
        node.attributes.pop(name, None)
    if not _takes(old, inputs) and _takes(new, inputs):
        first = next(each for each, schema in schemas.items() if _takes(schema, inputs))
        raise refusal("the types of its inputs", first)


def _is_idle(node: ir.Node, name: str, default: onnx.AttributeProto, inputs: Sequence[Value | None]) -> bool:
    """True if the node computes the same under a definition that has no attribute `name`."""
    given = node.attributes.get(name)
    if node.op_type == "RoiAlign":  # Its new attribute came with a default that differs from the old way.
        return node.attributes.get_string(name) == "output_half_pixel"
    if given is None:
        return True
    if name == "dilations":
        return set(given.as_ints()) == {1}
    if name == "allowzero" and inputs[1] and inputs[1].is_constant and inputs[1].array().all():
        return True
    if name == "num_outputs" and inputs[0] and inputs[0].shape:  # An earlier Split makes only equal parts.
        size = inputs[0].shape[node.attributes.get_int("axis", 0)]
        return isinstance(size, int) and size % given.as_int() == 0
    return bool(default.type) and given.value == ir.serde.deserialize_attribute(default).value


def _takes(schema: onnx.defs.OpSchema, inputs: Sequence[Value | None]) -> bool:
    """True if a definition allows the types of these inputs, as far as they are known."""
    bound: dict[str, str] = {}
    for formal, value in zip(schema.inputs, inputs, strict=False):
        if value and value.dtype:
            kind = f"tensor({DTYPES[value.dtype].name.lower()})"
            if kind not in formal.types or bound.setdefault(formal.type_str, kind) != kind:
                return False
    return True
