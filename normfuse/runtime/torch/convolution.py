"""A convolution with its bias, a residual and a ReLU, as cuDNN's one call where it has one."""

from contextlib import suppress
from typing import Any

import torch
from torch import Tensor

SCHEMA = (
    "conv_relu(Tensor x, Tensor weight, Tensor bias, Tensor? residual,"
    " int[] stride, int[] padding, int[] dilation, int groups) -> Tensor"
)


def in_cudnn(x: Tensor, weight: Tensor, bias: Tensor, residual: Tensor | None, *settings: Any) -> Tensor:
    """Call cuDNN's fused convolution.

    It raises a `RuntimeError` if cuDNN has no engine for these arguments. `settings` are the remaining
    arguments of `torch.conv2d`.
    """
    if residual is None:
        return torch.cudnn_convolution_relu(x, weight, bias, *settings)
    return torch.cudnn_convolution_add_relu(x, weight, residual, 1, bias, *settings)


def in_steps(x: Tensor, weight: Tensor, bias: Tensor, residual: Tensor | None, *settings: Any) -> Tensor:
    y = torch.conv2d(x, weight, bias, *settings)
    return (y if residual is None else y + residual).relu()


def conv_relu(x: Tensor, weight: Tensor, bias: Tensor, residual: Tensor | None, *settings: Any) -> Tensor:
    """Run the fused call on plain tensors with no gradients, or separate operators if cuDNN refuses."""
    if x.is_cuda and torch.backends.cudnn.enabled and not torch.is_autocast_enabled("cuda"):
        with suppress(RuntimeError):
            return in_cudnn(x, weight, bias, residual, *settings)
    return in_steps(x, weight, bias, residual, *settings)
