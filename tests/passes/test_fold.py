"""What folds. Verification is off throughout: the rules have to be right on their own."""

import pytest
import torch
from torch import nn
from torch.nn import functional as F

from tests.passes.frontends import Net, randomized, through_onnx, through_torch

IMAGE = (2, 4, 4, 4)
BATCH_NORMS = {3: nn.BatchNorm1d, 4: nn.BatchNorm2d, 5: nn.BatchNorm3d}


def conv(size=1, **options):
    return nn.Conv2d(4, 4, size, **options)


def column(*values):
    return torch.tensor(values).view(-1, 1, 1)


@pytest.mark.parametrize(
    ("layer", "shape"),
    [
        (nn.Conv1d(4, 6, 3, padding=1), (2, 4, 6)),
        (nn.Conv2d(4, 6, 3, stride=2, groups=2, bias=False), (2, 4, 6, 6)),
        (nn.Conv3d(4, 6, 2, padding="same"), (2, 4, 3, 3, 3)),
        (nn.ConvTranspose1d(6, 6, 3), (2, 6, 4)),
        (nn.ConvTranspose2d(4, 6, 3, stride=2, groups=2, output_padding=1), IMAGE),
        (nn.ConvTranspose3d(6, 6, 2, groups=3, bias=False), (2, 6, 2, 2, 2)),
        (nn.Linear(6, 6), (6, 6)),
        (nn.Linear(4, 6, bias=False), (6, 4)),
    ],
    ids=str,
)
def test_batch_norm_folds_into_the_layer_before_it(optimize, layer, shape):
    norm = BATCH_NORMS[max(len(shape), 3)](6, eps=0.1)
    result = optimize(randomized(nn.Sequential(layer, norm)), shape)
    assert result.fates == ["folded"]
    assert result.count("batch_norm") == result.count("mul") == result.count("add") == 0


# What lies between a layer with 4 channels and the norm, and the norm's channels and rank.
CROSSINGS = {
    "reshape": (lambda x: x.reshape(-1, 4, 16), 4, 3),
    "split channels": (lambda x: x.reshape(-1, 2, 2, 4, 4).transpose(1, 2).reshape(-1, 4, 4, 4), 4, 4),
    "transpose": (lambda x: x.transpose(2, 3), 4, 4),
    "squeeze": (lambda x: x[:, :, :1].squeeze(2), 4, 3),
    "select": (lambda x: x[:, :, 1], 4, 3),
    "slice": (lambda x: x[:, 1:4:2, 1:], 2, 4),
    "split": (lambda x: x.split([1, 3], 1)[1], 3, 4),
    "average pool": (lambda x: F.avg_pool2d(x, 3, padding=1, count_include_pad=False), 4, 4),
    "global pool": (lambda x: F.adaptive_avg_pool2d(x, 1), 4, 4),
    "max pool": (lambda x: F.max_pool2d(x, 3, padding=1), 4, 4),
    "mean": (lambda x: x.mean(2), 4, 3),
    "sum": (lambda x: F.adaptive_avg_pool2d(x, 2).sum(3, keepdim=True), 4, 4),
    "reflect pad": (lambda x: F.pad(x, (1, 2, 0, 1), "reflect"), 4, 4),
    "nearest": (lambda x: F.interpolate(x, scale_factor=2), 4, 4),
    "bicubic": (lambda x: F.interpolate(x, size=(5, 7), mode="bicubic"), 4, 4),
    "pixel shuffle": (lambda x: F.pixel_shuffle(x, 2), 1, 4),
}


@pytest.mark.parametrize("name", CROSSINGS)
def test_backward_across(optimize, name):
    between, channels, rank = CROSSINGS[name]
    model = Net(
        lambda m, x: m.bn(between(m.conv(x))), conv=conv(3, padding=1), bn=BATCH_NORMS[rank](channels)
    )
    result = optimize(randomized(model, positive="max" in name), IMAGE, dynamic=[0] * (name != "squeeze"))
    assert result.fates == ["folded"]
    assert result.count("batch_norm") == 0


