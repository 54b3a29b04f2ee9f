"""Decomposed SiLU and GELU, as exporters write them for opsets that lack the operators.

Seeing them whole lets a kernel take them, and keeps their constant factors from being folded away, which
would stop the runtime from fusing them.
"""

import math

from normfuse.passes.ir import ops
from normfuse.passes.ir.graph import Graph, Node, Value, ancestry
from normfuse.passes.plans import Answer, view
from normfuse.passes.recognize.look_alikes import sources
from normfuse.passes.recognize.polynomial import Polynomial

_X, _GATE, _ONE = Polynomial.atom("x"), Polynomial.atom("gate"), Polynomial.number(1.0)
_GELU = _X * (_ONE + _GATE) * 0.5
# For each gate function: the activation's name, the gate's argument and the activation's result.
_FORMS: dict[str, tuple[str, Polynomial, Polynomial]] = {
    "sigmoid": ("silu", _X, _X * _GATE),
    "erf": ("gelu", _X * math.sqrt(0.5), _GELU),
    "tanh": ("gelu_tanh", (_X + _X * _X * _X * 0.044715) * math.sqrt(2 / math.pi), _GELU),
}
_DEPTH = 8
# The relative tolerance for a constant such as 0.7978845608: the precision of its dtype, or else of float32.
_AGREEMENT = {"float16": 2.0**-10, "bfloat16": 2.0**-7}


def decomposed_activation(graph: Graph, gate: Node[ops.Function]) -> Answer:
    if gate.op.name not in _FORMS or gate.y.is_constant:
        return None
    name, argument, result = _FORMS[gate.op.name]
    x = next((x for x in sources(graph, gate.x) if _equals(graph, gate.x, {x: _X}, argument)), None)
    last: Node | None = gate
    for _ in range(3 if x else 0):
        last = last and graph.sole_reader(last.y)
        if x and last and _equals(graph, last.y, {x: _X, gate.y: _GATE}, result):
            return _enclose(
                graph, Node(ops.Function(name), (x,), last.outputs, last.name, last.position), last
            )
    return None


def _equals(graph: Graph, value: Value, known: dict[Value, Polynomial], expected: Polynomial) -> bool:
    found = _polynomial(graph, value, known, _DEPTH)
    tolerance = _AGREEMENT.get(str(value.dtype), 2.5e-7)
    if found is None or found.terms.keys() != expected.terms.keys():
        return False
    return all(math.isclose(c, expected.terms[monomial], rel_tol=tolerance) for monomial, c in found)


def _polynomial(graph: Graph, value: Value, known: dict[Value, Polynomial], depth: int) -> Polynomial | None:
    if value in known:
        return known[value]
    if (number := value.scalar()) is not None:
        return Polynomial.number(number)
    node = graph.producer(value)
    if not depth or node is None or not isinstance(node.op, ops.Sum | ops.Product):
        return None
    is_sum = isinstance(node.op, ops.Sum)
    total = Polynomial() if is_sum else _ONE
    weights = node.op.coefficients if isinstance(node.op, ops.Sum) else node.op.exponents
    for operand, weight in zip(node.operands, weights, strict=True):
        if (part := _polynomial(graph, operand, known, depth - 1)) is None:
            return None
        if is_sum:
            total = total + part * float(weight)
        elif weight == -1 and (number := operand.scalar()):
            total = total * (1 / number)
        elif weight in (1, 2, 3) and len(part) <= 2:
            for _ in range(int(weight)):
                total = total * part
        else:
            return None
    return total


def _enclose(graph: Graph, activation: Node, last: Node) -> Answer:
    def producers(node: Node) -> list[Node]:
        inner = (value for value in node.operands if value is not activation.x and not value.is_constant)
        return [producer for value in inner if (producer := graph.producer(value))]

    steps = ancestry([last], producers)
    private = all(
        step.y not in graph.outputs and set(graph.readers(step.y)) <= set(steps) for step in steps[:-1]
    )
    same_type = (activation.x.dtype, activation.x.shape) == (last.y.dtype, last.y.shape)
    return view(steps, activation) if private and same_type else None
