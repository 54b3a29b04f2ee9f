"""A kernel spec in standard operators: for gradients, tracers, and dtypes or devices with no kernel."""

from collections.abc import Callable, Sequence
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from normfuse import torch_internals
from normfuse.passes.spec import KernelSpec

_ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "relu": torch.relu,
    "silu": F.silu,
    "gelu": F.gelu,
    "gelu_tanh": partial(F.gelu, approximate="tanh"),
}


def standard(spec: KernelSpec, operands: Sequence[Tensor]) -> tuple[Tensor, Tensor]:
    """y and the sum, with the strides that a kernel gives them."""
    named = dict(zip(spec.operands, operands, strict=True))
    total = named["x"]
    if spec.pre_bias:
        total = total + _along_channels(spec, named["pre_bias"], named.get("residual", total), total)
    if spec.residual:
        total = total + named["residual"]
    gain, bias = named.get("gain"), named.get("bias")
    x = total
    if autocast_widens(spec, x):
        x = x if x.dtype == torch.float64 else x.float()
        gain, bias = (None if p is None else p.to(x.dtype) for p in (gain, bias))
    y = _native(spec, x, gain, bias)
    if y is None:
        y = _primitive(spec, x, gain, bias)
    if spec.scale:
        y = y * named["scale"]
    if spec.shift:
        y = y + named["shift"]
    if spec.activation:
        y = _ACTIVATIONS[spec.activation](y)
    memory_format = fixed_format(spec, total)
    return (y if memory_format is None else y.contiguous(memory_format=memory_format)), total


def autocast_widens(spec: KernelSpec, x: Tensor) -> bool:
    """Whether the norm gives float32 whatever it reads, as torch's own do under a GPU's autocast.

    Batch and instance norm do not, and neither does a norm whose source casts by itself.
    """
    keeps_dtype = spec.keeps_dtype or spec.rounds_before_gain or spec.wide_parameters
    if keeps_dtype or not (x.is_cuda and torch.is_autocast_enabled("cuda")):
        return False
    if spec.kind == "rms":
        return torch_internals.has_kernel_for_dispatch_key("aten::rms_norm", "AutocastCUDA")
    return spec.kind != "affine"


def fixed_format(spec: KernelSpec, x: Tensor) -> torch.memory_format | None:
    """How torch's own operator lays out y, or None where y simply follows x."""
    if spec.kind == "group" and spec.axis == 1 and x.dim() in (4, 5) and not (x.is_cuda or x.is_contiguous()):
        channels_last = torch.channels_last if x.dim() == 4 else torch.channels_last_3d
        if x.is_contiguous(memory_format=channels_last):
            return channels_last
    fixed = spec.kind == "group" or spec.axis < -1 or (spec.kind == "layer" and spec.axis == -1)
    return torch.contiguous_format if fixed else None


def _native(spec: KernelSpec, x: Tensor, gain: Tensor | None, bias: Tensor | None) -> Tensor | None:
    """The norm with its gain and bias as one operator, where torch has it."""
    if spec.eps_place != "inside" or any(p is not None and p.dtype != x.dtype for p in (gain, bias)):
        return None
    if spec.rounds_before_gain and x.dtype.itemsize < 4:
        return None
    shape = x.shape[spec.axis :] if spec.axis < -1 else (spec.channels,)
    gain, bias = (p if p is None or p.dim() == 1 == len(shape) else p.reshape(shape) for p in (gain, bias))
    if spec.kind == "group" and spec.axis == 1:
        return torch.group_norm(x, spec.groups, gain, bias, spec.eps)
    if spec.kind == "layer" and spec.axis < 0:
        return torch.layer_norm(x, shape, gain, bias, spec.eps)
    if spec.kind == "layer" and (rows := x.movedim(1, -1)).is_contiguous():
        return torch.layer_norm(rows, shape, gain, bias, spec.eps).movedim(-1, 1)
    # The tracing ONNX exporter does not know `rms_norm`.
    if (
        spec.kind == "rms"
        and spec.axis < 0
        and bias is None
        and x.is_contiguous()
        and not torch.jit.is_tracing()
    ):
        return torch.rms_norm(x, shape, gain, spec.eps)
    return None


def _primitive(spec: KernelSpec, x: Tensor, gain: Tensor | None, bias: Tensor | None) -> Tensor:
    y = x.to(torch.promote_types(x.dtype, torch.float32))
    if spec.kind == "group":
        axis = spec.axis % y.dim()
        y = y.unflatten(axis, (spec.groups, spec.channels // spec.groups))
        y = _normalize(spec, y, (*range(1, axis), *range(axis + 1, y.dim()))).flatten(axis, axis + 1)
    elif spec.kind != "affine":
        y = _normalize(spec, y, (1,) if spec.axis == 1 else tuple(range(spec.axis, 0)))
    if spec.rounds_before_gain:
        y = y.to(x.dtype)
    if gain is not None:
        y = y * _along_channels(spec, gain, x)
    if bias is not None:
        y = y + _along_channels(spec, bias, x)
    return y.to(x.dtype)


def _normalize(spec: KernelSpec, x: Tensor, axes: tuple[int, ...]) -> Tensor:
    if spec.kind in ("layer", "group"):
        x = x - x.mean(axes, keepdim=True)
        x = x - x.mean(axes, keepdim=True)  # Removes the first mean's rounding: a constant row gives zeros.
    squares = x * x
    s = squares.sum(axes, keepdim=True) if spec.kind == "l2" else squares.mean(axes, keepdim=True)
    if spec.eps_place == "inside":
        return x * torch.rsqrt(s + spec.eps)
    zero = s == 0
    root = s.masked_fill(zero, 1).sqrt()  # The root of zero has no finite gradient.
    if spec.eps_place == "none":
        return x / root
    root = root.masked_fill(zero, 0)
    return x / (root + spec.eps if spec.eps_place == "outside" else root.clamp_min(spec.eps))


def _along_channels(spec: KernelSpec, vector: Tensor, *addends: Tensor) -> Tensor:
    """`vector`, shaped to broadcast along the channels of the sum of `addends`."""
    if spec.axis == 1:
        return vector.reshape(spec.channels, *[1] * (max(x.dim() for x in addends) - 2))
    if spec.axis == -1:
        return vector.reshape(spec.channels)
    return vector.reshape(torch.broadcast_shapes(*(x.shape for x in addends))[spec.axis :])
