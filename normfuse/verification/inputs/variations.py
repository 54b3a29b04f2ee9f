"""Further inputs made from a first one: other values, sizes and padding."""

import math
from collections.abc import Iterator, Mapping

import numpy as np

from normfuse.verification.arrays import for_arithmetic, is_data, is_float
from normfuse.verification.inputs.cases import (
    Case,
    case_label,
    generate,
    with_padding,
)
from normfuse.verification.inputs.signature import (
    Inputs,
    Signature,
    element_count,
    size_of,
    sizes_in,
    symbols,
)

_BATCH = 3
_MOST_COLOURS = 4
_TABLE_ROWS, _LARGEST_TABLE_ROW = 256, 1024


def variations(
    signature: Signature,
    first: Case,
    generated: bool,
    seed: int,
    *,
    has_labels: bool,
    second: Inputs | None = None,
) -> Iterator[list[Case]]:
    """Yield lists of inputs made from `first`. The caller runs the first that fits from each list.

    A batch takes its rows from the `second` sample too, as rows that look alike hide being mixed up.
    """
    batches, others = symbols(signature)
    sizes = sizes_in(signature, first.inputs)
    rows_to_vary = _stacked(signature, first.inputs, second or {})

    def make(changes: dict[str, int], seed: int) -> Case:
        plan = sizes | changes
        return generate(signature, plan, seed) if generated else _vary(signature, rows_to_vary, plan, seed)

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
    row_size = element_count(signature, sizes | dict.fromkeys(batches, 1)) if has_labels else math.inf
    if generated and batches and row_size <= _LARGEST_TABLE_ROW:
        # A few rows say little about labels.
        yield [make(dict.fromkeys(batches, _TABLE_ROWS), seed + 4)]


def _stacked(signature: Signature, first: Inputs, second: Inputs) -> Inputs:
    """Concatenate two samples along the batch axis, or return the first if their shapes differ."""
    batches, _ = symbols(signature)
    if any(name not in second or np.shape(array) != np.shape(second[name]) for name, array in first.items()):
        return first
    names = (spec.name for spec in signature if spec.shape and spec.shape[0] in batches)
    return first | {name: np.concatenate([first[name], second[name]]) for name in names}


def _with_flipped_masks(case: Case, masks: list[str]) -> Case:
    """Turn right padding into left, which fused attention gets wrong if it reads a mask as a length."""
    flipped = {name: np.flip(case.inputs[name], -1).copy() for name in masks}
    return Case(f"{case.label} padded on the other side", case.inputs | flipped, is_extra=True)


def with_two_rows(signature: Signature, candidates: list[Inputs]) -> Iterator[Inputs]:
    """Yield each candidate at small sizes, then with a batch of two, and then as it is.

    Two rows are the least that shows rows being mixed up. Sizes stay the same modulo 16, for strides' sake.
    """
    batches, others = symbols(signature)
    for inputs in candidates:
        sizes = sizes_in(signature, inputs)
        if small := {dim: 16 + sizes[dim] % 16 for dim in others if sizes[dim] > 64}:
            yield _vary(signature, inputs, sizes | small | dict.fromkeys(batches, 2), seed=0).inputs
        if any(sizes[dim] != 2 for dim in batches):
            yield _vary(signature, inputs, sizes | dict.fromkeys(batches, 2), seed=0).inputs
        yield inputs


def resized(signature: Signature, inputs: Inputs, changes: dict[str, int]) -> Case:
    return _vary(signature, inputs, sizes_in(signature, inputs) | changes, seed=0)


def lengthened(signature: Signature, inputs: Inputs, changes: dict[str, int]) -> Case:
    """Resize the inputs as `resized` does, but with no padding and with positions that count up."""
    longer = resized(signature, inputs, changes).inputs
    for name, array in longer.items():
        if name == "attention_mask" and array.ndim == 2:
            longer[name] = np.ones_like(array)
        elif (
            "position" in name.lower() and array.shape[-1:] != inputs[name].shape[-1:] and not is_float(array)
        ):
            longer[name] = np.broadcast_to(np.arange(array.shape[-1]), array.shape).astype(array.dtype)
    return Case(case_label("longer input", longer), longer, is_extra=True)


def _vary(signature: Signature, example: Inputs, sizes: Mapping[str, int], seed: int) -> Case:
    """Resize and shuffle the example's own values, so that the result is as valid an input as it is."""
    random = np.random.default_rng(seed)
    inputs = dict(example)
    for spec in signature:
        value = example[spec.name]
        if not isinstance(value, np.ndarray) or not value.size or spec.shape is None:
            continue
        for axis, dim in enumerate(spec.shape):
            if isinstance(dim, str):
                value = value.take(np.arange(size_of(dim, sizes)), axis, mode="wrap")
        if "mask" in spec.name.lower():
            value = with_padding(value)
        elif value.ndim > 1 or is_data(value):
            value = _shuffle(value, random)
        inputs[spec.name] = value
    return Case(case_label("varied example", inputs), inputs, is_extra=True)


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
    if (
        value.ndim == 4 and value.shape[1] <= _MOST_COLOURS
    ):  # A mirrored image is as real, and unlike the first.
        numbers = np.where(np.arange(len(value)).reshape(-1, 1, 1, 1) % 2, numbers[..., ::-1], numbers)
    return (numbers * random.uniform(0.5, 1, value.shape)).astype(value.dtype)


def is_two_valued(numbers: np.ndarray) -> bool:
    """True if the array has more than two elements and at most two distinct values, as a mask does."""
    return numbers.size > 2 and bool(np.all((numbers == numbers.min()) | (numbers == numbers.max())))
