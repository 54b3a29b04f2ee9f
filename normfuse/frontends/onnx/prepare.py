"""Bring a model into the form that the passes read: functions inlined, and every name unique."""

import functools
from itertools import count

import onnx_ir as ir
from onnx_ir.passes.common import InlinePass

from normfuse.errors import NormfuseError
from normfuse.frontends.onnx.editing import all_values
from normfuse.frontends.onnx.kernel_bodies import is_body
from normfuse.frontends.onnx.read_norms import NORM_OPERATORS

# Weights are a function's arguments, so nothing can be folded until it is inlined.
_WORTH_OPENING = {*NORM_OPERATORS, "Conv", "ConvTranspose", "Gemm", "MatMul", "Mul", "Div", "ReduceMean"}
_PORT_NAMES = "normfuse.port_names"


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
        if is_body(function):
            return False
        callees = (model.functions.get(node.op_identifier()) for node in function.all_nodes())
        own = any(node.op_type in _WORTH_OPENING for node in function.all_nodes())
        return own or any(callee is not None and matters(callee) for callee in callees)

    if model.functions:
        inline(model, InlinePass(criteria=matters))


def inline(model: ir.Model, inliner: InlinePass) -> None:
    try:
        inliner(model)
    except (ir.passes.PassError, ir.passes.InvariantError, ValueError) as error:
        cause = str(error.__cause__ or error).partition("\n")[0].rstrip(".")
        raise NormfuseError(
            f"The model's local functions cannot be inlined ({cause}), so export it flat."
        ) from error


def _name_uniquely(model: ir.Model) -> None:
    """Rename values that share a name across subgraphs, since the verifier finds values by name."""
    for node in model.graph.all_nodes():
        if node.domain and (ports := _ports(node)):
            node.meta.setdefault(_PORT_NAMES, [value.name for value in ports])
    values = list(all_values(model))
    taken, seen, suffixes = {value.name for value in values}, set(), count(1)
    for value in values:
        if value.name and value.name in seen:
            value.name = next(name for number in suffixes if (name := f"{value.name}_{number}") not in taken)
        seen.add(value.name)


def with_port_names(model: ir.Model) -> ir.Model:
    """Restore the names of subgraphs' inputs and outputs, by which operators such as BeamSearch find them."""
    if any(_PORT_NAMES in node.meta for node in model.graph.all_nodes()):
        model = model.clone()
        for node in model.graph.all_nodes():
            for value, name in zip(_ports(node), node.meta.pop(_PORT_NAMES, ()), strict=False):
                value.name = name
    return model


def _ports(node: ir.Node) -> list[ir.Value]:
    bodies = sorted(node.attributes.items())
    graphs = [attribute.value for _, attribute in bodies if attribute.type == ir.AttributeType.GRAPH]
    return [value for graph in graphs for value in (*graph.inputs, *graph.outputs)]


def listed_initializers(model: ir.Model) -> list[ir.Value]:
    """The initializers that are also inputs, so that a caller may override them.

    Before IR version 4, all initializers are inputs and yet constants.
    """
    return [value for value in model.graph.inputs if value.is_initializer() and model.ir_version >= 4]
