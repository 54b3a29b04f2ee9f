"""Arithmetic, reductions and changes of layout, each added to both graphs of a net."""

import operator
from functools import partial

import numpy as np
import torch
from onnx import helper

from tests.fuzz.net import ONNX_TYPES, Tensor, Unfit, describe, numpy_type

aten = torch.ops.aten


def is_size(operand):
    return isinstance(operand, Tensor) and isinstance(operand.samples[0], int)


def _is_tensor(operand):
    return isinstance(operand, Tensor) and not is_size(operand)


def _onnx_operand(operand, like):
    if is_size(operand):
        return like.net.onnx("Cast", operand, to=ONNX_TYPES[like.dtype])
    return operand if isinstance(operand, Tensor) else np.array(operand, numpy_type(like.dtype))


def _binary(target, op_type, a, b):
    """Either operand may be a number or a size."""
    like = a if _is_tensor(a) else b
    if not _is_tensor(like) or (_is_tensor(b) and b.dtype != like.dtype):
        raise Unfit
    net = like.net
    if like is a:
        node = net.aten(target, a, b)
    elif op_type == "Sub":
        node = net.aten(aten.rsub.Scalar, b, a)
    elif op_type == "Div":
        node = net.aten(aten.mul.Tensor, net.aten(aten.reciprocal.default, b), a)
    else:
        node = net.aten(target, b, a)
    return net.both(node, net.onnx(op_type, _onnx_operand(a, like), _onnx_operand(b, like)))


add = partial(_binary, aten.add.Tensor, "Add")
sub = partial(_binary, aten.sub.Tensor, "Sub")
mul = partial(_binary, aten.mul.Tensor, "Mul")
div = partial(_binary, aten.div.Tensor, "Div")


def add_scaled(a, b, alpha):
    if a.dtype != b.dtype:
        raise Unfit
    node = a.net.aten(aten.add.Tensor, a, b, alpha=alpha)
    return a.net.both(node, a.net.onnx("Add", a, mul(b, alpha)))


def total(addends):
    """In one ONNX node."""
    first, *others = addends
    result = first
    for addend in others:
        result = add(result, addend)
    return first.net.both(result.node, first.net.onnx("Sum", *addends))


def _unary(target, op_type, x, *args, **attributes):
    return x.net.both(x.net.aten(target, x, *args), x.net.onnx(op_type, x, **attributes))


neg = partial(_unary, aten.neg.default, "Neg")
sqrt = partial(_unary, aten.sqrt.default, "Sqrt")
reciprocal = partial(_unary, aten.reciprocal.default, "Reciprocal")
absolute = partial(_unary, aten.abs.default, "Abs")
relu = partial(_unary, aten.relu.default, "Relu")
sigmoid = partial(_unary, aten.sigmoid.default, "Sigmoid")
tanh = partial(_unary, aten.tanh.default, "Tanh")
erf = partial(_unary, aten.erf.default, "Erf")
identity = partial(_unary, aten.clone.default, "Identity")


def leaky_relu(x, slope):
    return _unary(aten.leaky_relu.default, "LeakyRelu", x, slope, alpha=slope)


def prelu(x, slopes):
    node = x.net.aten(aten.prelu.default, x, slopes)
    return x.net.both(node, x.net.onnx("PRelu", x, reshape(slopes, (-1, *[1] * (x.rank - 2)))))


def silu(x):
    spelled = mul(x, sigmoid(x))
    return x.net.both(x.net.choose(x.net.aten(aten.silu.default, x), spelled.node), spelled.name)


def gelu(x, form="none"):
    net = x.net
    if form == "tanh":
        gate = tanh(mul(add(x, mul(power(x, 3), 0.044715)), (2 / np.pi) ** 0.5))
    else:
        gate = erf(div(x, 2**0.5))
    spelled = mul(mul(x, add(gate, 1.0)), 0.5)
    node = net.choose(net.aten(aten.gelu.default, x, approximate=form), spelled.node)
    return net.both(node, net.onnx("Gelu", x, approximate=form) if net.opset >= 20 else spelled.name)


def rsqrt(x):
    return x.net.both(x.net.aten(aten.rsqrt.default, x), reciprocal(sqrt(x)).name)


def power(x, exponent):
    node = x.net.aten(aten.pow.Tensor_Scalar, x, exponent)
    return x.net.both(node, x.net.onnx("Pow", x, _onnx_operand(exponent, x)))


def clip(x, low, high=None):
    net, node = x.net, x.net.aten(aten.clamp.default, x, low, high)
    if high is None and net.chance(0.5):
        return net.both(net.aten(aten.clamp_min.default, x, low), net.onnx("Max", x, _onnx_operand(low, x)))
    bounds = {name: _onnx_operand(at, x) for name, at in (("min", low), ("max", high)) if at is not None}
    return net.both(node, net.onnx_since(11, "Clip", x, bounds))


def cast(x, dtype):
    node = x.net.aten(aten._to_copy.default, x, dtype=dtype)
    return x.net.both(node, x.net.onnx("Cast", x, to=ONNX_TYPES[dtype]))


def _axes(x, axes):
    """Counted from either end."""
    return [axis - x.rank for axis in axes] if x.net.opset >= 11 and x.net.chance(0.5) else list(axes)


def _reduce(target, op_type, x, axes, keep=True):
    net, axes = x.net, _axes(x, axes)
    node = net.aten(target, x, *[2] * (op_type == "ReduceL2"), axes, keep)
    since = 13 if op_type == "ReduceSum" else 18
    return net.both(node, net.onnx_since(since, op_type, x, {"axes": axes}, keepdims=int(keep)))


