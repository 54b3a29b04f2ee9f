"""No false pass, and a verdict wherever one can be had."""

import copy

import numpy as np
import onnx
import pytest
import torch
from torch import nn

import normfuse
from normfuse.errors import NormfuseError
from normfuse.verification import compare_outputs, load_inputs, verify
from normfuse.verification.regions import probes
from tests.verification.onnx_text import fold_pair, model, normal
from tests.verification.test_onnx import rows, scaled


def test_an_input_of_no_rows_shows_nothing():
    verdict = verify(scaled(1), scaled(2), np.zeros((0, 16), np.float32))
    assert verdict.status == "inconclusive" and "at least one row" in verdict.cause
    assert not verify(nn.ReLU().eval(), nn.Tanh().eval(), torch.zeros(0, 4))


def test_an_output_that_is_always_empty_is_not_measured():
    text = "g (float[N,4] x) => (int64[2,M] y) { big = Greater(x, k) y = NonZero(big) }"
    verdict = compare_outputs(model(text, k=np.float32(1e8)), model(text, k=np.float32(1e9)))
    assert verdict.status == "inconclusive" and np.isnan(verdict.outputs[0].error)


def test_every_sample_is_checked_and_read_lazily(tmp_path):
    relu, capped = rows("y = Relu(x)"), rows("r = Relu(x) y = Min(r, k)", k=np.float32(1e9))
    good, bad = normal(2, 16), np.full((2, 16), 1e10, np.float32)
    assert len(verify(relu, capped, samples=(good for _ in range(70)), atol=0).cases) > 70
    for position in (0, 1, 69):
        samples = (bad if each == position else good for each in range(70))
        verdict = verify(relu, capped, samples=samples, atol=0)
        assert f"sample {position + 1} " in verdict.cause and verdict.failing_input["x"] is not None
    np.savez(tmp_path / "0.npz", x=good.astype(np.float64), label=np.arange(2))
    np.savez(tmp_path / "1.npz", good)
    assert verify(relu, capped, tmp_path, atol=0)
    np.save(tmp_path / "2.npy", bad)
    assert "2.npy" in verify(relu, capped, tmp_path, atol=0).cause
    with pytest.raises(NormfuseError, match="several samples"):
        load_inputs(tmp_path)
    for samples in ([], {"x": good}, [good, normal(2, 3)]):
        with pytest.raises(NormfuseError, match="sample"):
            verify(relu, capped, samples=samples)


def test_optimize_takes_samples():
    module = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4)).eval()
    verdict = normfuse.optimize(module, samples=(torch.randn(n, 4) for n in (2, 5))).report.verdict
    assert verdict and verdict.cases[-1] == "sample 1 5x4"


def test_rows_are_split_for_a_fixed_batch():
    text = "g (float[1,4] x) => (float[1,4] y) {{ {} }}"
    relu, capped = model(text.format("y = Relu(x)")), model(text.format("y = Abs(x)"))
    data = np.abs(normal(5, 4))
    assert verify(relu, capped, data, atol=0)
    data[4, 0] = -1
    assert not verify(relu, capped, data, atol=0)


def test_a_module_takes_arrays_as_people_save_them(tmp_path):
    module = nn.Linear(4, 4).eval()
    np.savez(tmp_path / "x.npz", input=np.ones((2, 4)), label=np.arange(2))
    assert verify(module, module, samples=[tmp_path / "x.npz", torch.randn(5, 4)]).cases[-1] == "sample 2 5x4"


def test_the_library_that_ships_is_the_one_that_is_checked(tmp_path):
    for name, width in (("b", 16), ("other", 32)):
        original = rows("n = LayerNormalization(x, g) y = Relu(n)", width, g=normal(width))
        onnx.save(original, tmp_path / f"{name}.original.onnx")
        normfuse.optimize(original, target="cpu", verify=False).save(tmp_path / f"{name}.onnx")
    a, b, library = (tmp_path / name for name in ("b.original.onnx", "b.onnx", "b.ops.so"))
    assert normfuse.verify(a, b)
    content = library.read_bytes()
    library.write_bytes(content + b"built elsewhere")
    verdict = normfuse.verify(a, b)
    assert verdict.status == "inconclusive" and "`trust=True`" in verdict.cause
    assert normfuse.verify(a, b, trust=True)
    for broken in (b"junk", (tmp_path / "other.ops.so").read_bytes(), None):
        library.unlink() if broken is None else library.write_bytes(broken)
        assert normfuse.verify(a, b).status == normfuse.verify(a, b, trust=True).status == "different"
        assert not normfuse.verify(b, b)


