"""Bring a model into the form that the passes read: the wanted opset, functions opened, every name unique."""

import functools
from itertools import count

import onnx
import onnx_ir as ir
from onnx_ir.passes.common import InlinePass

from normfuse.errors import NormfuseError
from normfuse.frontends.onnx.protos import deserialize, serialize
from normfuse.frontends.onnx.read_norms import NORM_OPERATORS
from normfuse.frontends.onnx.tensors import all_tensors, labels, replace_tensors
from normfuse.frontends.onnx.write import all_values

# Weights are a function's arguments, so nothing can be folded until it is opened where it is called.
_WORTH_OPENING = {*NORM_OPERATORS, "Conv", "ConvTranspose", "Gemm", "MatMul", "Mul", "Div", "ReduceMean"}
_LARGEST_CONVERTED_TENSOR = 1024


def for_reading(model: ir.Model) -> ir.Model:
    """The model itself if it is one flat graph, or else a copy that shares its weights."""
    if model.functions or len(list(model.graphs())) > 1:
        model = model.clone()
        _open_functions(model)
        _name_uniquely(model)
    return model


def _open_functions(model: ir.Model) -> None:
    """Inline the local functions that hold a norm or a layer. Others stay functions."""

    @functools.cache
    def matters(function: ir.Function) -> bool:
        callees = (model.functions.get(node.op_identifier()) for node in function.all_nodes())
        own = any(node.op_type in _WORTH_OPENING for node in function.all_nodes())
        return own or any(callee is not None and matters(callee) for callee in callees)

    if model.functions:
        _inline(model, InlinePass(criteria=matters))


def _inline(model: ir.Model, inliner: InlinePass) -> None:
    try:
        inliner(model)
    except (ir.passes.PassError, ir.passes.InvariantError, ValueError) as error:
        cause = str(error.__cause__ or error).partition("\n")[0].rstrip(".")
        raise NormfuseError(
            f"The model's local functions cannot be inlined ({cause}), so export it flat."
        ) from error


def _name_uniquely(model: ir.Model) -> None:
    """Bodies of different branches may use the same names, and the verifier finds values by name."""
    values = list(all_values(model))
    taken, seen, suffixes = {value.name for value in values}, set(), count(1)
    for value in values:
        if value.name and value.name in seen:
            value.name = next(name for number in suffixes if (name := f"{value.name}_{number}") not in taken)
        seen.add(value.name)


def upgrade(model: ir.Model, opset: int) -> ir.Model:
    """A copy of the model at a later opset, which shares its weights."""
    current, newest = model.opset_imports.get("", opset), onnx.defs.onnx_opset_version()
    if not current <= opset <= newest:
        raise NormfuseError(
            f"The model cannot go from opset {current} to {opset}, so choose {current} to {newest}."
        )
    if current == opset:
        return model
    source = model.clone()
    if source.functions:
        _inline(source, InlinePass())
    if current < 21 <= opset and any(
        node.op_type == "GroupNormalization" for node in source.graph.all_nodes()
    ):
        raise NormfuseError(
            "GroupNormalization takes another gain from opset 21 on, so choose an opset below 21."
        )
    converted = _convert(source, opset)
    _restore_descriptions(source, converted)
    needed = onnx.helper.find_min_ir_version_for([onnx.helper.make_opsetid("", opset)])
    if model.ir_version < 4 <= needed:
        # Left among the inputs, its weights would turn from constants into defaults.
        converted.graph.inputs[:] = [value for value in converted.graph.inputs if not value.is_initializer()]
    converted.ir_version = max(model.ir_version, needed)
    return converted


def _convert(model: ir.Model, opset: int) -> ir.Model:
    """The converter gets the graph alone: each weight is replaced by a reference to its place in a list."""
    weights, places = all_tensors(model), count()

    def reference(tensor: ir.TensorProtocol) -> ir.TensorProtocol:
        place = str(next(places))
        if tensor.size <= _LARGEST_CONVERTED_TENSOR and not isinstance(tensor, ir.ExternalTensor):
            return tensor
        return ir.ExternalTensor(
            place, 0, 0, tensor.dtype, shape=ir.Shape(tensor.shape.numpy()), **labels(tensor)
        )

    replace_tensors(model, reference)
    try:
        converted = deserialize(onnx.version_converter.convert_version(serialize(model), opset))
    except (RuntimeError, onnx.version_converter.ConvertError, onnx.shape_inference.InferenceError) as error:
        cause = str(error).rpartition("failed: ")[2].partition("\n")[0].rstrip(". ")
        raise NormfuseError(
            f"The model cannot be converted to opset {opset} ({cause}), so export it there."
        ) from error
    replace_tensors(
        converted, lambda t: weights[int(str(t.location))] if isinstance(t, ir.ExternalTensor) else t
    )
    return converted


def _restore_descriptions(source: ir.Model, converted: ir.Model) -> None:
    """The converter drops metadata, and adds shapes that can lead ONNX Runtime to slower fusions."""
    converted.metadata_props.update(source.metadata_props)
    converted.graph.metadata_props.update(source.graph.metadata_props)
    before = {value.name: value for value in all_values(source)}
    for value in all_values(converted):
        old, node = before.get(value.name), value.producer()
        if node is not None and not value.is_graph_output():
            value.type, value.shape = (old.type, old.shape) if old else (None, None)
        if old is not None:
            value.metadata_props.update(old.metadata_props)
            if value.is_graph_output() and value.graph is converted.graph:
                value.shape = old.shape
            if node is not None and (old_node := old.producer()) is not None:
                node.metadata_props.update(old_node.metadata_props)
