"""The choice for each norm between a kernel, the standard operator and staying as it is."""

from collections.abc import Collection
from dataclasses import replace

from normfuse.passes import expression
from normfuse.passes.fuse.fusion import Fusion
from normfuse.passes.fuse.layout import without_layout_changes
from normfuse.passes.fuse.rotary import rotary_after
from normfuse.passes.ir import norms, ops
from normfuse.passes.ir.graph import Graph, Node
from normfuse.passes.operators import cost, standard_operator
from normfuse.passes.plans import Answer, Decline, Plan, Veto
from normfuse.passes.remarks import Outcome, Reason
from normfuse.passes.spec import KernelSpec, stem
from normfuse.passes.target import Target
from normfuse.passes.trials import KernelTrial, Trials


def fuse_norm(
    graph: Graph,
    node: Node[ops.Norm | ops.Opaque],
    target: Target,
    label: str,
    trials: Trials,
    skip: Collection[str],
) -> Answer:
    """Fuse a norm and as many neighbours as possible into a kernel, or else use its standard operator."""
    if not node.subjects:
        return None
    if isinstance(node.op, ops.Opaque):
        return Decline(node.subjects, node.op.reason, _OPAQUE_NORMS[node.op.reason], node)
    if not (fusion := _fusion(graph, node, node, target, skip)):
        return _use_standard_operator(node, target)
    answer = call_kernel(fusion, f"{label}{node.position}", trials)
    if isinstance(answer, Decline) and isinstance(
        plan := _use_standard_operator(node, target.portable), Plan
    ):
        return replace(plan, otherwise=answer)
    return answer


def fuse_response_norm(
    graph: Graph,
    node: Node[ops.ResponseNorm],
    target: Target,
    label: str,
    trials: Trials,
    skip: Collection[str],
) -> Answer:
    spec = norms.response_spec(node)
    if spec and target.runs(spec):
        return call_kernel(
            Fusion(graph, node, spec, (node,), target.runtime).grown(target.runs, skip),
            f"{label}{node.position}",
            trials,
        )
    if spec and not target.has_kernel:
        return Decline(node.subjects, Reason.NO_OPERATOR, f"{target.format.name} has no operator for it")
    return Decline(node.subjects, Reason.NO_KERNEL, "there is no kernel for its shape and dtype")


def fuse_affine(
    graph: Graph,
    node: Node[ops.Affine],
    target: Target,
    label: str,
    trials: Trials,
    skip: Collection[str],
) -> Answer:
    """Give an unfused batch norm an affine-only kernel, if that saves a pass over memory."""
    if not node.subjects and not _is_new_batch_norm(node):
        return None
    norm = Node(ops.Norm(None, (), 0.0), norms.norm_inputs(node.x), node.outputs, node.name, node.position)
    norm = replace(norm, subjects=node.subjects)
    fusion = _fusion(graph, node, norms.with_affine(norm, node.op.map, "float32"), target, skip)
    if fusion and (len(fusion.nodes) > 1 or cost(node, target) > 1):
        return call_kernel(fusion, f"{label}{node.position}", trials)
    return None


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
    """True if a fold has turned some other affine, such as a negation, into a per-channel scale and shift."""
    if not isinstance(node.op, ops.Affine) or node.origin is not None or node.parts:
        return False
    return node.op.map.axes == (1,) and node.op.map.scales and node.op.map.shifts


def _fusion(graph: Graph, node: Node, norm: Node, target: Target, skip: Collection[str]) -> Fusion | None:
    if not target.has_kernel:
        return None
    nodes, norm = without_layout_changes(graph, node, norm, target)
    if not (spec := target.kernel_for(norm)):
        return None
    norm = norms.broadcast_parameters(norm, norms.channel_axes(spec, len(norm.x.dims)))
    fusion = Fusion(graph, norm, spec, tuple(dict.fromkeys(nodes)), target.runtime)
    if not fusion.call:
        return None
    # A later rule fuses a rotary embedding whole. Fusing its first product now would prevent that.
    rotary = rotary_after(graph, norm.y) if spec.is_by_rows else None
    rotating = rotary and rotary.after(fusion.call.op.spec)
    return fusion if rotating and target.runs(rotating) else fusion.grown(target.runs, skip)


def call_kernel(fusion: Fusion, site: str, trials: Trials) -> Answer:
    call, trial = fusion.call, trials.get(site, KernelTrial())
    assert call is not None
    if veto := trial.veto:
        return veto.decline(fusion.norm.subjects)
    spec = replace(call.op.spec, schedule=trial.schedule)
    detail = "into a kernel" + (f", with {taken}" if (taken := _neighbours_in(spec)) else "")
    if trial.speedup is not None:
        detail += f", at {trial.ratio}"
    return Plan(
        fusion.nodes, (replace(call, op=ops.Kernel(spec, site)),), call.subjects, Outcome.FUSED, detail
    )


_OPERAND_WORDS = {
    **dict.fromkeys(("pre_bias", "offset"), "a bias"),
    **dict.fromkeys(("scale", "shift"), "modulation"),
    "residual": "a residual",
    "gate": "a gate",
    "factor": "a scale",
}


def _neighbours_in(spec: KernelSpec) -> str:
    words = []
    for tree in map(expression.parse, (spec.before, *spec.after)):
        arithmetic = (name for name, function in expression.uses(tree) if function in expression.SYMBOLS)
        found = [_OPERAND_WORDS[stem(name)] for name in arithmetic if stem(name) in _OPERAND_WORDS]
        found += [name for name in expression.functions(tree) if name not in expression.SYMBOLS]
        words += found or ["arithmetic"] * isinstance(tree, expression.Application)
    *others, last = list(dict.fromkeys(words)) or [""]
    return f"{', '.join(others)} and {last}" if others else last


def _use_standard_operator(node: Node, target: Target) -> Answer:
    if node.origin is not None or _is_already_standard(node):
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
    """True if the norm is already a native operator, plus only the steps that `legalize` would add again."""
    adds_bias = norm.op.statistic != "variance" and norm.bias
    steps = (
        adds_bias,
        norm.scale,
        norm.shift,
        norm.x.dtype != norm.y.dtype,
    )
    native = any(isinstance(part.op, ops.Norm) for part in norm.parts)
    return native and len(norm.parts) <= 1 + sum(map(bool, steps))
