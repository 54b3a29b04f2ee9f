"""Whether a call has changed a copy of a module, and which number formats a module holds."""

from typing import Any

import torch
from torch import nn

_FORMATS = {torch.float16: "float16", torch.bfloat16: "bfloat16", torch.float8_e4m3fn: "float8"}


def has_changed(copy: nn.Module, original: nn.Module) -> bool:
    pairs = zip(copy.modules(), original.modules(), strict=False)
    return any(differs(vars(ours), vars(theirs)) for ours, theirs in pairs)


def writes_parameters(copy: nn.Module, original: nn.Module) -> bool:
    """An embedding with `max_norm` does so only for the rows that it reads and that are too long."""
    renormalizes = any(getattr(module, "max_norm", None) is not None for module in original.modules())
    return renormalizes or differs(list(copy.parameters()), list(original.parameters()))


def differs(a: Any, b: Any, depth: int = 4) -> bool:
    """As far as tensors, plain values and containers of them show."""
    if a is b or not depth:
        return False
    if isinstance(a, torch.Tensor) and isinstance(b, torch.Tensor):
        try:
            return not torch.equal(a, b)
        except (RuntimeError, NotImplementedError):  # Sparse, packed or on another device.
            return True
    if isinstance(a, dict) and isinstance(b, dict):
        return differs(list(a.values()), list(b.values()), depth)
    if isinstance(a, list | tuple) and isinstance(b, list | tuple):
        return len(a) != len(b) or any(differs(x, y, depth - 1) for x, y in zip(a, b, strict=True))
    if isinstance(a, int | float | str) and isinstance(b, int | float | str):
        return a != b
    return (a is None) != (b is None)


def read_formats(module: nn.Module) -> frozenset[str]:
    weights = [*module.parameters(), *module.buffers()]
    formats = {_FORMATS[weight.dtype] for weight in weights if weight.dtype in _FORMATS}
    packages = (type(each).__module__ for each in (*module.modules(), *weights))
    if any("quantiz" in name for name in packages) or any(
        w.dtype == torch.int8 and w.ndim > 1 for w in weights
    ):
        formats.add("int8")
    return frozenset(formats)
