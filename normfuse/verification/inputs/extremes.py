"""Inputs that search for a model's largest values: special and unusual tokens, long and loud input."""

import math
from collections.abc import Iterable, Iterator

import numpy as np

from normfuse.verification.arrays import is_float
from normfuse.verification.inputs.cases import SMALLEST_VOCABULARY, SPECIAL_TOKENS
from normfuse.verification.inputs.signature import Inputs, Signature, element_count, sizes_in, symbols
from normfuse.verification.inputs.variations import is_two_valued, lengthened, resized

_LOUDER, _LONGER = 8, (8, 2)
_MOST_ELEMENTS = 1 << 18
_MOST_WORK = 2e10
"""A limit on tokens times weights. Beyond it, only the most unusual tokens of a vocabulary are run."""
_FEWEST_TOKENS, _MOST_RUNS = 128, 8


def extremes(signature: Signature, first: Inputs, weights: Iterable[np.ndarray]) -> Iterator[list[Inputs]]:
    """Yield lists of extreme inputs made from `first`. The caller runs the first that fits from each list."""
    sizes, (_, lengths) = sizes_in(signature, first), symbols(signature)
    plans = [{dim: sizes[dim] * factor for dim in lengths} for factor in _LONGER if lengths]
    plans = [plan for plan in plans if element_count(signature, sizes | plan) <= _MOST_ELEMENTS]
    yield [lengthened(signature, first, plan).inputs for plan in plans]
    signals = {name: x for name, x in first.items() if is_float(x) and x.ndim > 1 and not is_two_valued(x)}
    if signals:
        yield [first | {name: x * x.dtype.type(_LOUDER) for name, x in signals.items()}]
    texts = {s.name: s.table_size for s in signature if s.table_size and s.table_size >= SMALLEST_VOCABULARY}
    if texts := {
        name: size for name, size in texts.items() if first[name].ndim > 1 and "position" not in name
    }:
        yield from ([each] for each in _through_vocabulary(signature, first, texts, weights))


def _through_vocabulary(
    signature: Signature, first: Inputs, texts: dict[str, int], weights: Iterable[np.ndarray]
) -> Iterator[Inputs]:
    work, orders = 0, {size: np.arange(size) for size in texts.values()}
    for weight in weights:
        work += weight.size
        if weight.ndim == 2 and len(weight) in orders and is_float(weight):
            orders[len(weight)] = _outliers_first(weight)
    tokens = min(max(orders), max(int(_MOST_WORK / max(work, 1)), _FEWEST_TOKENS))
    shape = first[next(iter(texts))].shape
    rows = dict.fromkeys(
        symbols(signature)[0], max(math.ceil(tokens / max(shape[-1] - 2, 1)), len(SPECIAL_TOKENS))
    )
    batch = resized(signature, first, rows).inputs
    batch |= {name: np.ones_like(x) for name, x in batch.items() if "attention_mask" in name}
    size = batch[next(iter(texts))].size
    for run in range(min(math.ceil(tokens / size), _MOST_RUNS)):
        yield batch | {
            name: _text(orders[vocabulary], batch[name], run) for name, vocabulary in texts.items()
        }


def _outliers_first(table: np.ndarray) -> np.ndarray:
    """Order an embedding's rows by taking in turn the largest peak, the largest norm and the smallest."""
    lengths = np.linalg.norm(table, axis=1)
    peaks = np.abs(table).max(axis=1)
    ranked = np.stack([np.argsort(-peaks), np.argsort(-lengths), np.argsort(lengths)], axis=1).ravel()
    return ranked[np.sort(np.unique(ranked, return_index=True)[1])]


def _text(order: np.ndarray, like: np.ndarray, run: int) -> np.ndarray:
    """Token ids shaped as `like`, filled with the part of `order` that belongs to this run.

    Each row starts and ends with a special token, since those draw the largest activations.
    """
    rows = like.reshape(-1, like.shape[-1]).copy()
    body = rows[:, 1:-1] if rows.shape[1] > 4 else rows
    body[...] = order.take(np.arange(body.size) + run * body.size, mode="wrap").reshape(body.shape)
    if body is not rows:
        special = np.take(SPECIAL_TOKENS, np.arange(len(rows)) + run * len(rows), mode="wrap") % len(order)
        rows[:, 0] = rows[:, -1] = special
    return rows.reshape(like.shape)
