"""Find norms and look-alikes that the algebra cannot follow, so that the report still lists them."""

from operator import or_

from normfuse.passes.analysis.origins import float_inputs, upstream
from normfuse.passes.analysis.solver import Direction, Solver
from normfuse.passes.ir import ops
from normfuse.passes.ir.graph import Graph, Node, Subject, Value
from normfuse.passes.plans import Answer, Decline
from normfuse.passes.remarks import Reason

_ELEMENTWISE = (ops.Sum, ops.Product, ops.MultiplyAdd, ops.Cast, ops.Reshape, ops.Transpose, ops.Expand)
_OTHER_LENGTHS = (("absolute_sum",), ("other",))
_REACH = 6


def sources(graph: Graph, value: Value) -> list[Value]:
    """`value` and the nearby values that it comes from by arithmetic and layout changes, nearest first."""
    found = [value]
    for source, _ in zip(found, range(4 * _REACH), strict=False):
        if (producer := graph.producer(source)) and _passes_on(producer):
            found += [operand for operand in producer.operands if operand not in found and operand.is_float]
    return found


def takes_root(graph: Graph, value: Value) -> bool:
    """True if one of the last few operations that computed `value` takes a root."""
    producers = map(graph.producer, sources(graph, value)[:_REACH])
    return any(producer and _is_root(producer) for producer in producers)


def quotient_by_root(graph: Graph, reduction: Node[ops.Reduce], of_sum: bool = False) -> Node | None:
    """The node that scales the input of `reduction` by a root of its result, if there is one.

    With `of_sum`, the node scales another reduction of that input instead.
    """
    related = {value for value in sources(graph, reduction.x) if not value.is_constant}
    rooted: Solver[bool] = Solver(graph, 3 * _REACH, join=or_)
    for value in reduction.outputs:
        rooted.state(value, reduction.op.statistics == ("length",), Direction.FORWARD)
    for node, _ in rooted:
        if not _passes_on(node):
            continue
        roots = [value for value in node.operands if rooted.facts.get(value)]
        for root in roots if isinstance(node.op, ops.Product | ops.MultiplyAdd) else ():
            others = [other for other in node.operands if other is not root]
            if of_sum:
                steps = map(graph.producer, others)
                others = [step.x for step in steps if step and isinstance(step.op, ops.Reduce)]
            if any(related.intersection(sources(graph, other)) for other in others):
                return node
        rooted.state(node.y, bool(roots) or _is_root(node), Direction.FORWARD)
    return None


def other_norm(graph: Graph, node: Node[ops.Product]) -> Answer:
    """Report x / f(x) as a norm that stays, where f is a non-Euclidean length or a pool of squares."""
    if len(node.operands) != 2 or node.y.is_constant:
        return None
    for x, factor in (node.operands, node.operands[::-1]):
        if not x.is_constant and (kind := _divisor_kind(_steps_between(graph, x, factor), node)):
            detail = "it is none of the forms that can be rewritten"
            return Decline((Subject(node.position, node.name, kind),), Reason.NO_KERNEL, detail, node)
    return None


def _steps_between(graph: Graph, x: Value, value: Value) -> list[Node]:
    """The chain of nodes that computes `value` from `x` alone, in order. Empty if there is none."""
    steps: list[Node] = []
    for node in () if value is x else upstream(graph, value, _data_inputs):
        if isinstance(node.op, ops.Linear | ops.Norm) or len(found := _data_inputs(node)) != 1:
            break
        steps.append(node)
        if x in found:
            return steps[::-1]
    return []


def _data_inputs(node: Node) -> set[Value]:
    """A node's run-time float inputs, except the tensor that `expand_as` reads only for its shape."""
    return {value for value in float_inputs(node) if value is node.x or not isinstance(node.op, ops.Expand)}


def _divisor_kind(steps: list[Node], quotient: Node) -> str | None:
    products = [step.op for step in (*steps, quotient) if isinstance(step.op, ops.Product)]
    if not steps or not any(min(op.exponents) < 0 for op in products):
        return None
    first, reductions = steps[0], [step.op for step in steps if isinstance(step.op, ops.Reduce)]
    squares = first.op == ops.Product((2,)) or (
        first.op == ops.Product((1, 1)) and first.x is first.inputs[1]
    )
    if squares and any(isinstance(step.op, ops.Pool) for step in steps):
        return "local response norm"
    # The largest magnitude times a constant is a quantization scale, and no norm.
    if len(reductions) != 1 or any(len(step.operands) > 1 and step.op in products for step in steps):
        return None
    of_magnitudes = first.op == ops.Function("abs") and ops.Product((2,)) not in products
    return "Lp norm" if of_magnitudes or reductions[0].statistics in _OTHER_LENGTHS else None


def _passes_on(node: Node) -> bool:
    return isinstance(node.op, _ELEMENTWISE) or (
        isinstance(node.op, ops.Function) and node.op.name == "at_least"
    )


def _is_root(node: Node) -> bool:
    return isinstance(node.op, ops.Product) and any(exponent % 1 for exponent in node.op.exponents)
