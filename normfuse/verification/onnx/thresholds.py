"""The thresholds that one run of an ONNX graph meets."""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import numpy as np

from normfuse.verification.arrays import is_float
from normfuse.verification.onnx.dataflow import OnnxDataflow
from normfuse.verification.running.dataflow import Step, Values
from normfuse.verification.running.thresholds import Origins, Thresholds

_HOLD_TABLES = frozenset(
    {"embedlayernormalization", "groupqueryattention", "pagedattention", "rotaryembedding", "sparseattention"}
)
"""Operators whose constant matrices have a row for each position or token."""


def thresholds_in(flow: OnnxDataflow, feeds: Values) -> Thresholds:
    """Collect the thresholds of one run, with both branches of each If and each loop's first iteration."""
    found = Thresholds()
    origins: dict[str, Origins] = defaultdict(frozenset, {name: frozenset([name]) for name in feeds})

    counts: dict[str, Any] = dict.fromkeys(flow.trip_counts.values())

    def watch(step: Step, operands: list[Any], results: Sequence[Any]) -> None:
        sources = [origins[name] for name in step.inputs]
        if step.op == "slice" and len(operands) > 2:
            _note_slice(found, step, operands, sources)
        elif step.op == "gather" and not sources[0] and sources[1]:
            found.note_lookup(step.label, _rows_gathered_from(*operands, *results), operands[1], sources[1])
        for width in flow.windows.get(step, ()):
            found.note_window(step.label, _tokens_in(operands[0]), width)
        for operand, source in zip(operands, sources, strict=True) if step.op in _HOLD_TABLES else ():
            if not source and is_float(operand) and operand.ndim == 2:
                found.note_table(
                    step.label, len(operand), _tokens_in(operands[0]), frozenset().union(*sources)
                )
        marked = [(value, origins[name]) for name, value in zip(step.inputs, operands, strict=True)]
        for position, name in enumerate(step.inputs):
            # A test of the iteration number acts only in a loop that runs that long.
            if (count := flow.trip_counts.get(name)) is not None and counts[count] is not None:
                marked[position] = counts[count], origins[count]
        marks = found.note(step.label, step.op, marked, results[0], flow.to_array)
        origins.update(dict.fromkeys(step.outputs, marks))

    for name, value in flow.observe(feeds, [*flow.outputs, *flow.body_outputs], watch=watch):
        if name in counts:
            counts[name] = value
    return found


def _note_slice(found: Thresholds, step: Step, operands: list[Any], sources: list[Origins]) -> None:
    data, starts, ends, *rest = operands
    axes = rest[0] if rest else np.arange(len(starts))
    for axis, start, end in zip(axes.tolist(), starts.tolist(), ends.tolist(), strict=True):
        if axis < data.ndim:
            found.note_slice(step.label, data.shape[axis], start, end, sources[0])
            if not sources[0] and sources[2]:
                found.note_table(step.label, data.shape[axis], end, sources[2])


def _rows_gathered_from(table: np.ndarray, indices: np.ndarray, result: np.ndarray) -> int:
    shapes = (table.shape[:axis] + indices.shape + table.shape[axis + 1 :] for axis in range(table.ndim))
    return next(rows for rows, shape in zip(table.shape, shapes, strict=True) if shape == result.shape)


def _tokens_in(operand: np.ndarray) -> int:
    """The sequence length of token ids, of hidden states, or of hidden states that are split into heads."""
    return operand.shape[-2] if operand.ndim > 2 else max(operand.shape[-1:], default=1)
