"""An exported program as the flat functional graph that the passes read."""

import operator
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import fx, nn
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind, InputSpec, OutputKind

from normfuse import torch_internals
from normfuse.errors import NormfuseError
from normfuse.frontends.torch import functional

_DROPOUTS: Any = dict.fromkeys(
    functional.DROPOUTS[::2], lambda x, p, train: NotImplemented if train and p else x
)
"""Decompositions that remove the out-of-place dropouts where they drop nothing."""


@dataclass(frozen=True)
class Weight:
    """A tensor that the model stores."""

    tensor: torch.Tensor
    name: str
    kind: InputKind = InputKind.PARAMETER
    persistent: bool = True

    def copy(self) -> "Weight":
        tensor = self.tensor.detach().clone()
        is_parameter = self.kind == InputKind.PARAMETER
        return replace(
            self, tensor=nn.Parameter(tensor, self.tensor.requires_grad) if is_parameter else tensor
        )


@dataclass(frozen=True)
class Flat:
    """A functional graph, with the tensors that it stores.

    `graph(*arguments, *state)` returns the results, and then the new values of the placeholders in `updates`.
    """

    graph: fx.GraphModule
    weights: dict[str, Weight]
    """The stored tensors that a call only reads, by `get_attr` target."""
    state: tuple[Weight, ...]
    """The stored tensors that a call changes."""
    updates: tuple[int, ...]

    def attributes_of(self, rewritten: fx.GraphModule) -> dict[str, Weight | fx.GraphModule]:
        """What each live `get_attr` of a rewritten graph reads. Surviving weights have the user's names."""
        targets = [node.target for node in rewritten.graph.find_nodes(op="get_attr") if node.users]
        return {target: self._describe(target, operator.attrgetter(target)(rewritten)) for target in targets}

    def _describe(self, target: str, value: Any) -> Weight | fx.GraphModule:
        if isinstance(value, fx.GraphModule):
            return value
        if target in self.weights:
            return self.weights[target]
        if value.is_floating_point():
            return Weight(nn.Parameter(value, requires_grad=False), target)
        return Weight(value, target, InputKind.BUFFER)


def flatten_program(program: ExportedProgram) -> Flat:
    """Turn a program into a flat functional graph, which shares its tensors."""
    graph = _plain_graph(program)
    if not functional.make_functional(graph):
        # The general way is slower to capture, and spells `reshape` and batch norm in lower-level operators.
        program = program.run_decompositions(_DROPOUTS)
        graph = _plain_graph(program)
    specs = dict(zip(graph.find_nodes(op="placeholder"), program.graph_signature.input_specs, strict=True))
    stored = {n: spec for n, spec in specs.items() if spec.kind != InputKind.USER_INPUT}
    results, changed = _split_outputs(graph, program)
    state = [node for node, spec in stored.items() if spec.target in changed]
    placeholders = [node for node in specs if node not in stored] + state
    keys = [specs[node].target or specs[node].arg.name for node in placeholders]
    updates = tuple(index for index, key in enumerate(keys) if key in changed)
    graph.output_node().args = ((*results, *(changed[keys[index]] for index in updates)),)
    for node in reversed(placeholders):
        if node is not (first := next(iter(graph.nodes))):
            first.prepend(node)
    graph.eliminate_dead_code()

    attributes = {
        n.target: program.graph_module.get_submodule(n.target) for n in graph.find_nodes(op="get_attr")
    }
    for branch in (inner for body in attributes.values() for inner in body.modules()):
        torch_internals.forget_tracer(branch)
    weights = {}
    for node in (node for node in stored if node not in state):
        if node.users:
            weight = _weight(program, stored[node])
            weights[_read_as_attribute(node, weight.name)] = weight
        graph.erase_node(node)
    module = fx.GraphModule(attributes | {target: weight.tensor for target, weight in weights.items()}, graph)
    return Flat(module, weights, tuple(_weight(program, stored[node]) for node in state), updates)


def _plain_graph(program: ExportedProgram) -> fx.Graph:
    graph = fx.Graph()
    graph.output(graph.graph_copy(program.graph, {}))
    functional.inline_regions(graph, program.graph_module)
    functional.simplify(graph)
    return graph


def _split_outputs(graph: fx.Graph, program: ExportedProgram) -> tuple[list[Any], dict[str | None, fx.Node]]:
    """The model's results, and the new value of each input or buffer that it changes."""
    values: Any = graph.output_node().args[0]
    outputs = list(zip(program.graph_signature.output_specs, values, strict=True))
    results = [value for spec, value in outputs if spec.kind == OutputKind.USER_OUTPUT]
    return results, {spec.target: value for spec, value in outputs if spec.kind != OutputKind.USER_OUTPUT}


def _weight(program: ExportedProgram, spec: InputSpec) -> Weight:
    name = spec.target or spec.arg.name
    tensor = program.state_dict.get(name, program.constants.get(name))
    if not isinstance(tensor, torch.Tensor):
        raise NormfuseError(
            f"The model keeps {name}, which is no tensor; export it with tensors as its only state."
        )
    if spec.kind == InputKind.CONSTANT_TENSOR:
        tensor = tensor.detach().clone()  # It may be a global, which a copy of the module still shares.
    persistent = spec.kind == InputKind.PARAMETER or bool(spec.persistent)
    return Weight(tensor, name, spec.kind, persistent)


def _attribute_target(name: str, otherwise: str) -> str:
    """Return `name`, or `otherwise` if a GraphModule cannot hold that name or fx cannot spell it."""
    pieces = name.split(".")
    taken = (
        pieces[0] == "meta"
        or hasattr(fx.GraphModule, pieces[0])
        or any(hasattr(nn.Module, p) for p in pieces)
    )
    return otherwise if taken or not all(f"_{piece}".isidentifier() for piece in pieces) else name


def _read_as_attribute(placeholder: fx.Node, name: str) -> str:
    target = _attribute_target(name, placeholder.name)
    with placeholder.graph.inserting_before(min(placeholder.users)):
        attribute = placeholder.graph.create_node("get_attr", target)
    placeholder.replace_all_uses_with(attribute, propagate_meta=True)
    return target
