"""Watch a module run in bfloat16, which has the range of float32 and takes the casts of float16.

Its operators become one graph, with the range of each value. Calls that take the same steps share their
nodes. Nothing is traced, so any Python code will do, and a value that such code reads keeps its scale.
"""

import gc
import operator
from collections import Counter, defaultdict
from collections.abc import Collection, Hashable
from functools import partial
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from torch import Tensor, fx, nn
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakIdKeyDictionary

from normfuse import torch_internals
from normfuse.errors import NormfuseError
from normfuse.frontends.torch import functional, trees
from normfuse.frontends.torch.aliasing import counterpart
from normfuse.frontends.torch.read import read
from normfuse.modules.rescaled import epsilons
from normfuse.modules.rescaled.adapter import RESULT, Adapter
from normfuse.modules.rescaled.stand_ins import CHUNK, FLOATS, CastView, Use, tensors_in, written
from normfuse.passes.precision.in_weights import ObservedModel
from normfuse.passes.precision.ranges import BOUND, TensorRange
from normfuse.passes.rounding import LARGEST

_MOST_ROWS, _MOST_COLUMNS = 64, 2048
_LARGEST_READ = 1 << 14
"""The most elements of a constant whose data is kept. The passes read small ones, such as clamp bounds."""
_EXPORTS = ("tolist", "numpy", "__array__", "__dlpack__", "data_ptr")


