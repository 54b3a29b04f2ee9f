"""The standard operators that a torch graph may be given, and what eager torch runs fast."""

from dataclasses import dataclass

from normfuse.passes.target import ModelFormat, RuntimeCosts, StandardOperator, Target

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
EAGER = RuntimeCosts(slow_rms_gain=True, slow_without={"layer": ("gain", "bias")})


@dataclass(frozen=True)
class TorchTarget(Target):
    format: ModelFormat = ATEN
    runtime: RuntimeCosts = EAGER
