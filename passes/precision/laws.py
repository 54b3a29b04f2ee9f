"""The law of each op: how the exponents of a node's operands and results are related."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from normfuse.passes.ir import ops
from normfuse.passes.ir.graph import Graph, Node, Value, constant
from normfuse.passes.remarks import Float32Reason
from normfuse.passes.target import TypeSupport

FLOAT32 = "float32"

_EXACT_POWERS = (1, 2, 3, 0.5, -0.5, -1, -2)
"""Powers that runtimes compute by products and roots, so that they commute exactly with a power of two."""
_BOUNDED = ("at_least", "at_most", "clip")
"""The functions whose parameters are numbers of the same scale as their input."""
_MOVES = (ops.Reshape, ops.Expand, ops.Transpose, ops.Split, ops.PixelShuffle, ops.Gather)
_EPSILON_POWERS = {"inside": 2, "outside": 1, "floor": 1, "none": 0}


@dataclass(frozen=True)
class Factor:
    """Operands that share one exponent, which is multiplied by `power` in the exponent of the results."""

    values: tuple[Value, ...]
    power: float = 1

    @cached_property
    def run_time(self) -> list[Value]:
        return [value for value in self.values if not value.is_constant]


@dataclass(frozen=True)
class ScalingLaw:
    """A node's law, in terms of its float32 values.

    The exponent of its results is the sum over its factors. An operand that the law does not name is
    *pinned* to the exponent 0.
    """

    factors: tuple[Factor, ...] = ()
    addends: tuple[Value, ...] = ()
    """Operands that have the exponent of the results, as a bias does."""
    logits: tuple[Value, ...] = ()
    """Operands that enter a softmax, where all very negative numbers act alike."""
    passed: tuple[Value, ...] = ()
    """Outputs that have the exponent of the first factor, as the sum that a norm reads does."""
    operands: tuple[Value, ...] = ()
    """All values whose data the node reads, plus a constant for each clamp bound of its op."""
    results: tuple[Value, ...] = ()
    """The outputs that are used, except those in `passed`."""

    @property
    def outputs(self) -> tuple[Value, ...]:
        return (*self.results, *self.passed)

    @cached_property
    def pinned(self) -> list[Value]:
        named = {*self.addends, *(value for factor in self.factors for value in factor.values)}
        return [value for value in self.operands if value not in named]

    @cached_property
    def run_time_operands(self) -> set[Value]:
        return {value for value in self.operands if not value.is_constant}

    @property
    def powers(self) -> list[float]:
        return [factor.power for factor in self.factors]

    @property
    def is_tie(self) -> bool:
        """Whether the results simply have the exponent of the one factor."""
        return self.powers == [1]


def _tied(*values: Value | None, power: float = 1) -> ScalingLaw:
    """f(c * a, c * b) = c**power * f(a, b)"""
    return ScalingLaw((Factor(_present(values), power),))


def _product(values: Iterable[Value | None], powers: Iterable[float], *addends: Value | None) -> ScalingLaw:
    """f(c * a, d * b) = c**p * d**q * f(a, b). A value that is named twice is one factor."""
    total = defaultdict[Value, float](float)
    for value, power in zip(values, powers, strict=False):
        if value is not None:
            total[value] += power
    return ScalingLaw(tuple(Factor((value,), power) for value, power in total.items()), _present(addends))


def _norm(inputs: Sequence[Value | None], weight: Value | None, *addends: Value | None) -> ScalingLaw:
    return ScalingLaw((Factor(_present(inputs), 0), Factor(_present([weight]))), _present(addends))


def _law(node: Node) -> ScalingLaw:
    """A node's scaling law over all its inputs, whatever their dtypes."""
    inputs = node.inputs
    match node.op:
        case ops.Dense(has_postprocessing=True):
            return ScalingLaw()
        case ops.Linear():
            return _product(inputs, (1, 1), node.bias)
        case ops.MatMul(factors=count):
            return _product(inputs, [1] * count, *(v for v in inputs[count:] if v and v.is_float))
        case ops.Product(exponents) if set(exponents) <= set(_EXACT_POWERS):
            return _product(inputs, exponents)
        case ops.MultiplyAdd():
            return _product(inputs[1:], (1, 1), node.x)
        case ops.Sum() | ops.Concat() | ops.Stack():
            return _tied(*inputs)
        case ops.Select(data=count) | ops.Homogeneous(data=count):
            return _tied(*inputs[:count])
        case ops.Compare(data=count):
            return _tied(*inputs[:count], power=0)
        case ops.Function(name, bounds) if name in _BOUNDED:
            return _tied(node.x, *(constant(name, np.array(bound), node.x.dtype) for bound in bounds))
        case ops.Function("relu" | "leaky_relu" | "abs") | ops.Pool():
            return _tied(node.x)
        case ops.Reduce(("variance" | "sum_of_squares", *_)):
            return replace(_tied(node.x, power=2), passed=node.outputs[1:])
        case ops.Reduce(statistics) if "other" not in statistics:
            return _tied(node.x)
        case ops.Softmax():
            return ScalingLaw(logits=(node.x,))
        case ops.Attention(keeps_values=keeps_values):
            return replace(ScalingLaw() if keeps_values else _tied(inputs[2]), logits=_present(inputs[3:4]))
        case ops.BatchNorm():
            x, weight, bias, mean, variance = inputs
            factors = (
                Factor(_present([x, mean])),
                Factor(_present([weight])),
                Factor(_present([variance]), -0.5),
            )
            return ScalingLaw(factors, _present([bias]))
        case ops.Norm() if node.scale:
            law = _norm(inputs[:3], node.scale, node.shift)
            return replace(
                law, factors=(*law.factors, Factor(_present([node.weight, node.weight and node.bias])))
            )
        case ops.Norm():
            return replace(_norm(inputs[:3], node.weight, node.bias, node.shift), passed=node.outputs[1:])
        case ops.Opaque(eps=float()):
            return _norm(inputs[:1], *inputs[1:3])
    return _tied(node.x) if isinstance(node.op, _MOVES) else ScalingLaw()


