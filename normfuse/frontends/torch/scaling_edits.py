"""The edits of rescaling and conversion, in a flat ATen graph."""

from collections.abc import Callable, Mapping
from itertools import count
from typing import Any

import numpy as np
import torch
from torch import fx

from normfuse import torch_internals
from normfuse.frontends.job import Narrow
from normfuse.frontends.torch import functional
from normfuse.frontends.torch.read import read
from normfuse.frontends.torch.scaling_laws import TAKE_THEIR_TYPE, operations_of
from normfuse.frontends.torch.write import copy_of
from normfuse.passes.ir.graph import Graph, Value
from normfuse.passes.precision.laws import Slot
from normfuse.passes.precision.operations import WIDE, Operation

aten = torch.ops.aten


def narrowed(
    examples: Mapping[fx.GraphModule, list[Any]], narrow: Narrow, *, is_made_up: bool = False
) -> list[fx.GraphModule]:
    """Rescaled or converted copies of a model's graphs. All are measured first, each on its arguments."""
    copies = {module: _described_copy(module) for module in examples}
    graphs = {module: read(copy) for module, copy in copies.items()}
    for module, graph in graphs.items():
        narrow.measure(graph, module, examples[module], is_made_up=is_made_up)
    for module, graph in graphs.items():
        editor = FxEditor(copies[module])
        narrow(graph, operations_of(copies[module], graph), editor, module)
        editor.finish(graph, keeps_types=narrow.dtype == WIDE)
    return list(map(copy_of, copies.values()))  # These hold only the weights that are still read.


def _described_copy(module: fx.GraphModule) -> fx.GraphModule:
    """Nodes that the other passes have written do not all know their types yet."""
    copy = copy_of(module)
    if mode := torch_internals.detect_fake_mode([node.meta.get("val") for node in copy.graph.nodes]):
        functional.describe_new_nodes(copy.graph, copy, mode)
    return copy


