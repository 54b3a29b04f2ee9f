"""Edits that make an exported graph functional and plain, and leave its operators as the model wrote them."""

import operator
import re
from collections.abc import Callable
from typing import Any

import torch
from torch import fx

from normfuse import torch_internals
from normfuse.frontends.torch.aliasing import Aliases, counterpart

aten = torch.ops.aten
GRAD_REGION = torch.ops.higher_order.wrap_with_set_grad_enabled
AUTOCAST_REGION = torch.ops.higher_order.wrap_with_autocast
SCATTERS: dict[Any, Any] = {
    aten.slice.Tensor: aten.slice_scatter.default,
    aten.select.int: aten.select_scatter.default,
}
DROPOUTS = [
    getattr(aten, f"{kind}dropout{suffix}").default
    for kind in ("", "feature_", "alpha_", "feature_alpha_")
    for suffix in ("", "_")
]


def inline_regions(graph: fx.Graph, root: fx.GraphModule) -> None:
    """Inline the blocks that only switch autograd, or switch autocast off."""
    for node in list(graph.nodes):
        if node.target is GRAD_REGION:
            enabled, body, *operands = node.args
            _inline(node, root, body, operands, detach=not enabled)
        elif node.target is AUTOCAST_REGION and not node.args[2]:
            body, *operands = node.args[4:]
            _inline(node, root, body, operands, detach=False)


def _inline(call: fx.Node, root: Any, body: Any, operands: list[Any], detach: bool) -> None:
    graph, module = call.graph, root.get_submodule(body.target)
    inner = fx.Graph()
    inner.output(inner.graph_copy(module.graph, {}))
    inline_regions(inner, module)
    for attribute in inner.find_nodes(op="get_attr"):
        attribute.target = f"{body.target}.{attribute.target}"
    with graph.inserting_before(call):
        results: Any = graph.graph_copy(
            inner, dict(zip(inner.find_nodes(op="placeholder"), operands, strict=True))
        )
        for item in list(call.users):
            result = results[item.args[1]]
            if detach and isinstance(result.meta.get("val"), torch.Tensor):
                result = _emit(result, aten.detach.default, result, value=result.meta["val"])
            _replace(item, result)
    graph.erase_node(call)
    graph.erase_node(body)


def simplify(graph: fx.Graph) -> None:
    """Takes out what does nothing in eval mode, and spells the rest one way."""
    for node in list(graph.nodes):
        if node.target is aten._assert_tensor_metadata.default:
            graph.erase_node(node)
        elif _is_idle(node):
            _replace(node, node.all_input_nodes[0])
        elif node.target is aten.lift_fresh_copy.default:
            node.target = aten.clone.default
        elif node.target in (aten.view.default, aten._unsafe_view.default):
            # Export drops a `contiguous()` that the example did not need. Other inputs may need it.
            node.target = aten.reshape.default
        elif node.target in (aten.reshape_as.default, aten.view_as.default):
            _spell_out_sizes(node)
        elif node.target is aten.cosine_similarity.default:
            _expand_cosine_similarity(node)


def _is_idle(node: fx.Node) -> bool:
    if node.target is aten.detach_.default:  # Export puts one after every `torch.tensor(...)`.
        return node.all_input_nodes[0].target is aten.clone.default
    return node.target in DROPOUTS and not (node.args[1] and node.args[2])


def _spell_out_sizes(node: Any) -> None:
    """Replace `x.reshape_as(other)` by a reshape to explicit sizes, so that a fold may change `other`."""
    x, other = node.args
    with node.graph.inserting_before(node):
        sizes = [
            size if isinstance(size, int) else _emit(node, aten.sym_size.int, other, axis, value=size)
            for axis, size in enumerate(other.meta["val"].shape)
        ]
    node.target, node.args = aten.reshape.default, (x, sizes)


def _expand_cosine_similarity(node: fx.Node) -> None:
    """Replace a cosine similarity by the dot product of its two sides, each divided by its clamped norm."""
    named = arguments(node)
    sides, eps = (named["x1"], named["x2"]), named["eps"]
    a, b = (side.meta["val"] for side in sides)
    axis = named["dim"] if named["dim"] < 0 else named["dim"] - max(a.ndim, b.ndim)
    if (
        a.dtype != b.dtype
        or min(a.ndim, b.ndim) < -axis
        or not torch_internals.symbolic_shapes.statically_known_true(a.shape[axis] == b.shape[axis])
    ):
        return  # The operator promotes and broadcasts before it takes the norms.
    with node.graph.inserting_before(node):
        norms = [_emit(node, aten.linalg_vector_norm.default, side, 2, [axis], True) for side in sides]
        floors = [_emit(node, aten.clamp_min.default, norm, eps) for norm in norms]
        units = [_emit(node, aten.div.Tensor, *pair) for pair in zip(sides, floors, strict=True)]
        _replace(node, _emit(node, aten.sum.dim_IntList, _emit(node, aten.mul.Tensor, *units), [axis]))


