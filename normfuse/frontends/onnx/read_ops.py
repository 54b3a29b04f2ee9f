"""Lifting ONNX operators into the IR. A lifting that returns None leaves its node opaque."""

from collections.abc import Callable
from typing import Any

import numpy as np

from normfuse.frontends.lifted import Lifted, clamp, gather, padding
from normfuse.frontends.onnx.read_node import OnnxNode, positions
from normfuse.passes.ir import ops
from normfuse.passes.ir.graph import Value, constant
from normfuse.passes.ir.shapes import spans, static
from normfuse.passes.remarks import Reason
from normfuse.passes.spec import PadMode

Lifting = Callable[[OnnxNode], ops.Op | Lifted | None]


def _conv(call: OnnxNode) -> Lifted | None:
    weight = call.input(1)
    if weight is None or not (shape := static(weight.shape)):
        return None
    kernel, ones = shape[2:], [1] * (len(shape) - 2)
    strides, dilations = (tuple(call.attribute(name, ones)) for name in ("strides", "dilations"))
    pads = _pads(call, kernel, strides, dilations)
    op = ops.Conv(strides, dilations, pads, call.attribute("group", 1), call.operator == "ConvTranspose")
    return Lifted(op, (call.x, weight, call.input(2)))


def _pads(call: OnnxNode, kernel: Any, strides: Any, dilations: Any) -> tuple[tuple[int, int], ...] | None:
    mode, rank = call.attribute("auto_pad", "NOTSET"), len(kernel)
    if not mode.startswith("SAME"):
        pads = call.attribute("pads", [0] * 2 * rank)
        return tuple(zip(pads[:rank], pads[rank:], strict=True))
    found = []
    for size, taps, stride, dilation in zip(call.x.dims[2:], kernel, strides, dilations, strict=True):
        if stride > 1 and taps > 1 and not isinstance(size, int):
            return None
        last_step = (size - 1) % stride if isinstance(size, int) else stride - 1
        # ONNX Runtime halves a negative total as well, and starts the taps that far inside.
        if (total := dilation * (taps - 1) - last_step) < -1:
            return None
        total = max(total, 0)
        before = total // 2 if mode == "SAME_UPPER" else total - total // 2
        found.append((before, total - before))
    return tuple(found)


def _squeeze(call: OnnxNode) -> ops.Op | None:
    """Lift a Squeeze, unless it names no axes and has dynamic sizes, so that its rank is unknown."""
    names_axes = call.input(1) or call.attribute("axes")
    return ops.Reshape() if names_axes or static(call.x.shape) else None


def _scaled(value: Value | None, factor: float) -> Value | None:
    if value is None or factor == 1:
        return value
    return Value(value.name, value.dtype, value.shape, lambda: value.array() * factor, source=value)


def _gemm(call: OnnxNode) -> Lifted | None:
    weight, bias = call.input(1), call.input(2)
    alpha, beta = call.attribute("alpha", 1.0), call.attribute("beta", 1.0)
    is_left = weight and call.x.is_constant and not weight.is_constant
    factors = (call.x if is_left else weight, alpha), (bias, beta)
    if any(value and factor != 1 and not value.is_constant for value, factor in factors):
        return None
    if is_left:
        reads_axis = -1 if call.attribute("transB") else -2
        op = ops.Dense(inputs_first=bool(call.attribute("transA")), reads_axis=reads_axis, writes_axis=-2)
        return Lifted(op, (weight, _scaled(call.x, alpha), _scaled(bias, beta)))
    op = ops.Dense(
        inputs_first=not call.attribute("transB"), reads_axis=-2 if call.attribute("transA") else -1
    )
    return Lifted(op, (call.x, _scaled(weight, alpha), _scaled(bias, beta)))


def _matmul(call: OnnxNode) -> Lifted | None:
    x, weight, op = call.x, call.input(1), ops.Dense(inputs_first=True)
    if weight and x.is_constant and not weight.is_constant:
        x, weight, op = weight, x, ops.Dense(reads_axis=-2, writes_axis=-2)
        if len(x.shape or ()) < 2:
            return None
    is_layer = weight and weight.shape and len(weight.shape) == 2 and weight.is_float
    return Lifted(op, (x, weight, None)) if is_layer else None


def _linear_model(call: OnnxNode) -> Lifted | None:
    features, coefficients = call.x.dims[-1], np.array(call.attribute("coefficients"))
    if call.x.dtype != "float32" or not isinstance(features, int) or coefficients.size % features:
        return None
    weight = constant(f"{call.node.name}.weight", coefficients.reshape(-1, features), "float32")
    bias = constant(f"{call.node.name}.bias", np.array(call.attribute("intercepts", [0.0])), "float32")
    return Lifted(ops.Dense(has_postprocessing=True), (call.x, weight, bias))


def _arithmetic(op: ops.Op) -> Lifting:
    """A lifting to `op` for floats, except with the `axis` attribute by which opsets before 7 broadcast."""
    return lambda call: op if call.attribute("axis") is None and call.x.is_float else None


