"""Random constants. At their default values, weights, biases and statistics make a wrong fold look right."""

import numpy as np
import torch


def is_half(dtype):
    return dtype in (torch.float16, torch.bfloat16)


def weights(x, shape, *, divisor=False):
    """Often all positive, since only those cross a ReLU, and sometimes with a zero or an extreme one."""
    net = x.net
    values = np.array(net.numbers.uniform(0.4, 1.8, shape))
    if net.chance(0.5):
        values *= net.numbers.choice([-1, 1], shape)
    if not divisor and net.chance(0.25):
        values.flat[net.random.randrange(values.size)] = net.choose(0, 0, 0, 1, 1e-6, 1e-2, 30)
    return net.constant(values, x.dtype)


def biases(x, shape):
    spread = x.net.choose(*[1] * 16, 0, 0, 20, 20 if is_half(x.dtype) else 1e5)
    return x.net.constant(x.net.numbers.normal(0, spread, shape), x.dtype)


def variances(x, shape):
    return x.net.constant(x.net.numbers.uniform(0.2, 3, shape), x.dtype)


def epsilon(x):
    """Mostly large enough to show when it is dropped or moved. ONNX holds it in float32."""
    small = () if is_half(x.dtype) else (1e-5, 1e-12)
    return float(np.float32(x.net.choose(0.3, 0.1, 1e-2, 1e-3, *small)))


def along(x, axis):
    """The shape of a constant that varies along one axis of `x`, with or without its leading ones."""
    return (1,) * x.net.choose(0, axis) + (x.shape[axis] or 1,) + (1,) * (x.rank - axis - 1)
