"""Helpers that both frontends use to lift one ONNX or fx node into an op of the IR."""

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import TypeVar

from normfuse.passes.ir import ops
from normfuse.passes.ir.graph import Value
from normfuse.passes.ir.shapes import elements
from normfuse.passes.remarks import Reason
from normfuse.passes.spec import PadMode

T = TypeVar("T")
_MOST_INDICES = 1 << 16
_NO_BOUND = 3.4e38


@dataclass(frozen=True)
class Lifted:
    """An op with its own list of inputs or outputs.

    Any input of the node that it leaves out is a constant.
    """

    op: ops.Op
    inputs: tuple[Value | None, ...]
    outputs: tuple[Value, ...] | None = None


def each_of(names: str, lifting: T) -> dict[str, T]:
    """Map several operator names to one lifting. "{}" in a name expands to 1, 2 and 3 spatial axes."""
    return {name.format(rank): lifting for name in names.split() for rank in (1, 2, 3)}


def data_first(op: ops.Op, data: Sequence[Value | None], inputs: Iterable[Value | None]) -> Lifted:
    """An op that takes `data`, and then the node's other inputs."""
    return Lifted(op, (*data, *(value for value in inputs if value and value not in data)))


def better_of(found: ops.Op | Lifted | None, opaque: Callable[[], ops.Op | Lifted | None]) -> ops.Op | Lifted:
    """Return `found` if it describes the node, and otherwise the op that `opaque` gives.

    An opaque result keeps the reason why the node could not be lifted.
    """
    reason: Reason | None
    if found == ops.Function("other"):
        reason = Reason.NONLINEAR
    elif found is None or found in (ops.Opaque(Reason.UNKNOWN_SHAPE), ops.Opaque(Reason.NOT_CONSTANT)):
        reason = getattr(found, "reason", None)
    else:
        return found
    kind = opaque() or found or ops.Opaque()
    op = kind.op if isinstance(kind, Lifted) else kind
    op = replace(op, reason=reason) if reason and isinstance(op, ops.Opaque) else op
    return replace(kind, op=op) if isinstance(kind, Lifted) else op


def einsum(equation: str, operands: int) -> ops.Op:
    given, arrow, kept = equation.partition("->")
    indices = [index for index in given if index.isalpha()]
    has_sums = any(index not in kept for index in indices) if arrow else len(set(indices)) < len(indices)
    return ops.MatMul(factors=operands, has_sums=has_sums)


def clamp(x: Value, low: float | None, high: float | None) -> ops.Op | Lifted:
    """The op for clamping `x`.

    A bound that is not constant is None, and an absent one is at float32's limit.
    """
    if low is None or high is None or math.isnan(low + high):
        return ops.Function("other")
    if high >= _NO_BOUND:
        return Lifted(ops.Function("at_least", (low,)), (x,))
    return Lifted(
        ops.Function("at_most", (high,)) if low <= -_NO_BOUND else ops.Function("clip", (low, high)), (x,)
    )


def padding(pads: Sequence[tuple[object, object]], mode: PadMode | None) -> ops.Op:
    """The op for padding each axis by `pads`, which may be negative or dynamic. `mode` is None if unknown."""
    amounts = [amount for pair in pads for amount in pair]
    axes = tuple(axis for axis, pair in enumerate(pads) if pair != (0, 0))
    crops = all(isinstance(amount, int) and amount <= 0 for amount in amounts)
    op = ops.Pool(axes, "zeros" if mode == "zeros" and not crops else "average", copies=True)
    only_pads = mode and all(isinstance(amount, int) and amount >= 0 for amount in amounts)
    return replace(op, pad_mode=mode, pads=tuple(pads)) if only_pads else op  # type: ignore[arg-type]


def gather(x: Value, axis: int, indices: Value) -> ops.Op | None:
    """The op for picking positions along an axis by a vector of indices, or None for any other gather."""
    if x.is_constant or indices.shape is None or len(indices.shape) != 1:
        return None
    size, count = elements([x.dims[axis]]), elements(indices.shape)
    if x.is_float and size and count and count <= _MOST_INDICES and indices.is_constant:
        positions = indices.array().astype(int)
        if -size <= positions.min() and positions.max() < size:
            return ops.Split(axis, (tuple((positions % size).tolist()),))
    return ops.Pool((axis,), "average", copies=True)
