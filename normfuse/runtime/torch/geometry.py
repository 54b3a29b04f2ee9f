"""How tensors of any shape and strides map onto a kernel's block of (batch, lines, length)."""

import math
import operator
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import NamedTuple

import torch
from torch import Tensor

from normfuse.formats.variant import Layout, Variant
from normfuse.kernels.cuda import bundle
from normfuse.passes.spec import KernelSpec
from normfuse.runtime.torch.standard import innermost_axis

_WIDEST_VECTOR = 16

AxisOrder = Sequence[int]
BlockAxes = tuple[AxisOrder, AxisOrder, AxisOrder, AxisOrder]
"""The tensor's axes that make up the outer and inner batch, the lines and the length, each outermost first.

Only a spec with tables has an outer batch.
"""
Sizes = tuple[int, ...]


class BlockStrides(NamedTuple):
    """An operand's stride along each part of the block."""

    outer: int
    batch: int
    line: int
    element: int


@dataclass(frozen=True)
class Geometry:
    variant: Variant
    sizes: tuple[int, ...]
    """The values of `variant.sizes`."""
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    """The strides of the block that the kernel reads, and of every output after the first."""
    y_shape: tuple[int, ...]
    y_strides: tuple[int, ...]
    repacked: Mapping[str, tuple[Sizes, Sizes]]
    """The operands that the kernel cannot read in place, with the shape and strides of a copy that it can."""


def geometry_of(spec: KernelSpec, operands: Sequence[Tensor]) -> Geometry | None:
    """Map `operands` onto a kernel's block.

    None if they are empty, do not fit the spec, or suit no kernel.
    """
    named = dict(zip(spec.operands, operands, strict=True))
    full = {name: tensor for name, tensor in named.items() if name not in spec.parameters}
    vectors = {name: tensor for name, tensor in named.items() if name not in full}
    full = dict(zip(full, torch.broadcast_tensors(*full.values()), strict=True))
    shape = full["x"].shape
    addends = [named[name] for name in spec.before_operands if name in full]
    if not _fits(spec, shape, addends) or any(v.numel() != spec.channels for v in vectors.values()):
        return None

    y_strides = strides = _output_strides(spec, shape, addends)
    if strides is None or y_strides is None or not _is_by_sample(spec, shape, strides):
        return None
    repacked: dict[str, tuple[Sizes, Sizes]] = {
        name: ((spec.channels,), (1,)) for name, v in vectors.items() if not v.is_contiguous()
    }
    if len(full) == 1 and (turned := _transposing_sizes(spec, full["x"])):
        variant = Variant(spec, "first", transposes=True)
        return Geometry(variant, turned, tuple(shape), strides, tuple(shape), y_strides, repacked)
    layout, blocks = _blocks(spec, shape, strides)
    x = full.pop("x")
    if not _same_layout(shape, x.stride(), strides):
        repacked["x"] = tuple(shape), strides
    # A bundle holds no kernel for an operand that is uniform along the channels.
    takes_uniform = layout == "first" or x.is_cpu or not bundle.is_loaded()

    def reads(block: BlockAxes) -> dict[str, tuple[BlockStrides, Tensor | None]]:
        return {name: _read(tensor, block, strides, takes_uniform) for name, tensor in full.items()}

    block = min(blocks, key=lambda each: sum(c.numel() for _, c in reads(each).values() if c is not None))
    walks = {name: walk for name, (walk, _) in reads(block).items()}
    repacked |= {name: (tuple(c.shape), c.stride()) for name, (_, c) in reads(block).items() if c is not None}

    outer, inner, lines, length = (math.prod(shape[axis] for axis in axes) for axes in block)
    sizes = [outer * inner, lines if layout == "last" else length]
    sizes += [stride for walk in walks.values() for stride in (walk.batch, walk.line)]
    sizes += [*(walk.outer for walk in walks.values()), inner] if spec.tables else []
    uniform = tuple(name for name, walk in walks.items() if walk.element == 0)
    variant, y_shape = Variant(spec, layout, uniform), tuple(shape)
    if spec.pads:
        kept, plane = y_shape[: -len(spec.pads)], y_shape[-len(spec.pads) :]
        reach = [size - 1 if spec.pad_mode == "reflect" else math.inf for size in plane]
        if layout != "first" or len(kept) < 2 or any(map(operator.gt, map(max, spec.pads), reach)):
            return None
        sizes += (1, *plane)[-2:]
        y_shape = (*kept, *map(operator.add, plane, map(sum, spec.pads)))
        y_strides = torch.empty(y_shape, device="meta").stride()
    return Geometry(variant, tuple(sizes), tuple(shape), strides, y_shape, y_strides, repacked)


def _transposing_sizes(spec: KernelSpec, x: Tensor) -> tuple[int, int] | None:
    """The batch size and number of positions, if this is a layer norm of a permuted channels-first tensor.

    Its result is contiguous, and transposing in the kernel saves a copy that takes longer than the norm.
    """
    if not x.is_cpu or (spec.kind, spec.axis) != ("layer", -1) or len(spec.outputs) > 1 or spec.needs_rows:
        return None
    for axis in range(x.dim() - 1):
        batch, positions = math.prod(x.shape[:axis]), math.prod(x.shape[axis:-1])
        if min(positions, spec.channels) >= _WIDEST_VECTOR and x.movedim(-1, axis).is_contiguous():
            return batch, positions
    return None


