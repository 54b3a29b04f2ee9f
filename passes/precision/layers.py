"""Changing the basis in which a layer reads or writes its channels."""

from dataclasses import replace

import numpy as np

from normfuse.passes.ir import ops
from normfuse.passes.ir.graph import Node, Value
from normfuse.passes.ir.shapes import elements, static
from normfuse.passes.precision.laws import FLOAT32
from normfuse.passes.precision.matrices import lazily_times

Array = np.ndarray | None
"""A matrix, scale or shift to apply. None leaves the value unchanged."""


def is_dense(node: Node) -> bool:
    """Whether a node is a linear layer over the last axis, with constant float32 weights."""
    is_plain = node.op in (ops.Dense(inputs_first=True), ops.Dense(inputs_first=False))
    return is_plain and _has_weights(node)


def written_axis(node: Node) -> int | None:
    """The axis of a layer's output channels, if each of them may be any mix of the others."""
    op = node.op
    if isinstance(op, ops.Conv) and op.groups == 1 and _has_weights(node):
        return len(node.y.dims) - len(op.strides) - 1
    return len(node.y.dims) - 1 if is_dense(node) else None


def channels(layer: Node) -> tuple[int, int]:
    """A layer's number of input channels and of output channels."""
    first, second, *_ = static(layer.operands[1].shape) or ()
    return (first, second) if _inputs_first(layer) else (second, first)


def input_peaks(layer: Node) -> np.ndarray:
    """The largest magnitude in a dense layer's weight, for each input channel."""
    load = layer.operands[1].load
    assert load is not None
    return np.abs(load()).max(axis=int(_inputs_first(layer)))


def reading(layer: Node, x: Value, matrix: Array, scale: Array = None, shift: Array = None) -> Node:
    """Rewrite a dense layer to read `x`, given that its old input is `(x @ matrix.T) * scale + shift`."""
    weight, axis = layer.operands[1], int(not _inputs_first(layer))
    changed = replace(layer.with_operands(x=x, weight=lazily_times(weight, axis, scale, matrix)), parts=())
    if shift is None or not shift.any():
        return changed
    bias = _full_bias(layer)
    shifted = replace(bias, load=lambda: bias.array() + np.tensordot(shift, weight.array(), (0, axis)))
    return changed.with_operands(bias=shifted)


def writing(layer: Node, y: Value, matrix: Array, scale: Array = None, shift: Array = None) -> Node:
    """Rewrite a layer to produce `y = (old output * scale + shift) @ matrix`."""
    weight = lazily_times(layer.operands[1], int(_inputs_first(layer)), scale, matrix)
    changed = replace(layer.with_operands(weight=weight), outputs=(y,), parts=())
    offset = np.zeros(()) if shift is None else shift
    if not layer.bias and not offset.any():
        return changed
    bias = lazily_times(_full_bias(layer), -1, scale)
    shifted = replace(bias, load=lambda: bias.array() + offset)
    return changed.with_operands(bias=lazily_times(shifted, -1, matrix))


def _full_bias(layer: Node) -> Value:
    """The layer's bias as a new constant with one element per output channel. Zeros if it has no bias."""
    bias = layer.bias
    shape = np.broadcast_shapes((bias and static(bias.shape)) or (), channels(layer)[1:])
    name = bias.name if bias else f"{layer.name}.bias"
    return Value(name, FLOAT32, shape, lambda: np.zeros(shape) + (bias.array() if bias else 0))


def _inputs_first(layer: Node) -> bool:
    return layer.op.transposed if isinstance(layer.op, ops.Conv) else layer.op.inputs_first


def _has_weights(layer: Node) -> bool:
    if layer.y.is_constant or not layer.x.shape or not layer.y.shape or layer.x.dtype != FLOAT32:
        return False
    return all(
        each.is_constant and each.dtype == FLOAT32 and elements(each.shape) for each in layer.operands[1:]
    )
