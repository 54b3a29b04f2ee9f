"""Absorb the copies and transposes around a norm into its kernel."""

from collections.abc import Collection, Iterator
from dataclasses import replace

from normfuse.passes.ir import norms, ops
from normfuse.passes.ir.graph import Graph, Node, Value, ancestry
from normfuse.passes.recognize.surroundings import copies_after, is_copy, is_plain_norm, source_of
from normfuse.passes.target import Target

Candidates = Iterator[tuple[list[Node], Node]]
"""Pairs of neighbouring nodes and the norm that would replace them."""


def without_layout_changes(graph: Graph, node: Node, norm: Node, target: Target) -> tuple[list[Node], Node]:
    """Extend `norm`, a form of `node`, over layout changes. Returns the nodes replaced and the new norm."""
    nodes = [node]
    for grow in (_copies, _transposes, _late_weight, _transposed_weight):
        for neighbours, larger in grow(graph, norm, target):
            later = [norm, *(each for each in neighbours if each.position > node.position)]
            if stays_for_a_shape(graph, [each for each in later if each.y is not larger.y], larger.x):
                continue
            if ((spec := norms.kernel_spec(larger)) and spec.kind == "affine") or target.kernel_for(larger):
                nodes, norm = [*nodes, *neighbours], larger
                break
    return nodes, norm


def stays_for_a_shape(graph: Graph, nodes: Collection[Node], x: Value) -> bool:
    """True if the model reads a shape that only `nodes` give, so that they would still run after fusing.

    A reader of a shape equal to that of `x` does not count, because the committer points it at `x`. Nor does
    one whose sizes only `nodes` use.
    """
    values = (value for node in nodes for value in node.outputs if value.shape != x.shape)
    readers = [node for value in values for node in graph.readers(value) if isinstance(node.op, ops.ShapeOf)]

    def onward(node: Node) -> list[Node]:
        sizes = (value for value in node.outputs if not value.is_float)
        return [reader for value in sizes for reader in graph.readers(value) if reader not in nodes]

    return any(node.y.is_float or node.y in graph.outputs for node in ancestry(readers, onward))


def _copies(graph: Graph, norm: Node[ops.Norm], target: Target) -> Candidates:
    """Absorb identity copies around a norm. One that gives a graph output stays, as it may set its layout."""
    after = [copy for copy in copies_after(graph, norm) if copy.y not in graph.outputs]
    before = graph.private_producer(norm.x)
    larger = _with_output_of(norm, after[-1]) if after else norm
    if before and is_copy(before) and not norms.has_prologue(norm):
        yield [before, *after], larger.with_operands(x=before.x)
    elif after:
        yield after, larger


def _transposes(graph: Graph, norm: Node[ops.Norm], target: Target) -> Candidates:
    """Absorb a transpose before a norm and its inverse after it, by normalizing over the original axes."""
    back = graph.sole_reader(norm.y)
    if not (
        target.runtime.transposes_copy and is_plain_norm(norm) and back and isinstance(back.op, ops.Transpose)
    ):
        return
    op, own = norm.op, norms.affine_of(norm)
    for x, steps in source_of(graph, norm, ops.Transpose)[:1]:
        there = steps[0].op if steps else None
        if own and isinstance(there, ops.Transpose) and x.shape is not None and not op.groups:
            order = back.op.order
            if _undoes(order, there.order):
                whole = replace(op, axes=tuple(sorted(there.order[axis] for axis in op.axes)))
                larger = replace(_with_output_of(norm.with_operands(x=x), back), op=whole)
                moved = own.moved(lambda array, order=order: array.transpose(order))  # type: ignore[misc]
                yield [*steps, back], norms.with_affine(larger, moved, norms.parameter_dtype(norm))


def _late_weight(graph: Graph, norm: Node[ops.Norm], target: Target) -> Candidates:
    """Absorb a weight that became adjacent to the norm only once the transposes were gone."""
    after, own = graph.sole_reader(norm.y), norms.affine_of(norm) if is_plain_norm(norm) else None
    if after and isinstance(after.op, ops.Affine) and not after.subjects and own and own.is_identity:
        yield [after], norms.with_affine(_with_output_of(norm, after), after.op.map, norm.y.dtype)


def _transposed_weight(graph: Graph, norm: Node[ops.Norm], target: Target) -> Candidates:
    """Absorb a weight that is applied between two transposes, as in speech separation models."""
    there = graph.sole_reader(norm.y) if is_plain_norm(norm) else None
    weight = there and graph.sole_reader(there.y)
    back, own = weight and graph.sole_reader(weight.y), norms.affine_of(norm)
    if not (there and weight and back and own and own.is_identity and isinstance(weight.op, ops.Affine)):
        return
    if isinstance(there.op, ops.Transpose) and isinstance(back.op, ops.Transpose) and not weight.subjects:
        order = back.op.order
        if _undoes(order, there.op.order):
            moved = weight.op.map.moved(lambda array: array.transpose(order))
            yield [there, weight, back], norms.with_affine(_with_output_of(norm, back), moved, norm.y.dtype)


def _undoes(back: tuple[int, ...], there: tuple[int, ...]) -> bool:
    return [there[axis] for axis in back] == list(range(len(back)))


def _with_output_of(norm: Node[ops.Norm], last: Node) -> Node:
    """A copy of `norm` that produces the output of `last`, a node that follows it."""
    position = norm.position if len(norm.outputs) > 1 else last.position
    return replace(norm, outputs=(last.y, *norm.outputs[1:]), position=position)
