"""Captures the flat functional ATen graphs of a torch model, for tools that inspect them."""

from collections import Counter
from dataclasses import dataclass
from typing import Any

from torch import fx
from torch.export import ExportedProgram

from normfuse.frontends.torch import exported
from normfuse.frontends.torch.accepting import accept_module
from normfuse.modules.job import graphs_of


@dataclass(frozen=True)
class Part:
    name: str
    """The module whose call it is, or "" for the model. A module's further graphs end in "#2" and on."""
    graph: fx.GraphModule
    inputs: tuple[Any, ...]


@dataclass(frozen=True)
class Capture:
    parts: list[Part]


def capture(model: Any, example_inputs: Any = None) -> Capture:
    """The graphs of a module or an `ExportedProgram`. An optimized module gives its rewritten graphs."""
    if isinstance(model, ExportedProgram):
        flat, inputs = exported.flatten_with_inputs(model, example_inputs)
        return Capture([Part("", flat.graph, inputs)])
    parts, seen = [], Counter[str]()
    for name, graph, inputs in graphs_of(accept_module(model), example_inputs):
        seen[name] += 1
        parts.append(Part(name if seen[name] == 1 else f"{name}#{seen[name]}", graph, inputs))
    return Capture(parts)
