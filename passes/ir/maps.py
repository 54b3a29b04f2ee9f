"""The per-channel affine `scale * x + shift`: batch norm, input scaling, or a norm's weight and bias."""

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import cache, cached_property

import numpy as np
from numpy.typing import ArrayLike

from normfuse.passes.ir.shapes import Shape, elements, regroup

_ROUNDING = 2.0**-50


@dataclass(frozen=True, eq=False)
class ChannelMap:
    """A scale and a shift in float64, with the rank of `x` and size 1 along axes where neither varies."""

    scale: np.ndarray
    shift: np.ndarray

    @staticmethod
    def of(scale: ArrayLike, shift: ArrayLike, rank: int = 0) -> "ChannelMap":
        """Build a map from a scale and a shift that broadcast against a tensor of `rank`."""
        shape = np.broadcast(scale, shift).shape
        both = np.empty((2,) + (1,) * (rank - len(shape)) + shape)
        both[0], both[1] = scale, shift
        for axis in range(1, both.ndim):
            if both.shape[axis] > 1 and (both == (first := both.take([0], axis))).all():
                both = first
        return ChannelMap(both[0, ...], both[1, ...])

    @staticmethod
    @cache
    def identity(rank: int) -> "ChannelMap":
        return ChannelMap(np.ones((1,) * rank), np.zeros((1,) * rank))

    @property
    def rank(self) -> int:
        return self.scale.ndim

    @cached_property
    def axes(self) -> tuple[int, ...]:
        """The axes along which the affine varies."""
        return tuple(axis for axis, size in enumerate(self.scale.shape) if size != 1)

    @cached_property
    def scales(self) -> bool:
        return bool((self.scale != 1).any())

    @cached_property
    def shifts(self) -> bool:
        return bool((self.shift != 0).any())

    @property
    def is_identity(self) -> bool:
        return not self.scales and not self.shifts

    def varies_along(self, axes: Iterable[int]) -> bool:
        return any(self.scale.shape[axis] != 1 for axis in axes)

    def equals(self, other: "ChannelMap") -> bool:
        """True if two maps are equal up to the rounding of a float64 inverse."""
        pairs = (self.scale, other.scale), (self.shift, other.shift)
        close = (((a == b) | (abs(a - b) < 1e-13 * abs(b))).all() for a, b in pairs)
        return self is other or (self.scale.shape == other.scale.shape and all(close))

    def then(self, after: "ChannelMap") -> "ChannelMap":
        """Compose this map with `after`. A map and its inverse give exactly the identity despite rounding."""
        scale, shift = self.scale * after.scale, self.shift * after.scale + after.shift
        return ChannelMap.of(
            np.where(abs(scale - 1) < _ROUNDING, 1.0, scale),
            np.where(abs(shift) < _ROUNDING * abs(after.shift), 0.0, shift),
        )

    @cached_property
    def inverse(self) -> "ChannelMap":
        return self if self.is_identity else ChannelMap.of(1 / self.scale, -self.shift / self.scale)

    def without_shift(self) -> "ChannelMap":
        return ChannelMap.of(self.scale, 0.0)

    def moved(self, move: Callable[[np.ndarray], np.ndarray]) -> "ChannelMap":
        """The map with the layout change `move` applied to its scale and its shift."""
        return ChannelMap.of(move(self.scale), move(self.shift))

    def vectors(self, size: int) -> tuple[np.ndarray, np.ndarray]:
        """The scale and the shift as vectors of `size` elements. The map must vary along one axis at most."""
        return np.broadcast_to(self.scale.ravel(), size), np.broadcast_to(self.shift.ravel(), size)

    def reshaped(self, old: Shape, new: Shape) -> "ChannelMap | None":
        """The same map on the reshaped tensor, or None if it would vary along a dynamic size."""
        both = np.stack([self.scale, self.shift])
        runs = regroup(old, new)
        spans = [_through_last([axis for axis in run if axis in self.axes], run) for run, _ in runs]
        spanned = {axis for span in spans for axis in span}
        sizes = [elements([dim]) if axis in spanned else 1 for axis, dim in enumerate(old)]
        if None in sizes:
            return None
        both = np.broadcast_to(both, [2, *(size or 0 for size in sizes)])
        both = both.reshape([2, *(elements(old[axis] for axis in span) or 0 for span in spans)])
        shape = [1] * len(new)
        for place, (_, run) in enumerate(runs, start=1):
            # The map is piecewise constant along a run of axes. Take just enough axes to tell the pieces
            # apart.
            stretches, cells = both.shape[place], 1
            for axis in run:
                if cells % stretches == 0 or not isinstance(size := new[axis], int):
                    break
                shape[axis], cells = size, cells * size
            if (resampled := _resample(both, place, cells)) is None:
                return None
            both = resampled
        return ChannelMap.of(both[0].reshape(shape), both[1].reshape(shape))


def _through_last(chosen: list[int], run: list[int]) -> list[int]:
    return run[: run.index(chosen[-1]) + 1] if chosen else []


def _resample(array: np.ndarray, axis: int, cells: int) -> np.ndarray | None:
    """Resample a step function along `axis` to `cells` equal cells. None if it would change within a cell."""
    fine = math.lcm(array.shape[axis], cells)
    steps = array.repeat(fine // array.shape[axis], axis)
    coarse = steps.take(np.arange(0, fine, fine // cells), axis)
    return coarse if np.array_equal(coarse.repeat(fine // cells, axis), steps, equal_nan=True) else None
