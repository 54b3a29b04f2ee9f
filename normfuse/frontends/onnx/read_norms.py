"""Lifting the normalization operators of ONNX, ai.onnx.ml and ONNX Runtime into the IR."""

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
# The first input of these operators is token ids, and not the tensor that they normalize.
_EMBEDDINGS = ("com.microsoft.EmbedLayerNormalization", "com.microsoft.QEmbedLayerNormalization")
_OF_X_WEIGHT_AND_BIAS = [
    f"{name}Normalization" for name in ("Layer", "RMS", "SimplifiedLayer", "Instance", "Group")
]


def lift_norm(call: OnnxNode) -> ops.Op | Lifted | None:
    """Lift a norm, or return None for another operator.

    A norm that cannot be lifted is opaque, with a reason.
    """
    if call.node.domain == onnx_node.DOMAIN:
        return ops.Opaque(Reason.ALREADY_FUSED, "kernel")
    if call.operator in _EMBEDDINGS:
        return ops.Opaque(Reason.ALREADY_FUSED, "layer norm")
    if call.operator not in _NORMS:
        return None
    kind, lift = _NORMS[call.operator]
    found = lift(call) if call.x.shape and call.x.is_float else Reason.UNKNOWN_SHAPE
    if not isinstance(found, Reason):
        return found
    is_plain = call.operator in _OF_X_WEIGHT_AND_BIAS and not any(map(call.is_used, (1, 2)))
    return ops.Opaque(found, kind, call.attribute("epsilon", _EPSILON) if is_plain else None)


def _norm(call: OnnxNode, op: ops.Norm, **operands: Value | None) -> Lifted | Reason:
    if any(call.is_used(index) for index in range(1, len(call.outputs))):
        return Reason.READ_ELSEWHERE
    return Lifted(op, norm_inputs(call.x, **operands), (call.outputs[0],))


def _batch_norm(call: OnnxNode) -> Lifted | Reason:
    eps, training = call.attribute("epsilon", _EPSILON), in_training_mode(call)
    if call.x.is_constant and not training:
        # Weight standardization, with the statistics computed outside. Baking needs to see those.
        return Lifted(ops.Opaque(), tuple(call.inputs))
    if training:
        op = ops.Norm("variance", (0, *range(2, call.rank)), eps, along=(1,), scales_first=True)
        # Exporters write instance norm and weight standardization as a batch norm of one sample.
        one_sample = call.x.is_constant or (call.x.dims[0] == 1 and call.rank > 2 and call.opset >= 14)
        return (
            _norm(call, op, weight=call.input(1), bias=call.input(2))
            if one_sample
            else Reason.BATCH_STATISTICS
        )
    if not all(value and value.is_constant for value in call.inputs[1:]):
        return Reason.NOT_CONSTANT
    return Lifted(ops.BatchNorm(eps), tuple(call.inputs), (call.outputs[0],))


def _scaler(call: OnnxNode) -> Lifted | Reason:
    offset, scale = np.array(call.attribute("offset", [0.0])), np.array(call.attribute("scale", [1.0]))
    # Beyond two axes the spec names no feature axis, and ONNX Runtime cycles over the flat tensor.
    if call.x.dtype != "float32" or (call.rank > 2 and max(offset.size, scale.size) > 1):
        return Reason.NO_KERNEL
    return Lifted(ops.Affine(ChannelMap.of(scale, -offset * scale, call.rank)), (call.x,))


def _over_last_axes(statistic: Any) -> Callable[[OnnxNode], Lifted | Reason]:
    def lift(call: OnnxNode) -> Lifted | Reason:
        axes = tuple(range(call.axis(-1), call.rank))
        weight, bias = (_along(call, axes, call.input(index)) for index in (1, 2))
        if (
            isinstance(weight, Reason)
            or isinstance(bias, Reason)
            or (weight and weight.dtype != call.x.dtype)
        ):
            return Reason.NO_KERNEL
        is_half = call.x.dtype in ("float16", "bfloat16")
        op = ops.Norm(
            statistic, axes, call.attribute("epsilon", _EPSILON), along=axes, rounds_before_weight=is_half
        )
        return _norm(call, op, weight=weight, bias=bias)

    return lift


