"""Fuse: a norm takes its elementwise neighbours and becomes a kernel, or else the standard operator."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from typing import get_args

from normfuse.passes.ir import norms, ops
from normfuse.passes.ir.graph import Graph, Node, Value, constant
from normfuse.passes.ir.shapes import broadcasts_to
from normfuse.passes.operators import cost, standard_operator
from normfuse.passes.plans import Answer, Decline, Plan, Veto, view
from normfuse.passes.recognize.surroundings import copies_after, is_copy, is_plain_norm, source_of
from normfuse.passes.remarks import Outcome, Reason
from normfuse.passes.spec import ActivationName
from normfuse.passes.target import Target
from normfuse.passes.trials import KernelTrial

Candidates = Iterator[tuple[list[Node], Node]]
"""Neighbours, and the norm that includes them."""


def fuse(
    graph: Graph,
    node: Node[ops.Norm | ops.Affine | ops.Opaque],
    target: Target,
    label: str,
    trials: Mapping[str, KernelTrial],
) -> Answer:
    """Put a norm into a kernel with as many neighbours as that takes, or else into its standard operator."""
    if not node.subjects and not _is_new_batch_norm(node):
        return None
    if isinstance(node.op, ops.Opaque):
        return Decline(node.subjects, node.op.reason, _OPAQUE_NORMS[node.op.reason], node)
    nodes, norm = [node], _as_norm(node)
    for grow in _NEIGHBOURS if target.has_kernel else ():
        for neighbours, larger in grow(graph, norm, target):
            if ((spec := norms.kernel_spec(larger)) and spec.kind == "affine") or target.kernel_for(larger):
                nodes, norm = [*nodes, *neighbours], larger
                break
    if (spec := target.kernel_for(norm)) and (
        spec.kind != "affine" or len(nodes) > 1 or cost(node, target) > 1
    ):
        site = f"{label}{node.position}"
        trial = trials.get(site, KernelTrial())
        if veto := trial.veto:
            return _do_without_kernel(node, target, veto.decline(node.subjects))
        return _call_kernel(nodes, norm, ops.Kernel(replace(spec, schedule=trial.schedule), site), trial)
    return _use_standard_operator(node, target) if isinstance(node.op, ops.Norm) else None


def drop_unread_sum(graph: Graph, node: Node[ops.Kernel]) -> Answer:
    """Drop a kernel's second output, if fusing has removed all its readers."""
    if not node.op.spec.gives_sum or graph.is_used(node.outputs[1]):
        return None
    kernel = replace(node.op, spec=replace(node.op.spec, gives_sum=False))
    return Plan((node,), (replace(node, op=kernel, outputs=(node.y,)),))


_OPAQUE_NORMS = {
    Reason.NOT_CONSTANT: "its parameters or statistics are not constants",
    Reason.QUANTIZED: "its parameters are quantized",
    Reason.BATCH_STATISTICS: "it takes its statistics from the batch",
    Reason.READ_ELSEWHERE: "its statistics are read elsewhere",
    Reason.UNKNOWN_SHAPE: "the shape or dtype of its input is unknown",
    Reason.ALREADY_FUSED: "it is part of one operator already",
    Reason.NO_KERNEL: "it is none of the forms that can be rewritten",
}


def _is_new_batch_norm(node: Node) -> bool:
    """Whether a fold has made a batch norm of an affine that was none, such as a negation."""
    if not isinstance(node.op, ops.Affine) or node.host is not None or node.parts:
        return False
    return node.op.map.axes == (1,) and node.op.map.scales and node.op.map.shifts


def _as_norm(node: Node) -> Node:
    """A kernel takes a per-channel affine as a norm with no statistic."""
    if not isinstance(node.op, ops.Affine):
        return node
    norm = replace(node, op=ops.Norm(None, (), 0.0), inputs=norms.norm_inputs(node.x))
    return norms.with_affine(norm, node.op.map, "float32")


