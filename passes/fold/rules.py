"""The rules of the fold pass."""

from contextlib import suppress
from dataclasses import replace

import numpy as np

from normfuse.passes.fold.absorbing import ABSORBERS, rewritten_affine
from normfuse.passes.fold.search import FoldSearch
from normfuse.passes.fold.sharing import copy_notes
from normfuse.passes.ir import norms, ops
from normfuse.passes.ir.graph import Graph, Node, Subject, Value
from normfuse.passes.ir.maps import ChannelMap
from normfuse.passes.ir.shapes import elements
from normfuse.passes.notes import Note, Topic
from normfuse.passes.operators import can_write, cost, has_operator, weight_cost
from normfuse.passes.plans import Answer, Decline, Plan, Veto
from normfuse.passes.recognize.affines import is_input, norm_behind
from normfuse.passes.recognize.look_alikes import takes_root
from normfuse.passes.recognize.surroundings import is_plain_norm
from normfuse.passes.remarks import Outcome, Reason
from normfuse.passes.rounding import BITS, check_inverse, check_mean, rounded
from normfuse.passes.target import Target


def fold_affine(graph: Graph, node: Node[ops.Affine], target: Target, reach: int) -> Answer:
    """Fold an affine backward if possible, else forward. One that has to stay is simplified."""
    if node.y.is_constant or not graph.is_used(node.y):
        return None
    if not node.subjects and (norm := norm_behind(graph, node.x)):
        return _fold_detached_weight(graph, node, norm, target, reach)
    if (subjects := node.subjects or _arithmetic_subjects(graph, node, node.op.map)) is None:
        return None
    affine, whole, rest = _between_casts(graph, node)
    vetoes = []
    for backward in (True,) if rest else (True, False):
        try:
            plan = _absorb(graph, affine, whole, target, reach, backward=backward, may_copy=_is_norm(node))
        except Veto as veto:
            vetoes.append(veto)
        else:
            plan = replace(plan, added=(*plan.added, *rest))
            return (
                replace(plan, subjects=subjects, outcome=Outcome.FOLDED)
                if subjects
                else _with_weight_notes(plan)
            )
    decline = _explain(node, vetoes[0], vetoes[-1])
    return _simplify(graph, node, subjects, decline, target, reach) or decline


def _between_casts(graph: Graph, node: Node) -> tuple[Node, tuple[Node, ...], tuple[Node, ...]]:
    """Look through casts around an affine: downcast(A(upcast(x))) = A(x).

    Returns the affine to fold, the nodes that it replaces, and any nodes to add. The neighbouring layers
    compute in the lower precision, so the limits of that precision apply.
    """
    upcast, reader = graph.private_producer(node.x), graph.sole_reader(node.y)
    downcast = graph.sole_reader(reader.y) if reader and reader.op == ops.Function("relu") else reader
    if not (upcast and downcast and isinstance(upcast.op, ops.Cast) and isinstance(downcast.op, ops.Cast)):
        return node, (node,), ()
    x = upcast.x
    if x.dtype != downcast.y.dtype or not x.is_float or BITS[str(x.dtype)] >= BITS[str(node.y.dtype)]:
        return node, (node,), ()
    if reader is None or reader is downcast:
        return replace(node, inputs=(x,), outputs=downcast.outputs), (upcast, node, downcast), ()
    # A ReLU commutes with rounding, so it can do without the casts too.
    y = x.fresh()
    relu = replace(reader, inputs=(y,), outputs=downcast.outputs, position=downcast.position)
    return replace(node, inputs=(x,), outputs=(y,)), (upcast, node, reader, downcast), (relu,)


def _is_norm(node: Node) -> bool:
    """Whether an affine is a norm, or has absorbed the scale of one."""
    if not isinstance(node.op, ops.Affine):
        return False
    return bool(node.subjects or (node.op.map.scales and node.op.map.axes and not node.parts))


