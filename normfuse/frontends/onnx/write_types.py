"""Which ONNX operators take a narrow float type."""

import onnx
import onnx_ir as ir

from normfuse.frontends.onnx.editing import is_read
from normfuse.passes.ir import ops
from normfuse.passes.ir.graph import Node
from normfuse.passes.operators import norm_form
from normfuse.passes.remarks import WideReason
from normfuse.passes.target import Target, TypeSupport

_NO_STASH_TYPE = ("LpNormalization", "MeanVarianceNormalization", "LRN")
"""Nothing says that these take their statistics in float32."""
_WITHOUT_SCHEMA = frozenset(
    [
        "SimplifiedLayerNormalization",
        *(
            f"com.microsoft.{name}"
            for name in """Attention BiasGelu FastGelu FusedMatMul Gelu GroupQueryAttention MultiHeadAttention
            QuickGelu RotaryEmbedding SkipLayerNormalization SkipSimplifiedLayerNormalization""".split()  # noqa: SIM905
        ),
    ]
)
"""ONNX Runtime's own operators, which take float16 wherever they take float32."""
_BFLOAT16_ARITHMETIC = 13
"""The first opset that has it."""


def support(node: Node, dtype: str, target: Target) -> TypeSupport:
    if node.host is None:
        return TypeSupport(
            None if target.opset >= _first_opset(node, dtype, target) else WideReason.UNSUPPORTED
        )
    if isinstance(node.op, ops.Body):
        return TypeSupport(WideReason.BODY)
    if node.operator in _NO_STASH_TYPE:
        # The epsilon of a mean-variance norm is no attribute.
        return TypeSupport(WideReason.STATISTICS, scales=node.operator == "LpNormalization")
    if (fixed := _fixed_inputs(node, dtype, target.opset)) is None:
        return TypeSupport(WideReason.UNSUPPORTED)
    hosts = [value for index, value in enumerate(node.host.inputs) if index in fixed and value is not None]
    return TypeSupport(float32_operands=[value for value in node.operands if value.host in hosts])


def _first_opset(node: Node, dtype: str, target: Target) -> int:
    """The first opset in which a node that a pass made takes the type."""
    if isinstance(node.op, ops.Norm):
        return target.format.norms[norm_form(node, target)].first_opset(dtype)
    if isinstance(node.op, ops.BatchNorm):
        return target.format.batch_norm.first_opset(dtype)
    return _BFLOAT16_ARITHMETIC if dtype == "bfloat16" else 0


def _fixed_inputs(node: Node, dtype: str, opset: int) -> list[int] | None:
    """The positions of the inputs that are float32 beside data of `dtype`. None if it takes no such data."""
    host: ir.Node = node.host
    used = [index for index, value in enumerate(host.outputs) if is_read(value)]
    if node.operator in _WITHOUT_SCHEMA:
        gives_statistics = "Norm" in node.operator and (1 in used or 2 in used)
        return [] if dtype != "bfloat16" and not gives_statistics else None
    if host.domain or "uantize" in host.op_type or not onnx.defs.has(host.op_type, opset):
        return None
    schema = onnx.defs.get_schema(host.op_type, opset)
    allowed = {each.type_param_str: each.allowed_type_strs for each in schema.type_constraints}
    wanted = f"tensor({dtype.replace('float32', 'float')})"
    taken = [schema.inputs[min(i, len(schema.inputs) - 1)].type_str for i in range(len(host.inputs))]
    fixed = [index for index, name in enumerate(taken) if wanted not in allowed.get(name, [name])]
    fixed += {"Resize": [1], "Dropout": [1]}.get(node.operator, [])
    converted = {name for index, name in enumerate(taken) if index not in fixed and host.inputs[index]}
    for index in used:
        name = schema.outputs[min(index, len(schema.outputs) - 1)].type_str
        types = allowed.get(name, [name])
        may_be_float = any("float" in each for each in types)
        if may_be_float and name not in converted and not (node.operator[:4] == "Cast" and wanted in types):
            return None
    takes_floats = any(value.is_float and value.host is host.inputs[0] for value in node.operands)
    return None if 0 in fixed and takes_floats else fixed
