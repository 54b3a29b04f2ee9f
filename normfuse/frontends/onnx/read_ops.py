"""ONNX operators in the passes' vocabulary. None means that a node is opaque."""

from collections.abc import Callable
from typing import Any

import numpy as np

from normfuse.frontends.lifted import Lifted, gather
from normfuse.frontends.onnx.read_node import OnnxNode, positions
from normfuse.passes.ir import ops
from normfuse.passes.ir.graph import Value, constant
from normfuse.passes.ir.shapes import spans, static
from normfuse.passes.remarks import Reason

Lifting = Callable[[OnnxNode], ops.Op | Lifted | None]


def _conv(site: OnnxNode) -> Lifted | None:
    weight = site.input(1)
    if weight is None or not (shape := static(weight.shape)):
        return None
    kernel, ones = shape[2:], [1] * (len(shape) - 2)
    strides, dilations = (tuple(site.attribute(name, ones)) for name in ("strides", "dilations"))
    pads = _pads(site, kernel, strides, dilations)
    op = ops.Conv(strides, dilations, pads, site.attribute("group", 1), site.operator == "ConvTranspose")
    return Lifted(op, (site.x, weight, site.input(2)))


def _pads(site: OnnxNode, kernel: Any, strides: Any, dilations: Any) -> tuple[tuple[int, int], ...] | None:
    mode, rank = site.attribute("auto_pad", "NOTSET"), len(kernel)
    if not mode.startswith("SAME"):
        pads = site.attribute("pads", [0] * 2 * rank)
        return tuple(zip(pads[:rank], pads[rank:], strict=True))
    found = []
    for size, taps, stride, dilation in zip(site.x.dims[2:], kernel, strides, dilations, strict=True):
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


def _squeeze(site: OnnxNode) -> ops.Op | None:
    """With no axes it drops whichever sizes turn out to be 1."""
    names_axes = site.input(1) or site.attribute("axes")
    return ops.Reshape() if names_axes or static(site.x.shape) else None


def _scaled(value: Value | None, factor: float) -> Value | None:
    if value is None or factor == 1:
        return value
    return Value(value.name, value.dtype, value.shape, lambda: value.array() * factor)


def _gemm(site: OnnxNode) -> Lifted | None:
    weight, bias = site.input(1), site.input(2)
    alpha, beta = site.attribute("alpha", 1.0), site.attribute("beta", 1.0)
    is_left = weight and site.x.is_constant and not weight.is_constant
    factors = (site.x if is_left else weight, alpha), (bias, beta)
    if any(value and factor != 1 and not value.is_constant for value, factor in factors):
        return None
    if is_left:
        reads_axis = -1 if site.attribute("transB") else -2
        op = ops.Dense(inputs_first=bool(site.attribute("transA")), reads_axis=reads_axis, writes_axis=-2)
        return Lifted(op, (weight, _scaled(site.x, alpha), _scaled(bias, beta)))
    op = ops.Dense(
        inputs_first=not site.attribute("transB"), reads_axis=-2 if site.attribute("transA") else -1
    )
    return Lifted(op, (site.x, _scaled(weight, alpha), _scaled(bias, beta)))


def _matmul(site: OnnxNode) -> Lifted | None:
    x, weight, op = site.x, site.input(1), ops.Dense(inputs_first=True)
    if weight and x.is_constant and not weight.is_constant:
        x, weight, op = weight, x, ops.Dense(reads_axis=-2, writes_axis=-2)
        if len(x.shape or ()) < 2:
            return None
    is_layer = weight and weight.shape and len(weight.shape) == 2 and weight.is_float
    return Lifted(op, (x, weight, None)) if is_layer else None


def _linear_model(site: OnnxNode) -> Lifted | None:
    features, coefficients = site.x.dims[-1], np.array(site.attribute("coefficients"))
    if site.x.dtype != "float32" or not isinstance(features, int) or coefficients.size % features:
        return None
    weight = constant(f"{site.node.name}.weight", coefficients.reshape(-1, features), "float32")
    bias = constant(f"{site.node.name}.bias", np.array(site.attribute("intercepts", [0.0])), "float32")
    return Lifted(ops.Dense(sealed=True), (site.x, weight, bias))


def _arithmetic(op: ops.Op) -> Lifting:
    """Before opset 7, broadcasting could start at any axis."""
    return lambda site: op if site.attribute("axis") is None and site.x.is_float else None