def _call_kernel(nodes: list[Node], norm: Node, kernel: ops.Kernel, trial: KernelTrial) -> Plan:
    spec = kernel.spec
    norm = norms.broadcast_parameters(norm, norms.channel_axes(spec, len(norm.x.dims)))
    call = replace(norm, op=kernel, inputs=norm.operands, host=None, parts=())
    extras = {"a bias": spec.pre_bias, "a residual": spec.residual, "modulation": spec.scale or spec.shift}
    taken = [name for name, present in extras.items() if present] + [spec.activation] * bool(spec.activation)
    detail = "into a kernel" + (f", with {' and '.join(map(str, taken))}" if taken else "")
    if trial.speedup is not None:
        detail += f", at {trial.ratio}"
    return Plan(view(nodes, call).removed, (call,), norm.subjects, Outcome.FUSED, detail)


def _do_without_kernel(node: Node, target: Target, why: Decline) -> Answer:
    answer = _use_standard_operator(node, target.portable) if isinstance(node.op, ops.Norm) else None
    return replace(answer, otherwise=why) if isinstance(answer, Plan) else why


def _use_standard_operator(node: Node, target: Target) -> Answer:
    if node.host is not None or _is_already_standard(node):
        if norms.kind(node) == "batch norm":
            return Decline(
                node.subjects, Reason.BATCH_STATISTICS, _OPAQUE_NORMS[Reason.BATCH_STATISTICS], node
            )
        if target.has_kernel:
            return Decline(node.subjects, Reason.NO_KERNEL, _why_no_kernel(node), node)
        return Decline(node.subjects, Reason.ALREADY_FUSED, "it is one operator already", node)
    try:
        operator = standard_operator(node, target)
    except Veto as veto:
        # The advice to try a kernel is only for a norm that may have one.
        if veto.reason is Reason.NO_OPERATOR and (target.has_kernel or not norms.kernel_spec(node)):
            return Decline(node.subjects, Reason.NO_KERNEL, f"{veto.detail}, and {_why_no_kernel(node)}")
        return veto.decline(node.subjects)
    return Plan((node,), (replace(node, parts=()),), node.subjects, Outcome.FUSED, f"into {operator}")


def _why_no_kernel(norm: Node[ops.Norm]) -> str:
    fixed = replace(norm.x, shape=tuple(dim if isinstance(dim, int) else 2 for dim in norm.x.dims))
    if norms.kernel_spec(norm.with_operands(x=fixed)) and not norms.kernel_spec(norm):
        return "a kernel needs a fixed number of channels"
    return "no kernel is faster for its form and dtype"


def _is_already_standard(norm: Node[ops.Norm]) -> bool:
    """Whether it is a native operator already, with only those steps that `legalize` would add again."""
    adds_bias = norm.op.statistic != "variance" and norm.bias
    steps = (
        adds_bias,
        norm.scale,
        norm.shift,
        norm.x.dtype != norm.y.dtype,
    )
    native = any(isinstance(part.op, ops.Norm) for part in norm.parts)
    return native and len(norm.parts) <= 1 + sum(map(bool, steps))


def _copies(graph: Graph, norm: Node[ops.Norm], target: Target) -> Candidates:
    """Absorb identities, to reach what is behind them. One that gives an output may fix its layout."""
    after = [copy for copy in copies_after(graph, norm) if copy.y not in graph.outputs]
    before = graph.private_producer(norm.x)
    larger = _ending(norm, after[-1]) if after else norm
    if before and is_copy(before) and not norms.has_prologue(norm):
        yield [before, *after], larger.with_operands(x=before.x)
    elif after:
        yield after, larger


def _transposes(graph: Graph, norm: Node[ops.Norm], target: Target) -> Candidates:
    """Transposed there and back, a norm over the last axis is one over another."""
    back = graph.sole_reader(norm.y)
    if not (
        target.runtime.transposes_copy and is_plain_norm(norm) and back and isinstance(back.op, ops.Transpose)
    ):
        return
    op, own = norm.op, norms.affine_of(norm)
    for x, steps in source_of(graph, norm, ops.Transpose)[:1]:
        there = steps[0].op if steps else None
        if own and isinstance(there, ops.Transpose) and x.shape is not None and not op.groups:
            order = back.op.order
            if [there.order[axis] for axis in order] == list(range(len(order))):
                whole = replace(op, axes=tuple(sorted(there.order[axis] for axis in op.axes)))
                larger = replace(_ending(norm.with_operands(x=x), back), op=whole)
                moved = own.moved(lambda array, order=order: array.transpose(order))  # type: ignore[misc]
                yield [*steps, back], norms.with_affine(larger, moved, norms.parameter_dtype(norm))


