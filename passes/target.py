"""What the passes need to know about where the model will run."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, replace

from normfuse.passes.ir import ops
from normfuse.passes.ir.graph import Node
from normfuse.passes.ir.norms import kernel_spec, operand
from normfuse.passes.plans import Veto
from normfuse.passes.spec import KernelSpec


@dataclass(frozen=True)
class Target(ABC):
    """A frontend's standard operators and their costs, and the kernels that may be used besides."""

    has_kernel: Callable[[KernelSpec], bool] | None
    """None for the portable target."""

    @abstractmethod
    def standard_operator(self, norm: Node) -> str:
        """The name of the operator that the frontend writes for a norm. Raises a `Veto` if none will do."""

    @abstractmethod
    def affine_cost(self, affine: Node) -> int:
        """How many operators the frontend writes for a per-channel map."""

    @abstractmethod
    def bias_cost(self, layer: Node) -> int:
        """How many operators the frontend adds to a layer for its bias."""

    def gain_cost(self, norm: Node) -> int:
        """How many passes over a tensor the standard operator spends on a norm's gain."""
        return 0

    @property
    @abstractmethod
    def transposes_copy(self) -> bool:
        """Whether a transpose moves data, so that a kernel does well to do without it."""

    @property
    def portable(self) -> "Target":
        return replace(self, has_kernel=None)

    def kernel_for(self, norm: Node) -> KernelSpec | None:
        spec = self.has_kernel and kernel_spec(norm)
        return spec if spec and self.has_kernel and self.has_kernel(spec) else None

    def has_operator(self, norm: Node) -> bool:
        """Whether a norm may be changed. A kernel is not enough for that: its rewrite may yet be dropped."""
        try:
            return bool(self.standard_operator(norm))
        except Veto:
            return False

    def can_write(self, norm: Node) -> bool:
        return bool(self.kernel_for(norm)) or self.has_operator(norm)

    def cost(self, node: Node) -> int:
        """How many passes over a tensor a node spends on per-channel arithmetic."""
        if isinstance(node.op, ops.Affine):
            return len(node.parts) or self.affine_cost(node)
        if isinstance(node.op, ops.Linear) and node.inputs[2] is not None:
            return self.bias_cost(node)
        if isinstance(node.op, ops.Norm) and node.op.statistic != "variance" and operand(node, "bias"):
            return 0 if self.kernel_for(node) else 1
        return 0
