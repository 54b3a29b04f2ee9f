"""How scale crosses each ONNX operator, and which of them take a narrow float type."""

from collections.abc import Callable, Iterator, Mapping

import numpy as np
import onnx
import onnx_ir as ir

from normfuse.frontends.onnx.read import branches_of, subgraphs
from normfuse.frontends.onnx.read_node import OnnxNode, in_training_mode
from normfuse.passes.ir.graph import Graph, Node, Value
from normfuse.passes.precision import laws
from normfuse.passes.precision.laws import Factor, Law, Role, Slot
from normfuse.passes.precision.operations import Operation, WideReason

_LAYERS = ("MatMul", "Gemm", "Einsum", "Conv", "ConvTranspose", "Attention", "LSTM", "GRU", "RNN")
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


def operations_of(model: ir.Model, graph: Graph, dtype: str) -> Iterator[Operation]:
    """`dtype` is the type that they are to take."""
    for node in graph.original:
        if node.operator not in ("Shape", "Size"):
            yield _operation(model, node, graph.values, dtype)


def opened_branches(node: ir.Node) -> list[ir.Graph]:
    """Those that are converted like the main graph. Others only move values, and would gain nothing."""
    return [branch for branch in branches_of(node) if _holds_layers(branch)]


def _holds_layers(graph: ir.Graph) -> bool:
    return any(node.op_type in _LAYERS for node in graph.all_nodes())


def _operation(model: ir.Model, node: Node, values: Mapping[ir.Value, Value], dtype: str) -> Operation:
    host = node.host
    call = OnnxNode(host, model.opset_imports.get("", 1), [values.get(each) for each in host.inputs], {})
    outputs = [values.get(each) if call.is_used(index) else None for index, each in enumerate(host.outputs)]
    inputs = call.inputs[:1] if node.operator == "CastLike" else call.inputs
    operands: dict[Slot, Value] = {index: value for index, value in enumerate(inputs) if value}
    if subgraphs(host) or host.op_identifier() in model.functions:
        # A value that a body reads from outside is its own slot.
        operands |= {value.host: value for value in node.operands[len(operands) :]}
        hides_layers = not branches_of(host) and any(map(_holds_layers, subgraphs(host)))
        role = Role.MATMUL if hides_layers else Role.OTHER
        return Operation.of(node, Law(role), operands, outputs, obstacle=WideReason.BODY)
    stated = _LAWS.get(node.operator, Law())
    law = stated(call) if callable(stated) else stated
    if law.role is Role.NORM and any(value for i, value in enumerate(outputs) if i and i not in law.passed):
        law = Law(Role.NORM)
    fixed = _fixed_inputs(call, dtype)
    unknown = any(value and value.dtype is None for value in (*inputs, *outputs))
    obstacle = WideReason.UNSUPPORTED if fixed is None or unknown else None
    return Operation.of(
        node,
        Law(law.role) if unknown else law,
        operands,
        outputs,
        fixed=fixed or (),
        epsilon=call.attribute("epsilon", 1e-12 if "Skip" in node.operator else float(np.float32(1e-5))),
        obstacle=WideReason.STATISTICS if node.operator in _NO_STASH_TYPE else obstacle,
    )


def _fixed_inputs(call: OnnxNode, dtype: str) -> list[int] | None:
    """Those that are float32 beside data of `dtype`. None if the operator does not take such data."""
    node = call.node
    if call.operator in _WITHOUT_SCHEMA:
        gives_statistics = "Norm" in call.operator and (call.is_used(1) or call.is_used(2))
        return [] if dtype != "bfloat16" and not gives_statistics else None
    if node.domain or "uantize" in node.op_type or not onnx.defs.has(node.op_type, call.opset):
        return None
    schema = onnx.defs.get_schema(node.op_type, call.opset)
    allowed = {each.type_param_str: each.allowed_type_strs for each in schema.type_constraints}
    wanted = f"tensor({dtype.replace('float32', 'float')})"
    taken = [schema.inputs[min(i, len(schema.inputs) - 1)].type_str for i in range(len(node.inputs))]
    fixed = [index for index, name in enumerate(taken) if wanted not in allowed.get(name, [name])]
    fixed += {"Resize": [1], "Dropout": [1]}.get(call.operator, [])
    converted = {name for index, name in enumerate(taken) if index not in fixed and call.input(index)}
    for index in filter(call.is_used, range(len(node.outputs))):
        name = schema.outputs[min(index, len(schema.outputs) - 1)].type_str
        types = allowed.get(name, [name])
        may_be_float = any("float" in each for each in types)
        if may_be_float and name not in converted and not (call.operator[:4] == "Cast" and wanted in types):
            return None
    return None if 0 in fixed and call.x.is_float else fixed


def _all(role: Role) -> Callable[[OnnxNode], Law]:
    return lambda call: laws.tied(role, *range(len(call.inputs)))


