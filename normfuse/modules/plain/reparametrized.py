"""Turns weight norm and spectral norm, in both of torch's APIs, into plain weights."""

import re

import torch
from torch import nn
from torch.nn.utils import parametrize
from torch.nn.utils.spectral_norm import SpectralNorm
from torch.nn.utils.weight_norm import WeightNorm

from normfuse import torch_internals

_KINDS = {"spectral": "spectral norm", "standard|std": "weight standardization", "norm": "weight norm"}


@torch.no_grad()
def remove(layer: nn.Module) -> list[str]:
    """Removes the normalizing reparametrizations of a layer, and returns the kind of each."""
    kinds = []
    for hook in list(torch_internals.forward_pre_hooks(layer).values()):
        if isinstance(hook, WeightNorm):
            nn.utils.remove_weight_norm(layer, hook.name)
            kinds.append("weight norm")
        elif isinstance(hook, SpectralNorm):
            nn.utils.remove_spectral_norm(layer, hook.name)
            kinds.append("spectral norm")
    if parametrize.is_parametrized(layer):
        kinds += _remove_parametrizations(layer)
    loading = torch_internals.load_state_dict_pre_hooks(layer)
    for key, wrapper in list(loading.items()) if kinds else ():
        # These would ask a checkpoint for the old keys, and one of them cannot be pickled.
        module = getattr(getattr(wrapper, "hook", wrapper), "__module__", "")
        if module.startswith("torch.nn.utils"):
            del loading[key]
    return kinds


def _remove_parametrizations(layer: nn.Module) -> list[str]:
    """Replaces parametrized weights by their values, if every parametrization is a known norm.

    torch's `remove_parametrizations` would damage the class that a copy shares with the original.
    """
    lists = dict(layer.parametrizations.items())  # type: ignore[operator, union-attr]
    kinds = [_kind(step) for steps in lists.values() for step in steps]
    if not all(kinds):
        return []
    weights = {
        name: nn.Parameter(getattr(layer, name).clone(), any(p.requires_grad for p in steps.parameters()))
        for name, steps in lists.items()
    }
    layer.__class__ = parametrize.type_before_parametrizations(layer)
    del layer.parametrizations
    for name, weight in weights.items():
        setattr(layer, name, weight)
    return kinds


def _kind(step: nn.Module) -> str:
    name = type(step).__name__.lower()
    return next((kind for pattern, kind in _KINDS.items() if re.search(pattern, name)), "")
