"""Norm operators written as primitive ones, by `avoid` and on the way to an earlier opset."""

import numpy as np
import onnx
import pytest
import torch
from torch import nn

import normfuse
from normfuse import NormfuseError
from normfuse.driver.pipeline import rewrite
from tests.passes.frontends import (
    all_nodes,
    assert_close,
    optimize_onnx,
    parse,
    random_feeds,
    randomized,
    run_onnx,
)

NORMS = {
    "LayerNormalization<axis = 1, epsilon = 0.3>(x, plane, plane)": 17,
    "LayerNormalization(x, row)": 18,
    "RMSNormalization<epsilon = 1e-12>(x, row)": 23,
    "SimplifiedLayerNormalization<axis = -1>(x, row)": 14,
    "InstanceNormalization<epsilon = 0.1>(x, four, four)": 13,
    "GroupNormalization<num_groups = 2>(x, four, four)": 21,
    "GroupNormalization<num_groups = 2>(x, two, two)": 18,
}


def model_of(body, opset, dtype=np.float32, outputs=""):
    kind, random = (
        {np.float32: "float", np.float16: "float16", np.float64: "double"}[dtype],
        np.random.default_rng(0),
    )
    shapes = {"plane": (4, 4), "row": (4,), "four": (4,), "two": (2,)}
    weights = {name: random.normal(size=size).astype(dtype) for name, size in shapes.items() if name in body}
    return parse(f"g ({kind}[n, 4, 4] x) => ({kind}[n, 4, 4] y {outputs}) {{ {body} }}", opset, **weights)


def operators(model):
    return [node.op_type for node in all_nodes(model.graph) if node.op_type != "Constant"]


@pytest.mark.parametrize("call", NORMS)
def test_each_norm_becomes_primitive_operators(call):
    model, name = model_of(f"y = {call}", NORMS[call]), call.replace("(", "<").partition("<")[0]
    result = normfuse.optimize(
        model, avoid=[name, "InstanceNormalization", "LayerNormalization"], verify=False
    )
    assert not any("Normalization" in operator for operator in operators(result.model))
    feeds = random_feeds(model)
    assert_close(run_onnx(result.model, feeds), run_onnx(model, feeds))
    assert normfuse.optimize(model, avoid=name).report.verdict


def test_they_are_the_fewest_and_stay_so():
    model = model_of("y = RMSNormalization(x, row)", 23)
    result = optimize_onnx(model, avoid="LayerNormalization, RMSNormalization")
    assert operators(result.model) == ["Mul", "ReduceMean", "Add", "Sqrt", "Div", "Mul"]
    assert result.fates == ["avoided"]


def test_float16_neither_overflows_nor_loses_its_epsilon():
    model = model_of("y = RMSNormalization<epsilon = 1e-9>(x, row)", 23, np.float16)
    result = normfuse.optimize(model, avoid=["RMSNormalization"], verify=False).model
    x = np.array([3e4, 1e-5, 0], np.float16)[:, None, None] * np.ones((3, 4, 4), np.float16)
    (y,), weight = run_onnx(result, {"x": x}), onnx.numpy_helper.to_array(model.graph.initializer[0])
    wide = x.astype(np.float64)
    np.testing.assert_allclose(y, wide / np.sqrt(wide**2 + 1e-9) * weight, rtol=2e-3)
    assert operators(result)[0] == "Cast"


def test_statistics_and_branches():
    branch = "{0} () => (float[n, 4, 4] {0}_y) {{ {0}_y = LayerNormalization(h, row) }}"
    body = f"""h, mean, inverse = LayerNormalization(x, row)
        yes = Constant<value = bool {{1}}>()
        y = If(yes) <then_branch = {branch.format("a")}, else_branch = {branch.format("b")}>"""
    model = model_of(body, 17, outputs=", float[n, 4, 1] mean, float[n, 4, 1] inverse")
    assert not optimize_onnx(model, avoid="LayerNormalization").count("LayerNormalization")


@pytest.mark.parametrize("opset", [16, 13])
def test_an_export_goes_down_where_only_its_norms_need_more(opset):
    layers = nn.Linear(8, 8), nn.LayerNorm(8), nn.ReLU(), nn.RMSNorm(8), nn.Flatten(), nn.Softmax(-1)
    program = torch.onnx.export(
        randomized(nn.Sequential(*layers)), (torch.randn(2, 3, 8),), opset_version=23, verbose=False
    )
    result = normfuse.optimize(program.model_proto, opset=opset)
    onnx.checker.check_model(result.model, full_check=True)
    assert (result.model.opset_import[0].version, result.model.ir_version) == (opset, {16: 8, 13: 7}[opset])
    assert result.report.verdict and [remark.reason for remark in result.report.remarks] == ["opset"] * 2