def _fold_detached_weight(graph: Graph, node: Node, norm: Node, target: Target, reach: int) -> Answer:
    """Fold a norm's weight that a reshape or a cast separates from the norm."""
    # A runtime fuses a decomposed norm only if its whole pattern is there.
    if node.parts and norm.origin is None and not (isinstance(norm.op, ops.Norm) and can_write(norm, target)):
        return None
    transposed = sorted(map(str, norm.y.dims)) == sorted(map(str, node.x.dims))
    for backward in (True, False) if transposed else (False,):
        with suppress(Veto):
            plan = _absorb(graph, node, (node,), target, reach, backward=backward)
            return _with_weight_notes(
                replace(plan, subjects=norm.subjects, detail=f"its weight moved {plan.detail}")
            )
    return None


def _arithmetic_subjects(graph: Graph, node: Node, found: ChannelMap) -> tuple[Subject, ...] | None:
    """The subjects under which the fold of plain arithmetic is reported.

    A bias or a scalar factor has none, and gives an empty tuple. None means that it must not be folded.
    """
    constants = (value for part in node.parts for value in part.operands if value.is_constant)
    is_bookkeeping = found.is_identity and all(elements(value.shape) == 1 for value in constants)
    # Arithmetic after a square root belongs to a norm that we missed, and that the runtime may still fuse.
    if is_bookkeeping or takes_root(graph, node.x):
        return None
    if is_input(graph, node.x):
        return (Subject(node.position, node.name, "input scaling"),)
    # An untrained weight is the same in every channel, but is still stored for each.
    products = (part for part in node.parts if isinstance(part.op, ops.Product | ops.MultiplyAdd))
    has_weights = any(v.is_constant and elements(v.shape) != 1 for part in products for v in part.operands)
    if has_weights or (found.scales and found.axes):
        return (Subject(node.position, node.name, "scale"),)
    neighbours = graph.producer(node.x), graph.sole_reader(node.y)
    beside_layer = any(neighbour and isinstance(neighbour.op, ops.Linear) for neighbour in neighbours)
    return () if beside_layer or len(node.parts) > 1 or found.axes or found.scales == found.shifts else None


def _absorb(
    graph: Graph,
    affine: Node[ops.Affine],
    whole: tuple[Node, ...],
    target: Target,
    reach: int,
    *,
    backward: bool,
    may_copy: bool = False,
) -> Plan:
    """Plan to remove `whole`, the nodes that compute `affine`, and to fold `affine` into its neighbours."""
    search = FoldSearch(graph, affine, backward=backward, whole=whole, reach=reach)
    changes = search.plan(target)
    check_mean(affine, already_rounded=backward)
    # Trading a scale for a new bias pays, because a bias is cheaper. Trading one bias for another does not.
    saved = cost(affine, target) + sum(cost(old, target) - cost(new, target) for old, new in changes.items())
    if saved < 0 or (saved == 0 and not affine.op.map.scales):
        raise Veto(
            Reason.SLOWER, None, "the layers that could absorb it would each need an operator for a bias"
        )
    return _plan(search, whole, changes, may_copy=may_copy)


def _plan(search: FoldSearch, whole: tuple[Node, ...], changes: dict[Node, Node], *, may_copy: bool) -> Plan:
    copies = (
        n for old, new in changes.items() for n in copy_notes(search.graph, old, new, may_copy=may_copy)
    )
    plan = Plan((*whole, *changes), (*changes.values(),), notes=(*search.notes, *copies))
    return replace(plan, detail=f"into {', '.join(_changed_layers(plan)) or 'constants'}")


def _changed_layers(plan: Plan) -> list[str]:
    """The names of the layers whose constants a plan changes, and of other nodes that get a new constant."""
    known = {value for node in plan.removed for value in node.operands}
    return list(
        {
            node.name: None
            for node in plan.added
            if isinstance(node.op, ABSORBERS) or any(v.is_constant and v not in known for v in node.operands)
        }
    )


def _with_weight_notes(plan: Plan) -> Plan:
    """Add a note for each layer whose weights `plan` changes, as no folded norm will report them."""
    return replace(plan, notes=(*plan.notes, *(Note(Topic.CHANGED, name) for name in _changed_layers(plan))))


def _explain(node: Node, backward: Veto, forward: Veto) -> Decline:
    """A decline that describes both directions' obstacles, with the reason of the more specific one."""
    vague = (Reason.NO_ABSORBER, Reason.NONLINEAR, Reason.READ_ELSEWHERE)
    rank = {reason: index for index, reason in enumerate(vague)}
    closer = max(backward, forward, key=lambda veto: rank.get(veto.reason, len(vague)))
    same = backward.detail == forward.detail
    detail = backward.detail if same else f"backward, {backward.detail}; forward, {forward.detail}"
    return Decline(node.subjects, closer.reason, detail, closer.blocker)