@pytest.mark.parametrize(("in_kernel", "in_body"), [(1e-5, 1e-5), (1e-7, 1e-5), (1e-5, 1e-7)])
def test_a_kernel_and_its_function_body_are_both_checked(in_kernel, in_body):
    text = "n = LayerNormalization<epsilon={}>(x, g) y = Relu(n)"
    original, compiled = (rows(text.format(each), g=normal(16)) for each in (1e-5, in_kernel))
    optimized = normfuse.optimize(compiled, target="cpu", verify=False).model
    (node,) = optimized.graph.node
    body = rows(text.format(in_body), g=normal(16)).graph.node
    names = [each.name for each in node.attribute]
    del optimized.functions[:]
    optimized.functions.append(
        onnx.helper.make_function(
            node.domain, node.op_type, ["x", "g"], ["y"], body, original.opset_import[:1], names
        )
    )
    verdict = verify(original, optimized)
    assert verdict.status == ("equivalent" if in_kernel == in_body else "different")
    assert ("function bodies" in verdict.cause) == (in_body != 1e-5)


@pytest.mark.parametrize("mask", [None, [[1, 1, 1, 1]], [[1, 1, 1, 0]]])
def test_a_mask_that_is_taken_for_a_length(mask):
    head = "g (float[1,4] x, int64[1,4] attention_mask) => (float[1,4] y) { m = Cast<to=1>(attention_mask)"
    as_length = "n = ReduceSum(m) keep = Less(positions, n) k = Cast<to=1>(keep) y = Mul(x, k) }"
    a, b = model(f"{head} y = Mul(x, m) }}"), model(f"{head} {as_length}", positions=np.arange(4, dtype="f"))
    assert "other side" in verify(a, b, mask and (normal(1, 4), np.array(mask))).cause


def test_a_relu_dropped_where_only_positive_values_were_seen():
    weights = {"w": normal(16, 16) / 8, "b": np.full(16, 8, np.float32), "g": normal(16)}
    text = "h = Gemm(x, w, b) r = {}(h) y = LayerNormalization(r, g)"
    verdict = verify(*(rows(text.format(op), **weights) for op in ("Relu", "Identity")))
    assert verdict.outputs[0].error == 0 and verdict.status == "different"


def test_a_threshold_that_no_input_reached():
    text = "c = Greater(x, k) y = Where(c, k, x)"
    assert verify(rows(text, k=np.float32(50)), rows(text, k=np.float32(60))).status == "different"


def test_a_branch_that_no_input_took():
    def build(op):
        return rows(
            f"""m = ReduceMax<keepdims=0>(x) c = Greater(m, k) y = If(c) <
            then_branch = t () => (float[N,16] a) {{ a = {op} }},
            else_branch = e () => (float[N,16] b) {{ b = Neg(x) }}>""",
            k=np.float32(1e6),
        )

    assert "other branch" in verify(build("Add(x, x)"), build("Mul(x, x)")).cause
    verdict = verify(build("Add(x, x)"), build("Sum(x, x)"))
    assert verdict and not verdict.notes


def test_integer_steps_that_differ_are_listed():
    text = "g (int64[N,4] ids) => (float[N,4,8] y) {{ i = {}(ids) y = Gather(table, i) }}"
    verdict = verify(*(model(text.format(op), table=normal(9, 8)) for op in ("Abs", "Identity")))
    assert verdict.unpaired == ("i",) and "only through the outputs" in str(verdict)


class Counter(nn.Module):
    def __init__(self, step, kind):
        super().__init__()
        self.step, self.kind, self.calls = step, kind, 0
        self.register_buffer("total", torch.zeros(4))
        self.weight = nn.Parameter(torch.zeros(4))
        self.eval()

    def forward(self, x):
        y = x + self.total + self.weight + self.calls
        if self.kind == "attribute":
            self.calls += self.step
        else:
            getattr(self, self.kind).data += self.step
        return y


@pytest.mark.parametrize("kind", ["total", "weight", "attribute"])
def test_state_that_is_updated_wrongly(kind):
    a, x = Counter(1, kind), torch.randn(2, 4)
    assert compare_outputs(a, Counter(1, kind), x)
    assert compare_outputs(a, Counter(100, kind), x).status == "different"
    assert compare_outputs(a, Counter(0, kind), x).status == "different"
    assert compare_outputs(Counter(0, kind), a, x).status == "different"
    assert torch.equal(a(x), x)


def test_an_input_that_is_overwritten():
    keeps, overwrites, x = nn.ReLU().eval(), nn.ReLU(inplace=True).eval(), torch.randn(2, 8)
    assert "input 0" in compare_outputs(keeps, overwrites, x).cause
    assert not compare_outputs(overwrites, keeps, x)
    assert compare_outputs(overwrites, copy.deepcopy(overwrites), x)


