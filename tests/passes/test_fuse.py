"""Which neighbours a kernel takes. The kernels themselves are tested in tests/kernels."""

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional as F

import normfuse
from normfuse.kernels.cuda.bundle import specs_in
from tests.passes.frontends import (
    Net,
    assert_close,
    examples,
    export,
    optimize_onnx,
    parse,
    randomized,
    run_onnx,
    through_onnx,
    through_torch,
)

TOKENS, IMAGE = (2, 8, 8), (2, 8, 8, 8)


def block(forward):
    parts = {"ln": nn.LayerNorm(8), "gn": nn.GroupNorm(2, 8), "bn": nn.BatchNorm2d(8)}
    return randomized(Net(forward, bias=torch.randn(8), **parts))


def modulated(m, x):
    condition = x.mean(1, keepdim=True)
    return F.layer_norm(x, [8]) * (1 + condition) + condition.cos()


def late_modulation(m, x):
    total = x + x.cos()
    return m.ln(total) * total.mean(1, keepdim=True)


def gated_residual(m, x):
    gate, scale = x.mean(1, keepdim=True), x.amax(1, keepdim=True)
    total = x + gate * x.cos()
    return total, F.layer_norm(total, [8]) * (1 + scale)


def two_modulations(m, x):
    y, (a, b) = m.ln(x), x[:, :2].cos().chunk(2, 1)
    return y * a + b, y * b + a


CASES = {
    "residual": (TOKENS, lambda m, x: m.ln(x + x.cos()), "a residual"),
    "sum read before the norm": (TOKENS, lambda m, x: ((s := x + x.cos()).cos(), m.ln(s), s), "a residual"),
    "broadcast residual": (IMAGE, lambda m, x: F.silu(m.gn(x[:, :, :1, :1] + x)), "a residual and silu"),
    "bias and residual": (TOKENS, lambda m, x: m.ln(x.cos() + m.bias + x), "a bias and a residual"),
    "modulation": (TOKENS, modulated, "modulation"),
    "modulation computed from the sum": (TOKENS, late_modulation, "modulation"),
    "output read twice": (TOKENS, lambda m, x: ((y := m.ln(x)).relu(), y), "relu"),
    "difference": (TOKENS, lambda m, x: m.ln(x - x.cos()), "a residual"),
    "alpha": (TOKENS, lambda m, x: m.ln(torch.add(x, x.cos(), alpha=2)), "a residual"),
    "PReLU before": (IMAGE, lambda m, x: m.gn(F.prelu(x, m.bias)), "leaky_relu"),
    "one slope before": (TOKENS, lambda m, x: m.ln(F.prelu(x, m.bias[:1])), "leaky_relu"),
    "residual after": (IMAGE, lambda m, x: F.leaky_relu(m.gn(x) + x.cos(), 0.2), "a residual and leaky_relu"),
    "gated residual": (TOKENS, gated_residual, "a residual, a gate and modulation"),
    "two modulations": (TOKENS, two_modulations, "modulation"),
    "gated norm": (TOKENS, lambda m, x: m.ln(x) * F.silu(x.cos()), "silu"),
    "mask of rows": (TOKENS, lambda m, x: m.ln(x) * x[..., :1].cos(), "modulation"),
    "snake": (IMAGE, lambda m, x: (y := m.gn(x)) + (y * m.bias[:, None, None]).sin() ** 2, "a scale and sin"),
    "an operand that would be copied out": (IMAGE, lambda m, x: m.gn((x * m.bias).relu()), "relu"),
    "a sum divided by one": (IMAGE, lambda m, x: (m.gn(y := (x + x.cos()) / 1.0), y), "a residual"),
    "its input again": (TOKENS, lambda m, x: m.ln(x).tanh() * x, "tanh"),
    "a reader that it feeds": (TOKENS, lambda m, x: (y := m.ln(x)) + y.cos(), ""),
    "a larger result": (TOKENS, lambda m, x: m.ln(x.mean(0, keepdim=True)) + x, ""),
    "its shape is read": (TOKENS, lambda m, x: (y := m.ln(x)).relu().reshape(y.shape[0], -1), "relu"),
}


@pytest.mark.parametrize("name", CASES)
def test_neighbours(optimize, name):
    shape, forward, taken = CASES[name]
    result = optimize(block(forward), shape, target="cpu", dynamic=[0])
    assert result.count("kernel") == 1
    (remark,) = (remark for remark in result.remarks if "norm" in remark.kind)
    assert taken is None or remark.detail == "into a kernel" + (taken and f", with {taken}")


ACTIVATIONS = [
    *(nn.ELU(0.7), nn.SELU(), nn.CELU(1.3), nn.Hardswish(), nn.Hardsigmoid(), nn.Mish(), nn.Softplus()),
    *(nn.Softsign(), nn.ReLU6(), nn.Hardtanh(-0.3, 0.4), nn.Sigmoid(), nn.Tanh(), nn.GELU(), nn.LeakyReLU()),
]


@pytest.mark.parametrize("activation", ACTIVATIONS, ids=lambda layer: type(layer).__name__)
def test_any_activation_on_either_side(optimize, activation):
    result = optimize(block(lambda m, x: activation(m.ln(activation(x)))), TOKENS, target="cpu")
    assert dict(result.operators) == {"norm": 1}


