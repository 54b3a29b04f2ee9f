"""Where the model will run, as data: what its format allows, and what its runtime runs fast."""

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property

from normfuse.passes.ir.graph import Node, Value
from normfuse.passes.ir.norms import kernel_spec
from normfuse.passes.ir.ops import NormForm
from normfuse.passes.remarks import Float32Reason
from normfuse.passes.spec import KernelSpec


@dataclass(frozen=True)
class StandardOperator:
    name: str
    read_as: tuple[str, ...] = ()
    """Other names under which a frontend may read this operator."""
    requires: tuple[str, ...] = ()
    """The parameters, of "weight" and "bias", that cannot be left out."""
    takes_bias: bool = True
    since: int = 0
    """The first opset that has this operator."""
    bfloat16_since: int = 0

    def first_opset(self, dtype: str | None) -> int:
        return max(self.since, self.bfloat16_since if dtype == "bfloat16" else 0)


@dataclass(frozen=True)
class ModelFormat:
    """The operators that a model format can express."""

    name: str
    norms: Mapping[NormForm, StandardOperator]
    batch_norm: StandardOperator
    batch_norm_eps: float = 0.0
    """An epsilon that the format accepts, and for which `(1 - eps) + eps` is exactly 1 in every dtype."""
    has_multiply_add: bool = False
    has_float64_norms: bool = True
    """True if the format's norms keep epsilon and statistics in float64 for a float64 input."""
    batched_matmul: str | None = None
    """The matmul operator that takes a bias only by becoming another operator, which needs a 2-D input."""
    left_weight_takes_bias: bool = True


@dataclass(frozen=True)
class RuntimeCosts:
    """What a runtime computes quickly, and what costs it an extra pass over memory."""

    fast_group_norm: bool = True
    fast_between_transposes: bool = False
    """Whether a norm over an inner axis beats its primitives as an operator between two transposes."""
    transposes_copy: bool = False
    """Whether a transpose moves data, so that a kernel gains by absorbing it."""
    free_identity: bool = False
    free_zero_padding: bool = False
    """Whether zero padding becomes part of the convolution or pool that reads it."""
    widens_float16_chains: bool = False
    """Whether consecutive float16 operators may pass float32 between them."""
    separate_conv_bias: bool = False
    """Whether a convolution adds its bias in a pass of its own."""
    fuses_conv_bias: bool = False
    """Whether such a bias is worth a fused convolution or a kernel even where no norm follows."""
    has_channels_last: bool = False
    """Whether the graph chooses its tensors' memory formats, which ONNX Runtime does by itself."""
    packs_conv_weights: bool = False
    """Whether a channels-last convolution can keep its weight in the layout that it computes with."""
    slow_rms_weight: bool = False
    """Whether RMS norm multiplies by its weight in a pass of its own."""
    slow_without: Mapping[NormForm, tuple[str, ...]] = field(default_factory=dict)
    """The parameters that make an operator faster when they are given, even as ones or zeros."""


@dataclass(frozen=True)
class TypeSupport:
    """What a target can do with one node in float16 or bfloat16."""

    obstacle: Float32Reason | None = None
    """The reason why the node has to stay float32, if it has to."""
    float32_operands: Collection[Value] = ()
    """The operands that are float32 whatever the others are, such as the scales of a resize."""
    scales: bool = True
    """False if the node could not be written for operands of another scale."""
    rounds_statistics: bool = False
    """True if a norm computes its variance and epsilon in half precision."""


@dataclass(frozen=True)
class Target:
    has_kernel: Callable[[KernelSpec], bool] | None
    """A test of whether a spec has a kernel. None for the portable target, which has no kernels."""
    opset: int = 0
    avoided: frozenset[str] = frozenset()
    """The norm operators that the user's runtime lacks."""
    format: ModelFormat = field(kw_only=True)
    runtime: RuntimeCosts = field(kw_only=True)

    @cached_property
    def portable(self) -> "Target":
        return replace(self, has_kernel=None)

    def support(self, node: Node, dtype: str) -> TypeSupport:
        return TypeSupport()

    def kernel_for(self, norm: Node) -> KernelSpec | None:
        spec = self.has_kernel and kernel_spec(norm)
        return spec if spec and self.runs(spec) else None

    def runs(self, spec: KernelSpec) -> bool:
        return self.has_kernel is not None and self.has_kernel(spec)
