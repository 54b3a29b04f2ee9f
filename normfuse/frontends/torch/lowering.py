"""Giving a rewritten functional graph the memory behaviour of the original."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import fx

from normfuse.frontends.torch.aliasing import Aliases, counterpart

aten = torch.ops.aten
_ELEMENTWISE = (
    *(aten.add.Tensor, aten.sub.Tensor, aten.mul.Tensor, aten.div.Tensor),
    *(aten.relu.default, aten.leaky_relu.default, aten.gelu.default, aten.silu.default, aten.tanh.default),
)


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
    """Clone each result that a removed norm has left as an alias of an input, a weight or another result."""
    outputs = list(results(graph))
    with graph.inserting_before(graph.output_node()):
        for index in _shared_outputs(graph) - _shared_outputs(original):
            outputs[index] = graph.call_function(aten.clone.default, (outputs[index],))
            outputs[index].meta = dict(results(original)[index].meta)
    graph.output_node().args = (tuple(outputs),)


def _shared_outputs(graph: fx.Graph) -> set[int]:
    aliases, seen, shared = Aliases(graph), set[fx.Node](), set()
    for index, value in enumerate(results(graph)):
        if isinstance(value, fx.Node):
            if not aliases.is_temporary(value) or not seen.isdisjoint(aliases.owners[value]):
                shared.add(index)
            seen |= aliases.owners[value]
    return shared


def work_in_place(graph: fx.Graph, written: Mapping[str, str]) -> None:
    """Restore the model's in-place operators where their operand is dead, to save an allocation.

    `written` has, by the name of each such node, the name of the value that it overwrote.
    """
    aliases = Aliases(graph)
    for node in graph.nodes:
        if node.name not in written or not (mutating := counterpart(node.target)):
            continue
        value = node.args[0]
        others = [source for source in node.all_input_nodes if source is not value]
        # After a rewrite, another first operand may be the smaller one of a broadcast.
        same_shape = not others or written[node.name] == value.name
        is_free = aliases.is_temporary(value) and aliases.dies_at(value, node)
        if same_shape and is_free and not any(aliases.overlap(value, other) for other in others):
            node.target = mutating


def reuse_memory(graph: fx.Graph) -> None:
    """Make an elementwise operator overwrite a dead operand, whose memory is still in the cache."""
    aliases = Aliases(graph)
    for node in graph.nodes:
        if node.target not in _ELEMENTWISE or not isinstance(value := node.args[0], fx.Node):
            continue
        # A view may hold an element twice.
        is_free = aliases.owners[value] == {value} and aliases.is_temporary(value)
        others = (source for source in node.all_input_nodes if source is not value)
        fits = _form(value) is not None and _form(value) == _form(node)
        if (
            fits
            and is_free
            and aliases.dies_at(value, node)
            and not any(aliases.overlap(value, o) for o in others)
        ):
            node.target = counterpart(node.target)


def _form(node: fx.Node) -> tuple[Any, ...] | None:
    """A tensor's type, device, sizes and strides.

    Sizes are text, since comparing symbols would specialize them.
    """
    value = node.meta.get("val")
    return (value.dtype, value.device, str(_sizes(value))) if isinstance(value, torch.Tensor) else None


def _sizes(example: torch.Tensor) -> Any:
    return example.shape, example.stride()
