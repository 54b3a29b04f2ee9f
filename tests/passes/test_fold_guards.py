"""What must not fold, and the reason given. Verification is off: each case fails without its guard."""

import pytest
import torch
from torch import nn
from torch.nn import functional as F

from tests.passes.frontends import Net, randomized, through_torch

SQUARE = (4, 4, 4, 4)


def parts():
    return {
        "bn": nn.BatchNorm2d(4),
        "bn1": nn.BatchNorm1d(4),
        "conv": nn.Conv2d(4, 4, 1),
        "other": nn.Conv2d(4, 4, 1),
        "padded": nn.Conv2d(4, 4, 3, padding=1),
        "same": nn.Conv2d(4, 4, 3, padding="same"),
        "up": nn.ConvTranspose2d(4, 4, 2),
        "dense": nn.Linear(4, 4),
        "vector": torch.tensor([1.0, -2, 3, 0.5]),
    }


KEPT = {
    "linear writes another axis": ("other-axis", lambda m, x: m.bn1(m.dense(x[0]))),
    "linear reads another axis": ("other-axis", lambda m, x: m.dense(m.bn(x))),
    "a vector scales the width": ("other-axis", lambda m, x: m.conv(x) * m.vector),
    "transposed in between": ("other-axis", lambda m, x: m.bn(m.conv(x).transpose(1, 2))),
    "mean over the channels": ("other-axis", lambda m, x: m.conv(m.bn(x).mean(1)[None])),
    "shuffle of unequal channels": ("other-axis", lambda m, x: m.dense(F.pixel_shuffle(m.bn(x), 2)[..., :4])),
    "addend without channels": (
        "other-axis",
        lambda m, x: m.bn(m.conv(x) + m.other(x).mean(1, keepdim=True)),
    ),
    "zero padding": ("zero-padding", lambda m, x: m.padded(m.bn(x))),
    "same padding": ("zero-padding", lambda m, x: m.same(m.bn(x))),
    "transposed convolution": ("zero-padding", lambda m, x: m.up(m.bn(x))),
    "pad forward": ("zero-padding", lambda m, x: m.conv(F.pad(m.bn(x), (1, 1)))),
    "pad backward": ("zero-padding", lambda m, x: m.bn(F.pad(m.conv(x), (1, 1)))),
    "pad with ones": ("no-absorber", lambda m, x: m.bn(F.pad(m.conv(x), (1, 1), value=1))),
    "pool counts padding": ("zero-padding", lambda m, x: m.bn(F.avg_pool2d(m.conv(x), 3, padding=1))),
    "negative weight at a max pool": ("negative-scale", lambda m, x: m.bn(F.max_pool2d(m.conv(x), 2))),
    "negative weight at a maximum": ("negative-scale", lambda m, x: m.bn1(m.conv(x).amax(2))),
    "negative weight at relu": ("negative-scale", lambda m, x: m.conv(x).relu() * m.vector.view(4, 1, 1)),
    "shift at relu": ("nonlinear", lambda m, x: m.bn(m.conv(x).relu())),
    "relu6": ("nonlinear", lambda m, x: F.relu6(m.conv(x.exp())) * m.vector.abs().view(4, 1, 1)),
    "gelu": ("nonlinear", lambda m, x: F.gelu(m.conv(x)) * m.vector.abs().view(4, 1, 1)),
    "silu": ("nonlinear", lambda m, x: F.silu(m.conv(x)) * m.vector.abs().view(4, 1, 1)),
    "inner value is an output": ("read-elsewhere", lambda m, x: (m.bn(y := m.conv(x)), y)),
    "inner value meets an activation": ("read-elsewhere", lambda m, x: (m.bn(y := m.conv(x)), y.tanh())),
    "residual reads the input": ("no-absorber", lambda m, x: m.bn(m.conv(x.relu()) + x)),
    "norm and input are added": ("read-elsewhere", lambda m, x: m.other(m.bn(y := m.conv(x)) + y)),
    "zero weight cannot be inverted": ("precision", lambda m, x: (m.bn(y := m.conv(x)), m.other(y))),
    "run-time weight": ("not-constant", lambda m, x: m.bn(F.conv2d(x, x[:, :, :1, :1]))),
    "run-time statistics": ("not-constant", lambda m, x: F.batch_norm(m.conv(x), x[0, 0, 0], m.vector.abs())),
}


