"""From a user's torch model to flat functional ATen graphs, and back."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import fx, nn
from torch.export import ExportedProgram
from torch.utils import _pytree as pytree

from normfuse.frontends.torch import exported, notes, probing, trees
from normfuse.frontends.torch.accepting import accept_module, as_call
from normfuse.frontends.torch.copying import sharing_copy
from normfuse.frontends.torch.graph_module import build_graph_module
from normfuse.frontends.torch.interface import Call
from normfuse.frontends.torch.module import build_module
from normfuse.frontends.torch.parts import Division, divide
from normfuse.passes.remarks import Remark


@dataclass(frozen=True)
class Part:
    name: str
    """The qualified name of the child, or "" for the whole model. Names inside `graph` are relative to it."""
    graph: fx.GraphModule
    inputs: tuple[Any, ...]


@dataclass(frozen=True)
class Capture:
    parts: list[Part]
    device: str
    assemble: Callable[[list[fx.GraphModule]], Any]
    """Builds a model of the kind that came in, from one graph for each part."""
    notes: list[str] = field(default_factory=list)
    remarks: list[Remark] = field(default_factory=list)


def capture(model: Any, example_inputs: Any = None) -> Capture:
    """Takes an `nn.Module`, a `GraphModule` or an `ExportedProgram`, and works on a copy of it."""
    with probing.neutral_modes():
        if isinstance(model, ExportedProgram):
            call = exported.example_call(model) if example_inputs is None else as_call(example_inputs)
            return _capture_program(model, exported.arrange(model, call))
        return _capture_module(accept_module(model), as_call(example_inputs))


def _capture_module(model: nn.Module, call: Call) -> Capture:
    division = divide(model, call)
    parts = [Part(name, trace.flat.graph, trace.inputs) for name, trace in division.traces.items()]
    device = _device([*model.parameters(), *trees.items(call)])
    assemble = partial(_assemble, division)
    return Capture(parts, device, assemble, list(notes.notes(division)), list(notes.remarks(division)))


@probing.neutral_modes()
def _assemble(division: Division, graphs: list[fx.GraphModule]) -> nn.Module:
    built = {}
    for (name, trace), graph in zip(division.traces.items(), graphs, strict=True):
        original = division.model.get_submodule(name)
        build: Any = build_graph_module if isinstance(original, fx.GraphModule) else build_module
        if not name:
            return build(original, trace.flat, trace.interface, graph)
        if graph.code != trace.flat.graph.code:  # A part that gained nothing need not lose its generality.
            built[id(original)] = build(original, trace.flat, trace.interface, graph)
    return sharing_copy(division.model, built)


def _capture_program(program: ExportedProgram, call: Call) -> Capture:
    flat = exported.flatten_copy(program)
    probing.check_fit(exported.build_program(program, flat, flat.graph).module(), call)
    inputs = (*pytree.tree_leaves(trees.clone(call)), *(weight.copy().tensor for weight in flat.state))
    device = _device([*program.state_dict.values(), *inputs])
    return Capture(
        [Part("", flat.graph, inputs)], device, lambda graphs: exported.build_program(program, flat, *graphs)
    )


def _device(values: Iterable[Any]) -> str:
    return next((value.device.type for value in values if isinstance(value, torch.Tensor)), "cpu")