def _power(call: OnnxNode) -> Lifted | None:
    exponent = call.input(1)
    number = exponent.scalar() if exponent and call.outputs[0].shape == call.x.shape else None
    return None if number is None else Lifted(ops.Product((number,)), (call.x,))


def _bound(function: str) -> Lifting:
    def lift(call: OnnxNode) -> Lifted | None:
        for x, bound in (call.inputs, call.inputs[::-1]) if len(call.inputs) == 2 else ():
            if x and bound and x.shape == call.outputs[0].shape and (number := bound.scalar()) is not None:
                return Lifted(ops.Function(function, (number,)), (x,))
        return None

    return lift


def _clip(call: OnnxNode) -> ops.Op | Lifted:
    low, high = (
        value.scalar() if (value := call.input(index)) else call.attribute(name, default)
        for index, name, default in ((1, "min", -np.inf), (2, "max", np.inf))
    )
    return clamp(call.x, low, high)


def _activation(function: str, **defaults: float) -> Lifting:
    """A lifting to `function`, whose parameters are the attributes named in `defaults`."""
    return lambda call: ops.Function(function, tuple(call.attribute(*item) for item in defaults.items()))


def _swish(default: float) -> Lifting:
    return lambda call: (
        ops.Function("silu")
        if (alpha := call.attribute("alpha", default)) == 1
        else ops.Function("swish", (alpha,))
    )


def _cast(call: OnnxNode) -> ops.Op | Lifted | None:
    if call.operator == "CastLike" and call.x.is_constant:
        return ops.ShapeOf()
    if call.x.dtype == call.outputs[0].dtype:
        return ops.Reshape()
    return ops.Cast()


def _reduce(statistic: Any) -> Lifting:
    def lift(call: OnnxNode) -> ops.Op | None:
        if not call.x.shape:
            return ops.Reduce((statistic,), ()) if call.x.shape is None else None
        axes = call.numbers(1, "axes", [])
        if axes is None or (not axes and call.attribute("noop_with_empty_axes")):
            return None
        return ops.Reduce(
            (statistic,), tuple(sorted({axis % call.rank for axis in axes or range(call.rank)}))
        )

    return lift


def _spatial(call: OnnxNode) -> tuple[int, ...]:
    return tuple(range(2, call.rank))


def _average_pool(call: OnnxNode) -> ops.Op:
    padded = any(call.attribute("pads", ())) or call.attribute("auto_pad", "").startswith("SAME")
    # With `ceil_mode`, runtimes disagree on whether a window's overhang counts as padding.
    counts_zeros = call.attribute("count_include_pad") and (padded or call.attribute("ceil_mode"))
    return ops.Pool(_spatial(call), "zeros" if counts_zeros else "average")


def _pad(call: OnnxNode) -> ops.Op | None:
    pads, axes = call.numbers(1, "pads"), call.numbers(3, default=range(call.rank))
    if pads is None or axes is None:
        return None
    mode = call.attribute("mode", "constant")
    fill = value.scalar() if (value := call.input(2)) else call.attribute("value", 0.0)
    if mode == "constant" and fill != 0 and max(pads, default=0) > 0:
        return None
    amounts = {axis % call.rank: tuple(pads[index :: len(axes)]) for index, axis in enumerate(axes)}
    return padding([amounts.get(axis, (0, 0)) for axis in range(call.rank)], _PAD_MODES.get(mode))


def _resize(call: OnnxNode) -> ops.Op | None:
    new = call.outputs[0].shape
    if new is None or call.attribute("coordinate_transformation_mode") == "tf_crop_and_resize":
        return None
    axes = {axis for axis in range(call.rank) if new[axis] != call.x.dims[axis]}
    # A scale near 1 can leave a size as it is and still move the samples.
    index = 2 if call.opset > 10 else 1
    if (scales := call.numbers(index, "scales", [])) is None:
        return None
    scaled = zip(call.attribute("axes", range(call.rank)), scales, strict=False)
    axes |= {axis % call.rank for axis, scale in scaled if scale != 1}
    return ops.Pool(tuple(axes), "average")


def _slice(call: OnnxNode) -> ops.Op | None:
    if (cuts := call.slices()) is None:
        return None
    (axis, cut), *others = cuts.items()
    if others or cut is None or not isinstance(size := call.x.dims[axis], int):
        return ops.Pool(tuple(cuts), "average", copies=True)
    return ops.Split(axis, (positions(cut, size),))


def _split(call: OnnxNode) -> ops.Op:
    axis = call.axis(0)
    sizes = static(value.dims[axis] if value.shape else call.x.dims[axis] for value in call.outputs)
    if sizes is None or sum(sizes) != call.x.dims[axis]:
        return ops.Split(axis, None)
    return ops.Split(axis, spans(sizes))


def _gather(call: OnnxNode) -> ops.Op | None:
    indices = call.input(1)
    if indices and indices.shape == () and not call.x.is_constant:
        position = indices.scalar()
        return ops.Reduce(("pick",), (call.axis(0),), picked=() if position is None else (int(position),))
    return gather(call.x, call.axis(0), indices) if indices else None