@pytest.mark.parametrize(("skipped", "taken"), [("add", "relu"), ("act", "a residual")])
def test_a_skipped_neighbour_stays_outside_the_kernel(skipped, taken):
    steps = "[add] s = Add(x, z) v = LayerNormalization(s, weight) [act] y = Relu(v)"
    model = parse(f"g (float[2,8] x, float[2,8] z) => (float[2,8] y) {{ {steps} }}", weight=np.ones(8, "f"))
    result = optimize_onnx(model, target="cpu", skip=[skipped])
    assert result.report.remarks[0].detail == f"into a kernel, with {taken}"


def test_celu_with_a_negative_alpha_stays_outside(optimize):
    result = optimize(block(lambda m, x: F.celu(m.ln(x), -1.5)), TOKENS, target="cpu")
    assert result.report.remarks[0].detail == "into a kernel"


@pytest.mark.parametrize(
    "step",
    [lambda x: torch.addcmul(x, x, x, value=1e-3), lambda x: x.pow(-2) * 1000],
    ids=["addcmul", "power"],
)
def test_one_float16_operator_is_not_split_into_steps_that_overflow(step):
    x = torch.linspace(260, 900, 16).reshape(2, 8).half()
    result = through_torch(block(lambda m, x: m.ln(step(x))), x, dtype=torch.float16, target="cpu")
    assert result.fates == ["fused"]


@pytest.mark.parametrize("steps", ["t = Mul(x, x) s = Div(t, c)", "t = Add(x, c) s = Sub(t, c)"])
def test_float16_steps_before_the_norm_are_as_wide_as_in_onnx_runtime(steps):
    text = f"g (float16[2, 8] x) => (float16[2, 8] y) {{ {steps} y = LayerNormalization(s, weight) }}"
    model = parse(text, c=np.array(30000, np.float16), weight=np.ones(8, np.float16))
    x = np.linspace(260, 400, 16, dtype=np.float16).reshape(2, 8)
    assert optimize_onnx(model, {"x": x}, target="cpu").operators == {"norm": 1}


def test_layer_norm_between_transposes_needs_none():
    model = block(lambda m, x: m.ln(x.permute(0, 2, 3, 1)).permute(0, 3, 1, 2))
    assert dict(through_onnx(model, IMAGE, target="cpu").operators) == {"norm": 1}


def test_a_norm_whose_shape_is_read_between_transposes_is_computed_once():
    def forward(m, x):
        y = m.ln(x.permute(0, 2, 3, 1))
        return y.permute(0, 3, 1, 2), torch.ones(y.shape[1])

    result = through_onnx(block(forward), IMAGE, target="cpu", dynamic=[0, 2])
    assert (result.count("kernel"), result.count("LayerNormalization")) == (1, 0)


def test_a_weight_between_transposes_needs_none():
    def forward(m, x):
        y = (x - x.mean((1, 2), True)) / (x.var((1, 2), False, True) + 1e-8).sqrt()
        return (m.bias * y.transpose(1, 2) + m.ln.bias).transpose(1, 2)

    assert through_onnx(block(forward), TOKENS, target="cpu", dynamic=[2]).operators.total() == 1


def test_a_residual_is_taken_whose_free_sizes_are_not_known_to_be_the_norms():
    model = Net(
        lambda m, x: (m.gn(m.a(x)) + m.b(x)).relu(),
        a=nn.Conv2d(8, 8, 3, 2, 1),
        b=nn.Conv2d(8, 8, 1, 2),
        gn=nn.GroupNorm(2, 8),
    )
    assert through_onnx(randomized(model), IMAGE, target="cpu", dynamic=[0, 2, 3]).count("add") == 0


def test_transposes_that_do_not_undo_each_other_stay():
    model = block(lambda m, x: m.ln(x.permute(0, 2, 3, 1)).permute(0, 3, 2, 1))
    assert through_onnx(model, IMAGE, target="cpu").count("Transpose") == 2


def test_batch_norm_that_stays_takes_its_activation_and_says_why_it_stayed():
    result = through_torch(block(lambda m, x: m.bn(x.relu()).relu()), IMAGE, target="cpu")
    (remark,) = result.remarks
    assert (remark.outcome, remark.reason, result.count("batch_norm")) == ("fused", "nonlinear", 0)


def test_float64_has_no_kernel(optimize):
    result = optimize(block(lambda m, x: m.ln(x)), TOKENS, dtype=torch.float64, target="cpu")
    assert result.fates == ["no-kernel"]


def test_portable_leaves_a_native_norm_alone(optimize):
    assert optimize(block(lambda m, x: m.ln(x + x.cos())), TOKENS).fates == ["already-fused"]


def test_a_scale_goes_into_a_group_norm_before_that_becomes_a_kernel(optimize):
    def forward(m, x):
        y = m.gn(x)
        return (F.avg_pool2d(y, 3, 1, 1, count_include_pad=False) - y) * m.scale

    model = randomized(Net(forward, gn=nn.GroupNorm(1, 8), scale=torch.randn(8, 1, 1)))
    result = optimize(model, IMAGE, target="cpu")
    assert sorted(result.fates) == ["folded", "fused"] and result.count("mul") == 0


