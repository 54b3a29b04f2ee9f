"""Comparing each weight of a lossy model with its rounded original, also where no input reads it.

Weights are paired by their contents, as converters rename them. A rewrite may change a weight on purpose, so
a change counts as a fault only if no other weight changed that could make up for it.
"""

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass

import numpy as np

from normfuse.verification.arrays import for_arithmetic, is_float, sampled
from normfuse.verification.running.runner import NamedWeight
from normfuse.verification.verdict import percent

_SMALLEST = 8
_SAMPLE_SIZE = 256
_MOST_CANDIDATES = 8
_CHUNK = 1 << 16
# The share of a sample that has to agree. One number agrees by chance more easily than a row does.
_LEAST_SHARE_OF_A_MATRIX, _LEAST_SHARE_OF_A_VECTOR = 0.05, 0.5
# Converters move tiny numbers up to 1e-7, and huge ones down to 1e4 or more.
_TINY, _HUGE = 2e-7, 9_900
_LARGEST_RAISED_EPSILON = 1.3e-4


@dataclass(frozen=True)
class WeightCheck:
    fault: str | None
    """A sentence about the first weight that is wrong, or None."""
    unpaired: list[str]
    """The original's weights that were rewritten, so that only the outputs speak for them."""


@dataclass(frozen=True)
class _Match:
    """A weight of the second model that is thought to be `scale * original + offset`."""

    weight: NamedWeight
    array: np.ndarray
    scale: float = 1.0
    offset: float = 0.0


def check_weights(
    first: Iterable[NamedWeight],
    second: Iterable[NamedWeight],
    rounding: float,
    allowed: float,
    *,
    same_steps: bool,
) -> WeightCheck:
    """Compare the float weights of the first model with their counterparts in the second.

    `rounding` is the relative error of the lower precision, and `allowed` is one that the user accepts. With
    `same_steps`, both models have the same operators, so that none can make up for a changed weight.
    """
    ours = [each for each in first if each.array.size >= _SMALLEST and is_float(each.array)]
    candidates = _Candidates(second, rounding)
    intact: set[str] = set()
    changed: list[tuple[NamedWeight, list[_Match]]] = []
    with np.errstate(all="ignore"):
        for weight in ours:
            matches = candidates.resembling(weight)
            twin = next((m for m in matches if _is_only_rounded(weight.array, m, rounding)), None)
            if twin is None:
                changed.append((weight, matches))
            else:
                intact.add(twin.weight.name)
        for weight, matches in changed:
            matches += candidates.namesakes(weight) if same_steps else []
            other_sizes = {size for other, _ in changed if other is not weight for size in other.array.shape}
            for match in [each for each in matches if each.weight.name not in intact][:1]:
                if fault := _fault(weight, match, other_sizes, rounding, allowed, same_steps):
                    return WeightCheck(fault, [])
    return WeightCheck(None, [weight.name for weight, _ in changed])


def changed_epsilon(first: Mapping[str, float], second: Mapping[str, float]) -> str | None:
    """A sentence about the first epsilon that changed in a way that no conversion needs, or None.

    The caller has established that operators and weights are the same.
    """
    for name, ours in first.items():
        theirs = second.get(name, ours)
        # Rescaling multiplies it by a power of two, and a converter raises it to what float16 can hold.
        is_rescaled = ours > 0 and (_is_power_of_two(theirs / ours) or _is_power_of_two(theirs))
        if not (is_rescaled or ours <= theirs <= _LARGEST_RAISED_EPSILON):
            return f"The epsilon of {name!r} changed from {ours:.3g} to {theirs:.3g}."
    return None


def _is_power_of_two(number: float) -> bool:
    return 0 < number < math.inf and abs(math.remainder(math.log2(number), 1)) < 0.01


