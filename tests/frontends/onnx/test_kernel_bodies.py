"""A model with kernels loads without its library, and computes the same from the nodes' function bodies."""

from dataclasses import replace

import numpy as np
import onnx
import onnx_ir as ir
import onnxruntime
import pytest

import normfuse
from normfuse.formats.onnx_node import DOMAIN, VERSION, node_for
from normfuse.frontends.onnx.kernel_bodies import give_bodies, has_body
from normfuse.passes.expression import DEFINITIONS, PRIMITIVES, SYMBOLS, arity
from tests.kernels.cases import ADJACENT, BARE, CASES, Case, expected, spec
from tests.passes.frontends import assert_close, parse, random_feeds, run_onnx

BLOCK = """block (float[n, 6, 8] x) => (float[n, 6, 8] y) {
    product = MatMul(x, w)
    total = Add(product, x)
    norm = InstanceNormalization(total, weight, bias)
    y = LeakyRelu(norm)
}"""


def block(opset=17, ir_version=8):
    random = np.random.default_rng(0)
    shapes = {"w": (8, 8), "weight": (6,), "bias": (6,)}
    weights = {name: random.normal(size=shape).astype(np.float32) for name, shape in shapes.items()}
    model = parse(BLOCK, opset, ir_version, **weights)
    if ir_version < 4:
        model.graph.input.extend(
            onnx.helper.make_tensor_value_info(n, 1, shape) for n, shape in shapes.items()
        )
    return model


def check_body(case, opset):
    """In float32, where the formula leaves no doubt about rounding."""
    kernel = replace(
        case.spec, dtype="float32", then=case.spec.then and replace(case.spec.then, dtype="float32")
    )
    operands = replace(case, spec=kernel).operands()
    inputs = [
        ir.val(n, ir.DataType.FLOAT, ir.Shape(x.shape))
        for n, x in zip(kernel.operands, operands, strict=True)
    ]
    op_type, attributes = node_for(kernel, "cpu", len(case.shape))
    outputs = [ir.val(name, ir.DataType.FLOAT) for name in kernel.outputs]
    node = ir.node(op_type, inputs, attributes, domain=DOMAIN, outputs=outputs)
    graph = ir.Graph(inputs, outputs, nodes=[node], opset_imports={"": opset, DOMAIN: VERSION}, name="g")
    give_bodies(model := ir.Model(graph, ir_version=8))
    found = run_onnx(ir.to_proto(model), dict(zip(kernel.operands, operands, strict=True)))
    assert_close(found, [y.astype(np.float32) for y in expected(kernel, operands, found[0])])


@pytest.mark.parametrize("opset", [7, 10, 17, 23])
def test_each_body_gives_the_formula(opset):
    for case in (*CASES, *ADJACENT):
        if has_body(case.spec, opset):
            check_body(case, opset)


@pytest.mark.parametrize("function", sorted({*PRIMITIVES, *DEFINITIONS} - {*SYMBOLS}))
def test_each_function_has_a_body(function):
    arguments = ["abs(norm)" if function == "sqrt" else "norm", "0.3", "0.7"][: arity(function)]
    check_body(Case(spec("affine", 64, **BARE, after=(f"{function}({', '.join(arguments)})",)), (5, 64)), 13)


@pytest.mark.parametrize(("opset", "ir_version"), [(8, 3), (11, 6), (17, 8)])
def test_the_same_file_runs_with_and_without_its_library(tmp_path, opset, ir_version):
    original, path = block(opset, ir_version), tmp_path / "model.onnx"
    normfuse.optimize(original, target="cpu").save(path)
    onnx.checker.check_model(path, full_check=True)
    feeds = random_feeds(original)
    for has_library in (False, True):
        options = onnxruntime.SessionOptions()
        options.optimized_model_filepath = str(tmp_path / "loaded.onnx")
        if has_library:
            options.register_custom_ops_library(str(path.with_suffix(".ops.so")))
        session = onnxruntime.InferenceSession(path, options)
        assert_close(session.run(None, feeds), run_onnx(original, feeds))
        assert not session.get_overridable_initializers()
        assert has_library == any(
            node.domain == DOMAIN for node in onnx.load(tmp_path / "loaded.onnx").graph.node
        )


def test_bodies_follow_a_change_of_opset():
    original = block(11)
    upgraded = normfuse.optimize(
        normfuse.optimize(original, target="cpu").model, opset=21, target="cpu"
    ).model
    onnx.checker.check_model(upgraded, full_check=True)
    assert [node.domain for node in upgraded.graph.node] == ["", DOMAIN]
    assert_close(run_onnx(upgraded, feeds := random_feeds(original)), run_onnx(original, feeds))


@pytest.mark.parametrize(("opset", "shape"), [(11, (0, 6, 3, 3)), (17, (0, 6, 3, 3)), (17, (2, 6, 3, 0))])
def test_a_group_norms_body_takes_an_empty_tensor(opset, shape):
    text = "g (float[n,6,h,w] x) => (float[n,6,h,w] y) { v = InstanceNormalization(x, g, g) y = Relu(v) }"
    result = normfuse.optimize(parse(text, opset, g=np.ones(6, np.float32)), target="cpu", verify=False).model
    assert result.functions
    assert run_onnx(result, {"x": np.zeros(shape, np.float32)})[0].shape == shape
