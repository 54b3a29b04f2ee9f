"""ONNX Runtime's own type inference, which also covers the operators that only it defines.

Its bindings resolve a graph without looking for kernels, so operators of other devices are covered too.
"""

import functools
import re
from collections.abc import Mapping

import onnx
import onnxruntime as ort
from onnxruntime.capi import _pybind_state as bindings

_FATAL_ONLY = 4
_IR_VERSION = 10


class Refused(Exception):
    """ONNX Runtime does not accept a graph."""


@functools.cache
def operators() -> frozenset[tuple[str, str]]:
    """The domain and name of each operator that the runtime defines."""
    return frozenset((schema.domain, schema.name) for schema in bindings.get_all_operator_schema())


def infer_node_outputs(
    node: onnx.NodeProto,
    inputs: Mapping[str, onnx.TypeProto],
    constants: Mapping[str, onnx.TensorProto],
    opsets: Mapping[str, int],
) -> dict[str, onnx.TypeProto]:
    """Infer a node's output types with ONNX Runtime, as `onnx.shape_inference.infer_node_outputs` does."""
    results = [name for name in node.output if name]
    # The runtime reports an unknown rank as a scalar's. The length of a Shape tells them apart.
    lengths = [onnx.helper.make_node("Shape", [name], [f"{name}.shape"]) for name in results]
    graph = onnx.helper.make_graph(
        [node, *lengths],
        "node",
        [onnx.helper.make_value_info(name, type_) for name, type_ in inputs.items() if name not in constants],
        [onnx.ValueInfoProto(name=name) for name in (*results, *(each.output[0] for each in lengths))],
        list(constants.values()),
    )
    imports = [onnx.helper.make_opsetid(*entry) for entry in {"": 1, **opsets}.items()]
    model = onnx.helper.make_model(graph, ir_version=_IR_VERSION, opset_imports=imports)
    found = resolve(model)
    return {
        name: onnx.helper.make_tensor_type_proto(
            onnx.TensorProto.DataType.Value(found[name][0].removeprefix("tensor(").rstrip(")").upper()),
            found[name][1] if found[f"{name}.shape"][1] == [len(found[name][1])] else None,
        )
        for name in results
    }


def resolve(model: onnx.ModelProto) -> dict[str, tuple[str, list]]:
    """The type and shape of each output."""
    options = ort.SessionOptions()
    options.log_severity_level, options.intra_op_num_threads = _FATAL_ONLY, 1
    try:
        session = bindings.InferenceSession(options, model.SerializeToString(), False, False)
    except Exception as error:  # The runtime's exceptions have no common base.
        text = re.sub(r"^.*?\d+ : [A-Z_]+ : (This is an invalid model\. )?", "", " ".join(str(error).split()))
        raise Refused(text) from error
    return {output.name: (output.type, output.shape) for output in session.outputs_meta}