reduce_mean = partial(_reduce, aten.mean.dim, "ReduceMean")
reduce_sum = partial(_reduce, aten.sum.dim_IntList, "ReduceSum")
reduce_max = partial(_reduce, aten.amax.default, "ReduceMax")
length = partial(_reduce, aten.linalg_vector_norm.default, "ReduceL2")


def sum_of_squares(x, axes, keep=True):
    node = reduce_sum(power(x, 2), axes, keep).node
    return x.net.both(node, x.net.onnx_since(18, "ReduceSumSquare", x, {"axes": axes}, keepdims=int(keep)))


def variance(x, axes, keep=True, correction=0):
    net, options = x.net, {"correction": correction, "keepdim": keep}
    if net.chance(0.5):
        node = net.item(net.aten(aten.var_mean.correction, x, list(axes), **options), 0)
    else:
        node = net.aten(aten.var.correction, x, list(axes), **options)
    centred, n = sub(x, reduce_mean(x, axes)), elements(x, axes)
    spelled = reduce_mean(mul(centred, centred), axes, keep)
    if correction and is_size(n):
        raise Unfit
    return net.both(node, (div(mul(spelled, n), n - correction) if correction else spelled).name)


def size(x, axis):
    """Read at run time."""
    node = x.net.aten(aten.sym_size.int, x, axis)
    return x.net.both(node, x.net.onnx("Gather", x.net.onnx("Shape", x), np.array(axis, np.int64)))


def sizes(x):
    """Numbers where they are fixed."""
    return [size(x, axis) if fixed is None else fixed for axis, fixed in enumerate(x.shape)]


def elements(x, axes):
    """How many there are along some axes: a number or a size."""
    net, result = x.net, int(np.prod([x.shape[axis] or 1 for axis in axes]))
    for factor in (size(x, axis) for axis in axes if x.shape[axis] is None):
        other = result if is_size(result) else np.array(result, np.int64)
        result = net.both(net.aten(operator.mul, factor, result), net.onnx("Mul", factor, other))
    return result


def _onnx_shape(net, dims):
    if not any(map(is_size, dims)):
        return list(dims)
    pieces = [net.onnx_since(13, "Unsqueeze", dim, {"axes": [0]}) if is_size(dim) else [dim] for dim in dims]
    return net.onnx("Concat", *pieces, axis=0)


def reshape(x, dims):
    node = x.net.aten(aten.reshape.default, x, list(dims))
    return x.net.both(node, x.net.onnx("Reshape", x, _onnx_shape(x.net, dims)))


def reshape_like(x, other):
    node = x.net.aten(aten.reshape.default, x, sizes(other))
    return x.net.both(node, x.net.onnx("Reshape", x, x.net.onnx("Shape", other)))


def expand_like(x, other):
    node = x.net.aten(aten.expand.default, x, sizes(other))
    return x.net.both(node, x.net.onnx("Expand", x, x.net.onnx("Shape", other)))


def flatten(x):
    if x.rank < 2:
        raise Unfit
    return _unary(aten.flatten.using_ints, "Flatten", x, 1, axis=1)


def squeeze(x, axis):
    node = x.net.aten(aten.squeeze.dim, x, axis)
    return x.net.both(node, x.net.onnx_since(13, "Squeeze", x, {"axes": _axes(x, [axis])}))


def unsqueeze(x, axis):
    node = x.net.aten(aten.unsqueeze.default, x, axis)
    return x.net.both(node, x.net.onnx_since(13, "Unsqueeze", x, {"axes": [axis]}))


def transpose(x, order):
    return _unary(aten.permute.default, "Transpose", x, list(order), perm=list(order))


def concat(pieces, axis):
    net = pieces[0].net
    if len({piece.dtype for piece in pieces}) > 1:
        raise Unfit
    return net.both(net.aten(aten.cat.default, list(pieces), axis), net.onnx("Concat", *pieces, axis=axis))


def split(x, lengths, axis):
    node = x.net.aten(aten.split_with_sizes.default, x, lengths, axis)
    names = x.net.onnx_since(13, "Split", x, {"split": lengths}, axis=axis, outputs=len(lengths))
    return [x.net.both(x.net.item(node, index), name) for index, name in enumerate(names)]


def cut(x, axis, start, end, step=1):
    node = x.net.aten(aten.slice.Tensor, x, axis, start, end, step)
    if step != 1 and x.net.opset < 10:
        raise Unfit
    operands = {"starts": [start], "ends": [end], "axes": [axis]} | ({"steps": [step]} if step != 1 else {})
    return x.net.both(node, x.net.onnx_since(10, "Slice", x, operands))


def pick(x, axis, index):
    node = x.net.aten(aten.select.int, x, axis, index)
    return x.net.both(node, x.net.onnx("Gather", x, np.array(index, np.int64), axis=axis))


def gather(x, axis, indices):
    net, indices = x.net, x.net.constant(indices, torch.int64)
    node = net.aten(aten.index_select.default, x, axis, indices)
    return net.both(node, net.onnx("Gather", x, indices, axis=axis))


def in_branch(x, body):
    """`body(x)`, which in ONNX stands in both branches of an If."""
    net, start = x.net, len(x.net.nodes)
    inner = identity(body(x))
    branch = helper.make_graph(net.nodes[start:], "branch", [], [describe(inner)])
    del net.nodes[start:]
    return net.both(inner.node, net.onnx("If", np.array(True), then_branch=branch, else_branch=branch))
