"""The reference for one output, and a tolerance that comes from its rounding noise."""

import copy
import math
from dataclasses import dataclass, replace

import numpy as np

from normfuse.verification.arrays import HALF_TYPES, for_arithmetic, is_float, limits
from normfuse.verification.running.rounding import rounding_error
from normfuse.verification.verdict import Comparison, Status

# The tolerance is this many times the noise. Half types sum in float32, so a sum's order needs no room.
MARGIN, HALF_MARGIN = 16, 4
# A tolerance above this share of the output would let a wrong model pass.
_LOOSEST = {MARGIN: 0.05, HALF_MARGIN: 0.5}
_SMALLEST_SLICE = 8
_LEAST_NOISE = 1 / 32
EMPTY = "both models give an empty tensor"
LONE_NAN = "the second model gives NaN or infinity where the first gives a number"


@dataclass(frozen=True)
class Tolerance:
    """A tolerance that the user gave: |b - a| <= atol + rtol * |a|."""

    rtol: float
    atol: float


class Expected:
    """One output of the first model.

    If it is `local`, it is a region's: each row and channel has its own tolerance, the reference is the
    float64 result, and elements where the original is not finite lie outside its domain. `conversion` is the
    narrower type that one of the models was converted to.
    """

    def __init__(
        self, name: str, original: np.ndarray, local: bool, conversion: np.dtype | None = None
    ) -> None:
        self.name, self.original, self.local, self.conversion = name, original, local, conversion
        self.reference = for_arithmetic(original)
        self.noise: np.ndarray | None = None
        self.shape_is_stable = True
        self.overflows = False
        self.rounds_to_nan = False
        """True if rounding alone can make the first model give NaN, as the root of a variance near 0 does."""

    def learn(self, sample: np.ndarray | None, strength: float) -> None:
        if sample is None or sample.shape != self.original.shape:
            self.shape_is_stable = False
            return
        if is_float(self.original):
            own = for_arithmetic(self.original)
            self.overflows |= bool(np.any(np.isfinite(sample) & ~np.isfinite(own)))
            self.rounds_to_nan |= bool(np.any(np.isnan(sample) & np.isfinite(own)))
            if not strength:
                self.reference = sample
            distance = _finite(np.abs(self.reference - (for_arithmetic(sample) if strength else own)))
        else:
            distance = np.asarray(np.mean(sample != self.original) if sample.size else 0.0)
        distance = distance / max(strength, 1)
        self.noise = distance if self.noise is None else np.maximum(self.noise, distance)

    def with_noise(self, more: np.ndarray) -> "Expected":
        wider = copy.copy(self)
        wider.noise = np.maximum(_finite(more), 0 if self.noise is None else self.noise)
        return wider

    def judge(self, candidate: np.ndarray | None, margin: int, tolerance: Tolerance | None) -> Comparison:
        if candidate is None:
            return self._unmeasured("it is missing")
        if candidate.dtype != self.original.dtype and not _are_strings(candidate, self.original):
            return self._unmeasured(f"the type changed from {self.original.dtype} to {candidate.dtype}")
        if candidate.shape != self.original.shape and not self.shape_is_stable:
            return self._unmeasured("rounding alone changes its shape", Status.INCONCLUSIVE)
        if candidate.shape != self.original.shape:
            return self._unmeasured(f"the shape changed from {self.original.shape} to {candidate.shape}")
        if not candidate.size:
            return Comparison(self.name, Status.INCONCLUSIVE, detail=EMPTY)
        if is_float(candidate):
            return self._judge_floats(for_arithmetic(candidate), margin, tolerance)
        return self._judge_discrete(candidate, margin)

    def _judge_discrete(self, candidate: np.ndarray, margin: int) -> Comparison:
        error = float(np.mean(candidate != self.original))
        noise = 0.0 if self.noise is None else float(self.noise)
        return self._conclude(error, noise, margin * noise, 0.0, margin * noise > _LOOSEST[margin])

    def _judge_floats(self, candidate: np.ndarray, margin: int, tolerance: Tolerance | None) -> Comparison:
        error = np.abs(candidate - self.reference)
        caveat = None
        if not np.isfinite(error.max()):
            caveat = self._judge_non_finite(candidate)
            if caveat is not None and caveat.status is Status.DIFFERENT:
                return caveat
            error = _finite(error)
        size = _finite(np.abs(self.reference))
        noise = self._noise_floor(size)
        allowed = margin * noise if tolerance is None else tolerance.atol + tolerance.rtol * size
        worst = np.argmax(error - allowed if tolerance else error / allowed)
        found, floor, limit = (
            float(np.broadcast_to(a, error.shape).flat[worst]) for a in (error, noise, allowed)
        )
        measured = 0.0 if self.noise is None or tolerance else margin * self.noise.max()
        result = self._conclude(
            found, floor, limit, float(error.max()), measured > _LOOSEST[margin] * size.max()
        )
        return caveat if caveat is not None and result.status is Status.EQUIVALENT else result

    def _judge_non_finite(self, candidate: np.ndarray) -> Comparison | None:
        """The result that the NaNs and infinities decide, or None if it depends on the other elements."""
        own_finite, finite = np.isfinite(for_arithmetic(self.original)), np.isfinite(candidate)
        if np.any(own_finite & np.isfinite(self.reference) & ~finite) and not (self.local and self.overflows):
            if self.rounds_to_nan and not self.local:
                return self._unmeasured("rounding alone makes it NaN", Status.INCONCLUSIVE)
            return self._unmeasured(LONE_NAN)
        if self.local:
            if np.any(finite & ~own_finite) and self.noise is None:
                return self._unmeasured("only the first model gives NaN or infinity")
            comparable = np.any(finite & np.isfinite(self.reference))
            return None if comparable else self._unmeasured("it is never finite", Status.INCONCLUSIVE)
        if np.any(
            ~own_finite & (candidate != self.reference) & ~(np.isnan(candidate) & np.isnan(self.reference))
        ):
            status = Status.INCONCLUSIVE if self.overflows else Status.DIFFERENT
            return self._unmeasured("only the first model gives NaN or infinity", status)
        if np.any(np.isnan(candidate)) or not np.any(finite):
            return self._unmeasured("both models give NaN or infinity", Status.INCONCLUSIVE)
        return None

    def _noise_floor(self, size: np.ndarray) -> np.ndarray:
        dtype = self.original.dtype if self.conversion is None else self.conversion
        noise = size * rounding_error(dtype)
        if self.noise is not None:
            noise = np.maximum(noise, self.noise)
        pooled = _pooled(noise) if self.local else noise.max()
        # Frameworks may flush float32's subnormal numbers to zero. Those of 16-bit types are computed wider.
        smallest = limits(dtype).smallest_subnormal if dtype in HALF_TYPES else limits(dtype).tiny
        return np.maximum(pooled, float(smallest))

    def _conclude(
        self, error: float, noise: float, allowed: float, largest: float, noisy: bool
    ) -> Comparison:
        result = Comparison(self.name, Status.EQUIVALENT, error, noise, allowed, largest)
        if not error <= allowed:
            detail = f"the error {error:.3g} is above the tolerance {allowed:.3g}"
            return replace(result, status=Status.DIFFERENT, detail=detail)
        if noisy:
            detail = f"rounding alone moves the result by {noise:.3g}, which is too noisy to judge"
            return replace(result, status=Status.INCONCLUSIVE, detail=detail)
        return result

    def _unmeasured(self, detail: str, status: Status = Status.DIFFERENT) -> Comparison:
        error = math.inf if status is Status.DIFFERENT else math.nan
        return Comparison(self.name, status, error, passing_atol=error, detail=detail)


def _pooled(noise: np.ndarray) -> np.ndarray:
    """For each element, the noise of the least noisy row, column or channel that it lies in.

    A few runs say little about one element's noise, and the noisiest channel would hide a fault in another.
    """
    pooled = largest = noise.max(keepdims=True)
    for axis, length in enumerate(noise.shape):
        if length > 1 and noise.size >= length * _SMALLEST_SLICE:
            others = tuple(other for other in range(noise.ndim) if other != axis)
            pooled = np.minimum(pooled, noise.max(others, keepdims=True))
    return np.maximum(pooled, largest * _LEAST_NOISE)


def _finite(array: np.ndarray) -> np.ndarray:
    return array if np.isfinite(array.max(initial=0)) else np.where(np.isfinite(array), array, 0)


def _are_strings(*arrays: np.ndarray) -> bool:
    return all(array.dtype.kind in "UO" for array in arrays)
