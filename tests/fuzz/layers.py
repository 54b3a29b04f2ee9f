"""Layers with weights, windows and native norms, each added to both graphs of a net."""

import numpy as np

from tests.fuzz import operators as op
from tests.fuzz.net import Unfit, numpy_type
from tests.fuzz.operators import aten


def _onnx_pads(pads):
    return [before for before, _ in pads] + [after for _, after in pads]


def _torch_pads(pads):
    return [amount for pair in reversed(pads) for amount in pair]


def conv(x, weight, bias=None, *, pads=None, stride=1, dilation=1, groups=1):
    """`pads` holds (before, after) for each spatial axis, or is "same"."""
    net, rank = x.net, x.rank - 2
    packet, strides, dilations = getattr(aten, f"conv{rank}d"), [stride] * rank, [dilation] * rank
    pads = pads or [(0, 0)] * rank
    if pads == "same":
        node = net.aten(packet.padding, x, weight, bias, strides, "same", dilations, groups)
    else:
        even = all(before == after for before, after in pads)
        padded = x if even else net.aten(aten.constant_pad_nd.default, x, _torch_pads(pads))
        common = padded, weight, bias, strides, [before * even for before, _ in pads], dilations
        if net.chance(0.3):
            node = net.aten(aten.convolution.default, *common, False, [0] * rank, groups)
        else:
            node = net.aten(packet.default, *common, groups)
    padding = {"auto_pad": "SAME_UPPER"} if pads == "same" else {"pads": _onnx_pads(pads)}
    name = net.onnx("Conv", x, weight, bias, strides=strides, dilations=dilations, group=groups, **padding)
    return net.both(node, name)


def conv_transpose(x, weight, bias=None, *, pad=0, stride=1, extra=0, groups=1):
    net, rank = x.net, x.rank - 2
    strides, pads, extras = [stride] * rank, [pad] * rank, [extra] * rank
    if net.chance(0.3):
        options = strides, pads, [1] * rank, True, extras, groups
        node = net.aten(aten.convolution.default, x, weight, bias, *options)
    else:
        target = getattr(getattr(aten, f"conv_transpose{rank}d"), "default" if rank == 1 else "input")
        node = net.aten(target, x, weight, bias, strides, pads, extras, groups)
    attributes = {"strides": strides, "pads": pads * 2, "output_padding": extras, "group": groups}
    return net.both(node, net.onnx("ConvTranspose", x, weight, bias, **attributes))


def matmul(a, b):
    return a.net.both(a.net.aten(aten.matmul.default, a, b), a.net.onnx("MatMul", a, b))


def linear(x, weight, bias=None):
    net, node = x.net, x.net.aten(aten.linear.default, x, weight, bias)
    if x.rank == 2 and (bias or net.opset >= 11):
        return net.both(node, net.onnx("Gemm", x, weight, bias, transB=1))
    product = net.onnx("MatMul", x, op.transpose(weight, (1, 0)))
    return net.both(node, net.onnx("Add", *net.choose((product, bias), (bias, product))) if bias else product)


def gemm(a, b, c, *, alpha=1.0, beta=1.0, flip_a=False, flip_b=False):
    net = a.net
    factors = (net.aten(aten.t.default, m) if flip else m for m, flip in ((a, flip_a), (b, flip_b)))
    node = net.aten(aten.addmm.default, c, *factors, alpha=alpha, beta=beta)
    flips = {"transA": int(flip_a), "transB": int(flip_b)}
    return net.both(node, net.onnx("Gemm", a, b, c, alpha=alpha, beta=beta, **flips))


def pool(x, kind, *, kernel=2, stride=1, pad=0, counts_padding=False):
    net, rank = x.net, x.rank - 2
    window = [kernel] * rank, [stride] * rank, [pad] * rank
    attributes = {"kernel_shape": window[0], "strides": window[1], "pads": window[2] * 2}
    if kind == "max":
        node = net.aten(getattr(aten, f"max_pool{rank}d").default, x, *window)
        return net.both(node, net.onnx("MaxPool", x, **attributes))
    node = net.aten(getattr(aten, f"avg_pool{rank}d").default, x, *window, False, counts_padding)
    return net.both(node, net.onnx("AveragePool", x, count_include_pad=int(counts_padding), **attributes))


