"""What ONNX Runtime's kernels do with float16 and bfloat16, beyond what the operators' schemas say.

These are facts of version 1.32, from its sources and from the kernel classes in its CUDA provider.
"""

from normfuse.passes.ir.graph import Node


def _names(text: str, domain: str = "") -> frozenset[str]:
    return frozenset(f"{domain}{name}" for name in text.split())


OWN_OPERATORS = _names("SimplifiedLayerNormalization") | _names(
    """Attention BiasGelu FastGelu FusedMatMul Gelu GroupQueryAttention MatMulNBits MultiHeadAttention
    QuickGelu RotaryEmbedding SkipLayerNormalization SkipSimplifiedLayerNormalization""",
    "com.microsoft.",
)
"""The runtime's own operators that take float16. The `onnx` package has no schema for them."""

FLOAT32_INPUTS = {"Resize": (1,), "Dropout": (1,), "com.microsoft.GroupQueryAttention": (12, 13)}
"""Inputs that stay float32: a region of interest, a ratio, and the scales of a quantized cache."""

ROUND_STATISTICS = _names("LpNormalization MeanVarianceNormalization LRN")
"""Operators that are not known to take their statistics in float32."""

_NO_FLOAT16 = _names("GridSample")
"""The CUDA provider has these in float32 only, so in float16 they would run on the CPU."""

_BFLOAT16 = _names(
    """Abs Add ArgMax ArgMin Attention AveragePool Cast CastLike Compress Concat Conv Cos DeformConv Div
    Dropout Erf Exp Expand Flatten Gather GatherElements GatherND Gelu Gemm HardSigmoid HardSwish Identity
    LayerNormalization MatMul Max Min Mul Neg Pad RMSNormalization ReduceMean ReduceSum Relu Reshape
    ReverseSequence RoiAlign RotaryEmbedding ScatterElements ScatterND Sigmoid Sign Sin Slice Softmax Softplus
    Softsign Split Sqrt Squeeze Sub Sum Tanh Transpose Trilu Unsqueeze Where"""
)
"""The CUDA provider's bfloat16 kernels. For any other operator, no provider would load the model."""


def has_kernel(operator: str, node: Node, dtype: str) -> bool:
    """Whether a node runs in a 16-bit type, if it is written as `operator` and the schema allows that."""
    if (
        operator in ("ScatterElements", "ScatterND")
        and node.origin.attributes.get_string("reduction", "none") != "none"
    ):
        return False  # The CPU provider loads it, and fails at the first run.
    return operator in _BFLOAT16 if dtype == "bfloat16" else operator not in _NO_FLOAT16


def rounds_variance(operator: str, node: Node) -> bool:
    """True for an instance norm whose batch may exceed one.

    The CUDA provider then adds its variance and epsilon in float16.
    """
    return operator == "InstanceNormalization" and (node.x.shape or ())[:1] != (1,)
