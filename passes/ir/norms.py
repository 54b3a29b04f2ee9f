"""Reading and changing `Norm` nodes: their kind, their weight and bias, and the kernel that computes them."""

from dataclasses import replace

import numpy as np

from normfuse.passes.ir import ops
from normfuse.passes.ir.graph import Node, Value, constant
from normfuse.passes.ir.maps import ChannelMap
from normfuse.passes.ir.shapes import elements, static
from normfuse.passes.spec import PARAMETERS, KernelSpec, Kind

_KINDS: dict[str | None, Kind] = {
    "variance": "layer",
    "mean_square": "rms",
    "sum_of_squares": "l2",
    None: "affine",
}
KERNEL_DTYPES = ("float32", "float16", "bfloat16")


def norm_inputs(x: Value, **operands: Value | None) -> tuple[Value | None, ...]:
    return (x, *(operands.get(name) for name in ops.Norm.OPERANDS[1:]))


def has_prologue(norm: Node[ops.Norm]) -> bool:
    return bool(norm.pre_bias or norm.residual)


def has_epilogue(norm: Node[ops.Norm]) -> bool:
    return bool(norm.scale or norm.shift)


def covers(norm: Node[ops.Norm], axes: range) -> bool:
    """True if the norm's statistics run over exactly `axes`, ignoring axes of size 1."""
    return all(norm.x.dims[axis] == 1 for axis in set(norm.op.axes) ^ set(axes))


def trailing_axes(norm: Node[ops.Norm]) -> range | None:
    """The trailing axes that an ungrouped norm and its weight run over, or None if it has another form."""
    op, rank = norm.op, len(norm.x.dims)
    axes = range(min((axis for axis in op.axes if norm.x.dims[axis] != 1), default=rank - 1), rank)
    fits = op.groups is None and covers(norm, axes) and _runs_along(norm, axes)
    return axes if fits and rank else None


def single_axis(norm: Node[ops.Norm]) -> int | None:
    """The one axis that an ungrouped norm and its weight run over, or None if it has another form."""
    op = norm.op
    fits = op.groups is None and len(op.axes) == 1 and _runs_along(norm, range(op.axes[0], op.axes[0] + 1))
    return op.axes[0] if fits else None


def group_count(norm: Node[ops.Norm]) -> int | None:
    """The number of groups, if the norm can be read as a group norm over (N, C, ...)."""
    op, shape = norm.op, norm.x.dims
    if op.statistic != "variance" or len(shape) < 2 or not _runs_along(norm, range(1, 2)):
        return None
    if covers(norm, range(1, len(shape))):
        return op.groups or 1
    return elements(shape[1:2]) if len(shape) > 2 and covers(norm, range(2, len(shape))) else None


def _runs_along(norm: Node[ops.Norm], axes: range) -> bool:
    return all(axis in axes or norm.x.dims[axis] == 1 for axis in norm.op.along)


def kind(norm: Node[ops.Norm]) -> str:
    """The name that users know this norm by, such as "layer norm"."""
    op, rank = norm.op, len(norm.x.dims)
    if op.statistic != "variance":
        return "RMS norm" if op.statistic == "mean_square" else "L2 norm"
    if op.groups:
        return "group norm"
    if rank > 1 and 1 not in op.axes and 0 in op.axes and norm.x.dims[0] != 1:
        return "batch norm"
    spatial = rank > 2 and 1 not in op.axes and covers(norm, range(2, rank))
    return "instance norm" if spatial and (op.along == (1,) or (rank > 3 and not op.along)) else "layer norm"


def affine_of(norm: Node[ops.Norm]) -> ChannelMap | None:
    """A norm's weight and bias as a `ChannelMap`, or None if they are not constants."""
    weight, bias, along = norm.weight, norm.bias, norm.op.along
    shape = static(dim if axis in along else 1 for axis, dim in enumerate(norm.x.dims))
    if shape is None or any(value and not value.is_constant for value in (weight, bias)):
        return None
    scale = weight.array().reshape(shape) if weight else 1.0
    return ChannelMap.of(scale, bias.array().reshape(shape) if bias else 0.0, len(shape))


def as_affine(batch_norm: Node[ops.BatchNorm]) -> Node[ops.Affine]:
    """The affine that a batch norm computes. With `spatial=0` its statistics have the shape of a sample."""
    rank = len(batch_norm.x.dims)
    given = zip(batch_norm.inputs[1:], (1.0, 0.0, 0.0, 1.0), strict=True)
    arrays = (value.array() if value else np.array([neutral]) for value, neutral in given)
    weight, bias, mean, variance = (
        each.reshape(each.shape + (1,) * (rank - 1 - each.ndim)) for each in arrays
    )
    affine: Node = replace(batch_norm, inputs=(batch_norm.x,))
    return replace(affine, op=ops.Affine.batch_norm(mean, variance, batch_norm.op.eps, weight, bias, rank))