class _Candidates:
    """The second model's weights by shape. A matrix is also listed transposed."""

    def __init__(self, weights: Iterable[NamedWeight], rounding: float) -> None:
        self._rounding = rounding
        self._by_shape: dict[tuple[int, ...], list[_Match]] = defaultdict(list)
        self._samples: dict[tuple[int, ...], tuple[np.ndarray, np.ndarray]] = {}
        for weight in weights:
            if is_float(array := weight.array) or array.dtype in (np.int8, np.uint8):
                for view in (array, array.T) if array.ndim == 2 else (array,):
                    self._by_shape[view.shape].append(_Match(weight, view))

    def namesakes(self, weight: NamedWeight) -> list[_Match]:
        alike = self._by_shape[weight.array.shape]
        return [each for each in alike if each.weight.name == weight.name and is_float(each.array)][:1]

    def resembling(self, weight: NamedWeight) -> list[_Match]:
        """The candidates that share many numbers with `weight`, up to a scale.

        One of the same name is first.
        """
        shape = weight.array.shape
        if not (alike := self._by_shape[shape]):
            return []
        if shape not in self._samples:
            samples = np.array([sampled(each.array, _SAMPLE_SIZE) for each in alike])
            self._samples[shape] = samples, _directions(samples)
        a, (samples, directions) = sampled(weight.array, _SAMPLE_SIZE), self._samples[shape]
        if not (telling := (a != 0) & np.isfinite(a)).any():
            return [each for each, sample in zip(alike, samples, strict=True) if not sample.any()]
        cosines = np.abs(directions @ _directions(a)[:, :, None]).max(0)[:, 0]
        nearest = np.argsort(-cosines)[:_MOST_CANDIDATES]
        alike, a, samples = [alike[i] for i in nearest], a[telling], samples[nearest][:, telling]
        is_quantized = np.array([[not is_float(each.array)] for each in alike])
        scales, offsets = _likely_maps(a, samples, is_quantized, self._rounding)
        slack = np.where(is_quantized, 1, 2 * self._rounding * np.abs(samples) + _TINY)
        agrees = np.abs(samples - scales * a - offsets) <= slack
        # Zeros would agree with any weight at a scale of zero, and so would integers that span a few steps.
        is_degenerate = (scales == 0) | (is_quantized & (np.abs(scales) * a.std() < 2))
        shares = (agrees & ~is_degenerate).mean(-1)
        is_matrix = np.squeeze(weight.array).ndim > 1
        least = _LEAST_SHARE_OF_A_MATRIX if is_matrix else _LEAST_SHARE_OF_A_VECTOR
        matches = [
            _Match(alike[i].weight, alike[i].array, float(scales[k, i, 0]), float(offsets[k, i, 0]))
            for k, i in np.argwhere(shares >= max(least, 0.9 * shares.max()))
        ]
        return sorted(matches, key=lambda match: match.weight.name != weight.name)


def _directions(samples: np.ndarray) -> np.ndarray:
    """The samples as unit vectors: once as they are, and once centred, to cancel a quantizer's zero point."""
    finite = np.where(np.isfinite(samples), samples, 0)
    both = np.array([finite, finite - finite.mean(-1, keepdims=True)])
    return np.nan_to_num(both / np.linalg.norm(both, axis=-1, keepdims=True))