def _along(call: OnnxNode, axes: tuple[int, ...], parameter: Value | None) -> Value | Reason | None:
    """Broadcast a norm's weight or bias to one element for each position along `axes`, or say why not."""
    if parameter is None:
        return None
    wanted = tuple(dim if axis in axes else 1 for axis, dim in enumerate(call.x.dims))
    if parameter.shape is None or static(wanted) is None:
        return Reason.UNKNOWN_SHAPE
    given = align(parameter.shape, call.rank)
    if given == wanted and (parameter.is_constant or len(parameter.shape) == len(axes)):
        return parameter
    if not parameter.is_constant or any(size != 1 for size in given[: axes[0]]):
        return Reason.NO_KERNEL
    return _derived(parameter, np.broadcast_to(parameter.array(), static(wanted) or ()))


def _derived(parameter: Value, array: np.ndarray) -> Value:
    return replace(constant(parameter.name, array, parameter.dtype), source=parameter)


def _skip_norm(statistic: Any, has_bias: bool) -> Callable[[OnnxNode], Lifted | Reason]:
    def lift(call: OnnxNode) -> Lifted | Reason:
        last = (call.rank - 1,)
        epsilon = call.attribute("epsilon", float(np.float32(1e-12)))
        op = ops.Norm(statistic, last, epsilon, along=last, float32_sum=True)
        inputs = norm_inputs(
            call.x,
            residual=call.input(1),
            weight=call.input(2),
            bias=call.input(3) if has_bias else None,
            pre_bias=call.input(4 if has_bias else 3),
        )
        if call.is_used(1) or call.is_used(2):
            return Reason.READ_ELSEWHERE
        if call.is_used(3):
            call.outputs[3].dtype, call.outputs[3].shape = call.x.dtype, call.x.shape
        return Lifted(op, inputs, (call.outputs[0], *(call.outputs[3:] if call.is_used(3) else ())))

    return lift


def _instance_norm(call: OnnxNode) -> Lifted | Reason:
    eps = call.attribute("epsilon", _EPSILON)
    op = ops.Norm("variance", tuple(range(2, call.rank)), eps, along=(1,), scales_first=True)
    return _norm(call, op, weight=call.input(1), bias=call.input(2))


def _group_norm(call: OnnxNode) -> Lifted | Reason:
    groups, channels = call.attribute("num_groups"), elements(call.x.dims[1:2])
    op = ops.Norm("variance", tuple(range(1, call.rank)), call.attribute("epsilon", _EPSILON), groups=groups)
    parameters = [value for value in call.inputs[1:] if value]
    if channels is None:
        return Reason.UNKNOWN_SHAPE
    if call.opset < 21:
        if not all(value.is_constant for value in parameters):
            return Reason.NOT_CONSTANT
        parameters = [_derived(v, v.array().repeat(channels // v.array().size)) for v in parameters]
    return _norm(call, replace(op, along=(1,), scales_first=True), weight=parameters[0], bias=parameters[1])


def _mean_variance(call: OnnxNode) -> Lifted | Reason:
    if call.opset < 9:
        return Reason.NO_KERNEL
    axes = tuple(sorted(axis % call.rank for axis in call.attribute("axes", (0, 2, 3))))
    return _norm(call, ops.Norm("variance", axes, 1e-9, "outside"))


def _lp_norm(call: OnnxNode) -> Lifted | Reason:
    if call.operator == "LpNormalization":
        is_l2, axis = call.attribute("p", 2) == 2, call.axis(-1)
    else:
        is_l2, axis = call.attribute("norm") == "L2" and call.x.dtype == "float32", min(1, call.rank - 1)
    return _norm(call, ops.Norm("sum_of_squares", (axis,), 0.0, "none")) if is_l2 else Reason.NO_KERNEL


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