BRANCH = "b () => (float[n, 4, 4] {0}) {{ {0} = LayerNormalization(x, row) }}"
NEED_NO_NEW_OPSET = {
    "Identity": "y = Identity(x)",
    "Shape": "s = Shape(x)\n y = Reshape<allowzero = 0>(x, s)",
    "Pow": "h = Abs(x)\n y = Pow(h, row)",
    "BatchNormalization": "v = Abs(four)\n y = BatchNormalization<training_mode = 0>(x, four, four, v, v)",
    "Split": "a, b = Split<axis = 1, num_outputs = 2>(x)\n y = Concat<axis = 1>(b, a)",
    "AveragePool": "y = AveragePool<kernel_shape = [3], pads = [1, 1], dilations = [1]>(x)",
    "If": f"""yes = Constant<value = bool {{1}}>()
        y = If(yes) <then_branch = {BRANCH.format("p")}, else_branch = {BRANCH.format("q")}>""",
}


@pytest.mark.parametrize("name", NEED_NO_NEW_OPSET)
def test_an_operator_goes_down_if_it_uses_nothing_that_was_added(name):
    model = model_of(NEED_NO_NEW_OPSET[name], 20)
    result, feeds = normfuse.optimize(model, opset=13), random_feeds(model)
    onnx.checker.check_model(result.model, full_check=True)
    assert result.report.verdict and result.model.opset_import[0].version == 13
    assert_close(run_onnx(result.model, feeds), run_onnx(model, feeds))


@pytest.mark.parametrize(
    ("body", "options", "message"),
    [
        (
            "y = AveragePool<kernel_shape = [2], pads = [1, 1], dilations = [2]>(x)",
            {"opset": 16, "verify": False},
            "AveragePool needs opset 19 for its attribute dilations",
        ),
        ("s = Shape<start = -3>(x)\n y = Reshape(x, s)", {"opset": 14}, "opset 15 for its attribute start"),
        ("s = Shape(x)\n y = Reshape<allowzero = 1>(x, s)", {"opset": 13}, "its attribute allowzero"),
        ("a, b = Split<num_outputs = 2>(x)\n y = Concat<axis = 0>(b, a)", {"opset": 16}, "num_outputs"),
        (
            "a = Cast<to = 3>(x)\n b = Relu(a)\n y = Cast<to = 1>(b)",
            {"opset": 13},
            "Relu needs opset 14 for the types of its inputs",
        ),
        ("y = Gelu(x)", {"opset": 16}, "Gelu needs opset 20"),
        ("y = Relu(x)", {"avoid": "Relu"}, "Relu cannot be avoided"),
        ("y = Relu(x)", {"avoid": "LayerNormalization", "target": "cpu"}, "portable"),
    ],
)
def test_refusals_name_their_cause(body, options, message):
    with pytest.raises(NormfuseError, match=message):
        normfuse.optimize(model_of(body, 20), **options)


def test_float64_keeps_the_default_epsilon_of_the_operator():
    model = model_of("y = LayerNormalization(x, row)", 17, np.float64)
    assert normfuse.optimize(model, avoid="LayerNormalization").report.verdict


def test_a_norm_of_constants_is_avoided_even_if_it_is_not_baked():
    model = model_of("h = LayerNormalization(plane, row)\n y = Add(x, h)", 17)
    result = normfuse.optimize(model, avoid="LayerNormalization", skip="bake")
    assert result.report.verdict and "LayerNormalization" not in operators(result.model)


def test_the_runtimes_own_layer_norm_does_not_go_down_as_it_is():
    result = normfuse.optimize(model_of("y = LayerNormalization(x, row)", 15), opset=13)
    onnx.checker.check_model(result.model, full_check=True)
    assert result.report.verdict


def test_a_model_with_kernels_is_refused_since_their_bodies_hold_norms():
    model = model_of("h = Add(x, x)\n y = LayerNormalization(h, row)", 17)
    fused = rewrite(model, target="cpu").model
    with pytest.raises(NormfuseError, match="has kernels"):
        normfuse.optimize(fused, avoid="LayerNormalization")
