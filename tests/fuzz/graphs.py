"""Random graphs: one seed for the inputs, and one for each step, so that Hypothesis can shrink by steps."""

import math
from functools import reduce

import torch

from tests.fuzz import layers, spellings
from tests.fuzz import operators as op
from tests.fuzz.net import Net, Unfit
from tests.fuzz.parameters import along, biases, epsilon, variances, weights

_OPSETS = (9, 10, 11, 13, 15, 17, 17, 18, 20, 21, 23, 23)
_DTYPES = (*[torch.float32] * 12, torch.float16, torch.float16, torch.bfloat16, torch.float64)
_MOST_ELEMENTS = 6000
_STEPS = []


def random_graph(seed, steps):
    grower = Grower(seed)
    for step in steps:
        grower.grow(step)
    return grower.finish()


class Grower:
    def __init__(self, seed, dtypes=_DTYPES):
        dice = Net(seed=seed)
        dynamic = dice.chance(0.3)
        self.net = net = Net(dice.choose(*_OPSETS), feeds=1 + dynamic, seed=seed + 1)
        rank, side, square = net.choose(2, 3, 3, 4, 4, 4, 4, 5), net.choose(2, 3, 4, 4), net.chance(0.5)
        shape = [side if square else net.choose(1, 2, 3, 4, 4, 6) for _ in range(rank)]
        if dynamic:
            shape[0] = (max(shape[0], 2), net.choose(1, 5))
            shape[2:] = [(max(n, 2), 7) if net.chance(0.3) else n for n in shape[2:]]
        self.dtypes = [dtype for dtype in dtypes if dtype != torch.bfloat16 or net.opset >= 22]
        dtype = net.choose(*self.dtypes)
        self.values = [net.input(shape, dtype) for _ in range(net.choose(1, 1, 2))]
        self._shared, self._exposed = {}, []

    def grow(self, seed, steps=_STEPS):
        net = self.net
        net.reseed(seed)
        for _ in range(8):
            x = net.choose(*self.values) if net.chance(0.12) else self.values[-1]
            try:
                results = self._take(net.choose(*steps), x)
            except Unfit:
                continue
            if all(1 <= y.rank <= 5 and 0 < s.numel() <= _MOST_ELEMENTS for y in results for s in y.samples):
                self.values += results
                self._exposed += results[-1:] * net.chance(0.05)
                return

    def _take(self, step, x):
        # A step that only reads: what it made inside a branch could not be shared with later steps.
        if step in (batch_norm, activation, arithmetic, native_norm) and self.net.chance(0.03):
            shared, self._shared = self._shared, {}
            try:
                return [op.in_branch(x, lambda x: step(self, x))]
            finally:
                self._shared = shared
        result = step(self, x)
        return result if isinstance(result, list) else [result]

    def finish(self):
        made = [value for value in self.values if value not in self.net.inputs] or [op.relu(self.values[0])]
        return self.net.output(made[-1], *self._exposed, *(value for value in made if not value.node.users))

    def shared(self, key, make):
        """Something new, or what an earlier step made under the same key."""
        if key not in self._shared or self.net.chance(0.6):
            self._shared[key] = make()
        return self._shared[key]

    def weight(self, x, shape):
        return self.shared((x.dtype, *shape), lambda: _weight(x, shape))

    def bias(self, x, size):
        return self.shared((x.dtype, size), lambda: biases(x, size)) if self.net.chance(0.6) else None

    def like(self, x, fits):
        """An earlier value, which may be `x` itself."""
        return self.net.choose(
            *(v for v in self.values if v.dtype == x.dtype and v.rank == x.rank and fits(v))
        )


def _weight(x, shape):
    """Stored, or computed as weight norm, standardization, spectral norm or a plain scale do."""
    net, form = (
        x.net,
        x.net.choose(*["stored"] * 16, "norm", "standard", "spectral", "scaled", "cast", "input"),
    )
    values = net.numbers.normal(0, math.prod(shape[1:]) ** -0.5, shape)
    if form == "cast":
        return op.cast(net.constant(values, torch.float16), x.dtype)
    if form == "input":
        return net.input(shape, x.dtype)
    stored, rest = net.constant(values, x.dtype), range(1, len(shape))
    if form == "norm":
        axis = net.choose(0, 0, 1)
        return layers.weight_norm(
            stored, weights(x, [n if a == axis else 1 for a, n in enumerate(shape)]), axis
        )
    if form == "standard":
        centred = op.sub(stored, op.reduce_mean(stored, rest))
        return op.mul(centred, op.rsqrt(op.add(op.variance(stored, rest), 0.5)))
    if form == "spectral":
        matrix = values.reshape(shape[0], -1)
        u, v = (net.constant(a, x.dtype) for a in (matrix @ matrix[:1].T, matrix[:1].T))
        image = layers.matmul(op.reshape(stored, matrix.shape), v)
        return op.div(stored, op.reshape(layers.matmul(op.transpose(u, (1, 0)), image), [1]))
    return op.mul(stored, 0.75) if form == "scaled" else stored


