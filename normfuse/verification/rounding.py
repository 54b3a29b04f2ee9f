"""Rounding noise, simulated: each number of a run is moved as far as storing it could have moved it."""

import numpy as np

from normfuse.verification.arrays import NARROW, for_arithmetic, limits

# A prime, so that the pattern lines up with no axis.
_PATTERN_LENGTH = 16381


class Perturbation:
    """Moves numbers by up to `strength` rounding errors, at random. Strength 0 only widens them."""

    def __init__(self, strength: float, seed: int) -> None:
        self.strength = strength
        self._random = np.random.default_rng(seed)
        self._pattern = self._random.uniform(-strength, strength, _PATTERN_LENGTH)

    def apply(self, array: np.ndarray, least_error: float = 0.0) -> np.ndarray:
        """A float64 copy, with a rounding error taken to be `least_error` or more."""
        wide = array.astype(np.float64)
        if self.strength and not _is_exact(array):
            pattern = np.roll(self._pattern, self._random.integers(_PATTERN_LENGTH))
            wide *= np.resize(1 + pattern * max(rounding_error(array.dtype), least_error), array.shape)
        return wide


def rounding_error(dtype: np.dtype) -> float:
    """Half an ulp for narrow types. A whole one for the others, where a smaller move could round away."""
    return float(limits(dtype).eps) / (2 if dtype in NARROW else 1)


def _is_exact(array: np.ndarray) -> bool:
    """Masks, exponents and scale factors were never rounded, and mean something else once they move."""

    # Further out, the type holds little else than quarters.
    largest = 1 / (64 * float(limits(array.dtype).eps))

    def all_quarters(values: np.ndarray) -> bool:
        values = for_arithmetic(values)
        return bool(np.all(np.abs(values) <= max(largest, 16)) and np.all(values * 4 % 1 == 0))

    return all_quarters(array.flat[:64]) and all_quarters(array)
