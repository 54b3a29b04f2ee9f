"""The ONNX operators that no fold crosses, as far as rescaling and conversion have to know them."""

from normfuse.frontends.lifted import Lifted, data_first, each_of, einsum
from normfuse.frontends.onnx.read_node import OnnxNode
from normfuse.frontends.onnx.read_ops import Lifting
from normfuse.passes.ir import ops
from normfuse.passes.remarks import Reason


def _of(kind: type[ops.OverData], *positions: int) -> Lifting:
    """A lifting to `kind` whose data operands are the inputs at these positions, by default all."""

    def lift(call: OnnxNode) -> Lifted:
        data = list(filter(None, map(call.input, positions or range(len(call.inputs)))))
        return data_first(kind(data=len(data)), data, call.inputs)

    return lift


def _unless(attribute: str, lifting: Lifting) -> Lifting:
    """Apply `lifting` only if the node lacks this attribute, a number that would have to be rescaled too."""
    return lambda call: None if call.attribute(attribute) else lifting(call)


def _scatter(call: OnnxNode) -> ops.Op | Lifted | None:
    reduction = call.attribute("reduction", "none")
    kind = {"none": ops.Select, "add": ops.Accumulate, "mul": None}.get(reduction, ops.Homogeneous)
    return _of(kind, 0, 2)(call) if kind else None


def _attention(call: OnnxNode) -> Lifted:
    has_cache = bool(call.input(4)) or any(map(call.is_used, (1, 2, 3)))
    mask = None if call.is_used(3) else call.input(3)  # That output may show the scores with the mask.
    return data_first(ops.Attention(keeps_values=has_cache), [*call.inputs[:3], mask], call.inputs)


def _runtime_attention(mask: int) -> Lifting:
    """A lifting for ONNX Runtime's attention operators, whose mask is the input at `mask`.

    They may project or pack their queries, keys and values.
    """
    op = ops.Attention(keeps_values=True)
    return lambda call: data_first(op, [call.x, None, None, call.input(mask)], call.inputs)


def _packed_layer(call: OnnxNode) -> Lifted:
    """Lift a MatMulNBits as a product with its scales, unless it has float zero points."""
    zero_points = call.input(3)
    op = ops.OtherLayer() if zero_points and zero_points.is_float else ops.MatMul()
    return data_first(op, [call.x, call.input(2)], call.inputs)


OPAQUE: dict[str, Lifting] = {
    **each_of(
        """Squeeze Transpose Tile Slice Split GatherElements GatherND Compress Trilu DepthToSpace SpaceToDepth
        ReverseSequence CenterCropPad Dropout""",
        _of(ops.Select, 0),
    ),
    "Concat": _of(ops.Select),
    "Where": _of(ops.Select, 1, 2),
    "Pad": _unless("value", _of(ops.Select, 0, 2)),
    "Gather": lambda call: ops.Gather(axis=call.axis(0) if call.x.shape else None),
    **each_of("ScatterND ScatterElements", _scatter),
    **each_of("Max Min", _of(ops.Homogeneous)),
    "Clip": lambda call: _of(ops.Homogeneous)(call) if call.opset >= 11 else None,
    **each_of(
        """MaxPool AveragePool GlobalAveragePool GlobalMaxPool TopK RotaryEmbedding ReduceMean
        ReduceMax ReduceMin ReduceL2""",
        _of(ops.Homogeneous, 0),
    ),
    **each_of("Resize Upsample", _unless("extrapolation_value", _of(ops.Homogeneous, 0))),
    **each_of("GridSample RoiAlign", _of(ops.Interpolate, 0)),
    **each_of("Cos Tan", lambda _: ops.Periodic()),
    **each_of("Floor Ceil Round Mod", lambda _: ops.Round()),
    "com.microsoft.MatMulNBits": _packed_layer,
    **each_of("CumSum ReduceSum ReduceL1", _of(ops.Accumulate, 0)),
    **each_of("Equal Less LessOrEqual Greater GreaterOrEqual", _of(ops.Compare)),
    **each_of("ArgMax ArgMin Sign IsNaN IsInf NonZero", _of(ops.Compare, 0)),
    "MatMul": lambda call: ops.MatMul(has_sums=(call.x.shape or ())[-1:] != (1,), is_plain=True),
    "Einsum": lambda call: einsum(call.attribute("equation"), len(call.inputs)),
    **each_of("Gemm Conv ConvTranspose com.microsoft.FusedMatMul", lambda _: ops.MatMul()),
    "Softmax": lambda _: ops.Softmax(Reason.NONLINEAR),
    "Attention": _attention,
    **each_of("com.microsoft.Attention com.microsoft.MultiHeadAttention", _runtime_attention(mask=5)),
    "com.microsoft.GroupQueryAttention": _runtime_attention(mask=10),
    **each_of("LSTM GRU RNN DeformConv", lambda _: ops.OtherLayer()),
}