@pytest.mark.parametrize("name", [name for name in CROSSINGS if name != "pixel shuffle"])
def test_forward_across(optimize, name):
    between, channels, rank = CROSSINGS[name]
    layer = (nn.Conv1d if rank == 3 else nn.Conv2d)(channels, 2, 1)
    model = Net(lambda m, x: m.conv(between(m.bn(x))), conv=layer, bn=nn.BatchNorm2d(4))
    result = optimize(randomized(model, positive="max" in name), IMAGE)
    assert result.fates == ["folded"]
    assert result.count("batch_norm") == 0


REGIONS = {
    "pixel shuffle": lambda m, x: m.bn(F.pixel_shuffle(m.wide(x), 2)),
    "pixel unshuffle": lambda m, x: m.narrow(F.pixel_unshuffle(m.bn(x), 2)),
    "flatten into linear": lambda m, x: m.head(m.bn(x).flatten(1)),
    "tokens": lambda m, x: m.bn1(m.dense(x.flatten(1, 2)).flatten(0, 1)).reshape(-1, 16, 4),
    "channels last": lambda m, x: m.dense(m.bn(x).permute(0, 2, 3, 1)),
    "concat of producers": lambda m, x: m.bn(torch.cat([m.a(x)[:, :1], m.b(x)[:, 1:]], 1)),
    "concat along space": lambda m, x: m.bn(torch.cat([m.a(x), m.b(x)], 2)),
    "concat forward": lambda m, x: m.narrow(torch.cat([x, m.bn(x.relu()), x, x], 1)),
    "sum of producers": lambda m, x: m.bn(m.a(x) - m.b(x.relu())),
    "sum with itself": lambda m, x: m.bn((y := m.a(x)) + y),
    "sum with a broadcast": lambda m, x: m.bn(m.a(x) + m.b(x.mean((2, 3), keepdim=True))),
    "sum with a constant": lambda m, x: m.bn(m.a(x) + m.positions),
    "sum forward": lambda m, x: m.a(m.bn(x.relu()) + m.b(x)),
    "many consumers": lambda m, x: (m.a(y := m.bn(x)), m.b(F.avg_pool2d(y, 2))),
    "split forward": lambda m, x: m.narrow(torch.cat([*m.bn(x).chunk(2, 1)[::-1], x, x, x], 1)),
    "other reader compensated": lambda m, x: (m.bn(y := m.a(x)).relu(), m.b(y)),
    "other half of a split": lambda m, x: (m.bn((y := m.wide(x).chunk(4, 1))[1]), y[2].relu()),
    "layer called twice": lambda m, x: (m.bn(m.a(x)), m.a(x.relu())),
    "weight read as data": lambda m, x: m.bn(m.a(x)) + m.a.weight.sum(),
    "shape read": lambda m, x: m.bn(y := m.a(x)).reshape(y.shape[0], -1),
    "reflect padding": lambda m, x: m.reflecting(m.bn(x)),
    "into a layer norm": lambda m, x: m.bn1(m.ln(x.reshape(-1, 4))),
}


@pytest.mark.parametrize("name", REGIONS)
def test_region_absorbs(optimize, name):
    model = Net(
        REGIONS[name],
        **{"bn": nn.BatchNorm2d(4), "bn1": nn.BatchNorm1d(4), "ln": nn.LayerNorm(4)},
        **{"a": conv(), "b": conv(), "wide": nn.Conv2d(4, 16, 1), "narrow": nn.Conv2d(16, 4, 1)},
        **{"dense": nn.Linear(4, 4), "head": nn.Linear(64, 3), "positions": torch.randn(4, 4, 4)},
        reflecting=conv(3, padding=1, padding_mode="reflect"),
    )
    needs_inverse = name in ("other reader compensated", "sum forward")
    result = optimize(randomized(model, positive=needs_inverse), IMAGE, dynamic=[0] * ("split" not in name))
    assert [r.outcome for r in result.remarks if r.kind == "batch norm"] == ["folded"]
    assert result.count("batch_norm") == 0
    assert result.count("conv") <= 2


@pytest.mark.parametrize("activation", [F.relu, F.leaky_relu])
@pytest.mark.parametrize("backward", [True, False])
def test_positive_scale_crosses_relu(optimize, activation, backward):
    def forward(m, x):
        return activation(m.conv(x)) * m.weight if backward else m.conv(activation(x * m.weight))

    result = optimize(Net(forward, conv=conv(3, padding=1), weight=column(1.0, 2, 3, 0.5)).eval(), IMAGE)
    assert (result.fates, result.count("mul")) == (["folded"], 0)