def make_functional(graph: fx.Graph) -> bool:
    """Turn `relu_` into `relu`, and a write to a slice into a scatter.

    Returns False, and leaves the graph unusable, if a write changes a placeholder or shows through an alias.
    """
    writers: list[Any] = []
    for node in [
        node for node in graph.nodes if isinstance(node.target, torch_internals.OpOverload) and _mutates(node)
    ]:
        pure = None if updates_statistics(node) else counterpart(node.target)
        if pure is None or _promotes(pure, node):
            return False
        reshapes = torch.Tag.inplace_view in node.target.tags
        node.target = pure
        writers.append(node if reshapes else _scatter_to_base(node))
    aliases = Aliases(graph)
    return all(aliases.is_temporary(n.args[0]) and aliases.dies_at(n.args[0], n) for n in writers)


def _scatter_to_base(node: Any) -> fx.Node:
    """Carries the new value of a slice up to the tensor that it was cut from. Gives the last step."""
    views, base = [], node.args[0]
    while base.target in SCATTERS:
        views.append(base)
        base = base.args[0]
    if not views:
        return node
    late_readers, readers = [user for user in base.users if user > node], list(node.users)
    with node.graph.inserting_before(node.next):
        whole = node
        for view in views:
            whole = _emit(
                view,
                SCATTERS[view.target],
                view.args[0],
                whole,
                *view.args[1:],
                value=view.args[0].meta["val"],
            )
        part = whole
        for view in reversed(views) if readers else ():
            part = _emit(view, view.target, part, *view.args[1:], value=view.meta["val"])
    for reader in late_readers:
        reader.replace_input_with(base, whole)
    for reader in readers:
        reader.replace_input_with(node, part)
    return whole


def _promotes(pure: Any, node: fx.Node) -> bool:
    """True if the out-of-place operator gives another type, as `half.add(float)` does and `add_` does not."""
    fake = node.meta["val"]
    with fake.fake_mode.shape_env.suppress_guards():
        return evaluate(pure, node).dtype != fake.dtype


def _mutates(node: fx.Node) -> bool:
    return torch_internals.schema(node.target).is_mutable or updates_statistics(node)  # type: ignore[union-attr]


def updates_statistics(node: fx.Node) -> bool:
    """True for a norm in training mode that writes its running statistics, which its schema omits."""
    if not isinstance(node.target, torch_internals.OpOverload) or not re.search(
        "(batch|instance)_norm", torch_internals.operator_name(node.target)
    ):
        return False
    named = arguments(node)
    return bool(named.get("running_mean") and (named.get("training") or named.get("use_input_stats")))


def arguments(node: fx.Node) -> dict[str, Any]:
    """An ATen call's arguments by name, with the defaults filled in."""
    declared = torch_internals.schema(node.target).arguments  # type: ignore[union-attr]
    given = dict(zip((argument.name for argument in declared), node.args, strict=False))
    return {argument.name: argument.default_value for argument in declared} | given | dict(node.kwargs)


def evaluate(op: Callable[..., Any], node: fx.Node) -> Any:
    args, kwargs = fx.map_arg((node.args, node.kwargs), lambda source: source.meta["val"])
    return op(*args, **kwargs)


def describe_new_nodes(graph: fx.Graph, root: Any, mode: Any) -> None:
    """Give new nodes the fake value that exporters need, and the `torch_fn` that quantizers need."""
    with torch_internals.enable_python_dispatcher(), mode, mode.shape_env.suppress_guards(), torch.no_grad():
        for node in graph.nodes:
            if node.op == "get_attr" and "val" not in node.meta:
                if isinstance(value := getattr(root, node.target, None), torch.Tensor):
                    node.meta["val"] = mode.from_tensor(value, static_shapes=True)
            elif torch_internals.schema(node.target):
                if "val" not in node.meta:
                    node.meta["val"] = evaluate(node.target, node)
                name = torch_internals.operator_name(node.target)
                node.meta.setdefault("torch_fn", (f"{node.name}_new", f"builtin_function_or_method.{name}"))
            elif node.target is operator.getitem and "val" not in node.meta:
                node.meta["val"] = evaluate(node.target, node)


def _emit(origin: fx.Node, op: Any, *args: Any, value: Any = None) -> fx.Node:
    node = origin.graph.call_function(op, args)
    node.meta = origin.meta | {"val": evaluate(op, node) if value is None else value}
    return node


def _replace(node: fx.Node, value: fx.Node) -> None:
    node.replace_all_uses_with(value)
    node.graph.erase_node(node)
