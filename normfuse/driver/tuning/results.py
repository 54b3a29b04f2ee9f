"""Checking a candidate schedule's result. It may never have run on this kind of device before."""

from collections.abc import Sequence

import numpy as np

from normfuse.verification.arrays import for_arithmetic, limits

Outputs = Sequence[np.ndarray]

_PATTERN_LENGTH = 100_003
"""The length of the repeated random pattern. It is prime, so that the repeats line up with no axis."""
_PIECE = 1 << 16
"""The number of elements compared at a time, so that a large feature map is never held in float32."""
_ROUNDINGS, _LEAST_TOLERANCE = 8, 1e-3


def random_like(x: np.ndarray, seed: int | Sequence[int]) -> np.ndarray:
    """A random array like `x` on which a norm is well conditioned and a fault shows, unlike on zeros."""
    length = min(x.size, _PATTERN_LENGTH)
    pattern = np.random.default_rng(seed).standard_normal(length, np.float32) + np.linspace(-1, 2, length)
    return np.resize(pattern.astype(x.dtype), x.shape)


def agree(found: Outputs, expected: Outputs, dtype: str) -> bool:
    """True unless a kernel that computes in `dtype` is further from the expected outputs than rounding goes.

    This finds broken schedules. The model's own check follows, with a tolerance that it measures.
    """
    tolerance = max(_ROUNDINGS * float(limits(np.dtype(dtype)).eps), _LEAST_TOLERANCE)
    return all(_is_close(a, b, tolerance) for a, b in zip(found, expected, strict=True))


def _is_close(found: np.ndarray, expected: np.ndarray, tolerance: float) -> bool:
    if found.shape != expected.shape:
        return False
    error = size = 0.0
    pieces = (np.array_split(each.ravel(), each.size // _PIECE + 1) for each in (found, expected))
    for ours, theirs in zip(*(map(for_arithmetic, each) for each in pieces), strict=True):
        if not (finite := np.isfinite(theirs)).all():
            ours, theirs = ours[finite], theirs[finite]
        if not np.isfinite(ours).all():
            return False
        with np.errstate(over="ignore"):
            error = max(error, np.abs(ours - theirs).max(initial=0))
        size = max(size, np.abs(theirs).max(initial=0))
    return bool(error <= tolerance * size)
