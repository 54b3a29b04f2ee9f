"""Global response norm: x * g / (mean(g) + eps), where g is each channel's length over a feature map."""

from normfuse.passes.ir import ops
from normfuse.passes.ir.graph import Graph, Node, Subject, Value
from normfuse.passes.plans import Answer, view

_SQUARE, _ROOT, _ABS = ops.Product((2,)), ops.Product((0.5,)), ops.Function("abs")
_SPELLINGS = (["length"], ["sum_of_squares", "root"], ["square", "sum", "root"])


def response_norm(graph: Graph, node: Node[ops.Product]) -> Answer:
    if node.op != ops.Product((1, 1)) or node.y.is_constant:
        return None
    for x, factor in (node.operands, node.operands[::-1]):
        downcast = _cast(graph.private_producer(factor))
        quotient = graph.private_producer(downcast.x if downcast else factor)
        if not quotient or quotient.op != ops.Product((1, -1)) or len(x.shape or ()) < 3:
            continue
        lengths, divisor = quotient.operands
        if not (mean := _mean_and_eps(graph, divisor, lengths)) or not (found := _lengths(graph, lengths, x)):
            continue
        (means, eps), (steps, axes), rank = mean, found, len(x.dims)
        axis = 1 if axes == tuple(range(2, rank)) else rank - 1 if axes == tuple(range(1, rank - 1)) else None
        kept = tuple(1 if index in axes else size for index, size in enumerate(x.dims))
        if axis is None or means[0].op.axes != (axis,) or lengths.shape != kept:
            continue
        inside = [*steps, *means, quotient, *filter(None, [downcast]), node]
        is_private = lengths not in graph.outputs and set(graph.readers(lengths)) <= set(inside)
        # A kernel takes its statistics in float32, whatever the type of x is.
        types = {x.dtype, "float32"} if x.dtype != "float64" else {x.dtype}
        has_types = node.y.dtype == x.dtype and all(each.y.dtype in types for each in inside)
        if is_private and len(divisor.shape or ()) == rank and has_types:
            subject = Subject(node.position, node.name, "global response norm")
            op = ops.ResponseNorm(axis, eps)
            return view(inside, Node(op, (x,), node.outputs, node.name, node.position, subjects=(subject,)))
    return None


def _cast(node: Node | None) -> Node | None:
    return node if node and isinstance(node.op, ops.Cast) else None


def _mean_and_eps(graph: Graph, divisor: Value, lengths: Value) -> tuple[list[Node], float] | None:
    adder = graph.private_producer(divisor)
    for value, other in (
        (adder.operands, adder.operands[::-1]) if adder and adder.op == ops.Sum((1, 1)) else ()
    ):
        mean, eps = graph.private_producer(value), other.scalar()
        if adder and mean and isinstance(mean.op, ops.Reduce) and mean.x is lengths and eps is not None:
            keeps_rank = len(value.shape or ()) == len(lengths.shape or ())
            return ([mean, adder], eps) if mean.op.statistics == ("mean",) and keeps_rank else None
    return None


def _lengths(graph: Graph, lengths: Value, x: Value) -> tuple[list[Node], tuple[int, ...]] | None:
    """The nodes that compute `lengths` as the Euclidean lengths of `x`, and the reduced axes, or None."""
    steps, done, node = list[Node](), list[str](), graph.producer(lengths)
    axes: tuple[int, ...] = ()
    while node and "other" not in done and isinstance(node.op, ops.Reduce | ops.Product | ops.Function):
        steps.insert(0, node)
        if isinstance(node.op, ops.Reduce):
            done, axes = [*node.op.statistics, *done], node.op.axes
        elif node.op == _SQUARE or (node.op == ops.Product((1, 1)) and node.x is node.inputs[1]):
            done.insert(0, "square")
        elif node.op != _ABS:
            done.insert(0, "root" if node.op == _ROOT else "other")
        upcast = _cast(graph.producer(node.x))
        if node.x is x or (upcast and upcast.x is x and upcast.y.dtype == "float32"):
            steps[:0] = [upcast] if upcast and upcast.x is x and graph.sole_reader(node.x) else []
            return (steps, axes) if done in _SPELLINGS else None
        node = graph.private_producer(node.x)
    return None
