"""Cutting an ATen graph at its side effects into the functional pieces that the passes read, and back."""

import operator
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from itertools import groupby
from typing import Any

import torch
from torch import Tensor, fx, nn

from normfuse import torch_internals
from normfuse.frontends.torch import functional
from normfuse.frontends.torch.aliasing import Aliases, counterpart
from normfuse.frontends.torch.lowering import (
    copy_graph,
    results,
    reuse_memory,
    separate_outputs,
    work_in_place,
)
from normfuse.frontends.torch.strides import Order, restore_strides
from normfuse.modules.aten import ENTER_AUTOCAST, EXIT_AUTOCAST, SET_GRAD, name_of

aten = torch.ops.aten
_SOURCES = ("placeholder", "get_attr")
_WIDENED = (aten.layer_norm.default, aten.group_norm.default, aten.rms_norm.default)
_BY_AUTOCAST = "normfuse.by_autocast"


@dataclass(frozen=True)
class Piece:
    """Consecutive nodes that change nothing which outlives them."""

    nodes: list[fx.Node]
    inputs: list[fx.Node]
    outputs: list[fx.Node]
    pure: Mapping[fx.Node, Any]
    """The functional operator for each node that overwrites a value which nothing else reads."""
    under_autocast: bool

    def flat(self, weights: Mapping[fx.Node, tuple[str, Tensor]]) -> fx.GraphModule:
        """The piece as a functional graph. `weights` become buffers, and other inputs placeholders."""
        graph, root, copies = fx.Graph(), nn.Module(), dict[fx.Node, fx.Node]()
        for node in sorted(self.inputs, key=weights.__contains__):
            if node in weights:
                name, tensor = weights[node]
                root.register_buffer(name, tensor)
                copies[node] = graph.create_node("get_attr", name, name=node.name)
            else:
                copies[node] = graph.create_node("placeholder", node.name, name=node.name)
            copies[node].meta["val"] = node.meta.get("val")
        for node in self.nodes:
            copies[node] = graph.node_copy(node, copies.__getitem__)
            copies[node].target = self.pure.get(node, node.target)
            if self.under_autocast:
                _show_autocast(copies[node])
        graph.output(tuple(copies[node] for node in self.outputs))
        graph.eliminate_dead_code()
        return fx.GraphModule(root, graph)

    def lowered(
        self, before: fx.GraphModule, after: fx.GraphModule, orders: Mapping[str, Order], *, is_exported: bool
    ) -> fx.Graph:
        """Gives `after`, a rewrite of the flat graph, the in-place writes, aliasing and strides of the piece.

        `orders` corrects the layouts of fake tensors, as for `restore_strides`.
        """
        graph = copy_graph(after.graph)
        for cast in [node for node in graph.nodes if _BY_AUTOCAST in node.meta]:
            cast.replace_all_uses_with(cast.all_input_nodes[0])
            graph.erase_node(cast)
        separate_outputs(graph, before.graph)
        written = {node.name: node.all_input_nodes[0].name for node in self.nodes if node in self.pure}
        work_in_place(graph, written)
        if not is_exported:
            reuse_memory(graph)
        # An exported program promises no layout of its results.
        is_last = all(user.op == "output" for node in self.outputs for user in node.users)
        restore_strides(graph, orders, of_outputs=not (is_exported and is_last))
        return graph


def cut(graph: fx.Graph, under_autocast: bool) -> list[Piece]:
    """Splits a graph into pieces at its side effects. `under_autocast` is the state at its start."""
    pure = _local_writes(graph)
    pieces, autocasts = [], [under_autocast]
    body = (node for node in graph.nodes if node.op not in (*_SOURCES, "output"))
    for has_effect, run in groupby(body, lambda node: node not in pure and _has_effect(node)):
        nodes = list(run)
        if has_effect:
            for node in nodes:
                if name_of(node) == ENTER_AUTOCAST:
                    autocasts.append(autocasts[-1] or bool(node.args[2]))
                elif name_of(node) == EXIT_AUTOCAST:
                    autocasts.pop()
            continue
        inside = set(nodes)
        inputs = sorted({source for node in nodes for source in node.all_input_nodes} - inside)
        if outputs := [node for node in nodes if not inside.issuperset(node.users)]:
            pieces.append(Piece(nodes, inputs, outputs, pure, autocasts[-1]))
    return pieces


