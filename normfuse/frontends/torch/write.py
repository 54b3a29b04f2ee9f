"""Write the passes' changes into the fx graph that was read. What they did not change is not touched."""

import operator
from collections.abc import Sequence
from itertools import count
from typing import Any

import torch
from torch import fx

from normfuse import torch_internals
from normfuse.frontends.job import KERNEL_SITE
from normfuse.frontends.torch.strides import CHANNELS_LAST, READ_MEMORY
from normfuse.passes.ir import ops
from normfuse.passes.ir.graph import Graph, Node, Value, ancestry
from normfuse.passes.rounding import rounded
from normfuse.runtime.torch import operator_call

aten = torch.ops.aten


def copy_of(module: fx.GraphModule) -> fx.GraphModule:
    """A module with a graph of its own to change, with the same node names and the same tensors."""
    graph = fx.Graph()
    graph.output(graph.graph_copy(module.graph, {}))
    return fx.GraphModule(module, graph)


def write(module: fx.GraphModule, graph: Graph, nodes: Sequence[Node]) -> None:
    writer, original = _FxWriter(module), set(graph.original)
    read_as = {node.host: node for node in graph.original}
    for node in nodes:
        if node not in original:
            writer.write(node, graph.original[node.position].host, read_as.get(node.host))
    writer.finish()


def _needs_dense_input(node: fx.Node) -> bool:
    if node.target not in READ_MEMORY or (example := node.all_input_nodes[0].meta.get("val")) is None:
        return False
    # The strides that `as_strided` names fit a dense copy only if its input was dense before.
    return node.target is not aten.as_strided.default or example.is_contiguous()


