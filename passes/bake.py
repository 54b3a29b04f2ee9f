"""Bake: evaluate once a weight that the model computes from constants alone.

That covers weight norm, spectral norm and weight standardization in any form. It is not general constant
folding: a transposed or cast weight stays as it is, and frontends never mark a dequantized weight constant.
"""

from normfuse.passes.ir import ops
from normfuse.passes.ir.graph import Graph, Node, Subject, Value, ancestry
from normfuse.passes.ir.shapes import elements
from normfuse.passes.plans import Answer, Plan
from normfuse.passes.remarks import Outcome

_CENTRING = {"mean", "variance", "deviation"}


def bake(graph: Graph, node: Node) -> Answer:
    """Replace a normalized constant, or a layer's weight that is computed by arithmetic, with its value."""
    weight = node.y
    if not (weight.is_constant and weight.is_float) or isinstance(node.op, ops.Constant):
        return None
    if len(node.outputs) > 1 and any(map(graph.is_used, node.outputs[1:])):
        return None
    users = [reader for reader in graph.readers(weight) if not reader.y.is_constant]
    if not users:
        return None
    steps = _nodes_computing(graph, weight)
    layer = next((user for user in users if isinstance(user.op, ops.Linear) and user.weight is weight), None)
    kind = _kind(steps, is_weight=layer is not None)
    sources = {value for step in steps for value in step.operands if not _is_computed(graph, value)}
    size = elements(weight.shape)
    if kind is None or size is None or size > sum(elements(value.shape) or 0 for value in sources):
        return None
    stored = Node(ops.Constant(), (), (weight,), node.name, node.position)
    subject = Subject(node.position, layer.name if layer else node.name, kind)
    return Plan((node,), (stored,), (subject,), Outcome.BAKED, "into a plain weight")


def _nodes_computing(graph: Graph, value: Value) -> list[Node]:
    """The nodes that compute a constant."""

    def producers(values: tuple[Value, ...]) -> list[Node]:
        nodes = (graph.producer(value) for value in values if _is_computed(graph, value))
        return [node for node in nodes if node]

    return ancestry(producers((value,)), lambda node: producers(node.operands))


def _is_computed(graph: Graph, value: Value) -> bool:
    node = graph.producer(value)
    return (
        node is not None and value.is_float and bool(node.operands) and not isinstance(node.op, ops.ShapeOf)
    )


def _kind(steps: list[Node], *, is_weight: bool) -> str | None:
    statistics = {
        str(name) for step in steps if isinstance(step.op, ops.Reduce) for name in step.op.statistics
    }
    statistics |= {str(step.op.statistic) for step in steps if isinstance(step.op, ops.Norm)}
    statistics -= {"pick"}
    named = [step.op.norm for step in steps if isinstance(step.op, ops.Opaque) and step.op.norm]
    divisors = [
        value
        for step in steps
        if isinstance(step.op, ops.Product)
        for value, exponent in zip(step.operands, step.op.exponents, strict=True)
        if exponent < 0
    ]
    computed = {value for step in steps for value in step.outputs}
    contracts = any(isinstance(step.op, ops.Opaque | ops.Dense) and _shrinks(step) for step in steps)
    if named:
        return named[0]
    if contracts and any(value in computed and elements(value.shape) == 1 for value in divisors):
        return "spectral norm"
    if statistics & _CENTRING and is_weight:
        return "weight standardization"
    squares = any(isinstance(step.op, ops.Norm | ops.Product) for step in steps) or "length" in statistics
    if statistics and squares:
        return "weight norm" if is_weight else "norm of a constant"
    if is_weight and any(isinstance(step.op, ops.Product) for step in steps):
        return "weight scaling"
    return None


def _shrinks(step: Node) -> bool:
    """True if a node's output is smaller than one of several inputs, as in a matrix-vector product."""
    sizes = [elements(value.shape) or 0 for value in step.operands if value.is_float]
    return len(sizes) > 1 and (elements(step.y.shape) or 0) < max(sizes)
