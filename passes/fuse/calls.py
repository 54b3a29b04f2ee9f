"""Rules that refine a kernel call: fuse the padding or the norm after it, and drop its unread outputs."""

from dataclasses import replace

from normfuse.passes.fuse.fusion import position_for
from normfuse.passes.ir import ops
from normfuse.passes.ir.graph import Graph, Node
from normfuse.passes.plans import Answer, Plan
from normfuse.passes.spec import MOST_OPERANDS, MOST_OUTPUTS
from normfuse.passes.target import Target


def drop_unread_outputs(graph: Graph, kernel: Node[ops.Kernel]) -> Answer:
    """Remove a kernel's extra outputs that have lost their readers to other fusions."""
    old = kernel.op.spec
    kept = [index for index, value in enumerate(kernel.outputs) if not index or graph.is_used(value)]
    if len(kept) == len(kernel.outputs):
        return None
    spec = replace(old, after=tuple(old.after[index] for index in kept))
    inputs = tuple(kernel.inputs[old.operands.index(name)] for name in spec.operands)
    outputs = tuple(kernel.outputs[index] for index in kept)
    return Plan(
        (kernel,), (replace(kernel, op=replace(kernel.op, spec=spec), inputs=inputs, outputs=outputs),)
    )


def take_padding(graph: Graph, kernel: Node[ops.Kernel], target: Target) -> Answer:
    """Fuse a following pad: the kernel writes straight into the padded tensor, which saves a copy."""
    spec, rank = kernel.op.spec, len(kernel.y.dims)
    pad = next((n for n in graph.readers(kernel.y) if isinstance(n.op, ops.Pool) and n.op.pad_mode), None)
    if spec.axis != 1 or spec.kind == "affine" or not pad or pad.x is not kernel.y or pad.y.shape is None:
        return None
    if (first := min(pad.op.axes, default=0)) < max(2, rank - 2):
        return None
    reader = graph.sole_reader(pad.y)
    is_free = pad.op.pad_mode == "zeros" and reader and isinstance(reader.op, ops.Conv)
    if is_free and target.runtime.free_zero_padding:
        return None
    # A residual connection may also read the unpadded result, which then has to stay an output.
    start = 0 if len(graph.readers(kernel.y)) > 1 or kernel.y in graph.outputs else 1
    after = (spec.after[0], *spec.after[start:])
    spec = replace(spec, after=after, pads=pad.op.pads[first:], pad_mode=pad.op.pad_mode)
    if len(after) > MOST_OUTPUTS or not target.runs(spec):
        return None
    call = replace(kernel, op=replace(kernel.op, spec=spec), outputs=(pad.y, *kernel.outputs[start:]))
    return Plan((kernel, pad), (call,), kernel.subjects, None, "with the padding after it")


def take_next_norm(graph: Graph, second: Node[ops.Kernel], target: Target) -> Answer:
    """Fuse norm(residual + norm(x)), as in sandwich blocks, so that each row is read from memory once."""
    first, then = graph.producer(second.x), second.op.spec
    if not first or not isinstance(first.op, ops.Kernel) or first.y is not second.x or then.before != "x":
        return None
    own = first.op.spec
    if not all(each.is_row_norm and not each.needs_rows for each in (own, then)):
        return None
    if any(value.shape != second.x.shape for value in second.outputs):
        return None
    spec = replace(own, then=replace(then, schedule=0))
    # With no other reader, the first result is only the kernel's workspace, so it gets a fresh value.
    is_read = first.y in graph.outputs or len(graph.readers(first.y)) > 1
    outputs = (first.y if is_read else first.y.fresh(), *first.outputs[1:], *second.outputs)
    inputs = (*first.operands, *second.operands[1:])
    if len(inputs) > MOST_OPERANDS or len(outputs) > MOST_OUTPUTS or not target.runs(spec):
        return None
    if (position := position_for(graph, (first, second), inputs, outputs)) is None:
        return None
    subjects = (*first.subjects, *second.subjects)
    call = Node(replace(first.op, spec=spec), inputs, outputs, first.name, position, subjects=subjects)
    return Plan((first, second), (call,), subjects, None, "one kernel for both norms of a sandwich")
