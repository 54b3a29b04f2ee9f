import numpy as np
import onnx_ir as ir
import pytest
import torch
from torch import nn

from normfuse.modules.capture import capture
from normfuse.verification import measure_magnitudes, run_strictly
from tests.verification.onnx_text import model

X = np.array([[1, -2, 3, 0.5]], np.float16)


def there_and_back(factor):
    text = """g (float16[N,4] x) => (float16[N,4] y) {
        a = Mul(x, k) [second] b = Mul(a, k) c = Div(b, k) y = Div(c, k) }"""
    return model(text, k=np.float16(factor))


def test_an_overflow_that_the_runtime_hides_is_named():
    run = run_strictly(there_and_back(200), X)
    assert np.isinf(run.outputs["y"]).tolist() == [[False, True, True, False]]
    assert [each.name for each in run.ranges if each.overflows] == ["b"]
    assert str(run.first_out_of_range) == "'b' in second overflows float16, with a peak of 1.2e+05"


def test_an_underflow_is_named():
    found = run_strictly(there_and_back(1e-4), X).first_out_of_range
    assert (found.name, found.underflows, found.peak) == ("b", True, pytest.approx(3e-8, rel=0.01))
    assert run_strictly(there_and_back(8), X).first_out_of_range is None


def test_a_mask_is_neither_a_peak_nor_an_overflow():
    text = "g (float16[N,4] x) => (float16[N,4] y) { s = Add(x, mask) y = Softmax(s) }"
    run = run_strictly(model(text, mask=np.array([0, -65504, 0, 0], np.float16)), 20 * X)
    assert run.first_out_of_range is None
    assert {each.name: each.peak for each in run.ranges}["s"] == 60


def test_peaks_by_the_names_of_either_kind_of_graph():
    ranges = {each.name: each for each in run_strictly(ir.from_proto(there_and_back(8)), X).ranges}
    assert {name: each.peak for name, each in ranges.items()} == {
        "x": 3,
        "k": 8,
        "a": 24,
        "b": 192,
        "c": 24,
        "y": 3,
    }
    assert [name for name, each in ranges.items() if each.is_weight] == ["k"]

    module = nn.Sequential(nn.Linear(4, 4, bias=False), nn.ReLU()).half().eval()
    module[0].weight.data = 30000 * torch.eye(4).half()
    found = run_strictly(module, torch.from_numpy(X)).first_out_of_range
    assert (found.layer, found.overflows, found.peak) == ("0", True, 90000)
    (part,) = capture(module.float(), torch.from_numpy(X).float()).parts
    assert measure_magnitudes(part.graph, [found.name], [part.inputs])[found.name].whole.peak == 90000