def global_pool(x, kind):
    rank = x.rank - 2
    node = x.net.aten(getattr(aten, f"adaptive_{kind}_pool{rank}d").default, x, [1] * rank)
    if kind == "max":
        return x.net.both(x.net.item(node, 0), x.net.onnx("GlobalMaxPool", x))
    return x.net.both(node, x.net.onnx("GlobalAveragePool", x))


def pad(x, pads, mode="constant", fill=0.0):
    """`pads` holds (before, after) for each of the last axes."""
    net, constant = x.net, mode == "constant"
    torch_mode = {"edge": "replicate", "wrap": "circular"}.get(mode, mode)
    node = net.aten(aten.pad.default, x, _torch_pads(pads), torch_mode, fill if constant else None)
    operands = {"pads": _onnx_pads([(0, 0)] * (x.rank - len(pads)) + pads)}
    operands |= {"value": np.array(fill, numpy_type(x.dtype))} if constant else {}
    return net.both(node, net.onnx_since(11, "Pad", x, operands, mode=mode))


def upsample(x, mode):
    """To twice the size."""
    net, rank = x.net, x.rank - 2
    factors, scales = [2.0] * rank, np.array([1, 1] + [2] * rank, np.float32)
    if mode == "nearest":
        node = net.aten(getattr(aten, f"upsample_nearest{rank}d").vec, x, None, factors)
    elif net.opset >= 11:
        name = ("linear1d", "bilinear2d", "trilinear3d")[rank - 1]
        node = net.aten(getattr(aten, f"upsample_{name}").vec, x, None, False, factors)
    else:
        raise Unfit
    if net.opset < 11:
        return net.both(node, net.onnx("Upsample" if net.opset < 10 else "Resize", x, scales))
    return net.both(node, net.onnx("Resize", x, np.zeros(0, np.float32), scales, mode=mode))


