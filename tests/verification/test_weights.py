"""The weights of a lossy model against their rounded originals."""

import copy

import numpy as np
import onnx
import pytest
import torch
from onnxruntime.quantization import QuantType, quantize_dynamic
from torch import nn

import normfuse
from normfuse.verification import verify
from tests.verification.onnx_text import fold_pair, model, normal
from tests.verification.test_lossy import half
from tests.verification.test_onnx import rows

IDS = np.arange(12).reshape(2, 6)
TABLE, W = normal(512, 16), normal(16, 16) / 4


def embedder(table=TABLE, w=W, name="table"):
    text = f"g (int64[N,L] ids) => (float[N,L,16] y) {{ e = Gather({name}, ids) y = MatMul(e, w) }}"
    return model(text, w=w, **{name: table})


def changed(array, where, change):
    array = array.copy()
    array[where] = change(array[where])
    return array


FAULTS = {
    "a row scaled": changed(TABLE, 102, lambda x: x * 1.24),
    "a row doubled": changed(TABLE, 102, lambda x: x * 2),
    "one element": changed(TABLE, (400, 3), lambda x: x + 0.05),
    "most rows zeroed": changed(TABLE, np.s_[32:], lambda x: 0),
    "most rows replaced": changed(TABLE, np.s_[128:], lambda x: x[::-1]),
    "two rows swapped": changed(TABLE, [200, 201], lambda x: x[::-1]),
    "a NaN": changed(TABLE, (500, 0), lambda x: np.nan),
}


@pytest.mark.parametrize("table", FAULTS.values(), ids=FAULTS)
@pytest.mark.parametrize("factor", [1, 1 / 16])
def test_rows_that_no_sample_reads(table, factor):
    narrow = half(embedder(table * np.float32(factor), W / np.float32(factor), name="renamed"))
    verdict = verify(embedder(), narrow, IDS)
    assert verdict.status == "different" and "The weight 'table'" in verdict.cause
    assert verify(embedder(), narrow, IDS, only_inputs=True)


def test_a_fault_is_placed_and_may_be_within_a_stated_budget():
    narrow = half(embedder(FAULTS["a row scaled"]))
    assert "by 24% in 16 of 8,192 elements, first at [102, 0]" in verify(embedder(), narrow, IDS).cause
    assert not verify(embedder(), narrow, IDS, min_cosine=0.9)
    assert not verify(embedder(), narrow, IDS, max_error=0.2) and verify(
        embedder(), narrow, IDS, max_error=0.3
    )


def test_a_weight_in_a_branch_that_no_input_takes():
    def build(other):
        text = """g (float[N,16] x, bool flag) => (float[N,16] y) { y = If(flag) <
            then_branch = t () => (float[N,16] a) { a = MatMul(x, w) },
            else_branch = e () => (float[N,16] b) { b = MatMul(x, v) }> }"""
        return model(text, w=W, v=other)

    inputs, v = (normal(4, 16), np.array(True)), normal(16, 16, seed=1)
    assert verify(build(v), half(build(v)), inputs)
    for wrong in (v * np.float32(1.1), normal(16, 16, seed=2)):
        assert "The weight 'v'" in verify(build(v), half(build(wrong)), inputs).cause


def test_rewritten_weights_are_no_fault():
    apart, folded = fold_pair()
    verdict = verify(apart, half(folded))
    assert verdict and "w" in verdict.unpaired
    scales = np.where(np.arange(16) < 3, np.float32(0.3), np.float32(1))
    assert verify(embedder(), half(embedder(TABLE * scales, W / scales[:, None])))
    assert verify(embedder(), half(embedder(TABLE * np.float32(0.3), W / np.float32(0.3))))
    loud = embedder(TABLE * 1e5, W / 1e4)
    assert verify(loud, normfuse.optimize(loud, dtype="float16").model)


def test_a_row_of_a_quantized_table(tmp_path):
    for table, status in ((TABLE, "equivalent"), (changed(TABLE, 102, lambda x: -x), "different")):
        quantize_dynamic(embedder(table), tmp_path / "int8.onnx")
        verdict = verify(embedder(), onnx.load(tmp_path / "int8.onnx"), IDS, min_cosine=0.99)
        assert verdict.status == status and not verdict.unpaired


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_a_row_of_a_module(dtype):
    torch.manual_seed(0)
    a, ids = nn.Sequential(nn.Embedding(512, 16), nn.LayerNorm(16)).eval(), torch.from_numpy(IDS)
    b = copy.deepcopy(a).to(dtype)
    assert verify(a, b, ids)
    b[0].weight.data[102] *= 1.24
    assert "The weight '0.weight'" in verify(a, b, ids).cause


@pytest.mark.parametrize(
    ("ours", "theirs", "passes"),
    [
        (1e-5, 0.0, False),
        (1e-5, 1e-6, False),
        (1e-5, 1e-3, False),
        (1e-12, 1e-7, True),
        (1e-5, 1e-5 / 256, True),
    ],
)
def test_an_epsilon_may_be_rescaled_or_raised_to_fit(ours, theirs, passes):
    a, b = (rows(f"y = LayerNormalization<epsilon={each}>(x, g)", g=normal(16)) for each in (ours, theirs))
    modules = nn.LayerNorm(16, ours).eval(), nn.LayerNorm(16, theirs).half().eval()
    for verdict in (verify(a, half(b)), verify(*modules, torch.from_numpy(normal(4, 16)))):
        assert bool(verdict) == passes and ("The epsilon" in verdict.cause) != passes


@pytest.mark.parametrize("gates", [{"max_error": 0.02}, {"min_cosine": 0.99}], ids=str)
def test_a_stated_limit_does_not_turn_off_the_check_of_float32_weights(gates):
    assert "The weight 'table'" in verify(embedder(), embedder(FAULTS["a row scaled"]), IDS, **gates).cause
    simulated_int8 = (np.round(each / each.max() * 127) * each.max() / 127 for each in (TABLE, W))
    assert verify(embedder(), embedder(*simulated_int8), IDS, **gates)


@pytest.mark.parametrize("kind", [QuantType.QInt8, QuantType.QUInt8], ids=str)
def test_a_scale_for_each_channel_is_no_fault(tmp_path, kind):
    text = "g (float[N,256] x) => (float[N,40] y) { y = MatMul(x, w) }"
    layer = model(text, w=normal(256, 40) / 16)
    quantize_dynamic(layer, tmp_path / "int8.onnx", per_channel=True, reduce_range=True, weight_type=kind)
    verdict = verify(layer, tmp_path / "int8.onnx", normal(8, 256), max_error=0.05)
    assert verdict and verdict.unpaired == ("w",)


def test_wrong_rows_of_two_tables_do_not_excuse_each_other():
    def build(first, second):
        text = """g (int64[N,L] ids) => (float[N,L,16] y) {
            a = Gather(first, ids) b = Gather(second, ids) y = Add(a, b) }"""
        return model(text, first=first, second=second)

    tables = TABLE, normal(512, 16, seed=1)
    wrong = (changed(table, 102, lambda x: x * 1.24) for table in tables)
    assert "The weight 'first'" in verify(build(*tables), half(build(*wrong)), IDS).cause
