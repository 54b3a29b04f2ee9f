"""The standard operators that a torch graph may be given, and what they cost."""

from dataclasses import dataclass

from normfuse.passes import norms, ops
from normfuse.passes.graph import Node
from normfuse.passes.plans import Veto
from normfuse.passes.remarks import Reason
from normfuse.passes.shapes import static
from normfuse.passes.target import Target


@dataclass(frozen=True)
class TorchTarget(Target):
    transposes_copy = False

    def standard_operator(self, norm: Node) -> str:
        norms.check_plain(norm)
        op, axes = norms.norm_of(norm), norms.trailing_axes(norm)
        fixed = axes is not None and static(norm.x.dims[axes.start :]) is not None
        if norms.group_count(norm) and not (fixed and norms.kind(norm) == "layer norm"):
            return "group_norm"
        if not fixed or op.statistic == "sum_of_squares":
            raise Veto(Reason.NO_OPERATOR, None, "torch has no operator for this norm over these axes")
        return "layer_norm" if op.statistic == "variance" else "rms_norm"

    def affine_cost(self, affine: Node) -> int:
        return 1

    def bias_cost(self, layer: Node) -> int:
        return 0

    def saves_work(self, norm: Node, bare: Node) -> bool:
        """RMS norm multiplies by its gain in a pass of its own. The others have theirs for free."""
        return norms.norm_of(norm).statistic == "mean_square"


def is_batch_norm(affine: ops.Affine) -> bool:
    """Whether a map is written as a batch norm rather than as arithmetic."""
    return affine.map.axes == (1,) and affine.map.scales and affine.map.shifts
