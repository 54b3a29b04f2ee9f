"""What the checks need to know about NumPy arrays, bfloat16 ones included."""

from collections.abc import Iterator
from typing import Any

import ml_dtypes
import numpy as np

Arrays = dict[str, np.ndarray]

BFLOAT16 = np.dtype(ml_dtypes.bfloat16)
NARROW = (np.dtype(np.float16), BFLOAT16)
FLOATS = (*NARROW, np.dtype(np.float32), np.dtype(np.float64))
_LONGEST_SETTINGS = 5


def is_float(value: Any) -> bool:
    return isinstance(value, np.ndarray) and value.dtype in FLOATS


def is_data(value: Any) -> bool:
    """A short, flat list of floats may be settings, such as a resize's scales, which have to stay."""
    return is_float(value) and (value.ndim > 1 or value.size > _LONGEST_SETTINGS)


def is_narrow(value: Any) -> bool:
    return isinstance(value, np.ndarray) and value.dtype in NARROW


def is_matrix(value: Any) -> bool:
    return is_float(value) and sum(size > 1 for size in value.shape) > 1


def limits(dtype: np.dtype) -> Any:
    return ml_dtypes.finfo(dtype)


def for_arithmetic(array: np.ndarray) -> np.ndarray:
    """The same numbers, in a type that NumPy computes with quickly and accurately."""
    return array.astype(np.float32) if is_narrow(array) else array


def named_leaves(name: str, value: Any) -> Iterator[tuple[str, Any]]:
    """What lies in nested dicts, lists and tuples, under names such as "features/0"."""
    if isinstance(value, dict | list | tuple):
        for key, item in value.items() if isinstance(value, dict) else enumerate(value):
            yield from named_leaves(f"{name}/{key}" if name else str(key), item)
    elif value is not None:
        yield name, value
