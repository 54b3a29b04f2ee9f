"""Decide whether a polynomial is `g * (x - mean) / root(statistic, eps) + b`, with or without the mean."""

import math
from dataclasses import dataclass
from functools import partial
from operator import eq
from typing import Any, Literal

from normfuse.passes.recognize import algebra
from normfuse.passes.recognize.algebra import Axes, Count, External, Floor, Input, Mean, Subexpression
from normfuse.passes.recognize.frames import Frame
from normfuse.passes.recognize.polynomial import ONE, Polynomial, close
from normfuse.passes.spec import EpsilonPlace

Statistic = Literal["variance", "mean_square", "sum_of_squares"]


@dataclass(frozen=True)
class Formula:
    statistic: Statistic
    over: Axes
    eps: float
    eps_place: EpsilonPlace
    weight: Polynomial
    bias: Polynomial
    """Weight and bias are polynomials in external tensors alone."""
    correction: float


class LookAlike(Exception):
    """The value divides by the root of a statistic, but is no norm. The message says how it differs."""


def match(polynomial: Polynomial, x: Polynomial, frame: Frame) -> Formula | None:
    parts = polynomial.split(lambda atom: not isinstance(atom, External | Input | Mean))
    bias = parts.pop(ONE, Polynomial())
    divisors = [(atom, n) for monomial in parts for atom, n in monomial if n < 0 and _is_deviation(atom, n)]
    if not divisors or not any(isinstance(atom, Input) for part in parts.values() for atom in part.atoms):
        return None
    if len(parts) > 1 or len(next(iter(parts))) > 1 or not _is_external(bias):
        raise LookAlike("it is not one quotient by one root")
    (numerator,) = parts.values()
    factor, square, eps, place = _root(*divisors[0])
    square, correction, count = _biased(square)
    statistic, over, coefficient = _statistic(square, x, frame)
    if correction and (statistic != "variance" or count != algebra.count(frame.size(over))):
        raise LookAlike("its statistic is rescaled by a run-time size")
    centred = x - algebra.mean(x, over) if statistic == "variance" else x
    weight = numerator.split(lambda atom: not isinstance(atom, External)).get(
        next(iter(x.terms)), Polynomial()
    )
    if not weight or numerator != weight * centred:
        raise LookAlike("what it divides is not centred the way its statistic is")
    # factor * sqrt(c * s + eps) = factor * sqrt(c) * sqrt(s + eps / c), and likewise outside the root.
    unit = factor * math.sqrt(coefficient)
    eps /= coefficient if place == "inside" else unit
    return Formula(
        statistic, over, eps, place, weight * (1.0 if close(unit, 1) else 1 / unit), bias, correction
    )


def _is_external(polynomial: Polynomial) -> bool:
    return all(isinstance(atom, External) for atom in polynomial.atoms)


def _is_deviation(atom: Any, exponent: float) -> bool:
    """True if this power of an atom contains the square root of a statistic."""
    if not isinstance(atom, Subexpression | Floor) or not algebra.statistic_axes(atom.of):
        return False
    return exponent % 1 != 0 or any(_is_deviation(*power) for monomial, _ in atom.of for power in monomial)


def _root(divisor: Subexpression, exponent: float) -> tuple[float, Polynomial, float, EpsilonPlace]:
    """Split a divisor into `factor * root(square, eps)`. Returns factor, square, eps and the place of eps."""
    eps = divisor.of.constant_term
    rest = divisor.of - Polynomial.number(eps)
    atom, inner_exponent, factor = rest.as_atom()
    floored = isinstance(atom, Floor) and inner_exponent == 1 and not eps and factor > 0 and atom.at > 0
    if eps < 0:
        raise LookAlike("its epsilon is negative")
    if exponent == -0.5 and floored:
        return math.sqrt(factor), atom.of, math.sqrt(factor * atom.at), "floor"
    if exponent == -0.5:
        return 1.0, rest, eps, "inside"
    outer, root = (factor, atom.of) if floored else (1.0, rest)
    under, inner_exponent, factor = root.as_atom()
    if exponent != -1 or not isinstance(under, Subexpression) or inner_exponent != 0.5 or factor <= 0:
        raise LookAlike("it does not divide by a square root with one scalar epsilon")
    return (
        (outer * factor, under.of, outer * atom.at, "floor")
        if floored
        else (factor, under.of, eps, "outside")
    )


def _biased(square: Polynomial) -> tuple[Polynomial, float, Polynomial]:
    """Remove Bessel's factor n / (n - correction) for a dynamic size n.

    Returns the rest, the correction and n.
    """
    for atom in square.atoms:
        if isinstance(atom, Subexpression) and all(isinstance(inner, Count) for inner in atom.of.atoms):
            correction = -atom.of.constant_term
            count = atom.of + Polynomial.number(correction)
            factor = square.split(partial(eq, atom)).get(frozenset({(atom, -1)}))
            if len(count) == 1 and correction > 0 and factor and len(factor) == len(square):
                return factor * (algebra.power(count, -1) or Polynomial()), correction, count
    return square, 0.0, Polynomial()


def _statistic(square: Polynomial, x: Polynomial, frame: Frame) -> tuple[Statistic, Axes, float]:
    """Identify `square` as a positive multiple of a statistic.

    Returns its name, its axes and the multiple.
    """
    for over in algebra.statistic_axes(square):
        mean_square = algebra.mean(x * x, over)
        candidates: dict[Statistic, Polynomial] = {
            "variance": algebra.variance(x, over),
            "mean_square": mean_square,
            "sum_of_squares": mean_square * algebra.count(frame.size(over)),
        }
        weights = {
            name: coefficient for name, p in candidates.items() if (coefficient := square.ratio(p) or 0) > 0
        }
        for name, coefficient in sorted(weights.items(), key=lambda item: not close(item[1], 1)):
            return name, over, 1.0 if close(coefficient, 1) else coefficient
    atoms = algebra.nested_atoms(square)
    if any(isinstance(atom, External) for atom in atoms):
        raise LookAlike("its epsilon is not one constant, or its statistic reads another tensor")
    if any(isinstance(atom, Count) for atom in atoms):
        raise LookAlike("its statistic is rescaled by a run-time size")
    raise LookAlike("its root is not of a variance or mean of squares with one epsilon")