def overwritten(graph: fx.Graph) -> set[fx.Node]:
    """The nodes whose memory the graph may write to."""
    aliases, written = Aliases(graph), set[fx.Node]()
    for node in graph.nodes:
        if functional.updates_statistics(node) or _is_higher_order(node):
            written.update(node.all_input_nodes)
        elif (schema := torch_internals.schema(node.target)) and schema.is_mutable:
            named = functional.arguments(node)
            targets = [named[a.name] for a in schema.arguments if a.alias_info and a.alias_info.is_write]
            fx.map_arg(targets, written.add)
    return {owner for node in written for owner in aliases.owners[node]}


def splice(
    piece: Piece,
    lowered: fx.Graph,
    nodes: dict[fx.Node, fx.Node],
    attribute: Callable[[fx.Node], fx.Node],
) -> None:
    """Puts `lowered` in the piece's place, in a graph where `nodes` has the counterpart of each node.

    `attribute` gives that graph's node for a `get_attr` of `lowered`.
    """
    graph = nodes[piece.nodes[0]].graph
    sources = {node.name: nodes[node] for node in piece.inputs}
    copies = {node: sources[node.name] for node in lowered.find_nodes(op="placeholder")}
    with graph.inserting_before(nodes[piece.nodes[-1]]):
        copies |= {node: attribute(node) for node in lowered.find_nodes(op="get_attr")}
        graph.graph_copy(lowered, copies)
    replaced = [nodes[node] for node in piece.nodes]
    for node, result in zip(piece.outputs, results(lowered), strict=True):
        nodes[node].replace_all_uses_with(copies[result])
        nodes[node] = copies[result]
    for node in reversed(replaced):
        graph.erase_node(node)


def _show_autocast(norm: Any) -> None:
    """Inserts the upcast that CUDA autocast applies to a norm's input, so that the passes can see it."""
    if norm.target not in _WIDENED:
        return
    x, y = norm.args[0], norm.meta["val"]
    if y.is_cuda and x.meta["val"].dtype != y.dtype:
        with norm.graph.inserting_before(norm):
            cast = norm.graph.call_function(aten.to.dtype, (x, y.dtype))
        cast.meta = norm.meta | {_BY_AUTOCAST: True}
        norm.update_arg(0, cast)


def _is_higher_order(node: fx.Node) -> bool:
    return isinstance(node.target, torch_internals.HigherOrderOperator)


def _has_effect(node: fx.Node) -> bool:
    if node.target is operator.getitem:
        return _has_effect(node.all_input_nodes[0])
    if schema := torch_internals.schema(node.target):
        return schema.is_mutable or functional.updates_statistics(node)
    is_size = isinstance(node.meta.get("val"), torch.SymInt | torch.SymFloat | torch.SymBool | int | float)
    return not is_size or name_of(node) == SET_GRAD


def _local_writes(graph: fx.Graph) -> dict[fx.Node, Any]:
    originals = {node: node.target for node in graph.nodes if _is_elementwise_write(node)}
    pure = {node: counterpart(target) for node, target in originals.items()}
    while True:
        for node, target in originals.items():
            node.target = pure.get(node) or target
        aliases = Aliases(graph)
        values: dict[fx.Node, Any] = {node: node.args[0] for node in pure}
        seen = [n for n, v in values.items() if not (aliases.is_temporary(v) and aliases.dies_at(v, n))]
        if not seen:
            break
        for node in seen:  # Its result is its argument again, which may expose other writes.
            del pure[node]
    for node, target in originals.items():
        node.target = target
    return pure


def _is_elementwise_write(node: Any) -> bool:
    schema = torch_internals.schema(node.target)
    if not schema or not schema.is_mutable or counterpart(node.target) is None:
        return False
    if {torch.Tag.inplace_view, torch.Tag.nondeterministic_seeded}.intersection(node.target.tags):
        return False
    result = node.meta.get("val")
    if (
        not isinstance(result, Tensor)
        or not result.is_floating_point()
        or functional.updates_statistics(node)
    ):
        return False
    # `half.add_(float)` stays half, and `add` does not.
    operands = (source.meta.get("val") for source in node.all_input_nodes)
    return all(v.dtype == result.dtype for v in operands if isinstance(v, Tensor) and v.is_floating_point())
