"""The nodes that stay float32 whatever their values are.

Layers are converted, and so does all that follows from them. What comes before any layer is raw input,
positions or masks, which 11 bits would spoil and which cost next to nothing.
"""

from collections.abc import Callable, Container, Iterable, Iterator

from normfuse.passes.ir import ops
from normfuse.passes.ir.graph import Node, Value, ancestry
from normfuse.passes.precision import sensitive
from normfuse.passes.precision.laws import Laws, is_lookup, is_matmul, is_move, is_norm, is_sum
from normfuse.passes.precision.masks import Masks
from normfuse.passes.remarks import Float32Reason

_LONGEST_FORMULA = 5
_LARGEST_EPSILON = 2.0**-13


def norm_parts(nodes: Iterable[Node]) -> set[Node]:
    """The primitive nodes of the recognized norms among `nodes`, up to where the norm's weight applies."""
    found: set[Node] = set()
    for view in nodes:
        if isinstance(view.op, ops.ResponseNorm):
            found.update(view.parts[:-1])  # The last one multiplies by a ratio of two statistics.
        elif isinstance(view.op, ops.Norm) and not any(map(is_norm, view.parts)):
            found.update(_up_to_quotient(view))
    return found


def _up_to_quotient(norm: Node) -> list[Node]:
    producers = {value: part for part in norm.parts for value in part.outputs}
    joins = [part for part in norm.parts if sum(not value.is_constant for value in part.operands) > 1]
    return ancestry(joins, lambda part: [producers[value] for value in part.operands if value in producers])


def kept_in_float32(
    laws: Laws, masks: Masks, in_norms: Container[Node], peak: Callable[[Value], float] | None
) -> dict[Node, Float32Reason]:
    in_float32: dict[Node, Float32Reason] = {}
    activations: set[Value] = set()
    for node in laws.nodes:
        law = laws[node]
        if node in in_norms or _is_layer(node) or not activations.isdisjoint(law.operands):
            activations.update(law.outputs)
            if reason := Float32Reason.STATISTICS if node in in_norms else laws.obstacles.get(node):
                in_float32[node] = reason
        if activations.isdisjoint((*law.operands, *law.outputs)) or masks.is_made_by(node):
            in_float32[node] = Float32Reason.PREPARATION
    preparing = {node for node, reason in in_float32.items() if reason is Float32Reason.PREPARATION}
    for node in masks.exposed(preparing):
        in_float32.setdefault(node, Float32Reason.MASK)
    for node in laws.nodes:
        if _extends_input(laws, node):
            in_float32.setdefault(node, Float32Reason.INTERFACE)
        # A token count is preparation, but its epsilon must stay float32 up to the division by it.
        if node not in in_float32 or (node in preparing and epsilon_of(laws, node)):
            for each in around_epsilon_or_root(laws, node):
                in_float32.setdefault(each, Float32Reason.STATISTICS)
    in_float32 = _sensitive(laws, peak) | in_float32
    for node in reversed(laws.nodes):
        if in_float32.get(node) is Float32Reason.PREPARATION and _moves_weight(laws, node, in_float32):
            del in_float32[node]
    return in_float32


def left_to_a_cast(
    laws: Laws, masks: Masks, peak: Callable[[Value], float] | None
) -> dict[Node, Float32Reason]:
    """The nodes that need not fit float16 when another tool converts the model, each with its reason.

    Such tools handle masks themselves, and do not convert subgraphs.
    """
    bodies = (node for node in laws.nodes if isinstance(node.op, ops.Body))
    making_masks = filter(masks.is_made_by, laws.nodes)
    in_float32 = dict.fromkeys(making_masks, Float32Reason.PREPARATION) | dict.fromkeys(
        bodies, Float32Reason.BODY
    )
    return _sensitive(laws, peak) | in_float32


def _sensitive(laws: Laws, peak: Callable[[Value], float] | None) -> dict[Node, Float32Reason]:
    found = dict.fromkeys(sensitive.behind_sizes(laws), Float32Reason.SIZE)
    found |= dict.fromkeys(sensitive.positions(laws, peak), Float32Reason.POSITION)
    found |= dict.fromkeys(sensitive.unbounded_sums(laws), Float32Reason.SUM)
    return {node: found[node] for node in laws.nodes if node in found}


def epsilon_of(laws: Laws, node: Node) -> float | None:
    """The tiny constant that a sum or a clamp uses to keep a divisor from zero, or None."""
    is_floor = isinstance(node.op, ops.Function) and node.op.name in ("at_least", "clip")
    numbers = (value.scalar() for value in laws[node].operands) if is_floor or is_sum(node) else ()
    return next((number for number in numbers if number and 0 < number < _LARGEST_EPSILON), None)


def _is_layer(node: Node) -> bool:
    if is_lookup(node):  # A vector is a table of settings, such as a noise schedule.
        return len(node.x.shape or ()) > 1
    return is_matmul(node) or is_norm(node) or isinstance(node.op, ops.Body)


def _extends_input(laws: Laws, node: Node) -> bool:
    """Whether a node appends to a cache. Converting it would cast the whole cache twice in every call."""
    law, graph = laws[node], laws.graph
    reads_input = any(graph.producer(value) is None for value in law.run_time_operands)
    return is_move(node) and reads_input and not graph.outputs.isdisjoint(law.results)


def around_epsilon_or_root(laws: Laws, node: Node) -> Iterator[Node]:
    """The nodes around an epsilon or a square root, from the statistic to the division by it.

    The formula need not be a recognized norm.
    """
    has_epsilon = epsilon_of(laws, node) is not None
    if not has_epsilon and [abs(power) for power in laws[node].powers] != [0.5]:
        return
    before = _back_to_statistic(laws, node)
    after = [node] if before or has_epsilon else []
    yield from (*before, *after)
    for _ in range(_LONGEST_FORMULA):
        readers = (reader for each in after for value in laws[each].results for reader in laws.readers[value])
        after = [reader for reader in dict.fromkeys(readers) if not _is_layer(reader)]
        yield from after
        after = [each for each in after if len(laws[each].run_time_operands) == 1 and laws[each].factors]


def _back_to_statistic(laws: Laws, step: Node) -> list[Node]:
    steps, count = list[Node](), 0
    while len(steps) < _LONGEST_FORMULA and len(laws[step].run_time_operands) == 1:
        (value,) = laws[step].run_time_operands
        if (producer := laws.graph.producer(value)) is None or _is_layer(producer):
            break
        steps.append(step := producer)
        if (isinstance(step.op, ops.Reduce) and not is_move(step)) or sum(laws[step].powers) == 2:
            count = len(steps)
    return steps[:count]


def _moves_weight(laws: Laws, node: Node, in_float32: Container[Node]) -> bool:
    """Whether a node cuts, repeats or dequantizes a constant for 16-bit readers, as for a class token."""
    law, graph = laws[node], laws.graph
    is_plain = is_move(node) or isinstance(node.op, ops.Dequantize)
    if not is_plain or node in laws.obstacles or law.run_time_operands:
        return False
    readers = (reader for value in law.results for reader in laws.readers[value])
    is_read = all(laws.readers[value] and value not in graph.outputs for value in law.results)
    return bool(law.operands) and is_read and not any(reader in in_float32 for reader in readers)
