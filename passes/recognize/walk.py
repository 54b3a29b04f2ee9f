"""Follow a value through the nodes that read it, and express each result as a polynomial in that value."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from normfuse.passes.analysis.solver import Direction, Solver
from normfuse.passes.ir import ops
from normfuse.passes.ir.graph import Graph, Node, Value
from normfuse.passes.ir.shapes import elements, static
from normfuse.passes.recognize import algebra
from normfuse.passes.recognize.algebra import Axes, External, Input, Magnitude, varying
from normfuse.passes.recognize.frames import Frame, Layout, broadcast
from normfuse.passes.recognize.polynomial import Polynomial
from normfuse.passes.rounding import rounds

# These limits keep a walk's cost constant. The longest decompositions of a norm need half of each.
_MOST_NODES = 80
_MOST_TERMS = 12
_SIZE_TYPES = ("int64", "float32", "float64")


@dataclass(frozen=True)
class Term:
    polynomial: Polynomial
    layout: Layout


class Walk:
    def __init__(self, graph: Graph, x: Value, frame: Frame) -> None:
        self.graph, self.x, self.frame = graph, x, frame
        self.input = Polynomial.atom(Input(frame.axes))
        self._solver: Solver[Term] = Solver(graph, _MOST_NODES)
        self._solver.state(x, Term(self.input, frame.input), Direction.FORWARD)
        self.terms = self._solver.facts

    def __iter__(self) -> Iterator[Node]:
        """Yield each node that the algebra can follow, in order, after recording the terms of its outputs."""
        for node, _ in self._solver:
            terms = self._follow(node) if node.y.is_float and node.y.shape is not None else None
            if terms and all(len(term.polynomial) <= _MOST_TERMS for term in terms):
                for value, term in zip(node.outputs, terms, strict=False):
                    self._solver.state(value, term, Direction.FORWARD)
                yield node

    def _follow(self, node: Node) -> list[Term] | None:
        op = node.op
        if isinstance(op, ops.Sum | ops.Product | ops.MultiplyAdd):
            return self._arithmetic(node, op)
        if not node.inputs or (term := self.terms.get(node.x)) is None:
            return None
        if isinstance(op, ops.Reduce):
            return self._reduce(node, op, term)
        polynomial, layout = term.polynomial, self._layout(node, term.layout)
        if isinstance(op, ops.Function) and op.name == "abs":
            polynomial = Polynomial.atom(Magnitude(polynomial, varying(polynomial)))
        elif (
            isinstance(op, ops.Function)
            and algebra.statistic_axes(polynomial)
            and op.name in ("at_least", "relu")
        ):
            (bound,) = op.parameters or (0.0,)
            polynomial = algebra.floor(polynomial, bound, self.input)
        elif not isinstance(op, ops.Cast | ops.Reshape | ops.Transpose | ops.Expand):
            return None
        return None if layout is None else [Term(polynomial, layout)]

    def _layout(self, node: Node, before: Layout) -> Layout | None:
        if isinstance(node.op, ops.Transpose):
            return tuple(before[axis] for axis in node.op.order)
        if isinstance(node.op, ops.Reshape):
            return self.frame.reshape(before, node.y.dims)
        if isinstance(node.op, ops.Expand):
            return self.frame.place(node.y.dims, ((),) * (len(node.y.dims) - len(before)) + before)
        return before

    def _arithmetic(self, node: Node, op: ops.Sum | ops.Product | ops.MultiplyAdd) -> list[Term] | None:
        beside = broadcast([self.terms[value].layout for value in node.operands if value in self.terms])
        if beside is None:
            return None
        terms = [self.terms.get(value) or self._external(value, beside) for value in node.operands]
        known = [term for term in terms if term]
        if len(known) < len(terms) or (layout := broadcast([term.layout for term in known])) is None:
            return None
        if isinstance(op, ops.Sum):
            addends = [term.polynomial * float(c) for term, c in zip(known, op.coefficients, strict=True)]
            return _sum(addends, layout, node.y.dtype)
        if isinstance(op, ops.MultiplyAdd):
            product = algebra.multiply(term.polynomial for term in known[1:]) * op.factor
            return _sum([known[0].polynomial, product], layout, node.y.dtype)
        powers = [algebra.power(term.polynomial, e) for term, e in zip(known, op.exponents, strict=True)]
        factors = [factor for factor in powers if factor is not None]
        return [Term(algebra.multiply(factors), layout)] if len(factors) == len(powers) else None

    def _external(self, value: Value, beside: Layout) -> Term | None:
        if value.shape is None or (layout := self.frame.place(value.shape, beside)) is None:
            return None
        if not value.is_constant and (size := self._size(value)):
            return Term(size, layout)
        order = [axis for merged in layout for axis in merged]
        array = None
        if value.is_constant and elements(value.shape):
            array = value.array()
            if (array == array.flat[0]).all() and np.isfinite(array.flat[0]):
                return Term(Polynomial.number(array.flat[0].item()), layout)
            sizes = static(self.frame.sizes[axis] for axis in order)
            array = array.reshape(sizes).transpose(np.argsort(order))
            array = np.expand_dims(array, sorted(self.frame.axes - set(order)))
        placement = ((),) * (len(beside) - len(layout)) + layout
        return Term(Polynomial.atom(External(value, placement, frozenset(order), array)), layout)

    def _size(self, value: Value, reach: int = 4) -> Polynomial | None:
        """The polynomial of a scalar made of dynamic sizes, such as an unbiased variance's n - 1."""
        if value.count is not None:
            return algebra.count(value.count)
        if value.is_constant or elements(value.shape) != 1:
            return None if (number := value.scalar()) is None else Polynomial.number(number)
        node = self.graph.producer(value) if reach else None
        if node and isinstance(node.op, ops.Sum):
            sizes = [self._size(source, reach - 1) for source in node.operands]
            addends = [size * float(c) for size, c in zip(sizes, node.op.coefficients, strict=True) if size]
            return sum(addends, Polynomial()) if len(addends) == len(sizes) else None
        # A narrower type would round the size.
        keeps = node and isinstance(node.op, ops.Cast | ops.Reshape) and value.dtype in _SIZE_TYPES
        return self._size(node.x, reach - 1) if node and keeps else None

    def _reduce(self, node: Node, op: ops.Reduce, term: Term) -> list[Term] | None:
        over = frozenset(axis for index in op.axes for axis in term.layout[index])
        layout = tuple(() if index in op.axes else merged for index, merged in enumerate(term.layout))
        if len(node.y.dims) != len(layout):
            layout = tuple(merged for index, merged in enumerate(layout) if index not in op.axes)
        found = [self._statistic(name, term.polynomial, over, op.correction) for name in op.statistics]
        terms = [Term(polynomial, layout) for polynomial in found if polynomial is not None]
        return terms if len(terms) == len(found) else None

    def _statistic(self, name: str, of: Polynomial, over: Axes, correction: float) -> Polynomial | None:
        size = algebra.count(self.frame.size(over))
        if name in ("deviation", "length"):
            square = self._statistic(
                "variance" if name == "deviation" else "sum_of_squares", of, over, correction
            )
            return None if square is None else algebra.power(square, 0.5)
        if name == "variance":
            per_element = algebra.power(size - Polynomial.number(correction), -1)
            return per_element and algebra.multiply([algebra.variance(of, over), size, per_element])
        if name == "mean":
            return algebra.mean(of, over)
        if name in ("sum", "sum_of_squares"):
            return algebra.mean(of if name == "sum" else algebra.multiply([of, of]), over) * size
        return None


def _sum(addends: list[Polynomial], layout: Layout, dtype: str | None) -> list[Term] | None:
    """The term for a sum. None if it adds a large constant to round, which no polynomial expresses."""
    total, numbers = sum(addends, Polynomial()), np.array([addend.constant_term for addend in addends])
    return None if rounds(numbers, 1, total.constant_term - numbers, dtype) else [Term(total, layout)]