SCALERS = {
    "operator": "s = ai.onnx.ml.Scaler<offset=[900.0, -300.0], scale=[0.5, 0.1]>(x)",
    "arithmetic": "d = Sub(x, mean) s = Div(d, deviation)",
    "columns": """a = ai.onnx.ml.ArrayFeatureExtractor(x, first)
        b = ai.onnx.ml.ArrayFeatureExtractor(x, second)
        p = ai.onnx.ml.Scaler<offset=[900.0], scale=[0.5]>(a)
        q = ai.onnx.ml.Scaler<offset=[-300.0], scale=[0.1]>(b)
        s = Concat<axis=1>(p, q)""",
}


@pytest.mark.parametrize("scaler", SCALERS.values(), ids=SCALERS)
def test_generated_inputs_follow_the_scaler(scaler):
    def classifier(bias):
        text = f"g (float[N,2] x) => (int64[N,1] y) {{ {scaler} h = Add(s, bias) y = ArgMax<axis=1>(h) }}"
        statistics = {"mean": np.float32([900, -300]), "deviation": np.float32([2, 10])}
        return model(text, bias=np.float32([bias, 0]), first=[0], second=[1], **statistics)

    verdict = verify(classifier(0), classifier(0.3))
    assert verdict.status == "different"
    assert verdict.failing_input["x"].mean(0) == pytest.approx([900, -300], rel=0.05)


def test_identical_graphs_need_no_run():
    for body in ("y = RandomNormalLike(x)", "y = acme.Mystery(x)"):
        verdict = verify(rows(body), rows(body))
        assert verdict and "identical" in verdict.cause and not verdict.cases
        assert np.isnan(verdict.outputs[0].error)
        assert normfuse.optimize(rows(body)).report.to_dict()["verdict"]["outputs"][0]["error"] is None
    twice = rows("r = RandomNormalLike(x) s = RandomNormalLike(x) y = Sub(r, s)")
    assert not verify(twice, rows("r = RandomNormalLike(x) y = Sub(r, r)"))


NOISY = {
    "random": "r = RandomNormalLike(x) t = Add(x, r)",
    "quantized": "q = QuantizeLinear(x, step) t = DequantizeLinear(q, step)",
    "chaotic": "m = Mul(x, big) t = Sin(m)",
}


@pytest.mark.parametrize("noise", NOISY.values(), ids=NOISY)
def test_regions_decide_where_the_outputs_cannot(noise):
    def build(body, factor=1):
        w, k = normal(16, 16), normal(16)
        constants = {"step": np.float32(0.25), "big": np.float32(3.3e5), "k": k, "v": w * k * factor}
        end = (
            "n = QuantizeLinear(h, step) y = DequantizeLinear(n, step)" if "step" in noise else "y = Tanh(h)"
        )
        return rows(f"{noise} {body} {end}", w=w, **constants)

    apart = build("p = MatMul(t, w) h = Mul(p, k)")
    verdict = verify(apart, build("h = MatMul(t, v)"))
    assert verdict and not verdict.unpaired, verdict
    assert "step" in noise or "one region" in verdict.cause
    assert verify(apart, build("h = MatMul(t, v)", 1.001)).status == "different"
    verdict = verify(apart, build("p = MatMul(t, w) h = Mul(k, k)"))
    assert not verdict


def test_swapped_random_outputs_do_not_pass():
    text = """g (float[N,4] x) => (float[N,4] y, float[N,4] z) {{
        r = RandomNormalLike(x) {} = Neg(r) {} = Exp(r) }}"""
    verdict = verify(model(text.format("y", "z")), model(text.format("z", "y")))
    assert verdict.status == "inconclusive" and "`samples`" in verdict.cause


def test_string_labels():
    def classifier(labels, op):
        text = f"""g (float[N,3] x) => (string[1,N] y) {{
            s = {op} best = ArgMax<axis=1>(s) y = ai.onnx.ml.ArrayFeatureExtractor(names, best) }}"""
        return model(text, names=np.array(labels, object))

    a = classifier(["cat", "dog", "éel"], "Add(x, x)")
    assert verify(a, classifier(["cat", "dog", "éel"], "Sum(x, x)")).outputs[0].status == "equivalent"
    assert verify(a, classifier(["dog", "éel", "cat"], "Add(x, x)")).status == "different"


