"""How each framework's form of a net is optimized, run and inspected."""

import functools
import math
import operator
from itertools import combinations

import numpy as np
import onnx
import onnx_ir as ir
import onnxruntime
import torch
from onnx import TensorProto, numpy_helper
from torch import fx
from torch._dynamo.source import ConstantSource
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.fx.experimental.symbolic_shapes import DimDynamic, ShapeEnv

import normfuse
from normfuse.frontends.torch.rewriting import rewrite
from normfuse.kernels.ort_library import library_for
from normfuse.modules.capture import capture
from normfuse.passes.compiler import compile_graph
from tests.fuzz.net import to_numpy

_STOOD_IN_FOR = (TensorProto.DOUBLE, TensorProto.BFLOAT16)


class Onnx:
    """ONNX Runtime lacks most operators in float64 and bfloat16, so models are run with float32 for those."""

    finest = torch.float32

    def __init__(self, net, target):
        self._net, self._target, self.original = net, target, net.to_onnx()
        if "bfloat16" in self.show(self.original):
            self._target = "portable"  # A kernel would not take the float32 that stands in for it.
        if net.chance(0.3):
            self.original = onnx.shape_inference.infer_shapes(self.original)

    def optimize(self, model):
        before = model.SerializeToString()
        result = normfuse.optimize(model, target=self._target, verify=False)
        assert model.SerializeToString() == before, "the input was changed"
        return result.model, result.report.remarks

    def contents(self, model):
        return [part.SerializeToString() for part in (*model.graph.node, *model.graph.initializer)]

    def show(self, model):
        return onnx.printer.to_text(model)

    def check_valid(self, model):
        onnx.checker.check_model(model, full_check=True)
        assert model.graph.output == self.original.graph.output
        count = len(self._net.inputs)
        assert model.graph.input[:count] == self.original.graph.input[:count]

    def run(self, model):
        options = onnxruntime.SessionOptions()
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
        options.intra_op_num_threads, options.log_severity_level = 1, 4
        if self._target != "portable" and (library := library_for(ir.from_proto(model))):
            options.register_custom_ops_library(str(library))
        runnable = onnx.ModelProto.FromString(model.SerializeToString())
        _retype(runnable.graph)
        session = onnxruntime.InferenceSession(runnable.SerializeToString(), options)
        names = [tensor.name for tensor in self._net.inputs]
        arrays = (
            [to_numpy(x if x.dtype == torch.float16 else x.float()) for x in f] for f in self._net.feeds()
        )
        return [session.run(None, dict(zip(names, feed, strict=True))) for feed in arrays]


def _retype(graph):
    attributes = [attribute for node in graph.node for attribute in node.attribute]
    for value in (*graph.input, *graph.output, *graph.value_info):
        if value.type.tensor_type.elem_type in _STOOD_IN_FOR:
            value.type.tensor_type.elem_type = TensorProto.FLOAT
    for tensor in (*graph.initializer, *(attribute.t for attribute in attributes)):
        if tensor.data_type in _STOOD_IN_FOR:
            tensor.CopyFrom(numpy_helper.from_array(numpy_helper.to_array(tensor).astype("f"), tensor.name))
    for attribute in attributes:
        if attribute.name == "to" and attribute.i in _STOOD_IN_FOR:
            attribute.i = TensorProto.FLOAT
        if attribute.HasField("g"):
            _retype(attribute.g)


class FlatGraph:
    """The graph that capturing a module would give, without the cost of capturing one."""

    finest = torch.float64

    def __init__(self, net, target):
        self._net, self._target, self.original = net, target, net.to_torch()

    def optimize(self, model):
        annotate(model, self._net.feeds())
        rewritten, compiled = rewrite(model, self._target, compile_graph)
        return rewritten, compiled.remarks

    def contents(self, model):
        calls = [(node.op, node.target, str(node.args), str(node.kwargs)) for node in model.graph.nodes]
        tensors = (getattr(model, node.target) for node in model.graph.find_nodes(op="get_attr"))
        return calls, [to_numpy(tensor).tobytes() for tensor in tensors]

    def show(self, model):
        return model.code

    def check_valid(self, model):
        model.graph.lint()

    def run(self, model):
        with torch.no_grad():
            results = [model(*feed) for feed in self._net.feeds()]
        assert [y.dtype for y in results[0]] == [y.dtype for y in self._net.outputs]
        return [[y.double().numpy() for y in outputs] for outputs in results]


