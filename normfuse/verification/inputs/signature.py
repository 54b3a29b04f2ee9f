"""What a model declares of its inputs, and fitting inputs to that."""

import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from normfuse.errors import NormfuseError
from normfuse.verification.arrays import converted, is_float

Inputs = dict[str, Any]
Shapes = Mapping[str, Sequence[int]]
Dim = int | str


@dataclass(frozen=True)
class InputSpec:
    name: str
    dtype: np.dtype | None
    """The element type, or None if the input is not a tensor."""
    shape: tuple[Dim, ...] | None
    """A string names a dynamic size, and equal strings are equal sizes. None means an unknown rank."""
    table_size: int | None = None
    """The number of rows of the smallest embedding table that the input indexes."""
    moments: tuple[np.ndarray, np.ndarray] | None = field(default=None, compare=False)
    """The mean and deviation that the model's scaler expects."""


Signature = tuple[InputSpec, ...]


def with_cache_lengths(signature: Signature) -> Signature:
    """Declare a decoder's attention mask as long as the cached and the new tokens together."""
    shapes = {spec.name.lower(): spec.shape for spec in signature if spec.shape and len(spec.shape) > 1}
    caches = (
        shape for name, shape in shapes.items() if re.search("past|cache", name) and "encoder" not in name
    )
    past = next((dim for shape in caches for dim in shape[-2:0:-1] if isinstance(dim, str)), None)
    tokens = (shape for name, shape in shapes.items() if re.search("input_ids|inputs_embeds|tokens", name))
    new = next((shape[1] for shape in tokens), None)
    if past is None or new is None:
        return signature

    def linked(spec: InputSpec) -> InputSpec:
        is_mask = "mask" in spec.name.lower() and "encoder" not in spec.name.lower()
        if not is_mask or not spec.shape or not isinstance(spec.shape[-1], str):
            return spec
        return replace(spec, shape=(*spec.shape[:-1], f"{past} + {new}"))

    return tuple(map(linked, signature))


def as_declared(value: Any, dtype: np.dtype | None) -> Any:
    """Cast floats to the declared float type, and integers to the declared integer type, if they fit.

    Users' files often hold NumPy's defaults, float64 and int64.
    """
    if not isinstance(value, np.ndarray) or dtype is None or value.dtype == dtype:
        return value
    if is_float(value):
        rounded = converted(value, dtype)
        return rounded if np.array_equal(np.isfinite(rounded), np.isfinite(value)) else value
    is_whole = value.dtype.kind in "iub" and dtype.kind in "iub"
    return value.astype(dtype) if is_whole and np.array_equal(value.astype(dtype), value) else value


def converted_inputs(signature: Signature, inputs: Inputs) -> Inputs:
    """Cast the float inputs to the signature's types, matching them by name or else by position."""
    dtypes = {spec.name: spec.dtype for spec in signature}
    if dtypes.keys() != inputs.keys():
        dtypes = dict(zip(inputs, dtypes.values(), strict=False))
    return {name: converted(value, dtypes.get(name)) for name, value in inputs.items()}


def check_fit(signature: Signature, inputs: Inputs) -> None:
    expected = [spec.name for spec in signature]
    if missing := [name for name in expected if name not in inputs]:
        raise NormfuseError(f"The inputs lack {missing[0]!r}, so give one for each of {expected}.")
    for spec in signature:
        value = inputs[spec.name]
        if spec.dtype is not None and value.dtype != spec.dtype:
            raise NormfuseError(f"The input {spec.name!r} is {value.dtype}, so convert it to {spec.dtype}.")
        if spec.dtype is not None:
            _check_shape(spec, value.shape)


def misfit(signature: Signature, inputs: Inputs) -> str | None:
    """Why a model with this signature refuses the inputs, as a clause."""
    for spec in signature:
        if spec.dtype is None or not isinstance(value := inputs.get(spec.name), np.ndarray):
            continue
        if value.dtype != spec.dtype:
            return f"it takes {spec.name!r} as {spec.dtype}, not as {value.dtype}"
        if not _has_shape(spec, value.shape):
            return f"it takes {spec.name!r} in the shape {spec.shape}, not in {value.shape}"
    return None


def with_shapes(signature: Signature, shapes: Shapes | None) -> Signature:
    """The signature with the user's shapes in it, and their sizes wherever else the same symbols stand."""
    specs = {spec.name: spec for spec in signature}
    sizes: dict[Dim, int] = {}
    for name, shape in (shapes or {}).items():
        if name not in specs:
            raise NormfuseError(f"The model has no input {name!r}, so give shapes for {list(specs)}.")
        _check_shape(specs[name], tuple(shape))
        sizes.update(zip(specs[name].shape or (), shape, strict=False))
        specs[name] = replace(specs[name], shape=tuple(shape))
    return tuple(
        replace(spec, shape=spec.shape and tuple(sizes.get(dim, dim) for dim in spec.shape))
        for spec in specs.values()
    )


def symbols(signature: Signature) -> tuple[set[str], set[str]]:
    """The names of the dynamic batch sizes, and the names of all other dynamic sizes."""
    shapes = [spec.shape for spec in signature if spec.shape]
    others = {dim for shape in shapes for dim in shape[1:] if isinstance(dim, str)}
    leading = {shape[0] for shape in shapes if isinstance(shape[0], str)}
    named = {dim for dim in others if dim.lower().startswith("batch")}
    return (leading - others) | named, others - named


def sizes_in(signature: Signature, inputs: Inputs) -> dict[str, int]:
    axes = (zip(spec.shape, inputs[spec.name].shape, strict=True) for spec in signature if spec.shape)
    return {dim: size for pairs in axes for dim, size in pairs if isinstance(dim, str)}


def size_of(dim: Dim, sizes: Mapping[str, int]) -> int:
    """The value of a dimension, which may be a sum such as "past + sequence" or "past + 1"."""
    if isinstance(dim, int):
        return dim
    terms = re.split(r"\s*\+\s*", dim)
    if all(term.isdigit() or term in sizes for term in terms):
        return sum(int(term) if term.isdigit() else sizes[term] for term in terms)
    return sizes[dim]


def element_count(signature: Signature, sizes: Mapping[str, int]) -> int:
    return sum(math.prod(size_of(dim, sizes) for dim in spec.shape or ()) for spec in signature)


def _has_shape(spec: InputSpec, shape: tuple[int, ...]) -> bool:
    if spec.shape is None:
        return True
    return len(shape) == len(spec.shape) and all(
        size >= 0 and (isinstance(dim, str) or dim == size)
        for dim, size in zip(spec.shape, shape, strict=True)
    )


def _check_shape(spec: InputSpec, shape: tuple[int, ...]) -> None:
    if not _has_shape(spec, shape):
        wanted = ", ".join(map(str, spec.shape or ()))
        raise NormfuseError(f"The input {spec.name!r} has the shape {shape}, so change it to ({wanted}).")
