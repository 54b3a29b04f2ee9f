import copy

import numpy as np
import onnx
import pytest
import torch
from onnxruntime.transformers.float16 import convert_float_to_float16
from torch import nn

from normfuse.errors import NormfuseError
from normfuse.report import page, terminal
from normfuse.verification import compare_outputs, verify
from tests.verification.onnx_text import normal
from tests.verification.test_onnx import rows

W, V = normal(16, 16) / 4, normal(16, 16, seed=1) / 4


def block(scale=1, weight=1):
    body = """[first] h = MatMul(x, w) [second] p = MatMul(h, v) [norm] y = LayerNormalization(p, g)"""
    return rows(body, w=W * scale, v=V * scale, g=weight * (1 + normal(16) / 4))


def half(proto, **options):
    return convert_float_to_float16(onnx.ModelProto.FromString(proto.SerializeToString()), **options)


@pytest.mark.parametrize("keep_io_types", [True, False])
def test_float16_passes_within_the_budget(keep_io_types):
    narrow = half(block(), keep_io_types=keep_io_types)
    verdict = verify(block(), narrow)
    assert verdict and verdict.precision == "float16" and "within the budget of 1%" in verdict.cause
    assert 1e-4 < verdict.outputs[0].relative_error < 2e-3
    assert verify(narrow, block())
    assert verify(block(weight=1.03), narrow).status == "different"
    assert compare_outputs(block(), narrow).status == "different"


def test_the_first_overflow_is_named():
    verdict = verify(block(300), half(block(300), keep_io_types=True))
    assert (verdict.status, verdict.first_divergence) == ("different", "second")
    assert "overflows float16" in verdict.cause and verdict.out_of_range in verdict.cause


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_a_converted_module_with_either_interface(dtype):
    class Wrapped(nn.Sequential):
        def forward(self, x):
            assert x.dtype == torch.float32
            return super().forward(x.to(dtype)).float()

    torch.manual_seed(0)
    a, x = nn.Sequential(nn.Linear(16, 16), nn.LayerNorm(16), nn.Linear(16, 8)).eval(), torch.randn(4, 16)
    b = copy.deepcopy(a).to(dtype)
    verdict = verify(a, b, x)
    assert verdict and len(verdict.layers) == 3, verdict
    assert verify(a, Wrapped(*b).eval(), x)
    b[1].bias.data += 0.3
    assert verify(a, b, x).status == "different"


def quantized(coarse):
    body = """[first] h = MatMul(x, w) v = DequantizeLinear(q, step) [second] p = MatMul(h, v)
        [norm] y = LayerNormalization(p, g)"""
    step = np.float32(np.abs(V).max() / coarse)
    return rows(body, w=W, q=np.round(V / step).astype(np.int8), step=step, g=1 + normal(16) / 4), step


def test_the_figures_and_gates_of_a_quantized_pair():
    int8, step = quantized(7)
    samples = [normal(50, 16, seed=seed) for seed in range(3)]
    p = (np.stack(samples) @ W @ each for each in (V, np.round(V / step) * step))
    a, b = ((h - h.mean(-1, keepdims=True)) / h.std(-1, keepdims=True) * (1 + normal(16) / 4) for h in p)
    cosine = ((a * b).sum((1, 2)) / np.sqrt((a * a).sum((1, 2)) * (b * b).sum((1, 2)))).min()
    top1 = np.mean(a.argmax(-1) == b.argmax(-1))

    verdict = verify(block(), int8, samples=samples)
    (output,) = verdict.outputs
    assert verdict.status == "different" and "above the budget of 1%" in verdict.cause
    assert (output.cosine, output.top1) == pytest.approx((cosine, top1), abs=1e-5)
    assert output.snr_db == pytest.approx(10 * np.log10((a * a).sum() / ((a - b) ** 2).sum()), abs=0.01)
    assert np.isnan(output.noise) and np.isnan(output.tolerance)
    assert max(verdict.layers, key=lambda layer: layer.added).name == "second"
    assert verdict.layers[0].error == 0
    assert "second adds" in "".join(line.plain for line in terminal.of_verdict(verdict))
    assert "Error by layer" in page.render_verdict(verdict, "a", "b")

    for gate, value in (("min_cosine", cosine), ("min_top1", top1)):
        assert verify(block(), int8, samples=samples, **{gate: value - 1e-4})
        assert verify(block(), int8, samples=samples, **{gate: value + 1e-4}).status == "different"
    assert verify(block(), int8, samples=samples, max_error=output.relative_error * 1.01)
    assert not verify(block(), int8, samples=samples, max_error=output.relative_error * 0.99, min_cosine=0)
    with pytest.raises(NormfuseError, match="0 to 1"):
        verify(block(), int8, min_top1=99)


def test_a_mask_is_no_error():
    mask = np.float32([0] * 12 + [-3e38] * 4)
    masked = rows("h = MatMul(x, w) s = Add(h, mask) y = Softmax(s)", w=10 * W, mask=mask)
    verdict = verify(masked, half(masked, keep_io_types=True, max_finite_val=65504))
    assert verdict and verdict.out_of_range is None
    assert len(verdict.layers) == 3 and max(layer.error for layer in verdict.layers) < 0.05


def test_no_gate_passes_a_nan_or_what_it_cannot_measure():
    assert verify(rows("y = Abs(x)"), rows("y = Sqrt(x)"), min_cosine=0).status == "different"
    assert not verify(rows("y = Sqrt(x)"), rows("r = Sqrt(x) y = Add(r, r)"), min_cosine=0)
    column = [rows(f"y = {op}(x)", 1) for op in ("Neg", "Abs")]
    assert "above the budget" in verify(*column, min_top1=0.5).cause
