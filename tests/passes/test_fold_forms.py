"""Folds into mixed-precision, transposed, gathered and quantized layers, and into layers that do not fit."""

import numpy as np
import pytest
import torch
from torch import nn
from torch.ao.quantization.fx import _decomposed  # noqa: F401 (registers quantized_decomposed)
from torch.nn import functional as F

import normfuse
from tests.passes.frontends import Net, optimize_onnx, parse, randomized, through_torch

SQUARE = (4, 4, 4, 4)


def mixed(function):
    return randomized(Net(function, conv=nn.Conv2d(4, 4, 1).half(), bn=nn.BatchNorm2d(4)))


BETWEEN_CASTS = {
    "backward": lambda m, x: m.bn(m.conv(x).float()).half(),
    "forward": lambda m, x: m.conv(m.bn(x.float()).half()),
    "with a relu": lambda m, x: m.bn(m.conv(x).float()).relu().half(),
}


@pytest.mark.parametrize("name", BETWEEN_CASTS)
def test_batch_norm_between_casts_folds_and_passes_its_check(optimize, name):
    result = optimize(mixed(BETWEEN_CASTS[name]), torch.randn(SQUARE).half(), verify=True)
    assert result.fates == ["folded"]
    assert not any(map(result.count, ("batch_norm", "Cast", "to", "_to_copy")))


def test_batch_norm_whose_result_stays_wide_is_not_narrowed(optimize):
    model = mixed(lambda m, x: m.bn(m.conv(x).float()))
    assert optimize(model, torch.randn(SQUARE).half()).count("batch_norm") == 1


def test_between_casts_the_limits_are_those_of_the_narrow_type(optimize):
    model = mixed(lambda m, x: m.conv(m.bn(x.float()).half()))
    model.bn.running_mean += 100
    assert optimize(model, torch.randn(SQUARE).half() + 100).fates == ["precision"]


LEFT = {
    "backward": ("folded", lambda m, x: m.bn(m.weight @ x)),
    "forward": ("folded", lambda m, x: m.weight @ m.bn(x)),
    "with a bias": ("folded", lambda m, x: m.bn(m.weight @ x + m.weight[:, :1])),
    "columns": ("other-axis", lambda m, x: m.bn(m.weight @ x[0])),
    "of matrices": ("folded", lambda m, x: m.bn((m.weight @ x[0]).t())),
}
GATHERS = {
    "backward": ("folded", lambda m, x: m.bn(m.conv(x).index_select(1, m.order))),
    "by an index": ("folded", lambda m, x: m.bn(m.conv(x)[:, m.order - 4])),
    "forward": ("folded", lambda m, x: m.conv(m.bn(x)[:, m.twice])),
    "along another axis": ("folded", lambda m, x: m.bn(m.conv(x)[:, :, m.twice])),
    "one channel, two weights": ("read-elsewhere", lambda m, x: m.bn(m.conv(x)[:, m.twice])),
    "run-time indices": ("other-axis", lambda m, x: m.bn(m.conv(x)[:, x[0, 0].argmax(0)])),
}


@pytest.mark.parametrize(("fate", "function"), [*LEFT.values(), *GATHERS.values()], ids=[*LEFT, *GATHERS])
def test_left_operands_and_gathers(optimize, fate, function):
    indices = {"order": torch.tensor([2, 0, 3, 1]), "twice": torch.tensor([3, 3, 0, 1])}
    model = Net(function, weight=torch.randn(4, 4), conv=nn.Conv1d(4, 4, 1), bn=nn.BatchNorm1d(4), **indices)
    # Dynamo cannot trace an index that is a tensor of rank 0, so that case goes through an exported program.
    result = optimize(
        randomized(model), (4, 4, 4), dynamic=[0] * (function is GATHERS["run-time indices"][1])
    )
    assert (result.fates, result.count("batch_norm")) == ([fate], fate != "folded")


def quantized(function, positive=True):
    parts = {"q": torch.randint(-99, 99, (4, 4), dtype=torch.int8), "steps": torch.rand(4, 1) / 50 + 0.01}
    return randomized(Net(function, bn=nn.BatchNorm1d(4), **parts), positive=positive)


QUANTIZED = {
    "linear": ("folded", lambda m, x: m.bn(F.linear(x, m.q.float() * m.steps))),
    "zero point": ("folded", lambda m, x: m.bn(F.linear(x, m.steps * (m.q.float() - 3), m.steps[:, 0]))),
    "conv": ("folded", lambda m, x: m.bn(F.conv1d(x[None], (m.q.float() * m.steps)[..., None]))),
    "scales of the inputs": ("quantized", lambda m, x: m.bn(x @ (m.q.float() * m.steps))),
    "forward": ("quantized", lambda m, x: F.linear(m.bn(x), m.q.float() * m.steps)),
    "shared": ("quantized", lambda m, x: m.bn(F.linear(x, w := m.q.float() * m.steps)).tanh() @ w),
}


