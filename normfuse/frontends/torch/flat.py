"""An exported program as the flat functional graph that the passes read."""

import operator
from dataclasses import dataclass
from typing import Any

import torch
from torch import fx, nn
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind, InputSpec, OutputKind

aten = torch.ops.aten


@dataclass(frozen=True)
class Weight:
    """A tensor that the model stores."""

    tensor: torch.Tensor
    name: str
    kind: InputKind
    persistent: bool


@dataclass(frozen=True)
class Flat:
    """graph(*arguments, *state) gives (*results, *new values of the placeholders in `updates`)."""

    graph: fx.GraphModule
    weights: dict[str, Weight]
    """By `get_attr` target."""
    state: tuple[Weight, ...]
    """The stored tensors that a call changes."""
    updates: tuple[int, ...]


def flatten_program(program: ExportedProgram, prefix: str = "") -> Flat:
    """The graph shares its tensors with `program`. `prefix` is taken off the names of weights and layers."""
    program = (
        program.run_decompositions({}) if not _has_cosine(program) else program.run_decompositions(_COSINE)
    )
    signature = program.graph_signature
    graph = fx.Graph()
    copies: dict[fx.Node, fx.Node] = {}
    outputs: Any = graph.graph_copy(program.graph, copies)
    inputs = dict(zip(graph.find_nodes(op="placeholder"), signature.input_specs, strict=True))
    changed = {
        spec.target: value
        for spec, value in zip(signature.output_specs, outputs, strict=True)
        if spec.kind != OutputKind.USER_OUTPUT
    }
    results = [
        v for s, v in zip(signature.output_specs, outputs, strict=True) if s.kind == OutputKind.USER_OUTPUT
    ]
    arguments = [node for node, spec in inputs.items() if spec.kind == InputKind.USER_INPUT]
    stored = {node: spec for node, spec in inputs.items() if spec.kind != InputKind.USER_INPUT}
    state = [node for node, spec in stored.items() if spec.target in changed]
    placeholders = arguments + state
    keys = [inputs[node].target or node.name for node in placeholders]
    updates = tuple(index for index, key in enumerate(keys) if key in changed)
    graph.output((*results, *(changed[keys[index]] for index in updates)))

    attributes = {
        n.target: operator.attrgetter(n.target)(program.graph_module) for n in graph.find_nodes(op="get_attr")
    }
    for node in reversed(placeholders):
        if node is not (first := next(iter(graph.nodes))):
            first.prepend(node)
    weights = {}
    for node, spec in stored.items():
        if node not in state:
            weight = _weight(program, spec, prefix)
            target = _read_as_attribute(node, weight.name)
            weights[target], attributes[target] = weight, weight.tensor
    _tidy(graph, prefix)
    state_weights = tuple(_weight(program, stored[node], prefix) for node in state)
    return Flat(fx.GraphModule(attributes, graph), weights, state_weights, updates)


def _weight(program: ExportedProgram, spec: InputSpec, prefix: str) -> Weight:
    assert spec.target is not None
    tensor: Any = program.state_dict.get(spec.target, program.constants.get(spec.target))
    persistent = spec.kind == InputKind.PARAMETER or bool(spec.persistent)
    return Weight(tensor, spec.target.removeprefix(prefix), spec.kind, persistent)


def _read_as_attribute(node: fx.Node, name: str) -> str:
    """Turns a placeholder into a `get_attr`, under the user's name unless fx cannot spell or store that."""
    pieces = name.split(".")
    taken = (
        hasattr(fx.GraphModule, pieces[0])
        or pieces[0] == "meta"
        or any(hasattr(nn.Module, p) for p in pieces)
    )
    target = name if not taken and all(f"_{piece}".isidentifier() for piece in pieces) else node.name
    graph, node_name = node.graph, node.name
    with graph.inserting_before(next(n for n in graph.nodes if n.op != "placeholder")):
        attribute = graph.create_node("get_attr", target)
    node.replace_all_uses_with(attribute, propagate_meta=True)
    graph.erase_node(node)
    attribute.name = node_name
    return target


def _tidy(graph: fx.Graph, prefix: str) -> None:
    for node in list(graph.nodes):
        if node.target is aten._assert_tensor_metadata.default:
            graph.erase_node(node)
        elif node.target in (aten.view.default, aten._unsafe_view.default):
            # Export drops `contiguous()` where the example needed none; other inputs may need it.
            node.target = aten.reshape.default
        if prefix and "nn_module_stack" in node.meta:
            node.meta["nn_module_stack"] = {
                key: (f"{path}.".removeprefix(prefix)[:-1], kind)
                for key, (path, kind) in node.meta["nn_module_stack"].items()
                if path
            }
    graph.eliminate_dead_code()


def _has_cosine(program: ExportedProgram) -> bool:
    return bool(program.graph.find_nodes(op="call_function", target=aten.cosine_similarity.default))


def _cosine_similarity(a: torch.Tensor, b: torch.Tensor, dim: int = 1, eps: float = 1e-8) -> torch.Tensor:
    dtype, rank = torch.result_type(a, b), max(a.ndim, b.ndim)
    axis = dim - rank if dim >= 0 else dim
    a, b = a.to(dtype), b.to(dtype)
    if not all(x.ndim >= -axis for x in (a, b)) or a.shape[axis] != b.shape[axis]:
        a, b = torch.broadcast_tensors(a, b)
    a, b = (x / torch.linalg.vector_norm(x, 2, axis, keepdim=True).clamp_min(eps) for x in (a, b))
    return (a * b).sum(axis)


_COSINE: Any = {aten.cosine_similarity.default: _cosine_similarity}
