"""The standard operators that a torch graph may be given, and what eager torch runs fast."""

from dataclasses import dataclass, replace
from enum import Enum
from functools import cached_property

from torch import fx

from normfuse.frontends.torch import write_types
from normfuse.passes.ir.graph import Node
from normfuse.passes.target import ModelFormat, RuntimeCosts, StandardOperator, Target, TypeSupport

ATEN = ModelFormat(
    "torch",
    norms={
        "layer": StandardOperator("layer_norm", read_as=("aten::layer_norm", "aten::native_layer_norm")),
        "rms": StandardOperator("rms_norm", takes_bias=False),
        "group": StandardOperator("group_norm"),
    },
    batch_norm=StandardOperator("batch_norm"),
    batch_norm_eps=0.5,  # Torch wants a positive one.
    has_multiply_add=True,
    left_weight_takes_bias=False,
)
# Without a weight or a bias, `layer_norm` takes a path that is half as fast.
EAGER = RuntimeCosts(slow_rms_weight=True, slow_without={"layer": ("weight", "bias")})


class Consumer(Enum):
    """What a rewritten graph is handed to."""

    MODULE = "an optimized module, which runs it as it is"
    PROGRAM = "an exported program, which runs it as it is too, and must be able to save it"
    INDUCTOR = "Inductor, which calls our kernels, and generates code for what lies between them"
    OTHER = "an exporter or another backend, which sees standard operators and expects whole convolutions"

    @property
    def is_eager(self) -> bool:
        return self in (Consumer.MODULE, Consumer.PROGRAM)


def costs_for(device: str, consumer: Consumer) -> RuntimeCosts:
    """The runtime costs for a device and a consumer.

    On a GPU, torch adds a convolution's bias in a kernel of its own, except in cuDNN's fused call.
    """
    is_gpu = device == "cuda"
    return replace(
        EAGER,
        separate_conv_bias=is_gpu and consumer is not Consumer.OTHER,
        fuses_conv_bias=is_gpu and consumer.is_eager,
        packs_conv_weights=device == "cpu" and consumer is Consumer.MODULE,
        has_channels_last=consumer is not Consumer.OTHER,
    )


@dataclass(frozen=True)
class TorchTarget(Target):
    format: ModelFormat = ATEN
    runtime: RuntimeCosts = EAGER
    graph: fx.Graph | None = None
    """The graph that is being compiled."""

    def support(self, node: Node, dtype: str) -> TypeSupport:
        return write_types.support(node, self._shared_views)

    @cached_property
    def _shared_views(self) -> set[fx.Node]:
        return set() if self.graph is None else write_types.views_among_results(self.graph)
