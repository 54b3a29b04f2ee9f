"""Whether a call has changed a copy of a module, and which number formats a module holds."""

from typing import Any

import torch
from torch import nn

from normfuse.verification.torch.tensors import storage_of

_FORMATS = {torch.float16: "float16", torch.bfloat16: "bfloat16", torch.float8_e4m3fn: "float8"}


def has_changed(copy: nn.Module, original: nn.Module) -> bool:
    pairs = zip(copy.modules(), original.modules(), strict=False)
    return any(differs(vars(ours), vars(theirs)) for ours, theirs in pairs)


def differs(a: Any, b: Any, depth: int = 4) -> bool:
    """True if two tensors, plain values or containers of them differ. Other objects count as equal."""
    if a is b or not depth:
        return False
    if isinstance(a, torch.Tensor) and isinstance(b, torch.Tensor):
        if storage_of(a) is not None and storage_of(a) is storage_of(b) and a.is_set_to(b):
            return False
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
    parts: list[Any] = [*module.modules(), *module.parameters(), *module.buffers()]
    return frozenset().union(*map(formats_of, parts))


def formats_of(part: nn.Module | torch.Tensor) -> frozenset[str]:
    """The low-precision formats of a weight, or of a layer that keeps quantized weights packed."""
    if "quantiz" in type(part).__module__:
        return frozenset({"int8"})
    if isinstance(part, nn.Module):
        return frozenset()
    name = "int8" if part.dtype == torch.int8 and part.ndim > 1 else _FORMATS.get(part.dtype)
    return frozenset({name} if name else ())


def snapshot(module: nn.Module) -> dict[str, Any]:
    """A copy of the module's buffers and of its tensor and number attributes, by name."""
    attributes = {
        f"{path}.{name}".lstrip("."): value
        for path, layer in module.named_modules()
        for name, value in vars(layer).items()
        if isinstance(value, torch.Tensor | int | float)
    }
    named = attributes | dict(module.named_buffers())
    return {name: v.detach().clone() if isinstance(v, torch.Tensor) else v for name, v in named.items()}
