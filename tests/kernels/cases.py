"""Kernel calls that every host must get right, and what right is: the spec's formula in NumPy's float64."""

import math
from dataclasses import dataclass, field, replace

import ml_dtypes
import numpy as np

from normfuse.formats.variant import STRIDED, dtype_of
from normfuse.passes.spec import KernelSpec

DTYPES = {"float32": np.float32, "float16": np.float16, "bfloat16": ml_dtypes.bfloat16}


def spec(kind, channels, axis=-1, groups=1, **options):
    return KernelSpec(kind, channels, axis, groups, **{"eps": 1e-5, "gain": True, "bias": True, **options})


@dataclass(frozen=True)
class Case:
    spec: KernelSpec
    shape: tuple[int, ...]
    shapes: dict = field(default_factory=dict)
    """Of the operands that broadcast."""

    def __str__(self):
        shapes = (self.shape, *self.shapes.values())
        return "-".join([self.spec.kind, self.spec.dtype, *("x".join(map(str, s)) for s in shapes)])

    def operands(self, seed=0):
        random = np.random.default_rng(seed)

        def operand(name):
            shape = self.shape if name == "x" or name in STRIDED else (self.spec.channels,)
            values = random.normal(0.3, 1.5, self.shapes.get(name, shape))
            return np.asarray(values, DTYPES[dtype_of(self.spec, name)])

        return [operand(name) for name in self.spec.operands]


LAYER = spec("layer", 768)
BLOCK = spec(
    "layer", 77, pre_bias=True, residual=True, gives_sum=True, scale=True, shift=True, activation="gelu"
)
GROUP = spec("group", 30, 1, 3, residual=True, activation="silu")
CHANNELS = spec("layer", 21, 1, activation="gelu_tanh")
ADAIN = spec("group", 12, 1, 12, gain=False, bias=False, scale=True, dtype="float16", activation="relu")
AFFINE = spec("affine", 19, 1, activation="relu")
T5 = spec("rms", 520, bias=False, dtype="float16", rounds_before_gain=True, residual=True, gives_sum=True)
BARE = {"gain": False, "bias": False}

CASES = [
    Case(LAYER, (768,)),
    Case(LAYER, (3, 67, 768)),
    Case(spec("layer", 1), (5, 1)),
    Case(spec("layer", 3, eps=0.1, eps_place="outside"), (41, 3)),
    Case(spec("layer", 35, -2), (4, 5, 7)),
    Case(spec("layer", 4099, dtype="bfloat16", wide_parameters=True), (9, 4099)),
    Case(BLOCK, (3, 5, 77)),
    Case(BLOCK, (3, 5, 77), {"residual": (1, 5, 77), "scale": (3, 1, 77), "shift": (77,)}),
    Case(BLOCK, (5, 5, 77), {"x": (5, 77), "scale": (5, 5, 1), "shift": ()}),
    Case(BLOCK, (3, 3, 3, 77), {"residual": (3, 1, 3, 77), "scale": (1, 3, 1, 77), "shift": (3, 1, 1, 1)}),
    Case(T5, (2, 33, 520)),
    Case(spec("l2", 50, **BARE, eps=11.0, eps_place="floor"), (40, 50)),
    Case(spec("l2", 6, 1, **BARE, eps_place="none"), (2, 6, 5, 7)),
    Case(CHANNELS, (2, 21, 21, 21)),
    Case(CHANNELS, (2, 21, 3)),
    Case(CHANNELS, (7, 21)),
    Case(GROUP, (30, 30, 5, 5)),
    Case(GROUP, (2, 30, 2, 1)),
    Case(GROUP, (4, 30)),
    Case(GROUP, (2, 30, 3, 4, 5), {"residual": (2, 30, 1, 1, 1)}),
    Case(GROUP, (2, 30, 9, 9), {"residual": (9, 1)}),
    Case(GROUP, (1, 30, 131, 127)),
    Case(replace(GROUP, axis=-1), (2, 30, 5, 30), {"residual": (2, 1, 1, 30)}),
    Case(ADAIN, (3, 12, 12, 12), {"scale": (3, 12, 1, 1)}),
    Case(AFFINE, (2, 19, 5, 7)),
    Case(AFFINE, (6, 19)),
]

_ACTIVATIONS = {
    None: lambda v: v,
    "relu": lambda v: np.maximum(v, 0),
    "silu": lambda v: v / (1 + np.exp(-v)),
    "gelu": lambda v: v * np.vectorize(math.erfc)(-v / math.sqrt(2)) / 2,
    "gelu_tanh": lambda v: v * (1 + np.tanh(math.sqrt(2 / math.pi) * (v + 0.044715 * v**3))) / 2,
}


def expected(spec, operands):
    """y in float64, and the sum."""
    named = dict(zip(spec.operands, operands, strict=True))
    shape = np.broadcast_shapes(named["x"].shape, named.get("residual", named["x"]).shape)
    along = (-1, *[1] * (len(shape) - 2)) if spec.axis == 1 else shape[spec.axis :]
    total = named["x"] + named["pre_bias"].reshape(along) if spec.pre_bias else named["x"]
    total = total + named["residual"] if spec.residual else total
    wide = {name: value.astype(np.float64) for name, value in named.items()}
    y = _normalized(spec, total.astype(np.float64))
    y = y.astype(total.dtype).astype(np.float64) if spec.rounds_before_gain else y
    y = y * wide["gain"].reshape(along) if spec.gain else y
    y = y + wide["bias"].reshape(along) if spec.bias else y
    return _ACTIVATIONS[spec.activation](y * wide.get("scale", 1) + wide.get("shift", 0)), total


def _normalized(spec, x):
    if spec.kind == "affine":
        return x
    if spec.kind == "group" and spec.axis == -1:
        return np.moveaxis(_normalized(replace(spec, axis=1), np.moveaxis(x, -1, 1)), 1, -1)
    v = x.reshape(len(x), spec.groups, -1) if spec.kind == "group" else x
    axes = 2 if spec.kind == "group" else 1 if spec.axis == 1 else tuple(range(spec.axis, 0))
    v = v - v.mean(axes, keepdims=True) if spec.kind in ("layer", "group") else v
    s = (v * v).sum(axes, keepdims=True) if spec.kind == "l2" else (v * v).mean(axes, keepdims=True)
    root = {
        "inside": np.sqrt(s + spec.eps),
        "outside": np.sqrt(s) + spec.eps,
        "floor": np.maximum(np.sqrt(s), spec.eps),
        "none": np.where(s == 0, 1, np.sqrt(s)),
    }[spec.eps_place]
    return (v / root).reshape(x.shape)


def assert_right(spec, operands, outputs):
    """y is within a few float32 ulps of the largest value and a rounding to its dtype; the sum is exact."""
    y, total = expected(spec, operands)
    assert [(o.shape, o.dtype) for o in outputs] == [(y.shape, total.dtype)] * (1 + spec.gives_sum)
    ulp = float(ml_dtypes.finfo(total.dtype).eps)
    roundings = 2 if spec.rounds_before_gain else 0.5
    atol = 3 * np.finfo(np.float32).eps * np.abs(y).max()
    np.testing.assert_allclose(outputs[0].astype(np.float64), y, rtol=roundings * ulp, atol=atol)
    if spec.gives_sum:
        np.testing.assert_array_equal(outputs[1], total)
