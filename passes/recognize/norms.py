"""Find norms: name the native ones, and walk outward from each reduction for the decomposed ones."""

from collections.abc import Iterator
from dataclasses import replace
from typing import cast

import numpy as np

from normfuse.passes.analysis.origins import dequantizer
from normfuse.passes.ir import norms, ops
from normfuse.passes.ir.graph import Graph, Node, Subject, Value, ancestry, constant
from normfuse.passes.ir.maps import ChannelMap
from normfuse.passes.ir.shapes import elements, product
from normfuse.passes.plans import Answer, Decline, Plan, view
from normfuse.passes.recognize.algebra import statistic_axes
from normfuse.passes.recognize.formula import Formula, LookAlike, match
from normfuse.passes.recognize.frames import Frame
from normfuse.passes.recognize.look_alikes import quotient_by_root
from normfuse.passes.recognize.polynomial import Polynomial
from normfuse.passes.recognize.walk import Walk
from normfuse.passes.remarks import Reason

_STEPS_TO_A_REDUCTION = (ops.Product, ops.Sum, ops.MultiplyAdd, ops.Cast, ops.Reshape, ops.Transpose)
_MOST_CANDIDATES = 6


def native_norm(graph: Graph, node: Node[ops.Norm | ops.BatchNorm | ops.Affine | ops.Opaque]) -> Answer:
    """Mark a framework's norm operator as a subject of the report."""
    seen: Node = node
    if isinstance(node.op, ops.BatchNorm):
        seen = norms.as_affine(cast("Node[ops.BatchNorm]", node))
    elif node.subjects:
        return None
    if isinstance(seen.op, ops.Norm):
        kind: str | None = norms.kind(seen)
    else:
        kind = seen.op.kind if isinstance(seen.op, ops.Affine) else seen.op.norm
    if kind is None or node.y.is_constant:
        return None
    op = seen.op
    if op == ops.Opaque(Reason.NOT_CONSTANT, kind) and any(dequantizer(graph, v) for v in node.operands[1:]):
        op = ops.Opaque(Reason.QUANTIZED, kind)
    subjects = node.subjects or (Subject(node.position, node.name, kind),)
    return view([node], replace(seen, op=op, subjects=subjects))


def decomposed_norm(graph: Graph, node: Node[ops.Reduce]) -> Answer:
    """Find the decomposed norm whose statistic this reduction computes."""
    if node.y.is_constant or not node.x.is_float:
        return None
    if node.x.shape is None and (quotient := quotient_by_root(graph, node)):
        subject = Subject(quotient.position, quotient.name, "norm")
        return Decline((subject,), Reason.UNKNOWN_SHAPE, "the rank of its input is unknown", node)
    decline = None
    for x in _candidates(graph, node.x):
        walk = Walk(graph, x, Frame.between(x.dims, node.x.dims))
        for step in walk:
            answer = _consider(walk, step, node)
            if isinstance(answer, Plan):
                return answer
            decline = decline or answer
    if decline is None and (quotient := quotient_by_root(graph, node)):
        return _look_alike(quotient, "its exponents or the axes that it broadcasts over are not a norm's")
    if decline is None and (quotient := quotient_by_root(graph, node, of_sum=True)):
        return _look_alike(quotient, "it divides a sum over its input, so no normalized tensor is computed")
    return decline


def _look_alike(last: Node, difference: str) -> Decline:
    return Decline((Subject(last.position, last.name, "look-alike"),), Reason.LOOK_ALIKE, difference, last)


def _candidates(graph: Graph, reduced: Value) -> Iterator[Value]:
    """Yield the values that may be the input of a norm that reduces `reduced`, nearest first."""
    found = [reduced] if reduced.shape is not None else []
    for value, _ in zip(found, range(_MOST_CANDIDATES), strict=False):
        producer = graph.producer(value)
        squares = producer and producer.op in (ops.Product((2,)), ops.Function("abs"))
        if not squares:
            yield value
        if producer and (squares or isinstance(producer.op, _STEPS_TO_A_REDUCTION)):
            sources = (source for source in producer.operands if source.is_float and source.shape is not None)
            found += [
                s
                for s in dict.fromkeys(sources)
                if s not in found and product(s.dims) == product(reduced.dims)
            ]