def pixel_shuffle(x, mode="CRD"):
    net, (batch, channels, *space) = x.net, op.sizes(x)
    if net.opset < 11 or x.shape[1] is None or channels % 4:
        raise Unfit
    source = x
    if mode == "DCR":
        blocks = op.transpose(op.reshape(x, [batch, 4, channels // 4, *space]), (0, 2, 1, 3, 4))
        source = op.reshape_like(blocks, x)
    node = net.aten(aten.pixel_shuffle.default, source, 2)
    return net.both(node, net.onnx("DepthToSpace", x, blocksize=2, mode=mode))


def pixel_unshuffle(x):
    """In the order of ONNX's SpaceToDepth, which for torch takes a transpose."""
    y = x.net.both(x.net.aten(aten.pixel_unshuffle.default, x, 2), x.name)
    batch, _, *space = op.sizes(y)
    ordered = op.reshape_like(op.transpose(op.reshape(y, [batch, -1, 4, *space]), (0, 2, 1, 3, 4)), y)
    return x.net.both(ordered.node, x.net.onnx("SpaceToDepth", x, blocksize=2))


def _filled(x, parameter, shape, value):
    """ONNX wants the weight or bias that torch lets one leave out."""
    return parameter or np.full(shape, value, numpy_type(x.dtype))


def _per_channel(x, weight, bias):
    return _filled(x, weight, x.shape[1], 1), _filled(x, bias, x.shape[1], 0)


def _apply(y, weight, bias):
    y = op.mul(y, weight) if weight else y
    return op.add(y, bias) if bias else y


def batch_norm(x, weight, bias, mean, variance, eps=1e-5):
    net, common = x.net, (x, weight, bias, mean, variance)
    if net.chance(0.3):
        node = net.item(net.aten(aten._native_batch_norm_legit_no_training.default, *common, 0.1, eps), 0)
    else:
        node = net.aten(aten.batch_norm.default, *common, False, 0.1, eps, False)
    name = net.onnx("BatchNormalization", x, *_per_channel(x, weight, bias), mean, variance, epsilon=eps)
    return net.both(node, name)


def layer_norm(x, count, weight=None, bias=None, eps=1e-5):
    """Over the last `count` axes."""
    net, shape, axes = x.net, list(x.shape[-count:]), range(x.rank - count, x.rank)
    if np.prod(shape) == 2:
        raise Unfit  # Any two numbers give 1 and -1, so disturbing them shows nothing of the norm's rounding.
    if net.chance(0.3):
        node = net.item(net.aten(aten.native_layer_norm.default, x, shape, weight, bias, eps), 0)
    else:
        node = net.aten(aten.layer_norm.default, x, shape, weight, bias, eps)
    if net.opset >= 17:
        operands = _filled(x, weight, shape, 1), bias
        return net.both(node, net.onnx("LayerNormalization", x, *operands, axis=-count, epsilon=eps))
    centred = op.sub(x, op.reduce_mean(x, axes))
    return net.both(node, _apply(_divide_by_root(centred, axes, eps), weight, bias).name)


def rms_norm(x, count, weight=None, eps=1e-5):
    net, shape, axes = x.net, list(x.shape[-count:]), range(x.rank - count, x.rank)
    node = net.aten(aten.rms_norm.default, x, shape, weight, eps)
    if net.opset >= 23:
        weight = _filled(x, weight, shape, 1)
        return net.both(node, net.onnx("RMSNormalization", x, weight, axis=-count, epsilon=eps))
    return net.both(node, _apply(_divide_by_root(x, axes, eps), weight, None).name)


def _divide_by_root(x, axes, eps):
    return op.div(x, op.sqrt(op.add(op.reduce_mean(op.power(x, 2), axes), eps)))


def _require_spread(x, groups):
    """Torch's own module refuses one element a group, and both frontends' operators give noise for it."""
    if x.shape[1] is None or any(sample[0].numel() == groups for sample in x.samples):
        raise Unfit


def instance_norm(x, weight=None, bias=None, eps=1e-5):
    _require_spread(x, x.shape[1])
    node = x.net.aten(aten.instance_norm.default, x, weight, bias, None, None, True, 0.1, eps, False)
    return x.net.both(
        node, x.net.onnx("InstanceNormalization", x, *_per_channel(x, weight, bias), epsilon=eps)
    )


def group_norm(x, groups, weight=None, bias=None, eps=1e-5):
    _require_spread(x, groups)
    net, node = x.net, x.net.aten(aten.group_norm.default, x, groups, weight, bias, eps)
    if net.opset >= 21 and net.choose(True, False):
        operands = _per_channel(x, weight, bias)
        return net.both(node, net.onnx("GroupNormalization", x, *operands, num_groups=groups, epsilon=eps))
    neutral = (_filled(x, None, groups, value) for value in (1, 0))
    grouped = net.onnx(
        "InstanceNormalization", net.onnx("Reshape", x, [0, groups, -1]), *neutral, epsilon=eps
    )
    y = net.both(node, net.onnx("Reshape", grouped, net.onnx("Shape", x)))
    weight, bias = (p and op.reshape(p, (-1, *[1] * (x.rank - 2))) for p in (weight, bias))
    return net.both(node, _apply(y, weight, bias).name)


def normalize(x, axis, eps=1e-12):
    """`F.normalize`, as it is exported. `LpNormalization` is the same but for vectors shorter than `eps`."""
    spelled = op.div(x, op.expand_like(op.clip(op.length(x, [axis]), eps), x))
    if eps > 1e-12 or x.net.chance(0.5):
        return spelled
    return x.net.both(spelled.node, x.net.onnx("LpNormalization", x, axis=axis, p=2))


def weight_norm(direction, lengths, axis):
    others = [other for other in range(direction.rank) if other != axis]
    spelled = op.mul(direction, op.div(lengths, op.length(direction, others)))
    node = direction.net.aten(aten._weight_norm.default, direction, lengths, axis)
    return direction.net.both(direction.net.choose(node, spelled.node), spelled.name)
