"""Kernel calls that every host must get right, and what right is: the spec's formula in NumPy's float64."""

import math
from dataclasses import dataclass, field, replace

import ml_dtypes
import numpy as np

from normfuse.formats.variant import dtype_of
from normfuse.passes.spec import KernelSpec

DTYPES = {"float32": np.float32, "float16": np.float16, "bfloat16": ml_dtypes.bfloat16}


def spec(kind, channels, axis=-1, groups=1, **options):
    return KernelSpec(kind, channels, axis, groups, **{"eps": 1e-5, "weight": True, "bias": True, **options})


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
            shape = (self.spec.channels,) if name in self.spec.parameters else self.shape
            values = random.normal(0.3, 1.5, self.shapes.get(name, shape))
            return np.asarray(values, DTYPES[dtype_of(self.spec, name)])

        return [operand(name) for name in self.spec.operands]


ADD = {"before": "x + residual", "after": ("norm", "before")}
LAYER = spec("layer", 768)
BLOCK = spec("layer", 77, before="x + pre_bias + residual", after=("gelu(norm * scale + shift)", "before"))
GROUP = spec("group", 30, 1, 3, before="x + residual", after=("silu(norm)",))
CHANNELS = spec("layer", 21, 1, after=("gelu_tanh(norm)",))
ADAIN = spec("group", 12, 1, 12, weight=False, bias=False, dtype="float16", after=("relu(norm * scale)",))
AFFINE = spec("affine", 19, 1, after=("relu(norm)",))
T5 = spec("rms", 520, bias=False, dtype="float16", rounds_before_weight=True, **ADD)
BARE = {"weight": False, "bias": False}
DIT = spec(
    "layer",
    48,
    **BARE,
    before="residual + gate * x",
    after=("norm * scale + shift", "norm * scale2 + shift2", "before"),
)
TASNET = spec("group", 20, 1, before="leaky_relu(x, factor)", after=("hardswish(norm) + residual",))
GATED = spec("rms", 40, bias=False, dtype="float16", after=("norm * silu(gate) * scale",))
RESPONSE = spec("response", 20, 1, 20, **BARE, before="gelu(x)", after=("before + (norm * factor + offset)",))
ROTARY = spec("rms", 40, bias=False, after=("norm * scale + swapped * factor * scale2",))
PAIRS = spec(
    "rms",
    40,
    bias=False,
    dtype="bfloat16",
    float32_tables=True,
    after=("norm * table + swapped_pairs * factor * table2",),
)
ROTARY_TABLES = dict.fromkeys(("table", "table2"), (1, 5, 1, 40))
SANDWICH = spec(
    "rms", 72, bias=False, after=("residual + norm",), then=spec("layer", 72, after=("norm * scale",))
)
PADDED = spec("group", 6, 1, 3, after=("relu(norm)",), pads=((1, 2), (3, 1)), pad_mode="reflect")

ADJACENT = [
    Case(RESPONSE, (2, 20, 5, 7)),
    Case(RESPONSE, (1, 20, 70, 61)),
    Case(RESPONSE, (3, 20, 1, 1)),
    Case(replace(RESPONSE, axis=-1), (2, 5, 7, 20)),
    Case(replace(RESPONSE, axis=-1), (1, 70, 61, 20)),
    Case(ROTARY, (2, 5, 3, 40), {"scale": (1, 5, 1, 40), "scale2": (1, 5, 1, 40)}),
    Case(replace(ROTARY, kind="layer", channels=6, dtype="bfloat16"), (7, 6)),
    Case(PAIRS, (2, 5, 3, 40), ROTARY_TABLES),
    Case(replace(PAIRS, kind="affine", channels=6, weight=False), (3, 2, 3, 2, 6), {"table": (2, 1, 2, 6)}),
    Case(SANDWICH, (3, 11, 72), {"next_scale": (3, 1, 72)}),
    Case(PADDED, (2, 6, 5, 21)),
    Case(replace(PADDED, groups=1, pad_mode="edge", **ADD), (1, 6, 131, 127)),
    Case(replace(PADDED, pads=((40, 0),), pad_mode="zeros"), (2, 6, 33)),
    Case(replace(PADDED, pads=((0, 2),), dtype="float16"), (2, 6, 3, 4)),
    Case(replace(PADDED, kind="layer", groups=1), (2, 6, 19, 18)),
]
"""What is not elementwise."""

