"""A case as something to call: in torch and in ONNX Runtime, with the kernel and with each peer."""

from functools import partial

import onnx_ir as ir
import onnxruntime as ort
import torch

from normfuse.doctor.cases import EPS
from normfuse.formats.onnx_node import DOMAIN, VERSION, node_for
from normfuse.kernels.ort_library import library_for
from normfuse.runtime.cpu import launcher
from normfuse.runtime.torch import operator_call
from normfuse.runtime.torch.geometry import geometry_of


class Fused(torch.nn.Module):
    """The operator, as an optimized graph calls it."""

    def __init__(self, case, eager):
        super().__init__()
        self.operator, (self.text, self.weights) = operator_call(case.spec, list(eager.parameters()))

    def forward(self, *inputs):
        return self.operator(self.text, [*inputs, *self.weights])


def bare_kernel(case, eager, inputs):
    """The kernel alone, writing to outputs that exist already."""
    operands = [*inputs, *eager.parameters()]
    geometry = geometry_of(case.spec, operands)
    tensors = [*operands, *(inputs[0].clone() for _ in range(len(case.spec.outputs)))]
    launch = launcher(geometry.variant, geometry.sizes, inputs[0].device)
    return lambda: launch(*map(torch.Tensor.data_ptr, tensors))


def session(model, *, disabled=(), library=None):
    """Sessions share one thread pool. With one each, the idle one would spin on the other's cores."""
    options = ort.SessionOptions()
    options.use_per_session_threads = False
    if library:
        options.register_custom_ops_library(str(library))
    return ort.InferenceSession(model, options, disabled_optimizers=set(disabled))


def onnx_calls(case, eager, inputs):
    """The kernel, and the forms that ONNX Runtime has for the same thing."""
    feed = {
        name: x.unsqueeze(0).numpy() if x.dim() == 2 else x.numpy()
        for name, x in zip("xr", inputs, strict=False)
    }

    def call(write):
        tape = ir.tape.Tape()
        values = [ir.val(name, ir.DataType.FLOAT, ir.Shape(x.shape)) for name, x in feed.items()]
        weights = [tape.initializer(ir.tensor(p.numpy()), name=n) for n, p in eager.named_parameters()]
        outputs = write(case, tape, values, weights)[: len(case.spec.outputs)]
        for output in outputs:
            output.type, output.shape = values[0].type, values[0].shape
        opsets = {"": 23, "com.microsoft": 1, DOMAIN: VERSION}
        graph = ir.Graph(
            values, outputs, nodes=tape.nodes, initializers=tape.initializers, opset_imports=opsets, name="g"
        )
        model = ir.Model(graph, ir_version=11)
        proto = ir.to_proto(model).SerializeToString()
        return partial(
            session(proto, disabled=["SkipLayerNormFusion"], library=library_for(model)).run, None, feed
        )

    return call(_kernel), [call(_unfused), *([call(_skip_norm)] if case.spec.tensors else [])]


def _kernel(case, tape, values, weights):
    op_type, attributes = node_for(case.spec, "cpu")
    count = len(case.spec.outputs)
    return tape.op_multi_out(op_type, [*values, *weights], attributes, domain=DOMAIN, num_outputs=count)


def _skip_norm(case, tape, values, weights):
    op_type = "SkipLayerNormalization" if case.spec.kind == "layer" else "SkipSimplifiedLayerNormalization"
    count = 4 if len(case.spec.outputs) > 1 else 1
    outputs = tape.op_multi_out(
        op_type, [*values, *weights], {"epsilon": EPS}, domain="com.microsoft", num_outputs=count
    )
    return outputs[0], outputs[-1]


def _unfused(case, tape, values, weights):
    spec, eps = case.spec, {"epsilon": EPS}

    def constant(value):
        return tape.op("Constant", [], {"value": ir.tensor(torch.as_tensor(value).numpy())})

    x = tape.op("Add", values) if spec.tensors else values[0]
    if spec.kind == "group" and spec.groups == spec.channels:
        y = tape.op("InstanceNormalization", [x, *weights], eps)
    elif spec.kind == "group":  # As torch exports it, which is faster than GroupNormalization.
        unit = [constant([value] * spec.groups) for value in (1.0, 0.0)]
        y = tape.op(
            "InstanceNormalization", [tape.op("Reshape", [x, constant([0, spec.groups, -1])]), *unit], eps
        )
        y = tape.op("Reshape", [y, constant(case.shape)])
        for op_type, weight in zip(("Mul", "Add"), weights, strict=True):
            y = tape.op(op_type, [y, tape.op("Reshape", [weight, constant(case.channel_shape)])])
    elif spec.kind == "affine":
        statistics = [constant([value] * spec.channels) for value in (0.0, 1.0)]
        y = tape.op("BatchNormalization", [x, *weights, *statistics], {"epsilon": 1e-12})
    elif spec.axis == 1:
        y = tape.op("LayerNormalization", [tape.op("Transpose", [x], {"perm": [0, 2, 3, 1]}), *weights], eps)
        y = tape.op("Transpose", [y], {"perm": [0, 3, 1, 2]})
    else:
        y = tape.op("LayerNormalization" if spec.kind == "layer" else "RMSNormalization", [x, *weights], eps)
    if case.activation:
        y = (
            tape.op("Relu", [y])
            if case.activation == "relu"
            else tape.op("Mul", [y, tape.op("Sigmoid", [y])])
        )
    return y, x