@pytest.mark.parametrize("name", QUANTIZED)
def test_scales_of_quantized_weights(optimize, name):
    fate, function = QUANTIZED[name]
    result = optimize(quantized(function), (4, 4))
    assert (result.fates, result.count("batch_norm")) == ([fate], fate != "folded")


def test_scales_stay_positive(optimize):
    assert optimize(quantized(QUANTIZED["linear"][1], positive=False), (4, 4)).fates == ["quantized"]


def by_operator(m):
    operator = torch.ops.quantized_decomposed.dequantize_per_channel
    return operator(m.q, m.steps[:, 0], None, 0, -128, 127, torch.int8)


@pytest.mark.parametrize("weight", [lambda m: m.steps * m.q, by_operator], ids=["product", "operator"])
def test_torch_weights_stay_integers(weight):
    result = through_torch(quantized(lambda m, x: m.bn(F.linear(x, weight(m)))), (4, 4))
    assert result.fates == ["folded"]
    assert torch.int8 in {tensor.dtype for tensor in result.weights}


def floats(*shape):
    return np.random.default_rng(0).uniform(0.5, 1.5, shape).astype(np.float32)


@pytest.mark.parametrize(
    ("body", "fate"),
    [
        ("w = DequantizeLinear<axis = 0>(q, p) c = Gemm<transB = 1>(x, w, p)", "folded"),
        ("w = DequantizeLinear<axis = -1>(q, p, zero) c = MatMul(x, w)", "folded"),
        ("w = DequantizeLinear<axis = 0>(q, p) t = Transpose(w) c = MatMul(x, t)", "folded"),
        ("w = DequantizeLinear<axis = 0>(q, p) c = MatMul(x, w)", "quantized"),
        ("w = DequantizeLinear(q, step) c = MatMul(x, w)", "quantized"),
        ("w = DequantizeLinear(q, p) b = DequantizeLinear(zero, step) c = Gemm(x, w, b)", "quantized"),
        (
            "w = DequantizeLinear(q, p) m = MatMul(x, w) i = QuantizeLinear(m, step) "
            "c = DequantizeLinear(i, step)",
            "quantized",
        ),
        ("t = Gemm<alpha = 2.0, beta = 3.0, transA = 1>(f, x, p) c = Transpose(t)", "folded"),
        ("t = Gemm<transB = 1>(f, x, f) c = Transpose(t)", "folded"),
        ("m = MatMul(x, f) c = ai.onnx.ml.ArrayFeatureExtractor(m, order)", "folded"),
    ],
)
def test_onnx_operators_before_a_batch_norm(body, fate):
    integers = {"q": np.arange(-8, 8, dtype=np.int8).reshape(4, 4), "zero": np.arange(4, dtype=np.int8)}
    weights = {"p": floats(4), "step": floats(), "f": floats(4, 4), "order": np.array([2, 0, 3, 1])}
    text = f"g (float[4, 4] x) => (float[4, 4] y) {{ {body} y = BatchNormalization(c, p, p, p, p) }}"
    assert optimize_onnx(parse(text, **integers, **weights)).fates == [fate]


def test_batch_norm_with_a_quantized_weight_is_called_quantized():
    body = "g = DequantizeLinear(q, step) y = BatchNormalization(x, g, p, p, p)"
    weights = {"q": np.arange(4, dtype=np.int8), "step": floats(), "p": floats(4)}
    model = parse(f"g (float[4, 4] x) => (float[4, 4] y) {{ {body} }}", **weights)
    assert [remark.reason for remark in normfuse.inspect(model).remarks] == ["quantized"]


@pytest.mark.parametrize("reader", ["Conv(c, wide)", "BatchNormalization(c, five, five, five, five)"])
def test_parameters_that_no_size_of_a_free_axis_fits(reader):
    weights = {"wide": floats(4, 5, 1), "four": floats(4), "five": floats(5)}
    body = f"c = BatchNormalization(x, four, four, four, four) y = {reader}"
    model = parse(f"g (float[4, n, 4] x) => (float[4, m, 4] y) {{ {body} }}", **weights)
    assert {remark.reason for remark in normfuse.inspect(model).remarks} == {"mismatch"}
