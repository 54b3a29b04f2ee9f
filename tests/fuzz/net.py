"""A model that is described once, and comes out both as ONNX and as a flat ATen graph."""

import operator
import random
from dataclasses import dataclass
from itertools import count

import numpy as np
import onnx
import torch
from onnx import helper, numpy_helper
from torch import fx

ONNX_TYPES = {
    torch.float32: onnx.TensorProto.FLOAT,
    torch.float64: onnx.TensorProto.DOUBLE,
    torch.float16: onnx.TensorProto.FLOAT16,
    torch.bfloat16: onnx.TensorProto.BFLOAT16,
    torch.int64: onnx.TensorProto.INT64,
}


class Unfit(Exception):
    """An operator does not take these operands."""


@dataclass(frozen=True, eq=False)
class Tensor:
    """One value, in both graphs. It may also be a size."""

    net: "Net"
    node: fx.Node
    name: str

    @property
    def samples(self):
        """What it is on each of the net's feeds."""
        return self.net.samples[self.node]

    @property
    def dtype(self):
        return self.samples[0].dtype

    @property
    def shape(self):
        """With None for a size that differs between the feeds."""
        sizes = zip(*(sample.shape for sample in self.samples), strict=True)
        return tuple(size[0] if len(set(size)) == 1 else None for size in sizes)

    @property
    def rank(self):
        return self.samples[0].dim()


