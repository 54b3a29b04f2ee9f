"""Transfer rules: how a per-channel affine crosses an op with one data input.

Each rule states `op(before(x)) = after(op(x))`, and gives either affine from the other or raises a `Veto`.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from normfuse.passes.ir import ops
from normfuse.passes.ir.graph import Node
from normfuse.passes.ir.maps import ChannelMap
from normfuse.passes.ir.shapes import Shape, elements
from normfuse.passes.plans import Veto
from normfuse.passes.remarks import Reason


@dataclass(frozen=True)
class Transfer:
    forward: Callable[[Any, Node, ChannelMap], ChannelMap]
    backward: Callable[[Any, Node, ChannelMap], ChannelMap]


def other_axis(node: Node) -> Veto:
    return Veto(
        Reason.OTHER_AXIS, node, f"{node.name} mixes or reorders the positions that it scales differently"
    )


def _check_mixing(node: Node, crossing: ChannelMap, axes: tuple[int, ...], takes: str) -> None:
    if crossing.varies_along(axes):
        raise other_axis(node)
    if takes == "max" and not (crossing.scale > 0).all():
        raise Veto(Reason.NEGATIVE_SCALE, node, f"a scale of zero or less cannot cross {node.name}")
    if takes == "zeros" and crossing.shifts:
        raise Veto(Reason.ZERO_PADDING, node, f"its shift would reach the zeros that {node.name} pads with")


def _pool(op: ops.Pool, node: Node, crossing: ChannelMap) -> ChannelMap:
    _check_mixing(node, crossing, op.axes, op.takes)
    return crossing


def _function(op: ops.Function, node: Node, crossing: ChannelMap) -> ChannelMap:
    if op.name not in ("relu", "leaky_relu"):
        raise Veto(Reason.NONLINEAR, node, f"nothing crosses the activation {node.name}")
    if crossing.shifts:
        raise Veto(Reason.NONLINEAR, node, f"its shift cannot cross the activation {node.name}")
    _check_mixing(node, crossing, (), "max")
    return crossing


def _shift_factor(op: ops.Reduce, node: Node, crossing: ChannelMap) -> int:
    """The factor by which a reduction multiplies a shift of its input.

    Raises a `Veto` if no affine crosses it.
    """
    if op.statistics not in (("mean",), ("sum",), ("max",), ("pick",)):
        raise Veto(Reason.NONLINEAR, node, f"{node.name} is not linear")
    _check_mixing(node, crossing, op.axes, op.statistics[0])
    if op.statistics != ("sum",) or not crossing.shifts:
        return 1
    if not (count := elements(node.x.dims[axis] for axis in op.axes)):
        raise Veto(Reason.UNKNOWN_SHAPE, node, f"{node.name} adds up its shift an unknown number of times")
    return count


def _reduce_forward(op: ops.Reduce, node: Node, before: ChannelMap) -> ChannelMap:
    after = ChannelMap(before.scale, before.shift * _shift_factor(op, node, before))
    return after if len(node.y.dims) == after.rank else after.moved(lambda array: array.squeeze(op.axes))


def _reduce_backward(op: ops.Reduce, node: Node, after: ChannelMap) -> ChannelMap:
    if len(node.x.dims) != after.rank:
        after = after.moved(lambda array: np.expand_dims(array, op.axes))
    return ChannelMap(after.scale, after.shift / _shift_factor(op, node, after))


def _reshape(node: Node, crossing: ChannelMap, old: Shape, new: Shape) -> ChannelMap:
    if (moved := crossing.reshaped(old, new)) is None:
        raise Veto(Reason.UNKNOWN_SHAPE, node, f"{node.name} merges its channels with a run-time size")
    return moved


def _shuffle(op: ops.PixelShuffle, node: Node, crossing: ChannelMap, widens: bool) -> ChannelMap:
    """Move an affine across a pixel shuffle, to the side with more channels if `widens`, else back."""
    axis, copies = crossing.rank - 3, op.block**2
    if set(crossing.axes) - {axis}:
        raise other_axis(node)
    if not crossing.axes:
        return crossing

    def repeat_channels(array: np.ndarray) -> np.ndarray:
        return array.repeat(copies, axis) if op.adjacent else np.concatenate([array] * copies, axis)

    if widens:
        return crossing.moved(repeat_channels)
    channels = np.arange(crossing.scale.size // copies) * (copies if op.adjacent else 1)
    fewer_channels = ChannelMap(crossing.scale.take(channels, axis), crossing.shift.take(channels, axis))
    if not fewer_channels.moved(repeat_channels).equals(crossing):
        raise other_axis(node)
    return fewer_channels.moved(np.asarray)


TRANSFERS: dict[type[ops.Op], Transfer] = {
    ops.Pool: Transfer(_pool, _pool),
    ops.Function: Transfer(_function, _function),
    ops.Reduce: Transfer(_reduce_forward, _reduce_backward),
    ops.Reshape: Transfer(
        lambda _, node, before: _reshape(node, before, node.x.dims, node.y.dims),
        lambda _, node, after: _reshape(node, after, node.y.dims, node.x.dims),
    ),
    ops.Transpose: Transfer(
        lambda op, _, before: before.moved(lambda array: array.transpose(op.order)),
        lambda op, _, after: after.moved(lambda array: array.transpose(np.argsort(op.order))),
    ),
    ops.PixelShuffle: Transfer(
        lambda op, node, before: _shuffle(op, node, before, not op.into_space),
        lambda op, node, after: _shuffle(op, node, after, op.into_space),
    ),
}


def piece(whole: ChannelMap, axis: int, positions: Sequence[int]) -> ChannelMap:
    """The slice of an affine at `positions` along `axis`."""
    return (
        whole.moved(lambda array: array.take(_indices(positions), axis))
        if whole.varies_along([axis])
        else whole
    )


def assemble(pieces: Sequence[tuple[Sequence[int], ChannelMap]], axis: int, size: int) -> ChannelMap:
    """The affine that equals each piece at its positions, and the identity elsewhere."""
    pieces = [(positions, part) for positions, part in pieces if not part.is_identity] or pieces[:1]
    others = [tuple(1 if a == axis else n for a, n in enumerate(part.scale.shape)) for _, part in pieces]
    shape = list(np.broadcast_shapes(*others))
    shape[axis] = size
    scale, shift = np.ones(shape), np.zeros(shape)
    for positions, part in pieces:
        index = (slice(None),) * axis + (_indices(positions),)
        scale[index], shift[index] = part.scale, part.shift
    return ChannelMap.of(scale, shift)


def _indices(positions: Sequence[int]) -> np.ndarray:
    return np.asarray(positions, dtype=np.intp)
