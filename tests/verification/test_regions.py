from dataclasses import replace

import ml_dtypes
import numpy as np
import onnx_ir as ir
import pytest

from normfuse.formats.onnx_node import DOMAIN, VERSION, node_for
from normfuse.passes.regions import Port, Region
from normfuse.passes.spec import KernelSpec
from normfuse.verification import Status, Verdict, check_regions, compare_outputs, conclude
from normfuse.verification.regions.model import RegionModel
from tests.verification.onnx_text import fold_pair, model, normal


def check(before, after, inputs, output="y", shape=None):
    ports = tuple(Port(name, shape and "float32", shape) for name in inputs.split())
    region = Region(ports, (Port(output, None, None),), ("rewrite",))
    models = [each if isinstance(each, ir.Model) else ir.from_proto(each) for each in (before, after)]
    (result,) = check_regions(*models, [region])
    assert result.region is region
    return result


def lose_bias(weights):
    weights["b"][3] = 0


@pytest.mark.parametrize("dtype", [np.float32, np.float16, ml_dtypes.bfloat16, np.float64])
@pytest.mark.parametrize(("op", "group"), [("Conv", 1), ("ConvTranspose", 2)])
def test_every_type_is_checked_whether_or_not_the_runtime_has_it(dtype, op, group):
    assert check(*fold_pair(dtype, 0, op, group, 22), "x").status == "equivalent"
    assert check(*fold_pair(dtype, 0, op, group, 22, lose_bias), "x").status == "different"


@pytest.mark.parametrize("opset", [7, 9, 14])
def test_old_batch_norms(opset):
    assert check(*fold_pair(mean=1e4, opset=opset), "x").status == "equivalent"
    assert check(*fold_pair(opset=opset, spoil=lose_bias), "x").status == "different"


def test_a_long_sum_that_starts_from_a_folded_bias():
    head, w, b = "g (float[N,2048,4,4] x) => (float[N,16,4,4] y)", normal(16, 2048, 3, 3) / 1e3, normal(16)
    conv = "Conv<pads=[1,1,1,1]>"
    before = model(f"{head} {{ c = {conv}(x, w) y = Add(c, b) }}", w=w, b=b.reshape(16, 1, 1))
    for factor, status in ((1, "equivalent"), (1 + 2e-5, "different")):
        assert (
            check(before, model(f"{head} {{ y = {conv}(x, w, b) }}", w=w, b=b * factor), "x").status == status
        )


def test_a_baked_weight_has_no_inputs():
    head, v = "g (float[N,8] x) => (float[N,8] z)", normal(8, 8)
    before = model(
        f"{head} {{ n = ReduceL2(v, axis) y = Div(v, n) z = MatMul(x, y) }}", v=v, axis=np.array([0])
    )
    for axis, status in ((0, "equivalent"), (1, "different")):
        after = model(f"{head} {{ z = MatMul(x, y) }}", y=v / np.linalg.norm(v, axis=axis, keepdims=True))
        assert check(before, after, "").status == status


def test_a_shape_port_fits_the_tensor():
    text = """g (float[N,4,H,W] x) => (float[N,4,H,W] y) <int64[3] groups = {{0, 2, -1}}> {{
        s = Shape(x) r = Reshape(x, groups) n = InstanceNormalization<epsilon={}>(r, g, b)
        y = Reshape(n, s) }}"""
    a, b = (model(text.format(eps), g=normal(2), b=normal(2, seed=1)) for eps in (0.00001, 0.000011))
    assert check(a, a, "x s").status == "equivalent"
    assert check(a, b, "x s").status == "different"


CONTROL_FLOW = {
    "if": """c = Constant<value = bool {0}>()
        z = If(c) <then_branch = t () => (float[N,8] y) { h = Neg(x) NORM },
        else_branch = e () => (float[N,8] other) { other = Identity(x) }>""",
    "loop": """n = Constant<value = int64 {2}>() z = Loop(n, "", x) <body = l (int64 i, bool go, float[N,8] h)
        => (bool on, float[N,8] y) { on = Identity(go) NORM }>""",
    "scan": "z = Scan(x) <num_scan_inputs = 1, body = s (float[8] h) => (float[8] y) { NORM }>",
}


@pytest.mark.parametrize("kind", CONTROL_FLOW)
def test_regions_inside_bodies(kind):
    def build(norm):
        body = CONTROL_FLOW[kind].replace("NORM", norm)
        return model(f"g (float[N,8] x) => (float[N,8] z) {{ {body} }}", g=normal(8), inverse=1 / normal(8))

    assert check(build("y = Mul(h, g)"), build("y = Div(h, inverse)"), "h").status == "equivalent"
    assert check(build("y = Mul(h, g)"), build("y = Div(h, g)"), "h").status == "different"
    assert compare_outputs(build("y = Mul(h, g)"), build("y = Div(h, inverse)"))


