"""Tensors as polynomials in an input `X`, its means over sets of axes, and roots of such polynomials.

A mean is linear, so every form of a variance comes out as `mean(X^2) - mean(X)^2`. That is only a normal form
for comparing: nothing is ever computed that way.
"""

import math
from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import reduce
from operator import mul
from typing import Any

import numpy as np

from normfuse.passes.ir.graph import Value
from normfuse.passes.ir.shapes import Dim, Size
from normfuse.passes.recognize.polynomial import Monomial, Polynomial

Axes = frozenset[int]


@dataclass(frozen=True)
class Input:
    axes: Axes
    """The axes along which the atom varies. Every kind of atom has this field."""


@dataclass(frozen=True)
class Mean:
    of: Monomial
    over: Axes
    axes: Axes


@dataclass(frozen=True)
class Subexpression:
    """A polynomial that is not expanded, under a root or in a denominator."""

    of: Polynomial
    axes: Axes


@dataclass(frozen=True)
class Floor:
    of: Polynomial
    at: float
    axes: Axes


@dataclass(frozen=True)
class Magnitude:
    of: Polynomial
    axes: Axes


@dataclass(frozen=True)
class Count:
    """A symbol in a dynamic size."""

    symbol: str
    axes: Axes = frozenset()


@dataclass(frozen=True)
class External:
    """A tensor that is not computed from `X` by any operation that the algebra follows."""

    value: Value
    placement: tuple[tuple[int, ...], ...]
    axes: Axes
    array: np.ndarray | None = field(compare=False)
    """A constant's elements, laid out along the axes of `X`."""


def varying(polynomial: Polynomial) -> Axes:
    return frozenset().union(*(atom.axes for atom in polynomial.atoms))


def count(size: Dim) -> Polynomial:
    if not isinstance(size, Size):
        return Polynomial.number(size)
    return multiply(Polynomial.atom(Count(symbol)) for symbol in size.symbols) * float(size.factor)


def multiply(factors: Iterable[Polynomial]) -> Polynomial:
    """Multiply polynomials, expanding a subexpression once the root or quotient around it has cancelled."""
    terms: list[tuple[Monomial, float]] = []
    for monomial, coefficient in reduce(mul, factors, Polynomial.number(1.0)):
        opened = frozenset(power for power in monomial if _opens(*power))
        term = Polynomial([(monomial - opened, coefficient)])
        terms += multiply([term, *(atom.of for atom, n in opened for _ in range(int(n)))]) if opened else term
    return Polynomial(terms)


def _opens(atom: Any, exponent: float) -> bool:
    return (isinstance(atom, Subexpression) and exponent == 1) or (
        isinstance(atom, Magnitude) and exponent == 2
    )


def power(base: Polynomial, exponent: float) -> Polynomial | None:
    if exponent in (1, 2):
        return multiply([base] * int(exponent))
    if exponent not in (-1, 0.5, -0.5, -2) or not base:
        return None
    (monomial, coefficient), *others = base
    # A power distributes over a product of sizes and roots. Any other factor may be negative or zero.
    roots = all(
        isinstance(atom, Count) or (isinstance(atom, Subexpression) and n % 1) for atom, n in monomial
    )
    if not others and roots and (coefficient > 0 or exponent % 1 == 0):
        powers = frozenset((atom, n * exponent) for atom, n in monomial)
        return multiply([Polynomial([(powers, math.pow(coefficient, exponent))])])
    return Polynomial.atom(Subexpression(base, varying(base)), exponent)


def mean(polynomial: Polynomial, over: Axes) -> Polynomial:
    total = Polynomial()
    for monomial, rest in polynomial.split(lambda atom: bool(atom.axes & over)).items():
        total = total + (rest * _mean_atom(monomial, over) if monomial else rest)
    return total


def _mean_atom(monomial: Monomial, over: Axes) -> Polynomial:
    axes = varying(Polynomial([(monomial, 1.0)]))
    (atom, exponent), *others = monomial
    if isinstance(atom, Mean) and exponent == 1 and not others:
        return Polynomial.atom(Mean(atom.of, atom.over | (over & axes), axes - over))
    return Polynomial.atom(Mean(monomial, over & axes, axes - over))


def variance(polynomial: Polynomial, over: Axes) -> Polynomial:
    centre = mean(polynomial, over)
    return mean(multiply([polynomial, polynomial]), over) - multiply([centre, centre])


def floor(polynomial: Polynomial, at: float, x: Polynomial) -> Polynomial:
    """max(polynomial, at).

    Clamping a variance at zero is dropped, since it is never negative over the reals.
    """
    for over in statistic_axes(polynomial) if at == 0 else ():
        if (polynomial.ratio(variance(x, over)) or 0) > 0:
            return polynomial
    return Polynomial.atom(Floor(polynomial, at, varying(polynomial)))


def nested_atoms(polynomial: Polynomial) -> set[Any]:
    """The atoms of `polynomial`, including those inside roots and denominators."""
    inner = (atom.of for atom in polynomial.atoms if isinstance(atom, Subexpression | Floor | Magnitude))
    return polynomial.atoms.union(*map(nested_atoms, inner))


def statistic_axes(polynomial: Polynomial) -> set[Axes]:
    return {atom.over for atom in nested_atoms(polynomial) if isinstance(atom, Mean)}
