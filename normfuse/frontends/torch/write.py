"""Write the passes' changes into the fx graph that was read. What they did not change is not touched."""

import operator
from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import count
from typing import Any

import numpy as np
import torch
from torch import fx

from normfuse import torch_internals
from normfuse.frontends.job import KERNEL_SITE
from normfuse.frontends.torch import functional, packing
from normfuse.frontends.torch.strides import CHANNELS_LAST, READ_MEMORY
from normfuse.passes.ir import ops
from normfuse.passes.ir.graph import Graph, Node, Value, ancestry
from normfuse.passes.ir.shapes import divide
from normfuse.passes.precision.rewriting import in_type
from normfuse.passes.rounding import rounded
from normfuse.runtime.torch import operator_call

aten = torch.ops.aten
WITH_BIAS = "normfuse.with_bias"
"""The `meta` key, on a convolution whose bias was split off, for the name of the original biased result."""
_IN_2D = {
    aten.conv1d.default: aten.conv2d.default,
    aten.conv1d.padding: aten.conv2d.padding,
    aten.convolution.default: aten.convolution.default,
}
_ALONG_A_THIN_AXIS = {"stride": 1, "dilation": 1, "padding": 0, "output_padding": 0}


def copy_of(module: fx.GraphModule) -> fx.GraphModule:
    """A module with a graph of its own to change, with the same node names and the same tensors."""
    graph = fx.Graph()
    graph.output(graph.graph_copy(module.graph, {}))
    return fx.GraphModule(module, graph)


def write(module: fx.GraphModule, graph: Graph, nodes: Sequence[Node]) -> None:
    writer = _FxWriter(module, graph.values)
    read_as = {node.origin: node for node in graph.original}
    for node in nodes:
        if node not in graph.as_read:
            writer.write(node, graph.original[node.position].origin, read_as.get(node.origin))
    writer.finish()


def _needs_dense_input(node: fx.Node) -> bool:
    if node.target not in READ_MEMORY or (example := node.all_input_nodes[0].meta.get("val")) is None:
        return False
    # The strides that `as_strided` names fit a dense copy only if its input was dense before.
    return node.target is not aten.as_strided.default or example.is_contiguous()


