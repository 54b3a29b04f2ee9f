"""ATen's normalization operators in the passes' vocabulary."""

from collections.abc import Callable

import numpy as np
import torch

from normfuse.frontends.lifted import Lifted
from normfuse.frontends.torch.read_node import AtenNode
from normfuse.passes.ir import ops
from normfuse.passes.ir.norms import norm_inputs
from normfuse.passes.remarks import Reason


def lift_norm(site: AtenNode) -> ops.Op | Lifted | None:
    """A norm that cannot be lifted is opaque, but is still reported, with the reason."""
    if site.operator.startswith("normfuse::"):
        return ops.Opaque(Reason.ALREADY_FUSED, "kernel")
    if (name := site.operator.removeprefix("aten::")) not in _NORMS:
        return None
    kind, lift = _NORMS[name]
    if any(site.is_used(index) for index in range(1, len(site.outputs))):
        return ops.Opaque(Reason.BATCH_STATISTICS if site["training"] else Reason.READ_ELSEWHERE, kind)
    found = lift(site) if site.is_literal("eps") and site.x.is_float else Reason.NOT_CONSTANT
    return ops.Opaque(found, kind) if isinstance(found, Reason) else found


def _norm(site: AtenNode, op: ops.Norm) -> Lifted:
    return Lifted(op, norm_inputs(site.x, gain=site["weight"], bias=site["bias"]), (site.y,))


def _by_channel(site: AtenNode, axes: tuple[int, ...], groups: int | None = None) -> Lifted:
    return _norm(site, ops.Norm("variance", axes, site["eps"], groups=groups, along=(1,), scales_first=True))


def _stored_statistics(site: AtenNode) -> Lifted | Reason:
    defaults = {"running_mean": 0.0, "running_var": 1.0, "weight": 1.0, "bias": 0.0}
    if not all(site[name] is None or site[name].is_constant for name in defaults):
        return Reason.NOT_CONSTANT
    shape = (-1,) + (1,) * (site.rank - 2)
    mean, variance, gain, bias = (
        np.reshape(site[name].array() if site[name] else default, shape) for name, default in defaults.items()
    )
    return Lifted(
        ops.Affine.batch_norm(mean, variance, site["eps"], gain, bias, site.rank), (site.x,), (site.y,)
    )


def _batch_norm(site: AtenNode) -> Lifted | Reason:
    if not site["training"]:
        return _stored_statistics(site)
    # Decompositions spell instance norm so, and timm weight standardization: one sample, nothing stored.
    if site["running_mean"] or not (site.x.is_constant or (site.x.dims[0] == 1 and site.rank > 2)):
        return Reason.BATCH_STATISTICS
    return _by_channel(site, (0, *range(2, site.rank)))


def _instance_norm(site: AtenNode) -> Lifted | Reason:
    if not site["use_input_stats"]:
        return _stored_statistics(site)
    if site["running_mean"]:
        return Reason.BATCH_STATISTICS
    return _by_channel(site, site.last_axes(site.rank - 2))


def _layer_norm(site: AtenNode) -> Lifted:
    axes = site.last_axes(len(site["normalized_shape"]))
    return _norm(site, ops.Norm("variance", axes, site["eps"], along=axes))


def _rms_norm(site: AtenNode) -> Lifted:
    axes = site.last_axes(len(site["normalized_shape"]))
    # Left unset, epsilon is that of the type that torch computes in: float32 for the narrower ones.
    unset = torch.finfo(torch.float64 if site.x.dtype == "float64" else torch.float32).eps
    return _norm(
        site, ops.Norm("mean_square", axes, unset if site["eps"] is None else site["eps"], along=axes)
    )


def _group_norm(site: AtenNode) -> Lifted:
    return _by_channel(site, site.last_axes(site.rank - 1), site["num_groups"] or site["group"])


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
