"""`--ready-for int8` and `--dtype int8`, under ONNX Runtime's own quantizer."""

import json
import logging

import numpy as np
import onnx
import pytest
import torch
from onnxruntime.quantization import quantize_dynamic
from torch import nn

import normfuse
from normfuse.driver.int8.quantizer import QuantizerFailed
from normfuse.errors import NormfuseError
from normfuse.passes.precision.outliers import Remedy
from tests.passes.frontends import Net, export, parse, run_onnx
from tests.passes.test_rotation import SQUARE, WIDTH, Blocks, net, plain

SAMPLES = [{"input0": tokens} for tokens in np.random.default_rng(0).integers(50, size=(9, 1, 32))]
GIVEN, UNSEEN = SAMPLES[:-1], SAMPLES[-1]


def transformer(plant):
    """With its weights stored as the quantizer takes them, where the exporter leaves a transpose."""
    torch.manual_seed(0)
    parts = {"table": nn.Embedding(50, WIDTH), "blocks": Blocks(), "last": nn.LayerNorm(WIDTH)}
    model = Net(lambda m, x: m.head(m.last(m.blocks(m.table(x)))), head=nn.Linear(WIDTH, 50), **parts).eval()
    with torch.no_grad():
        plant(model)
    exported = export(model, (torch.from_numpy(UNSEEN["input0"]),))
    return normfuse.optimize(exported, ready_for="int8", skip=("rotate", "hadamard"), verify=False).model


def loud_channels(model):
    """Each norm makes two channels huge, and the layers that read them take that back."""
    blocks = model.blocks
    readers = [*zip(blocks.gates, blocks.ups, strict=True), [model.head]]
    for norm, layers in zip([*blocks.norms, model.last], readers, strict=True):
        norm.weight[:2] *= 60
        for layer in layers:
            layer.weight[:, :2] /= 60


def hidden_giant(model):
    """One huge channel of the stream, which the weights hide and a rotation would smear over all."""
    model.blocks.downs[1].bias[0] = 300
    model.blocks.downs[1].bias[1] = -300
    model.last.weight[:2] = 0


@pytest.fixture(scope="module")
def model():
    return transformer(loud_channels)


def error(found, original):
    (a,), (b,) = run_onnx(original, UNSEEN), run_onnx(found, UNSEEN)
    return np.sqrt(np.mean((a - b) ** 2)) / a.std()


def quantized(model, tmp_path, **options):
    onnx.save(model, path := tmp_path / "model.onnx")
    quantize_dynamic(path, path, **options)
    return onnx.load(path)


def count(model, operator):
    return sum(node.op_type == operator for node in model.graph.node)


def test_the_plain_quantizer_gets_the_weight_that_the_report_gives(model, tmp_path):
    result = normfuse.optimize(model, samples=GIVEN, ready_for="int8")
    before, after = (error(quantized(each, tmp_path), model) for each in (model, result.model))
    errors = result.report.quantization.errors
    assert result.report.verdict and error(result.model, model) < 1e-5
    assert after < before / 5
    assert (errors.before, errors.after) == pytest.approx((before, after), rel=0.3)
    assert (errors.chosen_on, errors.unseen) == (6, 2)
    assert "did not see" in str(result.report) and "FP8 and int4" in result.report.to_html()


def test_a_rewrite_that_harms_is_not_kept(tmp_path):
    model = transformer(hidden_giant)
    blind, measured = (normfuse.optimize(model, samples=each, ready_for="int8") for each in (None, GIVEN))
    errors = [error(quantized(each, tmp_path), model) for each in (model, measured.model, blind.model)]
    assert Remedy.ROTATE not in [step.remedy for step in measured.report.quantization.steps]
    assert errors[1] < 1.1 * errors[0] < errors[2]


def test_without_inputs_nothing_is_measured_and_inserted_matrices_stay_float(model, tmp_path):
    result = normfuse.optimize(model, ready_for="int8")
    assert result.report.quantization.errors is None and "not measured" in str(result.report)
    int8 = quantized(result.model, tmp_path)
    assert (count(int8, "MatMulInteger"), count(int8, "MatMul")) == (7, 2)