def _late_gain(graph: Graph, norm: Node[ops.Norm], target: Target) -> Candidates:
    """A gain that only became the norm's neighbour once the transposes were gone."""
    after, own = graph.sole_reader(norm.y), norms.affine_of(norm) if is_plain_norm(norm) else None
    if after and isinstance(after.op, ops.Affine) and not after.subjects and own and own.is_identity:
        yield [after], norms.with_affine(_ending(norm, after), after.op.map, norm.y.dtype)


def _modulation(name: str, op: ops.Op) -> Callable[[Graph, Node, Target], Candidates]:
    def grow(graph: Graph, norm: Node[ops.Norm], target: Target) -> Candidates:
        after = graph.sole_reader(norm.y)
        if after is None or after.op != op or norm.op.activation:
            return
        if getattr(norm, name) or norm.shift:
            return
        others = [value for value in after.operands if value is not norm.y]
        # A tensor as large as the input is no modulation: it is a gate, or the next norm's residual.
        if (
            len(others) == 1
            and broadcasts_to(others[0].shape, norm.y.dims)
            and others[0].shape != norm.y.shape
        ):
            yield [after], _ending(norm, after).with_operands(**{name: others[0]})

    return grow


def _activation(graph: Graph, norm: Node[ops.Norm], target: Target) -> Candidates:
    after, op = graph.sole_reader(norm.y), norm.op
    for name in get_args(ActivationName):
        if after and after.op == ops.Function(name) and not op.activation:
            yield [after], replace(_ending(norm, after), op=replace(op, activation=name))


def _residual(graph: Graph, norm: Node[ops.Norm], target: Target) -> Candidates:
    adder = graph.producer(norm.x)
    if adder is None or adder.op != ops.Sum((1, 1)) or norms.has_prologue(norm):
        return
    shared = graph.sole_reader(norm.x) is None or len(list(graph.readers(norm.x))) > 1
    # The sum's other readers may come before the norm, so the kernel has to run where the sum did.
    late = (graph.producer(value) for value in norm.operands[1:] if not value.is_constant)
    if norm.x in norm.operands[1:] or (
        shared and any(node and node.position >= adder.position for node in late)
    ):
        return
    for x, residual in (adder.operands, adder.operands[::-1]):
        if x.shape is not None and len(x.shape) == len(norm.x.dims) and _has_channels(x, norm):
            larger = norm.with_operands(x=x, residual=residual)
            if shared:
                larger = replace(larger, outputs=(norm.y, norm.x), position=adder.position)
            yield [adder], larger


def _has_channels(addend: Value, norm: Node[ops.Norm]) -> bool:
    """Whether an addend is as large as the sum wherever that is known, so that it can stand in for it."""
    pairs = zip(addend.dims, norm.x.dims, strict=True)
    return all(a == b or not (isinstance(a, int) or isinstance(b, int)) for a, b in pairs)


def _pre_bias(graph: Graph, norm: Node[ops.Norm], target: Target) -> Candidates:
    spec = norms.kernel_spec(norm)
    before = graph.private_producer(norm.x)
    if not spec or not before or not isinstance(before.op, ops.Affine) or spec.pre_bias or before.subjects:
        return
    axes, shift = norms.channel_axes(spec, len(norm.x.dims)), before.op.map
    if not shift.scales and len(axes) == 1 and shift.axes == tuple(axes):
        bias = constant(f"{before.name}.bias", shift.shift.ravel(), norm.x.dtype)
        yield [before], norms.broadcast_parameters(norm, axes).with_operands(x=before.x, pre_bias=bias)


def _ending(norm: Node[ops.Norm], last: Node) -> Node:
    """The norm, giving the output of a node that follows it."""
    position = norm.position if len(norm.outputs) > 1 else last.position
    return replace(norm, outputs=(last.y, *norm.outputs[1:]), position=position)


_NEIGHBOURS = (
    _copies,
    _transposes,
    _late_gain,
    _modulation("scale", ops.Product((1, 1))),
    _modulation("shift", ops.Sum((1, 1))),
    _activation,
    _residual,
    _pre_bias,
)
