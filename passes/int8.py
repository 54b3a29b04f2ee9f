"""Whether a rewrite would make a later int8 quantization less accurate.

A quantizer spends its 256 steps on a tensor's whole range, so its noise grows with that range. Each function
estimates the noise at a layer's output after a rewrite, over that before it. No data is needed for that.
"""

from collections.abc import Sequence

import numpy as np

from normfuse.passes.ir import ops
from normfuse.passes.ir.maps import ChannelMap

_MOST_NOISE = 2.0
"""One bit of the eight."""
_MOST_NOISE_PER_TENSOR = 1.25
"""For scaled output channels. Nearly every layer of a CNN has them, so their noise adds up."""
_MOST_NOISE_UNASKED = 8.0
"""For the scaling of a model's input, whatever step follows. Its fold saves only one cheap operator."""
_DEVIATIONS = 3.0


def features_differ_widely(scaler: ops.Affine) -> bool:
    """A layer reads raw features in place of the scaler's output. Their sizes follow from its scales."""
    # A batch norm's own weight and bias say nothing of the features.
    stored = scaler.output_statistics
    found = scaler.map.then(stored.inverse) if stored else scaler.map
    known = np.isfinite(found.scale) & np.isfinite(found.shift) & (found.scale != 0)
    standardized = ChannelMap(found.scale[known], found.shift[known])
    return len(np.unique(standardized.scale)) > 1 and input_widens(standardized, 1.0, _MOST_NOISE_UNASKED)


def input_widens(before: ChannelMap, deviation: float, most_noise: float = _MOST_NOISE) -> bool:
    """A layer reads `x` in place of `before(x)`, whose channels all had about this deviation."""
    scale, reach = np.abs(before.scale), _DEVIATIONS * deviation
    ends = np.stack([-reach - before.shift, reach - before.shift]) / before.scale
    # A quantizer's range always holds zero.
    activations = _rms(scale) * (ends.max(initial=0) - ends.min(initial=0)) / (2 * reach)
    # Even a step for each output channel is shared by all input channels.
    weights = scale.max() * _rms(1 / scale)
    return not (activations <= most_noise and weights <= most_noise)


def output_widens(scale: np.ndarray, peaks: np.ndarray) -> bool:
    """Each output channel's weights, which reach up to `peaks`, are scaled. They may all share one step."""
    before, after = np.abs(scale) * _errors(peaks), _errors(np.abs(scale) * peaks)
    # Each channel counts alike, as the next layer may amplify a small one.
    return bool(before.any()) and _rms(after[before > 0] / before[before > 0]) > _MOST_NOISE_PER_TENSOR


def _errors(peaks: np.ndarray) -> np.ndarray:
    """Half a step, but a dead channel loses no more than it has."""
    return np.minimum(peaks, peaks.max() / 254)


def merge_widens(branches: Sequence[np.ndarray], merged: np.ndarray) -> bool:
    """The weights of convolutions become one, with those of per-channel affines, which were not quantized."""
    return _variance(merged) > _MOST_NOISE**2 * sum(map(_variance, branches))


def _variance(weight: np.ndarray) -> float:
    rows = np.abs(weight).reshape(len(weight), -1)
    return float(np.sum(rows.max(axis=1) ** 2) * rows.shape[1])


def _rms(array: np.ndarray) -> float:
    return float(np.sqrt(np.mean(array**2)))
