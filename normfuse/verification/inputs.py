"""Inputs to run a model on: the user's, guesses from its signature, and variations of both."""

import math
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from normfuse.errors import NormfuseError
from normfuse.verification.arrays import FLOATS, converted, for_arithmetic, is_data, is_float

Inputs = dict[str, Any]
Shapes = Mapping[str, Sequence[int]]
Dim = int | str

# Sizes to try for the dimensions that are not the batch, as (of a sequence, of an image), until one fits.
_SIZES = ((16, 64), (128, 224), (4000, 256), (1, 8))
_MOST_ELEMENTS = 1 << 24
_BATCH = 3
_TABLE_ROWS, _LARGEST_TABLE_ROW = 256, 1024


@dataclass(frozen=True)
class InputSpec:
    name: str
    dtype: np.dtype | None
    """None for what is not a tensor."""
    shape: tuple[Dim, ...] | None
    """Equal strings are equal run-time sizes. None is an unknown rank."""
    table_size: int | None = None
    """The rows of the smallest table that the input indexes."""
    moments: tuple[np.ndarray, np.ndarray] | None = field(default=None, compare=False)
    """The mean and deviation that the model's scaler expects."""


Signature = tuple[InputSpec, ...]


@dataclass(frozen=True)
class Case:
    label: str
    inputs: Inputs
    is_extra: bool = False
    """It may show a difference, but if it cannot be judged that casts no doubt on the other cases."""


class CannotGuess(NormfuseError):
    """The signature does not say enough."""


def is_empty(inputs: Inputs) -> bool:
    """Whether there are no rows. An empty key-value cache beside other inputs is fine."""
    arrays = [value for value in inputs.values() if isinstance(value, np.ndarray) and value.ndim]
    return bool(arrays) and not any(array.size for array in arrays)


def with_cache_lengths(signature: Signature) -> Signature:
    """A decoder's attention mask spans the cached tokens and the new ones, whatever its axis is called."""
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
    """NumPy saves float64 and int64 by default. Numbers take the declared type of their kind if they fit."""
    if not isinstance(value, np.ndarray) or dtype is None or value.dtype == dtype:
        return value
    if is_float(value):
        rounded = converted(value, dtype)
        return rounded if np.array_equal(np.isfinite(rounded), np.isfinite(value)) else value
    is_whole = value.dtype.kind in "iub" and dtype.kind in "iub"
    return value.astype(dtype) if is_whole and np.array_equal(value.astype(dtype), value) else value


def converted_inputs(signature: Signature, inputs: Inputs) -> Inputs:
    """In the signature's float types, matched by name or else by position."""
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


def guesses(signature: Signature, seed: int) -> list[Case]:
    """Inputs to try in turn, until the model takes one."""
    for spec in signature:
        if spec.dtype is None or spec.dtype.kind in "OUS":
            raise CannotGuess(f"Values for the input {spec.name!r} cannot be guessed, so give --inputs.")
        if spec.shape is None:
            raise CannotGuess(f"The input {spec.name!r} has no shape, so give --shape {spec.name}=SIZES.")
    batches, others = _symbols(signature)
    images = {dim for spec in signature if len(spec.shape or ()) >= 4 for dim in spec.shape or ()}
    plans = [
        dict.fromkeys(batches, 1) | {dim: image if dim in images else length for dim in others}
        for length, image in (_SIZES if others else _SIZES[:1])
    ]
    small = [plan for plan in plans[1:] if _elements(signature, plan) <= _MOST_ELEMENTS]
    return [generate(signature, plan, seed) for plan in (plans[0], *small)]


def advice(signature: Signature) -> str:
    """What to do when no guess fitted."""
    _, others = _symbols(signature)
    for spec in signature:
        if others.intersection(spec.shape or ()) and spec.dtype in FLOATS:
            return f"give --shape {spec.name}=SIZES or --inputs"
    names = [spec.name for spec in signature if spec.dtype not in FLOATS and spec.table_size is None]
    return f"give {', '.join(map(repr, names or [spec.name for spec in signature]))} with --inputs"


def generate(signature: Signature, sizes: Mapping[str, int], seed: int) -> Case:
    random = np.random.default_rng(seed)
    shapes = {spec.name: tuple(_size(dim, sizes) for dim in spec.shape or ()) for spec in signature}
    length = next((shape[-1] for shape in shapes.values() if len(shape) > 1), 1)
    inputs = {spec.name: _values(spec, shapes[spec.name], length, random) for spec in signature}
    return Case(_label("generated", inputs), inputs)


