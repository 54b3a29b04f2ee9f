"""The standard operators that an ONNX model may be given, and what they cost in ONNX Runtime."""

import math
from dataclasses import dataclass

from normfuse.passes.ir import norms, ops
from normfuse.passes.ir.graph import Node
from normfuse.passes.ir.shapes import static
from normfuse.passes.plans import Veto
from normfuse.passes.remarks import Reason
from normfuse.passes.target import Target

_SINCE = {
    "LayerNormalization": 17,
    "RMSNormalization": 23,
    "InstanceNormalization": 6,
    "GroupNormalization": 21,
}
_LARGEST_SPREAD_GAIN = 16384


@dataclass(frozen=True)
class OnnxTarget(Target):
    opset: int
    transposes_copy = True

    def standard_operator(self, norm: Node) -> str:
        norms.check_plain(norm)
        operator = self.operator(norm)
        was_instance_norm = any(p.host and p.host.op_type == "InstanceNormalization" for p in norm.spelling)
        if was_instance_norm and operator != "InstanceNormalization":
            raise Veto(Reason.SLOWER, None, "InstanceNormalization between reshapes is the fastest spelling")
        if operator == "InstanceNormalization":
            norms.check_as_group_norm(norm)
        if norm.y.dtype == "float64" and (norm.host is None or norm.host.op_type != operator):
            raise Veto(Reason.PRECISION, None, f"{operator} would hold its epsilon and statistics in float32")
        since = 22 if operator == "InstanceNormalization" and norm.y.dtype == "bfloat16" else _SINCE[operator]
        if self.opset < since:
            raise Veto(
                Reason.OPSET, None, f"{operator} needs --opset {since}, and the model has {self.opset}"
            )
        return operator

    def operator(self, norm: Node) -> str:
        """The operator that computes a norm, whether or not the model may have it."""
        op, shape = norms.norm_of(norm), norm.x.dims
        groups, axes = norms.group_count(norm), norms.trailing_axes(norm)
        native = norm.host and norm.host.op_type
        if groups and native == "GroupNormalization":
            return native
        fixed = axes and static(shape[axes.start :])
        prefers_layer_norm = norm.subjects[0].kind == "layer norm" or not norms.suits_group_norm(norm)
        is_layer_norm = native == "LayerNormalization" or (
            fixed and prefers_layer_norm and native != "InstanceNormalization"
        )
        if groups and groups == shape[1] and len(shape) > 2 and not is_layer_norm:
            return "InstanceNormalization"
        if op.groups:
            raise Veto(Reason.SLOWER, None, "InstanceNormalization between reshapes is the fastest spelling")
        if not axes and (axis := norms.single_axis(norm)) is not None:
            # Between two transposes it is still faster than its primitives.
            axes, fixed = range(axis, axis + 1), static(shape[axis : axis + 1])
        if not axes or op.statistic == "sum_of_squares":
            raise Veto(Reason.NO_OPERATOR, None, "ONNX has no operator for this norm over these axes")
        if not fixed:
            raise Veto(Reason.UNKNOWN_SHAPE, None, "the operator needs a gain of a size that is unknown")
        stored = math.prod(size for axis, size in zip(axes, fixed, strict=True) if axis in op.along)
        if len(axes) > 1 and not native and math.prod(fixed) > max(stored, _LARGEST_SPREAD_GAIN):
            raise Veto(Reason.NO_OPERATOR, None, "the operator needs a gain as large as a feature map")
        return "LayerNormalization" if op.statistic == "variance" else "RMSNormalization"

    def affine_cost(self, affine: Node) -> int:
        assert isinstance(affine.op, ops.Affine)
        return 1 if self.is_batch_norm(affine) else affine.op.map.scales + affine.op.map.shifts

    def is_batch_norm(self, affine: Node) -> bool:
        """Whether a map is written as one BatchNormalization rather than as Mul and Add."""
        assert isinstance(affine.op, ops.Affine)
        found, has_dtype = affine.op.map, affine.y.dtype != "bfloat16" or self.opset >= 14
        return found.axes == (1,) and found.scales and found.shifts and self.opset >= 7 and has_dtype

    def bias_cost(self, layer: Node) -> int:
        return layer.host.op_type == "MatMul" and not is_gemm(layer)


def is_gemm(layer: Node) -> bool:
    """Whether a MatMul that has a bias can be written as a Gemm."""
    return layer.x.shape is not None and len(layer.x.shape) == 2
