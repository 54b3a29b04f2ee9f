"""Extend a norm over the reshapes and casts around it, and over its weight and bias."""

from dataclasses import replace

from normfuse.passes.analysis.origins import chain_before
from normfuse.passes.ir import norms, ops
from normfuse.passes.ir.graph import Graph, Node, Value
from normfuse.passes.operators import can_write
from normfuse.passes.plans import Answer, view
from normfuse.passes.recognize.frames import Frame
from normfuse.passes.rounding import BITS, rounds
from normfuse.passes.target import Target


def is_plain_norm(node: Node) -> bool:
    """Whether the node is a norm with nothing but a weight and a bias."""
    if not isinstance(node.op, ops.Norm) or node.y.is_constant:
        return False
    return not norms.has_prologue(node) and not norms.has_epilogue(node)


def source_of(graph: Graph, norm: Node, steps: type[ops.Op]) -> list[tuple[Value, list[Node]]]:
    """Each value that reaches the norm through ops of type `steps`, with the nodes only the norm needs."""
    found: list[tuple[Value, list[Node]]] = []
    private, shared = list[Node](), False
    for step in chain_before(graph, norm.x, steps):
        shared = shared or graph.sole_reader(step.y) is None
        private = private if shared else [step, *private]
        found.append((step.x, private))
    return found


def is_copy(node: Node) -> bool:
    """True for an identity, such as a dropout in eval mode or a cast that changes no dtype."""
    return isinstance(node.op, ops.Reshape) and node.x.shape == node.y.shape is not None


def copies_after(graph: Graph, norm: Node) -> list[Node]:
    found = [norm]
    while isinstance(norm.op, ops.Norm) and (reader := graph.sole_reader(found[-1].y)) and is_copy(reader):
        found.append(reader)
    return found[1:]


def between_reshapes(graph: Graph, node: Node[ops.Norm], target: Target) -> Answer:
    """View a norm between a reshape and its inverse as one norm. That is how group norm is decomposed."""
    if not is_plain_norm(node) or node.op.groups or (own := norms.affine_of(node)) is None:
        return None
    back = graph.sole_reader(node.y)
    if back is None or not isinstance(back.op, ops.Reshape) or back.y.shape is None:
        return None
    for x, steps in source_of(graph, node, ops.Reshape):
        frame = Frame.between(back.y.shape, node.x.dims)
        if x.shape != back.y.shape or tuple(map(frame.size, frame.view)) != node.x.dims:
            continue
        geometry = frame.norm_axes(frozenset(a for axis in node.op.axes for a in frame.view[axis]))
        if geometry and geometry[0] and (moved := own.reshaped(node.x.dims, x.dims)):
            op = replace(node.op, axes=geometry[0], groups=geometry[1])
            whole = replace(node.with_operands(x=x), op=op, outputs=back.outputs, origin=None)
            whole = norms.with_affine(whole, moved, norms.parameter_dtype(node))
            whole = replace(whole, position=back.position, subjects=_renamed(node, whole))
            if can_write(whole, target):
                return view([*steps, node, back], whole)
            if norms.kind(whole) != node.subjects[0].kind:
                return view([node], replace(node, subjects=whole.subjects))
    return None


def _renamed(node: Node, whole: Node) -> tuple:
    return (replace(node.subjects[0], kind=norms.kind(whole)), *node.subjects[1:])


def between_casts(graph: Graph, node: Node[ops.Norm], target: Target) -> Answer:
    """View a norm between an upcast and a downcast as one norm.

    Operators and kernels use float32 inside anyway.
    """
    back = graph.sole_reader(node.y) if is_plain_norm(node) else None
    if back is None or not isinstance(back.op, ops.Cast) or not back.y.is_float:
        return None
    if BITS[str(back.y.dtype)] >= BITS[str(node.y.dtype)] or node.y.dtype != "float32":
        return None
    for x, steps in [(node.x, []), *source_of(graph, node, ops.Cast)[:1]]:
        without_casts = replace(
            node.with_operands(x=x), outputs=back.outputs, position=back.position, origin=None
        )
        without_casts = replace(without_casts, op=replace(node.op, keeps_dtype=True))
        if x.dtype == back.y.dtype and can_write(without_casts, target):
            return view([*steps, node, back], without_casts)
    return None


def weight_and_bias(graph: Graph, node: Node[ops.Norm], target: Target) -> Answer:
    """View the constant scale and shift after a norm as its weight and bias."""
    copies = copies_after(graph, node)
    after = graph.sole_reader([node, *copies][-1].y) if is_plain_norm(node) else None
    if after is None or not isinstance(after.op, ops.Affine) or (own := norms.affine_of(node)) is None:
        return None
    is_half = BITS[str(node.y.dtype)] < BITS["float32"]
    # A batch norm is left for the fold pass to report. So is a second weight, which would be rounded again.
    if after.subjects or (is_half and not own.is_identity):
        return None
    if rounds(own.shift, after.op.map.scale, after.op.map.shift, node.y.dtype):
        return None
    whole = norms.with_affine(node, own.then(after.op.map), node.y.dtype)
    op = replace(whole.op, rounds_before_weight=is_half)
    whole = replace(whole, op=op, outputs=after.outputs, position=after.position, origin=None)
    if can_write(node, target) and not can_write(whole, target):
        return None
    return view([node, *copies, after], replace(whole, subjects=_renamed(node, whole)))