def _simplify(
    graph: Graph,
    node: Node[ops.Affine],
    subjects: tuple[Subject, ...],
    why: Decline,
    target: Target,
    reach: int,
) -> Plan | None:
    """Make one operator of an affine chain that stays: a shift if its scale folds, else one affine."""
    if cost(node, target) < 2:
        return None
    whole = node.op.map
    for backward in (False, True) if whole.scales else ():
        with suppress(Veto):
            scale, shift = _separated(node, whole, scale_first=backward)
            search = FoldSearch(graph, scale, backward=backward, whole=(node,), reach=reach)
            changes = search.plan(target)
            # The shift may fold later on its own, when the check of the inverse would no longer see the
            # scale.
            if backward and not all(each.is_identity for each in search.deferred.values()):
                check_inverse(whole.inverse, node)
            if sum(cost(new, target) - cost(old, target) for old, new in changes.items()) <= 0:
                plan = _with_weight_notes(_plan(search, (node,), changes, may_copy=True))
                added, detail = (
                    (replace(shift, subjects=subjects), *plan.added),
                    f"its scale moved {plan.detail}",
                )
                return replace(plan, added=added, subjects=subjects, detail=detail, otherwise=why)
    try:
        single = rewritten_affine(node, node.op)
    except Veto:
        return None
    if cost(single, target) >= cost(node, target) or not (node.subjects or whole.axes):
        return None
    return Plan(
        (node,), (replace(single, subjects=subjects),), subjects, None, "collapsed into fewer operators", why
    )


def _separated(node: Node, whole: ChannelMap, *, scale_first: bool) -> tuple[Node, Node]:
    """Split an affine into a scaling node and a shifting node, as s * x + t or as s * (x + t / s)."""
    check_mean(node, already_rounded=True)
    offset = whole.shift if scale_first else whole.shift / whole.scale
    shift = rewritten_affine(node, ops.Affine(ChannelMap.of(1.0, offset)))
    scale, between = replace(node, op=ops.Affine(whole.without_shift())), (node.x.fresh(),)
    if scale_first:
        return replace(scale, outputs=between), replace(shift, inputs=between)
    return replace(scale, inputs=between), replace(shift, outputs=between)


def fold_norm_affine(graph: Graph, node: Node[ops.Norm], target: Target, reach: int) -> Answer:
    """W (g * n + b) = (W g) n + W b, where only layers read a norm and that saves it an operator."""
    if not is_plain_norm(node) or (own := norms.affine_of(node)) is None or own.is_identity:
        return None
    bare = replace(node.with_operands(weight=None, bias=None), outputs=(node.y.fresh(),), parts=())
    bare = replace(bare, op=replace(node.op, along=(), rounds_before_weight=False))
    if not has_operator(bare, target) or not _weight_costs(node, target):
        return None
    affine = Node(ops.Affine(own, own), bare.outputs, node.outputs, node.name, node.position, parts=(node,))
    try:
        plan = _absorb(graph, affine, (node,), target, reach, backward=False)
    except Veto:
        return None
    # Another affine may absorb only a bias that would be an operator of its own.
    unfit = (ops.Norm, ops.Sum) if cost(node, target) else (ops.Norm, ops.Sum, ops.Affine)
    changes = zip(plan.removed[1:], plan.added, strict=True)
    if any(cost(new, target) > cost(old, target) or isinstance(old.op, unfit) for old, new in changes):
        return None
    detail = f"its weight moved {plan.detail}"
    return replace(_with_weight_notes(plan), added=(bare, *plan.added), subjects=node.subjects, detail=detail)


def _weight_costs(norm: Node, target: Target) -> bool:
    """True if a norm's weight and bias take extra operators.

    Inside a kernel or a fused operator they are free.
    """
    if target.kernel_for(norm):
        return False
    stays_decomposed = norm.origin is None and not has_operator(norm, target)
    return stays_decomposed or cost(norm, target) + weight_cost(norm, target) > 0


