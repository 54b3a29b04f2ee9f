"""What the checks need to know about NumPy arrays, bfloat16 ones included."""

import hashlib
from collections.abc import Hashable, Iterator
from functools import lru_cache
from typing import Any

import ml_dtypes
import numpy as np

Arrays = dict[str, np.ndarray]

BFLOAT16 = np.dtype(ml_dtypes.bfloat16)
HALF_TYPES = (np.dtype(np.float16), BFLOAT16)
FLOATS = (*HALF_TYPES, np.dtype(np.float32), np.dtype(np.float64))
FLOAT_FORMATS = {"bfloat16": BFLOAT16, "float16": np.dtype(np.float16)}
_LONGEST_SETTINGS = 5


def is_float(value: Any) -> bool:
    return isinstance(value, np.ndarray) and value.dtype in FLOATS


def is_data(value: Any) -> bool:
    """True for a float array, except a short flat one, which may hold settings such as a resize's scales."""
    return is_float(value) and (value.ndim > 1 or value.size > _LONGEST_SETTINGS)


def is_half(value: Any) -> bool:
    return isinstance(value, np.ndarray) and value.dtype in HALF_TYPES


def is_matrix(value: Any) -> bool:
    return is_float(value) and sum(size > 1 for size in value.shape) > 1


def limits(dtype: np.dtype) -> Any:
    return ml_dtypes.finfo(dtype)


def for_arithmetic(array: np.ndarray) -> np.ndarray:
    """Widen float16 and bfloat16 to float32, in which NumPy is fast and accurate."""
    return array.astype(np.float32) if is_half(array) else array


def converted(value: Any, dtype: np.dtype | None) -> Any:
    """Cast a float array to another float type. Any other value or type leaves `value` as it is."""
    if not is_float(value) or dtype is None or dtype not in FLOATS:
        return value
    with np.errstate(over="ignore"):
        return value.astype(dtype, copy=False)


def digest(value: Any) -> Hashable:
    """A hashable key that is equal only for values that are equal bit for bit."""
    if isinstance(value, list | tuple):
        return tuple(map(digest, value))
    if not isinstance(value, np.ndarray):
        return (repr(value),)
    content = repr(value.tolist()).encode() if value.dtype == object else value.ravel().view(np.uint8).data
    return value.dtype, value.shape, hashlib.sha256(content).digest()


def sampled(array: np.ndarray, count: int) -> np.ndarray:
    """Up to `count` elements in float64, taken from the same positions in every array of this size."""
    return array.flat[_positions(array.size, count)].astype(np.float64)


@lru_cache(256)
def _positions(size: int, count: int) -> np.ndarray:
    return np.arange(size) if size <= count else np.random.default_rng(0).integers(0, size, count)


def named_leaves(name: str, value: Any) -> Iterator[tuple[str, Any]]:
    """Yield the leaves of nested dicts, lists and tuples, with paths such as "features/0"."""
    if isinstance(value, dict | list | tuple):
        for key, item in value.items() if isinstance(value, dict) else enumerate(value):
            yield from named_leaves(f"{name}/{key}" if name else str(key), item)
    elif value is not None:
        yield name, value