def _power(site: OnnxNode) -> Lifted | None:
    exponent = site.input(1)
    number = exponent.scalar() if exponent and site.outputs[0].shape == site.x.shape else None
    return None if number is None else Lifted(ops.Product((number,)), (site.x,))


def _maximum(site: OnnxNode) -> Lifted | None:
    for x, bound in (site.inputs, site.inputs[::-1]) if len(site.inputs) == 2 else ():
        if x and bound and x.shape == site.outputs[0].shape and (number := bound.scalar()) is not None:
            return Lifted(ops.Function("floor", number), (x,))
    return None


def _clip(site: OnnxNode) -> ops.Op | Lifted:
    bounds = [
        value.scalar() if (value := site.input(index)) else site.attribute(name, default)
        for index, name, default in ((1, "min", None), (2, "max", np.inf))
    ]
    if bounds[0] is None or bounds[1] is None or bounds[1] < 3.4e38:
        return ops.Function("other")
    return Lifted(ops.Function("floor", bounds[0]), (site.x,))


def _cast(site: OnnxNode) -> ops.Op | Lifted | None:
    if site.operator == "CastLike" and site.x.is_constant:
        return ops.ShapeOf()
    if site.x.dtype == site.outputs[0].dtype:
        return ops.Reshape()
    return ops.Cast()


def _reduce(statistic: Any) -> Lifting:
    def lift(site: OnnxNode) -> ops.Op | None:
        if not site.x.shape:
            return ops.Reduce((statistic,), ()) if site.x.shape is None else None
        axes = site.numbers(1, "axes", [])
        if axes is None or (not axes and site.attribute("noop_with_empty_axes")):
            return None
        return ops.Reduce(
            (statistic,), tuple(sorted({axis % site.rank for axis in axes or range(site.rank)}))
        )

    return lift


def _spatial(site: OnnxNode) -> tuple[int, ...]:
    return tuple(range(2, site.rank))


def _average_pool(site: OnnxNode) -> ops.Op:
    padded = any(site.attribute("pads", ())) or site.attribute("auto_pad", "").startswith("SAME")
    # With `ceil_mode`, runtimes disagree on whether a window's overhang counts as padding.
    counts_zeros = site.attribute("count_include_pad") and (padded or site.attribute("ceil_mode"))
    return ops.Pool(_spatial(site), "zeros" if counts_zeros else "average")


def _pad(site: OnnxNode) -> ops.Op | None:
    pads, axes = site.numbers(1, "pads"), site.numbers(3, default=range(site.rank))
    if pads is None or axes is None:
        return None
    padded = tuple(axis % site.rank for index, axis in enumerate(axes) if any(pads[index :: len(axes)]))
    if site.attribute("mode", "constant") != "constant" or max(pads, default=0) <= 0:
        return ops.Pool(padded, "average")
    fill = value.scalar() if (value := site.input(2)) else site.attribute("value", 0.0)
    return ops.Pool(padded, "zeros") if fill == 0 else None


def _resize(site: OnnxNode) -> ops.Op | None:
    new = site.outputs[0].shape
    if new is None or site.attribute("coordinate_transformation_mode") == "tf_crop_and_resize":
        return None
    axes = {axis for axis in range(site.rank) if new[axis] != site.x.dims[axis]}
    # A scale near 1 can leave a size as it is and still move the samples.
    index = 2 if site.opset > 10 else 1
    if (scales := site.numbers(index, "scales", [])) is None:
        return None
    scaled = zip(site.attribute("axes", range(site.rank)), scales, strict=False)
    axes |= {axis % site.rank for axis, scale in scaled if scale != 1}
    return ops.Pool(tuple(axes), "average")


def _slice(site: OnnxNode) -> ops.Op | None:
    if (cuts := site.slices()) is None:
        return None
    (axis, cut), *others = cuts.items()
    if others or cut is None or not isinstance(size := site.x.dims[axis], int):
        return ops.Pool(tuple(cuts), "average")
    return ops.Split(axis, (positions(cut, size),))


def _split(site: OnnxNode) -> ops.Op:
    axis = site.axis(0)
    sizes = static(value.dims[axis] if value.shape else site.x.dims[axis] for value in site.outputs)
    if sizes is None or sum(sizes) != site.x.dims[axis]:
        return ops.Split(axis, None)
    return ops.Split(axis, spans(sizes))


