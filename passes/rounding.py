"""Guards against rewrites that are exact over the reals but not in floating point."""

import numpy as np
from numpy.typing import ArrayLike

from normfuse.passes.ir import ops
from normfuse.passes.ir.graph import Node, Value
from normfuse.passes.ir.maps import ChannelMap
from normfuse.passes.plans import Veto
from normfuse.passes.remarks import Reason

BITS = {"bfloat16": 8, "float16": 11, "float32": 24, "float64": 53}
LARGEST = {"bfloat16": 3.38e38, "float16": 65504.0, "float32": 3.4e38, "float64": 1.7e308}
SMALLEST = {"bfloat16": 2.0**-126, "float16": 2.0**-14, "float32": 2.0**-126, "float64": 2.0**-1022}
"""The smallest normal number of each dtype."""

# How many times larger than their sum a rewrite may make the terms of that sum. A forward fold adds large
# terms to a sum that had none. In a backward fold the layer already rounded terms of that size.
_NEW_CANCELLATION = {"bfloat16": 8.0, "float16": 16.0, "float32": 512.0, "float64": 2.0**24}
_OLD_CANCELLATION = {"bfloat16": 64.0, "float16": 256.0, "float32": 4096.0, "float64": 2.0**32}
# The largest shift, in standard deviations of a value, that may be added to it and later subtracted again.
_LOST_TO_SHIFT = {"bfloat16": 4.0, "float16": 4.0, "float32": 16.0, "float64": 16.0}
# A larger constant that is added and subtracted again is taken for a deliberate way to round.
_ROUNDING_SHIFT = {"bfloat16": 16.0, "float16": 64.0, "float32": 512.0, "float64": 2.0**24}
# The largest factor by which an inverted scale may change intermediate values, whose range is unknown.
_RESCALING = {"bfloat16": 2.0**20, "float16": 64.0, "float32": 2.0**20, "float64": 2.0**100}


def mean_cancels(op: ops.Affine, dtype: str | None, *, already_rounded: bool) -> bool:
    """Whether the mean dwarfs the result, so that the scale must not be distributed over `x - mean`."""
    limit = (_OLD_CANCELLATION if already_rounded else _NEW_CANCELLATION)[str(dtype)]
    bias = op.output_statistics.shift if op.output_statistics else 0.0
    return not np.abs(op.map.shift - bias).max() <= limit * op.typical_size


def check_mean(affine: Node[ops.Affine], *, already_rounded: bool) -> None:
    if mean_cancels(affine.op, affine.y.dtype, already_rounded=already_rounded):
        raise Veto(Reason.PRECISION, affine, f"its mean is so large that it would cancel in {affine.y.dtype}")


def rounds(added: ArrayLike, scale: ArrayLike, shift: ArrayLike, dtype: str | None) -> bool:
    """Whether `(x + added) * scale + shift` has to be computed as it is written.

    `(x + 1.5 * 2**23) - 1.5 * 2**23` is a way to round in float32, although over the reals it does nothing.
    """
    added, scale, shift = np.broadcast_arrays(added, scale, shift)
    cancels = (abs(added) > _ROUNDING_SHIFT[str(dtype)]) & (
        abs(added * scale + shift) < abs(added * scale) / 2
    )
    # A constant that leaves no bits for a fraction rounds by itself, wherever it is subtracted again.
    whole = 2.0 ** (BITS[str(dtype)] - 2)
    first, second = (
        (abs(added) >= whole) & ((scale != 1) | (shift != 0)),
        (abs(shift) >= whole) & (added != 0),
    )
    return bool((cancels | first | second).any())


def check_join(added: ArrayLike, scale: ArrayLike, shift: ArrayLike, node: Node) -> None:
    """Veto combining the shifts of `(x + added) * scale + shift` if sizes differ or rounding changes."""
    sizes = zip(np.shape(added)[::-1], np.shape(scale)[::-1], strict=False)
    if any(a != b and 1 not in (a, b) for a, b in sizes):
        raise Veto(Reason.MISMATCH, node, f"it has another number of channels than {node.name}")
    if rounds(added, scale, shift, node.y.dtype):
        raise Veto(Reason.PRECISION, node, f"it would change the rounding by a large constant at {node.name}")


