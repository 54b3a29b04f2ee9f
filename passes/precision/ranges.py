"""How large the numbers in a tensor are."""

from dataclasses import dataclass

import numpy as np

from normfuse.passes.rounding import LARGEST

BOUND = 1e30
"""Larger magnitudes come from `finfo`. They stand in for infinity, and will shrink in float16."""
_MOST_ROWS = 1024


@dataclass(frozen=True)
class Reach:
    peak: float = 0.0
    """The largest finite magnitude."""
    typical: float = 0.0
    """The median root mean square of the rows that are not zero. A few huge tokens do not move it."""

    @property
    def is_bound(self) -> bool:
        """Whether the peak is so large that it can only be a stand-in for infinity."""
        return self.peak > BOUND

    def __or__(self, other: "Reach") -> "Reach":
        typical = min(filter(None, (self.typical, other.typical)), default=0.0)
        return Reach(max(self.peak, other.peak), typical)


@dataclass(frozen=True)
class TensorRange:
    whole: Reach
    unmasked: Reach
    """The range without the numbers below float16's minimum, for a value that may hold a mask."""
    size: int = 0
    """The most elements that the tensor had."""

    @staticmethod
    def of(array: np.ndarray) -> "TensorRange":
        if not array.size:
            return TensorRange(Reach(), Reach())
        lowest, highest = float(array.min()), float(array.max())
        if not np.isfinite([lowest, highest]).all():
            return TensorRange.of(np.where(np.isfinite(array), array, 0))
        whole = Reach(max(-lowest, highest), _typical(array))
        if lowest >= -LARGEST["float16"]:
            return TensorRange(whole, whole, array.size)
        unmasked = TensorRange.of(np.where(array < -LARGEST["float16"], 0, array)).whole
        return TensorRange(whole, unmasked, array.size)

    def reaching(self, other: "TensorRange") -> "TensorRange":
        """This range with its peaks raised to those of `other`, where they are higher."""
        return self | TensorRange(Reach(other.whole.peak), Reach(other.unmasked.peak))

    def __or__(self, other: "TensorRange") -> "TensorRange":
        return TensorRange(
            self.whole | other.whole, self.unmasked | other.unmasked, max(self.size, other.size)
        )


def _typical(array: np.ndarray) -> float:
    rows = array.reshape(-1, array.shape[-1] if array.ndim else 1)
    # An odd stride avoids sampling the same head or channel every time.
    some = rows[:: len(rows) // _MOST_ROWS | 1].astype(np.float64)
    sizes = np.sqrt(np.mean(some * some, axis=1))
    return float(np.median(sizes[sizes > 0])) if sizes.any() else 0.0
