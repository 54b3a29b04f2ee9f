"""One case, both frontends: optimize it with verification off, and hold the result against the original."""

import copy
import io
import warnings
from collections import Counter
from dataclasses import dataclass

import numpy as np
import onnx
import onnxruntime
import torch
from torch import nn

import normfuse

FAMILIES = {
    "batch_norm": ("BatchNormalization", "batch_norm", "_native_batch_norm_legit_no_training"),
    "conv": ("Conv", "ConvTranspose", *(f"conv{t}{n}d" for t in ("", "_transpose") for n in (1, 2, 3))),
    "mul": ("Mul", "Div", "mul", "div", "addcmul"),
    "add": ("Add", "Sub", "add", "sub"),
    "concat": ("Concat", "cat"),
    "reduce": (
        *("ReduceMean", "ReduceSum", "ReduceL2", "ReduceSumSquare"),
        *("mean", "sum", "var", "std", "var_mean", "linalg_vector_norm", "_weight_norm"),
    ),
    "kernel": ("norm", "norm_and_sum", "norms"),
}


class Net(nn.Module):
    """`Net(lambda m, x: m.bn(m.conv(x)), conv=..., bn=...)`. Tensors become buffers."""

    def __init__(self, function, **parts):
        super().__init__()
        self.function = function
        for name, part in parts.items():
            (self.register_buffer if isinstance(part, torch.Tensor) else self.add_module)(name, part)

    def forward(self, *inputs):
        return self.function(self, *inputs)


def randomized(model, *, positive=False):
    """At their defaults a wrong fold looks right. Unless `positive`, weights are negative and zero too."""
    generator = torch.Generator().manual_seed(0)
    for layer in model.modules():
        if "Norm" not in type(layer).__name__:
            continue
        for name in ("weight", "bias", "running_mean", "running_var"):
            if isinstance(tensor := getattr(layer, name, None), torch.Tensor):
                tensor.data.normal_(generator=generator)
                if name == "running_var" or (name == "weight" and positive):
                    tensor.data.uniform_(0.5, 2, generator=generator)
                elif name == "weight":
                    tensor.data.view(-1)[:2] = torch.tensor([0.0, -1.5])[: tensor.numel()]
    return model.eval()


@dataclass
class Optimized:
    report: normfuse.Report
    operators: Counter
    model: object
    weights: list = ()
    """The tensors that a torch model's graph reads."""

    def count(self, family):
        return sum(self.operators[name] for name in FAMILIES.get(family, (family,)))

    @property
    def remarks(self):
        """The remarks, without those on layers that a case shares with others and never calls."""
        return [remark for remark in self.report.remarks if "runs no graph" not in remark.detail]

    @property
    def fates(self):
        """For each norm, the reason it stayed, or else its outcome."""
        return [str(r.reason if r.outcome == "kept" else r.outcome) for r in self.remarks]

    @property
    def kinds(self):
        return [remark.kind for remark in self.remarks]


def assert_close(actual, expected):
    """To a few roundings of the dtype at the size of the output."""
    assert len(actual) == len(expected)
    for got, wanted in zip(actual, expected, strict=True):
        if isinstance(wanted, torch.Tensor):
            eps = torch.finfo(wanted.dtype).eps
            assert got.dtype == wanted.dtype
            got, wanted = got.double().numpy(), wanted.double().numpy()
        else:
            eps = np.finfo(wanted.dtype).eps if wanted.dtype.kind == "f" else 0
            assert got.dtype == wanted.dtype
        assert got.shape == wanted.shape
        assert np.isfinite(wanted).all()
        roundings = 8 if eps > 1e-4 else 200
        np.testing.assert_allclose(got, wanted, rtol=0, atol=roundings * eps * np.abs(wanted).max())


def examples(shapes, dtype=torch.float32):
    generator = torch.Generator().manual_seed(1)
    return tuple(
        shape
        if isinstance(shape, torch.Tensor)
        else (torch.randn(shape, generator=generator) + 0.5).to(dtype)
        for shape in shapes
    )


