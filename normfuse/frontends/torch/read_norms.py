"""Lifting ATen's normalization operators into the IR."""

from collections.abc import Callable
from dataclasses import replace

import torch

from normfuse.frontends.lifted import Lifted
from normfuse.frontends.torch.read_node import AtenNode
from normfuse.passes.ir import ops
from normfuse.passes.ir.norms import norm_inputs
from normfuse.passes.remarks import Reason


def lift_norm(call: AtenNode) -> ops.Op | Lifted | None:
    """Lift a norm, or return None for another operator.

    A norm that cannot be lifted is opaque, with a reason.
    """
    if call.operator.startswith("normfuse::"):
        return ops.Opaque(Reason.ALREADY_FUSED, "kernel")
    if (name := call.operator.removeprefix("aten::")) not in _NORMS:
        return None
    kind, lift = _NORMS[name]
    if any(call.is_used(index) for index in range(1, len(call.outputs))):
        return ops.Opaque(Reason.BATCH_STATISTICS if call["training"] else Reason.READ_ELSEWHERE, kind)
    found = lift(call) if call.is_literal("eps") and call.x.is_float else Reason.NOT_CONSTANT
    return ops.Opaque(found, kind) if isinstance(found, Reason) else found


def _norm(call: AtenNode, op: ops.Norm) -> Lifted:
    return Lifted(op, norm_inputs(call.x, weight=call["weight"], bias=call["bias"]), (call.y,))


def _by_channel(call: AtenNode, axes: tuple[int, ...], groups: int | None = None) -> Lifted:
    op = ops.Norm("variance", axes, call["eps"], groups=groups, along=(1,), scales_first=True)
    return _norm(call, replace(op, keeps_dtype=groups is None))  # Of these, autocast widens only group norm.


def _stored_statistics(call: AtenNode) -> Lifted | Reason:
    parameters = [call[name] for name in ("weight", "bias", "running_mean", "running_var")]
    if not all(value is None or value.is_constant for value in parameters):
        return Reason.NOT_CONSTANT
    return Lifted(ops.BatchNorm(call["eps"]), (call.x, *parameters), (call.y,))


def _batch_norm(call: AtenNode) -> Lifted | Reason:
    if not call["training"]:
        return _stored_statistics(call)
    # A decomposed instance norm, and timm's weight standardization, are a batch norm of one sample.
    if call["running_mean"] or not (call.x.is_constant or (call.x.dims[0] == 1 and call.rank > 2)):
        return Reason.BATCH_STATISTICS
    return _by_channel(call, (0, *range(2, call.rank)))


def _instance_norm(call: AtenNode) -> Lifted | Reason:
    if not call["use_input_stats"]:
        return _stored_statistics(call)
    if call["running_mean"]:
        return Reason.BATCH_STATISTICS
    return _by_channel(call, call.last_axes(call.rank - 2))


def _layer_norm(call: AtenNode) -> Lifted:
    axes = call.last_axes(len(call["normalized_shape"]))
    return _norm(call, ops.Norm("variance", axes, call["eps"], along=axes))


def _rms_norm(call: AtenNode) -> Lifted:
    axes = call.last_axes(len(call["normalized_shape"]))
    # Left unset, epsilon is that of the type that torch computes in: float32 for the narrower ones.
    unset = torch.finfo(torch.float64 if call.x.dtype == "float64" else torch.float32).eps
    return _norm(
        call, ops.Norm("mean_square", axes, unset if call["eps"] is None else call["eps"], along=axes)
    )


def _group_norm(call: AtenNode) -> Lifted:
    return _by_channel(call, call.last_axes(call.rank - 1), call["num_groups"] or call["group"])


_BATCH_NORMS = """batch_norm native_batch_norm _native_batch_norm_legit _native_batch_norm_legit_no_training
    _native_batch_norm_legit_functional _batch_norm_no_update cudnn_batch_norm"""
_NORMS: dict[str, tuple[str, Callable[[AtenNode], Lifted | Reason]]] = {
    **dict.fromkeys(_BATCH_NORMS.split(), ("batch norm", _batch_norm)),
    "instance_norm": ("instance norm", _instance_norm),
    **dict.fromkeys(("layer_norm", "native_layer_norm"), ("layer norm", _layer_norm)),
    **dict.fromkeys(("rms_norm", "_fused_rms_norm"), ("RMS norm", _rms_norm)),
    **dict.fromkeys(("group_norm", "native_group_norm"), ("group norm", _group_norm)),
    **dict.fromkeys(
        ("_weight_norm", "_weight_norm_interface"), ("weight norm", lambda _: Reason.NOT_CONSTANT)
    ),
}
