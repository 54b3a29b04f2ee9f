"""Convert a model to another opset, around the faults of ONNX's converter, and expand avoided norms."""

import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from itertools import count

import onnx
import onnx_ir as ir
from onnx_ir.passes.common import InlinePass

from normfuse.errors import NormfuseError
from normfuse.frontends.onnx import earlier_opset, prepare
from normfuse.frontends.onnx.editing import all_values, unlist_initializers
from normfuse.frontends.onnx.kernel_bodies import give_bodies, is_body
from normfuse.frontends.onnx.primitives import FIRST_OPSETS, spell_out
from normfuse.frontends.onnx.protos import deserialize, serialize
from normfuse.frontends.onnx.read import layer_name, read, subgraphs
from normfuse.frontends.onnx.read_contents import constant_tensor
from normfuse.frontends.onnx.tensors import all_tensors, labels, replace_tensors
from normfuse.passes.ir.graph import Value
from normfuse.passes.ir.shapes import elements
from normfuse.passes.regions import Port, Region

_OLDEST_OPSET = 13
"""The lowest opset that a model can go down to. Below it, operators such as Softmax mean something else."""
_LARGEST_CONVERTED_TENSOR = 1024
_LONGEST_SETTING = 8
_SOFTMAXES = ("Softmax", "LogSoftmax", "Hardmax")
# ONNX Runtime defines these in ONNX's domain at every opset. The converter passes over other domains.
_RUNTIME_NORMS = ("LayerNormalization", "SimplifiedLayerNormalization")
_HIDDEN = "normfuse.hidden"
_LOWEST_ADAPTED_OPSET = 16
"""The converter cannot take Identity or If below this opset, where `earlier_opset.fit` is all it takes."""
_WITHOUT_ADAPTER_DOWN = ("Split", "LpPool")


@dataclass(frozen=True)
class OpsetConversion:
    """A model before and after an opset conversion, and the regions to compare.

    The two share their weights and the names of their values.
    """

    before: ir.Model
    after: ir.Model
    regions: list[Region]


def convert(model: ir.Model, opset: int | None, avoided: Collection[str]) -> OpsetConversion | None:
    """Convert to `opset`, with primitive operators for the norms that it lacks or that are `avoided`.

    Returns None if nothing has to change.
    """
    current, newest = model.opset_imports.get("", opset or 1), onnx.defs.onnx_opset_version()
    opset, oldest = opset or current, min(current, _OLDEST_OPSET)
    if not oldest <= opset <= max(newest, current):
        raise NormfuseError(
            f"The model cannot go from opset {current} to {opset}, so choose {oldest} to {newest}."
        )
    if unknown := sorted({*avoided} - FIRST_OPSETS.keys()):
        raise NormfuseError(f"{unknown[0]} cannot be avoided, so choose from {', '.join(FIRST_OPSETS)}.")
    if avoided and any(map(is_body, model.functions.values())):
        raise NormfuseError(
            "The model has kernels, whose function bodies may hold norm operators, "
            "so give --avoid the original model."
        )
    # GroupNormalization takes another weight from opset 21 on, which no converter can carry down.
    lacking = {name for name, first in FIRST_OPSETS.items() if opset < min(first, current)}
    lacking |= {"GroupNormalization"} if opset < 21 <= current else set()
    if current == opset and not avoided:
        return None
    source = model.clone()
    if source.functions:
        prepare.inline(source, InlinePass(criteria=lambda function: not is_body(function)))
    source = prepare.for_reading(source)
    nodes = [node for graph in read(source).values() for node in graph.original]
    values = {v.name: v for node in nodes for v in (*node.operands, *node.outputs) if v.origin is not None}
    converted, unwanted = source.clone(), {*avoided, *lacking}
    replaced = [node for node in converted.graph.all_nodes() if _is_among(node, unwanted)]
    spell_out(converted, replaced, values)
    if current == opset:
        regions = _regions(source, opset, values, unwanted)
        return OpsetConversion(source, converted, regions) if replaced else None
    if current < 21 <= opset and any(
        _is_among(n, ["GroupNormalization"]) for n in converted.graph.all_nodes()
    ):
        raise NormfuseError(
            "GroupNormalization takes another weight from opset 21 on, so choose an opset below 21."
        )
    converted = _convert(converted, opset, values)
    _restore_descriptions(source, converted)
    needed = onnx.helper.find_min_ir_version_for([onnx.helper.make_opsetid("", opset)])
    if model.ir_version < 4 <= needed:
        # Left among the inputs, its weights would turn from constants into defaults.
        unlist_initializers(converted)
    converted.ir_version = max(model.ir_version if opset > current else min(model.ir_version, 4), needed)
    if converted.ir_version >= 4:
        _store_new_constants(converted, {value.name for value in all_values(source)})
    give_bodies(converted)
    return OpsetConversion(source, converted, _regions(source, opset, values, unwanted))


