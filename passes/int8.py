"""Whether a rewrite would make a later int8 quantization less accurate.

A quantizer spends its 256 steps on a tensor's whole range, so its noise grows with that range. Each function
estimates the noise at a layer's output after a rewrite, over that before it. No data is needed for that.
"""

from collections.abc import Sequence

import numpy as np

from normfuse.passes.ir import ops
from normfuse.passes.ir.maps import ChannelMap

_MOST_NOISE = 2.0
"""The factor by which a rewrite may raise quantization noise. Doubling it costs one of the eight bits."""
_MOST_NOISE_PER_TENSOR = 1.25
"""The factor by which scaling a layer's output channels may raise its noise.

It is tighter because nearly every layer of a CNN is scaled, so the noise adds up.
"""
_MOST_NOISE_UNASKED = 8.0
"""The factor by which folding a model's input scaling may raise noise, even if int8 was not asked for.

That fold saves only one cheap operator.
"""
_DEVIATIONS = 3.0


def features_differ_widely(scaler: ops.Affine) -> bool:
    """Whether folding a scaler would feed a layer raw features whose sizes differ widely, by its scales."""
    # A batch norm's own weight and bias say nothing of the features.
    stored = scaler.output_statistics
    found = scaler.map.then(stored.inverse) if stored else scaler.map
    known = np.isfinite(found.scale) & np.isfinite(found.shift) & (found.scale != 0)
    standardized = ChannelMap(found.scale[known], found.shift[known])
    return len(np.unique(standardized.scale)) > 1 and input_widens(standardized, 1.0, _MOST_NOISE_UNASKED)


def input_widens(before: ChannelMap, deviation: float, most_noise: float = _MOST_NOISE) -> bool:
    """Whether a layer gets too noisy in int8 if it reads `x` in place of `before(x)`.

    `deviation` is about the standard deviation of each channel of `before(x)`.
    """
    scale, reach = np.abs(before.scale), _DEVIATIONS * deviation
    ends = np.stack([-reach - before.shift, reach - before.shift]) / before.scale
    # A quantizer's range always holds zero.
    activations = _rms(scale) * (ends.max(initial=0) - ends.min(initial=0)) / (2 * reach)
    # Even a step for each output channel is shared by all input channels.
    weights = scale.max() * _rms(1 / scale)
    return not (activations <= most_noise and weights <= most_noise)


def output_widens(scale: np.ndarray, peaks: np.ndarray) -> bool:
    """Whether scaling a layer's output channels adds too much noise if its weight has one quantization step.

    `peaks` has the largest magnitude in the layer's weight for each output channel.
    """
    before, after = np.abs(scale) * _errors(peaks), _errors(np.abs(scale) * peaks)
    # Each channel counts alike, as the next layer may amplify a small one.
    return bool(before.any()) and _rms(after[before > 0] / before[before > 0]) > _MOST_NOISE_PER_TENSOR


def _errors(peaks: np.ndarray) -> np.ndarray:
    """Each channel's quantization error: half a step, or the channel's peak if that is smaller."""
    return np.minimum(peaks, peaks.max() / 254)


def merge_widens(branches: Sequence[np.ndarray], merged: np.ndarray) -> bool:
    """Whether merging parallel branches into one convolution adds too much quantization noise.

    `branches` are the convolutions' weights. `merged` also holds per-channel affines, which were not
    quantized.
    """
    return _variance(merged) > _MOST_NOISE**2 * sum(map(_variance, branches))


def _variance(weight: np.ndarray) -> float:
    rows = np.abs(weight).reshape(len(weight), -1)
    return float(np.sum(rows.max(axis=1) ** 2) * rows.shape[1])


def _rms(array: np.ndarray) -> float:
    return float(np.sqrt(np.mean(array**2)))
