"""The standard operators that an ONNX model may be given, and what they cost in ONNX Runtime."""

from dataclasses import dataclass

from normfuse.passes import norms, ops
from normfuse.passes.graph import Node
from normfuse.passes.plans import Veto
from normfuse.passes.remarks import Reason
from normfuse.passes.shapes import static
from normfuse.passes.target import Target

_SINCE = {
    "LayerNormalization": 17,
    "RMSNormalization": 23,
    "InstanceNormalization": 6,
    "GroupNormalization": 21,
}


@dataclass(frozen=True)
class OnnxTarget(Target):
    opset: int
    transposes_copy = True

    def standard_operator(self, norm: Node) -> str:
        operator = _operator(norm)
        since = 22 if operator == "InstanceNormalization" and norm.y.dtype == "bfloat16" else _SINCE[operator]
        if norm.y.dtype == "float64" and (norm.host is None or norm.host.op_type != operator):
            raise Veto(Reason.PRECISION, None, f"{operator} would hold its epsilon and statistics in float32")
        if self.opset < since:
            raise Veto(
                Reason.OPSET, None, f"{operator} needs --opset {since}, and the model has {self.opset}"
            )
        return operator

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

    def saves_work(self, norm: Node, bare: Node) -> bool:
        """The operators need a gain, if only of ones, and only a layer norm's bias may be left out."""
        return (
            bool(norms.operand(norm, "bias"))
            and self.standard_operator(bare) != "InstanceNormalization"
            and not norms.norm_of(norm).groups
        )


def is_gemm(layer: Node) -> bool:
    """Whether a MatMul that has a bias can be written as a Gemm."""
    return layer.x.shape is not None and len(layer.x.shape) == 2


def _operator(norm: Node) -> str:
    op, shape = norms.norm_of(norm), norm.x.dims
    spelled_with = {part.host.op_type for part in norm.spelling if part.host}
    norms.check_plain(norm)
    groups, axes = norms.group_count(norm), norms.trailing_axes(norm)
    named_layer_norm = norm.subjects[0].kind in ("layer norm", "RMS norm")
    if groups and norm.host is not None and norm.host.op_type == "GroupNormalization":
        return "GroupNormalization"
    prefers_layer_norm = named_layer_norm and axes and static(shape[axes.start :])
    is_instance_norm = groups and groups == shape[1] and len(shape) > 2
    if is_instance_norm and ("InstanceNormalization" in spelled_with or not prefers_layer_norm):
        return "InstanceNormalization"
    if "InstanceNormalization" in spelled_with or op.groups:
        raise Veto(
            Reason.SLOWER, None, "GroupNormalization is slower than InstanceNormalization between reshapes"
        )
    if not axes or op.statistic == "sum_of_squares" or (len(axes) > 1 and len(op.along) == 1):
        raise Veto(Reason.NO_OPERATOR, None, "ONNX has no operator for this norm over these axes")
    if not static(shape[axes.start :]):
        raise Veto(
            Reason.UNKNOWN_SHAPE, None, "the operator needs a gain of the normalized size, which is unknown"
        )
    return "LayerNormalization" if op.statistic == "variance" else "RMSNormalization"