class Recorder(CastView):
    def __init__(self, model: nn.Module, *, adapts: bool, in_float32: Collection[str] = ()) -> None:
        """Set up a bfloat16 copy of `model` for recording.

        The model gets an `Adapter` if `adapts` is set, and so does each layer named in `in_float32`.
        """
        super().__init__(model, torch.bfloat16)
        self.tags = epsilons.tag(self.module)
        self.stored: dict[str, fx.Node] = {}
        """The parameters and buffers that were read, by name."""
        self.steps: dict[fx.Node, tuple[str, str]] = {}
        """The nodes at which an adapter could multiply, each with the layer's name and the step's key."""
        self.ports = defaultdict[str, set[fx.Node]](set)
        """The arguments and results of each layer that was called."""
        self.seen_by = defaultdict[str, set[fx.Node]](set)
        """For each layer, the values that its own code has received or computed."""
        self._graph, self._constants = fx.Graph(), dict[str, Tensor]()
        self._tensors = dict((*self.module.named_parameters(), *self.module.named_buffers()))
        self._names = {id(tensor): name for name, tensor in self._tensors.items()}
        self._nodes = WeakIdKeyDictionary()
        self._known: dict[Hashable, list[fx.Node]] = {}
        self._repeats = Counter[Hashable]()
        self._ranges: dict[str, TensorRange] = {}
        self._half, self._zeros = set[fx.Node](), set[fx.Node]()
        self._pinned: dict[fx.Node, str] = {}
        self._aliases: dict[tuple[fx.Node, fx.Node], None] = {}
        self._arguments: list[Tensor] = []
        self._entering: str | None = None
        """The name of the argument that an adapter is copying. It keeps arguments from sharing a node."""
        self._layers = [""]
        for name, layer in self.module.named_modules():
            layer.register_forward_pre_hook(partial(self._enter, name), with_kwargs=True, prepend=True)
            layer.register_forward_hook(partial(self._leave, name))
            if name in in_float32 or (adapts and not name):
                Adapter.install(layer, {}, in_float32=bool(name)).step = partial(self._step, name)

    def record(self, use: Use) -> None:
        self._repeats.clear()
        self._layers = [""]
        with _Exports(self):
            result = self.run(use)
        self._arguments = []
        returned = {id(each) for each in trees.items(result)}
        if any(id(tensor) not in returned for tensor in self._nodes):
            gc.collect()
        for tensor in list(self._nodes):
            self.pin(tensor, "a result" if id(tensor) in returned else "a tensor that outlives the call")
        present = dict(self.module.named_buffers()) | dict(self.module.named_parameters())
        for name in (name for name in self.stored if present.get(name) is not self._tensors[name]):
            self._pinned[self.stored[name]] = f"{name}, which the model replaces"

    def pin(self, tensor: Tensor, cause: str) -> None:
        if tensor in self._nodes or id(tensor) in self._names:
            self._pinned.setdefault(self._node_of(tensor), cause)

    def observed(self) -> ObservedModel:
        """End the recording, and return its graph and ranges."""
        needed = {*self._pinned, *(node for pair in self._aliases for node in pair)}
        for node in self._graph.find_nodes(op="call_function", target=operator.getitem):
            if not node.users and node not in needed:
                self._graph.erase_node(node)
        self._graph.output(tuple(self._pinned))
        # A GraphModule would compile its graph to Python, which takes more memory than a small model.
        graph = read(SimpleNamespace(graph=self._graph, **self._constants))  # type: ignore[arg-type]
        values, pinned, attributes = graph.values, dict(self._pinned), {}
        for node in graph.original:
            hidden = (each for each in node.origin.all_input_nodes if values[each] not in node.inputs)
            pinned |= dict.fromkeys(hidden, f"a parameter of {node.name}")
            given = torch_internals.pytree.tree_leaves((node.origin.args, node.origin.kwargs))
            attributes[node] = {x: self.tags[x] for x in given if isinstance(x, float) and x in self.tags}
        return ObservedModel(
            graph,
            self._ranges,
            {values[node] for node in self._half if node in values},
            {values[node]: cause for node, cause in pinned.items()},
            [(values[old], values[new]) for old, new in self._aliases],
            {values[node] for node in self._zeros},
            attributes,
        )

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name = kwargs or {}, torch_internals.operator_name(op)
        overwritten = list(written(op, args, kwargs))
        if any(x.untyped_storage() is y.untyped_storage() for x in overwritten for y in self._arguments):
            raise NormfuseError("it writes to an argument")
        result = super().__torch_dispatch__(op, types, args, kwargs)
        if not any(each.is_floating_point() for each in tensors_in((args, kwargs, result))):
            return result
        if not overwritten and args and result is args[0] and name != "lift_fresh":
            return result
        if op in functional.DROPOUTS and not (args[1] and args[2]):
            op, args = torch.ops.aten.clone.default, args[:1]
        before = [self._node_of(each) for each in overwritten]
        nodes = self._add((counterpart(op) if overwritten else None) or op, args, kwargs, result)
        is_blank = "empty" in name or "zero" in name.replace("nonzero", "")
        for node, tensor in zip(nodes, tensors_in(result), strict=True):
            if tensor.is_floating_point():
                self._nodes[tensor] = node
                self._zeros.update([node] * is_blank)
                self._measure(node, tensor.new_zeros(()) if is_blank else tensor, tensor.dtype)
        for old, tensor in zip(before, overwritten, strict=True):
            self._aliases[old, self._node_of(tensor)] = None
        return result

    def _add(self, op: Any, args: Any, kwargs: Any, result: Any) -> list[fx.Node]:
        """Record an operator call, and return the node of each tensor in its result.

        Calls that differ only in sizes and indices share their nodes.
        """
        leaves, structure = torch_internals.pytree.tree_flatten((args, kwargs))
        keeps_integers = torch.Tag.pointwise in op.tags
        traits = tuple(self._trait(each, keeps_integers) for each in leaves)
        key: Hashable = (
            op,
            self._layers[-1],
            self._entering,
            traits,
            tuple((each.dim(), each.dtype) for each in tensors_in(result)),
        )
        self._repeats[key] += 1
        if (key := (key, self._repeats[key])) in self._known:
            return self._known[key]
        operands = [self._node_of(each) if isinstance(each, Tensor) else each for each in leaves]
        node = self._graph.call_function(op, *torch_internals.pytree.tree_unflatten(operands, structure))
        node.meta = {"val": _described(result), "nn_module_stack": {"": (self._layers[-1], nn.Module)}}
        found = [node] * isinstance(result, Tensor)
        for index, each in enumerate(result) if isinstance(result, list | tuple) else ():
            if isinstance(each, Tensor):
                found.append(self._graph.call_function(operator.getitem, (node, index)))
                found[-1].meta["val"] = _described(each)
        self.seen_by[self._layers[-1]].update(found)
        self._known[key] = found
        return found

    def _trait(self, value: Any, keeps_integers: bool) -> Hashable:
        if not isinstance(value, Tensor):
            return int if type(value) is int and not keeps_integers else repr(value)
        if value in self._nodes or id(value) in self._names:
            return self._node_of(value)
        return (
            value.dtype,
            value.dim(),
            value.is_floating_point() and value.numel() == 1 and repr(value.item()),
        )

    def _node_of(self, tensor: Tensor) -> fx.Node:
        """The node for a tensor. A new one is a constant if it is stored or a float scalar, else an input."""
        if tensor in self._nodes:
            return self._nodes[tensor]
        if (name := self._names.get(id(tensor))) in self.stored:
            return self.stored[name]
        source = self.sources.get(id(tensor), tensor)
        if name is None and not (tensor.is_floating_point() and tensor.numel() == 1):
            node = self._graph.placeholder(f"input_{len(self._graph.nodes)}")
        else:
            node = self._graph.create_node("get_attr", target := f"stored_{len(self._graph.nodes)}")
            held = source.new_zeros(()) if source.numel() > _LARGEST_READ else source.clone()
            self._constants[target] = held.to(_described(tensor).dtype).expand(tensor.shape)
        node.meta["val"] = _described(tensor)
        if name is not None:
            self.stored[name] = node
        if tensor.is_floating_point():
            self._measure(node, source, tensor.dtype if name else torch.float32)
        return node

    def _measure(self, node: fx.Node, tensor: Tensor, dtype: torch.dtype) -> None:
        found = _range_of(tensor)
        self._ranges[node.name] = self._ranges.get(node.name, found) | found
        self._half.update([node] * (dtype == torch.bfloat16))

    def _step(self, layer: str, key: str, tensor: Tensor) -> Tensor:
        self._entering = None if key.startswith(RESULT) else key
        duplicate = tensor.clone()
        self._entering = None
        self.steps[node := self._nodes[duplicate]] = layer, key
        self._half.discard(node)  # A step multiplies in float32. Without one, the next cast is measured.
        if not key.startswith(RESULT):
            duplicate = duplicate.to(torch.float32 if layer else torch.bfloat16, copy=True)
            self._arguments.append(duplicate)
        return duplicate

    def _enter(self, name: str, layer: nn.Module, args: Any, kwargs: Any) -> None:
        self._note_ports(name, (args, kwargs))
        self._layers.append(name)

    def _leave(self, name: str, layer: nn.Module, args: Any, result: Any) -> None:
        self._layers.pop()
        self._note_ports(name, result)

    def _note_ports(self, name: str, values: Any) -> None:
        nodes = [self._nodes[each] for each in tensors_in(values) if each in self._nodes]
        for found in (self.ports[name], self.seen_by[name], self.seen_by[self._layers[-1]]):
            found.update(nodes)


