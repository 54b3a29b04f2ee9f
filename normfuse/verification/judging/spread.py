"""The error of an output, as a fraction of how much its own values vary."""

import math
import re
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from normfuse.verification.arrays import is_float, sampled

_NAMES_OF_LOGITS = re.compile("logit|score|prob")
_NAMES_OF_OTHERS = re.compile("hidden|state|embed|feat|pool|box|present|past|mel|audio|wav|sample")
# Exporters mask a score by adding -10,000 or less.
_MASKED = -9_000
_FEWEST_FOR_A_SPREAD = 8
# A spread below this share of the values is float32's rounding of a constant.
_CONSTANT = 1e-5
# The error is measured again without this share of the elements, the farthest from the centre.
_OUTLIERS = 0.01
# What is left may be all but constant, as in a sparse mask, so its spread counts as at least this share.
_LEAST_OF_THE_REST = 1 / 16
# Two classes are nearly tied within so many budgets of the spread, or of the best one's lead over the mean.
_TIE_IN_SPREADS, _TIE_IN_LEADS = 8, 2


@dataclass(frozen=True)
class Deviation:
    """How far the second model's output is from the first's, on one input."""

    error: float
    """The root mean square of the difference, divided by the spread of the first model's output."""
    changed_decisions: int = 0
    """How many rows of logits changed their best class, though the original was not nearly tied."""


def class_axis(name: str, shape: tuple[int, ...]) -> int | None:
    """The axis of the classes, if the output has the form of logits."""
    if _NAMES_OF_LOGITS.search(name.lower()):
        axis = 1 if len(shape) > 3 else -1
    elif len(shape) in (2, 3) and not _NAMES_OF_OTHERS.search(name.lower()):
        axis = -1
    else:
        return None
    return axis if shape and shape[axis] > 1 else None


def is_masked(a: np.ndarray, b: np.ndarray) -> np.ndarray | None:
    """A boolean array of where both arrays hold a masked score, a very negative number. None if nowhere."""
    if not (is_float(a) and is_float(b)) or a.shape != b.shape:
        return None
    masked = (a <= _MASKED) & (b <= _MASKED)
    if not masked.any() or masked.all() or np.abs(a[~masked]).max() > -_MASKED / 4:
        return None  # Nothing is masked, or the values are simply large.
    return masked


def deviations(name: str, pairs: Sequence[tuple[np.ndarray, np.ndarray]], budget: float) -> list[Deviation]:
    """The deviation of each (expected, found) pair, against the spread of all expected arrays together."""
    with np.errstate(all="ignore"):
        axes = [class_axis(name, a.shape) for a, _ in pairs]
        rows = [_as_rows(a, b, axis) for (a, b), axis in zip(pairs, axes, strict=True)]
        count = sum(a.size for a, _ in rows)
        mean = sum(a.sum() for a, _ in rows) / count if count >= _FEWEST_FOR_A_SPREAD else 0.0
        # A softmax does not see what a row of logits shares, so that is no part of their spread.
        centred = [
            a - (mean if axis is None else a.mean(1, keepdims=True))
            for (a, _), axis in zip(rows, axes, strict=True)
        ]
        size = math.sqrt(sum(np.vdot(a, a) for a, _ in rows) / count)
        spread = math.sqrt(sum(np.vdot(each, each) for each in centred) / count)
        spread = spread if spread > _CONSTANT * size else size
        return [
            Deviation(
                _error(
                    b - a, distances, spread, size if axis is not None and "logit" in name.lower() else None
                ),
                0 if axis is None else _changed_decisions(distances, b, spread, budget),
            )
            for (a, b), distances, axis in zip(rows, centred, axes, strict=True)
        ]


def _as_rows(a: np.ndarray, b: np.ndarray, axis: int | None) -> tuple[np.ndarray, np.ndarray]:
    """Both arrays as float64 matrices with the classes along each row, or as one row without `axis`.

    Masked and non-finite elements become their row's mean, so that they add no error and no spread.
    """
    a, b = (
        x.reshape(1, -1) if axis is None else np.moveaxis(x, axis, -1).reshape(-1, x.shape[axis])
        for x in (a.astype(np.float64), b.astype(np.float64))
    )
    ignored = ~(np.isfinite(a) & np.isfinite(b))
    if (masked := is_masked(a, b)) is not None:
        ignored |= masked
    if not ignored.any():
        return a, b
    means = np.where(ignored, 0, a).sum(1, keepdims=True) / np.maximum((~ignored).sum(1, keepdims=True), 1)
    return np.where(ignored, means, a), np.where(ignored, means, b)


def _error(errors: np.ndarray, distances: np.ndarray, spread: float, size_of_logits: float | None) -> float:
    if not errors.any():
        return 0.0
    shift = 0.0
    if size_of_logits:
        # An error that a whole row of logits shares changes no probability, so it counts against their size.
        shared = errors.mean(1, keepdims=True)
        errors, shift = errors - shared, _rms(shared) / size_of_logits
    error = _rms(errors) / spread if spread else math.inf
    if spread and errors.size * _OUTLIERS >= 1:
        # A few huge elements would make any error in the others look small.
        ordinary = np.abs(distances) <= np.quantile(np.abs(sampled(distances, 1 << 14)), 1 - _OUTLIERS)
        rest = max(float(distances[ordinary].std()), _LEAST_OF_THE_REST * spread)
        error = max(error, _rms(errors[ordinary]) / rest)
    return math.hypot(error, shift)


def _changed_decisions(distances: np.ndarray, found: np.ndarray, spread: float, budget: float) -> int:
    lead = distances.max(1)
    regret = lead - np.take_along_axis(distances, found.argmax(1, keepdims=True), 1)[:, 0]
    return int(np.sum(regret > budget * np.maximum(_TIE_IN_SPREADS * spread, _TIE_IN_LEADS * lead)))


def _rms(array: np.ndarray) -> float:
    return math.sqrt(np.vdot(array, array) / array.size)