def _consider(walk: Walk, last: Node, reduction: Node) -> Answer:
    term = walk.terms[last.y]
    try:
        formula = match(term.polynomial, walk.input, walk.frame)
        if (
            formula is None
            or term.layout != walk.frame.input
            or reduction not in (steps := _steps(walk, last))
        ):
            return None
        norm = _build(walk, formula, last)
    except LookAlike as difference:
        if reduction not in _steps(walk, last):
            return None
        return _look_alike(last, str(difference))
    norm = replace(norm, subjects=(Subject(last.position, last.name, norms.kind(norm)),))
    return _enclose(walk, steps, norm)


def _steps(walk: Walk, last: Node) -> list[Node]:
    def sources(node: Node) -> list[Node]:
        followed = (value for value in node.operands if value in walk.terms and value is not walk.x)
        return [producer for value in followed if (producer := walk.graph.producer(value))]

    return ancestry([last], sources)


def _enclose(walk: Walk, steps: list[Node], norm: Node) -> Plan | Decline:
    """View `steps` as `norm`.

    A step with outside readers stays, but outside readers of a statistic decline it.
    """
    inside = dict.fromkeys(steps)
    for step in reversed(steps[:-1]):
        for value in step.outputs:
            others = (
                r for r in walk.graph.readers(value) if r not in inside and not isinstance(r.op, ops.ShapeOf)
            )
            if (other := next(others, None)) or value in walk.graph.outputs:
                if statistic_axes(walk.terms[value].polynomial):
                    reader = other.name if other else "the model's caller"
                    return Decline(
                        norm.subjects, Reason.READ_ELSEWHERE, f"{reader} reads its statistics", other
                    )
                inside.pop(step, None)
    return view(reversed(inside), norm)


def _build(walk: Walk, formula: Formula, last: Node) -> Node:
    """Build the node (norm * weight + bias) * scale + shift for a formula, with constant weight and bias."""
    frame, x = walk.frame, walk.x
    if (geometry := frame.norm_axes(formula.over)) is None:
        raise LookAlike("its statistics run over part of an axis that does not hold channels")
    weight, scale = _separate(formula.weight, frame)
    bias, shift = _separate(formula.bias, frame)
    if shift and not np.array_equal(bias, np.ones_like(bias)):
        raise LookAlike("its run-time bias is not a plain tensor")
    fixed = ChannelMap.of(weight, 0.0 if shift or scale else bias, len(frame.sizes)).reshaped(
        frame.sizes, x.dims
    )
    late = ChannelMap.of(1.0, bias if scale and not shift else 0.0, len(frame.sizes)).reshaped(
        frame.sizes, x.dims
    )
    if fixed is None or late is None or not np.isfinite([fixed.scale, fixed.shift]).all():
        raise LookAlike("its weight is not finite, or runs along a run-time size")
    shift = constant(f"{last.name}.bias", late.shift, last.y.dtype) if late.shifts else shift
    axes, groups = geometry
    op = ops.Norm(
        formula.statistic, axes, formula.eps, formula.eps_place, groups, correction=formula.correction
    )
    node = Node(op, norms.norm_inputs(x, scale=scale, shift=shift), (last.y,), last.name, last.position)
    return norms.with_affine(node, fixed, last.y.dtype)


def _separate(polynomial: Polynomial, frame: Frame) -> tuple[np.ndarray, Value | None]:
    """Split a norm's weight or bias into a constant array and at most one run-time factor."""
    parts = polynomial.split(lambda atom: atom.array is None)
    run_time = [(atom, exponent) for monomial in parts for atom, exponent in monomial]
    if len(parts) > 1 or len(run_time) > 1 or any(exponent != 1 for _, exponent in run_time):
        raise LookAlike("its weight or bias is made of several run-time tensors")
    total = np.zeros(())
    for monomial, coefficient in next(iter(parts.values()), Polynomial()):
        factor = np.asarray(coefficient)
        for atom, exponent in monomial:
            factor = factor * atom.array**exponent
        total = total + factor
    for atom, _ in run_time:
        placed = zip(atom.placement, frame.input, strict=False)
        if len(atom.placement) != len(frame.input) or any(a and a != b for a, b in placed):
            raise LookAlike("its run-time weight or bias is applied to a view of its input")
        if elements(atom.value.shape) == 0:
            raise LookAlike("its weight or bias is empty")
        return total, atom.value
    return total, None
