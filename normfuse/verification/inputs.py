"""Inputs to run a model on: the user's, guesses from its signature, and variations of both."""

import math
import re
import zipfile
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np

from normfuse.atomic import all_or_nothing
from normfuse.errors import NormfuseError
from normfuse.verification.arrays import BFLOAT16, FLOATS, for_arithmetic, is_data, is_float

Inputs = dict[str, Any]
Shapes = Mapping[str, Sequence[int]]
Dim = int | str

# Sizes to try for the dimensions that are not the batch, as (of a sequence, of an image), until one fits.
_SIZES = ((16, 64), (128, 224), (4000, 256), (1, 8))
_MOST_ELEMENTS = 1 << 24
_BATCH = 3


@dataclass(frozen=True)
class InputSpec:
    name: str
    dtype: np.dtype | None
    """None for what is not a tensor."""
    shape: tuple[Dim, ...] | None
    """Equal strings are equal run-time sizes. None is an unknown rank."""
    table_size: int | None = None
    """The rows of the smallest table that the input indexes."""


Signature = tuple[InputSpec, ...]


@dataclass(frozen=True)
class Case:
    label: str
    inputs: Inputs


class CannotGuess(NormfuseError):
    """The signature does not say enough."""


def load_inputs(path: str | PathLike[str]) -> Inputs:
    try:
        with open(path, "rb") as file, np.lib.npyio.NpzFile(file) as archive:
            arrays = {name: np.asarray(archive[name]) for name in archive.files}
    except OSError as error:
        raise NormfuseError(f"Cannot read {path}: {error.strerror or error}, so check the path.") from error
    except (ValueError, EOFError, zipfile.BadZipFile) as error:
        raise NormfuseError(
            f"{path} is not an .npz file of plain arrays, so write it with numpy.savez(path, name=array)."
        ) from error
    # NumPy stores bfloat16 as two nameless bytes.
    return {name: array.view(BFLOAT16) if array.dtype == "V2" else array for name, array in arrays.items()}


def save_inputs(inputs: Mapping[str, Any] | None, path: str | PathLike[str]) -> None:
    if inputs is None:
        raise NormfuseError("No input made the outputs differ, so there is none to save.")
    # Not `np.savez`, which keeps the names "file" and "allow_pickle" to itself.
    with all_or_nothing(Path(path)) as staged, zipfile.ZipFile(staged, "w") as archive:
        for name, value in inputs.items():
            array = np.asarray(value)
            with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                np.save(member, array.astype(str) if array.dtype == object else array)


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


def variations(signature: Signature, first: Case, generated: bool, seed: int) -> Iterator[list[Case]]:
    """Further inputs: from each list, the first that the model takes."""
    batches, others = _symbols(signature)
    sizes = _sizes_in(signature, first.inputs)

    def make(changes: dict[str, int], seed: int) -> Case:
        plan = sizes | changes
        return generate(signature, plan, seed) if generated else _vary(signature, first.inputs, plan, seed)

    more_rows = {dim: 2 if sizes[dim] == _BATCH else _BATCH for dim in batches}
    yield [make(changes, seed + 1) for changes in ([more_rows, {}] if batches else [{}])]
    if any(sizes[dim] != 1 for dim in batches):
        yield [make(dict.fromkeys(batches, 1), seed + 3)]
    if others:
        # An example may be as long as the model allows, and a guess as short.
        factors = (1.5, 2) if generated else (0.5, 2)
        yield [make({dim: math.ceil(sizes[dim] * by) for dim in others}, seed + 2) for by in factors]


def with_two_rows(signature: Signature, candidates: list[Inputs]) -> Iterator[Inputs]:
    """Each candidate with a batch of two, the least that shows rows being mixed up, and then as it is."""
    batches, _ = _symbols(signature)
    for inputs in candidates:
        sizes = _sizes_in(signature, inputs)
        if any(sizes[dim] != 2 for dim in batches):
            yield _vary(signature, inputs, sizes | dict.fromkeys(batches, 2), seed=0).inputs
        yield inputs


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
    return Case(_label("varied example", inputs), inputs)


def _padded(mask: np.ndarray) -> np.ndarray:
    """A mask of one value cannot show whether a model reads it, so the end of its last row is turned over."""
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


def example_case(inputs: Inputs) -> Case:
    return Case(_label("example", inputs), inputs)