class FrozenBatchNorm(nn.Module):
    def __init__(self):
        super().__init__()
        for name in ("weight", "bias", "running_mean", "running_var"):
            self.register_buffer(name, torch.ones(4))

    def forward(self, x):
        scale = self.weight.view(1, -1, 1, 1) * (self.running_var.view(1, -1, 1, 1) + 1e-5).rsqrt()
        return x * scale + (self.bias.view(1, -1, 1, 1) - self.running_mean.view(1, -1, 1, 1) * scale)


class BatchNormAct(nn.BatchNorm2d):
    def forward(self, x):
        return F.silu(super().forward(x))


class GhostBatchNorm(nn.BatchNorm2d):
    def forward(self, x):
        return torch.cat([nn.BatchNorm2d.forward(self, chunk) for chunk in x.chunk(2)])


def by_keyword(m, x):
    return F.batch_norm(input=x, running_var=m.var, running_mean=m.mean, bias=m.mean, eps=0.3)


AFFINES = {
    "frozen": FrozenBatchNorm(),
    "no weight or bias": nn.BatchNorm2d(4, affine=False),
    "sync": nn.SyncBatchNorm(4),
    "subclass": BatchNormAct(4),
    "ghost": GhostBatchNorm(4),
    "instance norm with statistics": nn.InstanceNorm2d(4, affine=True, track_running_stats=True),
    "keywords": Net(by_keyword, mean=torch.randn(4), var=torch.rand(4)),
    "two in a row": nn.Sequential(nn.BatchNorm2d(4), nn.BatchNorm2d(4)),
    "layer scale": Net(lambda m, x: m.gamma * x, gamma=column(1e-6, -1, 0, 2)),
    "chain": Net(lambda m, x: -(2 - (x + m.t) / m.s * 3), s=column(1.0, -2, 3, 4), t=column(1.0, 0, -1, 2)),
    "addcmul": Net(
        lambda m, x: torch.addcmul(m.t, m.s, x, value=2), s=column(1.0, -2, 3, 4), t=column(1.0, 0, -1, 2)
    ),
    "untrained": Net(lambda m, x: torch.addcmul(0 * m.s, m.s, x), s=torch.ones(4, 1, 1)),
    "alpha": Net(lambda m, x: torch.add(m.t, x, alpha=3), t=column(1.0, 0, -1, 2)),
}


@pytest.mark.parametrize("name", AFFINES)
def test_any_per_channel_map_folds(optimize, name):
    result = optimize(randomized(nn.Sequential(conv(), AFFINES[name])), (4, 4, 4, 4))
    assert set(result.fates) == {"folded"}
    assert result.count("batch_norm") == result.count("add") == 0
    assert result.count("mul") <= (name == "subclass")


def test_frozen_batch_norm_is_called_so(optimize):
    assert optimize(randomized(nn.Sequential(conv(), FrozenBatchNorm())), IMAGE).kinds == [
        "frozen batch norm"
    ]


def test_ghost_batch_norm_that_stays_becomes_one(optimize):
    assert optimize(randomized(GhostBatchNorm(4)), (4, 4, 4, 4)).count("batch_norm") == 1


def test_chain_that_stays_becomes_one_operator(optimize):
    result = optimize(randomized(nn.Sequential(nn.ReLU(), AFFINES["chain"], nn.ReLU())), IMAGE)
    assert result.fates == ["nonlinear"]
    assert (result.count("batch_norm"), result.count("mul"), result.count("add")) == (1, 0, 0)


@pytest.mark.parametrize(("padding", "fate", "shifts"), [(0, "folded", 0), (1, "zero-padding", 1)])
def test_input_scaling(optimize, padding, fate, shifts):
    statistics = {"mean": column(0.48, 0.45, 0.4, 0.5), "std": column(0.23, 0.22, 0.2, 0.3)}
    model = Net(lambda m, x: m.conv((x / 255 - m.mean) / m.std), conv=conv(3, padding=padding), **statistics)
    result = optimize(model.eval(), torch.rand(IMAGE) * 255)
    assert (result.kinds, result.fates) == (["input scaling"], [fate])
    assert (result.count("mul"), result.count("batch_norm"), result.count("add")) == (0, 0, shifts)