def test_one_group_keeps_its_weight_per_channel():
    result = through_torch(randomized(nn.Sequential(nn.GroupNorm(1, 8))), IMAGE, target="cpu")
    assert result.fates == ["fused"]
    assert {weight.numel() for weight in result.weights} == {8}


def upcast_rms(m, x):
    wide = x.float()
    return (wide * torch.rsqrt(wide.pow(2).mean(-1, keepdim=True) + 1e-6) * (1 + m.bias)).type_as(x)


def test_a_norm_whose_idle_cast_has_other_readers_passes_its_check():
    result = through_torch(
        block(lambda m, x: upcast_rms(m, x + m.ln(x).cos())), TOKENS, target="cpu", verify=True
    )
    assert result.fates == ["fused", "fused"]
    assert not result.operators["norm_and_sum"]


def test_a_stream_that_goes_through_the_idle_cast_is_summed_in_the_kernel():
    forward = lambda m, x: (upcast_rms(m, total := x + x.cos()).cos(), total.cos())  # noqa: E731
    assert through_onnx(block(forward), TOKENS, target="cpu", verify=True).count("add") == 0


def test_a_free_width_is_given_as_the_reason():
    model = block(lambda m, x: x / (x.pow(2).mean(-1, True) + 1).sqrt())
    result = through_torch(model, TOKENS, target="cpu", dynamic=[2])
    assert result.fates == ["no-kernel"]
    assert "fixed number of channels" in result.report.remarks[0].detail


def test_a_group_norm_over_a_free_number_of_channels():
    model = Net(lambda m, x: F.group_norm(m.conv(x[0]), 8), conv=nn.Conv2d(8, 8, 3)).eval()
    assert through_torch(model, (2, 8, 10, 10), dynamic=[2, 3]).kinds == ["group norm"]


def test_a_layout_that_a_later_operator_needs_is_kept():
    def forward(m, x):
        pairs = upcast_rms(m, x.transpose(1, 2)).contiguous().unflatten(-1, (4, 2))
        return torch.view_as_complex(pairs).abs()

    assert through_torch(block(forward), TOKENS, target="cpu").fates == ["fused"]


def test_a_weight_is_not_spread_over_a_free_number_of_channels():
    def forward(m, x):
        y = m.conv(x[0])
        return (y - y.mean((1, 2), True)) / (y.var((1, 2), False, True) + 1e-5).sqrt() * 2 + 1

    assert through_torch(
        Net(forward, conv=nn.Conv2d(8, 8, 3)).eval(), (2, 8, 10, 10), dynamic=[2, 3]
    ).fates == ["fused"]


def test_an_rms_kernel_goes_through_the_tracing_exporter():
    model, (x,) = randomized(nn.RMSNorm(8)), examples([(2, 5, 8)])
    result = through_torch(model, x, target="cpu", dynamic=[0])
    assert result.fates == ["fused"]
    result.model.requires_grad_(False)
    program = Net(lambda m, x: result.model(x))
    assert_close(run_onnx(export(program, (x,)), {"input0": x.numpy()}), [model(x).detach().numpy()])


def test_a_learned_slope_is_an_operand_so_that_layers_share_their_kernel():
    model = nn.Sequential(nn.PReLU(init=0.123456), nn.GroupNorm(1, 8)).eval()
    program = torch.export.export(model, (torch.randn(2, 8, 5),))
    (spec,) = specs_in(normfuse.optimize(program, target="cpu", verify=False).model)
    assert spec.before == "leaky_relu(x, factor)"


@pytest.mark.parametrize(
    "weight", ["CastLike(stored, total)", "Expand(stored, sizes)"], ids=["its type", "its shape"]
)
def test_a_weight_that_takes_something_from_the_sum_makes_no_cycle(weight):
    text = f"""g (float[2, 4] x, float[2, 4] skip) => (float[2, 4] y) {{
        total = Add(x, skip)
        sizes = Shape<start = 1>(total)
        weight = {weight}
        normed = LayerNormalization(total, weight)
        product = MatMul(normed, matrix)
        y = Add(total, product)
    }}"""
    weights = {"stored": np.arange(1, 5, dtype=np.float32), "matrix": np.tri(4, dtype=np.float32)}
    result = optimize_onnx(parse(text, 18, **weights), target="cpu")
    assert result.fates == ["fused"] and result.count("add") == 1


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_a_norm_that_writes_to_its_own_upcast_is_found(dtype):
    """In float32 there is no upcast, so the write changes the residual too."""

    def forward(m, x):
        wide = (h := m.a(x)).float()
        wide.mul_(torch.rsqrt(wide.pow(2).mean(-1, keepdim=True) + 1e-6))
        return h + m.b(wide.to(h.dtype))

    model = Net(forward, a=nn.Linear(8, 8), b=nn.Linear(8, 8)).eval()
    assert through_torch(model, (5, 8), dtype=dtype, target="cpu").kinds == ["RMS norm"]
