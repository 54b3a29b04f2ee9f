"""Leaving left padding out of a comparison, since causal attention lets those tokens attend to nothing.

PyTorch gives such a token zeros, and an exported graph the mean of all values. Neither is wrong.
"""

import numpy as np

from normfuse.verification.arrays import Arrays, for_arithmetic, is_float
from normfuse.verification.inputs.signature import Inputs

_VISIBLE = 0.05


def left_padding(inputs: Inputs) -> np.ndarray | None:
    """A boolean (row, position) array of the left padding in "attention_mask", or None if it has none.

    Masks of other names may be inverted, so they are not read.
    """
    mask = inputs.get("attention_mask")
    if not isinstance(mask, np.ndarray) or mask.ndim != 2 or not np.isin(mask, (0, 1)).all():
        return None
    padding = (np.cumsum(mask != 0, axis=1) == 0) & (mask != 0).any(axis=1, keepdims=True)
    return padding if padding.any() else None


def without_positions(positions: np.ndarray, outputs: Arrays) -> Arrays:
    """Zero these positions in hidden states, logits and caches. A NaN stays, since it would spread."""

    def cleared(array: np.ndarray) -> np.ndarray:
        if (where := _along_tokens(positions, array)) is None:
            return array
        return np.where(where & np.isfinite(array), np.zeros((), array.dtype), array)

    return {name: cleared(array) for name, array in outputs.items()}


def differ_at(positions: np.ndarray, first: Arrays, second: Arrays) -> bool:
    """True if the outputs differ at these positions by more than any type's rounding."""
    for name in first.keys() & second.keys():
        where = _along_tokens(positions, array := first[name])
        if where is not None and second[name].shape == array.shape:
            ours, theirs = for_arithmetic(array), for_arithmetic(second[name])
            if np.any(where & (np.abs(ours - theirs) > _VISIBLE * np.abs(ours).max())):
                return True
    return False


def _along_tokens(positions: np.ndarray, array: np.ndarray) -> np.ndarray | None:
    if not is_float(array) or array.ndim not in (3, 4) or (len(array), array.shape[-2]) != positions.shape:
        return None
    return positions.reshape(len(array), *[1] * (array.ndim - 3), -1, 1)
