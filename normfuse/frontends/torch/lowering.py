"""From a flat functional graph to one that does a call's whole work, side effects included."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import fx

from normfuse.frontends.torch.aliasing import Aliases, counterpart
from normfuse.frontends.torch.flat import Flat, Weight
from normfuse.frontends.torch.functional import SCATTERS, written_in_place

aten = torch.ops.aten
_SCATTERED_VIEW = {scatter: view for view, scatter in SCATTERS.items()}


def lower(flat: Flat, rewritten: fx.GraphModule) -> tuple[fx.Graph, dict[str, Weight | fx.GraphModule]]:
    """A graph from the arguments to the results, and what each of its `get_attr` nodes reads."""
    graph = copy_graph(rewritten.graph)
    separate_outputs(graph, flat.graph.graph)
    placeholders = graph.find_nodes(op="placeholder")
    outputs = list(results(graph))
    count = len(outputs) - len(flat.updates)
    updates = {placeholders[index]: value for index, value in zip(flat.updates, outputs[count:], strict=True)}
    work_in_place(graph, written_in_place(flat.graph.graph), updates)
    _write_back(graph, list(updates))
    _follow_device(graph)

    attributes = flat.attributes_of(rewritten)
    for node, weight in zip(reversed(placeholders), reversed(flat.state), strict=False):
        attributes[node.name] = weight.copy()
        with graph.inserting_before(placeholders[-1].next):
            node.replace_all_uses_with(graph.create_node("get_attr", node.name))
    for node in placeholders[len(placeholders) - len(flat.state) :]:
        graph.erase_node(node)
    return graph, attributes


def copy_graph(source: fx.Graph) -> fx.Graph:
    graph = fx.Graph()
    graph.output(tuple(graph.graph_copy(source, {})))  # type: ignore[arg-type]
    for node in graph.find_nodes(op="get_attr"):
        if not node.users:
            graph.erase_node(node)
    return graph


def results(graph: fx.Graph) -> Any:
    return graph.output_node().args[0]


def separate_outputs(graph: fx.Graph, original: fx.Graph) -> None:
    """With a norm gone, a result may be an input, a weight or another result. It needs its own memory."""
    outputs = list(results(graph))
    with graph.inserting_before(graph.output_node()):
        for index in _shared_outputs(graph) - _shared_outputs(original):
            outputs[index] = graph.call_function(aten.clone.default, (outputs[index],))
    graph.output_node().args = (tuple(outputs),)


def _shared_outputs(graph: fx.Graph) -> set[int]:
    aliases, seen, shared = Aliases(graph), set[fx.Node](), set()
    for index, value in enumerate(results(graph)):
        if isinstance(value, fx.Node):
            if not aliases.is_temporary(value) or not seen.isdisjoint(aliases.owners[value]):
                shared.add(index)
            seen |= aliases.owners[value]
    return shared


def work_in_place(graph: fx.Graph, written: Mapping[str, str], updates: Mapping[fx.Node, fx.Node]) -> None:
    """Overwrites a value that is dead anyway, where the model did: functional operators allocate and copy."""
    aliases = Aliases(graph)

    def may_overwrite(node: fx.Node) -> bool:
        value: Any = node.args[0]
        ours = aliases.is_temporary(value) or updates.get(value) is node
        others = [source for source in node.all_input_nodes if source is not value]
        return ours and aliases.dies_at(value, node) and not any(aliases.overlap(value, o) for o in others)

    scatters = [node for node in graph.nodes if node.target in _SCATTERED_VIEW and may_overwrite(node)]
    for node in graph.nodes:
        # After a rewrite, another first operand may be the smaller one of a broadcast.
        same_shape = node.name in written and (
            len(node.all_input_nodes) == 1 or written[node.name] == getattr(node.args[0], "name", None)
        )
        if same_shape and (mutating := counterpart(node.target)) and may_overwrite(node):
            node.target = mutating
    for node in reversed(scatters):
        _scatter_in_place(node, aliases)


def _scatter_in_place(scatter: Any, aliases: Aliases) -> None:
    """`base[index] = value` again: the functional form copies all of `base` for each level of the index."""
    graph = scatter.graph
    base = scatter.args[0]
    destination, value, spent = base, scatter, []
    with graph.inserting_before(scatter):
        while True:
            parent, inner, *where = value.args
            view = _SCATTERED_VIEW[value.target]
            destination, value = graph.call_function(view, (destination, *where)), inner
            old = value.args[0] if value.target in (*_SCATTERED_VIEW, aten.copy.default) else None
            replaces_view = old is not None and old.target is view and old.args == (parent, *where)
            if not replaces_view or len(value.users) > 1 or aliases.overlap(base, value.args[1]):
                break
            spent.append(value)
            if value.target is aten.copy.default:
                value = value.args[1]
                break
        graph.call_function(aten.copy_.default, (destination, value))
    scatter.replace_all_uses_with(base)
    for node in (scatter, *spent):
        graph.erase_node(node)


def _write_back(graph: fx.Graph, changed: list[fx.Node]) -> None:
    outputs = list(results(graph))
    count = len(outputs) - len(changed)
    with graph.inserting_before(graph.output_node()):
        for placeholder, value in zip(changed, outputs[count:], strict=True):
            graph.call_function(aten.copy_.default, (placeholder, value))
            outputs = [placeholder if output is value else output for output in outputs]
    graph.output_node().args = (tuple(outputs[:count]),)


def _follow_device(graph: fx.Graph) -> None:
    """Export writes down the example's device. Read it at run time instead, from a tensor that was on it."""
    holders: dict[torch.device, fx.Node] = {}
    for node in graph.nodes:
        if node.op in ("get_attr", "placeholder") and isinstance(value := node.meta.get("val"), torch.Tensor):
            holders.setdefault(value.device, node)
        for device in (a for a in (*node.args, *node.kwargs.values()) if isinstance(a, torch.device)):
            if device in holders:
                with graph.inserting_before(node):
                    substitute(node, device, graph.call_function(getattr, (holders[device], "device")))


def substitute(node: fx.Node, old: Any, new: Any) -> None:
    """Replaces a device or a dtype among a node's arguments."""
    node.args, node.kwargs = fx.node.map_aggregate(
        (node.args, node.kwargs), lambda a: new if type(a) is type(old) and a == old else a
    )
