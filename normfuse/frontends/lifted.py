"""What a frontend makes of one ONNX or fx node."""

from dataclasses import dataclass

from normfuse.passes.ir import ops
from normfuse.passes.ir.graph import Value
from normfuse.passes.ir.shapes import elements

_MOST_INDICES = 1 << 16


@dataclass(frozen=True)
class Lifted:
    """An op whose inputs or outputs are not simply the node's. Whatever input it leaves out is a constant."""

    op: ops.Op
    inputs: tuple[Value | None, ...]
    outputs: tuple[Value, ...] | None = None


def gather(x: Value, axis: int, indices: Value) -> ops.Op | None:
    """The positions along an axis that a vector of indices names. Negative ones count from the end."""
    if x.is_constant or indices.shape is None or len(indices.shape) != 1:
        return None
    size, count = elements([x.dims[axis]]), elements(indices.shape)
    if x.is_float and size and count and count <= _MOST_INDICES and indices.is_constant:
        positions = indices.array().astype(int)
        if -size <= positions.min() and positions.max() < size:
            return ops.Split(axis, (tuple((positions % size).tolist()),))
    return ops.Pool((axis,), "average")
