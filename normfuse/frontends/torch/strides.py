"""Restoring eager's strides wherever a rewritten graph lets them be seen."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, fx

from normfuse import torch_internals
from normfuse.frontends.torch.aliasing import Aliases
from normfuse.frontends.torch.probing import node_draws

aten = torch.ops.aten
CHANNELS_LAST = {4: torch.channels_last, 5: torch.channels_last_3d}
"""The channels-last memory format for each rank."""
READ_MEMORY = (aten.as_strided.default, aten.view_as_complex.default, aten.view.dtype)
_ASSUME_A_LAYOUT = (
    *("as_strided", "sym_stride", "_reshape_alias", "resize"),
    *("native_group_norm", "_scaled_dot_product", "_flash_attention", "_efficient_attention"),
)
"""Name prefixes of operators that assume strides. Some are backends, whose public operators copy first."""
_MADE_UP_SIZE = 512
"""The stand-in for a data-dependent size.

It is large enough not to shrink to 1 in a model's strided layers.
"""

Order = tuple[int, ...]
"""A dense tensor's axes, from the outermost in memory to the innermost."""


def restore_strides(graph: fx.Graph, observed: Mapping[str, Order], *, of_outputs: bool = True) -> None:
    """Lays out each value that the caller or a stride-dependent operator sees as it was traced.

    `observed` has, by node name, the real order of the values whose fake tensors are wrong about it.
    """
    aliases = Aliases(graph)
    watchers = {node for node in graph.nodes if _depends_on_strides(node)}
    watchers |= {graph.output_node()} if of_outputs else set()
    values = set[fx.Node]()
    for seen in {value for node in watchers for value in node.all_input_nodes}:
        # A view has to stay a view of its owner, as a later write to either shows in both.
        if owners := {owner for owner in aliases.owners[seen] if owner.op == "call_function"}:
            values |= {seen, *owners}
    for value in sorted(values):
        if order := observed.get(value.name) or memory_order(value.meta.get("val")):
            readers = [node for node in value.users if node in watchers or aliases.overlap(node, value)]
            _lay_out(value, order, readers)


def _depends_on_strides(node: fx.Node) -> bool:
    """True if a node's result may depend on its operands' strides.

    Random numbers are drawn in memory order, and another library's operator may assume any layout.
    """
    op = node.target
    if isinstance(op, torch_internals.HigherOrderOperator):
        return True
    if not isinstance(op, torch_internals.OpOverload):
        return False
    is_foreign = op.namespace not in ("aten", "normfuse")
    assumes_a_layout = op in READ_MEMORY or torch_internals.operator_name(op).startswith(_ASSUME_A_LAYOUT)
    return assumes_a_layout or is_foreign or node_draws(node)


def memory_order(example: Any) -> Order | None:
    """The axes of a dense tensor from outermost to innermost in memory, at the example's sizes.

    Returns None for anything but a dense tensor with several axes.
    """
    if (
        not isinstance(example, Tensor)
        or example.layout != torch.strided
        or example.is_nested
        or example.dim() < 2
    ):
        return None
    sizes, rank = _as_numbers([*example.shape, *example.stride()]), example.dim()
    if min(sizes) < 0:
        return None
    shape, strides = sizes[:rank], sizes[rank:]
    like = torch.empty_strided(shape, strides, device="meta")
    # An axis of size 1 fits anywhere, and the usual formats are the likeliest to be right at other sizes.
    orders = (range(rank), (0, *range(2, rank), 1), sorted(range(rank), key=lambda axis: -strides[axis]))
    return next((tuple(order) for order in orders if like.permute(*order).is_contiguous()), None)


def _as_numbers(sizes: list[Any]) -> list[int]:
    """The example's value of each size. If one depends on data, every symbol gets a made-up value instead."""
    hints = [size if isinstance(size, int) else size.node.hint for size in sizes]
    if None not in hints:
        return hints
    formulas = [size if isinstance(size, int) else size.node.expr for size in sizes]
    return [
        each if isinstance(each, int) else int(each.subs(dict.fromkeys(each.free_symbols, _MADE_UP_SIZE)))
        for each in formulas
    ]


def _lay_out(node: fx.Node, order: Order, readers: list[fx.Node]) -> None:
    graph, rank = node.graph, len(order)
    with graph.inserting_before(node.next):
        if order == tuple(range(rank)):
            steps = [graph.call_function(aten.contiguous.default, (node,))]
        elif order == (0, *range(2, rank), 1) and rank in CHANNELS_LAST:
            settings: dict[str, Any] = {"memory_format": CHANNELS_LAST[rank]}
            steps = [graph.call_function(aten.contiguous.default, (node,), settings)]
        else:
            steps = [graph.call_function(aten.permute.default, (node, list(order)))]
            steps.append(graph.call_function(aten.contiguous.default, (steps[-1],)))
            steps.append(
                graph.call_function(aten.permute.default, (steps[-1], [*map(order.index, range(rank))]))
            )
    for step in steps:
        step.meta["nn_module_stack"] = node.meta.get("nn_module_stack", {})
    for reader in readers:
        reader.replace_input_with(node, steps[-1])
