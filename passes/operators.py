"""Which of a target's standard operators computes a node, and at what cost."""

import math
from typing import Literal

from normfuse.passes.ir import norms, ops
from normfuse.passes.ir.graph import Node
from normfuse.passes.ir.shapes import elements, static
from normfuse.passes.plans import Veto
from normfuse.passes.remarks import Reason
from normfuse.passes.rounding import BITS
from normfuse.passes.target import Target

_LARGEST_BROADCAST_WEIGHT = 16384
_SMALLEST_GROUP_NORM_EPS = 1e-8


def standard_operator(norm: Node[ops.Norm], target: Target) -> str:
    """The name of the operator that a norm would be written as. Raises a `Veto` if none will do."""
    _check_plain(norm)
    form = norm_form(norm, target)
    operator = target.format.norms[form]
    if form != "instance" and any(_native_form(part, target) == "instance" for part in norm.primitives):
        raise _slow_group_norm(target)
    if form in ("instance", "group") and not _suits_group_norm(norm):
        raise Veto(Reason.PRECISION, None, "the standard operator would lose constant inputs to rounding")
    if norm.y.dtype == "float64" and not target.format.has_float64_norms and norm.native != operator.name:
        raise Veto(
            Reason.PRECISION, None, f"{operator.name} would hold its epsilon and statistics in float32"
        )
    if operator.name in target.avoided:
        raise Veto(Reason.AVOIDED, None, f"it is written as primitive operators, and not as {operator.name}")
    if target.opset < (since := operator.first_opset(norm.y.dtype)):
        detail = f"{operator.name} needs --opset {since}, and the model has {target.opset}"
        raise Veto(Reason.OPSET, None, detail)
    return operator.name


def has_operator(norm: Node, target: Target) -> bool:
    """True if a standard operator computes `norm`.

    Only such a norm may be changed, because the fusion into a kernel may still be dropped.
    """
    try:
        return bool(standard_operator(norm, target))
    except Veto:
        return False


def can_write(norm: Node, target: Target) -> bool:
    return bool(target.kernel_for(norm)) or has_operator(norm, target)


def norm_form(norm: Node[ops.Norm], target: Target) -> ops.NormForm:
    """The form of operator whose axes fit a norm, ignoring opset and rounding.

    Raises a `Veto` if none fits.
    """
    if form := _channel_form(norm, target):
        return form
    if norm.op.groups and not target.runtime.fast_group_norm:
        raise _slow_group_norm(target)
    axes = norms.trailing_axes(norm)
    if not axes and target.runtime.fast_between_transposes and (axis := norms.single_axis(norm)) is not None:
        axes = range(axis, axis + 1)
    if not axes or norm.op.statistic == "sum_of_squares":
        raise Veto(
            Reason.NO_OPERATOR, None, f"{target.format.name} has no operator for this norm over these axes"
        )
    form = "layer" if norm.op.statistic == "variance" else "rms"
    needs_weight = "weight" in target.format.norms[form].requires
    if not (sizes := static(norm.x.dims[axis] for axis in axes)):
        reason = Reason.UNKNOWN_SHAPE if needs_weight else Reason.NO_OPERATOR
        raise Veto(reason, None, "the operator needs a fixed size of the normalized axes")
    stored = math.prod(size for axis, size in zip(axes, sizes, strict=True) if axis in norm.op.along)
    is_broadcast = len(axes) > 1 and not norm.native and needs_weight
    if is_broadcast and math.prod(sizes) > max(stored, _LARGEST_BROADCAST_WEIGHT):
        raise Veto(Reason.NO_OPERATOR, None, "the operator needs a weight as large as a feature map")
    return form


def _channel_form(norm: Node[ops.Norm], target: Target) -> ops.NormForm | None:
    """The form "instance" or "group" if it fits, or None if neither does or a layer norm is better."""
    shape, groups, native = norm.x.dims, norms.group_count(norm), _native_form(norm, target)
    if groups and native == "group":
        return "group"
    axes, kind = norms.trailing_axes(norm), norms.kind(norm)
    fits_layer_norm = axes and static(shape[axes.start :]) and native != "instance"
    if native == "layer" or (fits_layer_norm and (kind == "layer norm" or not _suits_group_norm(norm))):
        return None
    if "instance" in target.format.norms and groups and groups == shape[1] and len(shape) > 2:
        return "instance"
    # Only a weight or a bias needs the number of channels before run time.
    fits = (
        (groups and static(shape[1:2])) if norm.weight or norm.bias else (groups or kind == "instance norm")
    )
    return "group" if fits and target.runtime.fast_group_norm else None