class _FxWriter:
    def __init__(self, module: fx.GraphModule, values: Mapping[fx.Node, Value]) -> None:
        self._module, self._graph, self._values = module, module.graph, values
        self._arguments_as_read = {node: (node.args, node.kwargs) for node in module.graph.nodes}
        self._written: dict[Value, fx.Node] = {}
        self._replaced: list[fx.Node] = []
        self._roles: dict[Value | None, str] = {}
        self._numbers = count()
        self._place: fx.Node

    def write(self, node: Node, place: fx.Node, source: Node | None) -> None:
        self._place = place
        with self._graph.inserting_before(place):
            result = self._emit(node, source)
            if node.y.origin is None and (isinstance(node.op, ops.Conv) or self._moves_a_bare_conv(node)):
                result.meta[WITH_BIAS] = place.name
            is_split = _gives_tuple(result) and not (source and source.y.origin is source.origin)
            for index, value in enumerate(node.outputs):
                self._define(value, self._call(operator.getitem, result, index) if is_split else result)

    def _moves_a_bare_conv(self, node: Node) -> bool:
        source = self._written.get(node.x) if isinstance(node.op, ops.Transpose) else None
        return source is not None and WITH_BIAS in source.meta

    def finish(self) -> None:
        while self._replaced:
            node = self._replaced.pop()
            if not node.users and not torch_internals.is_erased(node) and node.op != "placeholder":
                self._replaced += node.all_input_nodes
                self._graph.erase_node(node)
        self._restore_strides()
        named = {value.name: node for value, node in self._written.items() if value.has_fixed_name}
        for name in named.keys() - {node.name for node in self._graph.nodes}:
            named[name].name = name
        end = self._graph.output_node()
        for node in ancestry([n for n in self._graph.nodes if n is not end], lambda n: n.all_input_nodes):
            end.prepend(node)
        # A converted graph is mostly new nodes, whose types the later choices of memory need to know.
        examples = [node.meta.get("val") for node in self._graph.nodes]
        if named and (mode := torch_internals.detect_fake_mode(examples)):
            functional.describe_new_nodes(self._graph, self._module, mode)
        self._module.recompile()

    def _restore_strides(self) -> None:
        """Make the inputs of operators that read raw memory contiguous, as a rewrite may change strides."""
        if not self._written:
            return
        for node in list(filter(_needs_dense_input, self._graph.nodes)):
            x = node.all_input_nodes[0]
            with self._graph.inserting_before(node):
                dense = self._graph.call_function(aten.contiguous.default, (x,))
            dense.meta.update({key: x.meta[key] for key in ("val", "nn_module_stack") if key in x.meta})
            node.replace_input_with(x, dense)

    def _emit(self, node: Node, source: Node | None) -> fx.Node:
        op = node.op
        if isinstance(op, ops.Constant):
            return self._store(node.y)
        if isinstance(op, ops.Dense) and not node.keeps_operator:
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
            return self._conv(node)
        if isinstance(op, ops.ConvRelu):
            conv, padding = op.conv, [before for before, _ in op.conv.pads or ()]
            settings = (list(conv.strides), padding, list(conv.dilations), conv.groups)
            call = self._call(torch.ops.normfuse.conv_relu.default, *node.inputs, *settings)
            call.meta[KERNEL_SITE] = op.site
            return call
        if isinstance(op, ops.ChannelsLast):
            self._roles[node.y] = op.role
            return self._channels_last(node.x, op.role)
        if isinstance(op, ops.BatchNorm) and source is None:
            return self._call(aten.batch_norm.default, *node.inputs, False, 0.0, op.eps, True)
        if isinstance(op, ops.StandardNorm):
            return self._norm(node, op)
        if isinstance(op, ops.Kernel):
            kernel, arguments = operator_call(op.spec, [self._get(value) for value in node.operands])
            call = self._call(kernel, *arguments)
            call.meta[KERNEL_SITE] = op.site
            return call
        if source is None or (isinstance(op, ops.Function) and op != source.op):
            return self._new_step(node, op)
        if isinstance(op, ops.Concat):
            return self._call(aten.cat.default, [self._get(value) for value in node.operands], op.axis)
        return self._changed(node, source)

    def _changed(self, node: Node, source: Node) -> fx.Node:
        """Copy the call that `source` was read from, with the operands, types and epsilon of `node`."""
        origin, pairs = node.origin, list(zip(source.operands, node.operands, strict=True))
        is_retyped = any(old.dtype != new.dtype for old, new in pairs)
        if (
            is_retyped
            and isinstance(node.op, ops.Reshape | ops.Cast)
            and "other" in functional.arguments(origin)
        ):
            # The tensor whose type it took may have another one now.
            return self._call(
                aten.to.device, node.x, origin.meta["val"].device, getattr(torch, str(node.y.dtype))
            )
        swaps = {old.source or old: new.source or new for old, new in pairs}

        def operand(given: fx.Node) -> fx.Node:
            value = self._values[given]
            # A constant that the op holds, such as a bound, follows the data.
            if is_retyped and value not in swaps and value.dtype == "float32":
                return self._get(in_type(value, str(node.x.dtype)))
            return self._get(swaps.get(value, value))

        args, kwargs = fx.map_arg(self._arguments_as_read[origin], operand)
        copy = self._call(origin.target, *args, **kwargs)
        copy.meta.update(origin.meta)
        for old, new in pairs:
            is_number = old.origin is None and old.source is None
            if is_number and new.scalar() != old.scalar():
                _set_argument(copy, old.name, new.scalar())
        if (eps := getattr(node.op, "eps", None)) != getattr(source.op, "eps", None):
            _set_argument(copy, "eps", eps)
        if is_retyped:
            self._give_type(copy, node)
        return copy

    def _give_type(self, call: fx.Node, node: Node) -> None:
        """Set a copied call's `dtype` argument and fake value to the types of the node's outputs."""
        half = next((value.dtype for value in node.outputs if value.dtype in ("float16", "bfloat16")), None)
        arguments = functional.arguments(call) if node.operator else {}
        takes_its_type = isinstance(node.op, ops.ShapeOf) and "dtype" in arguments
        if takes_its_type or (half and arguments.get("dtype") == torch.float32):
            _set_argument(call, "dtype", getattr(torch, str(node.y.dtype)))
        if half:
            call.meta["val"] = _retyped(call.meta["val"], getattr(torch, half))

    def _new_step(self, node: Node, op: ops.Op) -> fx.Node:
        """Write an op that a pass added, and that has no node in the graph to copy."""
        if isinstance(op, ops.Sum):
            options = {} if op.coefficients[1] == 1 else {"alpha": op.coefficients[1]}
            return self._call(aten.add.Tensor, *node.inputs, **options)
        if isinstance(op, ops.Function):
            bounds = {"at_least": ["min"], "at_most": ["max"], "clip": ["min", "max"]}[op.name]
            return self._call(aten.clamp.default, node.x, **dict(zip(bounds, op.parameters, strict=True)))
        if isinstance(op, ops.RaiseFinite):
            raised = self._call(aten.clamp_min.default, node.x, op.floor)
            return self._call(aten.where.self, self._call(aten.isinf.default, node.x), node.x, raised)
        if isinstance(op, ops.Product):
            x, factor = node.operands
            is_number = factor.origin is None and factor.is_constant and factor.shape == ()
            call = aten.mul.Tensor if op.exponents[1] == 1 else aten.div.Tensor
            return self._call(call, x, factor.scalar() if is_number else factor)
        if isinstance(op, ops.MultiplyAdd):
            return self._call(aten.addcmul.default, *node.inputs)
        if isinstance(op, ops.Cast):
            return self._call(aten._to_copy.default, node.x, dtype=getattr(torch, str(node.y.dtype)))
        if isinstance(op, ops.Rotate):
            # Quantizers take a `matmul` or a `linear` with a constant for a layer, also after an export.
            size = node.operands[1].dims[0]
            blocks = self._call(aten.unflatten.int, node.x, -1, [divide(node.y.dims[-1], size), size])
            product = self._call(aten.einsum.default, "...i,ij->...j", [blocks, self._get(node.operands[1])])
            return self._call(aten.flatten.using_ints, product, -2)
        if isinstance(op, ops.Transpose):
            return self._call(aten.permute.default, node.x, list(op.order))
        if isinstance(op, ops.Reshape):
            return self._call(aten.clone.default, node.x)
        assert isinstance(op, ops.Correction)
        return self._correction(node, op)

    def _conv(self, node: Node) -> fx.Node:
        target, x, role = node.origin.target, self._get(node.x), self._roles.get(node.weight)
        names = [argument.name for argument in torch_internals.schema(target).arguments]
        given = dict(zip(names, node.origin.args, strict=False)) | dict(node.origin.kwargs)
        options = {name: given[name] for name in names[3:] if name in given}
        sizes = list(node.origin.args[0].meta["val"].shape)
        # Torch makes the input of a 1D convolution contiguous, so a sequence goes in as a thin image.
        if axis := _thin_axis(node.weight, role):
            target, x = _IN_2D[target], self._call(aten.unsqueeze.default, x, axis)
            options = {name: _in_2d(name, value, axis) for name, value in options.items()}
            sizes.insert(axis, 1)
        call = self._call(target, x, *node.inputs[1:], **options)
        if role == "packed weight" and node.x.dtype == "float32":
            packing.mark(call, sizes)
        return self._call(aten.squeeze.dim, call, axis) if axis else call

    def _channels_last(self, x: Value, role: str) -> fx.Node:
        rank = len(x.dims)
        if axis := _thin_axis(x, role):
            return self._store(replace(x, load=lambda: np.expand_dims(x.array(), axis)), torch.channels_last)
        if rank == 3:
            rows = self._call(aten.contiguous.default, self._call(aten.transpose.int, x, 1, 2))
            return self._call(aten.transpose.int, rows, 1, 2)
        if not x.is_constant:
            return self._call(aten.contiguous.default, x, memory_format=CHANNELS_LAST[rank])
        is_stored = x.origin is not None and x.origin.op == "get_attr" and role != "packed weight"
        if is_stored and _is_channels_last(operator.attrgetter(x.origin.target)(self._module)):
            return x.origin
        return self._store(x, CHANNELS_LAST[rank])

    def _norm(self, node: Node, op: ops.StandardNorm) -> fx.Node:
        if op.form == "group":
            groups = op.groups or self._call(aten.sym_size.int, node.x, 1)
            return self._call(aten.group_norm.default, node.x, groups, node.weight, node.bias, op.eps)
        shape = list(node.x.dims[-op.rank :])
        if op.form == "layer":
            return self._call(aten.layer_norm.default, node.x, shape, node.weight, node.bias, op.eps)
        return self._call(aten.rms_norm.default, node.x, shape, node.weight, op.eps)

    def _correction(self, node: Node, op: ops.Correction) -> fx.Node:
        count = self._call(aten.new_ones.default, node.x, [])
        for axis in op.axes:
            count = self._call(aten.mul.Tensor, count, self._call(aten.sym_size.int, node.x, axis))
        rest = self._call(aten.sub.Tensor, count, op.correction)
        return self._call(aten.sqrt.default, self._call(aten.div.Tensor, count, rest))

    def _call(self, target: Any, *args: Any, **kwargs: Any) -> fx.Node:
        origins = tuple(self._get(arg) if isinstance(arg, Value) else arg for arg in args)
        call = self._graph.call_function(target, origins, kwargs)
        call.meta["nn_module_stack"] = self._place.meta.get("nn_module_stack", {})
        return call

    def _get(self, value: Value) -> fx.Node:
        if value not in self._written and value.origin is None:
            self._written[value] = self._store(value)
        return self._written.get(value, value.origin)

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
        if (old := value.origin) is not None:
            old.replace_all_uses_with(result)
            old.name, result.name = result.name, old.name
            result.meta["val"] = old.meta["val"]
            self._replaced.append(old)


