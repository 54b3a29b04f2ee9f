"""Where a value comes from: backward analyses that several rules share."""

from collections.abc import Callable, Iterable, Iterator

from normfuse.passes.analysis.solver import NEARBY, Direction, Solver
from normfuse.passes.ir import ops
from normfuse.passes.ir.graph import Graph, Node, Value
from normfuse.passes.remarks import Reason

_AFTER_DEQUANTIZING = (ops.Reshape, ops.Transpose, ops.Cast, ops.Sum, ops.Product, ops.Affine)
_QUANTIZED = ops.Opaque(Reason.QUANTIZED)


def upstream(
    graph: Graph, value: Value, follow: Callable[[Node], Iterable[Value]], limit: int = NEARBY
) -> Iterator[Node]:
    """Walk backward from the producer of `value`, latest first, through the inputs that `follow` picks."""
    solver: Solver[None] = Solver(graph, limit)
    solver.state(value, None, Direction.BACKWARD)
    for node, _ in solver:
        yield node
        for source in follow(node):
            solver.state(source, None, Direction.BACKWARD)


def chain_before(graph: Graph, value: Value, *kinds: type[ops.Op]) -> Iterator[Node]:
    """Yield the unbroken chain of ops of these `kinds` that ends in `value`, last node first."""
    for node in upstream(graph, value, lambda node: (node.x,)):
        if not isinstance(node.op, kinds):
            return
        yield node


def layout_source(graph: Graph, value: Value) -> Value:
    """The value that `value` comes from through reshapes, transposes and casts alone."""
    steps = list(chain_before(graph, value, ops.Reshape, ops.Transpose, ops.Cast))
    return steps[-1].x if steps else value


def float_inputs(node: Node) -> list[Value]:
    """The floating-point inputs that are computed at run time."""
    return [value for value in node.operands if value.is_float and not value.is_constant]


def dequantizer(graph: Graph, value: Value) -> Node | None:
    """The node that dequantized a value, if only arithmetic and layout changes follow it."""
    for node in () if value.is_constant else upstream(graph, value, lambda node: float_inputs(node)[:1]):
        if isinstance(node.op, ops.Dequantize) or node.op == _QUANTIZED:
            return node
        if not isinstance(node.op, _AFTER_DEQUANTIZING):
            break
    return None


def is_quantized_weight(graph: Graph, value: Value) -> bool:
    """Whether the value is computed from stored quantized numbers and constants alone."""

    def follow(node: Node) -> list[Value]:
        return float_inputs(node) if isinstance(node.op, _AFTER_DEQUANTIZING) else []

    if (source := dequantizer(graph, value)) is None:
        return False
    for node in (source, *upstream(graph, value, follow)):
        followed = [each for each in follow(node) if graph.producer(each)]
        if not all(each.is_constant or each.count is not None or each in followed for each in node.operands):
            return False
    return True