def _features(call: OnnxNode) -> ops.Op | None:
    """Lift scikit-learn's choice of columns.

    A vector is left opaque, since the operator makes it a matrix.
    """
    indices = call.input(1)
    return gather(call.x, call.rank - 1, indices) if indices and call.rank > 1 else None


def _pixel_shuffle(call: OnnxNode) -> ops.Op:
    into_space = call.operator == "DepthToSpace"
    return ops.PixelShuffle(call.attribute("blocksize"), into_space, call.attribute("mode") == "CRD")


def _dropout(call: OnnxNode) -> Lifted | None:
    training = call.numbers(2, default=[False]) != [False] or (
        call.opset < 7 and not call.attribute("is_test")
    )
    return (
        None if training or call.is_used(1) else Lifted(ops.Reshape(), tuple(call.inputs), (call.outputs[0],))
    )


def _max_pool(call: OnnxNode) -> Lifted | None:
    return None if call.is_used(1) else Lifted(ops.Pool(_spatial(call), "max"), (call.x,), (call.outputs[0],))


def _always(op: ops.Op) -> Lifting:
    return lambda _: op


_PAD_MODES: dict[str, PadMode] = {"constant": "zeros", "reflect": "reflect", "edge": "edge"}
_PLAIN_FUNCTIONS = "Relu Abs Sigmoid Erf Tanh Sin HardSwish Mish Softplus Softsign"

# These need nothing but the node; those below need the rank of its first input too.
SHAPELESS: dict[str, Lifting] = {
    "Add": _arithmetic(ops.Sum((1, 1))),
    "Sub": _arithmetic(ops.Sum((1, -1))),
    "Neg": _arithmetic(ops.Sum((-1,))),
    "Sum": lambda call: ops.Sum((1,) * len(call.inputs)),
    "Mean": lambda call: ops.Sum((1 / len(call.inputs),) * len(call.inputs)),
    "Mul": _arithmetic(ops.Product((1, 1))),
    "Div": _arithmetic(ops.Product((1, -1))),
    "Sqrt": _always(ops.Product((0.5,))),
    "Reciprocal": _always(ops.Product((-1,))),
    **{name: _activation(name.lower()) for name in _PLAIN_FUNCTIONS.split()},
    "LeakyRelu": _activation("leaky_relu", alpha=0.01),
    # Before opset 7 a slope ran along axis 1, whatever the rank.
    "PRelu": lambda call: ops.Function("leaky_relu" if call.opset >= 7 else "other"),
    "Elu": _activation("elu", alpha=1.0),
    "Celu": _activation("celu", alpha=1.0),
    "Selu": _activation("selu", alpha=1.67326319217681884765625, gamma=1.05070102214813232421875),
    "HardSigmoid": _activation("hardsigmoid", alpha=0.2, beta=0.5),
    "Swish": _swish(1.0),
    "com.microsoft.QuickGelu": _swish(1.702),
    "Gelu": lambda call: ops.Function("gelu_tanh" if call.attribute("approximate") == "tanh" else "gelu"),
    "com.microsoft.Gelu": _always(ops.Function("gelu")),
    "Clip": _clip,
    "Pow": _power,
    "Max": _bound("at_least"),
    "Min": _bound("at_most"),
    "ReduceMean": _reduce("mean"),
    "ReduceSum": _reduce("sum"),
    "ReduceMax": _reduce("max"),
    "ReduceL1": _reduce("absolute_sum"),
    "ReduceL2": _reduce("length"),
    "ReduceSumSquare": _reduce("sum_of_squares"),
    **dict.fromkeys(("Shape", "Size"), _always(ops.ShapeOf())),
    **dict.fromkeys(("Identity", "Reshape", "Flatten", "Unsqueeze"), _always(ops.Reshape())),
    "Squeeze": _squeeze,
    **dict.fromkeys(("Cast", "CastLike"), _cast),
    "Expand": _always(ops.Expand()),
    "Dropout": _dropout,
    "Gemm": _gemm,
    "MatMul": _matmul,
    **dict.fromkeys(("QLinearConv", "QLinearMatMul"), _always(ops.Opaque(Reason.QUANTIZED))),
}
RANKED: dict[str, Lifting] = {
    **dict.fromkeys(("Conv", "ConvTranspose"), _conv),
    **dict.fromkeys(("ai.onnx.ml.LinearClassifier", "ai.onnx.ml.LinearRegressor"), _linear_model),
    "GlobalAveragePool": lambda call: ops.Reduce(("mean",), _spatial(call)),
    "GlobalMaxPool": lambda call: ops.Reduce(("max",), _spatial(call)),
    "AveragePool": _average_pool,
    "MaxPool": _max_pool,
    "Pad": _pad,
    **dict.fromkeys(("Resize", "Upsample"), _resize),
    "Transpose": lambda call: ops.Transpose(tuple(call.attribute("perm", range(call.rank)[::-1]))),
    "Concat": lambda call: ops.Concat(call.axis(0)),
    "Split": _split,
    "Slice": _slice,
    "Gather": _gather,
    "ai.onnx.ml.ArrayFeatureExtractor": _features,
    **dict.fromkeys(("DepthToSpace", "SpaceToDepth"), _pixel_shuffle),
}