def op_at(node: Node, reads: Mapping[Value, int]) -> ops.Op:
    """The node's op with its epsilon or clamp bounds rescaled for operands at the exponents in `reads`."""
    op, exponent = node.op, reads.get(node.x, 0)
    match op:
        case ops.Function(name, bounds) if name in _BOUNDED:
            return replace(op, parameters=tuple(bound * 2.0**exponent for bound in bounds))
        case ops.BatchNorm(eps):
            return replace(op, eps=eps * 2.0 ** reads.get(node.operands[-1], 0))
        case ops.Norm(eps=eps, eps_place=place):
            return replace(op, eps=eps * 2.0 ** (_EPSILON_POWERS[place] * exponent))
        case ops.Opaque(eps=float(eps)):
            return replace(op, eps=eps * 4.0**exponent)
    return op


def is_move(node: Node) -> bool:
    """Whether a node only moves or picks numbers."""
    op = node.op
    if isinstance(op, ops.Reduce):
        return "pick" in op.statistics
    if isinstance(op, ops.Pool):
        return op.copies
    return isinstance(op, (*_MOVES, ops.Concat, ops.Stack, ops.Select)) and not is_lookup(node)


def is_lookup(node: Node) -> bool:
    return isinstance(node.op, ops.Gather) and node.x.is_constant


def is_sum(node: Node) -> bool:
    return isinstance(node.op, ops.Sum) and len(node.inputs) > 1


def is_matmul(node: Node) -> bool:
    """Whether a node holds sums of products: also a convolution, attention, or a body with layers.

    A column times a row has no sums. That is how rotary embeddings multiply positions by frequencies.
    """
    op = node.op
    if isinstance(op, ops.Dense) and not node.bias:
        left = node.x if op.writes_axis == -1 else node.operands[1]
        return (left.shape or ())[-1:] != (1,)
    if isinstance(op, ops.MatMul):
        return op.has_sums
    if isinstance(op, ops.Body):
        return op.hides_layers
    return isinstance(op, ops.Linear | ops.Attention | ops.OtherLayer)


