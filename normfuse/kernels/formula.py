"""The arithmetic of a kernel spec as TVM expressions, which every schedule shares.

A schedule decides who loads what and how sums are taken. Values here are float32, scalars or vectors of any
one width, and the methods run inside an open `IRBuilder`.
"""

import math
import operator
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from tvm.script.ir_builder import tirx as T

from normfuse.passes.expression import evaluate
from normfuse.passes.spec import EXCHANGES, KernelSpec

Expr = Any
Operands = Callable[[str], Expr]
"""A callback that gives the named operand's float32 value at the elements being computed."""

# These are minimax fits, lowest power first: 2^f on |f| <= 1/2, to 1e-7 relative, and log2 of the normal
# distribution's tail beyond x >= 0, weighted so that GELU is off by at most 6e-8.
EXP2 = (1.0, 0.693146978, 0.24022242, 0.0555073376, 0.00967151798, 0.00132647423)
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
# These Taylor series have as many terms as float32 can resolve on the range where each is used.
_EXPM1 = tuple(1 / math.factorial(n) for n in range(1, 8))
_ERF = tuple((-1) ** n * 2 / math.sqrt(math.pi) / math.factorial(n) / (2 * n + 1) for n in range(6))
_ATANH = tuple(1 / (2 * n + 1) for n in range(7))
_SIN = tuple((-1) ** n / math.factorial(2 * n + 1) for n in range(7))
_PI_PARTS = (3.140625, 2029 / 2**21, math.pi - 3.140625 - 2029 / 2**21)
"""Pi in three parts for range reduction. The first two have so few bits that their multiples are exact."""
ROUNDER = 1.5 * 2**23
"""Adding this constant rounds a float32 to an integer, and leaves that integer in the low bits."""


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


def polynomial(coefficients: Sequence[float], x: Expr) -> Expr:
    result = constant(coefficients[-1], x)
    for coefficient in reversed(coefficients[:-1]):
        result = result * x + constant(coefficient, x)
    return T.Bind(result)


