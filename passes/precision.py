"""Guards against rewrites that are exact over the reals but not in floating point."""

import numpy as np

from normfuse.passes import ops
from normfuse.passes.graph import Node, Value
from normfuse.passes.maps import ChannelMap
from normfuse.passes.plans import Veto
from normfuse.passes.remarks import Reason

BITS = {"bfloat16": 8, "float16": 11, "float32": 24, "float64": 53}
LARGEST = {"bfloat16": 3.38e38, "float16": 65504.0, "float32": 3.4e38, "float64": 1.7e308}

# How many times larger than its result a rewrite may make the terms of a sum. Moving a map toward the output
# adds such terms to a sum that had none; toward the input, the layer already rounded terms of that size.
_NEW_CANCELLATION = {"bfloat16": 8.0, "float16": 16.0, "float32": 512.0, "float64": 2.0**24}
_OLD_CANCELLATION = {"bfloat16": 256.0, "float16": 256.0, "float32": 4096.0, "float64": 2.0**32}
# How many times larger than its spread a shift may be that is added to a value and later taken off again.
_LOST_TO_SHIFT = {"bfloat16": 4.0, "float16": 4.0, "float32": 16.0, "float64": 16.0}
# How far an inverted scale may move the values in between, whose range we cannot see.
_RESCALING = {"bfloat16": 2.0**20, "float16": 64.0, "float32": 2.0**20, "float64": 2.0**100}


def check_mean(affine: Node, *, already_rounded: bool) -> None:
    """Veto distributing the scale over `x - mean` where the mean dwarfs the result."""
    op = affine.op
    assert isinstance(op, ops.Affine)
    # Without stored statistics, assume that the map was written to standardize.
    typical = op.standard or ChannelMap.identity(0)
    size = np.sqrt(np.mean(typical.scale**2 + typical.shift**2))
    limit = (_OLD_CANCELLATION if already_rounded else _NEW_CANCELLATION)[str(affine.y.dtype)]
    if not np.abs(op.map.shift - typical.shift).max() <= limit * size:
        raise Veto(Reason.PRECISION, affine, f"its mean is so large that it would cancel in {affine.y.dtype}")


def check_inverse(inverse: ChannelMap, affine: Node) -> None:
    """Veto undoing a map whose gain is so small that rounding has taken what it would restore."""
    op, dtype = affine.op, str(affine.y.dtype)
    assert isinstance(op, ops.Affine)
    typical, size = op.standard or op.map, np.abs(inverse.scale)
    recoverable = np.abs(typical.shift) <= _LOST_TO_SHIFT[dtype] * np.abs(typical.scale)
    in_range = 1 / _RESCALING[dtype] <= size.min() and size.max() <= _RESCALING[dtype]
    if not in_range or (inverse.shifts and not recoverable.all()):
        raise Veto(Reason.PRECISION, affine, "another reader would need the inverse of an extreme gain")


def check_storable(exact: np.ndarray, like: Value, layer: Node, *, rows: int = 1) -> None:
    """Veto a new constant that overflows its dtype, or one of whose `rows` fades away in float16."""
    largest = LARGEST[str(like.dtype)]
    if exact.size and not (-largest <= exact.min() and exact.max() <= largest):
        raise Veto(
            Reason.PRECISION, layer, f"the new weights of {layer.name} would not be finite in {like.dtype}"
        )
    if like.dtype == "float16" and rows:
        lost = np.linalg.norm((exact.astype(np.float16) - exact).reshape(rows, -1), axis=1)
        if (lost > 2.0**-9 * np.linalg.norm(exact.reshape(rows, -1), axis=1)).any():
            raise Veto(Reason.PRECISION, layer, f"the new weights of {layer.name} would underflow float16")


def rounded(exact: np.ndarray, dtype: str | None) -> np.ndarray:
    """`exact` after its one rounding. NumPy has no bfloat16, so that comes as the float32 of equal value."""
    if dtype != "bfloat16":
        return np.asarray(exact, dtype=dtype, order="C")
    mantissa, exponent = np.frexp(np.asarray(exact, dtype=np.float64))
    return np.asarray(np.ldexp(np.round(mantissa * 256) / 256, exponent), dtype=np.float32, order="C")