def _is_among(node: ir.Node, operators: Collection[str]) -> bool:
    return not node.domain and node.op_type in operators


def _convert(model: ir.Model, opset: int, values: Mapping[str, Value]) -> ir.Model:
    """Run ONNX's converter on the graph alone, with each large weight replaced by a reference meanwhile."""
    weights, places = all_tensors(model), count()

    def reference(tensor: ir.TensorProtocol) -> ir.TensorProtocol:
        place = str(next(places))
        if tensor.size <= _LARGEST_CONVERTED_TENSOR and not isinstance(tensor, ir.ExternalTensor):
            return tensor
        return ir.ExternalTensor(
            place, 0, 0, tensor.dtype, shape=ir.Shape(tensor.shape.numpy()), **labels(tensor)
        )

    replace_tensors(model, reference)
    wanted = {
        node.outputs[0].name: attribute
        for node in model.graph.all_nodes()
        if (attribute := _prepare_node(node, model.opset_imports[""], opset, values))
    }
    # ONNX Runtime does without the imports of its own domains, and its tools leave them out.
    for domain in (_HIDDEN, *(node.domain for node in model.graph.all_nodes())):
        model.opset_imports.setdefault(domain, 1)
    adapted = max(opset, min(model.opset_imports[""], _LOWEST_ADAPTED_OPSET))
    try:
        converted = deserialize(onnx.version_converter.convert_version(serialize(model), adapted))
    except (RuntimeError, onnx.version_converter.ConvertError, onnx.shape_inference.InferenceError) as error:
        cause = str(error).rpartition("failed: ")[2].partition("\n")[0].rstrip(". ")
        cause = re.sub(r"No Adapter From Version \$?(\d+) for (\w+)", r"\2 changed in opset \1", cause)
        raise NormfuseError(
            f"The model cannot be converted to opset {opset} ({cause}), so export it there."
        ) from error
    del converted.opset_imports[_HIDDEN]
    converted.opset_imports[""] = opset
    for node in converted.graph.all_nodes():
        node.domain = "" if node.domain == _HIDDEN else node.domain
        if node.outputs and (attribute := wanted.get(node.outputs[0].name)):
            node.attributes.add(attribute)
    replace_tensors(
        converted, lambda t: weights[int(str(t.location))] if isinstance(t, ir.ExternalTensor) else t
    )
    return converted


def _prepare_node(node: ir.Node, current: int, opset: int, values: Mapping[str, Value]) -> ir.Attr | None:
    """Make a node ready for the converter, and return an attribute that it must get afterwards."""
    if current >= 9:
        # Only older adapters need shapes, and a declared one that ONNX would not infer stops the converter.
        for output in node.outputs:
            output.shape = None
    if node.domain:
        return None
    inputs = [values.get(str(value.name)) if value else None for value in node.inputs]
    if node.op_type in _RUNTIME_NORMS:
        node.domain = _HIDDEN
    elif not onnx.defs.has(node.op_type, current):
        raise NormfuseError(
            f"ONNX does not define {node.op_type} and so cannot convert it, so leave the opset as it is."
        )
    elif opset < current:
        earlier_opset.fit(node, current, opset, inputs)
        if node.op_type in _WITHOUT_ADAPTER_DOWN:
            node.domain = _HIDDEN
    elif node.op_type in _SOFTMAXES and current < 13 <= opset and inputs[0] and inputs[0].shape:
        # It ran over all axes from `axis` on. The converter flattens those, unless told that it is the last.
        shape = inputs[0].shape
        axes = range(len(shape))[node.attributes.get_int("axis", 1) :]
        if len(long := [axis for axis in axes if shape[axis] != 1] or axes[-1:]) == 1:
            node.attributes.add(ir.AttrInt64("axis", -1))
            return ir.AttrInt64("axis", long[0])
    elif node.op_type == "Resize" and current == 10 and node.attributes.get_string("mode") != "linear":
        # ONNX Runtime rounded up along an axis that shrinks. The converter always rounds down.
        scales = inputs[1].array() if inputs[1] and inputs[1].is_constant else None
        if scales is None or scales.min() < 1 < scales.max():
            raise NormfuseError(
                f"No later Resize is sure to pick the elements that {layer_name(node)} does, "
                f"so export the model at opset {opset}."
            )
        return ir.AttrString("nearest_mode", "ceil" if scales.min() < 1 else "floor")
    return None


