"""What an ONNX model must be for normfuse to take it.

This asks less than `onnx.checker`, which refuses models that ONNX Runtime runs, such as unsorted ones.
"""

import graphlib
import math
from collections import ChainMap
from collections.abc import Iterator

import onnx
import onnx_ir as ir

from normfuse.errors import NormfuseError
from normfuse.frontends.onnx.protos import subgraphs

MAX_FILE_BYTES = 2**31 - 1
MAX_NESTING = 24
MAX_NODES = 1_000_000
TOO_DEEP = f"nests graphs or functions more than {MAX_NESTING} deep, so flatten its control flow"

_Body = onnx.GraphProto | onnx.FunctionProto


def validate(model: onnx.ModelProto, name: str) -> bool:
    """Refuse a model that is broken or beyond the limits. Return whether its nodes are in order."""
    if not (model.ir_version and model.graph.output and model.opset_import):
        raise NormfuseError(f"{name} is not a whole ONNX model, so copy or export it again.")
    if model.training_info:
        raise NormfuseError(f"{name} holds a training graph, so export it for inference.")
    _check_expansion(model, name)
    in_order = [_check_body(body, ChainMap(), name) for body in (model.graph, *model.functions)]
    return all(in_order)


def _nodes(body: _Body, depth: int = 0) -> Iterator[tuple[onnx.NodeProto, int]]:
    for node in body.node:
        yield node, depth
        if depth <= MAX_NESTING:
            for graph in subgraphs(node):
                yield from _nodes(graph, depth + 1)


def _check_expansion(model: onnx.ModelProto, name: str) -> None:
    """Check the limits on the model as it would be with every function call inlined."""
    bodies = {(f.domain, f.name, f.overload): f for f in model.functions} | {None: model.graph}
    nodes = {
        key: [((node.domain, node.op_type, node.overload), depth) for node, depth in _nodes(body)]
        for key, body in bodies.items()
    }
    calls = {key: {op for op, _ in ops if op in bodies} for key, ops in nodes.items()}
    try:
        callees_first = list(graphlib.TopologicalSorter(calls).static_order())
    except graphlib.CycleError:
        raise NormfuseError(f"{name} has a function that calls itself, so export it again.") from None
    size: dict[object, int] = {}
    nesting: dict[object, int] = {}
    for key in callees_first:
        size[key] = sum(size.get(op, 1) for op, _ in nodes[key])
        nesting[key] = max((depth + 1 + nesting.get(op, -1) for op, depth in nodes[key]), default=0)
        if nesting[key] > MAX_NESTING:
            raise NormfuseError(f"{name} {TOO_DEEP}.")
        if size[key] > MAX_NODES:
            raise NormfuseError(f"{name} has more than {MAX_NODES:,} nodes, so optimize it in parts.")


def _check_body(body: _Body, outer: ChainMap[str, bool], name: str) -> bool:
    """Refuse a graph or function that reads a missing value, and return whether its nodes are in order.

    `outer` says of each value in the enclosing scopes whether it has been computed yet.
    """
    computed = outer.new_child({output: False for node in body.node for output in node.output})
    if isinstance(body, onnx.GraphProto):
        if body.sparse_initializer:
            raise NormfuseError(f"{name} has sparse initializers, so export it with dense weights.")
        for tensor in body.initializer:
            _check_tensor(tensor, name)
        given = [value.name for value in (*body.input, *body.initializer)]
        outputs = [value.name for value in body.output]
    else:
        given, outputs = list(body.input), list(body.output)
    computed.update(dict.fromkeys(given, True))
    in_order = True
    try:
        for node in body.node:
            for value in filter(None, node.input):
                in_order &= computed[value]
            for attribute in node.attribute:
                if attribute.HasField("t"):
                    _check_tensor(attribute.t, name)
            for graph in subgraphs(node):
                in_order &= _check_body(graph, computed, name)
            computed.maps[0].update(dict.fromkeys(node.output, True))
        for value in outputs:
            in_order &= computed[value]
    except KeyError as value:
        raise NormfuseError(f"{name} reads {value}, which nothing computes, so export it again.") from None
    return in_order


def _check_tensor(tensor: onnx.TensorProto, name: str) -> None:
    if tensor.data_location == onnx.TensorProto.EXTERNAL or tensor.data_type == onnx.TensorProto.STRING:
        return
    stored = ir.serde.TensorProtoTensor(tensor)
    needed = math.ceil(stored.dtype.itemsize * math.prod(tensor.dims))
    unpacked = stored.dtype.bitwidth < 8
    if min(tensor.dims, default=0) < 0 or not (unpacked or len(stored.tobytes()) == needed):
        raise NormfuseError(
            f"The data of {tensor.name!r} in {name} does not fit its shape, so export it again."
        )
