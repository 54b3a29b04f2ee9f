"""The arithmetic of a kernel spec as TVM expressions, which every schedule shares.

A schedule decides who loads what and how sums are taken. Values here are float32, scalars or vectors of any
one width, and the methods run inside an open `IRBuilder`.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

from tvm.script.ir_builder import tirx as T

from normfuse.passes.spec import KernelSpec

Expr = Any
Operands = Callable[[str], Expr]
"""Gives the named operand's float32 value at the elements being computed."""

# Minimax fits, lowest power first: 2^f on |f| <= 1/2, to 1e-7 relative, and log2 of the normal
# distribution's tail beyond x >= 0, weighted so that GELU is off by at most 6e-8.
_EXP2 = (1.0, 0.693146978, 0.24022242, 0.0555073376, 0.00967151798, 0.00132647423)
_LOG2_TAIL = (
    -1.0,
    -1.15111015,
    -0.459153857,
    -0.0526869235,
    0.00736483028,
    -0.000380169134,
    -8.27349145e-05,
    1.7449496e-05,
    -1.02096351e-06,
)
_LOG2_E = math.log2(math.e)


def lanes(value: Expr) -> int:
    return value.ty.dtype.lanes


def vector(dtype: str, width: int) -> str:
    return dtype if width == 1 else f"{dtype}x{width}"


def splat(value: Expr, width: int) -> Expr:
    return value if width == lanes(value) else T.broadcast(value, width)


def constant(number: float, like: Expr) -> Expr:
    return splat(T.float32(number), lanes(like))


def cast(value: Expr, dtype: str) -> Expr:
    return T.cast(value, vector(dtype, lanes(value)))


def bits_as(value: Expr, dtype: str) -> Expr:
    return T.reinterpret(vector(dtype, lanes(value)), value)


def _polynomial(coefficients: Sequence[float], x: Expr) -> Expr:
    result = constant(coefficients[-1], x)
    for coefficient in reversed(coefficients[:-1]):
        result = result * x + constant(coefficient, x)
    return T.Bind(result)


class Arithmetic:
    """One spec's arithmetic. A device overrides the steps that it has instructions for."""

    def __init__(self, spec: KernelSpec) -> None:
        self.spec = spec

    @property
    def centred(self) -> bool:
        return self.spec.kind in ("layer", "group")

    def storage(self, dtype: str) -> str:
        """The type to declare a buffer of `dtype` with. TVM's own bfloat16 loads can be cast as integers."""
        return "uint16" if dtype == "bfloat16" else dtype

    def widen(self, stored: Expr, dtype: str) -> Expr:
        """The float32 value of what was loaded from a buffer of `dtype`."""
        if dtype == "bfloat16":
            return bits_as(cast(stored, "uint32") << 16, "float32")
        return cast(stored, "float32")

    def narrow(self, value: Expr) -> Expr:
        """What to store in a buffer of the spec's dtype: the nearest value, ties to even."""
        if self.spec.dtype != "bfloat16":
            return cast(value, self.spec.dtype)
        value = T.Bind(value)
        bits = bits_as(value, "uint32")
        # Only float32 parameters can bring a NaN with low bits set, which rounding would turn into zero.
        if self.spec.wide_parameters:
            bits = T.Bind(T.Select(T.isnan(value), splat(T.uint32(0x7FC00000), lanes(value)), bits))
        return cast((bits + ((bits >> 16) & 1) + 0x7FFF) >> 16, "uint16")

    def rounded(self, value: Expr) -> Expr:
        return T.Bind(self.widen(self.narrow(value), self.spec.dtype))

    def sum(self, operand: Operands) -> Expr:
        """What the norm reads: (x + pre_bias) + residual."""
        value = T.Bind(operand("x"))
        for name in ("pre_bias", "residual"):
            if name in self.spec.operands:
                value = (T.Bind if self.spec.wide_sum else self.rounded)(value + operand(name))
        return value

    def inverse_root(self, mean_square: Expr) -> Expr:
        """The factor that normalizes, from the variance or, where nothing is centred, the mean of squares."""
        spec = self.spec
        s = T.Bind(mean_square * constant(spec.channels, mean_square) if spec.kind == "l2" else mean_square)
        zero, one, eps = constant(0, s), constant(1, s), constant(spec.eps, s)
        if spec.eps_place == "inside":
            return T.Bind(one / T.sqrt(s + eps))
        root = T.Bind(T.sqrt(s))
        if spec.eps_place == "outside":
            return T.Bind(one / (root + eps))
        if spec.eps_place == "floor":
            return T.Bind(one / T.Select(root < eps, eps, root))
        return T.Bind(T.Select(root <= zero, zero, one / root))

    def output(self, normalized: Expr, operand: Operands) -> Expr:
        """Everything after normalize(sum), short of the last rounding."""
        value = self.rounded(normalized) if self.spec.rounds_before_gain else normalized
        for factor, addend in (("gain", "bias"), ("scale", "shift")):
            if factor in self.spec.operands:
                value = value * operand(factor)
            if addend in self.spec.operands:
                value = value + operand(addend)
        return self.activate(T.Bind(value))

    def activate(self, x: Expr) -> Expr:
        zero, one = constant(0, x), constant(1, x)
        match self.spec.activation:
            case "relu":
                return T.Select(x < zero, zero, x)  # A maximum would lose NaN.
            case "silu":
                return self.quotient(x, one + self.exp2(x * constant(-_LOG2_E, x)))
            case "gelu_tanh":  # (1 + tanh(u)) / 2 is the sigmoid of 2u.
                k = -2 * math.sqrt(2 / math.pi) * _LOG2_E
                return self.quotient(x, one + self.exp2(x * _polynomial((k, k * 0.044715), T.Bind(x * x))))
            case "gelu":
                tail = T.Bind(self.exp2(_polynomial(_LOG2_TAIL, T.Bind(T.abs(x)))))
                return x * T.Select(x < zero, tail, one - tail)
        return x

    def quotient(self, x: Expr, divisor: Expr) -> Expr:
        return x / divisor

    def exp2(self, x: Expr) -> Expr:
        """2^x, down to zero and up to infinity. TVM's own becomes one libm call a lane on a CPU."""
        x = T.Bind(T.min(T.max(x, constant(-127, x)), constant(128, x)))
        # Adding this rounds x to a whole number, and leaves that number's biased exponent in the low bits.
        rounder = constant(1.5 * 2**23 + 127, x)
        shifted = T.Bind(x + rounder)
        power = bits_as(bits_as(shifted, "int32") << 23, "float32")
        return _polynomial(_EXP2, T.Bind(x - (shifted - rounder))) * power