def _restore_descriptions(source: ir.Model, converted: ir.Model) -> None:
    """Restore the metadata that the converter drops, and remove the shapes that it adds.

    Those can lead ONNX Runtime to slower fusions.
    """
    converted.metadata_props.update(source.metadata_props)
    converted.graph.metadata_props.update(source.graph.metadata_props)
    before = {value.name: value for value in all_values(source)}
    for value in all_values(converted):
        old, node = before.get(value.name), value.producer()
        if node is not None and not value.is_graph_output():
            value.type, value.shape = (old.type, old.shape) if old else (None, None)
        if old is not None:
            value.metadata_props.update(old.metadata_props)
            if value.is_graph_output():
                value.shape = old.shape
            if node is not None and (old_node := old.producer()) is not None:
                node.metadata_props.update(old_node.metadata_props)
                node.meta.update(old_node.meta)


def _store_new_constants(model: ir.Model, old_names: set[str | None]) -> None:
    """Turn the Constant nodes that the converter made of attributes into shared initializers."""
    for graph in model.graphs():
        stored: dict[tuple, ir.Value] = {}
        for node in [n for n in graph if n.op_type == "Constant" and n.outputs[0].name not in old_names]:
            (value,), tensor = node.outputs, constant_tensor(node)
            assert tensor is not None
            if (key := (tensor.dtype, tensor.shape.numpy(), tensor.tobytes())) not in stored:
                stored[key] = ir.val(value.name, tensor.dtype, tensor.shape.numpy(), const_value=tensor)
                graph.register_initializer(stored[key])
            value.replace_all_uses_with(stored[key])
            graph.remove(node, safe=True)


def _regions(
    model: ir.Model, opset: int, values: Mapping[str, Value], replaced: Collection[str]
) -> list[Region]:
    """The regions to probe: one node of each form that reads floats and is replaced or redefined."""
    forms: dict[tuple, Region] = {}
    for node in model.graph.all_nodes():
        if node.domain or node.op_type in {*_RUNTIME_NORMS} - {*replaced} or subgraphs(node):
            continue
        inputs = [values.get(str(value.name)) for value in node.inputs if value]
        fed = [value for value in dict.fromkeys(inputs) if value and not value.is_constant]
        is_new = node.op_type in replaced or _is_redefined(
            node.op_type, *sorted((opset, model.opset_imports[""]))
        )
        if is_new and any(value.is_float for value in fed):
            attributes = (
                ir.serde.serialize_attribute(a).SerializeToString() for a in node.attributes.values()
            )
            outputs = tuple(Port(value.name, None, None) for value in node.outputs if value.name)
            form = (node.op_type, *attributes, *(value and _form(value) for value in inputs))
            forms.setdefault(form, Region(tuple(map(_port, fed)), outputs, ()))
    return list(forms.values())


def _is_redefined(operator: str, earlier: int, later: int) -> bool:
    return earlier < later and onnx.defs.get_schema(operator, later).since_version > earlier


def _form(value: Value) -> tuple:
    """A key of a value's type and rank, with its contents if it is a short constant such as pads."""
    rank, size = value.shape and len(value.shape), elements(value.shape) or 0
    is_setting = value.load and rank == 1 and 0 < size <= _LONGEST_SETTING
    return value.dtype, rank, value.load and is_setting and value.load().tobytes()


def _port(value: Value) -> Port:
    shape = None if value.shape is None else tuple(d if isinstance(d, int) else str(d) for d in value.shape)
    return Port(value.name, value.dtype, shape)
