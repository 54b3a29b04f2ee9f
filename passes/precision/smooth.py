"""Shrink the outlier channels between two layers: the first divides them, and the second multiplies.

    W2 f(W1 x) = (W2 s) f((W1 / s) x)

Here f keeps channels apart and is linear in each: a gate, a ReLU, or attention over its values.
"""

from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from normfuse.passes.fold.crossing import TRANSFERS, piece
from normfuse.passes.ir import ops
from normfuse.passes.ir.graph import Graph, Node, Value
from normfuse.passes.ir.maps import ChannelMap
from normfuse.passes.ir.shapes import Shape
from normfuse.passes.plans import Plan, Veto
from normfuse.passes.precision import layers
from normfuse.passes.precision.laws import FLOAT32, shape_sources

_MOST_FACTOR = 64.0
"""The most that a channel is divided by.

No channel is amplified, since that would widen the range of the first layer's weights.
"""


def smooth(graph: Graph, layer: Node, peaks: Mapping[str, np.ndarray]) -> Plan | None:
    """A plan that divides the layer's outlier channels and has its readers multiply them back, or None.

    `peaks` has the largest magnitude in each channel of each layer's input, by the input's name.
    """
    flow = _ChannelFlow(graph, layer)
    if (factors := _factors(flow, peaks)) is None:
        return None
    scaled = {v: v.fresh() for v, sources in flow.sources.items() if (factors[_indices(sources)] != 1).any()}
    changed = {layer: layers.writing(layer, scaled[layer.y], None, 1 / factors)}
    for node in dict.fromkeys(reader for value in scaled for reader in graph.readers(value)):
        if node in flow.readers:
            changed[node] = layers.reading(node, scaled[node.x], None, factors[flow.readers[node]])
            continue
        inputs = tuple(value and scaled.get(value, value) for value in node.inputs)
        copy = replace(node, inputs=inputs, outputs=tuple(scaled.get(y, y) for y in node.outputs))
        changed[node] = replace(copy, origin=None, parts=()) if isinstance(node.op, ops.Affine) else copy
    return Plan(tuple(changed), tuple(changed.values()))


def _factors(flow: "_ChannelFlow", peaks: Mapping[str, np.ndarray]) -> np.ndarray | None:
    """What to divide each channel by. Activations and weights share the difference in range, half each."""
    activations, weights = np.zeros((2, len(flow.is_pinned)))
    for reader, sources in flow.readers.items():
        if reader.x.origin is None or reader.x.name not in peaks:
            return None
        np.maximum.at(activations, sources, peaks[reader.x.name])
        np.maximum.at(weights, sources, layers.input_peaks(reader))
    ratios = np.sqrt(activations / weights)
    is_free = ~flow.is_pinned & np.isfinite(ratios) & (ratios > 0)
    if not is_free.any():
        return None
    factors = np.where(is_free, np.clip(ratios / np.median(ratios[is_free]), 1, _MOST_FACTOR), 1.0)
    return factors if (factors != 1).any() else None


class _ChannelFlow:
    """Follows each output channel of a layer to the layers that read it."""

    def __init__(self, graph: Graph, layer: Node) -> None:
        width = layers.channels(layer)[1]
        self.sources = {layer.y: ChannelMap.of(np.arange(width) + 1, 0, len(layer.y.dims))}
        """For each value, the layer's output channel that each element comes from, counted from 1."""
        self.readers: dict[Node, np.ndarray] = {}
        """The dense layers that read the channels, each with the source channel of each of its inputs."""
        self.is_pinned = np.zeros(width, bool)
        """For each channel, whether some reader or graph output needs it unscaled."""
        waiting = [layer.y]
        while waiting:
            value = waiting.pop()
            sources, is_pinned = self.sources[value], value in graph.outputs
            for node in graph.readers(value):
                if layers.is_dense(node) and set(sources.axes) <= {sources.rank - 1}:
                    self.readers[node] = np.broadcast_to(_indices(sources), layers.channels(node)[0])
                elif node.y not in self.sources and (found := _crossed(graph, node, value, sources)):
                    self.sources.update(zip(node.outputs, found, strict=True))
                    waiting += node.outputs
                elif node.parts or value not in shape_sources(node):
                    is_pinned = True
            self.is_pinned[_indices(sources)] |= is_pinned


def _indices(sources: ChannelMap) -> np.ndarray:
    return sources.scale.astype(int).ravel() - 1


def _dims_as_read(graph: Graph, value: Value) -> Shape:
    """The shape of a value. If a dense layer reads it, that fixes a last size which was given as -1."""
    widths = (layers.channels(reader)[0] for reader in graph.readers(value) if layers.is_dense(reader))
    return (*value.dims[:-1], next(widths, value.dims[-1]))


def _crossed(graph: Graph, node: Node, value: Value, sources: ChannelMap) -> list[ChannelMap]:
    """The source channels of a node's outputs, or nothing if scaling `value` does not scale them alike."""
    op = node.op
    if node.operands.count(value) > 1 or any(y.dtype != FLOAT32 or not y.shape for y in node.outputs):
        return []
    if node.parts and not isinstance(op, ops.Affine):
        return []
    place, rank = node.inputs.index(value), len(node.y.dims)
    broadcast = [ChannelMap.of(sources.scale, 0, rank)]
    is_averaged = 1 < sources.rank <= rank and not sources.varies_along([sources.rank - 2])
    match op:
        case ops.Product(exponents):
            return broadcast if exponents[place] == 1 else []
        case ops.MatMul(is_plain=True) if place == 1 and len(node.x.shape or ()) > 1:
            return broadcast if is_averaged else []
        case ops.Attention(keeps_values=False) if place == 2 and is_averaged and sources.rank == rank:
            has_as_many_heads = all(value.dims[axis] == node.y.dims[axis] for axis in sources.axes)
            return broadcast if has_as_many_heads else []
        case _ if place:
            return []
        case ops.Affine(found):
            return [] if found.shifts else broadcast
        case ops.Reshape():
            moved = sources.reshaped(value.dims, _dims_as_read(graph, node.y))
            return [moved] if moved else []
        case ops.Expand():
            return broadcast
        case ops.Split(axis, positions) if positions is not None:
            return [piece(sources, axis, span) for span in positions]
        case ops.Reduce(axes=(axis,), picked=picked) if picked and rank < sources.rank:
            return [piece(sources, axis, [each]).moved(lambda array: array.squeeze(axis)) for each in picked]
    try:
        transfer = TRANSFERS.get(type(op)) if len(node.outputs) == 1 else None
        return [transfer.forward(op, node, sources)] if transfer else []
    except Veto:
        return []
