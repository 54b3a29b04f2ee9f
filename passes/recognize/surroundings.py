"""What belongs to a norm besides its core: reshapes and casts around it, and its gain and bias."""

from dataclasses import replace

from normfuse.passes.ir import norms, ops
from normfuse.passes.ir.graph import Graph, Node, Value
from normfuse.passes.plans import Answer, view
from normfuse.passes.precision import BITS, rounds
from normfuse.passes.recognize.frames import Frame
from normfuse.passes.target import Target


def is_bare(node: Node) -> bool:
    """Whether the node is a norm with nothing but a gain and a bias."""
    if not isinstance(node.op, ops.Norm) or node.y.is_constant:
        return False
    return not norms.has_prologue(node) and not norms.has_epilogue(node)


def source_of(graph: Graph, norm: Node, steps: type[ops.Op]) -> list[tuple[Value, list[Node]]]:
    """Each value that the norm's input comes from by such steps, with the steps that only the norm needs."""
    found: list[tuple[Value, list[Node]]] = []
    value, private, shared = norm.x, list[Node](), False
    while len(found) < 3 and (step := graph.producer(value)) and isinstance(step.op, steps):
        shared = shared or graph.sole_reader(value) is None
        private, value = private if shared else [step, *private], step.x
        found.append((value, private))
    return found


def is_copy(node: Node) -> bool:
    """An identity, such as a dropout in eval mode or a cast to the type that a value has already."""
    return isinstance(node.op, ops.Reshape) and node.x.shape == node.y.shape is not None


def copies_after(graph: Graph, norm: Node) -> list[Node]:
    found = [norm]
    while isinstance(norm.op, ops.Norm) and (reader := graph.sole_reader(found[-1].y)) and is_copy(reader):
        found.append(reader)
    return found[1:]


def between_reshapes(graph: Graph, node: Node, target: Target) -> Answer:
    """A norm of a reshaped tensor, reshaped back: that is how group norm is spelled."""
    if not is_bare(node) or norms.norm_of(node).groups or (own := norms.own_map(node)) is None:
        return None
    back = graph.sole_reader(node.y)
    if back is None or not isinstance(back.op, ops.Reshape) or back.y.shape is None:
        return None
    for x, steps in source_of(graph, node, ops.Reshape):
        frame = Frame.between(back.y.shape, node.x.dims)
        if x.shape != back.y.shape or tuple(map(frame.size, frame.view)) != node.x.dims:
            continue
        geometry = frame.norm_axes(
            frozenset(a for axis in norms.norm_of(node).axes for a in frame.view[axis])
        )
        if geometry and geometry[0] and (moved := own.reshaped(node.x.dims, x.dims)):
            op = replace(norms.norm_of(node), axes=geometry[0], groups=geometry[1])
            whole = replace(norms.with_operands(node, x=x), op=op, outputs=back.outputs, host=None)
            whole = norms.with_own_map(whole, moved, norms.parameter_dtype(node))
            whole = replace(whole, position=back.position, subjects=_renamed(node, whole))
            if target.can_write(whole):
                return view([*steps, node, back], whole)
            if norms.kind(whole) != node.subjects[0].kind:
                return view([node], replace(node, subjects=whole.subjects))
    return None


def _renamed(node: Node, whole: Node) -> tuple:
    return (replace(node.subjects[0], kind=norms.kind(whole)), *node.subjects[1:])


def between_casts(graph: Graph, node: Node, target: Target) -> Answer:
    """A norm computed in a wider type than it reads and writes, as operators and kernels do anyway."""
    back = graph.sole_reader(node.y) if is_bare(node) else None
    if back is None or not isinstance(back.op, ops.Cast) or not back.y.is_float:
        return None
    if BITS[str(back.y.dtype)] >= BITS[str(node.y.dtype)] or node.y.dtype != "float32":
        return None
    for x, steps in [(node.x, []), *source_of(graph, node, ops.Cast)[:1]]:
        narrow = replace(
            norms.with_operands(node, x=x), outputs=back.outputs, position=back.position, host=None
        )
        if x.dtype == back.y.dtype and target.can_write(narrow):
            return view([*steps, node, back], narrow)
    return None


def gain_and_bias(graph: Graph, node: Node, target: Target) -> Answer:
    """Constants that multiply a norm and are added to it."""
    copies = copies_after(graph, node)
    after = graph.sole_reader([node, *copies][-1].y) if is_bare(node) else None
    if after is None or not isinstance(after.op, ops.Affine) or (own := norms.own_map(node)) is None:
        return None
    narrow = BITS[str(node.y.dtype)] < BITS["float32"]
    # A batch norm is folded, under its own name. So is a second gain, which would be rounded anew.
    if after.subjects or (narrow and not own.is_identity):
        return None
    if rounds(own.shift, after.op.map.scale, after.op.map.shift, node.y.dtype):
        return None
    whole = norms.with_own_map(node, own.then(after.op.map), node.y.dtype)
    op = replace(norms.norm_of(whole), rounds_before_gain=narrow)
    whole = replace(whole, op=op, outputs=after.outputs, position=after.position, host=None)
    if target.can_write(node) and not target.can_write(whole):
        return None
    return view([node, *copies, after], replace(whole, subjects=_renamed(node, whole)))