class _Exports(TorchFunctionMode):
    """Pins tensors whose data leaves torch.

    Under such a mode, attention layers also skip their fused path.
    """

    def __init__(self, recorder: Recorder) -> None:
        super().__init__()
        self._recorder = recorder

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if getattr(func, "__name__", "") in _EXPORTS:
            with torch_internals.dispatch_modes_disabled():
                self._recorder.pin(args[0], "a tensor whose numbers Python code reads")
        return func(*args, **(kwargs or {}))


def _described(value: Any) -> Any:
    """Meta tensors with the shapes of those in `value`, and float32 in place of the 16-bit types."""
    if isinstance(value, list | tuple):
        return list(map(_described, value))
    if not isinstance(value, Tensor):
        return None
    return torch.empty(
        value.shape, dtype=torch.float32 if value.dtype in FLOATS else value.dtype, device="meta"
    )


def _range_of(tensor: Tensor) -> TensorRange:
    """Estimate a tensor's range from its extremes and a sample, which avoids a float32 copy of it."""
    if not tensor.numel():
        return TensorRange.of(np.zeros(0))
    rows = tensor.reshape(-1, tensor.shape[-1] if tensor.dim() else 1)
    ends, lowest = [float(end) for end in rows.aminmax()], -LARGEST["float16"]
    if not lowest <= ends[0] <= ends[1] < BOUND:
        parts = map(_without_bounds, rows.reshape(-1).split(CHUNK))
        ends = [float(end) for x in parts for end in (*x.aminmax(), x.where(x >= lowest, 0).min())]
    some = _without_bounds(rows[:: len(rows) // _MOST_ROWS | 1, :: rows.shape[1] // _MOST_COLUMNS | 1])
    return TensorRange.of(some.cpu().numpy()).reaching(TensorRange.of(np.array(ends)))


def _without_bounds(tensor: Tensor) -> Tensor:
    return tensor.where(tensor.abs() < BOUND, 0).float()