def check_inverse(inverse: ChannelMap, affine: Node[ops.Affine]) -> None:
    """Veto inverting an affine whose scale is so small that rounding has destroyed its input."""
    op, dtype = affine.op, str(affine.y.dtype)
    typical, size = op.output_statistics or op.map, np.abs(inverse.scale)
    recoverable = np.abs(typical.shift) <= _LOST_TO_SHIFT[dtype] * np.abs(typical.scale)
    in_range = 1 / _RESCALING[dtype] <= size.min() and size.max() <= _RESCALING[dtype]
    if not in_range or (inverse.shifts and not recoverable.all()):
        raise Veto(Reason.PRECISION, affine, "another reader would need the inverse of an extreme scale")


def check_shift_fits(applied: ChannelMap, producer: Node, affine: Node[ops.Affine]) -> None:
    """Veto a shift that would swamp the output of `producer`, as estimated from its constants.

    The check is skipped if the affine has running statistics, which are more reliable.
    """
    if affine.op.output_statistics or not applied.shifts:
        return
    if isinstance(producer.op, ops.Affine):
        typical = producer.op.output_statistics or producer.op.map
        size = np.hypot(typical.scale, typical.shift)
    elif all(value.is_constant for value in producer.operands[1:]) and producer.operands[1:]:
        size = np.asarray(sum(np.linalg.norm(value.array()) for value in producer.operands[1:]))
    else:
        return
    if (np.abs(applied.shift) > _LOST_TO_SHIFT[str(affine.y.dtype)] * np.abs(applied.scale) * size).any():
        raise Veto(Reason.PRECISION, affine, "another reader would lose a small value under its shift")


def check_storable(exact: np.ndarray, like: Value, layer: Node, *, rows: int = 1) -> None:
    """Veto a new constant that overflows its dtype, or one of whose `rows` underflows in float16."""
    largest = LARGEST[str(like.dtype)]
    if exact.size and not (-largest <= exact.min() and exact.max() <= largest):
        raise Veto(
            Reason.PRECISION, layer, f"the new weights of {layer.name} would not be finite in {like.dtype}"
        )
    if like.dtype == "float16" and rows:
        lost = np.linalg.norm((exact.astype(np.float16) - exact).reshape(rows, -1), axis=1)
        if (lost > 2.0**-9 * np.linalg.norm(exact.reshape(rows, -1), axis=1)).any():
            raise Veto(Reason.PRECISION, layer, f"the new weights of {layer.name} would underflow float16")


def subnormal(weights: np.ndarray, dtype: str | None) -> np.ndarray:
    """A mask of the subnormal weights, on which processors are many times slower."""
    smallest = SMALLEST[str(dtype)]
    return (weights < smallest) & (weights > -smallest) & (weights != 0)


def flushed(weights: np.ndarray, dtype: str | None) -> np.ndarray:
    """`weights` with subnormals flushed to zero. Float16 keeps them, as they are upcast before use."""
    return weights if dtype == "float16" else np.where(subnormal(weights, dtype), 0.0, weights)


def check_flushing(exact: np.ndarray, like: Value, layer: Node, *, rows: int) -> None:
    """Veto flushing subnormal weights to zero, unless each of `rows` loses less to that than to rounding."""
    lost = np.abs(exact - flushed(exact, like.dtype)).reshape(rows, -1).max(axis=1)
    if (lost > 2.0 ** -BITS[str(like.dtype)] * np.abs(exact).reshape(rows, -1).max(axis=1)).any():
        raise Veto(Reason.PRECISION, layer, f"the new weights of {layer.name} would underflow {like.dtype}")


def rounded(exact: np.ndarray, dtype: str | None) -> np.ndarray:
    """Round `exact` to `dtype`. NumPy has no bfloat16, so that is returned as the float32 of equal value."""
    if dtype != "bfloat16":
        return np.asarray(exact, dtype=dtype, order="C")
    mantissa, exponent = np.frexp(exact)
    return np.asarray(np.ldexp(np.round(mantissa * 256) / 256, exponent), dtype=np.float32, order="C")