def with_affine(norm: Node[ops.Norm], own: ChannelMap, dtype: str | None) -> Node:
    """A copy of `norm` whose weight and bias are replaced by the scale and shift of `own`."""

    def parameter(name: str, array: np.ndarray, neutral: float) -> Value | None:
        return None if (array == neutral).all() else constant(f"{norm.name}.{name}", array, dtype)

    changed = norm.with_operands(
        weight=parameter("weight", own.scale, 1), bias=parameter("bias", own.shift, 0)
    )
    return replace(changed, op=replace(norm.op, along=own.axes))


def parameter_dtype(norm: Node[ops.Norm]) -> str | None:
    parameter = norm.weight or norm.bias
    return (parameter or norm.y).dtype


def broadcast_parameters(norm: Node[ops.Norm], axes: range, fill: tuple[str, ...] = ()) -> Node:
    """A copy of `norm` with its parameters broadcast to the shape of `axes`.

    A missing parameter that `fill` names is created as ones or zeros.
    """
    shape = static(norm.x.dims[axis] for axis in axes)
    stored = static(norm.x.dims[axis] if axis in norm.op.along else 1 for axis in axes)
    assert shape is not None and stored is not None

    def broadcast(name: str, neutral: float) -> Value | None:
        value = getattr(norm, name)
        if value is None and name in fill:
            return constant(f"{norm.name}.{name}", np.full(shape, neutral), norm.y.dtype)
        if value is None or value.shape == shape or not value.is_constant:
            return value
        return constant(value.name, np.broadcast_to(value.array().reshape(stored), shape), value.dtype)

    changed = norm.with_operands(
        pre_bias=broadcast("pre_bias", 0), weight=broadcast("weight", 1), bias=broadcast("bias", 0)
    )
    return replace(changed, op=replace(norm.op, along=tuple(axes)))


def channel_axes(spec: KernelSpec, rank: int) -> range:
    return range(1, 2) if spec.axis == 1 else range(rank + spec.axis, rank)


def kernel_spec(norm: Node[ops.Norm]) -> KernelSpec | None:
    """The kernel spec for a norm with its weight and bias, or None. Fusing adds the neighbours later."""
    op, shape = norm.op, norm.x.dims
    present = {name: value for name, value in zip(op.OPERANDS, norm.inputs, strict=True) if value}
    float32_parameters = parameter_dtype(norm) == "float32" != norm.y.dtype
    expected = {"weight": "float32", "bias": "float32"} if float32_parameters else {}
    if norm.y.dtype not in KERNEL_DTYPES or op.correction or (geometry := _geometry(norm)) is None:
        return None
    if any(value.dtype != expected.get(name, norm.y.dtype) for name, value in present.items()):
        return None
    family, axis, groups = geometry
    spec = KernelSpec(family, 0, axis, groups, norm.y.dtype, op.eps, op.eps_place)
    if not (channels := elements(shape[axis] for axis in channel_axes(spec, len(shape)))):
        return None
    parameters = (present[name] for name in PARAMETERS if name in present)
    if any(not value.is_constant and elements(value.shape) != channels for value in parameters):
        return None
    return replace(
        spec,
        channels=channels,
        weight=bool(norm.weight),
        bias=bool(norm.bias),
        float32_parameters=float32_parameters,
        rounds_before_weight=op.rounds_before_weight,
        float32_sum=op.float32_sum and norm.y.dtype != "float32",
        keeps_dtype=op.keeps_dtype,
    )


def response_spec(norm: Node[ops.ResponseNorm]) -> KernelSpec | None:
    op, dtype = norm.op, str(norm.y.dtype)
    channels = elements([norm.x.dims[op.axis]])
    if not channels or dtype not in KERNEL_DTYPES:
        return None
    return KernelSpec("response", channels, 1 if op.axis == 1 else -1, channels, dtype, op.eps)


def _geometry(norm: Node[ops.Norm]) -> tuple[Kind, int, int] | None:
    """The kind, channel axis and number of groups of the norm's kernel, or None if no kernel fits."""
    op, rank = norm.op, len(norm.x.dims)
    family = _KINDS[op.statistic]
    if family == "affine":
        return (family, 1 if op.along == (1,) else -1, 1) if op.along in ((1,), (rank - 1,)) else None
    trailing, groups = trailing_axes(norm), group_count(norm)
    # As a layer norm, one group would need a weight as large as a feature map, and run on one thread.
    if groups and (kind(norm) != "layer norm" or len(trailing or ()) > 1):
        return "group", 1, groups
    if trailing and static(norm.x.dims[trailing.start :]):
        return family, -len(trailing), 1
    if groups:
        return "group", 1, groups
    if single_axis(norm) == 1:
        return family, 1, 1
    channels_last = rank > 2 and covers(norm, range(1, rank - 1)) and _runs_along(norm, range(rank - 1, rank))
    if family == "layer" and op.groups is None and channels_last and (count := elements(norm.x.dims[-1:])):
        return "group", -1, count
    return None
