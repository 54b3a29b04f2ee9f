"""A kernel spec in standard operators: for gradients, tracers, and dtypes or devices with no kernel."""

import operator
from collections.abc import Callable, Sequence
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from normfuse import torch_internals
from normfuse.passes.expression import evaluate
from normfuse.passes.spec import KernelSpec

_FUNCTIONS: dict[str, Callable[..., Tensor]] = {
    **{name: getattr(operator, name) for name in ("add", "sub", "mul")},
    **{name: getattr(torch, name) for name in ("abs", "sqrt", "sin", "erf", "tanh", "sigmoid", "relu")},
    **{name: getattr(F, name) for name in ("softplus", "silu", "gelu", "hardswish", "mish", "elu", "celu")},
    "div": operator.truediv,
    "expm1": torch.expm1,
    "at_least": torch.clamp_min,
    "at_most": torch.clamp_max,
    "clip": torch.clamp,
    "gelu_tanh": partial(F.gelu, approximate="tanh"),
    "leaky_relu": lambda x, a: F.leaky_relu(x, a) if isinstance(a, float) else torch.where(x > 0, x, x * a),
}
_PAD_MODES = {"zeros": "constant", "reflect": "reflect", "edge": "replicate"}


def standard(spec: KernelSpec, operands: Sequence[Tensor]) -> list[Tensor]:
    """Compute a spec's outputs with standard operators, in the memory layout that a kernel gives them."""
    named = dict(zip(spec.own_operands, operands, strict=False))
    early = [named[name] for name in spec.before_operands if name not in spec.parameters]

    def operand(name: str) -> Tensor:
        if name == "swapped":
            return torch.cat(named["norm"].chunk(2, -1)[::-1], -1)
        if name == "swapped_pairs":
            return named["norm"].unflatten(-1, (spec.channels // 2, 2)).flip(-1).flatten(-2)
        return _along_channels(spec, named[name], *early) if name in spec.parameters else named[name]

    (before,) = evaluate((spec.before,), operand, _FUNCTIONS)
    x, weight, bias = before, named.get("weight"), named.get("bias")
    if autocast_widens(spec, x):
        x = x if x.dtype == torch.float64 else x.float()
        weight, bias = (None if p is None else p.to(x.dtype) for p in (weight, bias))
    norm = _native(spec, x, weight, bias)
    named |= {"before": before, "norm": _primitive(spec, x, weight, bias) if norm is None else norm}
    outputs = evaluate(spec.after, operand, _FUNCTIONS)
    if spec.float32_tables:
        outputs = [y.to(before.dtype) for y in outputs]
    if (innermost := innermost_axis(spec, before)) is not None:
        outputs = [
            laid_out(y, innermost) if spec.normalizes(index) or spec.needs_rows else y
            for index, y in enumerate(outputs)
        ]
    outputs[0] = padded(spec, outputs[0])
    return outputs + (
        standard(spec.then, [outputs[0], *operands[len(spec.own_operands) :]]) if spec.then else []
    )


def padded(spec: KernelSpec, y: Tensor) -> Tensor:
    if not spec.pads:
        return y
    amounts = [amount for pair in reversed(spec.pads) for amount in pair]
    if spec.pad_mode != "zeros":  # These modes want an amount for every axis of a feature map.
        amounts += [0, 0] * (y.dim() - 2 - len(spec.pads))
    return F.pad(y, amounts, _PAD_MODES[spec.pad_mode])


def autocast_widens(spec: KernelSpec, x: Tensor) -> bool:
    """True if the norm gives float32 whatever its input is, as torch's own norms do under CUDA autocast.

    Batch and instance norm do not, and neither does a norm whose source casts by itself.
    """
    keeps_dtype = spec.keeps_dtype or spec.rounds_before_weight or spec.float32_parameters
    if keeps_dtype or not (x.is_cuda and torch.is_autocast_enabled("cuda")):
        return False
    if spec.kind == "rms":
        return torch_internals.has_kernel_for_dispatch_key("aten::rms_norm", "AutocastCUDA")
    return spec.kind != "affine"


def innermost_axis(spec: KernelSpec, x: Tensor) -> int | None:
    """The axis that the output has innermost in memory, or None if it keeps the layout of `x`.

    This matches torch's own operator, except that a group norm keeps its channels innermost on any device.
    """
    if spec.kind == "group" and spec.axis == 1 and not x.is_contiguous() and has_channels_innermost(x):
        return 1
    fixed = (
        spec.kind == "group" or spec.axis < -1 or (spec.kind, spec.axis) == ("layer", -1) or spec.needs_rows
    )
    return -1 if fixed else None


def has_channels_innermost(x: Tensor) -> bool:
    if x.dim() == 4:  # The usual case needs no view, which takes microseconds.
        return x.is_contiguous(memory_format=torch.channels_last)
    return x.movedim(1, -1).is_contiguous()


def laid_out(y: Tensor, innermost: int) -> Tensor:
    """`y` as a dense tensor with axis 1 or -1 innermost, and the others in order."""
    if innermost == -1:
        return y.contiguous()
    return y if has_channels_innermost(y) else y.movedim(1, -1).contiguous().movedim(-1, 1)


def _native(spec: KernelSpec, x: Tensor, weight: Tensor | None, bias: Tensor | None) -> Tensor | None:
    """Compute the norm with its weight and bias as one torch operator. None if torch has no such operator."""
    if spec.eps_place != "inside" or any(p is not None and p.dtype != x.dtype for p in (weight, bias)):
        return None
    if spec.rounds_before_weight and x.dtype.itemsize < 4:
        return None
    shape = x.shape[spec.axis :] if spec.axis < -1 else (spec.channels,)
    weight, bias = (
        p if p is None or p.dim() == 1 == len(shape) else p.reshape(shape) for p in (weight, bias)
    )
    if spec.kind == "group" and spec.axis == 1:
        return torch.group_norm(x, spec.groups, weight, bias, spec.eps)
    if spec.kind == "layer" and spec.axis < 0:
        return torch.layer_norm(x, shape, weight, bias, spec.eps)
    if spec.kind == "layer" and (rows := x.movedim(1, -1)).is_contiguous():
        return torch.layer_norm(rows, shape, weight, bias, spec.eps).movedim(-1, 1)
    # The tracing ONNX exporter does not know `rms_norm`.
    if (
        spec.kind == "rms"
        and spec.axis < 0
        and bias is None
        and x.is_contiguous()
        and not torch.jit.is_tracing()
    ):
        return torch.rms_norm(x, shape, weight, spec.eps)
    return None


def _primitive(spec: KernelSpec, x: Tensor, weight: Tensor | None, bias: Tensor | None) -> Tensor:
    y = x.to(torch.promote_types(x.dtype, torch.float32))
    if spec.kind == "group":
        axis = spec.axis % y.dim()
        y = y.unflatten(axis, (spec.groups, spec.channels // spec.groups))
        y = _normalize(spec, y, (*range(1, axis), *range(axis + 1, y.dim()))).flatten(axis, axis + 1)
    elif spec.kind == "response":
        axis = spec.axis % y.dim()
        lengths = torch.linalg.vector_norm(y, dim=[a for a in range(1, y.dim()) if a != axis], keepdim=True)
        y = y * (lengths / (lengths.mean(axis, keepdim=True) + spec.eps))
    elif spec.kind != "affine":
        y = _normalize(spec, y, (1,) if spec.axis == 1 else tuple(range(spec.axis, 0)))
    if spec.rounds_before_weight:
        y = y.to(x.dtype)
    if weight is not None:
        y = y * _along_channels(spec, weight, x)
    if bias is not None:
        y = y + _along_channels(spec, bias, x)
    return y.to(x.dtype)


def _normalize(spec: KernelSpec, x: Tensor, axes: tuple[int, ...]) -> Tensor:
    if spec.kind in ("layer", "group"):
        x = x - x.mean(axes, keepdim=True)
        # This removes the first mean's rounding error, so a constant row gives zeros.
        x = x - x.mean(axes, keepdim=True)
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
