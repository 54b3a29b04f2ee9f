"""Orthogonal matrices whose entries are all about equally large, so that they spread any one channel."""

from functools import lru_cache

import numpy as np

from normfuse.passes.ir.graph import Value

NAME = "normfuse_rotation"
"""The name of every rotation matrix applied at run time. A model with one is not rewritten for int8 again."""


def is_rotation(value: Value) -> bool:
    """True for such a matrix, also after a rewrite has changed its numbers and extended its name."""
    return NAME in value.name and len(value.shape or ()) == 2


@lru_cache(maxsize=4)
def hadamard(size: int) -> np.ndarray:
    """A Hadamard matrix with random signs. The odd part of `size` is covered by a Hartley transform."""
    odd = size // (size & -size)
    angles = 2 * np.pi * np.outer(range(odd), range(odd)) / odd
    matrix = np.cos(angles) + np.sin(angles)
    while len(matrix) < size:
        matrix = np.block([[matrix, matrix], [matrix, -matrix]])
    # Without the signs, what all channels share would gather in the first. This generator never changes.
    signs = np.random.RandomState(0).choice([-1.0, 1.0], (size, 1))
    return signs * matrix / np.sqrt(size)


@lru_cache(maxsize=4)
def mean_keeping_rotation(size: int) -> np.ndarray:
    """An orthogonal matrix that maps the all-ones vector to itself: a reflection, then `hadamard`."""
    matrix = hadamard(size)
    mirror = matrix.sum(axis=1) - 1
    return matrix - np.outer(mirror, mirror @ matrix) * (2 / (mirror @ mirror))


def times(array: np.ndarray, axis: int, matrix: np.ndarray) -> np.ndarray:
    """Multiply `array` by `matrix` along `axis`, block by block. A vector stands for a diagonal matrix."""
    axis %= array.ndim
    if matrix.ndim == 1:
        return array * matrix.reshape(-1, *(1,) * (array.ndim - 1 - axis))
    if axis == array.ndim - 1:
        return (array.reshape(-1, len(matrix)) @ matrix).reshape(array.shape)
    blocks = array.reshape(-1, len(matrix), np.prod(array.shape[axis + 1 :]))
    return (matrix.T @ blocks).reshape(array.shape)


def lazily_times(value: Value, axis: int, *factors: np.ndarray | None) -> Value:
    """A lazy constant for `value` multiplied along `axis` by each factor in turn, as in `times`."""

    def compute() -> np.ndarray:
        array = value.array()
        for factor in factors:
            array = array if factor is None else times(array, axis, factor)
        return array

    return Value(value.name, value.dtype, value.shape, compute)
