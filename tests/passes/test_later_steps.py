"""Rewrites do no harm to what the user does next, and the report says which weights they changed."""

import numpy as np
import onnx
import pytest
import torch
from onnxruntime.quantization import quantize_dynamic
from torch import nn

from tests.passes.frontends import Net, optimize_onnx, parse, randomized, run_onnx, through_torch

IMAGE = (2, 4, 4, 4)


def weights(result):
    if isinstance(result.model, nn.Module):
        return [tensor.numpy() for tensor in result.weights]
    return [onnx.numpy_helper.to_array(tensor) for tensor in result.model.graph.initializer]


def note(result, words):
    return next((note for note in result.report.notes if words in note), "")


def scaler(mean, deviation):
    parts = {"mean": torch.tensor(mean), "deviation": torch.tensor(deviation), "dense": nn.Linear(4, 4)}
    return Net(lambda m, x: m.dense((x - m.mean) / m.deviation), **parts).eval()


def one_loud_channel(weight):
    model = nn.Sequential(nn.Conv2d(4, 64, 1), nn.BatchNorm2d(64)).eval()
    model[0].weight.data.uniform_(0.9, 1)
    model[1].weight.data[0] = weight
    return model


def identity_branch():
    model = Net(lambda m, x: m.conv(x) + m.bn(x), conv=nn.Conv2d(4, 4, 3, padding=1), bn=nn.BatchNorm2d(4))
    model.bn.weight.data += torch.arange(4)
    return model.eval()


WIDENING = {
    "unequal deviations": (scaler([0.0, 1, 0, 1], [0.3, 1, 1.5, 1.2]), (4, 4)),
    "large means": (scaler([15.0, 14, 13, 15], [1.0, 1.1, 1, 0.9]), (4, 4)),
    "one loud output channel": (one_loud_channel(50), IMAGE),
    "output channels that share a step": (one_loud_channel(4), IMAGE),
    "identity branch": (identity_branch(), IMAGE),
}


@pytest.mark.parametrize("name", WIDENING)
def test_fold_that_widens_a_range_is_named_or_declined(optimize, name):
    model, shape = WIDENING[name]
    plain, ready = optimize(model, shape), optimize(model, shape, ready_for="int8")
    assert plain.fates == ["folded"] and 'ready_for="int8"' in note(plain, "int8")
    assert ready.fates == ["ready-for"] and not note(ready, "int8")


def measured_batch_norm():
    model = nn.Sequential(nn.BatchNorm1d(4), nn.Linear(4, 4)).eval()
    model[0].running_var = torch.tensor([1e-4, 1, 900, 4])
    return model


@pytest.mark.parametrize(
    "model",
    [
        scaler([0.0, 1, 0, 1], [0.01, 1, 30, 2]),
        scaler([90.0, 88, 89, 91], [1.0, 1.1, 1, 0.9]),
        measured_batch_norm(),
    ],
    ids=["deviations", "means", "batch norm"],
)
def test_features_that_differ_widely_stay_scaled_unless_the_user_asks(optimize, model):
    unasked, asked = optimize(model, (4, 4)), optimize(model, (4, 4), ready_for="float32")
    assert unasked.fates == ["raw-features"]
    assert asked.fates == ["folded"] and not note(asked, "int8")


def test_the_note_on_per_tensor_quantization_is_short(optimize):
    result = optimize(
        nn.Sequential(
            *(one_loud_channel(4).append(nn.GLU(1)).append(nn.Conv2d(32, 4, 1)) for _ in range(5))
        ).eval(),
        IMAGE,
    )
    assert result.fates == ["folded"] * 5 and "and 2 more" in note(result, "per tensor")


def test_harmless_folds_are_made_for_int8(optimize):
    images = scaler([0.48, 0.45, 0.4, 0.5], [0.23, 0.22, 0.2, 0.25])
    model = nn.Sequential(images, nn.BatchNorm1d(4)).eval()
    model[1].weight.data.uniform_(2, 2.2)
    result = optimize(model, (4, 4), ready_for="int8")
    assert result.fates == ["folded", "folded"] and not note(result, "int8")


