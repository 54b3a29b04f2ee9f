"""What a frontend states about an operator: how the exponents of its operands and its results are related."""

from collections.abc import Hashable
from dataclasses import dataclass
from enum import Enum, auto

Slot = Hashable
"""Where an operator takes an operand: a position in ONNX, and a name in torch."""

EXACT_POWERS = (1, 2, 3, 0.5, -0.5, -1, -2)
"""Runtimes compute these by products and roots, which commute with a power of two to the last bit."""


class Role(Enum):
    MATMUL = auto()
    """Any sum of products: also a convolution, or attention."""
    NORM = auto()
    LOOKUP = auto()
    SUM = auto()
    REDUCTION = auto()
    FLOOR = auto()
    MOVE = auto()
    """It only moves or picks numbers."""
    OTHER = auto()


@dataclass(frozen=True)
class Factor:
    """Operands that share one exponent, which enters that of the results `power` times."""

    slots: tuple[Slot, ...]
    power: float = 1
    epsilon_power: int = 0
    """The operator's epsilon is added to this power of them."""


@dataclass(frozen=True)
class Law:
    """An operand that it does not name is *pinned* to the exponent 0, as are results with no factors."""

    role: Role = Role.OTHER
    factors: tuple[Factor, ...] = ()
    addends: tuple[Slot, ...] = ()
    """They have the exponent of the results, as a bias does."""
    logits: tuple[Slot, ...] = ()
    """They enter a softmax, where all very negative numbers act alike."""
    passed: tuple[int, ...] = ()
    """The outputs that have the exponent of the first factor instead, as the sum that a norm reads does."""


def tied(role: Role, *slots: Slot) -> Law:
    """f(c * a, c * b) = c * f(a, b)"""
    return Law(role, (Factor(slots),))


def product(role: Role, *slots: Slot, addends: tuple[Slot, ...] = ()) -> Law:
    return Law(role, tuple(Factor((slot,)) for slot in slots), addends)


def quotient(dividend: Slot, divisor: Slot) -> Law:
    return Law(factors=(Factor((dividend,)), Factor((divisor,), -1)))


def power(slot: Slot, exponent: float | None, role: Role = Role.OTHER) -> Law:
    return Law(role, (Factor((slot,), exponent),)) if exponent in EXACT_POWERS else Law()


def comparison(*slots: Slot) -> Law:
    """f(c * a, c * b) = f(a, b)"""
    return Law(factors=(Factor(slots, 0),))


def norm(inputs: tuple[Slot, ...], gain: Slot, bias: Slot, *, passed: tuple[int, ...] = ()) -> Law:
    return Law(Role.NORM, (Factor(inputs, 0, epsilon_power=2), Factor((gain,))), (bias,), passed=passed)


def batch_norm(x: Slot, mean: Slot, variance: Slot, gain: Slot, bias: Slot) -> Law:
    """With stored statistics."""
    factors = Factor((x, mean)), Factor((gain,)), Factor((variance,), -0.5, epsilon_power=1)
    return Law(Role.OTHER, factors, (bias,))


def einsum(equation: str, *slots: Slot) -> Law:
    """With no index to sum over, it is an elementwise product."""
    given, arrow, kept = equation.partition("->")
    indices = [index for index in given if index.isalpha()]
    sums = any(index not in kept for index in indices) if arrow else len(set(indices)) < len(indices)
    return product(Role.MATMUL if sums else Role.OTHER, *slots)