class _Wrapper(torch.nn.Module):
    def __init__(self, inner):
        super().__init__()
        self.inner = inner

    def forward(self, *inputs):
        return self.inner(*inputs)


class Module(FlatGraph):
    """Through `normfuse.optimize`, which traces again for other sizes."""

    def __init__(self, net, target):
        super().__init__(net, target)
        self.original = _Wrapper(self.original).eval()

    def optimize(self, model):
        result = normfuse.optimize(model, tuple(self._net.feeds()[0]), target=self._target, verify=False)
        return result.model, result.report.remarks

    def contents(self, model):
        """Node and weight names differ from one capture to the next."""
        graphs = [part.graph for part in capture(model, tuple(self._net.feeds()[0])).parts]
        tensors = sorted(to_numpy(t).tobytes() for graph in graphs for t in graph.state_dict().values())
        return [n.target for g in graphs for n in g.graph.nodes if n.op == "call_function"], tensors

    def show(self, model):
        return "\n".join(module.code for module in model.modules() if isinstance(module, fx.GraphModule))

    def check_valid(self, model):
        assert isinstance(model, torch.nn.Module) and not model.training


def interpret(module, feed, call=lambda node, args: node.target(*args, **node.kwargs), keep=lambda _, v: v):
    """Every node's value. `call` computes one, and `keep` may change it."""
    values, inputs = {}, iter(feed)
    for node in module.graph.nodes:
        if node.op == "call_function":
            values[node] = keep(node, call(node, fx.map_arg(node.args, values.__getitem__)))
        elif node.op != "output":
            value = next(inputs) if node.op == "placeholder" else operator.attrgetter(node.target)(module)
            values[node] = keep(node, value)
    return values


def annotate(module, feeds):
    """Give each node an example value. Sizes that differ between the feeds become symbols."""
    runs = [interpret(module, feed) for feed in feeds]
    sizes = (pair for a, b in zip(feeds[0], feeds[-1], strict=True) for pair in _size_pairs(a, b))
    roots = tuple(sorted({(a, b) for a, b in sizes if a != b}))
    for node, first in runs[0].items():
        node.meta["val"] = _example(first, runs[-1][node], roots) if roots else first


def _size_pairs(first, second):
    return tuple(zip(first.shape, second.shape, strict=True))


def _example(first, second, roots):
    if isinstance(first, list | tuple):
        return [_example(a, b, roots) for a, b in zip(first, second, strict=True)]
    if isinstance(first, int):
        return _size((first, second), roots)
    return first if first.shape == second.shape else _fake(_size_pairs(first, second), first.dtype, roots)


FAKES = FakeTensorMode(shape_env=ShapeEnv())


@functools.lru_cache(4096)
def _fake(pairs, dtype, roots):
    with FAKES:
        return torch.empty([_size(pair, roots) for pair in pairs], dtype=dtype)


@functools.cache
def _size(pair, roots):
    """As a multiple of a product of the inputs' sizes, or else as a symbol of its own."""
    for factors in (chosen for count in range(4) for chosen in combinations(roots * 3, count)):
        products = np.prod([(1, 1), *factors], axis=0)
        if (multiple := pair[0] // int(products[0])) and tuple(multiple * products) == pair:
            return math.prod(map(_symbol, factors), start=multiple)
    return _symbol(pair)


@functools.cache
def _symbol(pair):
    env, source, hint = FAKES.shape_env, ConstantSource("size_{}_{}".format(*pair)), max(pair)
    return env.create_symintnode(env.create_symbol(hint, source, DimDynamic.DYNAMIC), hint=hint)