class FxEditor:
    def __init__(self, module: fx.GraphModule) -> None:
        self._module, self._graph = module, module.graph
        self._place = self._graph.output_node()
        self._replaced: set[fx.Node] = set()
        self._numbers = count()

    def before(self, operation: Operation | None) -> None:
        self._place = operation.node.host if operation else self._graph.output_node()

    def constant(self, like: Value, load: Callable[[], np.ndarray], dtype: str) -> fx.Node | float:
        if like.host is None:
            return float(load())
        example = like.host.meta["val"]
        tensor = torch.from_numpy(load()).to(example.device, getattr(torch, dtype))
        stem = "".join(c if c.isascii() and c.isalnum() else "_" for c in like.name)
        target = next(name for n in self._numbers if not hasattr(self._module, name := f"scaled_{stem}_{n}"))
        self._module.register_buffer(target, tensor)
        with self._graph.inserting_before(self._place):
            stored = self._graph.get_attr(target)
        stored.meta["val"] = _in_type(example, tensor.dtype, tensor.stride())
        return stored

    def cast(self, x: fx.Node, like: Value, dtype: str) -> fx.Node:
        kind = getattr(torch, dtype)
        return self._call(aten._to_copy.default, (x,), _in_type(x.meta["val"], kind), dtype=kind)

    def multiply(self, x: fx.Node, like: Value, factor: float) -> fx.Node:
        return self._call(aten.mul.Tensor, (x, factor), _in_type(x.meta["val"]))

    def raise_finite(self, x: fx.Node, like: Value, floor: float) -> fx.Node:
        example = x.meta["val"]
        raised = self._call(aten.clamp_min.default, (x, floor), _in_type(example))
        is_infinite = self._call(aten.isinf.default, (x,), _in_type(example, torch.bool))
        return self._call(aten.where.self, (is_infinite, x, raised), _in_type(example))

    def repeat(self, operation: Operation, operands: Mapping[Slot, Any], dtype: str) -> fx.Node:
        with self._graph.inserting_before(self._place):
            copy = self._graph.node_copy(operation.node.host)
        self._rewire(copy, operands, dtype)
        copy.meta["val"] = _in_type(copy.meta["val"], getattr(torch, dtype))
        return copy

    def rewire(self, operation: Operation, operands: Mapping[Slot, Any], dtype: str) -> None:
        host = operation.node.host
        self._replaced.update(operation.operands[slot].host for slot in operands)
        self._rewire(host, operands, dtype)
        for node in {host, *(value.host for value in operation.outputs)} if dtype != WIDE else ():
            node.meta["val"] = torch_internals.pytree.tree_map_only(
                torch.Tensor,
                lambda each: _in_type(each, getattr(torch, dtype)) if each.dtype == torch.float32 else each,
                node.meta["val"],
            )

    def set_epsilon(self, operation: Operation, epsilon: float) -> None:
        _set_argument(operation.node.host, "eps", epsilon)

    def mark_scaled(self, value: Value) -> None:
        """Its name is that of its operator, which says nothing of what it holds."""

    def replace_output(self, value: Value, new: fx.Node) -> None:
        self._graph.output_node().replace_input_with(value.host, new)

    def finish(self, graph: Graph, *, keeps_types: bool) -> None:
        for node in () if keeps_types else graph.original:
            # The value whose type it took may have another one now.
            if node.operator in TAKE_THEIR_TYPE and node.y.dtype == WIDE:
                _fix_type(node.host, node.host.meta["val"].dtype)
        for host in reversed(self._graph.nodes):
            if host in self._replaced and not host.users and host.op != "placeholder":
                self._replaced.update(host.all_input_nodes)
                self._graph.erase_node(host)

    def _rewire(self, node: fx.Node, operands: Mapping[Slot, Any], dtype: str) -> None:
        for slot, new in operands.items():
            if isinstance(slot, fx.Node):
                node.replace_input_with(slot, new)
            elif isinstance(slot, tuple):
                items = list(_argument(node, slot[0]))
                items[slot[1]] = new
                _set_argument(node, slot[0], items)
            else:
                _set_argument(node, str(slot), new)
        if dtype != WIDE and _argument(node, "dtype") == torch.float32:
            _set_argument(node, "dtype", getattr(torch, dtype))

    def _call(self, target: Any, args: tuple[Any, ...], example: torch.Tensor, **kwargs: Any) -> fx.Node:
        with self._graph.inserting_before(self._place):
            call = self._graph.call_function(target, args, kwargs)
        stack = self._place.meta.get("nn_module_stack") or args[0].meta.get("nn_module_stack", {})
        call.meta.update(val=example, nn_module_stack=stack)
        return call


def _fix_type(node: fx.Node, dtype: torch.dtype) -> None:
    if node.target is aten.type_as.default:
        device = node.meta["val"].device
        node.target, node.args = aten.to.device, (node.args[0], device, dtype)
    else:
        _set_argument(node, "dtype", dtype)


def _position(node: fx.Node, name: str) -> int | None:
    """Among the arguments that were passed by position."""
    names = [argument.name for argument in torch_internals.schema(node.target).arguments][: len(node.args)]
    return names.index(name) if name in names else None


def _argument(node: fx.Node, name: str) -> Any:
    position = _position(node, name)
    return node.kwargs.get(name) if position is None else node.args[position]


def _set_argument(node: fx.Node, name: str, value: Any) -> None:
    if (position := _position(node, name)) is None:
        node.update_kwarg(name, value)
    else:
        node.update_arg(position, value)


def _in_type(example: Any, dtype: torch.dtype | None = None, strides: Any = None) -> torch.Tensor:
    """A fake tensor like this one."""
    mode = example.fake_mode
    with torch_internals.enable_python_dispatcher(), mode, mode.shape_env.suppress_guards():
        return torch.empty_strided(
            example.shape, strides or example.stride(), dtype=dtype or example.dtype, device=example.device
        )
