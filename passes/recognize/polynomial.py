"""Polynomials over symbols, with float coefficients that compare up to the rounding of a stored constant."""

from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping
from typing import Any

Monomial = frozenset[tuple[Any, float]]
"""A product of atoms, as pairs of an atom and its exponent."""

ONE: Monomial = frozenset()
# The tolerance allows two roundings to float32, as from computing `sum * (1 / n)` twice.
_ROUNDING = 2.5e-7


def close(a: float, b: float) -> bool:
    return abs(a - b) <= _ROUNDING * max(abs(a), abs(b))


def times(a: Monomial, b: Monomial) -> Monomial:
    exponents = dict(a)
    for atom, exponent in b:
        exponents[atom] = exponents.get(atom, 0) + exponent
    return frozenset((atom, exponent) for atom, exponent in exponents.items() if exponent)


class Polynomial:
    def __init__(self, terms: Iterable[tuple[Monomial, float]] = ()) -> None:
        collected: dict[Monomial, float] = {}
        for monomial, coefficient in terms:
            known = collected.get(monomial, 0.0)
            collected[monomial] = 0.0 if close(known, -coefficient) else known + coefficient
        self.terms: Mapping[Monomial, float] = {m: c for m, c in collected.items() if c}

    @staticmethod
    def number(value: float) -> "Polynomial":
        return Polynomial([(ONE, value)])

    @staticmethod
    def atom(atom: Hashable, exponent: float = 1) -> "Polynomial":
        return Polynomial([(frozenset({(atom, exponent)}), 1.0)])

    def __iter__(self) -> Iterator[tuple[Monomial, float]]:
        return iter(self.terms.items())

    def __len__(self) -> int:
        return len(self.terms)

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Polynomial) or self.terms.keys() != other.terms.keys():
            return False
        return all(close(coefficient, other.terms[monomial]) for monomial, coefficient in self)

    def __hash__(self) -> int:
        return hash(frozenset(self.terms))

    def __add__(self, other: "Polynomial") -> "Polynomial":
        return Polynomial([*self, *other])

    def __sub__(self, other: "Polynomial") -> "Polynomial":
        return self + other * -1.0

    def __mul__(self, other: "Polynomial | float") -> "Polynomial":
        factor = other if isinstance(other, Polynomial) else Polynomial.number(other)
        return Polynomial((times(a, b), c * d) for a, c in self for b, d in factor)

    @property
    def atoms(self) -> set[Any]:
        return {atom for monomial in self.terms for atom, _ in monomial}

    @property
    def constant_term(self) -> float:
        return self.terms.get(ONE, 0.0)

    def as_atom(self) -> tuple[Any, float, float]:
        """The atom, exponent and coefficient if this is one power of one atom, else (None, 0, 0)."""
        if len(self) != 1 or len(monomial := next(iter(self.terms))) != 1:
            return None, 0, 0.0
        ((atom, exponent),) = monomial
        return atom, exponent, self.terms[monomial]

    def ratio(self, other: "Polynomial") -> float | None:
        """The nonzero number `r` with `self == r * other`, or None."""
        monomial, coefficient = next(iter(other), (ONE, 0.0))
        factor = self.terms.get(monomial, 0.0) / coefficient if coefficient else 0.0
        return factor if factor and self == other * factor else None

    def split(self, chosen: Callable[[Any], bool]) -> dict[Monomial, "Polynomial"]:
        """Factor the polynomial: map each monomial in the `chosen` atoms to what it multiplies."""
        parts: dict[Monomial, list[tuple[Monomial, float]]] = {}
        for monomial, coefficient in self:
            factor = frozenset(power for power in monomial if chosen(power[0]))
            parts.setdefault(factor, []).append((monomial - factor, coefficient))
        return {factor: Polynomial(terms) for factor, terms in parts.items()}
