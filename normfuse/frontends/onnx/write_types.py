"""Which ONNX operators take a 16-bit type."""

import onnx
import onnx_ir as ir

from normfuse.frontends.onnx import runtime_kernels
from normfuse.frontends.onnx.editing import is_read
from normfuse.passes.ir import ops
from normfuse.passes.ir.graph import Node
from normfuse.passes.operators import norm_form
from normfuse.passes.remarks import Float32Reason
from normfuse.passes.target import Target, TypeSupport

_BFLOAT16_ARITHMETIC = 13
"""The first opset that has it."""


def support(node: Node, dtype: str, target: Target) -> TypeSupport:
    """How far a node's ONNX operator supports `dtype`.

    Float32 means that another tool casts it to float16.
    """
    if isinstance(node.op, ops.Body):
        return TypeSupport(Float32Reason.BODY)
    operator, since = (node.operator, 0) if node.origin is not None else _new_operator(node, dtype, target)
    if operator in runtime_kernels.ROUND_STATISTICS:
        # The epsilon of a mean-variance norm is no attribute.
        return TypeSupport(Float32Reason.STATISTICS, scales=operator == "LpNormalization")
    fixed = [] if node.origin is None else _fixed_inputs(node, dtype, target.opset)
    if fixed is None or target.opset < since or not runtime_kernels.has_kernel(operator, node, dtype):
        return TypeSupport(Float32Reason.UNSUPPORTED)
    origins = [
        value for index in fixed for value in node.origin.inputs[index : index + 1] if value is not None
    ]
    return TypeSupport(
        float32_operands=[value for value in node.operands if value.origin in origins],
        rounds_statistics=runtime_kernels.rounds_variance(operator, node),
    )


def _new_operator(node: Node, dtype: str, target: Target) -> tuple[str, int]:
    """What a node that a pass made is written as, and the first opset in which that takes the type."""
    if not isinstance(node.op, ops.Norm | ops.BatchNorm):
        return "Mul", _BFLOAT16_ARITHMETIC if dtype == "bfloat16" else 0
    is_norm = isinstance(node.op, ops.Norm)
    operator = target.format.norms[norm_form(node, target)] if is_norm else target.format.batch_norm
    return operator.name, operator.first_opset(dtype)


def _fixed_inputs(node: Node, dtype: str, opset: int) -> list[int] | None:
    """The positions of the inputs that are float32 beside data of `dtype`. None if it takes no such data."""
    origin: ir.Node = node.origin
    used = [index for index, value in enumerate(origin.outputs) if is_read(value)]
    always = runtime_kernels.FLOAT32_INPUTS.get(node.operator, ())
    if node.operator in runtime_kernels.OWN_OPERATORS:
        gives_statistics = "Norm" in node.operator and (1 in used or 2 in used)
        return None if gives_statistics else list(always)
    if isinstance(node.op, ops.Dequantize):  # Its result has the type of its scales, unless it names one.
        return [] if opset >= 19 and not origin.attributes.get_int("output_dtype") else None
    if origin.domain or "uantize" in origin.op_type or not onnx.defs.has(origin.op_type, opset):
        return None
    schema = onnx.defs.get_schema(origin.op_type, opset)
    allowed = {each.type_param_str: each.allowed_type_strs for each in schema.type_constraints}
    wanted = f"tensor({dtype.replace('float32', 'float')})"
    taken = [schema.inputs[min(i, len(schema.inputs) - 1)].type_str for i in range(len(origin.inputs))]
    fixed = [index for index, name in enumerate(taken) if wanted not in allowed.get(name, [name])]
    fixed += always
    converted = {name for index, name in enumerate(taken) if index not in fixed and origin.inputs[index]}
    for index in used:
        name = schema.outputs[min(index, len(schema.outputs) - 1)].type_str
        types = allowed.get(name, [name])
        may_be_float = any("float" in each for each in types)
        if may_be_float and name not in converted and not (node.operator[:4] == "Cast" and wanted in types):
            return None
    takes_floats = any(value.is_float and value.origin is origin.inputs[0] for value in node.operands)
    return None if 0 in fixed and takes_floats else fixed
