"""One set of inputs with its name: the user's, or a guess from the model's signature."""

import math
import re
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import numpy as np

from normfuse.errors import NormfuseError
from normfuse.verification.arrays import FLOATS
from normfuse.verification.inputs.signature import (
    Inputs,
    InputSpec,
    Signature,
    element_count,
    size_of,
    symbols,
)

# Sizes to try for the dimensions that are not the batch, as (of a sequence, of an image), until one fits.
_SIZES = ((16, 64), (128, 224), (4000, 256), (1, 8))
_MOST_ELEMENTS = 1 << 24
SMALLEST_VOCABULARY = 256
# Special tokens come first in Llama and T5, from 100 on in BERT, and last in GPT-2 and CLIP.
SPECIAL_TOKENS = (0, 1, 2, 101, 102, -1, 3, 103, 100, -2, -256)


@dataclass(frozen=True)
class Case:
    label: str
    inputs: Inputs
    is_extra: bool = False
    """True if the check made this case up.

    It can show a difference, but never makes a verdict inconclusive.
    """


class CannotGuess(NormfuseError):
    """The signature says too little to generate inputs that the model takes."""


def example_case(inputs: Inputs, origin: str = "example") -> Case:
    return Case(case_label(origin, inputs), inputs)


def case_label(origin: str, inputs: Inputs) -> str:
    shapes = (value.shape for value in inputs.values() if isinstance(value, np.ndarray) and value.ndim)
    sizes = list(dict.fromkeys("x".join(map(str, shape)) for shape in shapes))
    return f"{origin} {', '.join(sizes[:3])}".rstrip()


def is_empty(inputs: Inputs) -> bool:
    """True if all input arrays are empty. An empty key-value cache beside other inputs is fine."""
    arrays = [value for value in inputs.values() if isinstance(value, np.ndarray) and value.ndim]
    return bool(arrays) and not any(array.size for array in arrays)


def guesses(signature: Signature, seed: int) -> list[Case]:
    """Generate inputs of several sizes, to try in turn until the model takes one."""
    for spec in signature:
        if spec.dtype is None or spec.dtype.kind in "OUS":
            raise CannotGuess(f"Values for the input {spec.name!r} cannot be guessed, so give --inputs.")
        if spec.shape is None:
            raise CannotGuess(f"The input {spec.name!r} has no shape, so give --shape {spec.name}=SIZES.")
    batches, others = symbols(signature)
    images = {dim for spec in signature if len(spec.shape or ()) >= 4 for dim in spec.shape or ()}
    plans = [
        dict.fromkeys(batches, 1) | {dim: image if dim in images else length for dim in others}
        for length, image in (_SIZES if others else _SIZES[:1])
    ]
    small = [plan for plan in plans[1:] if element_count(signature, plan) <= _MOST_ELEMENTS]
    return [generate(signature, plan, seed) for plan in (plans[0], *small)]


def advice(signature: Signature) -> str:
    """The next step for a user whose model took none of the generated inputs, as a clause."""
    _, others = symbols(signature)
    for spec in signature:
        if others.intersection(spec.shape or ()) and spec.dtype in FLOATS:
            return f"give --shape {spec.name}=SIZES or --inputs"
    names = [spec.name for spec in signature if spec.dtype not in FLOATS and spec.table_size is None]
    return f"give {', '.join(map(repr, names or [spec.name for spec in signature]))} with --inputs"


def generate(signature: Signature, sizes: Mapping[str, int], seed: int) -> Case:
    random = np.random.default_rng(seed)
    shapes = {spec.name: tuple(size_of(dim, sizes) for dim in spec.shape or ()) for spec in signature}
    length = next((shape[-1] for shape in shapes.values() if len(shape) > 1), 1)
    inputs = {spec.name: _values(spec, shapes[spec.name], length, random) for spec in signature}
    return Case(case_label("generated", inputs), inputs)


def _values(spec: InputSpec, shape: tuple[int, ...], length: int, random: np.random.Generator) -> np.ndarray:
    name = spec.name.lower()
    values: Any
    if "mask" in name:
        values = with_padding(np.ones(shape))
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
    elif len(shape) > 1 and (spec.table_size or 0) >= SMALLEST_VOCABULARY:
        values = _token_ids(spec.table_size or 0, shape, random)
    else:
        values = random.integers(0, spec.table_size or 2, shape)
    return np.array(values).astype(spec.dtype)


def _token_ids(vocabulary: int, shape: tuple[int, ...], random: np.random.Generator) -> np.ndarray:
    """Random ids that mix special, common and rare tokens. Tokenizers number the common ones first."""
    count = math.prod(shape)
    common = (vocabulary ** random.random(count)).astype(int) - 1
    ids = np.where(random.random(count) < 0.5, common, random.integers(0, vocabulary, count))
    special = np.array(SPECIAL_TOKENS[: count // 2], int) % vocabulary
    ids[random.choice(count, len(special), replace=False)] = special
    return ids.reshape(shape)


def with_padding(mask: np.ndarray) -> np.ndarray:
    """Invert the end of a constant mask's last row, so that a model that ignores the mask shows it."""
    if mask.ndim < 2 or not mask.size or not (mask == mask.flat[0]).all():
        return mask
    padded = mask.copy()
    if (row := padded[-1].squeeze()).ndim:
        row[..., -max(row.shape[-1] // 4, 1) :] = not mask.flat[0]
    return padded