def step(weight):
    def register(function):
        _STEPS.extend([function] * weight)
        return function

    return register


def _require(condition):
    if not condition:
        raise Unfit


def _channels(x, least_rank=3):
    _require(x.rank >= least_rank and x.shape[1])
    return x.shape[1]


def _divisor(x, number):
    return x.net.choose(*(n for n in range(1, number + 1) if number % n == 0))


def _axis(x):
    return x.net.choose(min(1, x.rank - 1), x.rank - 1, x.net.random.randrange(x.rank))


@step(12)
def conv(g, x):
    net, channels = x.net, _channels(x)
    groups = _divisor(x, channels) if net.chance(0.4) else 1
    outputs = net.choose(channels, channels, groups * net.choose(1, 2, 4))
    kernel = [net.choose(1, 1, 2, 3) for _ in x.shape[2:]]
    uneven = [(net.choose(0, 1), net.choose(0, 1)) for _ in kernel]
    pads = net.choose(None, None, "same", [(taps // 2, taps // 2) for taps in kernel], uneven)
    steps = {} if pads == "same" else {"stride": net.choose(1, 1, 2), "dilation": net.choose(1, 1, 1, 2)}
    weight = g.weight(x, (outputs, channels // groups, *kernel))
    return layers.conv(x, weight, g.bias(x, outputs), pads=pads, groups=groups, **steps)


@step(4)
def conv_transpose(g, x):
    net, channels, stride = x.net, _channels(x), x.net.choose(1, 2)
    groups = _divisor(x, channels)
    outputs = net.choose(channels, groups * net.choose(1, 2, 3))
    weight = g.weight(x, (channels, outputs // groups, *[net.choose(1, 2, 3)] * (x.rank - 2)))
    options = {"pad": net.choose(0, 0, 1), "stride": stride, "extra": net.choose(0, stride - 1)}
    return layers.conv_transpose(x, weight, g.bias(x, outputs), groups=groups, **options)


@step(9)
def dense(g, x):
    net, form = x.net, x.net.choose("linear", "linear", "matmul", "left", *["gemm"] * 4 * (x.rank == 2))
    flipped = x.rank > 1 and (form == "left" or (form == "gemm" and net.chance(0.3)))
    _require(inputs := x.shape[-2 if flipped else -1])
    outputs = net.choose(inputs if inputs < 9 else 4, 1, 3, 4)
    if form == "linear":
        return layers.linear(x, g.weight(x, (outputs, inputs)), g.bias(x, outputs))
    if form == "matmul":
        return layers.matmul(x, g.weight(x, (inputs, outputs)))
    if form == "left":
        return layers.matmul(g.weight(x, (outputs, inputs)), x)
    flip, rows = net.chance(0.5), x.shape[flipped] or 1
    weight = g.weight(x, (outputs, inputs) if flip else (inputs, outputs))
    bias = biases(x, net.choose((outputs,), (outputs,), (1, outputs), (1,), (), (rows, 1), (rows, outputs)))
    factors = {"alpha": net.choose(1.0, 1.0, -0.5), "beta": net.choose(1.0, 1.0, 2.0, 0.0)}
    return layers.gemm(x, weight, bias, flip_a=flipped, flip_b=flip, **factors)


@step(16)
def batch_norm(g, x):
    net, size = x.net, _channels(x, 2)

    def parameters():
        weight, bias = (weights(x, size), biases(x, size)) if net.chance(0.85) else (None, None)
        return weight, bias, biases(x, size), variances(x, size), epsilon(x)

    weight, bias, mean, variance, eps = g.shared(("batch norm", x.dtype, size), parameters)
    if weight is None or net.chance(0.85):
        return layers.batch_norm(x, weight, bias, mean, variance, eps)
    weight, bias, mean, variance = (op.reshape(p, along(x, 1)) for p in (weight, bias, mean, variance))
    scale = op.mul(weight, op.rsqrt(op.add(variance, eps)))
    return op.add(op.mul(x, scale), op.sub(bias, op.mul(mean, scale)))


@step(12)
def arithmetic(g, x):
    """A chain of Mul, Add, Sub and Div with constants, mostly along one axis."""
    net, axis = x.net, _axis(x)
    for _ in range(net.choose(1, 1, 2, 2, 3)):
        whole = tuple(size or 1 for size in x.shape)
        odd = net.choose((), (1,), along(x, _axis(x)), whole[-2:], (1, *along(x, 0)))
        shape, function = (
            odd if net.chance(0.25) else along(x, axis),
            net.choose(op.mul, op.add, op.sub, op.div),
        )
        operand = (
            biases(x, shape)
            if function in (op.add, op.sub)
            else weights(x, shape, divisor=function is op.div)
        )
        operand = net.choose(-1.5, 0.5, 1.0, 2.0) if net.chance(0.12) else operand
        x = function(operand, x) if function is not op.div and net.chance(0.3) else function(x, operand)
    return x


@step(8)
def native_norm(g, x):
    net, kind, eps = x.net, x.net.choose("layer", "layer", "rms", "instance", "group", "l2"), epsilon(x)
    if kind == "l2":
        return layers.normalize(x, _axis(x), max(eps, 1e-3))
    count = min(net.choose(1, 1, 2), x.rank)
    shape = x.shape[-count:] if kind in ("layer", "rms") else (_channels(x),)
    _require(all(shape))
    weight, bias = (make(x, shape) if net.chance(0.75) else None for make in (weights, biases))
    if kind == "layer":
        return layers.layer_norm(x, count, weight, bias, eps)
    if kind == "rms":
        return layers.rms_norm(x, count, weight, eps)
    if kind == "group":
        return layers.group_norm(x, _divisor(x, shape[0]), weight, bias, eps)
    return layers.instance_norm(x, weight, bias, eps)


@step(4)
def spelled_norm(g, x):
    return spellings.Speller(x.net).norm(x)[0]


@step(9)
def activation(g, x):
    return x.net.choose(
        *[op.relu] * 6,
        op.silu,
        op.tanh,
        op.absolute,
        op.neg,
        op.identity,
        lambda x: op.gelu(x, x.net.choose("none", "tanh")),
        lambda x: op.leaky_relu(x, x.net.choose(0.125, -0.5)),
        lambda x: op.prelu(x, weights(x, _channels(x, 2))),
        lambda x: op.clip(x, x.net.choose(0.0, 0.5), x.net.choose(None, 2.0)),
    )(x)


@step(8)
def layout(g, x):
    net, axis, dims = x.net, x.net.random.randrange(x.rank), op.sizes(x)
    form = net.choose("flatten", "transpose", "transpose", "merge", "part", "swap", "squeeze", "unsqueeze")
    if form == "flatten":
        return op.flatten(x)
    if form == "transpose":
        return op.transpose(x, net.random.sample(range(x.rank), x.rank))
    if form == "unsqueeze":
        return op.unsqueeze(x, net.choose(axis, x.rank))
    if form == "squeeze":
        _require(1 in x.shape)
        return op.squeeze(x, x.shape.index(1))
    if form == "merge":
        return op.reshape(x, [*dims[:axis], -1, *dims[axis + 2 :]])
    if form == "swap":
        return op.reshape(x, [*dims[:axis], *dims[axis : axis + 2][::-1], *dims[axis + 2 :]])
    return op.reshape(x, [*dims[:axis], _divisor(x, x.shape[axis] or 1), -1, *dims[axis + 1 :]])


@step(5)
def pieces(g, x):
    net, axis, form = x.net, _axis(x), x.net.choose("split", "split", "slice", "slice", "pick", "ghost")
    if form == "slice":
        return op.cut(x, axis, net.choose(0, 1, -2), net.choose(2, -1, 2**63 - 1), net.choose(1, 1, 2))
    if form == "pick":
        return op.pick(x, axis, net.choose(0, -1, 1))
    _require((size := x.shape[axis] or 0) > 1)
    first = net.choose(size // 2, 1)
    parts = op.split(x, [first, size - first], axis)
    if form == "split":
        return net.choose(parts, parts[::-1], parts[:1], parts[1:])
    return op.concat([batch_norm(g, part) for part in net.choose(parts, parts, parts[::-1])], axis)


@step(2)
def gather(g, x):
    """A permutation, or positions that may repeat."""
    axis, random = _axis(x), x.net.random
    _require(size := x.shape[axis])
    return op.gather(x, axis, x.net.choose(random.sample, random.choices)(range(size), k=size))


@step(2)
def between_casts(g, x):
    """How mixed precision runs a batch norm."""
    _require(x.dtype in (torch.float16, torch.bfloat16))
    y = batch_norm(g, op.cast(x, torch.float32))
    return op.cast(op.relu(y) if x.net.chance(0.3) else y, x.dtype)


@step(4)
def concat(g, x):
    axis = _axis(x)

    def fits(other):
        return all(a == axis or x.shape[a] == other.shape[a] for a in range(x.rank))

    operands = [x, *(g.like(x, fits) for _ in range(x.net.choose(1, 1, 2)))]
    if None not in x.shape and x.net.chance(0.2):
        operands.append(biases(x, x.shape))
    return op.concat(x.net.random.sample(operands, len(operands)), axis)


@step(8)
def join(g, x):
    """A residual, a gate, or a tensor that is broadcast."""
    net, other = x.net, g.like(x, lambda v: all(a in (b, 1) for a, b in zip(v.shape, x.shape, strict=True)))
    other = op.reduce_mean(other, [_axis(x)], net.chance(0.8)) if net.chance(0.2) else other
    a, b = net.choose((x, other), (other, x))
    form = net.choose(op.add, op.add, op.add, op.sub, op.mul, op.add_scaled, op.total)
    if form is op.total:
        return op.total([a, b, net.choose(a, biases(x, along(x, _axis(x))))])
    return form(a, b, -0.5) if form is op.add_scaled else form(a, b)


@step(6)
def window(g, x):
    net, form = x.net, x.net.choose("max", "avg", "global", "pad", "pad", "upsample", "shuffle")
    _require(x.rank == 4 if form == "shuffle" else x.rank >= 3)
    if form == "shuffle":
        return (
            layers.pixel_shuffle(x, net.choose("CRD", "DCR"))
            if net.chance(0.6)
            else layers.pixel_unshuffle(x)
        )
    if form == "global":
        return layers.global_pool(x, net.choose("avg", "max"))
    if form == "upsample":
        return layers.upsample(x, net.choose("nearest", "linear"))
    if form == "pad":
        mode = net.choose("constant", "constant", "reflect", "edge", "wrap" if net.opset >= 19 else "edge")
        crops, axes = mode == "constant" and net.chance(0.2), x.rank - net.choose(2, 2, 1)
        pads = [(net.choose(0, 1), net.choose(0, -1 if crops else 1)) for _ in range(axes)]
        return layers.pad(x, pads, mode, net.choose(0.0, 0.0, 1.5))
    kernel, stride, pad = net.choose(2, 3), net.choose(1, 2), net.choose(0, 1)
    _require(all(size + 2 * pad >= kernel for sample in x.samples for size in sample.shape[2:]))
    return layers.pool(x, form, kernel=kernel, stride=stride, pad=pad, counts_padding=net.chance(0.5))


@step(3)
def reduction(g, x):
    axes = sorted({x.net.random.randrange(x.rank) for _ in range(2)})
    return x.net.choose(op.reduce_mean, op.reduce_sum, op.reduce_max)(x, axes, x.net.chance(0.5))


@step(4)
def branches(g, x):
    """Parallel convolutions and identity branches, each with or without a batch norm, summed."""
    net, channels, stride = x.net, _channels(x), x.net.choose(1, 1, 1, 2)

    def branch():
        y = x
        if stride > 1 or net.chance(0.75):
            groups, dilation = net.choose(1, 1, _divisor(x, channels)), net.choose(1, 1, 1, 2)
            kernel = [net.choose(1, 3, 3, 2) for _ in x.shape[2:]]
            reaches = [dilation * (taps - 1) for taps in kernel]
            befores = [net.choose(*[reach // 2] * 5, 0, reach) for reach in reaches]
            pads = [(before, reach - before) for before, reach in zip(befores, reaches, strict=True)]
            weight = g.weight(x, (channels, channels // groups, *kernel))
            options = {"pads": pads, "stride": stride, "dilation": dilation, "groups": groups}
            y = layers.conv(x, weight, g.bias(x, channels), **options)
        return net.choose(batch_norm, batch_norm, arithmetic)(g, y) if net.chance(0.6) else y

    addends = [branch() for _ in range(net.choose(2, 2, 3))]
    addends += [g.like(x, lambda v: v.shape == x.shape)] * net.chance(0.2)
    return reduce(lambda a, b: net.choose(op.add, op.add, op.sub)(*net.choose((a, b), (b, a))), addends)


@step(2)
def shape_reader(g, x):
    other = x.net.choose(*g.values)
    if other.shape == x.shape and x.net.chance(0.5):
        return op.reshape_like(x, other)
    return op.div(x, op.size(other, x.net.random.randrange(other.rank)))


@step(2)
def cast(g, x):
    return op.cast(x, x.net.choose(*dict.fromkeys(g.dtypes)))
