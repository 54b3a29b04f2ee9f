"""What follows a convolution, in a runtime that adds its bias in a pass of its own, as torch does on a GPU.

    conv(x, weight, bias) = conv(x, weight) + bias

Once the bias stands alone, the kernel of the next norm takes it like any other sum. Where no norm follows,
as after a fold, it goes into the runtime's fused convolution, or else starts a kernel with no statistics.
"""

from collections.abc import Collection
from dataclasses import replace

import numpy as np

from normfuse.passes.fuse.fusion import Fusion
from normfuse.passes.fuse.rules import call_kernel
from normfuse.passes.ir import norms, ops
from normfuse.passes.ir.graph import Graph, Node, Value
from normfuse.passes.ir.shapes import elements
from normfuse.passes.notes import Note, Topic
from normfuse.passes.plans import Answer, Plan
from normfuse.passes.target import Target
from normfuse.passes.trials import KernelTrial, Trials

_ADD, _RELU = ops.Sum((1, 1)), ops.Function("relu")


def separate_bias(graph: Graph, conv: Node[ops.Conv]) -> Answer:
    """View a convolution as a bias-free one plus a sum.

    It is written as it was unless a rule fuses the sum.
    """
    bias, rank = conv.bias, len(conv.y.dims)
    if bias is None or not bias.is_constant or conv.y.is_constant or rank != len(conv.op.strides) + 2:
        return None
    added = [replace(conv.with_operands(bias=None), outputs=(conv.y.fresh(),))]
    removed: list[Node] = [conv]
    shape = (1, *bias.dims, *[1] * (rank - 2))
    if transpose := _transpose_for_a_norm(graph, conv.y):
        shape = tuple(shape[axis] for axis in transpose.op.order)
        added.append(Node(transpose.op, (added[0].y,), (transpose.y.fresh(),), conv.name, transpose.position))
        removed.append(transpose)
    along = Value(bias.name, bias.dtype, shape, lambda: bias.array().reshape(shape))  # type: ignore[arg-type]
    last = removed[-1]
    total = Node(_ADD, (added[-1].y, along), last.outputs, conv.name, last.position, parts=tuple(removed))
    return Plan(tuple(removed), (*added, total))


def _transpose_for_a_norm(graph: Graph, value: Value) -> Node | None:
    """The transpose that alone reads `value`, if it moves the channels last for a norm, as in ConvNeXt."""
    transpose = graph.sole_reader(value) if len(graph.readers(value)) == 1 else None
    if transpose is None or not isinstance(transpose.op, ops.Transpose) or transpose.op.order[-1] != 1:
        return None
    norm = graph.sole_reader(transpose.y)
    return transpose if norm and isinstance(norm.op, ops.Norm) else None


def fuse_conv_relu(graph: Graph, node: Node[ops.Sum], label: str, trials: Trials) -> Answer:
    """Fuse relu(conv(x) + bias + residual), with or without the residual, into one call."""
    conv, site = _convolution_before(graph, node), f"{label}conv{node.position}"
    if conv is None or not _is_plain_2d(conv.op) or trials.get(site, KernelTrial()).veto:
        return None
    removed, biases, residual = [conv, node], [node.operands[1]], None
    last = graph.sole_reader(node.y)
    if last and last.op == _ADD:
        residual = last.operands[last.operands[0] is node.y]
        if residual is node.y or (residual.shape, residual.dtype) != (node.y.shape, node.y.dtype):
            return None
        removed.append(last)
        # A shortcut's convolution has no ReLU to be fused with, so its bias joins this one.
        if (other := graph.private_producer(residual)) and _convolution_before(graph, other):
            removed.append(other)
            residual, biases = other.x, [*biases, other.operands[1]]
        last = graph.sole_reader(last.y)
    if last is None or last.op != _RELU:
        return None
    first = biases[0]
    bias = Value(
        first.name, first.dtype, first.dims[1:2], lambda: np.sum([each.array().ravel() for each in biases], 0)
    )
    inputs = (conv.x, conv.weight, bias, residual)
    fused = Node(ops.ConvRelu(conv.op, site), inputs, last.outputs, conv.name, last.position)
    return Plan((*removed, last), (fused,), notes=(Note(Topic.CONV_RELU, conv.name),))


def _is_plain_2d(conv: ops.Conv) -> bool:
    is_symmetric = conv.pads is not None and all(before == after for before, after in conv.pads)
    return is_symmetric and len(conv.strides) == 2 and not conv.transposed


def fuse_bias(
    graph: Graph, node: Node[ops.Sum], target: Target, label: str, trials: Trials, skip: Collection[str]
) -> Answer:
    """Give a convolution's unfused bias a kernel of its own, with any residual and activation after it."""
    if _convolution_before(graph, node) is None:
        return None
    along = node.operands[1]
    bias = Value(along.name, along.dtype, (elements(along.shape) or 0,), lambda: along.array().ravel())
    op, inputs = ops.Norm(None, (), 0.0, along=(1,)), norms.norm_inputs(node.x, bias=bias)
    norm = Node(op, inputs, node.outputs, node.name, node.position)
    if not (spec := target.kernel_for(norm)):
        return None
    answer = call_kernel(
        Fusion(graph, norm, spec, (node,), target.runtime).grown(target.runs, skip),
        f"{label}bias{node.position}",
        trials,
    )
    return replace(answer, notes=(Note(Topic.BIAS_KERNEL, node.name),)) if isinstance(answer, Plan) else None


def _convolution_before(graph: Graph, node: Node) -> Node[ops.Conv] | None:
    """The convolution whose bias `node` adds, if `separate_bias` made it."""
    is_bias = node.op == _ADD and len(node.parts) == 1 and isinstance(node.parts[0].op, ops.Conv)
    return graph.producer(node.x) if is_bias else None
