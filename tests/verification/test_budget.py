"""The error budget of a lossy pair, and the gates that users state."""

import copy
import io

import numpy as np
import onnx
import pytest
import torch
from torch import nn

import normfuse
from normfuse.errors import NormfuseError
from normfuse.verification import hold_to_budget, verify
from tests.verification.onnx_text import fold_pair, model, normal
from tests.verification.test_lossy import block, half
from tests.verification.test_onnx import rows


def held(expected, found, name="y", **options):
    return hold_to_budget([{name: expected}], [{name: found}], **options)


def test_the_error_is_the_root_mean_square_over_the_spread():
    a, noise = normal(2, 4, 50, 50), normal(2, 4, 50, 50, seed=1)
    for size, status in ((0.009, "equivalent"), (0.011, "different")):
        verdict = held(5 * a, 5 * (a + size * noise))
        assert verdict.status == status and verdict.outputs[0].relative_error == pytest.approx(size, rel=0.06)
        assert "the budget of 1%" in verdict.cause


@pytest.mark.parametrize("name", ["y", "logits"])
def test_an_offset_that_a_row_shares_hides_nothing(name):
    a = normal(20, 300) + 1000 + 200 * normal(20, 1)
    assert held(a, a + 0.1 * normal(20, 300, seed=1), name).outputs[0].relative_error > 0.09


def test_a_shift_of_whole_rows_of_logits_counts_against_their_size():
    a = normal(20, 300)
    assert held(a + 1000, a + 1001, "logits") and not held(a, a + 1, "logits")
    assert not held(a + 1000, a + 1001, "last_hidden_state")


def test_a_few_huge_elements_do_not_hide_the_rest():
    a = normal(30, 768)
    a[:, 5] = 300
    assert not held(a, a + 0.05 * normal(30, 768, seed=1), "hidden")
    assert held(a, a.astype(np.float16), "hidden")


def test_a_decision_may_change_only_in_a_near_tie():
    a = normal(2000, 50)
    for lead, status in ((0.01, "equivalent"), (0.5, "different")):
        a[7, :2] = 5 + lead, 5
        b = a.copy()
        b[7, :2] = 5, 5 + lead
        verdict = held(a, b)
        assert verdict.outputs[0].relative_error < 0.005 and verdict.status == status
    assert "in 1 row that was not nearly tied" in verdict.cause
    assert held(a, b, "embeddings")


def test_a_small_output_has_its_spread_over_all_inputs():
    expected = [{"logits": np.float32([[x, -x]])} for x in (3, -2, 0.001, 4, -1)]
    found = [{"logits": each["logits"] + np.float32([-0.003, 0])} for each in expected]
    assert hold_to_budget(expected, found)
    found[0]["logits"] *= 1.1
    assert "sample 1" in hold_to_budget(expected, found).cause


def test_masked_scores_are_no_spread():
    a = normal(8, 64)
    masked = [np.where(np.arange(64) < 48, x, fill) for x, fill in ((a, -3e38), (a * 1.05, -65504))]
    assert held(*masked, "scores").outputs[0].relative_error == pytest.approx(0.05, rel=0.1)


@pytest.mark.parametrize(
    ("count", "wrong", "status"), [(500, 4, "equivalent"), (500, 6, "different"), (20, 1, "inconclusive")]
)
def test_labels_may_differ_as_often_as_the_budget(count, wrong, status):
    labels = np.arange(count)
    assert held(labels, labels + (labels < wrong)).status == status


def test_a_nan_or_a_missing_output_has_an_infinite_error():
    a = normal(9, 9)
    for verdict in (held(a, np.where(a > 2, np.nan, a), max_error=1), hold_to_budget([{"y": a}], [{}])):
        assert verdict.status == "different" and verdict.outputs[0].relative_error == np.inf


def test_a_budget_for_each_output():
    text = "g (float[N,16] x) => (float[N,16] y, float[N,16] boxes) { y = Neg(x) boxes = Mul(x, k) }"
    a, b = model(text, k=np.float32(1)), half(model(text, k=np.float32(1.03)))
    assert "'boxes'" in verify(a, b).cause and not verify(a, b, max_error={"y": 0.05})
    assert verify(a, b, max_error={"boxes": 0.05}) and verify(a, b, max_error={"*": 0.05, "y": 0.001})
    with pytest.raises(NormfuseError, match="no output 'box'"):
        verify(a, b, max_error={"box": 0.05})
    for bad in (-1, 5, np.nan, "1%"):
        with pytest.raises(NormfuseError, match="fraction"):
            verify(a, b, max_error=bad)


def test_rounding_excuses_no_error_beyond_the_budget():
    shifted = rows("s = Add(x, k) y = Sub(s, k)", k=np.full(16, 300.3, np.float32))
    assert "above the budget" in verify(shifted, half(shifted)).cause
    assert verify(shifted, half(shifted), max_error=0.2)


def test_the_default_budget_excuses_no_error_that_rounding_cannot_explain():
    a = rows("y = Tanh(x)", 4096)
    b = half(rows("t = Tanh(x) y = Add(t, k)", 4096, k=np.float32(np.arange(4096) == 9) / 10))
    assert "rounding explains only" in verify(a, b).cause
    assert verify(a, b, max_error=0.01)


