"""Updates the dtype literals in a graph after `.to()` has converted its weights."""

import torch
from torch import fx

from normfuse import torch_internals

aten = torch.ops.aten


def names_dtype(node: fx.Node, dtype: torch.dtype | None) -> bool:
    return dtype is not None and any(value is dtype for value in (*node.args, *node.kwargs.values()))


def convert(graph: fx.Graph, old: torch.dtype, new: torch.dtype) -> None:
    if new.itemsize < old.itemsize:
        _keep_wide_stretches(graph, old, new)
    else:
        for node in graph.nodes:
            node.args, node.kwargs = fx.node.map_aggregate(
                (node.args, node.kwargs), lambda argument: new if argument is old else argument
            )


def _keep_wide_stretches(graph: fx.Graph, wide: torch.dtype, narrow: torch.dtype) -> None:
    """Insert downcasts in a graph whose weights have been converted from `wide` to `narrow`.

    In a float32 graph, `x.to(weight.dtype)` looks like `x.float()`, which guards against overflow. So every
    such value stays wide until it meets a narrow one in an operator that does not promote.
    """
    widened: set[fx.Node] = set()
    for node in list(graph.nodes):
        operands = [source for source in node.all_input_nodes if source in widened]
        if names_dtype(node, wide) or (operands and not _needs_one_dtype(node, widened)):
            widened.add(node)
        elif operands:
            for operand in operands:
                with graph.inserting_before(node):
                    node.replace_input_with(operand, graph.call_function(_narrowed, (operand, wide, narrow)))


def _needs_one_dtype(node: fx.Node, widened: set[fx.Node]) -> bool:
    if node.op == "output":
        return True
    op = node.target
    if (
        not isinstance(op, torch_internals.OpOverload)
        or torch.Tag.pointwise in op.tags
        or op in (aten.cat.default, aten.index.Tensor)
    ):
        return False
    tensors: list[fx.Node] = []
    for declared, argument in zip(torch_internals.schema(op).arguments, node.args, strict=False):
        if "Tensor" in str(declared.type):
            fx.map_arg(argument, tensors.append)
    return not widened.issuperset(tensors)


def _narrowed(value: object, wide: torch.dtype, narrow: torch.dtype) -> object:
    return value.to(narrow) if isinstance(value, torch.Tensor) and value.dtype == wide else value
