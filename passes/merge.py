"""Merge branches: conv_a(x) + conv_b(x) + A(x) = conv(x), whose kernel is the sum of theirs, aligned.

A per-channel affine `A`, the identity included, is a convolution with one tap.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np

from normfuse.passes import int8
from normfuse.passes.fold.absorbing import Weights
from normfuse.passes.fold.sharing import copy_notes
from normfuse.passes.ir import ops
from normfuse.passes.ir.graph import Graph, Node, Value, constant
from normfuse.passes.ir.maps import ChannelMap
from normfuse.passes.notes import Note, Topic
from normfuse.passes.plans import Answer, Plan, Veto
from normfuse.passes.recognize.affines import as_affine
from normfuse.passes.remarks import Outcome, Reason
from normfuse.passes.rounding import check_flushing, check_mean, check_storable, flushed


@dataclass(frozen=True)
class Addend:
    value: Value
    coefficient: float
    producer: Node | None
    """The node that computes `value`, if only this sum reads it."""


def merge_branches(graph: Graph, node: Node[ops.Sum | ops.Affine]) -> Answer:
    """Merge the branches of one sum, however it is bracketed, that read the same value."""
    if not _adds(node) or node.y.is_constant or node.y.shape is None:
        return None
    if (reader := graph.sole_reader(node.y)) and _adds(reader) and reader.operands.count(node.y) == 1:
        return None
    sums, addends = _flatten(graph, node)
    by_source: dict[Value, list[Addend]] = {}
    for addend in addends:
        through = addend.producer and isinstance(addend.producer.op, ops.Conv | ops.Affine)
        by_source.setdefault(addend.producer.x if addend.producer and through else addend.value, []).append(
            addend
        )
    notes = []
    for x, candidates in by_source.items():
        try:
            if merged := _merge(graph, x, candidates, node):
                return _plan(node, sums, addends, *merged)
        except Veto as veto:
            decline = veto.decline(())
            notes.append(Note(Topic.NOT_MERGED, f"{node.name} ({veto.detail})"))
    # A norm on a branch keeps the reason for which it did not fold.
    return replace(decline, notes=tuple(notes)) if notes else None


def _adds(node: Node) -> bool:
    """True for a sum in one dtype, and for the `0 + x` that Python's sum() starts with."""
    if isinstance(node.op, ops.Affine):
        return node.op.map.is_identity and not node.subjects
    return isinstance(node.op, ops.Sum) and all(value.dtype == node.y.dtype for value in node.operands)


def _flatten(graph: Graph, root: Node) -> tuple[list[Node], list[Addend]]:
    sums, addends, pending = [], [], [(root, 1.0)]
    while pending:
        node, outer = pending.pop()
        sums.append(node)
        coefficients = node.op.coefficients if isinstance(node.op, ops.Sum) else (1.0,)
        for value, coefficient in zip(node.operands, coefficients, strict=True):
            producer = graph.private_producer(value) if node.operands.count(value) == 1 else None
            if producer and not value.is_constant and _adds(producer):
                pending.append((producer, outer * coefficient))
            else:
                addends.append(Addend(value, outer * coefficient, None if value.is_constant else producer))
    return sums, addends


@dataclass(frozen=True)
class Window:
    """The offsets of a convolution's kernel taps from the input position that its stride moves along."""

    firsts: tuple[int, ...]
    sizes: tuple[int, ...]
    growth: tuple[int, ...]
    """What padding and kernel together add to each spatial size. Equal growth gives equal output sizes."""

    @staticmethod
    def of(conv: Node) -> "Window | None":
        op = conv.op
        if not isinstance(op, ops.Conv) or op.transposed or op.pads is None:
            return None
        sizes = Weights(conv).shape[2:]
        growth = (
            sum(pad) - step * (size - 1) for pad, step, size in zip(op.pads, op.dilations, sizes, strict=True)
        )
        return Window(tuple(-before for before, _ in op.pads), sizes, tuple(growth))


def _merge(
    graph: Graph, x: Value, candidates: list[Addend], root: Node
) -> tuple[Node, list[Addend], list[Note]] | None:
    """Merge into the largest convolution every branch that fits inside its kernel, so no work is added.

    Returns the new convolution, the addends that it replaces, and notes for the report.
    """
    convs = [
        (addend, window)
        for addend in candidates
        if addend.producer and (window := Window.of(addend.producer))
    ]
    if len(candidates) < 2 or not convs or x.shape is None:
        return None
    main, window = max(convs, key=lambda conv: math.prod(Weights(_producer(conv[0])).shape[1:]))
    conv, own = _producer(main), Weights(_producer(main))
    kernel, bias, taken = np.zeros(own.shape), np.zeros(own.outputs), []
    weights, vetoes = [], []
    for addend in candidates:
        try:
            weight, offsets, taps = _branch(addend, x, conv, window)
        except Veto as veto:
            vetoes.append(veto)
        else:
            kernel[(..., *np.ix_(*taps))] += addend.coefficient * weight
            bias += addend.coefficient * offsets
            taken.append(addend)
            if addend.value is not x and isinstance(_producer(addend).op, ops.Conv):
                weights.append(addend.coefficient * weight)
    if len(taken) < 2:
        raise vetoes[0]
    check_storable(kernel, own.weight, conv)
    check_flushing(kernel, own.weight, conv, rows=1)
    stored = flushed(kernel, own.weight.dtype)
    inputs = x, constant(own.weight.name, stored, own.weight.dtype), own.new_bias(bias)
    merged = replace(conv, inputs=inputs, outputs=(conv.y.fresh(),), position=root.position)
    topics = {
        Topic.MERGED: True,
        Topic.FLUSHED: not np.array_equal(stored, kernel),
        Topic.INT8: int8.merge_widens(weights, kernel),
    }
    notes = [Note(topic, conv.name) for topic, applies in topics.items() if applies]
    return merged, taken, notes + copy_notes(graph, conv, merged, may_copy=True)