@pytest.mark.parametrize("gates", [{}, {"min_cosine": 0.9}])
@pytest.mark.parametrize("declared", ["float16[2,L]", "float16[N,16]"])
def test_a_free_size_has_to_stay_free(declared, gates):
    a, b = (model(f"g ({each} x) => ({each} y) {{ y = Tanh(x) }}") for each in ("float[N,L]", declared))
    verdict = verify(a, b, normal(2, 16), **gates)
    assert verdict.status == "different" and "in the shape" in verdict.cause
    assert verify(a, b, normal(2, 16), only_inputs=True, **gates)
    assert not verify(a, b, normal(3, 8), only_inputs=True, **gates)


def test_an_integer_input_keeps_its_type():
    text = "g ({}[N] ids) => ({}[N,8] y) {{ y = Gather(table, ids) }}"
    a = model(text.format("int64", "float"), table=normal(9, 8))
    b = model(text.format("int32", "float16"), table=normal(9, 8, dtype=np.float16))
    assert "as int32, not as int64" in verify(a, b).cause


def test_only_the_given_inputs():
    a, b, x = rows("y = Abs(x)"), rows("y = Relu(x)"), np.abs(normal(4, 16))
    assert verify(a, b, x).status == "different"
    verdict = verify(a, b, samples=[x, 2 * x], only_inputs=True)
    assert verdict and len(verdict.cases) == 2 and "the 2 given inputs alone" in verdict.cause
    assert verify(a, b, samples=[x, -x], only_inputs=True).status == "different"
    with pytest.raises(NormfuseError, match="give some"):
        verify(a, b, only_inputs=True)


def test_optimize_takes_the_same_gates():
    x = normal(8, 16)
    report = normfuse.optimize(block(), x, dtype="float16", max_error=0.005, only_inputs=True).report
    assert "within the budget of 0.5%" in report.verdict.cause and len(report.verdict.cases) == 1
    assert report.to_dict()["options"]["max_error"] == 0.005
    for gates in ({"max_error": 1e-5}, {"min_cosine": 1}, {"atol": 1e-6}):
        with pytest.raises(NormfuseError, match="does not hold up in float16"):
            normfuse.optimize(block(), x, dtype="float16", **gates)


def test_a_saved_module_keeps_its_budget():
    torch.manual_seed(0)
    module, x = nn.Sequential(nn.Linear(16, 16), nn.LayerNorm(16)).eval(), torch.randn(4, 16)
    file = io.BytesIO()
    torch.save(
        normfuse.optimize(module, x, dtype="float16", max_error={"output": 0.03}, skip="1").model, file
    )
    assert b"max_error" in file.getvalue()
    loaded = torch.load(io.BytesIO(file.getvalue()), weights_only=False)
    with torch.no_grad():
        assert torch.allclose(loaded(x.half()).float(), copy.deepcopy(module)(x), atol=0.01)


@pytest.mark.parametrize(("shape", "count"), [((1, 40, 16), 2), ((1, 3, 16, 16), 1)])
def test_rows_of_a_batch_that_are_mixed_up(shape, count):
    sizes = ",".join(["N", *map(str, shape[1:])])
    text = f"""g (float[{sizes}] x) => (float[{sizes}] y) {{
        m = ReduceMean(x, rows) d = Sub(m, x) e = Mul(d, share) y = Add(x, e) }}"""
    a, b = (model(text, rows=[0], share=np.float32(share)) for share in (0, 0.1))
    verdict = verify(a, half(b), samples=[normal(*shape, seed=seed) for seed in range(count)], max_error=0.01)
    assert verdict.status == "different" and "never send such inputs, use `only_inputs=True`" in verdict.cause


def test_a_budget_does_not_loosen_the_check_of_exact_rewrites():
    verdict = normfuse.optimize(fold_pair()[0], max_error=0.5).report.verdict
    assert verdict and verdict.outputs[0].tolerance < 1e-3


@pytest.mark.parametrize("fill", [-1e4, -65504, -np.inf])
def test_each_type_may_mask_a_score_with_its_own_number(fill):
    def build(fill, bias=0.0):
        text = """g (float[N,16] x) => (float[N,400] logits) {
            s = MatMul(x, w) t = Add(s, bias) logits = Where(allowed, t, fill) }"""
        bias = np.float32(bias) * (np.arange(400) == 1).astype(np.float32)
        return model(text, w=normal(16, 400) / 4, bias=bias, allowed=np.arange(400) % 4 > 0, fill=fill)

    def narrow(bias):
        proto = half(build(np.float32(-1e4), bias))
        (stored,) = (each for each in proto.graph.initializer if each.name == "fill")
        stored.CopyFrom(onnx.numpy_helper.from_array(np.array(fill, np.float16), "fill"))
        return proto

    original, x = build(np.float32(-1e9)), normal(8, 16)
    assert verify(original, narrow(0), x)
    assert "an element is off" in verify(original, narrow(0.05), x, only_inputs=True).cause
