"""Conversion to a later opset."""

import numpy as np
import onnx
import pytest

import normfuse
from tests.frontends.onnx.test_loading import same_after
from tests.frontends.onnx.test_operators import normal
from tests.passes.frontends import parse


def operators(result):
    return [node.op_type for node in result.model.graph.node]


@pytest.mark.parametrize("operator", ["Softmax", "LogSoftmax", "Hardmax"])
@pytest.mark.parametrize(
    ("shape", "axis", "added"), [("n,2,3,4", 3, 0), ("n,4,1,1", 1, 0), ("n,2,3,4", 2, 3)]
)
def test_a_softmax_is_wrapped_only_if_it_runs_over_several_axes(operator, shape, axis, added):
    # ONNX's own inference loses the rank at this Reshape.
    nodes = f"s = Shape(x)  r = Reshape(x, s)  y = {operator}<axis={axis}>(r)"
    result = same_after(parse(f"g (float[{shape}] x) => (float[] y) {{ {nodes} }}", 11), opset=17)
    assert len(operators(result)) == 3 + added


def test_attributes_that_become_inputs_add_no_nodes():
    text = "g (float[n] x) => (float[1,1,n] y) { u = Unsqueeze<axes=[0]>(x)  y = Unsqueeze<axes=[0]>(u) }"
    result = same_after(parse(text, 11), opset=17, verify=True)
    onnx.checker.check_model(result.model, full_check=True)
    assert (operators(result), len(result.model.graph.initializer)) == (["Unsqueeze"] * 2, 1)
    assert {check.status for check in result.report.verdict.regions} == {"equivalent"}


def resize(*scales):
    return parse(
        "g (float[1,1,5,5] x) => (float[] y) { y = Resize(x, s) }", 10, s=np.float32([1, 1, *scales])
    )


@pytest.mark.parametrize("scale", [0.7, 1.7])
def test_a_resize_picks_the_same_elements(scale):
    assert operators(same_after(resize(scale, scale), opset=17)) == ["Resize"]


def test_a_resize_that_rounds_both_ways_is_refused():
    with pytest.raises(normfuse.NormfuseError, match="No later Resize"):
        normfuse.optimize(resize(0.7, 1.7), opset=17, verify=False)


@pytest.mark.parametrize("norm", ["LayerNormalization", "SimplifiedLayerNormalization"])
def test_the_runtimes_norms_in_an_old_opset(norm):
    model = parse(f"g (float[n,4] x) => (float[n,4] y) {{ y = {norm}(x, g) }}", 11, g=normal(4))
    result = same_after(model, opset=17)
    assert (operators(result), len(result.model.opset_import)) == ([norm], len(model.opset_import))


def test_an_operator_that_onnx_dropped_is_named():
    model = parse("g (float[1,1,2,2] x) => (float[] y) { y = ImageScaler<bias=[1.]>(x) }", 8)
    with pytest.raises(normfuse.NormfuseError, match="does not define ImageScaler"):
        normfuse.optimize(model, opset=17)


def test_a_wrong_conversion_is_caught_where_the_whole_model_cannot_run(monkeypatch):
    convert = onnx.version_converter.convert_version

    def wrongly(model, opset):
        converted = convert(model, opset)
        converted.graph.node[0].op_type = "LogSoftmax"
        return converted

    model = parse("g (float[n,4] x) => (float[n,4] y) { s = Softmax(x)  y = local.Unknown(s) }", 11)
    assert normfuse.optimize(model, opset=17).report.verdict.status == "inconclusive"
    monkeypatch.setattr(onnx.version_converter, "convert_version", wrongly)
    with pytest.raises(normfuse.NormfuseError, match="opset"):
        normfuse.optimize(model, opset=17)


def test_a_domain_that_is_used_and_not_imported():
    model = parse("g (float[n,4] x) => (float[n,4] y) { y = com.microsoft.Gelu(x) }", 11)
    del model.opset_import[1:]
    assert operators(same_after(model, opset=17)) == ["Gelu"]
