"""Lifting ATen operators into the IR, by name. A lifting that returns None leaves its node opaque."""

import math
from collections.abc import Callable, Sequence
from typing import Any

from normfuse.frontends.lifted import Lifted, clamp, each_of, gather, padding
from normfuse.frontends.torch.read_node import AtenNode
from normfuse.passes.ir import ops
from normfuse.passes.ir.graph import Value
from normfuse.passes.ir.shapes import elements, spans, static
from normfuse.passes.remarks import Reason
from normfuse.passes.spec import PadMode

Lifting = Callable[[AtenNode], ops.Op | Lifted | None]


def _per_axis(given: Any, rank: int, default: int) -> tuple[int, ...]:
    sizes = [given] if isinstance(given, int) else list(given or [default])
    return tuple(sizes * rank if len(sizes) == 1 else sizes)


def _conv(call: AtenNode) -> ops.Op | Lifted | None:
    if (shape := static(call["weight"].shape)) is None:
        return ops.Opaque(Reason.NOT_CONSTANT)
    if not call.is_literal("stride", "padding", "dilation", "groups", "output_padding"):
        return None
    kernel, padding = shape[2:], call["padding"]
    strides, dilations = (_per_axis(call[name], len(kernel), 1) for name in ("stride", "dilation"))
    if isinstance(padding, str):
        totals = [
            step * (taps - 1) * (padding == "same") for step, taps in zip(dilations, kernel, strict=True)
        ]
        pads = tuple((total // 2, total - total // 2) for total in totals)
    else:
        pads = tuple((pad, pad) for pad in _per_axis(padding, len(kernel), 0))
    transposed = bool(call["transposed"]) or "transpose" in call.operator
    return _layer(
        call,
        ops.Conv(strides, dilations, pads, call["groups"], transposed),
        call.x,
        call["weight"],
        call["bias"],
    )


def _layer(call: AtenNode, op: ops.Op, x: Value, weight: Value, bias: Value | None) -> Lifted | None:
    is_matrix = isinstance(op, ops.Conv) or len(weight.dims) == 2
    # Under autocast a layer computes in another dtype than its weights have.
    same_dtype = all(value is None or value.dtype == call.y.dtype for value in (x, weight, bias))
    return Lifted(op, (x, weight, bias)) if is_matrix and same_dtype and x.is_float else None


def _matmul(call: AtenNode) -> Lifted | None:
    left, right = call.x, call["other"] or call["mat2"]
    if left.is_constant and not right.is_constant and len(right.dims) > 1:
        return _layer(call, ops.Dense(reads_axis=-2, writes_axis=-2), right, left, None)
    return _layer(call, ops.Dense(inputs_first=True), left, right, None)


def _addmm(call: AtenNode) -> Lifted | None:
    plain = call["alpha"] == call["beta"] == 1 and len(call["self"].dims) <= 1
    return (
        _layer(call, ops.Dense(inputs_first=True), call["mat1"], call["mat2"], call["self"])
        if plain
        else None
    )


def _sum(own: int, other: int) -> Lifting:
    def lift(call: AtenNode) -> Lifted | None:
        if not call.y.is_float or not call.is_literal("alpha"):
            return None
        alpha = call["alpha"]
        coefficients = (own * alpha, other) if call.operator == "aten::rsub" else (own, other * alpha)
        return Lifted(ops.Sum(coefficients), (call.operand("self"), call.operand("other")))

    return lift


def _product(exponent: int) -> Lifting:
    def lift(call: AtenNode) -> Lifted | None:
        if not call.y.is_float or call["rounding_mode"]:
            return None
        return Lifted(ops.Product((1, exponent)), (call.operand("self"), call.operand("other")))

    return lift


def _multiply_add(call: AtenNode) -> Lifted | None:
    if not call.y.is_float or not call.is_literal("value"):
        return None
    return Lifted(ops.MultiplyAdd(call["value"]), (call["self"], call["tensor1"], call["tensor2"]))


def _power(call: AtenNode) -> Lifted | None:
    if not isinstance(call["self"], Value) or not call.x.is_float or call.x.shape != call.y.shape:
        return None
    exponent = call.operand("exponent").scalar()
    return None if exponent is None else Lifted(ops.Product((exponent,)), (call.x,))


def _clamp(low: str, high: str) -> Lifting:
    """A lifting for a clamp whose bounds are the arguments named `low` and `high`."""

    def lift(call: AtenNode) -> ops.Op | Lifted:
        if not call.x.is_float or (call.x.shape, call.x.dtype) != (call.y.shape, call.y.dtype):
            return ops.Function("other")
        absent = {low: -math.inf, high: math.inf}
        return clamp(
            call.x, *(absent[n] if call[n] is None else call.operand(n).scalar() for n in (low, high))
        )

    return lift


def _bound(function: str) -> Lifting:
    def lift(call: AtenNode) -> ops.Op | Lifted:
        for name, bound in (("self", "other"), ("other", "self")) if call.y.is_float else ():
            if (number := call[bound].scalar()) is not None and call[name].shape == call.y.shape:
                return Lifted(ops.Function(function, (number,)), (call[name],))
        return ops.Function("other")

    return lift


def _activation(function: str, *parameters: float | str, **defaults: float) -> Lifting:
    """A lifting to `function`.

    Each parameter is a number or the name of an argument. The operator is that function only if its arguments
    have the values in `defaults`.
    """

    def lift(call: AtenNode) -> ops.Op:
        given = [call[parameter] if isinstance(parameter, str) else parameter for parameter in parameters]
        if any(isinstance(each, Value) for each in given) or any(call[n] != v for n, v in defaults.items()):
            return ops.Function("other")
        return ops.Function(function, tuple(map(float, given)))

    return lift


def _prelu(call: AtenNode) -> ops.Op | Lifted:
    """Lift a PReLU as a leaky ReLU whose slope is a vector along axis 1."""
    slope = call["weight"]
    if not slope.is_constant or (size := elements(slope.shape)) is None:
        return ops.Function("leaky_relu" if len(slope.dims) == call.rank else "other")
    shape = (size, *[1] * (call.rank - 2))[: call.rank]
    along = Value(slope.name, slope.dtype, shape, lambda: slope.array().reshape(shape), source=slope)
    return Lifted(ops.Function("leaky_relu"), (call.x, along))


def _convert(call: AtenNode) -> ops.Op | Lifted | None:
    before, after = call.x.origin.meta["val"], call.y.origin.meta["val"]
    if before.device != after.device:
        return None
    return ops.Reshape() if before.dtype == after.dtype else ops.Cast()


def _reduce(*statistics: Any) -> Lifting:
    def lift(call: AtenNode) -> ops.Op | None:
        dims = [call["dim"]] if isinstance(call["dim"], int) else call["dim"]
        if not call.x.is_float or not call.rank or not call.is_literal("dim", "correction"):
            return None
        unbiased = call["unbiased"] if "unbiased" in call.arguments else call["correction"]
        axes = tuple(sorted({dim % call.rank for dim in dims or range(call.rank)}))
        return ops.Reduce(statistics, axes, 1.0 if unbiased is None else float(unbiased))

    return lift


def _vector_norm(call: AtenNode) -> ops.Op | Lifted | None:
    order = call["ord"] if "ord" in call.arguments else call["p"]
    dims = [call["dim"]] if isinstance(call["dim"], int) else call["dim"]
    # For `linalg.norm`, order 2 over two axes is the largest singular value, and 1 the largest column sum.
    of_matrix = (
        call.operator == "aten::linalg_norm" and order in (1, 2) and len(dims or range(call.rank)) != 1
    )
    statistic = "length" if order in (None, 2, "fro") else "absolute_sum" if order == 1 else "other"
    return _reduce("other" if of_matrix else statistic)(call)


def _pool(rank: int, takes: Any) -> Lifting:
    def lift(call: AtenNode) -> Lifted | None:
        if call.is_used(1) or call["divisor_override"]:
            return None
        counts_zeros = call["count_include_pad"] and any(_per_axis(call["padding"], rank, 0))
        op = ops.Pool(call.last_axes(rank), "zeros" if counts_zeros else takes)
        return Lifted(op, call_inputs(call), (call.y,))

    return lift


def _pad(call: AtenNode) -> ops.Op | None:
    amounts = call["pad"] or call["padding"]
    name = call["mode"] or call.operator.removeprefix("aten::")
    mode = next((mode for start, mode in _PAD_MODES.items() if name.startswith(start)), None)
    if mode == "zeros" and call["value"] and not all(isinstance(n, int) and n <= 0 for n in amounts):
        return None
    pairs = list(zip(amounts[::2], amounts[1::2], strict=True))
    return padding([*[(0, 0)] * (call.rank - len(pairs)), *reversed(pairs)], mode)


def _transpose(call: AtenNode) -> ops.Op | None:
    order = list(range(call.rank))
    if call.operator == "aten::permute":
        order = [dim % call.rank for dim in call["dims"]]
    elif call.operator in ("aten::movedim", "aten::moveaxis"):
        if not isinstance(call["source"], int):
            return None
        order.insert(call.axis("destination"), order.pop(call.axis("source")))
    elif call.operator in ("aten::t", "aten::numpy_T"):
        order.reverse()
    elif call.rank:
        a, b = (dim % call.rank for dim in list(call.arguments.values())[1:3] or (-2, -1))
        order[a], order[b] = b, a
    return ops.Transpose(tuple(order))


def _slice(call: AtenNode) -> ops.Op:
    axis = call.axis()
    if not isinstance(size := call.x.dims[axis], int) or not call.is_literal(
        "start", "end", "step", "length"
    ):
        return ops.Pool((axis,), "average", copies=True)
    if call.operator == "aten::narrow":
        return ops.Split(axis, (range(size)[call["start"] :][: call["length"]],))
    return ops.Split(axis, (range(size)[call["start"] : call["end"] : call["step"]],))


def _select(call: AtenNode) -> ops.Op:
    return (
        _picks(call, [call["index"]]) if call.is_literal("index") else ops.Reduce(("pick",), (call.axis(),))
    )


def _picks(call: AtenNode, positions: Sequence[int]) -> ops.Op:
    statistics: Any = ("pick",) * len(positions)
    return ops.Reduce(statistics, (call.axis(),), picked=tuple(positions))


def _split(call: AtenNode) -> ops.Op:
    axis = call.axis()
    sizes = static(value.dims[axis] for value in call.outputs)
    return ops.Split(axis, None if sizes is None else spans(sizes))


def _gather(call: AtenNode) -> ops.Op | None:
    """Lift indexing by one vector of integer indices."""
    given = call["indices"] or [*[None] * call.axis(), call["index"]]
    (axis, indices), *others = ((axis, value) for axis, value in enumerate(given) if value)
    if others or not call.rank or indices.dtype not in ("int32", "int64"):
        return None
    return gather(call.x, axis, indices)


def _concat(call: AtenNode) -> Lifted | None:
    pieces, rank = tuple(call["tensors"]), len(call.y.dims)
    return (
        Lifted(ops.Concat(call["dim"] % rank), pieces) if all(len(v.dims) == rank for v in pieces) else None
    )


def _reshape(call: AtenNode) -> ops.Op | None:
    return ops.Reshape() if call.x.dtype == call.y.dtype else None


def _squeeze(call: AtenNode) -> ops.Op | None:
    """Lift a squeeze of static sizes. A dynamic axis may be dropped on one call, and kept on the next."""
    dims = [call["dim"]] if isinstance(call["dim"], int) else call["dim"] or range(call.rank)
    return ops.Reshape() if call.rank and static(call.x.dims[dim] for dim in dims) else None


def call_inputs(call: AtenNode) -> tuple[Value, ...]:
    return tuple(call.values[node] for node in call.node.all_input_nodes)


def _always(op: ops.Op) -> Lifting:
    return lambda _: op


_PAD_MODES: dict[str, PadMode] = {"constant": "zeros", "reflect": "reflect", "replicat": "edge"}

_BY_NAME: dict[str, Lifting] = {
    **each_of("conv1d conv2d conv3d conv_transpose1d conv_transpose2d conv_transpose3d convolution", _conv),
    "linear": lambda call: _layer(call, ops.Dense(), call.x, call["weight"], call["bias"]),
    **each_of("matmul mm", _matmul),
    "addmm": _addmm,
    "add": _sum(1, 1),
    **each_of("sub subtract", _sum(1, -1)),
    "rsub": _sum(-1, 1),
    "neg": _always(ops.Sum((-1,))),
    **each_of("mul multiply", _product(1)),
    **each_of("div divide true_divide", _product(-1)),
    "addcmul": _multiply_add,
    "pow": _power,
    "square": _always(ops.Product((2,))),
    "sqrt": _always(ops.Product((0.5,))),
    "rsqrt": _always(ops.Product((-0.5,))),
    "reciprocal": _always(ops.Product((-1,))),
    **{name: _activation(name) for name in ("relu", "silu", "abs", "sigmoid", "erf", "tanh", "sin", "mish")},
    "hardswish": _activation("hardswish"),
    "hardsigmoid": _activation("hardsigmoid", 1 / 6, 0.5),
    "relu6": _activation("clip", 0, 6),
    "leaky_relu": _activation("leaky_relu", "negative_slope"),
    "prelu": _prelu,
    "_prelu_kernel": _activation("leaky_relu"),
    "elu": lambda call: (
        _activation("elu", "alpha", input_scale=1)
        if call["scale"] == 1
        else _activation("selu", "alpha", "scale", input_scale=1)
    )(call),
    "selu": _activation("selu", 1.6732632423543772, 1.0507009873554805),
    "celu": _activation("celu", "alpha"),
    "softplus": _activation("softplus", beta=1, threshold=20),
    "gelu": lambda call: ops.Function("gelu_tanh" if call["approximate"] == "tanh" else "gelu"),
    **each_of("clamp clip clamp_min clamp_max", _clamp("min", "max")),
    "hardtanh": _clamp("min_val", "max_val"),
    "maximum": _bound("at_least"),
    "minimum": _bound("at_most"),
    **each_of("to _to_copy type_as", _convert),
    "mean": _reduce("mean"),
    "sum": _reduce("sum"),
    "amax": _reduce("max"),
    "var": _reduce("variance"),
    "std": _reduce("deviation"),
    "var_mean": _reduce("variance", "mean"),
    "std_mean": _reduce("deviation", "mean"),
    **each_of("linalg_vector_norm linalg_norm norm frobenius_norm", _vector_norm),
    "norm_except_dim": _always(ops.Reduce(("other",), ())),
    "select": _select,
    "unbind": lambda call: _picks(call, range(len(call.outputs))),
    "stack": lambda call: Lifted(ops.Stack(call["dim"] % len(call.y.dims)), tuple(call["tensors"])),
    **{
        name.format(rank): _pool(rank, takes)
        for rank in (1, 2, 3)
        for takes, names in (
            ("average", "avg_pool{}d adaptive_avg_pool{}d _adaptive_avg_pool{}d"),
            ("average", "upsample_nearest{}d _upsample_nearest_exact{}d"),
            ("max", "max_pool{}d max_pool{}d_with_indices adaptive_max_pool{}d"),
        )
        for name in names.split()
    },
    "upsample_linear1d": _pool(1, "average"),
    **each_of("upsample_bilinear2d upsample_bicubic2d _upsample_bilinear2d_aa", _pool(2, "average")),
    "upsample_trilinear3d": _pool(3, "average"),
    **each_of("pad constant_pad_nd", _pad),
    **{f"{mode}_pad{rank}d": _pad for mode in ("reflection", "replication") for rank in (1, 2, 3)},
    **each_of("reshape view _unsafe_view flatten unflatten unsqueeze", _reshape),
    "squeeze": _squeeze,
    **each_of("contiguous clone alias detach lift_fresh_copy", _reshape),
    **each_of("expand expand_as broadcast_to", _always(ops.Expand())),
    **each_of("permute transpose swapaxes swapdims mT t numpy_T movedim moveaxis", _transpose),
    **each_of("slice narrow", _slice),
    **each_of("split split_with_sizes chunk unsafe_split", _split),
    **each_of("index index_select", _gather),
    **each_of("cat concat concatenate", _concat),
    "pixel_shuffle": lambda call: ops.PixelShuffle(call["upscale_factor"], into_space=True, adjacent=True),
    "pixel_unshuffle": lambda call: ops.PixelShuffle(
        call["downscale_factor"], into_space=False, adjacent=True
    ),
    **each_of("sym_size sym_numel new_zeros new_ones new_full zeros_like ones_like", _always(ops.ShapeOf())),
}
LIFTINGS = {f"aten::{name}": lifting for name, lifting in _BY_NAME.items()}