CASES = [
    Case(DIT, (2, 5, 48), dict.fromkeys(("gate", "scale", "shift", "scale2", "shift2"), (2, 1, 48))),
    Case(TASNET, (2, 20, 333)),
    Case(GATED, (3, 7, 40), {"scale": (3, 7, 1)}),
    Case(LAYER, (768,)),
    Case(LAYER, (3, 67, 768)),
    Case(spec("layer", 1), (5, 1)),
    Case(spec("layer", 3, eps=0.1, eps_place="outside"), (41, 3)),
    Case(spec("layer", 35, -2), (4, 5, 7)),
    Case(spec("layer", 4099, dtype="bfloat16", float32_parameters=True), (9, 4099)),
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

_erfc = np.vectorize(math.erfc, otypes=[float])
FUNCTIONS = {
    **{name: getattr(np, name) for name in ("abs", "sqrt", "expm1", "sin", "tanh")},
    "erf": np.vectorize(math.erf, otypes=[float]),
    "sigmoid": lambda v: 1 / (1 + np.exp(-v)),
    "softplus": lambda v: np.logaddexp(v, 0),
    "at_least": np.maximum,
    "at_most": np.minimum,
    "relu": lambda v: np.maximum(v, 0),
    "leaky_relu": lambda v, a: np.where(v < 0, a * v, v),
    "clip": np.clip,
    "hardsigmoid": lambda v, a, b: np.clip(a * v + b, 0, 1),
    "hardswish": lambda v: v * np.clip(v / 6 + 0.5, 0, 1),
    "elu": lambda v, a: np.where(v < 0, a * np.expm1(v), v),
    "selu": lambda v, a, b: b * np.where(v < 0, a * np.expm1(v), v),
    "celu": lambda v, a: np.where(v < 0, a * np.expm1(v / a), v),
    "silu": lambda v: v / (1 + np.exp(-v)),
    "swish": lambda v, a: v / (1 + np.exp(-a * v)),
    "gelu": lambda v: v * _erfc(-v / math.sqrt(2)) / 2,
    "gelu_tanh": lambda v: v * (1 + np.tanh(math.sqrt(2 / math.pi) * (v + 0.044715 * v**3))) / 2,
    "mish": lambda v: v * np.tanh(np.logaddexp(v, 0)),
    "softsign": lambda v: v / (1 + abs(v)),
}
"""Written apart from the product's definitions. Python itself reads the expressions."""


def expected(spec, operands, first_output=None):
    """The outputs in float64. `then` reads `first_output`, as it has been rounded."""
    named, dtype = dict(zip(spec.own_operands, operands, strict=False)), operands[0].dtype
    shape = np.broadcast_shapes(*(named[n].shape for n in spec.before_operands if n not in spec.parameters))
    along = (-1, *[1] * (len(shape) - 2)) if spec.axis == 1 else shape[spec.axis :]
    named = {name: v.reshape(along) if name in spec.parameters else v for name, v in named.items()}
    before = eval(spec.before, dict(FUNCTIONS), named).astype(dtype).astype(np.float64)
    wide = {name: value.astype(np.float64) for name, value in named.items()}
    y = _normalized(spec, before)
    y = y.astype(dtype).astype(np.float64) if spec.rounds_before_weight else y
    y = y * wide.get("weight", 1) + wide.get("bias", 0)
    results = {"before": before, "norm": y, "swapped": np.roll(y, spec.channels // 2, -1)}
    results["swapped_pairs"] = y[..., np.minimum(np.arange(y.shape[-1]) ^ 1, y.shape[-1] - 1)]
    outputs = [eval(text, dict(FUNCTIONS), wide | results) for text in spec.after]
    pads = [*[(0, 0)] * (len(shape) - len(spec.pads)), *spec.pads]
    outputs[0] = np.pad(outputs[0], pads, spec.pad_mode.replace("zeros", "constant"))
    return outputs + (expected(spec.then, [first_output, *operands[len(named) :]]) if spec.then else [])


def _normalized(spec, x):
    if spec.kind == "affine":
        return x
    if spec.kind in ("group", "response") and spec.axis == -1:
        return np.moveaxis(_normalized(replace(spec, axis=1), np.moveaxis(x, -1, 1)), 1, -1)
    if spec.kind == "response":
        lengths = np.sqrt((x * x).sum(tuple(range(2, x.ndim)), keepdims=True))
        return x * lengths / (lengths.mean(1, keepdims=True) + spec.eps)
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
    """To a few float32 ulps of the largest value and a rounding to the dtype. A plain sum is exact."""
    exact, dtype = expected(spec, operands, outputs[0]), operands[0].dtype
    assert [(o.shape, o.dtype) for o in outputs] == [(y.shape, dtype) for y in exact]
    ulp = float(ml_dtypes.finfo(dtype).eps)
    roundings = 2 if spec.rounds_before_weight else 0.5
    for output, y in zip(outputs, exact, strict=True):
        atol = 3 * np.finfo(np.float32).eps * np.abs(y).max()
        np.testing.assert_allclose(output.astype(np.float64), y, rtol=roundings * ulp, atol=atol)
    if "before" in spec.after and set(spec.before.split()[1::2]) == {"+"}:
        index = spec.after.index("before")
        np.testing.assert_array_equal(outputs[index], exact[index].astype(dtype))