@pytest.mark.parametrize("length", ["total", "new"])
def test_a_mask_spans_the_cache_and_the_new_tokens(length):
    text = f"""g (int64[N,new] input_ids, float[N,{length}] attention_mask, float[N,old,1] past_key)
        => (float[N,all,1] y) {{{{ e = Gather(table, input_ids) k = Concat<axis=1>(past_key, e)
        m = Unsqueeze(attention_mask, last) y = {{}} }}}}"""
    a, b = (model(text.format(op), table=normal(9, 1), last=[-1]) for op in ("Mul(k, m)", "Mul(m, k)"))
    assert verify(a, b).cases[0] == "generated 1x16, 1x32, 1x16x1"


def test_mean_variance_normalization_keeps_its_kernel():
    text = "g (float[4,64] x) => (float[4,64] y) { y = MeanVarianceNormalization<axes=[1]>(x) }"
    (remark,) = normfuse.optimize(model(text), target="cpu").report.remarks
    assert remark.outcome == "fused"


def test_a_fold_that_another_reader_undoes_is_kept():
    text = """g (float[N,16,4,4] x) => (float[N,16,4,4] y, float[N,16,4,4] z) {
        h = Conv(x, w) n = BatchNormalization(h, weight, bias, mean, variance) y = Relu(n) z = Conv(h, v) }"""
    weights = {"w": normal(16, 16, 1, 1), "v": normal(16, 16, 1, 1, seed=1), "weight": 1 + normal(16) / 8}
    statistics = {"bias": normal(16, seed=1), "mean": normal(16, seed=2), "variance": np.ones(16, "f")}
    report = normfuse.optimize(model(text, **weights, **statistics)).report
    assert report.verdict and [remark.outcome for remark in report.remarks] == ["folded"], str(report)


def test_noise_is_measured_through_a_resize_by_a_third():
    text = """g (float[1,9,30] x) => (float[1,9,10] y) {{
        r = Resize(x, "", scales) m = Mul(r, k) s = Sin(m) y = {} }}"""
    constants = {"scales": np.float32([1, 1, 1 / 3]), "k": np.float32(300.3)}
    a, b = (model(text.format(op), **constants) for op in ("Add(s, s)", "Sum(s, s)"))
    assert compare_outputs(a, b).outputs[0].noise > 1e-5


def test_regions_are_probed_small_and_equal_ones_once(monkeypatch):
    shapes, probe = [], probes._probe

    def counting(first, *rest):
        shapes.extend(slot.shape for slot in first.slots.values())
        return probe(first, *rest)

    monkeypatch.setattr(probes, "_probe", counting)
    text = "g (float[1,4,96,99] x) => (float[1,4,96,99] y) {{ a = {0} b = Sin(a) c = {1} y = Sin(c) }}"
    a, b = (model(text.format(f"{op}(x, x)", f"{op}(b, b)")) for op in ("Add", "Sum"))
    assert len(verify(a, b).regions) == 2
    assert shapes == [(1, 4, 8, 11)]


def test_a_size_that_one_form_has_built_in_is_no_difference():
    head = "g (float[1,4,9000] x) => (float[1,4,1] y)"
    mean = model(f"{head} {{ y = ReduceMean(x, last) }}", last=[-1])
    assert verify(
        mean, model(f"{head} {{ s = ReduceSum(x, last) y = Div(s, n) }}", last=[-1], n=np.float32(9000))
    )


def test_a_fold_in_a_large_file(monkeypatch):
    monkeypatch.setattr("normfuse.verification.onnx.runner._LARGEST_IN_MEMORY", 0)
    assert verify(*fold_pair())


@pytest.mark.parametrize("bias", [np.ones(20), np.full(20, 0.3), np.arange(20) % 2 / 4 + 8])
@pytest.mark.parametrize("operator", ["SkipLayerNormalization", "SkipSimplifiedLayerNormalization"])
def test_a_fused_norm_with_a_round_or_uniform_bias_gets_its_kernel(operator, bias):
    operands = "weight, bias" if "Simplified" in operator else "weight, shift, bias"
    text = f"""g (float[1,3,20] x, float[1,3,20] skip) => (float[1,3,20] y) {{
        y = com.microsoft.{operator}<epsilon=1e-5>(x, skip, {operands}) }}"""
    proto = model(text, weight=np.ones(20, "f"), shift=np.zeros(20, "f"), bias=bias.astype("f"))
    proto.opset_import.append(onnx.helper.make_opsetid("com.microsoft", 1))
    (remark,) = normfuse.optimize(proto, target="cpu").report.remarks
    assert remark.outcome == "fused"


def test_samples_that_differ_in_a_plain_argument():
    class Scaled(nn.Module):
        def forward(self, x, factor):
            return x.tanh() * factor

    samples = [(torch.randn(2, 4), factor) for factor in (2, 5)]
    assert compare_outputs(Scaled().eval(), Scaled().eval(), samples=samples)