def variations(
    signature: Signature, first: Case, generated: bool, seed: int, *, has_labels: bool
) -> Iterator[list[Case]]:
    """Further inputs: from each list, the first that the model takes."""
    batches, others = _symbols(signature)
    sizes = _sizes_in(signature, first.inputs)

    def make(changes: dict[str, int], seed: int) -> Case:
        plan = sizes | changes
        return generate(signature, plan, seed) if generated else _vary(signature, first.inputs, plan, seed)

    # Each further image costs a whole forward pass in time and memory.
    rows = 2 if any(len(spec.shape or ()) >= 4 for spec in signature) else _BATCH
    more_rows = {dim: 2 + _BATCH - rows if sizes[dim] == rows else rows for dim in batches}
    varied = [make(changes, seed + 1) for changes in ([more_rows, {}] if batches else [{}])]
    yield varied
    if masks := [
        spec.name for spec in signature if "mask" in spec.name.lower() and len(spec.shape or ()) > 1
    ]:
        yield [_with_flipped_masks(case, masks) for case in varied]
    if any(sizes[dim] != 1 for dim in batches):
        yield [make(dict.fromkeys(batches, 1), seed + 3)]
    if others:
        # An example may be as long as the model allows, and a guess as short.
        factors = (1.5, 2) if generated else (0.5, 2)
        yield [make({dim: math.ceil(sizes[dim] * by) for dim in others}, seed + 2) for by in factors]
    row_size = _elements(signature, sizes | dict.fromkeys(batches, 1)) if has_labels else math.inf
    if generated and batches and row_size <= _LARGEST_TABLE_ROW:
        # A few rows say little about labels.
        yield [make(dict.fromkeys(batches, _TABLE_ROWS), seed + 4)]


def _with_flipped_masks(case: Case, masks: list[str]) -> Case:
    """Left padding for right padding. Fused attention operators often take a mask for a length."""
    flipped = {name: np.flip(case.inputs[name], -1).copy() for name in masks}
    return Case(f"{case.label} padded on the other side", case.inputs | flipped, is_extra=True)


def with_two_rows(signature: Signature, candidates: list[Inputs]) -> Iterator[Inputs]:
    """Each candidate at small sizes, then with a batch of two, and then as it is.

    Two rows are the least that shows rows being mixed up. Sizes stay the same modulo 16, for strides' sake.
    """
    batches, others = _symbols(signature)
    for inputs in candidates:
        sizes = _sizes_in(signature, inputs)
        if small := {dim: 16 + sizes[dim] % 16 for dim in others if sizes[dim] > 64}:
            yield _vary(signature, inputs, sizes | small | dict.fromkeys(batches, 2), seed=0).inputs
        if any(sizes[dim] != 2 for dim in batches):
            yield _vary(signature, inputs, sizes | dict.fromkeys(batches, 2), seed=0).inputs
        yield inputs


def resized(signature: Signature, inputs: Inputs, changes: dict[str, int]) -> Case:
    return _vary(signature, inputs, _sizes_in(signature, inputs) | changes, seed=0)


def _sizes_in(signature: Signature, inputs: Inputs) -> dict[str, int]:
    axes = (zip(spec.shape, inputs[spec.name].shape, strict=True) for spec in signature if spec.shape)
    return {dim: size for pairs in axes for dim, size in pairs if isinstance(dim, str)}


def _check_shape(spec: InputSpec, shape: tuple[int, ...]) -> None:
    if spec.shape is None:
        return
    if len(shape) != len(spec.shape) or any(
        size < 0 or (isinstance(dim, int) and dim != size)
        for dim, size in zip(spec.shape, shape, strict=True)
    ):
        wanted = ", ".join(map(str, spec.shape))
        raise NormfuseError(f"The input {spec.name!r} has the shape {shape}, so change it to ({wanted}).")


def _symbols(signature: Signature) -> tuple[set[str], set[str]]:
    """The symbols that count the batch, and the others."""
    shapes = [spec.shape for spec in signature if spec.shape]
    others = {dim for shape in shapes for dim in shape[1:] if isinstance(dim, str)}
    leading = {shape[0] for shape in shapes if isinstance(shape[0], str)}
    named = {dim for dim in others if dim.lower().startswith("batch")}
    return (leading - others) | named, others - named


