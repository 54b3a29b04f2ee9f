"""The mean and deviation that a model expects of an input, read from the scaler that it starts with.

Standard normal values would come out of a scaler far from zero, and saturate all that follows.
"""

from typing import NamedTuple

import numpy as np
import onnx_ir as ir

_KEEP_COLUMNS = ("Cast", "Identity", "Imputer")
_ARITHMETIC = ("Add", "Sub", "Mul", "Div")
_LONGEST_CHAIN = 8


class InputStatistics(NamedTuple):
    mean: np.ndarray
    deviation: np.ndarray


_STANDARD = InputStatistics(np.zeros(()), np.ones(()))


def expected_moments(value: ir.Value) -> InputStatistics | None:
    """The mean and deviation that an input's scaler expects, or None if it has no scaler.

    Both arrays broadcast against the input.
    """
    with np.errstate(all="ignore"):
        found = _before_readers(value, ())
    return found if found is not None and all(np.isfinite(each).all() for each in found) else None


def _before_readers(value: ir.Value, chain: tuple[str, ...]) -> InputStatistics | None:
    """The mean and deviation of `value` for which the scaler's output is standard normal."""
    found = columns = None
    for node, position in value.uses() if len(chain) < _LONGEST_CHAIN else ():
        try:
            if node.op_type in ("ArrayFeatureExtractor", "Gather") and position == 0:
                columns = _with_columns(columns, node, chain)
            else:
                found = found or _before(node, position, chain)
        except (ValueError, IndexError):  # The constants do not broadcast the way a scaler's do.
            continue
    # A lone product or sum may be anything.
    is_scaler = {"Add", "Sub"} & set(chain) and {"Mul", "Div"} & set(chain)
    return found or columns or (_STANDARD if is_scaler else None)


def _before(node: ir.Node, position: int, chain: tuple[str, ...]) -> InputStatistics | None:
    op, result = node.op_type, node.outputs[0]
    constants = [_constant(each) for each in node.inputs]
    if op == "BatchNormalization" and position == 0:
        mean, variance, shape = constants[3], constants[4], node.inputs[0].shape  # type: ignore[union-attr]
        if mean is None or variance is None or shape is None:
            return None
        return InputStatistics(
            *(each.reshape(-1, *[1] * (len(shape) - 2)) for each in (mean, np.sqrt(variance)))
        )
    if op == "Scaler":
        offset, scale = (
            np.array(node.attributes.get_floats(n) or [d]) for n, d in (("offset", 0), ("scale", 1))
        )
        return InputStatistics(offset, 1 / np.abs(np.where(scale == 0, 1, scale)))
    if (
        op in _ARITHMETIC
        and (k := constants[1 - position]) is not None
        and (position == 0 or op in ("Add", "Mul"))
    ):
        if (after := _before_readers(result, (*chain, op))) is None:
            return None
        if op in ("Add", "Sub"):
            return InputStatistics(after.mean + (k if op == "Sub" else -k), after.deviation)
        factor = k if op == "Div" else 1 / k
        return InputStatistics(after.mean * factor, after.deviation * np.abs(factor))
    if op in _KEEP_COLUMNS:
        return _before_readers(result, (*chain, op))
    if op == "Concat" and _is_last_axis(node) and (after := _before_readers(result, (*chain, op))):
        widths = [_width(each) for each in node.inputs]
        start = sum(widths[:position])
        rows = (np.broadcast_to(each.squeeze(), sum(widths)) for each in after)
        return InputStatistics(*(row[start : start + widths[position]] for row in rows))
    return None


def _with_columns(
    known: InputStatistics | None, node: ir.Node, chain: tuple[str, ...]
) -> InputStatistics | None:
    """Add to `known` the statistics of the columns that `node` picks for one of several scalers."""
    indices = _constant(node.inputs[1])
    if indices is None or (node.op_type == "Gather" and not _is_last_axis(node)):
        return known
    if (picked := _before_readers(node.outputs[0], (*chain, node.op_type))) is None:
        return known
    rows = InputStatistics(
        *(np.broadcast_to(each, _width(node.inputs[0])).copy() for each in known or _STANDARD)
    )
    for row, values in zip(rows, picked, strict=True):
        row[indices.astype(int).ravel()] = values.ravel()
    return rows


def _is_last_axis(node: ir.Node) -> bool:
    first = node.inputs[0]
    rank = 0 if first is None or first.shape is None else len(first.shape)
    return (node.attributes.get_int("axis") or 0) in (-1, rank - 1)


def _width(value: ir.Value | None) -> int:
    if value is None or value.shape is None or not isinstance(width := value.shape[-1], int):
        raise ValueError("the number of columns is unknown")
    return width


def _constant(value: ir.Value | None) -> np.ndarray | None:
    tensor = None if value is None else ir.convenience.get_const_tensor(value)
    if tensor is None or tensor.size > 1 << 16 or tensor.dtype is ir.DataType.STRING:
        return None
    return tensor.numpy().astype(np.float64)