def _producer(addend: Addend) -> Node:
    assert addend.producer is not None
    return addend.producer


def _branch(addend: Addend, x: Value, main: Node, window: Window) -> tuple[np.ndarray, np.ndarray, list]:
    """A branch's weight in the groups of `main`, its bias, and the taps of `main` that it adds to."""

    def refusal(reason: Reason, why: str) -> Veto:
        return Veto(reason, producer or main, f"{producer.name if producer else 'the identity branch'} {why}")

    op, own, producer = main.op, Weights(main), None if addend.value is x else addend.producer
    assert isinstance(op, ops.Conv)
    rank = len(op.strides)
    if producer and isinstance(producer.op, ops.Conv):
        other, inner = Weights(producer), Window.of(producer)
        if inner is None:
            raise refusal(Reason.NO_ABSORBER, "is transposed, or pads by run-time sizes")
        strides, outputs = producer.op.strides, other.outputs
        weight, offsets, groups, steps = (
            other.weight.array(),
            other.offsets(),
            other.groups,
            producer.op.dilations,
        )
    else:
        scaling = (
            producer.op.map if producer and isinstance(producer.op, ops.Affine) else ChannelMap.identity(0)
        )
        if set(scaling.axes) - {scaling.rank - rank - 1}:
            raise refusal(Reason.OTHER_AXIS, f"runs along another axis than the channels of {main.name}")
        if scaling.scale.size not in (1, own.inputs):
            raise refusal(Reason.MISMATCH, f"has another number of channels than {main.name}")
        if producer:
            check_mean(producer, already_rounded=False)
        strides, outputs = (1,) * rank, own.inputs
        scale, offsets = scaling.vectors(own.inputs)
        weight, groups, steps = scale.reshape(-1, 1, *(1,) * rank), own.inputs, (1,) * rank
        inner = Window((0,) * rank, (1,) * rank, (0,) * rank)
    if strides != op.strides:
        raise refusal(Reason.NO_ABSORBER, f"has another stride than {main.name}")
    if outputs != own.outputs or inner.growth != window.growth:
        raise refusal(Reason.NO_ABSORBER, f"has another output shape than {main.name}")
    if groups % own.groups:
        raise refusal(Reason.SLOWER, f"mixes channels across the groups of {main.name}")
    if len(taps := list(_taps(inner, steps, window, op.dilations))) < rank:
        raise refusal(Reason.SLOWER, f"does not fit inside the kernel of {main.name}")
    return _regroup(weight, groups, own.groups), offsets, taps


def _taps(
    inner: Window, steps: tuple[int, ...], outer: Window, dilations: tuple[int, ...]
) -> Iterator[list[int]]:
    """Yield the indices of the inner window's taps in the outer window, for each axis on which they fit."""
    for axis, dilation in enumerate(dilations):
        available = range(outer.firsts[axis], outer.firsts[axis] + dilation * outer.sizes[axis], dilation)
        needed = [inner.firsts[axis] + steps[axis] * tap for tap in range(inner.sizes[axis])]
        if all(offset in available for offset in needed):
            yield [available.index(offset) for offset in needed]


def _regroup(weight: np.ndarray, groups: int, fewer: int) -> np.ndarray:
    """The weight of the same convolution with `fewer` groups, each of which is block-diagonal."""
    merged, (outputs, inputs) = groups // fewer, weight.shape[:2]
    blocks = np.zeros((outputs, merged, *weight.shape[1:]))
    blocks[np.arange(outputs), np.arange(outputs) // (outputs // groups) % merged] = weight
    return blocks.reshape(outputs, merged * inputs, *weight.shape[2:])


def _plan(
    root: Node, sums: list[Node], addends: list[Addend], conv: Node, taken: list[Addend], notes: list[Note]
) -> Plan:
    producers = [addend.producer for addend in taken if addend.producer and addend.value is not conv.x]
    added, merged = [conv], set(map(id, taken))
    for addend in (addend for addend in addends if id(addend) not in merged):
        total = Value(root.y.name, root.y.dtype, root.y.shape if conv.y.shape == root.y.shape else None)
        inputs = added[-1].y, addend.value
        step: Node = Node(ops.Sum((1.0, addend.coefficient)), inputs, (total,), root.name, root.position)
        shift = as_affine(step)
        added.append(replace(step, op=shift[1], inputs=inputs[:1]) if shift else step)
    added[-1] = replace(added[-1], outputs=root.outputs)
    subjects = tuple(subject for producer in producers for subject in producer.subjects)
    detail = f"into {conv.name}, with its branch"
    return Plan((*sums, *producers), tuple(added), subjects, Outcome.FOLDED, detail, notes=tuple(notes))
