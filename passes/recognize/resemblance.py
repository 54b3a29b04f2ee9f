"""Things shaped like a norm that the algebra cannot even follow, so that they too are reported."""

from normfuse.passes import ops
from normfuse.passes.graph import Graph, Node, Value

_ELEMENTWISE = (ops.Sum, ops.Product, ops.Cast, ops.Reshape, ops.Transpose, ops.Expand)
_REACH = 6


def sources(graph: Graph, value: Value) -> list[Value]:
    """The value, and those nearby that it is computed from by arithmetic and rearranging, nearest first."""
    found = [value]
    for source, _ in zip(found, range(4 * _REACH), strict=False):
        if (producer := graph.producer(source)) and _passes_on(producer):
            found += [operand for operand in producer.operands if operand not in found and operand.is_float]
    return found


def takes_root(graph: Graph, value: Value) -> bool:
    """Whether a root went into the value a few steps ago."""
    producers = map(graph.producer, sources(graph, value)[:_REACH])
    return any(producer and _is_root(producer) for producer in producers)


def quotient_by_root(graph: Graph, reduction: Node, of_sum: bool = False) -> Node | None:
    """The node that scales what was reduced, or else a sum over it, by a root of the result."""
    related = {value for value in sources(graph, reduction.x) if not value.is_constant}
    is_root = isinstance(reduction.op, ops.Reduce) and reduction.op.statistics == ("length",)
    trail = [(value, is_root) for value in reduction.outputs]
    for (value, rooted), _ in zip(trail, range(2 * _REACH), strict=False):
        for reader in filter(_passes_on, graph.readers(value)):
            others = [other for other in reader.operands if other is not value]
            if of_sum:
                steps = map(graph.producer, others)
                others = [step.x for step in steps if step and isinstance(step.op, ops.Reduce)]
            scales = rooted and isinstance(reader.op, ops.Product)
            if scales and any(related.intersection(sources(graph, other)) for other in others):
                return reader
            trail.append((reader.y, rooted or _is_root(reader)))
    return None


def _passes_on(node: Node) -> bool:
    return isinstance(node.op, _ELEMENTWISE) or (
        isinstance(node.op, ops.Function) and node.op.name == "floor"
    )


def _is_root(node: Node) -> bool:
    return isinstance(node.op, ops.Product) and any(exponent % 1 for exponent in node.op.exponents)