def _likely_maps(
    a: np.ndarray, samples: np.ndarray, is_quantized: np.ndarray, rounding: float
) -> tuple[np.ndarray, np.ndarray]:
    """Three guesses of the scale and offset from `a` to each sample: identity, power of two, best fit."""
    ratios, centred = samples / a, a - a.mean()
    powers = np.exp2(np.round(np.log2(ratios)))
    # The median of the ratios that are a power of two. NaN sorts last.
    powers = np.sort(np.where(np.abs(ratios / powers - 1) <= 2 * rounding, powers, np.nan))
    power = np.take_along_axis(powers, np.isfinite(powers).sum(1, keepdims=True) // 2, 1)
    slope = (samples @ centred / (centred @ centred))[:, None]
    scale = np.where(is_quantized, slope, np.median(ratios, axis=1, keepdims=True))
    offset = np.where(is_quantized, samples.mean(1, keepdims=True) - slope * a.mean(), 0)
    zeros = np.zeros_like(scale)
    return np.array([zeros + 1, power, scale]), np.array([zeros, zeros, offset])


def _is_only_rounded(original: np.ndarray, match: _Match, rounding: float) -> bool:
    """True if the match is the original, rounded or quantized, and at most scaled by a power of two.

    Such a scale is exact, and would show in the outputs if nothing undid it.
    """
    if is_float(match.array) and abs(math.frexp(match.scale)[0]) != 0.5:
        return False
    return not any(each.any() for each in _wrong_elements(original, match, rounding))


def _wrong_elements(original: np.ndarray, match: _Match, rounding: float) -> Iterator[np.ndarray]:
    """Yield masks of the elements that rounding does not explain, in chunks of rows that fit the cache."""
    typical = float(np.median(np.abs(sampled(original, _SAMPLE_SIZE)))) * abs(match.scale)
    floor = rounding * min(typical, _HUGE) + _TINY * max(abs(match.scale), 1)
    step = max(_CHUNK * len(original) // original.size, 1)
    for start in range(0, len(original), step):
        a = for_arithmetic(original[start : start + step]) * match.scale
        b = match.array[start : start + step].astype(a.dtype)
        if is_float(match.array):
            wrong = ~(np.abs(a - b) <= 2 * rounding * np.abs(a) + floor)
            if wrong.any():
                wrong &= ~(
                    (np.minimum(a, b) > _HUGE) | (np.maximum(a, b) < -_HUGE) | (np.isnan(a) & np.isnan(b))
                )
        else:
            # A quantizer may clip, and may round a few steps away to make up for other errors.
            a = np.clip(a + match.offset, b.min(), b.max())
            wrong = np.abs(a - b) > 4
        yield wrong


def _is_quantized_per_channel(array: np.ndarray) -> bool:
    """True if every channel along some axis reaches an end of the integers' range, by a scale of its own."""
    if is_float(array) or np.squeeze(array).ndim < 2:
        return False
    for axis in np.flatnonzero(np.array(array.shape) > 1):
        others = tuple(set(range(array.ndim)) - {axis})
        low, high = array.min(others).astype(int), array.max(others).astype(int)
        if np.all((low <= low.min() + 1) | (high >= high.max() - 1) | (low == high)):
            return True
    return False


def _fault(
    weight: NamedWeight,
    match: _Match,
    other_sizes: set[int],
    rounding: float,
    allowed: float,
    same_steps: bool,
) -> str | None:
    """A sentence about how `weight` differs from its match, or None if a rewrite may explain that.

    `other_sizes` are the lengths of the axes of all other weights that changed.
    """
    original = weight.array
    if _is_quantized_per_channel(match.array):
        return None
    wrong = np.concatenate(list(_wrong_elements(original, match, rounding)))
    if not wrong.any() and is_float(match.array):  # It is scaled as a whole.
        match = _Match(match.weight, match.array)
        wrong = np.concatenate(list(_wrong_elements(original, match, rounding)))
    spoiled = [wrong.any(tuple(set(range(wrong.ndim)) - {axis})) for axis in range(wrong.ndim)]
    in_use = [(original != 0).any(tuple(set(range(wrong.ndim)) - {axis})) for axis in range(wrong.ndim)]
    partly = [axis for axis in range(wrong.ndim) if (in_use[axis] & ~spoiled[axis]).any()]
    if not wrong.any() or not (partly or same_steps):
        return None
    # A fold scales some rows of a matrix, and changes a weight that has as many.
    axes = partly if partly and original.ndim == 2 else range(original.ndim)
    if weight.is_embedding and original.ndim == 2 and partly:
        axes = [axis for axis in partly if axis]  # No other weight can make up for the row of one token.
    if any(original.shape[axis] in other_sizes for axis in axes if original.shape[axis] > 1):
        return None
    a = original[wrong].astype(np.float64)
    b = (match.array[wrong].astype(np.float64) - match.offset) / match.scale
    if (error := float(np.linalg.norm(b - a) / np.linalg.norm(a))) <= allowed:
        return None
    count, first = int(wrong.sum()), [int(each) for each in np.unravel_index(wrong.argmax(), wrong.shape)]
    by = f"by {percent(error)}" if math.isfinite(error) else "altogether"
    return (
        f"The weight {weight.name!r} differs from its rounded original {by} in {count:,} of "
        f"{wrong.size:,} elements, first at {first}."
    )
