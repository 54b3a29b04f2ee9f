"""Converting between protos and `onnx_ir`, which lacks the map type that scikit-learn's classifiers give.

While a model is in `onnx_ir`, such a value has no type, and its metadata holds the one that it had.
"""

from collections.abc import Iterator

import onnx
import onnx_ir as ir

from normfuse.errors import NormfuseError

_TYPE_KEY = "normfuse.type"


def deserialize(proto: onnx.ModelProto) -> ir.Model:
    """Convert a proto to `onnx_ir`. This changes `proto`, and the result shares its tensors."""
    for value in _described_values(proto):
        if _holds_map(value.type):
            value.metadata_props.add(key=_TYPE_KEY, value=value.type.SerializeToString().hex())
            value.ClearField("type")
    return with_default_domain(ir.from_proto(proto))


def with_default_domain(model: ir.Model) -> ir.Model:
    """Rename the import "ai.onnx" to "", as `onnx_ir` does for the domains of nodes."""
    for imports in (model.opset_imports, *(function.opset_imports for function in model.functions.values())):
        named = {"" if domain == "ai.onnx" else domain: version for domain, version in imports.items()}
        imports.clear()
        imports.update(named)
    return model


def serialize(model: ir.Model) -> onnx.ModelProto:
    try:
        proto = ir.to_proto(model)
    except ir.serde.SerdeError as error:
        # New weights are computed only now, and `onnx_ir` wraps what that raises once for each level.
        cause: BaseException | None = error
        while isinstance(cause, ir.serde.SerdeError):
            cause = cause.__cause__
        if isinstance(cause, NormfuseError):
            raise cause from None
        raise
    for value in _described_values(proto):
        for entry in [entry for entry in value.metadata_props if entry.key == _TYPE_KEY]:
            value.type.ParseFromString(bytes.fromhex(entry.value))
            value.metadata_props.remove(entry)
    return proto


def subgraphs(node: onnx.NodeProto) -> Iterator[onnx.GraphProto]:
    for attribute in node.attribute:
        if attribute.HasField("g"):
            yield attribute.g
        yield from attribute.graphs


def _described_values(model: onnx.ModelProto) -> Iterator[onnx.ValueInfoProto]:
    bodies: list[onnx.GraphProto | onnx.FunctionProto] = [model.graph, *model.functions]
    while bodies:
        body = bodies.pop()
        yield from body.value_info
        if isinstance(body, onnx.GraphProto):
            yield from (*body.input, *body.output)
        bodies += (graph for node in body.node for graph in subgraphs(node))


def _holds_map(type_: onnx.TypeProto) -> bool:
    kind = type_.WhichOneof("value")
    if kind in ("sequence_type", "optional_type"):
        return _holds_map(getattr(type_, kind).elem_type)
    return kind == "map_type"
