"""Legalize: lower each new `Norm` and `Affine` to ops that the target writes as one operator each."""

from collections.abc import Container, Iterable
from dataclasses import replace

import numpy as np

from normfuse.passes.ir import norms, ops
from normfuse.passes.ir.graph import Node, Value, constant
from normfuse.passes.ir.shapes import static
from normfuse.passes.operators import affine_form, norm_form
from normfuse.passes.target import Target

_MULTIPLY, _ADD = ops.Product((1, 1)), ops.Sum((1, 1))


def legalize(nodes: Iterable[Node], original: Container[Node], target: Target) -> list[Node]:
    """`nodes` with each new `Norm` and `Affine` lowered. The framework's own nodes stay as they are."""
    legal = []
    for node in nodes:
        is_copy = node.keeps_operator and node.origin is not None
        if node in original or is_copy or not isinstance(node.op, ops.Norm | ops.Affine):
            legal.append(node)
        else:
            steps = _Steps(node)
            (_lower_norm if isinstance(node.op, ops.Norm) else _lower_affine)(steps, node, target)
            legal += steps.finish()
    return legal


class _Steps:
    """Builds the chain of nodes that replaces one node, from its input to its output."""

    def __init__(self, node: Node) -> None:
        self._node, self.last = node, node.x
        self._nodes: list[Node] = []

    def add(self, op: ops.Op, *inputs: Value | None) -> None:
        node, shape = self._node, self.last.dims
        shape = tuple(shape[axis] for axis in op.order) if isinstance(op, ops.Transpose) else shape
        self.last = Value(node.y.name, node.y.dtype, shape)
        step = Node(op, inputs, (self.last,), node.name, node.position)
        if isinstance(op, ops.StandardNorm):
            # The new node inherits the attributes and metadata of the operator that it replaces.
            step = replace(step, origin=node.origin, operator=node.operator)
        self._nodes.append(step)

    def apply(self, op: ops.Op, operand: Value | None) -> None:
        if operand:
            self.add(op, self.last, operand)

    def finish(self) -> list[Node]:
        if not self._nodes:
            self.add(ops.Reshape(), self.last)
        last = replace(self._nodes[-1], outputs=self._node.outputs, subjects=self._node.subjects)
        return [*self._nodes[:-1], last]


def _lower_norm(steps: _Steps, norm: Node[ops.Norm], target: Target) -> None:
    form = norm_form(norm, target)
    operator, rank = target.format.norms[form], len(norm.x.dims)
    axes = range(1, 2) if form in ("instance", "group") else norms.trailing_axes(norm)
    order = None
    if axes is None:
        (inner,) = norm.op.axes
        axes, order = range(inner, inner + 1), (*(axis for axis in range(rank) if axis != inner), inner)
    if static(norm.x.dims[axis] for axis in axes):
        fill = (*operator.requires, *target.runtime.slow_without.get(form, ()))
        norm = norms.broadcast_parameters(norm, axes, fill)

    if norm.x.dtype != norm.y.dtype:
        steps.add(ops.Cast(), steps.last)
    if order:
        steps.add(ops.Transpose(order), steps.last)
    groups = norms.group_count(norm) if form == "group" else None
    op = ops.StandardNorm(form, norm.op.eps, len(axes), groups)
    steps.add(op, steps.last, norm.weight, norm.bias if operator.takes_bias else None)
    steps.apply(_ADD, None if operator.takes_bias else norm.bias)
    if order:
        steps.add(ops.Transpose(tuple(np.argsort(order).tolist())), steps.last)
    steps.apply(_MULTIPLY, norm.scale)
    steps.apply(_ADD, norm.shift)


def _lower_affine(steps: _Steps, affine: Node[ops.Affine], target: Target) -> None:
    found, form = affine.op.map, affine_form(affine, target)
    shape = found.scale.shape[found.axes[0] :] if found.axes else ()
    shape = (found.scale.size,) if form == "batch norm" else shape

    def parameter(name: str, array: np.ndarray) -> Value:
        return constant(f"{affine.name}.{name}", array.reshape(shape), affine.y.dtype)

    weight, bias = parameter("weight", found.scale), parameter("bias", found.shift)
    if form == "batch norm":
        eps = target.format.batch_norm_eps
        mean, variance = parameter("mean", np.zeros(shape)), parameter("var", np.full(shape, 1 - eps))
        steps.add(ops.BatchNorm(eps), affine.x, weight, bias, mean, variance)
    elif form == "multiply-add":
        steps.add(ops.MultiplyAdd(1), bias, affine.x, weight)
    else:
        steps.apply(_MULTIPLY, weight if found.scales else None)
        steps.apply(_ADD, bias if found.shifts else None)