def _native_form(node: Node, target: Target) -> ops.NormForm | None:
    operators = target.format.norms.items()
    return next((form for form, each in operators if node.native in (each.name, *each.read_as)), None)


def _slow_group_norm(target: Target) -> Veto:
    name = target.format.norms["instance"].name
    return Veto(Reason.SLOWER, None, f"{name} between reshapes is the fastest form")


def _suits_group_norm(norm: Node[ops.Norm]) -> bool:
    """True if the group and instance norm operators round no worse than the model does.

    They scale before they subtract the mean. On a constant input, that magnifies rounding by 1 / sqrt(eps).
    """
    count = elements(norm.x.dims[axis] for axis in norm.op.axes)
    # The model's own operator gives exact zeros on a constant input, unless it adds a bias.
    if norm.op.scales_first:
        # The limit is halved because an ONNX attribute of 1e-8 rounds to just under that.
        return norm.op.eps >= _SMALLEST_GROUP_NORM_EPS / 2 or not norm.bias
    return norm.op.eps >= _SMALLEST_GROUP_NORM_EPS and count != (norm.op.groups or 1)


def _check_plain(norm: Node[ops.Norm]) -> None:
    """Veto a norm that no format's standard operators can express."""
    op = norm.op
    if op.correction:
        raise Veto(Reason.UNKNOWN_SHAPE, None, "its unbiased variance divides by a run-time size")
    if op.eps_place != "inside" and (op.eps or op.eps_place == "none"):
        raise Veto(Reason.NO_OPERATOR, None, "no standard operator has its epsilon in that place")
    if norms.has_prologue(norm):
        raise Veto(Reason.ALREADY_FUSED, None, "it is one operator with its neighbours already")
    narrows = BITS[str(norm.x.dtype)] > BITS[str(norm.y.dtype)]
    if narrows or any(value.dtype != norm.y.dtype for value in norm.operands[1:]):
        raise Veto(Reason.NO_OPERATOR, None, "no standard operator mixes dtypes as it does")


def affine_form(affine: Node[ops.Affine], target: Target) -> Literal["batch norm", "multiply-add", "steps"]:
    """The fastest way to write an affine. One operator beats two only if its inner loop is vectorized."""
    found = affine.op.map
    if not (found.scales and found.shifts and found.axes):
        return "steps"
    if target.format.has_multiply_add and set(affine.x.dims[found.axes[0] + 1 :]) <= {1}:
        return "multiply-add"
    has_batch_norm = target.opset >= target.format.batch_norm.first_opset(affine.y.dtype)
    return "batch norm" if found.axes == (1,) and has_batch_norm else "steps"


def cost(node: Node, target: Target) -> int:
    """How many passes over a tensor a node spends on per-channel arithmetic."""
    if isinstance(node.op, ops.Affine):
        return len(node.parts) or _affine_cost(node, target)
    if isinstance(node.op, ops.Linear) and node.bias:
        is_left = isinstance(node.op, ops.Dense) and node.op.writes_axis != -1
        is_batched = node.native == target.format.batched_matmul and len(node.x.shape or ()) != 2
        return is_batched or (is_left and not target.format.left_weight_takes_bias)
    if isinstance(node.op, ops.Norm) and node.op.statistic != "variance" and node.bias:
        return 0 if target.kernel_for(node) else 1
    return 0


def _affine_cost(affine: Node[ops.Affine], target: Target) -> int:
    if affine.op.map.is_identity:
        return 0 if target.runtime.free_identity else 1
    return affine.op.map.scales + affine.op.map.shifts if affine_form(affine, target) == "steps" else 1


def weight_cost(norm: Node[ops.Norm], target: Target) -> int:
    """How many passes over a tensor the standard operator spends on a norm's weight."""
    return target.runtime.slow_rms_weight and norm.op.statistic == "mean_square" and bool(norm.weight)