@pytest.mark.parametrize(
    "options", [{}, {"ready_for": "int8"}, {"ready_for": "float16"}, {"ready_for": "float32"}]
)
def test_a_second_run_keeps_a_rotation_that_it_changes_from_the_quantizer(options, tmp_path):
    scaled = net(lambda m, x: plain(m, x * 1e6 + 1))
    ready = normfuse.optimize(export(scaled, (torch.randn(SQUARE),)), ready_for="int8", verify=False).model
    again = normfuse.optimize(ready, **options)
    assert again.report.verdict.status != "different" and again.report.counts["folded"] == 1
    assert [count(quantized(each, tmp_path), "MatMulInteger") for each in (ready, again.model)] == [7, 7]


def test_the_list_to_exclude_is_what_the_quantizer_takes(model, tmp_path):
    result = normfuse.optimize(model, samples=GIVEN, ready_for="int8", max_error=0.006)
    names = json.loads(result.report.to_json())["quantization"]["measured"]["nodes_to_exclude"]
    int8 = quantized(result.model, tmp_path, nodes_to_exclude=names)
    assert count(int8, "MatMulInteger") == 7 - sum("Gather" not in name for name in names) < 7
    assert error(int8, model) < 0.006


def test_excluding_nearly_everything_is_not_advised(model):
    report = normfuse.optimize(model, samples=GIVEN, ready_for="int8", max_error=1e-5).report
    for text in (str(report), report.to_html()):
        assert "out of reach" in text and "Exclude" not in text


def test_a_ready_model_is_delivered_even_if_it_cannot_be_measured(model, monkeypatch):
    def fail(*_):
        raise QuantizerFailed("no such operator")

    monkeypatch.setattr("normfuse.driver.int8.search.Int8Search.finish", fail)
    report = normfuse.optimize(model, samples=GIVEN, ready_for="int8").report
    assert report.verdict and "no such operator" in str(report)


@pytest.mark.parametrize("samples", [None, GIVEN])
def test_dtype_refuses_a_model_with_nothing_to_quantize(model, tmp_path, samples):
    with pytest.raises(NormfuseError, match="nothing to quantize"):
        normfuse.optimize(quantized(model, tmp_path), samples=samples, dtype="int8")


def test_dtype_does_not_write_a_model_that_cannot_be_loaded():
    text = """mixed (int64[4] ids) => (float[4, 8] y) {
        rows = Gather(table, ids)
        wide = Cast<to = 1>(rows)
        y = MatMul(wide, weight)
    }"""
    mixed = parse(text, table=np.eye(8, dtype=np.float16), weight=np.eye(8, dtype=np.float32))
    with pytest.raises(NormfuseError, match="cannot quantize"):
        normfuse.optimize(mixed, dtype="int8")


def test_dtype_leaves_more_layers_in_float_for_a_smaller_budget(model, monkeypatch):
    monkeypatch.setattr(logging.root, "handlers", [])
    loose, tight = (normfuse.optimize(model, samples=GIVEN, dtype="int8", max_error=x) for x in (None, 0.006))
    assert loose.report.verdict and tight.report.verdict and not logging.root.handlers
    assert 0 < count(tight.model, "MatMulInteger") < count(loose.model, "MatMulInteger") == 7
    assert error(tight.model, model) < 0.006


def test_dtype_without_inputs_is_not_called_equivalent(model):
    result = normfuse.optimize(model, dtype="int8")
    assert count(result.model, "MatMulInteger") == 7 and result.report.verdict.status == "inconclusive"


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"samples": GIVEN, "max_error": 1e-5}, "No layer can be int8"),
        ({"max_error": 0.05}, "only on real data"),
        ({"target": "cpu"}, "standard operators"),
    ],
)
def test_dtype_refuses_what_it_cannot_deliver(model, options, message):
    with pytest.raises(NormfuseError, match=message):
        normfuse.optimize(model, dtype="int8", **options)


def test_a_torch_model_is_not_quantized():
    with pytest.raises(NormfuseError, match="export it first"):
        normfuse.optimize(nn.Linear(4, 4).eval(), torch.randn(1, 4), dtype="int8")