def _size(dim: Dim, sizes: Mapping[str, int]) -> int:
    """Exporters write a mask's length as "past + sequence" or "past + 1"."""
    if isinstance(dim, int):
        return dim
    terms = re.split(r"\s*\+\s*", dim)
    if all(term.isdigit() or term in sizes for term in terms):
        return sum(int(term) if term.isdigit() else sizes[term] for term in terms)
    return sizes[dim]


def _elements(signature: Signature, sizes: Mapping[str, int]) -> int:
    return sum(math.prod(_size(dim, sizes) for dim in spec.shape or ()) for spec in signature)


def _values(spec: InputSpec, shape: tuple[int, ...], length: int, random: np.random.Generator) -> np.ndarray:
    name = spec.name.lower()
    values: Any
    if "mask" in name:
        values = _padded(np.ones(shape))
    elif spec.dtype in FLOATS:
        # A lone number or a short list is a setting, such as a temperature or a speed.
        is_setting = len(shape) <= 1 and re.search("scale|speed|temp|sigma|rate", name)
        values = random.uniform(0.5, 1, shape) if is_setting else random.standard_normal(shape)
        if re.search("style|speaker", name):
            values = values / 10  # Such embeddings are small, and large ones make minutes of speech.
        if spec.moments is not None:
            with suppress(ValueError):  # The scaler may broadcast the input to a larger shape.
                mean, deviation = (np.broadcast_to(each, shape) for each in spec.moments)
                values = mean + deviation * values
    elif len(shape) <= 1 and re.search(r"len(gths?|s)?(\b|_)", name):
        values = np.full(shape, length)
    elif "position" in name and shape:
        values = np.broadcast_to(np.arange(shape[-1]) % (spec.table_size or max(shape[-1], 1)), shape)
    elif spec.table_size is None and spec.dtype == np.uint8:
        values = random.integers(0, 256, shape)
    else:
        values = random.integers(0, spec.table_size or 2, shape)
    return np.array(values).astype(spec.dtype)


def _vary(signature: Signature, example: Inputs, sizes: Mapping[str, int], seed: int) -> Case:
    """Other values and sizes, made from the example's own so that they stay as valid as it is."""
    random = np.random.default_rng(seed)
    inputs = dict(example)
    for spec in signature:
        value = example[spec.name]
        if not isinstance(value, np.ndarray) or not value.size or spec.shape is None:
            continue
        for axis, dim in enumerate(spec.shape):
            if isinstance(dim, str):
                value = value.take(np.arange(_size(dim, sizes)), axis, mode="wrap")
        if "mask" in spec.name.lower():
            value = _padded(value)
        elif value.ndim > 1 or is_data(value):
            value = _shuffle(value, random)
        inputs[spec.name] = value
    return Case(_label("varied example", inputs), inputs, is_extra=True)


def _padded(mask: np.ndarray) -> np.ndarray:
    """A mask of one value cannot show whether a model reads it, so the end of its last row is inverted."""
    if mask.ndim < 2 or not mask.size or not (mask == mask.flat[0]).all():
        return mask
    padded = mask.copy()
    if (row := padded[-1].squeeze()).ndim:
        row[..., -max(row.shape[-1] // 4, 1) :] = not mask.flat[0]
    return padded


def _shuffle(value: np.ndarray, random: np.random.Generator) -> np.ndarray:
    if not is_float(value):
        shuffled = random.permuted(value, axis=-1)
        if value.dtype.kind not in "iu":
            return shuffled
        # Each column may index a table of its own, and a GPU does not survive an index past its end.
        columns = value.reshape(-1, value.shape[-1])
        return np.clip(shuffled, np.minimum(columns.min(axis=0), max(value.min(), 0)), columns.max(axis=0))
    numbers = for_arithmetic(value)
    if numbers.min() == numbers.max():
        return random.standard_normal(value.shape).astype(value.dtype)
    if is_two_valued(numbers):
        return value
    return (numbers * random.uniform(0.5, 1, value.shape)).astype(value.dtype)


def is_two_valued(numbers: np.ndarray) -> bool:
    """Whether it looks like a mask."""
    return numbers.size > 2 and bool(np.all((numbers == numbers.min()) | (numbers == numbers.max())))


def _label(origin: str, inputs: Inputs) -> str:
    shapes = (value.shape for value in inputs.values() if isinstance(value, np.ndarray) and value.ndim)
    sizes = list(dict.fromkeys("x".join(map(str, shape)) for shape in shapes))
    return f"{origin} {', '.join(sizes[:3])}".rstrip()


def example_case(inputs: Inputs, origin: str = "example") -> Case:
    return Case(_label(origin, inputs), inputs)
