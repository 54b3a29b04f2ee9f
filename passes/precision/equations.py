"""An integer program that finds the cheapest exponents which satisfy a set of linear equations."""

from collections import defaultdict
from collections.abc import Hashable, Iterable, Mapping
from itertools import pairwise

import numpy as np
from scipy.optimize import Bounds, LinearConstraint, milp
from scipy.sparse import coo_array

Terms = Iterable[tuple[Hashable, float]]
"""A sum of exponents, each with its coefficient."""

_FARTHEST = 96


class Equations:
    """Linear constraints and costs on exponents, keyed by any hashable. All zeros is always a solution."""

    def __init__(self) -> None:
        self._parents: dict[Hashable, Hashable] = {}
        self._pins: dict[Hashable, str] = {}
        self._zero_sums: list[Terms] = []
        self._penalties: list[tuple[Terms, float, float]] = []

    def root(self, key: Hashable) -> Hashable:
        """The representative of all keys that are tied to `key`, as in union-find."""
        while (parent := self._parents.get(key)) is not None:
            self._parents[key] = self._parents.get(parent, parent)
            key = self._parents[key]
        return key

    def tie(self, keys: Iterable[Hashable]) -> None:
        for first, other in pairwise(keys):
            if (ours := self.root(first)) != (theirs := self.root(other)):
                self._parents[theirs] = ours
                if theirs in self._pins:
                    self.pin(ours, self._pins.pop(theirs))

    def pin(self, key: Hashable, cause: str) -> None:
        """Hold an exponent at 0."""
        self._pins.setdefault(self.root(key), cause)

    def why_pinned(self, key: Hashable) -> str | None:
        return self._pins.get(self.root(key))

    def require_zero(self, terms: Terms) -> None:
        self._zero_sums.append(list(terms))

    def penalize_above(self, terms: Terms, limit: float, cost: float) -> None:
        """Add a penalty of `cost` for each unit by which the sum of `terms` exceeds `limit`."""
        self._penalties.append((list(terms), limit, cost))

    def penalize_below(self, terms: Terms, limit: float, cost: float) -> None:
        self.penalize_above(((key, -factor) for key, factor in terms), -limit, cost)

    def solve(self) -> Mapping[Hashable, int]:
        """The cheapest exponents, keyed by `root`. A missing key has the exponent 0."""
        columns: dict[Hashable, int] = {}
        entries: list[tuple[int, int, float]] = []
        for row, terms in enumerate((*self._zero_sums, *(each[0] for each in self._penalties))):
            free = ((self.root(key), factor) for key, factor in terms if self.why_pinned(key) is None)
            entries += [(row, columns.setdefault(root, len(columns)), factor) for root, factor in free]
        if not columns:
            return defaultdict(int)
        # Each penalty gets a slack variable, which is at least its excess over the limit.
        sums, excesses = len(self._zero_sums), len(self._penalties)
        entries += [(sums + index, len(columns) + index, -1) for index in range(excesses)]
        rows, places, factors = zip(*entries, strict=True)
        matrix = coo_array((factors, (rows, places)), (sums + excesses, len(columns) + excesses), float)
        limits = [0] * sums + [limit for _, limit, _ in self._penalties]
        is_exponent = np.arange(matrix.shape[1]) < len(columns)
        found = milp(
            [0] * len(columns) + [cost for *_, cost in self._penalties],
            constraints=LinearConstraint(matrix, [0] * sums + [-np.inf] * excesses, limits),
            integrality=is_exponent,
            bounds=Bounds(np.where(is_exponent, -_FARTHEST, 0), np.where(is_exponent, _FARTHEST, np.inf)),
            options={"mip_rel_gap": 1e-6},
        )
        assert found.success, found.message
        return defaultdict(int, {root: round(found.x[column]) for root, column in columns.items()})