def test_int8_is_as_accurate_after_the_default(tmp_path):
    random = np.random.default_rng(0)
    deviation = np.geomspace(0.01, 100, 16, dtype=np.float32)
    model = parse(
        "g (float[200, 16] x) => (float[200, 8] y) { d = Div(x, deviation) y = MatMul(d, w) }",
        deviation=deviation,
        w=random.normal(size=(16, 8)).astype(np.float32),
    )
    feeds = {"x": random.normal(size=(200, 16)).astype(np.float32) * deviation}

    def int8_error(candidate):
        onnx.save(candidate, path := tmp_path / "model.onnx")
        quantize_dynamic(path, path, per_channel=True)
        return np.abs(run_onnx(onnx.load(path), feeds)[0] - run_onnx(model, feeds)[0]).mean()

    plain, ready = (optimize_onnx(model, feeds, ready_for=step).model for step in ("float32", None))
    assert int8_error(ready) == int8_error(model) < int8_error(plain) / 10


def test_mean_that_would_cancel_in_float16_is_named(optimize):
    result = optimize(scaler([2010.0, 1013, 1995, 1800], [8.0] * 4), torch.randn(4, 4) * 500)
    assert result.fates == ["folded"] and 'ready_for="float16"' in note(result, "float16")


def test_dead_channels_fold_into_zeros_and_not_subnormals(optimize):
    model = nn.Sequential(nn.Conv2d(4, 4, 3), nn.BatchNorm2d(4)).eval()
    model[1].weight.data[::2] = 2e-38
    result = optimize(model, IMAGE)
    assert result.fates == ["folded"] and "0" in note(result, "subnormal")
    assert not any(((array != 0) & (abs(array) < 2.0**-126)).any() for array in weights(result))


@pytest.mark.parametrize("backward", [True, False])
def test_subnormals_that_count_are_not_flushed(optimize, backward):
    layers = nn.Conv2d(4, 4, 1, bias=False), nn.BatchNorm2d(4)
    layers[1].weight.data[: 4 if backward else 1] = 2e-38
    x = torch.randn(IMAGE)
    x[:, 0] *= 1e37
    assert optimize(nn.Sequential(*layers[:: 1 if backward else -1]).eval(), x).fates == ["precision"]


def test_new_float16_subnormals_are_named(optimize):
    model = nn.Sequential(nn.Conv2d(4, 4, 3), nn.BatchNorm2d(4)).eval()
    model[1].weight.data[0] = 1e-4
    assert note(optimize(model, IMAGE, dtype=torch.float16), "float16 weights are subnormal")


def shared_layer(width, uses):
    def forward(m, x):
        for norm in m.norms:
            x = norm(m.dense(x)).tanh()
        return x

    norms = nn.ModuleList(nn.BatchNorm1d(width) for _ in range(uses))
    return randomized(Net(forward, dense=nn.Linear(width, width), norms=norms))


@pytest.mark.parametrize(("width", "uses", "copies"), [(4, 4, 3), (520, 2, 1), (400, 3, 0)])
def test_copies_of_a_shared_weight_are_bounded_and_counted(optimize, width, uses, copies):
    result = optimize(shared_layer(width, uses), (2, width))
    assert result.fates == ["folded" if copies else "shared-weight"] * uses
    assert sum(array.size == width**2 and array.ndim == 2 for array in weights(result)) == 1 + copies
    assert (f"adds {copies * width**2 * 4:,} bytes" in note(result, "copied")) == bool(copies)


def test_a_remark_names_every_layer_that_took_the_norm(optimize):
    layers = nn.ModuleDict({name: nn.Conv2d(4, 4, 1) for name in ("one", "two", "three", "four", "five")})
    model = Net(
        lambda m, x: (y := m.bn(x), [f(y) for f in m.layers.values()])[1], layers=layers, bn=nn.BatchNorm2d(4)
    )
    (remark,) = optimize(randomized(model), IMAGE).report.remarks
    assert all(name in remark.detail for name in layers)


@pytest.mark.parametrize(
    "step", [lambda m, y: y.reshape(2, 2, 4) + m.bias, lambda m, y: y / 8], ids=["bias", "factor"]
)
def test_a_bias_or_a_factor_is_no_norm_but_its_layer_is_named(optimize, step):
    model = Net(lambda m, x: step(m, m.dense(x)), dense=nn.Linear(4, 4), bias=torch.randn(4))
    if optimize is through_torch:
        assert not optimize(model.eval(), (4, 4)).report.notes  # A module with no norm runs its own code.
    result = optimize(model.eval(), (4, 4), dynamic=(0,) * (optimize is through_torch))
    assert (result.fates, result.count("add"), result.count("mul")) == ([], 0, 0)
    assert "dense" in note(result, "changed")
