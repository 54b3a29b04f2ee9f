"""Allocates output tensors with the least overhead per call."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from normfuse import torch_internals


def allocator(
    shape: tuple[int, ...], strides: tuple[int, ...], dtype: torch.dtype, device: torch.device
) -> Callable[[], Tensor]:
    """A function that allocates such a tensor as torch.compile's graphs do, skipping the dispatcher."""
    on_current_device = partial(
        getattr(torch_internals, f"empty_strided_{device.type}"), shape, strides, dtype
    )
    if device.type == "cpu":
        return on_current_device
    anywhere = partial(torch.empty_strided, shape, strides, dtype=dtype, device=device)
    index, current_device = device.index, torch_internals.current_cuda_device
    return lambda: on_current_device() if current_device() == index else anywhere()