def drop_cancelled_bias(graph: Graph, node: Node[ops.Norm], target: Target) -> Answer:
    """instance_norm(conv(x) + b) = instance_norm(conv(x)): the mean takes the bias away again."""
    if node.op.statistic != "variance" or norms.has_prologue(node):
        return None
    if node.y.is_constant or node.x in node.operands[1:]:
        return None
    layer = graph.private_producer(node.x)
    if layer is None or not isinstance(layer.op, ops.Conv) or not (bias := layer.bias):
        return None
    op, channels = node.op, len(node.x.dims) - len(layer.op.strides) - 1
    per_channel = channels not in op.axes or (channels == 1 and op.groups == elements(bias.shape))
    if not (per_channel and bias.is_constant and has_operator(replace(node, parts=()), target)):
        return None
    x = node.x.fresh()
    shapes = [reader for reader in graph.readers(node.x) if reader is not node]
    added = [replace(layer.with_operands(bias=None), outputs=(x,))]
    added += [replace(reader.with_input(node.x, x), parts=()) for reader in (node, *shapes)]
    detail = f"it cancels the bias of {layer.name}, which is gone"
    notes = (Note(Topic.CHANGED, layer.name),)
    return Plan((layer, node, *shapes), tuple(added), node.subjects, None, detail, notes=notes)


def drop_round_trip(graph: Graph, node: Node[ops.Dense]) -> Answer:
    """unflatten(flatten(W x)) = W x, where the reshapes were only there for a norm that is now in W."""
    if node.parts or all(value.origin for value in node.operands[1:]):
        return None
    there = graph.sole_reader(node.y)
    back = there and graph.sole_reader(there.y)
    if not (there and back and isinstance(there.op, ops.Reshape) and isinstance(back.op, ops.Reshape)):
        return None
    if node.y.shape is None or back.y.shape != node.y.shape:
        return None
    return Plan((node, there, back), (replace(node, outputs=back.outputs),))


def hoist_over_concat(graph: Graph, node: Node[ops.Concat]) -> Answer:
    """concat(A(a), A(b)) = A(concat(a, b)): ghost batch norm sends chunks of the batch through one norm."""
    if len(set(node.operands)) < max(2, len(node.operands)):
        return None
    copies = [copy for value in node.operands if (copy := graph.private_producer(value)) and _is_norm(copy)]
    maps = [copy.op.map for copy in copies if isinstance(copy.op, ops.Affine)]
    if len(maps) < len(node.operands) or maps[0].varies_along([node.op.axis]):
        return None
    first, *others = (rounded(np.stack([m.scale, m.shift]), node.y.dtype) for m in maps)
    if not all(np.array_equal(first, other) for other in others):
        return None
    chunks = tuple(copy.x for copy in copies)
    cuts = _unsplit(graph, chunks, node.op.axis)
    concat = [] if cuts else [replace(node, inputs=chunks, outputs=(node.y.fresh(),))]
    subjects = tuple(subject for copy in copies for subject in copy.subjects)
    whole = replace(
        copies[0], inputs=(cuts[0].x if cuts else concat[0].y,), outputs=node.outputs, position=node.position
    )
    try:
        whole = rewritten_affine(replace(whole, subjects=subjects), whole.op)
    except Veto:
        return None
    return Plan((*cuts, *copies, node), (*concat, whole), subjects, None, "its chunks became one")


def _unsplit(graph: Graph, chunks: tuple[Value, ...], axis: int) -> list[Node]:
    """The splits or slices that cut all of one tensor into exactly these chunks, in order.

    Empty if none do.
    """
    cuts = [cut for cut in dict.fromkeys(map(graph.private_producer, chunks)) if cut]
    splits = [cut.op for cut in cuts if isinstance(cut.op, ops.Split) and cut.op.axis == axis]
    if len(splits) < len(cuts) or tuple(value for cut in cuts for value in cut.outputs) != chunks:
        return []
    if len(splits) == 1 and splits[0].positions is None:
        return cuts
    taken = [position for split in splits for span in split.positions or () for position in span]
    whole = len({cut.x for cut in cuts}) == 1 and len(taken) == cuts[0].x.dims[axis]
    return cuts if whole and taken == list(range(len(taken))) else []
