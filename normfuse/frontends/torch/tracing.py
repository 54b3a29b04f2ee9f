"""One call of a module, traced by torch.export into a flat graph and the calls that it covers."""

import inspect
import warnings
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn
from torch.export import Dim
from torch.fx.experimental import _config as shape_config

from normfuse.frontends.torch import sizes, trees
from normfuse.frontends.torch.flat import Flat, flatten_program
from normfuse.frontends.torch.interface import Interface, TensorType, tensor_names

Call = tuple[tuple[Any, ...], dict[str, Any]]


@dataclass(frozen=True)
class Trace:
    flat: Flat
    interface: Interface
    inputs: tuple[torch.Tensor, ...]


def trace(module: nn.Module, call: Call) -> Trace:
    signature = inspect.signature(module.forward)
    bound = signature.bind(*call[0], **call[1])
    given = list(bound.arguments)
    bound.apply_defaults()
    tensors, template = trees.flatten(tuple(bound.arguments.values()))
    assert isinstance(template, trees.Branch)
    results = []

    class Flattened(nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.model = module

        def forward(self, *leaves: torch.Tensor) -> tuple[Any, ...]:
            values = dict(zip(signature.parameters, trees.unflatten(leaves, template), strict=True))
            passed = inspect.BoundArguments(signature, {name: values[name] for name in given})  # type: ignore[arg-type]
            outputs, result = trees.flatten(self.model(*passed.args, **passed.kwargs))
            results.append(result)
            return tuple(outputs)

    tensors = [tensor.detach().clone(memory_format=torch.contiguous_format) for tensor in tensors]
    with warnings.catch_warnings(action="ignore"), shape_config.patch(backed_size_oblivious=True):
        shapes = (tuple([Dim.AUTO] * tensor.ndim for tensor in tensors),)
        program = torch.export.export(Flattened(), tuple(tensors), dynamic_shapes=shapes)
        flat = flatten_program(program, prefix="model.")
    fakes = [node.meta["val"] for node in flat.graph.graph.find_nodes(op="placeholder")][: len(tensors)]
    names = [
        n for p, t in zip(signature.parameters, template.children, strict=True) for n in tensor_names(t, p)
    ]
    types = tuple(TensorType(n, t.dtype, tuple(t.shape)) for n, t in zip(names, tensors, strict=True))
    interface = Interface(signature, template.children, types, sizes.conditions(fakes), results[-1])
    return Trace(flat, interface, (*tensors, *(weight.tensor for weight in flat.state)))
