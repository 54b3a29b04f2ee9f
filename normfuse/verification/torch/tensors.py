"""Converting between tensors and arrays, keeping the strides and bfloat16."""

from typing import Any

import numpy as np
import torch
from torch.utils.dlpack import to_dlpack

from normfuse.verification.arrays import BFLOAT16

_BORROWED = frozenset(
    {torch.float64, torch.float32, torch.float16, torch.bfloat16}
    | {torch.int64, torch.int32, torch.int16, torch.int8, torch.uint8, torch.bool}
)


def storage_of(value: Any) -> torch.UntypedStorage | None:
    """The storage of a plain dense tensor, or None.

    Views give the same object. Callers compare that, since asking for its address would count as a write.
    """
    is_plain = type(value) in (torch.Tensor, torch.nn.Parameter) and value.layout == torch.strided
    return value.untyped_storage() if is_plain and not value.is_nested else None


def to_array(value: Any) -> Any:
    """A tensor as an array, which may share its memory. Anything else stays as it is."""
    if not isinstance(value, torch.Tensor):
        return value
    tensor = value.detach().cpu()
    tensor = tensor.dequantize() if tensor.is_quantized else tensor.to_dense().resolve_neg()
    # Storage that NumPy has seen can never be resized again, so it only gets to see a borrowed one.
    if storage_of(tensor) is not None and tensor.dtype in _BORROWED:
        tensor = torch.from_dlpack(to_dlpack(tensor))
    if tensor.dtype == torch.bfloat16:
        return tensor.view(torch.int16).numpy().view(BFLOAT16)
    is_float8 = tensor.is_floating_point() and tensor.element_size() == 1
    return (tensor.float() if is_float8 else tensor).numpy(force=True)


def to_tensor(value: Any, device: torch.device) -> Any:
    """An array as a tensor on `device`, which may share its memory. Anything else stays as it is."""
    if not isinstance(value, np.ndarray):
        return value
    array = value if value.flags.writeable and min(value.strides, default=0) >= 0 else value.copy()
    if array.dtype == BFLOAT16:
        return torch.from_numpy(array.view(np.int16)).view(torch.bfloat16).to(device)
    return torch.from_numpy(array).to(device)