class Arithmetic:
    """Emits a spec's arithmetic as TVM expressions. A device overrides the steps it has instructions for."""

    VARIABLES = "global"
    """The TVM storage scope whose small buffers become registers."""

    def __init__(self, spec: KernelSpec) -> None:
        self.spec = spec

    @property
    def centred(self) -> bool:
        return self.spec.kind in ("layer", "group")

    def storage(self, dtype: str) -> str:
        """The type to declare a buffer of `dtype` with. TVM's own bfloat16 loads can be cast as integers."""
        return "uint16" if dtype == "bfloat16" else dtype

    def opaque(self, value: Expr) -> Expr:
        """Pass `value` through a variable.

        TVM's analysis inlines plain bindings, which takes exponential time.
        """
        variable = T.alloc_buffer((1,), str(value.ty.dtype), scope=self.VARIABLES)
        T.buffer_store(variable, value, [0])
        return T.Bind(variable[0])

    def upcast(self, stored: Expr, dtype: str) -> Expr:
        """The float32 value of what was loaded from a buffer of `dtype`."""
        if dtype == "bfloat16":
            return bits_as(cast(stored, "uint32") << 16, "float32")
        return cast(stored, "float32")

    def downcast(self, value: Expr) -> Expr:
        """Round a float32 value to the storage type of the spec's dtype, to nearest with ties to even."""
        if self.spec.dtype != "bfloat16":
            return cast(value, self.spec.dtype)
        value = T.Bind(value)
        bits = bits_as(value, "uint32")
        # Only float32 parameters can bring a NaN with low bits set, which rounding would turn into zero.
        if self.spec.float32_parameters:
            bits = T.Bind(T.Select(T.isnan(value), splat(T.uint32(0x7FC00000), lanes(value)), bits))
        return cast((bits + ((bits >> 16) & 1) + 0x7FFF) >> 16, "uint16")

    def rounded(self, value: Expr) -> Expr:
        return T.Bind(self.upcast(self.downcast(value), self.spec.dtype))

    def before(self, operand: Operands) -> Expr:
        """Compute `before`, the norm's input."""
        x = T.Bind(operand("x"))
        each = T.Bind if self.spec.float32_sum else self.rounded
        return self._evaluate((self.spec.before,), {"x": x}, operand, each)[0]

    def rstd(self, mean_square: Expr) -> Expr:
        """The reciprocal standard deviation, from the variance or an uncentred norm's mean of squares."""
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

    def affine(self, normalized: Expr, operand: Operands) -> Expr:
        """Apply the weight and bias to normalized values, which gives the spec's `norm`."""
        value = self.rounded(normalized) if self.spec.rounds_before_weight else normalized
        if self.spec.weight:
            value = value * operand("weight")
        return self.opaque(value + operand("bias") if self.spec.bias else value)

    def after(self, norm: Expr, before: Expr, operand: Operands, swapped: Expr = None) -> list[Expr]:
        """The outputs of the `after` expressions, not yet rounded.

        `swapped` is the exchange that they read.
        """
        results = {"norm": norm, "before": before} | dict.fromkeys(EXCHANGES, swapped)
        return self._evaluate(self.spec.after, results, operand, T.Bind)

    def _evaluate(
        self, texts: tuple[str, ...], known: dict[str, Expr], operand: Operands, each: Callable[[Expr], Expr]
    ) -> list[Expr]:
        like = next(iter(known.values()))

        def on_vectors(function: Callable[..., Expr], *arguments: Expr) -> Expr:
            return self.opaque(
                function(*(constant(a, like) if isinstance(a, float) else a for a in arguments))
            )

        def divide(a: Expr, b: Expr) -> Expr:
            has_inverse = isinstance(b, float) and 2**-100 < abs(b) < 2**100
            return on_vectors(operator.mul, a, 1 / b) if has_inverse else on_vectors(operator.truediv, a, b)

        functions = {name: partial(on_vectors, function) for name, function in self._functions().items()}
        return evaluate(
            texts, lambda n: known[n] if n in known else operand(n), {**functions, "div": divide}, each
        )

    def _functions(self) -> dict[str, Callable[..., Expr]]:
        own = "at_least at_most expm1 sin erf tanh sigmoid softplus leaky_relu silu gelu gelu_tanh"
        plain = {"add": operator.add, "sub": operator.sub, "mul": operator.mul, "abs": T.abs, "sqrt": T.sqrt}
        return plain | {name: getattr(self, name) for name in own.split()}

    # These implement the functions of expressions. Each propagates NaN, which TVM's `min` and `max` do not.

    def at_least(self, x: Expr, bound: Expr) -> Expr:
        return T.Select(x < bound, bound, x)

    def at_most(self, x: Expr, bound: Expr) -> Expr:
        return T.Select(bound < x, bound, x)

    def leaky_relu(self, x: Expr, slope: Expr) -> Expr:
        return T.Select(x < constant(0, x), x * slope, x)

    def sigmoid(self, x: Expr) -> Expr:
        return T.Select(T.isnan(x), x, self._gated(constant(1, x), x * constant(-_LOG2_E, x)))

    def silu(self, x: Expr) -> Expr:
        return self._gated(x, x * constant(-_LOG2_E, x))

    def gelu_tanh(self, x: Expr) -> Expr:
        """The tanh approximation of GELU, using (1 + tanh(u)) / 2 = sigmoid(2u)."""
        k = -2 * math.sqrt(2 / math.pi) * _LOG2_E
        return self._gated(x, x * polynomial((k, k * 0.044715), T.Bind(x * x)))

    def gelu(self, x: Expr) -> Expr:
        tail = self.normal_tail(T.abs(x))
        return x * T.Select(x < constant(0, x), tail, constant(1, x) - tail)

    def erf(self, x: Expr) -> Expr:
        tails = self.normal_tail(T.abs(x) * constant(math.sqrt(2), x)) * constant(2, x)
        small = x * polynomial(_ERF, T.Bind(x * x))
        return T.Select(constant(0.5, x) < T.abs(x), _with_sign(constant(1, x) - tails, x), small)

    def expm1(self, x: Expr) -> Expr:
        large = self.exp2(x * constant(_LOG2_E, x)) - constant(1, x)
        return T.Select(constant(0.35, x) < T.abs(x), large, x * polynomial(_EXPM1, x))

    def tanh(self, x: Expr) -> Expr:
        less = self.opaque(self.expm1(T.Bind(T.abs(x) * constant(-2, x))))
        return _with_sign(self.quotient(T.abs(less), less + constant(2, x)), x)

    def softplus(self, x: Expr) -> Expr:
        """Softplus, using log(1 + u) = 2 atanh(u / (2 + u))."""
        u = self.opaque(self.exp2(T.abs(x) * constant(-_LOG2_E, x)))
        ratio = self.opaque(self.quotient(u, u + constant(2, x)))
        return self.at_least(x, constant(0, x)) + (ratio + ratio) * polynomial(_ATANH, T.Bind(ratio * ratio))

    def sin(self, x: Expr) -> Expr:
        """The sine. Beyond about 10,000 it is the sine of a number within one rounding of `x`."""
        shifted = T.Bind(x * constant(1 / math.pi, x) + constant(ROUNDER, x))
        turns, rest = T.Bind(shifted - constant(ROUNDER, x)), x
        for part in _PI_PARTS:
            rest = self.opaque(rest - turns * constant(part, x))
        rest = self.opaque(self.at_most(T.Bind(self.at_least(rest, constant(-1.6, x))), constant(1.6, x)))
        value = T.Bind(rest * polynomial(_SIN, T.Bind(rest * rest)))
        return bits_as(bits_as(value, "int32") ^ (bits_as(shifted, "int32") << 31), "float32")

    def _gated(self, x: Expr, exponent: Expr) -> Expr:
        return self.quotient(x, constant(1, x) + self.exp2(exponent))

    def normal_tail(self, beyond: Expr) -> Expr:
        return self.opaque(self.exp2(self.opaque(polynomial(_LOG2_TAIL, T.Bind(beyond)))))

    def quotient(self, x: Expr, divisor: Expr) -> Expr:
        """x / divisor, for a divisor of at least 1, which lets a device use a fast reciprocal."""
        return x / divisor

    def exp2(self, x: Expr) -> Expr:
        """2^x, saturating to zero and infinity.

        On a CPU, TVM's own version makes a libm call for each lane.
        """
        x = T.Bind(T.min(T.max(x, constant(-127, x)), constant(128, x)))
        rounder = constant(ROUNDER + 127, x)  # The 127 is float32's exponent bias.
        shifted = T.Bind(x + rounder)
        power = bits_as(bits_as(shifted, "int32") << 23, "float32")
        return polynomial(EXP2, T.Bind(x - (shifted - rounder))) * power


def _with_sign(magnitude: Expr, x: Expr) -> Expr:
    magnitude = T.Bind(magnitude)
    return T.Select(x < constant(0, x), constant(0, x) - magnitude, magnitude)