class Net:
    """ATen operators run as they are added, once for each feed, which is how shapes are known."""

    def __init__(self, opset=23, *, feeds=1, seed=None):
        self.opset, self.samples, self.inputs, self.outputs = opset, {}, [], []
        self.graph, self.weights = fx.Graph(), {}
        self.nodes, self.initializers = [], []
        self._feeds, self._numbers = range(feeds), count()
        self.reseed(seed)

    def reseed(self, seed):
        self._varies = seed is not None
        self.random, self.numbers = random.Random(seed or 0), np.random.default_rng(seed or 0)

    def choose(self, *spellings):
        """One of several ways to say the same. A net without a seed takes the first."""
        return self.random.choice(spellings) if self._varies else spellings[0]

    def chance(self, probability):
        return self._varies and self.random.random() < probability

    def input(self, shape, dtype=torch.float32):
        """A size that is a tuple is dynamic, and holds what it is on each feed."""
        shapes = [[size[feed] if isinstance(size, tuple) else size for size in shape] for feed in self._feeds]
        name = f"input{len(self.inputs)}"
        with self.graph.inserting_after(self.inputs[-1].node if self.inputs else self.graph._root):
            node = self.graph.placeholder(name)
        self.samples[node] = [torch.tensor(self.numbers.normal(0.3, 1, s), dtype=dtype) for s in shapes]
        self.inputs.append(Tensor(self, node, name))
        return self.inputs[-1]

    def constant(self, values, dtype=torch.float32):
        tensor = torch.tensor(np.asarray(values), dtype=dtype)
        target = f"weight{len(self.weights)}"
        self.weights[target] = tensor
        node = self.graph.create_node("get_attr", target, name=target)
        self.samples[node] = [tensor] * len(self._feeds)
        return Tensor(self, node, self._store(to_numpy(tensor)))

    def aten(self, target, *args, **kwargs):
        """Add a node to the ATen graph alone."""
        args = fx.node.map_aggregate(args, lambda arg: arg.node if isinstance(arg, Tensor) else arg)
        try:
            samples = [target(*self._on_feed(args, feed), **kwargs) for feed in self._feeds]
        except (RuntimeError, IndexError, ValueError) as error:
            raise Unfit from error
        node = self.graph.create_node("call_function", target, args, kwargs, f"n{next(self._numbers)}")
        self.samples[node] = samples
        return node

    def item(self, node, index):
        return self.aten(operator.getitem, node, index)

    def onnx(self, op_type, *inputs, outputs=1, **attributes):
        """Add a node to the ONNX graph alone. An input may be a list of integers or an array."""
        names = [self._onnx_name(given) for given in inputs]
        while names and not names[-1]:
            names.pop()
        results = [f"v{next(self._numbers)}" for _ in range(outputs)]
        self.nodes.append(helper.make_node(op_type, names, results, f"{op_type}_{results[0]}", **attributes))
        return results[0] if outputs == 1 else results

    def onnx_since(self, opset, op_type, x, operands, **attributes):
        """The same for an operator whose attributes `operands` became inputs at `opset`."""
        if self.opset >= opset:
            return self.onnx(op_type, x, *operands.values(), **attributes)
        plain = {name: v.item() if isinstance(v, np.ndarray) else v for name, v in operands.items()}
        return self.onnx(op_type, x, **plain, **attributes)

    def both(self, node, name):
        return Tensor(self, node, name)

    def output(self, *tensors):
        self.outputs += [tensor for tensor in dict.fromkeys(tensors) if tensor not in self.outputs]
        return self

    def feeds(self):
        return [[tensor.samples[feed] for tensor in self.inputs] for feed in self._feeds]

    def to_torch(self):
        needed = {tensor.node for tensor in (*self.inputs, *self.outputs)}
        for node in reversed(self.graph.nodes):
            needed.update(node.all_input_nodes if node in needed else ())
        graph, copies = fx.Graph(), {}
        for node in filter(needed.__contains__, self.graph.nodes):
            copies[node] = graph.node_copy(node, copies.__getitem__)
        graph.output(tuple(copies[tensor.node] for tensor in self.outputs))
        return fx.GraphModule({name: weight.clone() for name, weight in self.weights.items()}, graph)

    def to_onnx(self):
        needed, nodes = {tensor.name for tensor in self.outputs}, []
        for node in reversed(self.nodes):
            if needed.intersection(node.output):
                nodes.insert(0, node)
                needed.update(_names_read(node))
        stored = [tensor for tensor in self.initializers if tensor.name in needed]
        inputs = [describe(tensor, named=True) for tensor in self.inputs]
        opsets = [helper.make_opsetid("", self.opset)]
        version = 3 if self.opset <= 9 else helper.find_min_ir_version_for(opsets)
        if version < 4:
            inputs += [helper.make_tensor_value_info(t.name, t.data_type, t.dims) for t in stored]
        graph = helper.make_graph(nodes, "net", inputs, [describe(y) for y in self.outputs], stored)
        return helper.make_model(graph, opset_imports=opsets, ir_version=version)

    def _on_feed(self, args, feed):
        return fx.map_arg(args, lambda node: self.samples[node][feed])

    def _onnx_name(self, given):
        if isinstance(given, list | tuple | np.ndarray):
            return self._store(given if isinstance(given, np.ndarray) else np.array(given, np.int64))
        return given.name if isinstance(given, Tensor) else given or ""

    def _store(self, array):
        tensor = numpy_helper.from_array(array, f"c{next(self._numbers)}")
        if self.chance(0.15):
            return self.onnx("Constant", value=tensor)
        self.initializers.append(tensor)
        return tensor.name


def _names_read(node):
    inner = (name for attribute in node.attribute for n in attribute.g.node for name in _names_read(n))
    return [*node.input, *inner]


def describe(tensor, *, named=False):
    """Dynamic sizes that are equal on every feed get one name."""
    sizes = zip(tensor.shape, tensor.samples[0].shape, tensor.samples[-1].shape, strict=True)
    dims = [f"size_{first}_{last}" if named and size is None else size for size, first, last in sizes]
    return helper.make_tensor_value_info(tensor.name, ONNX_TYPES[tensor.dtype], dims)


def numpy_type(dtype):
    return helper.tensor_dtype_to_np_dtype(ONNX_TYPES[dtype])


def to_numpy(tensor):
    return tensor.double().numpy().astype(numpy_type(tensor.dtype))