def _gather(site: OnnxNode) -> ops.Op | None:
    indices = site.input(1)
    if indices and indices.shape == () and not site.x.is_constant:
        return ops.Reduce(("pick",), (site.axis(0),))
    return gather(site.x, site.axis(0), indices) if indices else None


def _features(site: OnnxNode) -> ops.Op | None:
    """How scikit-learn picks columns. Of a vector it makes a matrix."""
    indices = site.input(1)
    return gather(site.x, site.rank - 1, indices) if indices and site.rank > 1 else None


def _pixel_shuffle(site: OnnxNode) -> ops.Op:
    into_space = site.operator == "DepthToSpace"
    return ops.PixelShuffle(site.attribute("blocksize"), into_space, site.attribute("mode") == "CRD")


def _dropout(site: OnnxNode) -> Lifted | None:
    training = site.numbers(2, default=[False]) != [False] or (
        site.opset < 7 and not site.attribute("is_test")
    )
    return (
        None if training or site.is_used(1) else Lifted(ops.Reshape(), tuple(site.inputs), (site.outputs[0],))
    )


def _max_pool(site: OnnxNode) -> Lifted | None:
    return None if site.is_used(1) else Lifted(ops.Pool(_spatial(site), "max"), (site.x,), (site.outputs[0],))


def _always(op: ops.Op) -> Lifting:
    return lambda _: op


_OTHER_ACTIVATIONS = (
    "Elu Selu Celu HardSigmoid HardSwish Mish Softplus Softsign Softmax com.microsoft.QuickGelu"
)

# These need nothing but the node; those below need the rank of its first input too.
SHAPELESS: dict[str, Lifting] = {
    "Add": _arithmetic(ops.Sum((1, 1))),
    "Sub": _arithmetic(ops.Sum((1, -1))),
    "Neg": _arithmetic(ops.Sum((-1,))),
    "Sum": lambda site: ops.Sum((1,) * len(site.inputs)),
    "Mean": lambda site: ops.Sum((1 / len(site.inputs),) * len(site.inputs)),
    "Mul": _arithmetic(ops.Product((1, 1))),
    "Div": _arithmetic(ops.Product((1, -1))),
    "Sqrt": _always(ops.Product((0.5,))),
    "Reciprocal": _always(ops.Product((-1,))),
    "Relu": _always(ops.Function("relu")),
    "LeakyRelu": _always(ops.Function("leaky_relu")),
    "PRelu": _always(ops.Function("leaky_relu")),
    "Abs": _always(ops.Function("abs")),
    "Sigmoid": _always(ops.Function("sigmoid")),
    "Erf": _always(ops.Function("erf")),
    "Tanh": _always(ops.Function("tanh")),
    "Swish": lambda site: ops.Function("silu" if site.attribute("alpha", 1) == 1 else "other"),
    "Gelu": lambda site: ops.Function("gelu_tanh" if site.attribute("approximate") == "tanh" else "gelu"),
    "com.microsoft.Gelu": _always(ops.Function("gelu")),
    **dict.fromkeys(_OTHER_ACTIVATIONS.split(), _always(ops.Function("other"))),
    "Clip": _clip,
    "Pow": _power,
    "Max": _maximum,
    "ReduceMean": _reduce("mean"),
    "ReduceSum": _reduce("sum"),
    "ReduceMax": _reduce("max"),
    "ReduceL1": _reduce("other"),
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
    "GlobalAveragePool": lambda site: ops.Reduce(("mean",), _spatial(site)),
    "GlobalMaxPool": lambda site: ops.Reduce(("max",), _spatial(site)),
    "AveragePool": _average_pool,
    "MaxPool": _max_pool,
    "Pad": _pad,
    **dict.fromkeys(("Resize", "Upsample"), _resize),
    "Transpose": lambda site: ops.Transpose(tuple(site.attribute("perm", range(site.rank)[::-1]))),
    "Concat": lambda site: ops.Concat(site.axis(0)),
    "Split": _split,
    "Slice": _slice,
    "Gather": _gather,
    "ai.onnx.ml.ArrayFeatureExtractor": _features,
    **dict.fromkeys(("DepthToSpace", "SpaceToDepth"), _pixel_shuffle),
}