def _cast(call: OnnxNode) -> Law:
    like = call.input(1)
    keeps = like.dtype == "float32" if like else call.attribute("to") == ir.DataType.FLOAT
    return laws.tied(Role.MOVE, 0) if keeps else Law()


def _matmul(call: OnnxNode) -> Law:
    """Rotary embeddings multiply positions by frequencies as a column times a row, which is no layer."""
    return laws.product(Role.OTHER if (call.x.shape or ())[-1:] == (1,) else Role.MATMUL, 0, 1)


def _einsum(call: OnnxNode) -> Law:
    return laws.einsum(call.attribute("equation"), *range(len(call.inputs)))


def _clip(call: OnnxNode) -> Law:
    return laws.tied(Role.FLOOR, 0, 1, 2) if call.opset >= 11 else Law()


def _pad(call: OnnxNode) -> Law:
    return Law() if call.attribute("value") else laws.tied(Role.MOVE, 0, 2)


def _resize(call: OnnxNode) -> Law:
    return Law() if call.attribute("extrapolation_value") else laws.tied(Role.OTHER, 0)


def _batch_norm(call: OnnxNode) -> Law:
    if in_training_mode(call):
        return Law(Role.NORM)
    return laws.batch_norm(x=0, gain=1, bias=2, mean=3, variance=4)


def _attention(call: OnnxNode) -> Law:
    has_cache = call.input(4) or any(map(call.is_used, (1, 2, 3)))
    return Law(Role.MATMUL, () if has_cache else (Factor((2,)),), logits=() if call.is_used(3) else (3,))


def _each(names: str, law: Law | Callable[[OnnxNode], Law]) -> dict[str, Law | Callable[[OnnxNode], Law]]:
    return dict.fromkeys(names.split(), law)


_LAWS: dict[str, Law | Callable[[OnnxNode], Law]] = {
    **_each(
        """Identity Reshape Flatten Squeeze Unsqueeze Transpose Expand Tile Slice Split GatherElements
        GatherND Compress Trilu DepthToSpace SpaceToDepth ReverseSequence CenterCropPad Dropout""",
        laws.tied(Role.MOVE, 0),
    ),
    **_each("Cast CastLike", _cast),
    "Concat": _all(Role.MOVE),
    "Where": laws.tied(Role.MOVE, 1, 2),
    "Pad": _pad,
    **_each(
        "ScatterND ScatterElements",
        lambda call: Law() if call.attribute("reduction") == "mul" else laws.tied(Role.OTHER, 0, 2),
    ),
    "Gather": lambda call: laws.tied(Role.LOOKUP if call.x.is_constant else Role.MOVE, 0),
    **_each("Add Sub Sum Mean", _all(Role.SUM)),
    "Max": _all(Role.FLOOR),
    "Min": _all(Role.OTHER),
    "Clip": _clip,
    **_each(
        "Neg Abs Relu LeakyRelu PRelu MaxPool AveragePool CumSum TopK GridSample RotaryEmbedding",
        laws.tied(Role.OTHER, 0),
    ),
    **_each("Resize Upsample", _resize),
    **_each(
        "ReduceMean ReduceSum ReduceMax ReduceMin ReduceL1 ReduceL2 GlobalAveragePool GlobalMaxPool",
        laws.tied(Role.REDUCTION, 0),
    ),
    "ReduceSumSquare": laws.power(0, 2, Role.REDUCTION),
    "Mul": laws.product(Role.OTHER, 0, 1),
    "Div": laws.quotient(0, 1),
    "Sqrt": laws.power(0, 0.5),
    "Reciprocal": laws.power(0, -1),
    "Pow": lambda call: laws.power(0, exponent.scalar() if (exponent := call.input(1)) else None),
    **_each("Equal Less LessOrEqual Greater GreaterOrEqual", laws.comparison(0, 1)),
    **_each("ArgMax ArgMin Sign IsNaN IsInf NonZero", laws.comparison(0)),
    "MatMul": _matmul,
    "Einsum": _einsum,
    **_each(
        "Gemm Conv ConvTranspose com.microsoft.FusedMatMul", laws.product(Role.MATMUL, 0, 1, addends=(2,))
    ),
    "Attention": _attention,
    **_each(
        """LSTM GRU RNN DeformConv com.microsoft.Attention com.microsoft.MultiHeadAttention
        com.microsoft.GroupQueryAttention""",
        Law(Role.MATMUL),
    ),
    "Softmax": Law(logits=(0,)),
    **_each(
        """LayerNormalization RMSNormalization SimplifiedLayerNormalization InstanceNormalization
        GroupNormalization""",
        laws.norm((0,), gain=1, bias=2),
    ),
    "com.microsoft.SkipLayerNormalization": laws.norm((0, 1, 4), gain=2, bias=3, passed=(3,)),
    "com.microsoft.SkipSimplifiedLayerNormalization": laws.norm((0, 1, 3), gain=2, bias=None, passed=(3,)),
    "LpNormalization": Law(Role.NORM, (Factor((0,), 0),)),
    "BatchNormalization": _batch_norm,
}
