"""The stage that spreads a transformer's outliers for int8, between folding and fusing. It is exact."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from enum import StrEnum

import numpy as np

from normfuse.passes.analysis.origins import layout_source
from normfuse.passes.committer import Committer
from normfuse.passes.ir import ops
from normfuse.passes.ir.graph import Graph, Node, Value
from normfuse.passes.plans import Plan
from normfuse.passes.precision import layers, matrices
from normfuse.passes.precision.laws import is_norm
from normfuse.passes.precision.rotate import block_size, rotate_blocks, rotate_stream
from normfuse.passes.precision.smooth import smooth
from normfuse.passes.precision.streams import Stream, norm_axis
from normfuse.passes.target import Target

INT8_PASSES = SMOOTH, ROTATE, HADAMARD = "smooth", "rotate", "hadamard"


class Remedy(StrEnum):
    """A kind of rewrite. The values are stable: reports store them."""

    ROTATE = "rotate"
    SMOOTH = "smooth"
    HADAMARD_DOWN = "hadamard-down"
    """A run-time Hadamard transform before a layer with more inputs than outputs."""
    HADAMARD_INNER = "hadamard-inner"
    """A run-time Hadamard transform before a layer that follows no norm and does not reduce the width."""
    HADAMARD_NORM = "hadamard-norm"
    """A run-time Hadamard transform after a norm whose residual stream is not rotated."""


@dataclass(frozen=True)
class Recipe:
    """Which rewrites to make for int8. The default needs no calibration data."""

    remedies: frozenset[Remedy] = frozenset({Remedy.ROTATE, Remedy.HADAMARD_DOWN})
    peaks: Mapping[str, np.ndarray] = field(default_factory=dict)
    """The largest magnitude in each channel of each layer's input, by the input's name."""


@dataclass(frozen=True)
class Int8Step:
    """One rewrite that was made."""

    key: str
    name: str
    remedy: Remedy
    work: int
    """The number of float multiplications that the rewrite adds for each token."""


def spread_outliers(committer: Committer, target: Target, recipe: Recipe) -> list[Int8Step]:
    """Apply the recipe's smoothing and rotations to the graph, and return the rewrites that were made."""
    graph = committer.graph
    is_done = any(matrices.is_rotation(value) for node in graph for value in node.operands)
    # Quantizers leave the body of a branch or a loop alone.
    if is_done or not graph.inputs or not any(map(_is_layer_norm, graph)):
        return []
    stage = _Stage(committer, recipe)
    stage.store_weights()
    if Remedy.SMOOTH in recipe.remedies:
        stage.smooth_layers()
    if Remedy.ROTATE in recipe.remedies:
        stage.rotate_streams(target)
    stage.rotate_inputs()
    return stage.made


def _is_layer_norm(node: Node) -> bool:
    return isinstance(node.op, ops.Norm) and node.op.axes == (len(node.x.dims) - 1,)


class _Stage:
    def __init__(self, committer: Committer, recipe: Recipe) -> None:
        self._committer, self._graph, self._recipe = committer, committer.graph, recipe
        self._rotated: set[Value] = set()
        self.made: list[Int8Step] = []

    def store_weights(self) -> None:
        """Bake each dense layer's weight that is computed, as by a transpose. A quantizer would skip it."""
        for layer in filter(layers.is_dense, self._graph):
            if self._graph.producer(layer.operands[1]):
                self._committer.apply("bake", layer, Plan((layer,), (layers.reading(layer, layer.x, None),)))

    def smooth_layers(self) -> None:
        for output in [node.y for node in self._graph if layers.is_dense(node)]:
            # An earlier rewrite may have replaced the layer, as a reader.
            layer = self._graph.producer(output)
            if layer and (plan := smooth(self._graph, layer, self._recipe.peaks)):
                self._apply(SMOOTH, Remedy.SMOOTH, layer, [plan])

    def rotate_streams(self, target: Target) -> None:
        seen = set[Node]()
        for norm in self._graph.nodes_of(ops.Norm):
            if norm in seen or norm not in self._graph or (axis := norm_axis(norm)) is None:
                continue
            stream = Stream.around(self._graph, norm, axis)
            seen.update(stream.norms)
            if (plans := rotate_stream(stream, target)) and self._apply(ROTATE, Remedy.ROTATE, norm, plans):
                read = {layer.position for layer in stream.readers}
                self._rotated.update(n.x for n in plans[0].added if layers.is_dense(n) and n.position in read)
                self._graph.prune()

    def rotate_inputs(self) -> None:
        readers: dict[Value, list[Node]] = {}
        for layer in filter(layers.is_dense, self._graph):
            readers.setdefault(layer.x, []).append(layer)
        for x, group in readers.items():
            remedy, width = _hadamard_kind(self._graph, x, group), layers.channels(group[0])[0]
            if remedy in self._recipe.remedies and x not in self._rotated and (size := block_size(width)):
                self._apply(HADAMARD, remedy, group[0], [rotate_blocks(group, size)], work=width * size)

    def _apply(self, name: str, remedy: Remedy, anchor: Node, plans: Sequence[Plan], work: int = 0) -> bool:
        key = self._committer.key(name, anchor)
        if not self._committer.apply(name, anchor, plans[0]):
            return False
        for plan in plans[1:]:
            self._committer.apply(name, anchor, plan)
        self.made.append(Int8Step(key, anchor.name, remedy, work))
        return True


def _hadamard_kind(graph: Graph, x: Value, readers: Sequence[Node]) -> Remedy:
    if (source := graph.producer(layout_source(graph, x))) and is_norm(source):
        return Remedy.HADAMARD_NORM
    narrows = all(inputs > outputs for inputs, outputs in map(layers.channels, readers))
    return Remedy.HADAMARD_DOWN if narrows else Remedy.HADAMARD_INNER
