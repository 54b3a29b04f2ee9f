"""The standard operators that an ONNX model may be given, and what ONNX Runtime runs fast."""

from dataclasses import dataclass

from normfuse.frontends.onnx import write_types
from normfuse.passes.ir.graph import Node
from normfuse.passes.target import ModelFormat, RuntimeCosts, StandardOperator, Target, TypeSupport

ONNX = ModelFormat(
    "ONNX",
    norms={
        "layer": StandardOperator("LayerNormalization", requires=("weight",), since=17),
        "rms": StandardOperator("RMSNormalization", requires=("weight",), takes_bias=False, since=23),
        "instance": StandardOperator(
            "InstanceNormalization", requires=("weight", "bias"), since=6, bfloat16_since=22
        ),
        "group": StandardOperator("GroupNormalization", requires=("weight", "bias"), since=21),
    },
    batch_norm=StandardOperator("BatchNormalization", since=7, bfloat16_since=14),
    has_float64_norms=False,
    batched_matmul="MatMul",
)
ONNX_RUNTIME = RuntimeCosts(
    fast_group_norm=False,
    fast_between_transposes=True,
    transposes_copy=True,
    widens_float16_chains=True,
    free_identity=True,
    free_zero_padding=True,
)


@dataclass(frozen=True)
class OnnxTarget(Target):
    format: ModelFormat = ONNX
    runtime: RuntimeCosts = ONNX_RUNTIME

    def support(self, node: Node, dtype: str) -> TypeSupport:
        return write_types.support(node, dtype, self)