def through_torch(model, *shapes, dtype=torch.float32, opset=None, dynamic=(), **options):
    inputs = examples(shapes, dtype)
    model = copy.deepcopy(model).to(dtype) if dtype != torch.float32 else model
    options = {"target": "portable", "verify": False} | options
    if dynamic:  # A module's first graph is for the example's sizes alone.
        free = torch.export.ShapesCollection()
        for tensor in inputs:
            free[tensor] = dict.fromkeys(dynamic, torch.export.Dim.AUTO)
        result = normfuse.optimize(torch.export.export(model, inputs, dynamic_shapes=free), **options)
        program, optimized = result.model, result.model.module()
    else:
        result = normfuse.optimize(model, inputs, **options)
        optimized = result.model.requires_grad_(False)
        with torch.no_grad(), warnings.catch_warnings(action="ignore"):
            program = torch.export.export(optimized, inputs)
    with torch.no_grad():
        for each in (optimized,) if dynamic else (optimized, program.module()):
            assert_close(*(torch.utils._pytree.tree_leaves(m(*inputs)) for m in (each, model)))
    names = (node.target._opname for node in program.graph.nodes if hasattr(node.target, "_opname"))
    stored = program.state_dict | program.constants
    specs = zip(program.graph.find_nodes(op="placeholder"), program.graph_signature.input_specs, strict=True)
    weights = [stored[spec.target].detach() for node, spec in specs if spec.target and node.users]
    return Optimized(result.report, Counter(name.rstrip("_") for name in names), optimized, weights)


def export(model, inputs, opset=17, dynamic=()):
    """By the legacy exporter, which is quick and, told so, folds nothing."""
    file, names = io.BytesIO(), [f"input{index}" for index in range(len(inputs))]
    with warnings.catch_warnings(action="ignore"):
        torch.onnx.export(
            model,
            inputs,
            file,
            dynamo=False,
            opset_version=opset,
            do_constant_folding=False,
            input_names=names,
            dynamic_axes={name: {axis: f"size{axis}" for axis in dynamic} for name in names},
        )
    return onnx.load_from_string(file.getvalue())


def through_onnx(model, *shapes, dtype=torch.float32, opset=17, dynamic=(), **options):
    inputs = examples(shapes, dtype)
    model = copy.deepcopy(model).to(dtype) if dtype != torch.float32 else model
    proto = export(model, inputs, min(opset, 20), dynamic)
    feeds = {f"input{index}": tensor.numpy() for index, tensor in enumerate(inputs)}
    return optimize_onnx(proto, feeds, opset=opset, **options)


def parse(text, opset=17, ir_version=10, **weights):
    """A graph in ONNX's text format, with arrays as initializers."""
    imports = f'"" : {opset}, "ai.onnx.ml" : 3, "com.microsoft" : 1, "local" : 1'
    model = onnx.parser.parse_model(f"<ir_version: {ir_version}, opset_import: [{imports}]>\n{text}")
    for name, array in weights.items():
        model.graph.initializer.append(onnx.numpy_helper.from_array(array, name))
    return model


def run_onnx(model, feeds, library=None):
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.log_severity_level = 3
    if library:
        options.register_custom_ops_library(str(library))
    session = onnxruntime.InferenceSession(model.SerializeToString(), options)
    return session.run(None, {i.name: feeds[i.name] for i in session.get_inputs()})


def all_nodes(graph):
    for node in graph.node:
        yield node
        for attribute in node.attribute:
            yield from all_nodes(attribute.g)


def random_feeds(model):
    random, stored = np.random.default_rng(2), {tensor.name for tensor in model.graph.initializer}
    return {
        value.name: random.normal(0.5, 1, [dim.dim_value or 3 for dim in tensor.shape.dim]).astype(
            onnx.helper.tensor_dtype_to_np_dtype(tensor.elem_type)
        )
        for value in model.graph.input
        if value.name not in stored and (tensor := value.type.tensor_type)
    }


def optimize_onnx(model, feeds=None, run=run_onnx, **options):
    from normfuse.frontends.onnx import files
    from normfuse.kernels.ort_library import library_for

    feeds, before = random_feeds(model) | (feeds or {}), model.SerializeToString()
    options = {"verify": False} | options
    result = normfuse.optimize(model, **options)
    assert model.SerializeToString() == before
    after = result.model
    if not any(node.op_type == "SimplifiedLayerNormalization" for node in after.graph.node):
        onnx.checker.check_model(after, full_check=True)
    assert [value.name for value in after.graph.output] == [value.name for value in model.graph.output]
    assert_close(run(after, feeds, library_for(files.load(after))), run(model, feeds))
    again = normfuse.optimize(after, **options)
    assert again.model == after, "a second run changed something"
    nodes = [
        node
        for body in (after.graph, *(f for f in after.functions if f.domain != "normfuse"))
        for node in all_nodes(body)
    ]
    names = ("norm" if "normfuse" in node.domain else node.op_type for node in nodes)
    return Optimized(result.report, Counter(names), after)
