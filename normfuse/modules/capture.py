"""The flat functional ATen graphs of a torch model, to look into."""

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
    """Takes a module or an `ExportedProgram`. Of an optimized module, it gives the graphs that run."""
    if isinstance(model, ExportedProgram):
        flat, inputs = exported.flatten_with_inputs(model, example_inputs)
        return Capture([Part("", flat.graph, inputs)])
    parts, seen = [], Counter[str]()
    for name, graph, inputs in graphs_of(accept_module(model), example_inputs):
        seen[name] += 1
        parts.append(Part(name if seen[name] == 1 else f"{name}#{seen[name]}", graph, inputs))
    return Capture(parts)
