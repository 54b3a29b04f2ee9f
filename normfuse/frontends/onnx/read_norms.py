"""The normalization operators of ONNX, ai.onnx.ml and ONNX Runtime in the passes' vocabulary."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np

from normfuse.formats import onnx_node
from normfuse.frontends.lifted import Lifted
from normfuse.frontends.onnx.read_node import OnnxNode, in_training_mode
from normfuse.passes.ir import ops
from normfuse.passes.ir.graph import Value, constant
from normfuse.passes.ir.maps import ChannelMap
from normfuse.passes.ir.norms import norm_inputs
from normfuse.passes.ir.shapes import align, elements, static
from normfuse.passes.remarks import Reason

# Attributes are float32, and so are their defaults.
_EPSILON = float(np.float32(1e-5))
# Their first input is token numbers, not what they normalize.
_EMBEDDINGS = ("com.microsoft.EmbedLayerNormalization", "com.microsoft.QEmbedLayerNormalization")


def lift_norm(site: OnnxNode) -> ops.Op | Lifted | None:
    """A norm that cannot be lifted is opaque, but is still reported, with the reason."""
    if site.node.domain == onnx_node.DOMAIN:
        return ops.Opaque(Reason.ALREADY_FUSED, "kernel")
    if site.operator in _EMBEDDINGS:
        return ops.Opaque(Reason.ALREADY_FUSED, "layer norm")
    if site.operator not in _NORMS:
        return None
    kind, lift = _NORMS[site.operator]
    found = lift(site) if site.x.shape and site.x.is_float else Reason.UNKNOWN_SHAPE
    return ops.Opaque(found, kind) if isinstance(found, Reason) else found


def _norm(site: OnnxNode, op: ops.Norm, **operands: Value | None) -> Lifted | Reason:
    if any(site.is_used(index) for index in range(1, len(site.outputs))):
        return Reason.READ_ELSEWHERE
    return Lifted(op, norm_inputs(site.x, **operands), (site.outputs[0],))


def _batch_norm(site: OnnxNode) -> Lifted | Reason:
    eps, training = site.attribute("epsilon", _EPSILON), in_training_mode(site)
    if site.x.is_constant and not training:
        # Weight standardization, with the statistics computed outside. Baking needs to see those.
        return Lifted(ops.Opaque(), tuple(site.inputs))
    if training:
        op = ops.Norm("variance", (0, *range(2, site.rank)), eps, along=(1,), scales_first=True)
        # Exporters spell instance norm and weight standardization so: with one sample.
        one_sample = site.x.is_constant or (site.x.dims[0] == 1 and site.rank > 2 and site.opset >= 14)
        return (
            _norm(site, op, gain=site.input(1), bias=site.input(2)) if one_sample else Reason.BATCH_STATISTICS
        )
    if not all(value and value.is_constant for value in site.inputs[1:]):
        return Reason.NOT_CONSTANT
    arrays = [value.array() for value in site.inputs[1:] if value]
    # With `spatial=0` the statistics have the shape of a sample.
    gain, bias, mean, variance = (
        array.reshape(array.shape + (1,) * (site.rank - 1 - array.ndim)) for array in arrays
    )
    return Lifted(
        ops.Affine.batch_norm(mean, variance, eps, gain, bias, site.rank), (site.x,), (site.outputs[0],)
    )


def _scaler(site: OnnxNode) -> Lifted | Reason:
    offset, scale = np.array(site.attribute("offset", [0.0])), np.array(site.attribute("scale", [1.0]))
    # Beyond two axes the spec names no feature axis, and ONNX Runtime cycles over the flat tensor.
    if site.x.dtype != "float32" or (site.rank > 2 and max(offset.size, scale.size) > 1):
        return Reason.NO_KERNEL
    return Lifted(ops.Affine(ChannelMap.of(scale, -offset * scale, site.rank)), (site.x,))


def _over_last_axes(statistic: Any) -> Callable[[OnnxNode], Lifted | Reason]:
    def lift(site: OnnxNode) -> Lifted | Reason:
        axes = tuple(range(site.axis(-1), site.rank))
        gain, bias = (_along(site, axes, site.input(index)) for index in (1, 2))
        if isinstance(gain, Reason) or isinstance(bias, Reason) or (gain and gain.dtype != site.x.dtype):
            return Reason.NO_KERNEL
        narrow = site.x.dtype in ("float16", "bfloat16")
        op = ops.Norm(
            statistic, axes, site.attribute("epsilon", _EPSILON), along=axes, rounds_before_gain=narrow
        )
        return _norm(site, op, gain=gain, bias=bias)

    return lift


def _along(site: OnnxNode, axes: tuple[int, ...], parameter: Value | None) -> Value | Reason | None:
    """A gain or bias with one element for each position along `axes`. The operator lets it broadcast."""
    if parameter is None:
        return None
    wanted = tuple(dim if axis in axes else 1 for axis, dim in enumerate(site.x.dims))
    if parameter.shape is None or static(wanted) is None:
        return Reason.UNKNOWN_SHAPE
    given = align(parameter.shape, site.rank)
    if given == wanted and (parameter.is_constant or len(parameter.shape) == len(axes)):
        return parameter
    if not parameter.is_constant or any(size != 1 for size in given[: axes[0]]):
        return Reason.NO_KERNEL
    return constant(parameter.name, np.broadcast_to(parameter.array(), static(wanted) or ()), parameter.dtype)


def _skip_norm(statistic: Any, has_bias: bool) -> Callable[[OnnxNode], Lifted | Reason]:
    def lift(site: OnnxNode) -> Lifted | Reason:
        last = (site.rank - 1,)
        op = ops.Norm(statistic, last, site.attribute("epsilon", float(np.float32(1e-12))), along=last)
        inputs = norm_inputs(
            site.x,
            residual=site.input(1),
            gain=site.input(2),
            bias=site.input(3) if has_bias else None,
            pre_bias=site.input(4 if has_bias else 3),
        )
        if site.is_used(1) or site.is_used(2):
            return Reason.READ_ELSEWHERE
        if site.is_used(3):
            site.outputs[3].dtype, site.outputs[3].shape = site.x.dtype, site.x.shape
        return Lifted(op, inputs, (site.outputs[0], *(site.outputs[3:] if site.is_used(3) else ())))

    return lift


def _instance_norm(site: OnnxNode) -> Lifted | Reason:
    eps = site.attribute("epsilon", _EPSILON)
    op = ops.Norm("variance", tuple(range(2, site.rank)), eps, along=(1,), scales_first=True)
    return _norm(site, op, gain=site.input(1), bias=site.input(2))


def _group_norm(site: OnnxNode) -> Lifted | Reason:
    groups, channels = site.attribute("num_groups"), elements(site.x.dims[1:2])
    op = ops.Norm("variance", tuple(range(1, site.rank)), site.attribute("epsilon", _EPSILON), groups=groups)
    parameters = [value for value in site.inputs[1:] if value]
    if channels is None:
        return Reason.UNKNOWN_SHAPE
    if site.opset < 21:
        if not all(value.is_constant for value in parameters):
            return Reason.NOT_CONSTANT
        parameters = [
            constant(v.name, v.array().repeat(channels // v.array().size), v.dtype) for v in parameters
        ]
    return _norm(site, replace(op, along=(1,), scales_first=True), gain=parameters[0], bias=parameters[1])


def _mean_variance(site: OnnxNode) -> Lifted | Reason:
    if site.opset < 9:
        return Reason.NO_KERNEL
    axes = tuple(sorted(axis % site.rank for axis in site.attribute("axes", (0, 2, 3))))
    return _norm(site, ops.Norm("variance", axes, 1e-9, "outside"))


def _lp_norm(site: OnnxNode) -> Lifted | Reason:
    if site.operator == "LpNormalization":
        is_l2, axis = site.attribute("p", 2) == 2, site.axis(-1)
    else:
        is_l2, axis = site.attribute("norm") == "L2" and site.x.dtype == "float32", min(1, site.rank - 1)
    return _norm(site, ops.Norm("sum_of_squares", (axis,), 0.0, "none")) if is_l2 else Reason.NO_KERNEL


_NORMS: dict[str, tuple[str, Callable[[OnnxNode], Lifted | Reason]]] = {
    "BatchNormalization": ("batch norm", _batch_norm),
    "LayerNormalization": ("layer norm", _over_last_axes("variance")),
    "RMSNormalization": ("RMS norm", _over_last_axes("mean_square")),
    "SimplifiedLayerNormalization": ("RMS norm", _over_last_axes("mean_square")),
    "InstanceNormalization": ("instance norm", _instance_norm),
    "GroupNormalization": ("group norm", _group_norm),
    "MeanVarianceNormalization": ("mean-variance norm", _mean_variance),
    "LpNormalization": ("Lp norm", _lp_norm),
    "LRN": ("local response norm", lambda _: Reason.NO_KERNEL),
    "ai.onnx.ml.Normalizer": ("Lp norm", _lp_norm),
    "ai.onnx.ml.Scaler": ("input scaling", _scaler),
    "com.microsoft.SkipLayerNormalization": ("layer norm", _skip_norm("variance", has_bias=True)),
    "com.microsoft.SkipSimplifiedLayerNormalization": ("RMS norm", _skip_norm("mean_square", has_bias=False)),
    "com.microsoft.GroupNorm": ("group norm", lambda _: Reason.ALREADY_FUSED),
    "com.microsoft.SkipGroupNorm": ("group norm", lambda _: Reason.ALREADY_FUSED),
}
NORM_OPERATORS = frozenset(name.rpartition(".")[2] for name in (*_NORMS, *_EMBEDDINGS))
