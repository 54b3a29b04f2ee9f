"""Where two versions of a graph differ, as regions that can be checked on their own."""

from collections import ChainMap
from collections.abc import Container, Iterable, Mapping, Sequence
from dataclasses import dataclass

from normfuse.passes.committer import Rewrite
from normfuse.passes.ir import ops
from normfuse.passes.ir.graph import Node, Value, ancestry

# The recognizer sees through these ops, so a rewrite may read their input where the model read their output.
_TRANSPARENT = (ops.Reshape, ops.Cast, ops.Transpose, ops.Expand, ops.Product)
# A norm of x - mean(x) is a norm of x, so the new graph may not read the model's value at all.
_CENTRING = (*_TRANSPARENT, ops.Sum, ops.Reduce)
_MOST_STEPS = 8


@dataclass(frozen=True)
class Port:
    """A value that has the same name and meaning before and after the passes."""

    name: str
    dtype: str | None
    shape: tuple[int | str, ...] | None
    """The sizes, where equal strings are equal dynamic sizes. None means that the rank is unknown."""


@dataclass(frozen=True)
class Region:
    """A rewritten subgraph.

    Both versions compute `outputs` from `inputs` and constants alone, and should agree.
    """

    inputs: tuple[Port, ...]
    outputs: tuple[Port, ...]
    rewrites: tuple[str, ...]
    """The keys of the rewrites that made the difference."""


def changed_regions(
    before: Sequence[Node], after: Sequence[Node], made_by: Mapping[Node, Rewrite]
) -> list[Region]:
    """Group the changed nodes into regions, which are connected by values that only one graph has."""
    old, new = set(before), set(after)
    changed = [node for node in before if node not in new] + [node for node in after if node not in old]
    made_before, made_after = (
        {value for node in nodes for value in node.outputs} for nodes in (before, after)
    )
    inner = made_before ^ made_after
    kept = {value: node for node in before if node in new for value in node.outputs}
    touching: dict[Value, list[Node]] = {}
    for node in changed:
        for value in _links(node, inner):
            touching.setdefault(value, []).append(node)

    def neighbours(node: Node) -> Iterable[Node]:
        return [other for value in _links(node, inner) for other in touching.pop(value, ())]

    regions, seen = [], set[Node]()
    for start in changed:
        if start not in seen and start not in old:
            members = ancestry([start], neighbours)
            seen.update(members)
            regions.append(_region(members, old, inner, kept, made_by))
    return regions


def _links(node: Node, inner: set[Value]) -> list[Value]:
    """The values that connect a node to its region. Constants are left out, as many regions may share one."""
    return [*node.outputs, *(value for value in node.operands if value in inner and not value.is_constant)]


def _region(
    members: list[Node],
    old: set[Node],
    inner: set[Value],
    kept: Mapping[Value, Node],
    made_by: Mapping[Node, Rewrite],
) -> Region:
    outputs = {value: None for node in members for value in node.outputs if value not in inner}
    read = (value for node in members for value in node.operands if not value.is_constant)
    inputs = {value: None for value in read if value not in inner and value not in outputs}
    still_read = {value for node in members if node not in old for value in node.operands}
    for value in list(inputs):
        kinds = _TRANSPARENT if value in still_read else _CENTRING
        if steps := _derivation(value, ChainMap(inputs, outputs), kept, kinds):
            del inputs[value]
            inputs.update((size, None) for step in steps for size in step.operands if _is_size(size))
    last = [made_by[node] for node in members if node in made_by]
    keys = dict.fromkeys(rewrite.key for rewrite in ancestry(last, lambda rewrite: rewrite.builds_on))
    return Region(tuple(map(_port, inputs)), tuple(map(_port, outputs)), tuple(keys))


def _derivation(
    value: Value, ports: Container[Value], kept: Mapping[Value, Node], kinds: tuple[type[ops.Op], ...]
) -> list[Node]:
    """The unchanged nodes that compute `value` from one other port, if any.

    Such a value cannot be given random test inputs independently of that port.
    """
    steps, pending, reached = list[Node](), [value], set[Value]()
    while pending:
        step = kept.get(pending.pop())
        if step is None or not isinstance(step.op, kinds) or len(steps) == _MOST_STEPS:
            return []
        steps.append(step)
        sources = dict.fromkeys(each for each in step.operands if not each.is_constant and not _is_size(each))
        reached.update(source for source in sources if source in ports)
        pending += (source for source in sources if source not in ports)
    return steps if len(reached) == 1 else []


def _is_size(value: Value) -> bool:
    return not value.is_constant and not value.is_float


def _port(value: Value) -> Port:
    shape = None if value.shape is None else tuple(d if isinstance(d, int) else str(d) for d in value.shape)
    return Port(value.name, value.dtype, shape)