def _set_argument(node: fx.Node, name: str, value: Any) -> None:
    names = [argument.name for argument in torch_internals.schema(node.target).arguments][: len(node.args)]
    if name in names:
        node.update_arg(names.index(name), value)
    else:
        node.update_kwarg(name, value)


def _retyped(example: Any, dtype: torch.dtype) -> Any:
    """Fake results with `dtype` for float32. Tracing the call again would give run-time sizes new symbols."""

    def retyped(tensor: Any) -> torch.Tensor:
        if tensor.dtype != torch.float32:
            return tensor
        mode = tensor.fake_mode
        with torch_internals.enable_python_dispatcher(), mode, mode.shape_env.suppress_guards():
            return torch.empty_strided(tensor.shape, tensor.stride(), dtype=dtype, device=tensor.device)

    return torch_internals.pytree.tree_map_only(torch.Tensor, retyped, example)


def _thin_axis(weight: Value | None, role: str | None) -> int:
    """The axis of size 1 that makes a channels-last 1D convolution a 2D one, or 0 for any other."""
    if weight is None or role in (None, "tensor") or len(weight.dims) != 3:
        return 0
    # oneDNN's depthwise kernel takes a large dilation only down a column, and is 70 times slower otherwise.
    return 3 if weight.dims[1] == 1 else 2


def _in_2d(name: str, setting: Any, thin_axis: int) -> Any:
    """A 1D convolution's setting, for the 2D one."""
    if name not in _ALONG_A_THIN_AXIS or isinstance(setting, str):
        return setting
    sizes = [setting if isinstance(setting, int) else setting[0]]
    sizes.insert(thin_axis - 2, _ALONG_A_THIN_AXIS[name])
    return sizes


def _gives_tuple(node: fx.Node) -> bool:
    schema = torch_internals.schema(node.target)
    return schema is not None and (
        len(schema.returns) > 1 or isinstance(schema.returns[0].type, torch.ListType)
    )


def _has_shape(example: torch.Tensor, shape: torch.Size) -> bool:
    """True if a tensor has this static shape. Comparing a symbolic size with a number would specialize it."""
    return all(isinstance(size, int) for size in example.shape) and example.shape == shape


def _is_channels_last(tensor: torch.Tensor) -> bool:
    memory_format = CHANNELS_LAST.get(tensor.dim())
    return bool(
        memory_format and tensor.is_contiguous(memory_format=memory_format) and not tensor.is_contiguous()
    )