def _fits(spec: KernelSpec, shape: torch.Size, addends: Sequence[Tensor]) -> bool:
    channels = shape[1:2] if spec.axis == 1 else shape[spec.axis :]
    return (
        len(channels) == abs(spec.axis)
        and math.prod(channels) == spec.channels
        and 0 not in shape
        and torch.broadcast_tensors(*addends)[0].shape == shape
    )


def _output_strides(spec: KernelSpec, shape: torch.Size, addends: Sequence[Tensor]) -> tuple[int, ...] | None:
    """The output strides that torch would give, which a later view may rely on.

    None if no kernel writes them.
    """
    x = addends[0]
    if spec.needs_rows:
        return torch.empty(shape, device="meta").stride()
    if len(addends) > 1 and (x.shape != shape or 0 in x.stride()):
        if not all(addend.is_contiguous() for addend in addends):
            # Torch derives the sum's axis order from all addends, which is not modelled here.
            return None
        x = x.new_empty(shape, device="meta")
    of_sum = torch.empty_like(x, device="meta").stride()
    innermost = innermost_axis(spec, x)
    if innermost is None or (len(spec.after) > 1 and spec.axis == -1):
        return of_sum
    of_y = _dense_strides(shape, innermost)
    return None if len(spec.after) > 1 and not _same_layout(shape, of_sum, of_y) else of_y


def _dense_strides(shape: torch.Size, innermost: int) -> Sizes:
    order = [axis for axis in range(len(shape)) if axis != innermost % len(shape)] + [innermost % len(shape)]
    return torch.empty_permuted(shape, order, device="meta").stride()


def _is_by_sample(spec: KernelSpec, shape: torch.Size, strides: Sequence[int]) -> bool:
    """False for a response norm whose input, and so output, is neither channels-first nor channels-last."""
    if spec.kind != "response":
        return True
    like = torch.empty_strided(shape, strides, device="meta")
    return any(like.movedim(spec.axis, place).is_contiguous() for place in (1, -1))


def _same_layout(shape: torch.Size, strides: Sequence[int], others: Sequence[int]) -> bool:
    return all(size == 1 or a == b for size, a, b in zip(shape, strides, others, strict=True))


def _blocks(spec: KernelSpec, shape: torch.Size, strides: Sequence[int]) -> tuple[Layout, list[BlockAxes]]:
    """The kernel layout of a dense tensor, and each way to group its axes into that layout's block."""
    channel = [1] if spec.axis == 1 else list(range(len(shape) + spec.axis, len(shape)))
    others = [axis for axis in range(len(shape)) if axis not in channel and shape[axis] > 1]
    others.sort(key=lambda axis: -strides[axis])
    inner = [axis for axis in others if strides[axis] < strides[channel[-1]] and shape[channel[-1]] > 1]
    if spec.kind in ("group", "response"):
        spatial = [axis for axis in others if axis != 0]
        first = inner or (spatial and spec.channels == 1)
        return ("first", [([], [0], channel, spatial)]) if first else ("last", [([], [0], spatial, channel)])
    if inner:
        return "first", [([], others[: -len(inner)], channel, inner)]
    cuts = [(a, b) for b in range(len(others) + 1) for a in range(b + 1 if spec.tables else 1)]
    return "last", [(others[:a], others[a:b], others[b:], channel) for a, b in cuts]


def _read(
    tensor: Tensor, block: BlockAxes, strides: Sizes, takes_uniform: bool
) -> tuple[BlockStrides, Tensor | None]:
    """The strides by which a kernel reads a broadcast operand, and a meta tensor for any copy that it needs.

    The copy has the block's layout, and is expanded to the full shape only as a last resort. The passes do
    not fuse a neighbour that needs that, but a saved kernel or a bundle may.
    """
    order = sorted(range(tensor.dim()), key=lambda axis: -strides[axis])
    own = [size if stride else 1 for size, stride in zip(tensor.shape, tensor.stride(), strict=True)]
    for copy in (None, *(torch.empty_permuted(size, order, device="meta") for size in (own, tensor.shape))):
        like = tensor if copy is None else copy.expand(tensor.shape)
        # Any stride suits an axis of size one. These keep a GPU on its aligned path.
        steps = list(map(_merged_stride, [like] * 4, block, (0, 0, 0, 1)))
        if None not in steps and (steps[-1] == 1 or (steps[-1] == 0 and takes_uniform)):
            break
    return BlockStrides(*steps), copy  # type: ignore[arg-type]


def _merged_stride(tensor: Tensor, axes: AxisOrder, default: int) -> int | None:
    steps = [(tensor.size(axis), tensor.stride(axis)) for axis in axes if tensor.size(axis) > 1]
    if any(outer != size * inner for (_, outer), (size, inner) in pairwise(steps)):
        return None
    return steps[-1][1] if steps else default
