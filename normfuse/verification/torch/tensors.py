"""Between tensors and arrays, keeping the layout and bfloat16."""

from typing import Any

import numpy as np
import torch

from normfuse.verification.arrays import BFLOAT16


def to_array(value: Any) -> Any:
    if not isinstance(value, torch.Tensor):
        return value
    tensor = value.detach().cpu()
    tensor = tensor.dequantize() if tensor.is_quantized else tensor.to_dense()
    if tensor.dtype == torch.bfloat16:
        return tensor.view(torch.int16).numpy().view(BFLOAT16)
    is_float8 = tensor.is_floating_point() and tensor.element_size() == 1
    return (tensor.float() if is_float8 else tensor).numpy(force=True)


def to_tensor(value: Any, device: torch.device) -> Any:
    """May share memory with `value`."""
    if not isinstance(value, np.ndarray):
        return value
    array = value if value.flags.writeable and min(value.strides, default=0) >= 0 else value.copy()
    if array.dtype == BFLOAT16:
        return torch.from_numpy(array.view(np.int16)).view(torch.bfloat16).to(device)
    return torch.from_numpy(array).to(device)
