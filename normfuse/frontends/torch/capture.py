"""From a user's torch model to flat functional ATen graphs, and back."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import fx

from normfuse.frontends.torch.copying import private_copy
from normfuse.frontends.torch.module import build_module
from normfuse.frontends.torch.tracing import Call, trace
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
    """Builds a model of the kind that came in from one graph for each part."""
    notes: list[str] = field(default_factory=list)
    remarks: list[Remark] = field(default_factory=list)


def capture(model: Any, example_inputs: Any = None) -> Capture:
    traced = trace(private_copy(model), _as_call(example_inputs))
    part = Part("", traced.flat.graph, traced.inputs)
    return Capture([part], traced.inputs[0].device.type, lambda graphs: build_module(traced, graphs[0]))


def _as_call(example_inputs: Any) -> Call:
    if isinstance(example_inputs, Mapping):
        return (), dict(example_inputs)
    return ((example_inputs,) if isinstance(example_inputs, torch.Tensor) else tuple(example_inputs)), {}