def test_declared_shapes_stand_in_behind_an_unknown_operator():
    text = "g (string[N] x) => (float[N,8] y) {{ h = acme.Mystery(x) y = {} }}"
    a, b = (model(text.format(op), g=normal(8)) for op in ("Mul(h, g)", "Add(h, g)"))
    assert check(a, a, "h", shape=("n", 8)).status == "equivalent"
    assert check(a, b, "h", shape=("n", 8)).status == "different"
    assert "unknown" in check(a, b, "h").detail


def test_being_more_accurate_is_no_difference():
    head = "g (float[N,64] x) => (float[N,64] y)"
    weights = {"last": np.array([-1]), "eps": np.float32(1e-5), "g": np.ones(64, np.float32)}
    one_pass = model(
        f"""{head} {{ m = ReduceMean(x, last) s = Mul(x, x) ms = ReduceMean(s, last) mm = Mul(m, m)
        v = Sub(ms, mm) e = Add(v, eps) r = Sqrt(e) d = Sub(x, m) y = Div(d, r) }}""",
        **weights,
    )
    centred = model(f"{head} {{ y = LayerNormalization(x, g) }}", **weights)
    assert check(one_pass, centred, "x").status == "equivalent"
    assert (
        "large mean" in check(centred, one_pass, "x").detail
        or "constant" in check(centred, one_pass, "x").detail
    )


def test_an_epsilon_behind_a_bias_is_reached():
    text = "g (float[N,8] x) => (float[N,8] y) {{ h = Add(x, b) y = LayerNormalization<epsilon={:e}>(h, g) }}"
    a, b = (model(text.format(eps), g=normal(8), b=normal(8, seed=1)) for eps in (1e-12, 0))
    assert "bias" in check(a, b, "x").detail


@pytest.mark.parametrize(("dtype", "kind"), [(np.float32, "float"), (np.float16, "float16")])
@pytest.mark.parametrize(("eps", "status"), [(1e-5, "equivalent"), (1e-6, "different")])
def test_kernels_really_run(dtype, kind, eps, status):
    text = f"g ({kind}[N,32] x) => ({kind}[N,32] y) {{ y = LayerNormalization(x, g) }}"
    before, after = (ir.from_proto(model(text, g=normal(32, dtype=dtype))) for _ in range(2))
    node = after.graph[0]
    node.domain, after.opset_imports[DOMAIN] = DOMAIN, VERSION
    node.op_type, attributes = node_for(
        KernelSpec("layer", 32, dtype=np.dtype(dtype).name, eps=eps, weight=True), "cpu"
    )
    node.attributes.update({each.name: each for each in ir.convenience.convert_attributes(attributes)})
    assert check(before, after, "x").status == status
    assert status == "different" or compare_outputs(before, after)


def test_regions_pass_a_model_only_if_it_differs_nowhere_else():
    good, bad = check(*fold_pair(), "x"), check(*fold_pair(spoil=lose_bias), "x")
    unjudged = Verdict(Status.INCONCLUSIVE, "It is random.")
    assert conclude(Verdict(Status.EQUIVALENT), [good])
    assert conclude(unjudged, [good]).status == "inconclusive"
    assert "1 of 1" in conclude(unjudged, [good]).notes[0]
    assert conclude(unjudged, [good, bad]).status == "different"
    noisy = Verdict(Status.INCONCLUSIVE, "It is random.", regions_can_decide=True)
    assert conclude(noisy, [good]) and "It is random." in conclude(noisy, [good]).notes[0]
    assert not conclude(noisy, [good], is_complete=False)
    assert not conclude(noisy, [good, replace(good, status=Status.INCONCLUSIVE)])


def test_a_region_with_its_size_as_a_constant_is_probed_at_a_small_size(monkeypatch):
    shape, probed, run = (1, 4, 64, 64), set(), RegionModel.run
    text = (
        "g (float[1,4,64,64] x) => (float[1,4,64,64] y) { f = Reshape(x, flat) r = %s y = Reshape(r, back) }"
    )
    sizes = {"flat": [1, 2, -1], "back": shape}
    monkeypatch.setattr(RegionModel, "run", lambda self, xs: (probed.add(xs[0].size), run(self, xs))[1])
    assert (
        check(
            model(text % "Relu(f)", **sizes), model(text % "Max(f, zero)", zero=np.float32(0), **sizes), "x"
        ).status
        == "equivalent"
    )
    assert probed == {4 * 8 * 8}
    assert check(model(text % "Relu(f)", **sizes), model(text % "Abs(f)", **sizes), "x").status == "different"
