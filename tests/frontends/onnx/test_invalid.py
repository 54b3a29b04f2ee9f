"""A model that cannot run gets a sentence, and no other model is blamed."""

import numpy as np
import pytest

import normfuse
from normfuse.frontends.onnx import job
from tests.frontends.onnx.test_operators import bn, conv_bn, normal, weights
from tests.passes.frontends import parse

ARRAYS = weights(five=(5,), w=(4, 4, 1, 1), matrix=(5, 4)) | {"index": np.array([0, 1, 9])}


@pytest.mark.parametrize(
    ("node", "words"),
    [
        ("BatchNormalization(x, five, five, five, five)", r"x is \[\?, 4, 3, 3\], five is \[5\]"),
        ("BatchNormalization(x, g, b)", "3 inputs"),
        ("BatchNormalization(x, g, , mu, var)", "lacks its input B"),
        ('BatchNormalization<epsilon="small">(x, g, b, mu, var)', "epsilon of the wrong type"),
        ("InstanceNormalization(x, five, five)", "do not fit"),
        ("GroupNormalization(x, g, b)", "lacks its attribute num_groups"),
        ("GroupNormalization<num_groups=3>(x, g, b)", "do not fit"),
        ("LayerNormalization(x, five)", "do not fit"),
        ("LayerNormalization<axis=4>(x, g)", "axes"),
        ("com.microsoft.SkipLayerNormalization(x, x, five)", "do not fit"),
        ("Conv(x, w, five)", "do not fit"),
        ("Conv<group=0>(x, w)", "do not fit"),
        ("Conv<strides=[1]>(x, w)", "do not fit"),
        ("MatMul(x, matrix)", "do not fit"),
        ("Gemm(x, matrix)", "do not fit"),
        ("Mul(x, five)", "do not fit"),
        ("Mul(x, index)", "mixes float32 and int64"),
        ("Concat<axis=1>(x, w)", "do not fit"),
        ("Transpose<perm=[0,1,1,2]>(x)", "axes"),
    ],
)
def test_the_node_that_cannot_run_is_named(node, words):
    model = parse(f"g (float[n,4,3,3] x) => (float[] y) {{ y = {node} }}", 21, **ARRAYS)
    with pytest.raises(normfuse.NormfuseError, match=f"cannot run, because the .* 'y' .*{words}"):
        normfuse.inspect(model)


def test_gemm_takes_any_rank_from_opset_29():
    model = parse("g (float[n,3,5] x) => (float[] y) { y = Gemm(x, matrix) }", 29, **ARRAYS)
    assert not normfuse.inspect(model).remarks


def test_a_branch_for_other_shapes_is_left_alone():
    text = f"""g (float[n,5] x, bool c) => (float[] y) {{
        y = If(c) <then_branch = a () => (float[] p) {{ p = {bn("x")} }},
                   else_branch = b () => (float[] q) {{ m = MatMul(x, matrix)  q = {bn("m")} }}> }}"""
    assert [remark.outcome for remark in normfuse.inspect(parse(text, **ARRAYS)).remarks] == ["folded"]


def test_a_declared_shape_alone_makes_no_model_invalid():
    text = "g (float[n,4] x) => (float[] y) <float[n,7] h> { h = local.Unknown(x)  y = MatMul(h, w) }"
    assert not normfuse.inspect(parse(text, w=normal(4, 4))).remarks


def test_a_weight_that_cannot_be_computed():
    nodes = f"w3 = Gather<axis=0>(matrix, index)  m = MatMul(x, w3)  y = {bn('m')}"
    model = parse(f"g (float[n,3] x) => (float[] y) {{ {nodes} }}", **ARRAYS)
    with pytest.raises(normfuse.NormfuseError, match="Gather behind the constant w3 fails"):
        _ = normfuse.optimize(model, verify=False).model


def test_the_runtime_names_other_faults():
    text = """g (float[4] x, bool c) => (float[4] y) {
        y = If(c) <then_branch = a () => (float[4] p) { p = Relu(x) },
                   else_branch = b () => (float[4] q, float[4] r) { q = Neg(x)  r = Abs(x) }> }"""
    with pytest.raises(normfuse.NormfuseError, match=r"not valid ONNX .*number of outputs"):
        normfuse.inspect(parse(text))


@pytest.mark.parametrize("custom", [False, True])
def test_an_error_of_ours_is_not_blamed_on_the_model(custom, monkeypatch):
    monkeypatch.setattr(job, "read", lambda model: 1 / 0)
    model = parse("g (float[4] x) => (float[4] y) { y = local.Unknown(x) }") if custom else conv_bn()
    with pytest.raises(ZeroDivisionError):
        normfuse.inspect(model)
