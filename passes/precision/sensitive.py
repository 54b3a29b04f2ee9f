"""Values that a 16-bit type spoils on longer inputs than were measured, or by more than it rounds them."""

from collections.abc import Callable, Iterable, Iterator

from normfuse.passes.ir import ops
from normfuse.passes.ir.graph import Node, Value, ancestry
from normfuse.passes.ir.shapes import Size, elements, static
from normfuse.passes.precision.laws import Laws, is_matmul, is_norm

_GROW_WITH_THE_AXIS = {"sum", "sum_of_squares", "absolute_sum", "length"}
_LARGEST_HALF_PHASE = 32.0
"""The largest angle that may be float16. Above it, float16's spacing is 1/32 or more."""
_MOST_SIZES = 8
"""How many numbers a tensor that holds a shape may have."""


def unbounded_sums(laws: Laws) -> Iterator[Node]:
    """The sums that grow with the input's length, and their readers up to a quotient, a norm or a layer."""
    unbounded: set[Value] = set()
    for node in laws.nodes:
        law = laws[node]
        if _adds_freely(node):
            unbounded.update(law.outputs)
            yield node
        elif not is_matmul(node) and not unbounded.isdisjoint(law.operands):
            divides = any(factor.power < 0 and factor.run_time for factor in law.factors)
            if any(law.powers) and not divides and not is_norm(node):
                unbounded.update(law.outputs)
            yield node


def positions(laws: Laws, peak: Callable[[Value], float] | None) -> list[Node]:
    """The nodes that compute and read phases, coordinates and indices, back to the layers that give them.

    With no `peak` to ask, any angle may be large.
    """

    def sources(values: Iterable[Value]) -> list[Node]:
        producers = (laws.graph.producer(value) for value in values if not value.is_constant)
        return [node for node in producers if node and not is_matmul(node) and not is_norm(node)]

    readers = {node: found for node in laws.nodes if (found := _positions_read_by(node, laws, peak))}
    starts = sources(value for values in readers.values() for value in values)
    return [*readers, *ancestry(starts, lambda node: sources(laws[node].operands))]


def behind_sizes(laws: Laws) -> list[Node]:
    """The nodes whose float results are rounded into a run-time size, such as the durations of speech.

    Any rounding error there may change the shape of an output.
    """
    graph = laws.graph

    def sources(values: Iterable[Value]) -> list[Node]:
        producers = (graph.producer(value) for value in values if not value.is_constant)
        return [node for node in producers if node and not isinstance(node.op, ops.ShapeOf)]

    sizes = (value for node in laws.support for value in _new_sizes_read_by(node))
    counting = ancestry(sources(sizes), lambda node: sources(v for v in node.operands if not v.is_float))
    return ancestry(filter(_makes_integers, counting), lambda node: sources(node.operands))


def _adds_freely(node: Node) -> bool:
    if isinstance(node.op, ops.Reduce) and _GROW_WITH_THE_AXIS.intersection(node.op.statistics):
        return node.x.shape is None or static(node.x.shape[axis] for axis in node.op.axes) is None
    return isinstance(node.op, ops.Accumulate)


def _positions_read_by(node: Node, laws: Laws, peak: Callable[[Value], float] | None) -> list[Value]:
    op, operands = node.op, laws[node].operands
    if isinstance(op, ops.Periodic) or op == ops.Function("sin"):
        return [value for value in operands if peak is None or peak(value) > _LARGEST_HALF_PHASE]
    if isinstance(op, ops.Interpolate):
        return [value for value in operands if value is not node.x]
    return list(operands) if isinstance(op, ops.Round) or _makes_integers(node) else []


def _makes_integers(node: Node) -> bool:
    return isinstance(node.op, ops.Cast) and node.x.is_float and "int" in str(node.y.dtype)


def _new_sizes_read_by(node: Node) -> list[Value]:
    """A node's small integer operands, if its result has a run-time size that none of its operands has."""
    if not _symbols(node.outputs) - _symbols(node.operands):
        return []
    integers = (value for value in node.operands if "int" in str(value.dtype))
    return [value for value in integers if 0 < (elements(value.shape) or 0) <= _MOST_SIZES]


def _symbols(values: Iterable[Value]) -> set[str]:
    sizes = (size for value in values for size in value.shape or () if isinstance(size, Size))
    return {symbol for size in sizes for symbol in size.symbols}