def is_norm(node: Node) -> bool:
    return isinstance(node.op, ops.Norm) or (isinstance(node.op, ops.Opaque) and node.op.norm is not None)


def shape_sources(node: Node) -> list[Value]:
    """The operands of which a node reads only the shape or the type."""
    if isinstance(node.op, ops.ShapeOf | ops.Correction):
        return list(node.operands)
    takes_a_model = isinstance(node.op, ops.Reshape | ops.Cast | ops.Expand)
    return [value for value in node.operands if value is not node.x] if takes_a_model else []


class Laws:
    """The laws of all nodes of a graph that has no views."""

    def __init__(self, graph: Graph, support: Mapping[Node, TypeSupport], pinned: Collection[Node]) -> None:
        """Derive the law of each node in `support`, which is in graph order. `pinned` nodes stay unscaled."""
        self.graph, self.support = graph, support
        self.obstacles: dict[Node, Float32Reason] = {}
        """Why a node cannot take a 16-bit type, whatever its values are."""
        self.nodes: list[Node] = []
        """The nodes that read or produce float32 values at run time, in graph order."""
        self.readers: dict[Value, list[Node]] = defaultdict(list)
        """For each value, the members of `nodes` whose law has it as an operand."""
        self._laws = {node: self._restricted(node, is_pinned=node in pinned) for node in support}
        for node, law in self._laws.items():
            if (law.operands or law.outputs) and not node.y.is_constant:
                self.nodes.append(node)
                for value in law.operands:
                    self.readers[value].append(node)

    def __getitem__(self, node: Node) -> ScalingLaw:
        return self._laws[node]

    def _restricted(self, node: Node, *, is_pinned: bool) -> ScalingLaw:
        """A node's law restricted to its float32 values. It pins them all where scaling is not allowed."""
        law, support = _law(node), self.support[node]
        groups = [*(factor.values for factor in law.factors), law.addends]
        named = [value for group in groups for value in dict.fromkeys(group)]
        unread = {*shape_sources(node), *support.float32_operands}
        operands = [value for value in dict.fromkeys((*node.operands, *named)) if value not in unread]
        outputs = [value for value in node.outputs if self.graph.is_used(value)] or [node.y]
        tensors = (*(value for value in operands if not _is_number(value)), *outputs)
        has_other_floats = any(
            value.dtype is None or (value.is_float and value.dtype != FLOAT32) for value in tensors
        )
        if obstacle := support.obstacle or (Float32Reason.UNSUPPORTED if has_other_floats else None):
            self.obstacles[node] = obstacle
        # An integer cannot be scaled along with a float, and no value can have two exponents.
        mixes_types = _float32_only(law.addends) != law.addends or any(
            0 < len(_float32_only(g)) < len(g) for g in groups
        )
        has_two_roles = len(set(named)) < len(named) or _reads_twice(node, named)
        if is_pinned or not support.scales or has_other_floats or mixes_types or has_two_roles:
            law = ScalingLaw(logits=law.logits)
        factors = tuple(factor for factor in law.factors if _float32_only(factor.values))
        passed = _float32_only(value for value in outputs if value in law.passed)
        results = _float32_only(value for value in outputs if value not in passed)
        return replace(law, factors=factors, passed=passed, operands=_float32_only(operands), results=results)


def _reads_twice(node: Node, named: Collection[Value]) -> bool:
    """Whether a value that the law scales is also an operand that it must leave alone."""
    if isinstance(node.op, ops.Attention):
        return node.inputs.count(node.inputs[2]) > 1
    is_one_of_many = isinstance(node.op, ops.Function | ops.Norm)
    return is_one_of_many and any(node.inputs.count(value) > 1 for value in named)


def _present(values: Iterable[Value | None]) -> tuple[Value, ...]:
    return tuple(value for value in values if value is not None)


def _float32_only(values: Iterable[Value]) -> tuple[Value, ...]:
    return tuple(value for value in values if value.dtype == FLOAT32)


def _is_number(value: Value) -> bool:
    """Whether a value is a run-time scalar of torch.

    It is read as float64, but takes its neighbours' type.
    """
    return value.dtype == "float64" and value.shape == ()
