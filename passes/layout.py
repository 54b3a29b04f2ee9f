"""Layout: run chains of convolutions, and the ops between them, in the channels-last memory format.

Convolutions are fastest in that format, and convert any other tensor to it and back in every call. So weights
are converted once, and a feature map where it enters a chain. Every operator in a chain keeps the format. The
format is no part of a value's meaning: the frontend restores it wherever it could be seen.
"""

from collections.abc import Collection, Iterable, Sequence
from dataclasses import replace

from normfuse.passes.ir import ops
from normfuse.passes.ir.graph import Node, Value
from normfuse.passes.recognize.surroundings import is_copy

_RANKS = (3, 4, 5)
"""The ranks of batched sequences, images and volumes."""
_TENSOR_CONVERSION = ops.ChannelsLast()
_FORMAT_PRESERVING = (
    *(ops.Sum, ops.Product, ops.MultiplyAdd, ops.Function, ops.Cast, ops.Affine, ops.BatchNorm),
    *(ops.Pool, ops.Concat, ops.PixelShuffle),
)
_ALLOCATING = (
    *_FORMAT_PRESERVING,
    *(ops.Conv, ops.ConvRelu, ops.Dense, ops.Kernel, ops.Norm, ops.StandardNorm),
)


def has_convolutions(nodes: Iterable[Node]) -> bool:
    """True if `in_channels_last` would change anything."""
    return any(map(_starts_a_chain, nodes))


def in_channels_last(nodes: Sequence[Node], outputs: Collection[Value], *, packs_weights: bool) -> list[Node]:
    """`nodes` with a channels-last conversion for each weight and feature map that enters a chain."""
    result: list[Node] = []
    converted: dict[Value | None, Value] = {}
    copies: dict[Value, int] = {}
    weights: dict[Value, Value] = {}
    exposed = _exposed(nodes, outputs)

    def add_conversion(value: Value, reader: Node, op: ops.ChannelsLast) -> Value:
        result.append(_conversion(value, Value(value.name, value.dtype, value.shape, value.load), reader, op))
        return result[-1].y

    def convert(value: Value | None, reader: Node) -> Value | None:
        if value is not None and _starts_a_chain(reader) and value is reader.weight:
            if value not in weights and (
                packs_weights or len(value.dims) == 3 or _has_a_format(value, reader)
            ):
                role = ops.ChannelsLast("packed weight" if packs_weights else "weight")
                weights[value] = add_conversion(value, reader, role)
            return weights.get(value, value)
        if value is None or value in converted or not _has_a_format(value, reader):
            return converted.get(value, value)
        if value in copies:  # A copy that leads into the chain can do the conversion itself.
            copy = result[copies[value]]
            result[copies[value]], converted[value] = (
                _conversion(copy.x, value, copy, _TENSOR_CONVERSION),
                value,
            )
        else:
            converted[value] = add_conversion(value, reader, _TENSOR_CONVERSION)
        return converted[value]

    for node in nodes:
        is_in_chain = not converted.keys().isdisjoint(node.operands)
        is_removable_copy = is_copy(node) and node.y not in exposed
        if is_removable_copy and node.x in converted:  # The model's own `contiguous()` would end the chain.
            node = _conversion(converted[node.x], node.y, node, _TENSOR_CONVERSION)
        elif _starts_a_chain(node) or (is_in_chain and _preserves_format(node)):
            inputs = tuple(convert(value, node) for value in node.inputs)
            node = node if inputs == node.inputs else replace(node, inputs=inputs)
        else:
            if is_removable_copy and not node.y.is_constant:
                copies[node.y] = len(result)
            result.append(node)
            continue
        result.append(node)
        converted.update((value, value) for value in node.outputs)
    return result


def _exposed(nodes: Sequence[Node], outputs: Collection[Value]) -> set[Value]:
    """The values whose memory may reach the caller or an unknown operator.

    There it matters whether an identity gave new memory, as `clone` does, or an alias, as `detach` does.
    """
    exposed = set(outputs)
    for node in reversed(nodes):
        may_be_a_view = not isinstance(node.op, _ALLOCATING)
        if isinstance(node.op, ops.Opaque) or (may_be_a_view and not exposed.isdisjoint(node.outputs)):
            exposed.update(node.operands)
    return exposed


def _conversion(x: Value, y: Value, place: Node, op: ops.ChannelsLast) -> Node:
    return Node(op, (x,), (y,), place.name, place.position)


def _starts_a_chain(node: Node) -> bool:
    if not isinstance(node.op, ops.Conv | ops.ConvRelu) or node.weight is None or node.y.is_constant:
        return False
    if isinstance(node.op, ops.Conv) and node.op.transposed and len(node.op.strides) == 1:
        # A transposed 1-D convolution, as in vocoders, is several times slower in channels-last.
        return False
    is_batched = len(node.x.dims) == len(node.weight.dims)
    return is_batched and len(node.x.dims) in _RANKS and node.weight.is_constant


def _preserves_format(node: Node) -> bool:
    if node.y.is_constant or node.y.shape is None or len(node.y.shape) not in _RANKS:
        return False
    if isinstance(node.op, ops.Kernel):
        return node.op.spec.axis == 1
    if isinstance(node.op, ops.Norm | ops.StandardNorm):
        return node.op.groups is not None
    return isinstance(node.op, _FORMAT_PRESERVING)


def _has_a_format(value: Value, reader: Node) -> bool:
    """True if the memory format of `value` matters. With one position, as in a 1x1 weight, it does not."""
    has_the_rank = value.shape is not None and len(value.shape) == len(reader.y.dims)
    return has_the_rank and any(size != 1 for size in value.dims[2:])