class _FxWriter:
    def __init__(self, module: fx.GraphModule) -> None:
        self._module, self._graph = module, module.graph
        self._written: dict[Value, fx.Node] = {}
        self._replaced: list[fx.Node] = []
        self._numbers = count()
        self._place: fx.Node

    def write(self, node: Node, place: fx.Node, source: Node | None) -> None:
        self._place = place
        with self._graph.inserting_before(place):
            result = self._emit(node, source)
            for index, value in enumerate(node.outputs):
                self._define(
                    value, self._call(operator.getitem, result, index) if _gives_tuple(result) else result
                )

    def finish(self) -> None:
        while self._replaced:
            node = self._replaced.pop()
            if not node.users and not torch_internals.is_erased(node) and node.op != "placeholder":
                self._replaced += node.all_input_nodes
                self._graph.erase_node(node)
        self._restore_strides()
        end = self._graph.output_node()
        for node in ancestry([n for n in self._graph.nodes if n is not end], lambda n: n.all_input_nodes):
            end.prepend(node)
        self._module.recompile()

    def _restore_strides(self) -> None:
        """A rewritten value may be laid out otherwise, which would mislead operators that read raw memory."""
        if not self._written:
            return
        for node in list(filter(_needs_dense_input, self._graph.nodes)):
            x = node.all_input_nodes[0]
            with self._graph.inserting_before(node):
                dense = self._graph.call_function(aten.contiguous.default, (x,))
            dense.meta.update(x.meta)
            node.replace_input_with(x, dense)

    def _emit(self, node: Node, source: Node | None) -> fx.Node:
        op = node.op
        if isinstance(op, ops.Constant):
            return self._store(node.y)
        if isinstance(op, ops.Dense):
            x, weight, bias = node.x, node.weight, node.bias
            if op.writes_axis != -1:
                product = self._call(aten.matmul.default, weight, x)
                return self._call(aten.add.Tensor, product, bias) if bias else product
            return self._call(
                aten.linear.default,
                x,
                self._call(aten.t.default, weight) if op.inputs_first else weight,
                bias,
            )
        if isinstance(op, ops.Conv):
            names = [argument.name for argument in torch_internals.schema(node.host.target).arguments]
            given = dict(zip(names, node.host.args, strict=False)) | dict(node.host.kwargs)
            options = {name: given[name] for name in names[3:] if name in given}
            return self._call(node.host.target, *node.inputs, **options)
        if isinstance(op, ops.ConvRelu):
            conv, padding = op.conv, [before for before, _ in op.conv.pads or ()]
            settings = (list(conv.strides), padding, list(conv.dilations), conv.groups)
            call = self._call(torch.ops.normfuse.conv_relu.default, *node.inputs, *settings)
            call.meta[KERNEL_SITE] = op.site
            return call
        if isinstance(op, ops.ChannelsLast):
            return self._channels_last(node.x)
        if isinstance(op, ops.BatchNorm):
            return self._call(aten.batch_norm.default, *node.inputs, False, 0.0, op.eps, True)
        if isinstance(op, ops.StandardNorm):
            return self._norm(node, op)
        if isinstance(op, ops.Kernel):
            kernel, arguments = operator_call(op.spec, [self._get(value) for value in node.operands])
            call = self._call(kernel, *arguments)
            call.meta[KERNEL_SITE] = op.site
            return call
        if source is None:
            return self._new_step(node, op)
        if isinstance(op, ops.Concat):
            return self._call(aten.cat.default, [self._get(value) for value in node.operands], op.axis)
        swaps = {
            old.host: self._get(new)
            for old, new in zip(source.operands, node.operands, strict=True)
            if old.host
        }
        args, kwargs = fx.map_arg((node.host.args, node.host.kwargs), lambda host: swaps.get(host, host))
        copy = self._call(node.host.target, *args, **kwargs)
        copy.meta.update(node.host.meta)
        return copy

    def _new_step(self, node: Node, op: ops.Op) -> fx.Node:
        """An op that a pass added, which no node of the graph is a template for."""
        if isinstance(op, ops.Sum):
            options = {} if op.coefficients[1] == 1 else {"alpha": op.coefficients[1]}
            return self._call(aten.add.Tensor, *node.inputs, **options)
        if isinstance(op, ops.Product):
            return self._call(aten.mul.Tensor if op.exponents[1] == 1 else aten.div.Tensor, *node.inputs)
        if isinstance(op, ops.MultiplyAdd):
            return self._call(aten.addcmul.default, *node.inputs)
        if isinstance(op, ops.Cast):
            return self._call(aten._to_copy.default, node.x, dtype=getattr(torch, str(node.y.dtype)))
        if isinstance(op, ops.Transpose):
            return self._call(aten.permute.default, node.x, list(op.order))
        if isinstance(op, ops.Reshape):
            return self._call(aten.clone.default, node.x)
        assert isinstance(op, ops.Correction)
        return self._correction(node, op)

    def _channels_last(self, x: Value) -> fx.Node:
        memory_format = CHANNELS_LAST[len(x.dims)]
        if not x.is_constant:
            return self._call(aten.contiguous.default, x, memory_format=memory_format)
        is_stored = x.host is not None and x.host.op == "get_attr"
        if is_stored and _is_channels_last(operator.attrgetter(x.host.target)(self._module)):
            return x.host
        return self._store(x, memory_format)

    def _norm(self, node: Node, op: ops.StandardNorm) -> fx.Node:
        if op.form == "group":
            groups = op.groups or self._call(aten.sym_size.int, node.x, 1)
            return self._call(aten.group_norm.default, node.x, groups, node.gain, node.bias, op.eps)
        shape = list(node.x.dims[-op.rank :])
        if op.form == "layer":
            return self._call(aten.layer_norm.default, node.x, shape, node.gain, node.bias, op.eps)
        return self._call(aten.rms_norm.default, node.x, shape, node.gain, op.eps)

    def _correction(self, node: Node, op: ops.Correction) -> fx.Node:
        count = self._call(aten.new_ones.default, node.x, [])
        for axis in op.axes:
            count = self._call(aten.mul.Tensor, count, self._call(aten.sym_size.int, node.x, axis))
        rest = self._call(aten.sub.Tensor, count, op.correction)
        return self._call(aten.sqrt.default, self._call(aten.div.Tensor, count, rest))

    def _call(self, target: Any, *args: Any, **kwargs: Any) -> fx.Node:
        hosts = tuple(self._get(arg) if isinstance(arg, Value) else arg for arg in args)
        call = self._graph.call_function(target, hosts, kwargs)
        call.meta["nn_module_stack"] = self._place.meta.get("nn_module_stack", {})
        return call

    def _get(self, value: Value) -> fx.Node:
        if value not in self._written and value.host is None:
            self._written[value] = self._store(value)
        return self._written.get(value, value.host)

    def _store(self, value: Value, memory_format: torch.memory_format | None = None) -> fx.Node:
        assert value.load is not None
        neighbours = (node.meta.get("val") for node in (self._place, *self._place.all_input_nodes))
        like = [example for example in neighbours if isinstance(example, torch.Tensor)]
        array = rounded(value.load(), value.dtype)
        tensor = torch.tensor(array, dtype=getattr(torch, str(value.dtype)), device=like[0].device)
        # A convolution takes its output's layout from its weight.
        if any(_is_channels_last(example) for example in like[1:] if _has_shape(example, tensor.shape)):
            memory_format = CHANNELS_LAST[tensor.dim()]
        if memory_format is not None:
            tensor = tensor.clone(memory_format=memory_format)
        stem = "".join(c if c.isascii() and c.isalnum() else "_" for c in value.name)
        target = next(name for n in self._numbers if not hasattr(self._module, name := f"fused_{stem}_{n}"))
        self._module.register_buffer(target, tensor)
        return self._graph.get_attr(target)

    def _define(self, value: Value, result: fx.Node) -> None:
        """Make `result` the value from now on, under the name that it had."""
        self._written[value] = result
        if (old := value.host) is not None:
            old.replace_all_uses_with(result)
            old.name, result.name = result.name, old.name
            result.meta["val"] = old.meta["val"]
            self._replaced.append(old)


def _gives_tuple(node: fx.Node) -> bool:
    schema = torch_internals.schema(node.target)
    return schema is not None and (
        len(schema.returns) > 1 or isinstance(schema.returns[0].type, torch.ListType)
    )


def _has_shape(example: torch.Tensor, shape: torch.Size) -> bool:
    """Comparing a symbolic size with a number would fix it, for whoever reads the graph next."""
    return all(isinstance(size, int) for size in example.shape) and example.shape == shape


def _is_channels_last(tensor: torch.Tensor) -> bool:
    memory_format = CHANNELS_LAST.get(tensor.dim())
    return bool(
        memory_format and tensor.is_contiguous(memory_format=memory_format) and not tensor.is_contiguous()
    )