def test_division_by_255_enters_a_padded_layer(optimize):
    result = optimize(Net(lambda m, x: m.conv(x / 255), conv=conv(3, padding=1)).eval(), IMAGE)
    assert (result.fates, result.count("mul")) == (["folded"], 0)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float64])
def test_dtypes(optimize, dtype):
    if optimize is through_onnx and dtype != torch.float16:
        optimize = through_torch  # The runtime has no such layers; test_operators.py uses the reference.
    result = optimize(randomized(nn.Sequential(conv(), nn.BatchNorm2d(4))), IMAGE, dtype=dtype)
    assert result.fates == ["folded"]


def attention_inputs(m, x):
    y = m.norm(x)
    return m.q(y) * m.k(y) + x


def attention(norm):
    return randomized(Net(attention_inputs, norm=norm, q=nn.Linear(4, 4), k=nn.Linear(4, 4)))


def test_own_weight_that_takes_a_pass_goes_into_all_readers():
    report = through_torch(attention(nn.RMSNorm(4)), (2, 4, 4)).report
    assert "its weight moved into q, k" in report.remarks[0].detail
    assert any(note.endswith("weights of: q, k.") for note in report.notes)


@pytest.mark.parametrize("target", ["portable", "cpu"])
def test_own_weight_that_is_free_stays(optimize, target):
    report = optimize(attention(nn.LayerNorm(4)), (2, 4, 4), target=target).report
    assert "weight moved" not in report.remarks[0].detail and "changed" not in str(report)


def test_weight_of_a_spelled_group_norm_goes_into_the_reader():
    result = through_onnx(randomized(nn.Sequential(nn.GroupNorm(2, 4), conv())), IMAGE)
    assert (result.kinds, result.count("mul"), result.count("add")) == (["group norm"], 0, 0)


def test_own_weight_stays_where_the_residual_reads_it():
    model = Net(lambda m, x: m.q(y := m.norm(x)) + y, norm=nn.RMSNorm(4), q=nn.Linear(4, 4))
    assert "weight moved" not in through_torch(randomized(model), (2, 4, 4)).report.remarks[0].detail


def test_own_weight_does_not_copy_a_tied_embedding():
    model = Net(
        lambda m, ids: F.linear(m.norm(m.table(ids)), m.table.weight),
        norm=nn.RMSNorm(4),
        table=nn.Embedding(9, 4),
    )
    result = through_torch(randomized(model), torch.tensor([[1, 2, 8]]))
    assert sum(tensor.numel() for tensor in result.weights) == 9 * 4 + 4


@pytest.mark.parametrize(
    ("norm", "cancels"), [(nn.InstanceNorm2d(4, affine=True), True), (nn.GroupNorm(2, 4), False)], ids=str
)
def test_bias_that_an_instance_norm_cancels_is_removed(optimize, norm, cancels):
    result = optimize(randomized(nn.Sequential(conv(), norm)), IMAGE)
    assert ("cancels the bias" in result.report.remarks[0].detail) == cancels


def test_a_map_crosses_a_flatten_whose_width_only_a_batch_norm_fixes(optimize):
    layers = nn.BatchNorm2d(4), nn.Flatten(), nn.BatchNorm1d(64), nn.ReLU()
    assert optimize(randomized(nn.Sequential(*layers)), (2, 4, 4, 4)).fates == ["folded", "nonlinear"]


def test_reshapes_that_were_only_there_for_the_norm_go_with_it(optimize):
    def forward(m, x):
        y = m.linear(x)
        return m.norm(y.flatten(0, 1)).reshape_as(y).relu()

    result = optimize(randomized(Net(forward, linear=nn.Linear(4, 4), norm=nn.BatchNorm1d(4))), (4, 4, 4))
    assert result.fates == ["folded"]
    assert not any(map(result.count, ("Reshape", "Flatten", "flatten", "reshape_as", "reshape", "view")))


def test_input_scaling_that_was_left_at_its_defaults_is_removed(optimize):
    parts = {"mean": torch.zeros(4), "std": torch.ones(4), "linear": nn.Linear(4, 4)}
    result = optimize(Net(lambda m, x: m.linear((x - m.mean) / m.std), **parts).eval(), (4, 4))
    assert result.fates == ["folded"] and result.count("mul") == 0
