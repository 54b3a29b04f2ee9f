"""Rounding noise, simulated: each number of a run is moved as far as storing it could have moved it."""

import math
from collections.abc import Callable, Sequence
from enum import Enum, auto
from functools import partial
from typing import Any

import numpy as np

from normfuse.verification.arrays import HALF_TYPES, for_arithmetic, is_data, limits
from normfuse.verification.running.operators import LAYOUT_CHANGES, LOOKUPS, PRODUCTS

# A prime, so that the pattern lines up with no axis.
_PATTERN_LENGTH = 16381
LARGE_FACTOR = 1 << 16
"""The number of elements from which copying a weight takes longer than a small product with it."""

Compute = Callable[[list[Any], bool], Sequence[Any]]
"""A function that runs one operator. It takes the operands, and whether they were widened to float64."""
EditFloats = Callable[[Any, Callable[[np.ndarray], np.ndarray]], Any]
"""A function that applies a change to a float tensor's elements, and returns anything else as it is."""


class Origin(Enum):
    """Where an operand comes from, which decides whether a perturbation moves it."""

    INPUT = auto()
    WEIGHT = auto()
    CONSTANTS = auto()
    """The operand is computed from constants or sizes."""
    PERTURBED = auto()
    """The operand is computed from a value that was perturbed."""


class Perturbation:
    """Moves the inputs and weights of a run by up to `strength` rounding errors, at random.

    If it `widens`, the run is in float64, and strength 0 does only that. If it `moves_results`, every
    computed value is moved too. A `conversion` does so by another type's rounding, as if the model had it.
    """

    def __init__(
        self,
        strength: float,
        seed: int,
        *,
        widens: bool = True,
        conversion: np.dtype | None = None,
        moves_inputs: bool = True,
        moves_results: bool = False,
    ) -> None:
        self.moves_inputs = moves_inputs
        self.moves_results = moves_results or conversion is not None
        self.strength, self.widens, self.conversion = strength, widens, conversion
        self._random = np.random.default_rng(seed)
        # Equal weights round alike, so their errors add up. But a norm's constant rows only show how it
        # amplifies rounding once they are moved apart. So some runs do the one, and most the other.
        self._keeps_equal = seed in (3, 6)

    def run(
        self,
        op: str,
        operands: Sequence[tuple[Any, Origin]],
        compute: Compute,
        edit: EditFloats,
        least_error: float = 0.0,
    ) -> Sequence[Any]:
        """The results of one operator, with a rounding error taken to be `least_error` or more."""
        values, origins = [value for value, _ in operands], [origin for _, origin in operands]
        move = partial(self._moved, least_error=least_error)

        def change(origin: Origin, array: np.ndarray) -> np.ndarray:
            if origin is Origin.INPUT and not self.moves_inputs:
                return self._widened(array)
            if origin is Origin.WEIGHT and "norm" in op and is_data(array):
                # A fused norm hides the sum with its bias, which rounds even if the bias is a round number.
                return move(array, even_if_exact=True)
            # A weight that is computed from constants was rounded too.
            is_stored = origin in (Origin.INPUT, Origin.WEIGHT)
            return move(array) if is_stored or is_data(array) else self._widened(array)

        # Of an embedding table, only the rows that are read need a copy.
        if op in LOOKUPS and origins[0] is not Origin.PERTURBED:
            return [edit(result, move) for result in compute(values, False)]
        spared = self._spared(op, [math.prod(getattr(value, "shape", ())) for value in values])
        if spared is not None and origins[spared] is not Origin.PERTURBED:
            kept = {spared}
        else:
            kept = {position for position, origin in enumerate(origins) if origin is Origin.PERTURBED}
        if op in ("resize", "upsample"):  # Its scales decide its shape by a floor.
            kept.update(range(1, len(values)))
        changed = [
            value if position in kept else edit(value, partial(change, origin))
            for position, (value, origin) in enumerate(operands)
        ]
        results = compute(changed, self.widens)
        if self.moves_results and op not in LAYOUT_CHANGES:
            return [edit(result, move) for result in results]
        return results

    def _spared(self, op: str, sizes: Sequence[int]) -> int | None:
        """The position of a large factor that a quick run does not copy or perturb, or None.

        Perturbing the other operands moves each term of the sum as far. If that shows too little noise, full
        runs follow.
        """
        if self.widens or self.conversion is not None or op not in PRODUCTS or max(sizes) < LARGE_FACTOR:
            return None
        return sizes.index(max(sizes))

    def _widened(self, array: np.ndarray) -> np.ndarray:
        return array.astype(np.float64, copy=False) if self.widens else array

    def _moved(self, array: np.ndarray, least_error: float, *, even_if_exact: bool = False) -> np.ndarray:
        if not self.strength or not array.size or (_is_exact(array) and not even_if_exact):
            return self._widened(array)
        types = [array.dtype] if self.conversion is None else [array.dtype, self.conversion]
        reach = self.strength * max(least_error, *map(rounding_error, types))
        moved = array.astype(np.float64 if self.widens else array.dtype, order="C")
        flat = moved.reshape(-1)
        is_uniform = self._keeps_equal and (flat[:64] == flat[0]).all() and (flat == flat[0]).all()
        length = 1 if is_uniform else min(flat.size, _PATTERN_LENGTH)
        factors = (1 + self._random.uniform(-reach, reach, length)).astype(flat.dtype)
        whole = flat.size - flat.size % factors.size
        try:
            with np.errstate(over="raise"):
                flat[:whole].reshape(-1, factors.size)[...] *= factors
                flat[whole:] *= factors[: flat.size - whole]
        except FloatingPointError:  # Only a mask lies at the very end of its type's range.
            return self._widened(array)
        return moved


def rounding_error(dtype: np.dtype) -> float:
    """The relative rounding error of a type: half an ulp for float16 and bfloat16, and one for the others.

    In those, a smaller perturbation could round away.
    """
    return float(limits(dtype).eps) / (2 if dtype in HALF_TYPES else 1)


def _is_exact(array: np.ndarray) -> bool:
    """True if all elements are small multiples of a quarter, as in masks, exponents and scale factors.

    Those were never rounded, and would mean something else if they were perturbed.
    """

    # Further out, the type holds little else than quarters.
    largest = 1 / (64 * float(limits(array.dtype).eps))

    def all_quarters(values: np.ndarray) -> bool:
        values = for_arithmetic(values)
        return bool((values % 0.25 == 0).all() and (np.abs(values) <= max(largest, 16)).all())

    return all_quarters(array.flat[:64]) and all_quarters(array)
