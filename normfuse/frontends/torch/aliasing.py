"""Which values of a functional ATen graph may share memory, and which may be overwritten."""

import operator
from typing import Any

import torch
from torch import fx

from normfuse import torch_internals

aten = torch.ops.aten

# A composite operator may return its argument without saying so in its schema, as `type_as` and `einsum` do.
# These never do.
_ALLOCATING = {
    *("conv1d", "conv2d", "conv3d", "conv_transpose1d", "conv_transpose2d", "conv_transpose3d"),
    *("linear", "matmul", "scaled_dot_product_attention", "softmax", "log_softmax", "prelu", "relu6"),
    *("batch_norm", "layer_norm", "group_norm", "instance_norm", "rms_norm", "norm", "norm_and_sum", "norms"),
    *("max_pool1d", "max_pool2d", "max_pool3d", "avg_pool1d", "adaptive_avg_pool1d", "adaptive_avg_pool2d"),
    *("upsample_nearest2d", "upsample_bilinear2d", "pad", "concat", "square", "where", "clip", "conv_relu"),
}
_CONVERSIONS = ("to", "type_as")
"""Operators that return their argument only if it already has the wanted type and device."""


class Aliases:
    def __init__(self, graph: fx.Graph) -> None:
        self.owners: dict[fx.Node, frozenset[fx.Node]] = {}
        """For each value, the nodes that may have allocated its memory."""
        self._last_reader: dict[fx.Node, fx.Node] = {}
        for node in graph.nodes:
            for source in node.all_input_nodes:
                self._last_reader.update(dict.fromkeys(self.owners[source], node))
            self.owners[node] = self._owners_of(node)

    def is_temporary(self, value: fx.Node) -> bool:
        return all(owner.op == "call_function" for owner in self.owners[value])

    def dies_at(self, value: fx.Node, reader: fx.Node) -> bool:
        """Whether nothing after `reader` looks at the memory of `value`."""
        return all(self._last_reader[owner] is reader for owner in self.owners[value])

    def overlap(self, a: fx.Node, b: fx.Node) -> bool:
        return not self.owners[a].isdisjoint(self.owners[b])

    def _owners_of(self, node: fx.Node) -> frozenset[fx.Node]:
        target, own = node.target, frozenset([node])
        inputs = [self.owners[source] for source in node.all_input_nodes]
        if node.op != "call_function":
            return own
        if target is operator.getitem:
            return own if inputs[0] == {node.args[0]} else inputs[0]
        if isinstance(target, torch_internals.HigherOrderOperator):
            return own.union(*inputs)
        if not isinstance(target, torch_internals.OpOverload) or not gives_tensors(target):
            return frozenset()
        if torch_internals.operator_name(target) in _CONVERSIONS and _converts(node):
            return own
        if any(result.alias_info for result in torch_internals.schema(target).returns):
            return inputs[0]
        composite = target.has_kernel_for_dispatch_key(torch.DispatchKey.CompositeImplicitAutograd)
        return (
            own.union(*inputs)
            if composite and torch_internals.operator_name(target) not in _ALLOCATING
            else own
        )


def _converts(node: fx.Node) -> bool:
    before, after = node.all_input_nodes[0].meta.get("val"), node.meta.get("val")
    return (
        before is not None
        and after is not None
        and (before.dtype, before.device) != (after.dtype, after.device)
    )


def gives_tensors(op: Any) -> bool:
    return any("Tensor" in str(result.type) for result in torch_internals.schema(op).returns)


def counterpart(op: Any) -> Any | None:
    """The in-place overload of a functional op, or the reverse: `add_` for `add`, and `add` for `add_`."""
    if not isinstance(op, torch_internals.OpOverload) or op.namespace != "aten":
        return None
    name = torch_internals.operator_name(op)
    if name.startswith("__"):
        name = f"__{name[3:]}" if torch_internals.schema(op).is_mutable else f"__i{name[2:]}"
    else:
        name = name.removesuffix("_") if torch_internals.schema(op).is_mutable else f"{name}_"
    packet = getattr(aten, name, None)
    overloads = [getattr(packet, overload) for overload in packet.overloads()] if packet else []
    matches = (o for o in overloads if _parameters(o) == _parameters(op))
    return next(
        (o for o in matches if torch_internals.schema(o).is_mutable != torch_internals.schema(op).is_mutable),
        None,
    )


def _parameters(op: Any) -> list[tuple[str, str]]:
    return [(argument.name, str(argument.type)) for argument in torch_internals.schema(op).arguments]