@pytest.mark.parametrize("name", KEPT)
def test_stays(optimize, name):
    reason, forward = KEPT[name]
    result = optimize(randomized(Net(forward, **parts())), SQUARE)
    assert result.fates == [reason]
    assert result.report.remarks[0].blocker


def test_shift_does_not_cross_a_sum_of_unknown_length(optimize):
    model = Net(lambda m, x: m.bn1(m.conv(x).sum(3)), **parts())
    assert optimize(randomized(model), SQUARE, dynamic=[3]).fates == ["unknown-shape"]


def test_constant_of_higher_rank_changes_the_rank(optimize):
    model = Net(lambda m, x: m.conv(x) * m.vector.view(1, 1, 4, 1, 1), **parts())
    assert optimize(model.eval(), SQUARE).count("mul") == 1


def test_eval_mode_without_stored_statistics(optimize):
    model = nn.Sequential(nn.Conv2d(4, 4, 1), nn.BatchNorm2d(4, track_running_stats=False))
    assert "folded" not in optimize(randomized(model), SQUARE).fates


def test_huge_mean_is_not_folded_into_a_bias(optimize):
    model = Net(lambda m, x: m.dense((x - (1e6 + m.vector)) * m.vector), **parts())
    assert optimize(model.eval(), torch.randn(4, 4) + 1e6).fates == ["precision"]


def test_tiny_weight_is_not_inverted(optimize):
    model = randomized(Net(lambda m, x: (m.bn(y := m.conv(x)), m.other(y)), **parts()), positive=True)
    model.bn.weight.data[0] = 1e-5
    assert optimize(model, SQUARE).fates == ["precision"]


@pytest.mark.parametrize(("weight", "variance", "size"), [(3000.0, 1e-4, 1e-4), (2e-4, 6e4, 1e4)])
def test_float16_weight_must_stay_in_range(optimize, weight, variance, size):
    model = nn.Sequential(nn.Conv2d(4, 4, 1, bias=False), nn.BatchNorm2d(4)).eval()
    model[0].weight.data.uniform_(weight / 2, weight)
    model[1].running_var.fill_(variance)
    assert optimize(model, (torch.rand(SQUARE) * size).half(), dtype=torch.float16).fates == ["precision"]


def test_nothing_crosses_quantization(optimize):
    def forward(m, x):
        return m.bn(torch.fake_quantize_per_tensor_affine(m.conv(x), 0.1, 0, -128, 127))

    assert optimize(randomized(Net(forward, **parts())), SQUARE).fates == ["quantized"]


def test_quantized_weight_stays_quantized(optimize):
    weight = torch.randint(-99, 99, (4, 4, 1, 1), dtype=torch.int8)
    model = Net(lambda m, x: m.bn(F.conv2d(x, m.weight.float() * 0.01)), weight=weight, **parts())
    assert optimize(randomized(model), SQUARE).fates == ["quantized"]


def test_inner_value_changed_in_place_later():
    def forward(m, x):
        inner = m.conv(x)
        return m.bn(inner) + inner.relu_()

    assert through_torch(randomized(Net(forward, **parts())), SQUARE).count("batch_norm") == 1


@pytest.mark.parametrize("skip", ["fold", "*bn*", "*conv*"])
def test_skip(optimize, skip):
    model = Net(lambda m, x: m.bn(m.conv(x)), **parts())
    result = optimize(randomized(model), SQUARE, skip=[skip])
    assert (result.fates, result.count("batch_norm")) == (["skipped"], 1)


def test_one_small_channel_does_not_fade_in_float16_when_maps_collapse(optimize):
    weight = torch.tensor([1, 1, 1, 5e-4])
    model = Net(lambda m, x: x * m.first * m.second, first=weight, second=weight.clone()).eval()
    x = torch.rand(8, 4) * torch.tensor([0.01, 0.01, 0.01, 6e4])
    assert optimize(model, x.half(), dtype=torch.float16).count("mul") == 2
