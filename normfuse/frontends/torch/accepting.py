"""Checking what the user passed, before any work starts."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import fx, nn

from normfuse import torch_internals
from normfuse.errors import NormfuseError
from normfuse.frontends.torch.trees import ModuleCall

# Tools such as `parametrize` and fx add these to a model in eval mode, and leave their flag set.
_CONTAINERS = (nn.ModuleList, nn.ModuleDict, nn.ParameterList, nn.ParameterDict, fx.GraphModule)


def accept_module(model: Any) -> nn.Module:
    model = torch_internals.uncompiled(model)
    if isinstance(model, Mapping):
        raise NormfuseError(
            "A checkpoint holds weights but no model; load it into its nn.Module and pass that."
        )
    if not isinstance(model, nn.Module):
        raise NormfuseError(f"A {type(model).__name__} is no model; pass an nn.Module or an ExportedProgram.")
    if any(isinstance(module, torch.jit.ScriptModule) for module in model.modules()):
        raise NormfuseError("TorchScript is not supported; pass the nn.Module that it was made from.")
    for name, module in model.named_modules():
        if module.training and _has_behaviour(module):
            subject = f"The layer {name}" if name else "The module"
            raise NormfuseError(f"{subject} is in training mode; call model.eval() first.")
    for name, tensor in (*model.named_parameters(), *model.named_buffers()):
        if nn.parameter.is_lazy(tensor) or tensor.is_meta:
            raise NormfuseError(
                f"The weight {name} has no data; load or initialize the model's weights first."
            )
    return model


def _has_behaviour(module: nn.Module) -> bool:
    return not isinstance(module, _CONTAINERS) and type(module).__name__ not in ("Module", "GuardsFn")


def as_call(example_inputs: Any) -> ModuleCall:
    if example_inputs is None:
        raise NormfuseError(
            "A module does not declare its inputs; pass example_inputs as a tensor, a tuple or a dict."
        )
    if isinstance(example_inputs, Mapping):
        return (), {name: _as_tensor(value) for name, value in example_inputs.items()}
    values = example_inputs if isinstance(example_inputs, tuple | list) else [example_inputs]
    return tuple(map(_as_tensor, values)), {}


def _as_tensor(value: Any) -> Any:
    return torch.from_numpy(value.copy()) if isinstance(value, np.ndarray) else value
