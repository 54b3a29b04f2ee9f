"""The standard operators that a torch graph may be given, and what they cost."""

from dataclasses import dataclass

from normfuse.passes.ir import norms, ops
from normfuse.passes.ir.graph import Node
from normfuse.passes.ir.shapes import static
from normfuse.passes.plans import Veto
from normfuse.passes.remarks import Reason
from normfuse.passes.target import Target


@dataclass(frozen=True)
class TorchTarget(Target):
    transposes_copy = False

    def standard_operator(self, norm: Node) -> str:
        norms.check_plain(norm)
        if (operator := self.operator(norm)) == "group_norm":
            norms.check_as_group_norm(norm)
        return operator

    def operator(self, norm: Node) -> str:
        """The operator that computes a norm, whether or not it would round as well."""
        op, axes = norms.norm_of(norm), norms.trailing_axes(norm)
        fixed = axes is not None and static(norm.x.dims[axes.start :]) is not None
        was_layer_norm = norm.host is not None and "layer_norm" in str(norm.host.target)
        prefers_layer_norm = norms.kind(norm) == "layer norm" or not norms.suits_group_norm(norm)
        is_layer_norm = was_layer_norm or (fixed and prefers_layer_norm)
        has_parameters = norms.operand(norm, "gain") or norms.operand(norm, "bias")
        if norms.group_count(norm) and not is_layer_norm and (static(norm.x.dims[1:2]) or not has_parameters):
            return "group_norm"
        # An instance norm has a group for each channel, however many those turn out to be.
        if norms.kind(norm) == "instance norm" and not (is_layer_norm or has_parameters):
            return "group_norm"
        if not fixed or op.statistic == "sum_of_squares":
            raise Veto(Reason.NO_OPERATOR, None, "torch has no operator for this norm over these axes")
        return "layer_norm" if op.statistic == "variance" else "rms_norm"

    def affine_cost(self, affine: Node) -> int:
        return 2 if affine_spelling(affine) == "two steps" else 1

    def bias_cost(self, layer: Node) -> int:
        return isinstance(layer.op, ops.Dense) and layer.op.writes_axis != -1

    def gain_cost(self, norm: Node) -> int:
        """RMS norm multiplies by its gain in a pass of its own. The others have theirs for free."""
        return norms.norm_of(norm).statistic == "mean_square" and bool(norms.operand(norm, "gain"))


def affine_spelling(affine: Node) -> str:
    """One operator is faster than two only where its inner loop is vectorized."""
    assert isinstance(affine.op, ops.Affine)
    found = affine.op.map
    if not (found.scales and found.shifts):
        return "one step"
    if found.axes and set(affine.x.dims[found.axes[0] + 1 :]) <= {1}:
        return "addcmul"
    return "batch_norm" if found.axes == (1,) else "two steps"
