"""Norms in primitives are found by what they compute, and look-alikes keep what they compute."""

import math
import re

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional as F

from tests.passes.frontends import Net, optimize_onnx, parse, randomized, through_onnx, through_torch

# Every axis has the same size, so that a wrong one would go unnoticed by shapes.
SQUARE = (4, 4, 4)
EPS = 0.1


def mean(x, axes=-1):
    return x.mean(axes, keepdim=True)


def variance(x, axes=-1):
    return mean((x - mean(x, axes)) ** 2, axes)


def net(function):
    return Net(function, g=torch.tensor([1.5, -2, 0, 0.5]), b=torch.tensor([1.0, 0, -3, 0.25])).eval()


def keras(m, x):
    k = torch.rsqrt(variance(x) + EPS) * m.g
    return x * k + (m.b - mean(x) * k)


def from_var_mean(m, x):
    spread, centre = torch.var_mean(x, -1, keepdim=True, correction=0)
    return (x - centre) * (EPS + spread).pow(-0.5)


def grouped(m, x):
    groups = x.reshape(x.shape[0], 2, -1)
    normed = (groups - mean(groups)) / (variance(groups) + EPS).sqrt()
    return normed.reshape(x.shape) * m.g[:, None] + m.b[:, None]


LAYER, RMS = "layer norm", "RMS norm"
SPELLINGS = {
    "plain": (LAYER, lambda m, x: (x - mean(x)) / torch.sqrt(variance(x) + EPS) * m.g + m.b),
    "weight first": (LAYER, lambda m, x: m.b + m.g * (x - mean(x)) / (variance(x) + EPS) ** 0.5),
    "one pass": (LAYER, lambda m, x: (x - mean(x)) * torch.rsqrt(mean(x * x) - mean(x) * mean(x) + EPS)),
    "clamped": (LAYER, lambda m, x: (x - mean(x)) / ((mean(x**2) - mean(x) ** 2).clamp(min=0) + EPS).sqrt()),
    "sum over a count": (LAYER, lambda m, x: (x - x.sum(-1, True) / 4) / (variance(x) + EPS).sqrt()),
    "dropped axis": (
        LAYER,
        lambda m, x: (x - x.mean(-1)[..., None]) / (x.var(-1, False) + EPS).sqrt()[..., None],
    ),
    "unbiased": (LAYER, lambda m, x: (x - mean(x)) / (x.var(-1, keepdim=True) + EPS).sqrt()),
    "mean minus x": (LAYER, lambda m, x: (mean(x) - x) / (variance(x) + EPS).sqrt()),
    "two axes": (LAYER, lambda m, x: (x - mean(mean(x), 1)) / (variance(x, (1, 2)) + EPS).sqrt()),
    "addcmul": (LAYER, lambda m, x: torch.addcmul(m.b, x - mean(x), (variance(x) + EPS).rsqrt() * m.g)),
    "keras": (LAYER, keras),
    "var_mean": (LAYER, from_var_mean),
    "rms": (RMS, lambda m, x: m.g * (x * torch.rsqrt(mean(x.pow(2)) + EPS))),
    "one plus weight": (RMS, lambda m, x: x * (mean(x * x) + EPS).sqrt().reciprocal() * (1 + m.g)),
    "rms by length": (RMS, lambda m, x: x / (x.norm(dim=-1, keepdim=True) ** 2 / 4 + EPS).sqrt()),
    "groups": ("group norm", grouped),
}


@pytest.mark.parametrize("name", SPELLINGS)
def test_spelling_becomes_the_standard_operator(optimize, name):
    kind, function = SPELLINGS[name]
    result = optimize(fixed(function), SQUARE, opset=23)
    assert (result.kinds, result.fates) == ([kind], ["fused"])
    assert result.count("reduce") == 0


def fixed(function):
    """After a table of positions, as in a real model, the last two sizes are known."""
    model = net(lambda m, x: function(m, x + m.positions))
    model.register_buffer("positions", torch.randn(4, 4))
    return model


def adaptive(m, x, style):
    flat = x.flatten(2)
    deviation = (flat.var(2, unbiased=False) + EPS).sqrt()[..., None, None]
    return style * (x - flat.mean(2)[..., None, None].expand(x.shape)) / deviation + style.tanh()


def test_run_time_weight_and_bias(optimize):
    result = optimize(
        fixed(lambda m, x: adaptive(m, x + m.positions[:, None], x[..., :1, :1].sin())), (4, 4, 4, 4)
    )
    assert (result.kinds, result.fates, result.count("reduce")) == (["instance norm"], ["fused"], 0)


KERNEL_ONLY = {
    "epsilon outside": (LAYER, lambda m, x: m.g * (x - mean(x)) / (x.std(-1, keepdim=True) + EPS) + m.b),
    "floor": ("L2 norm", lambda m, x: F.normalize(x, dim=-1, eps=2.0)),
    "floor inside": (RMS, lambda m, x: x * mean(x * x).clamp(min=1.5).rsqrt()),
    "channels": (LAYER, lambda m, x: (x - mean(x, 1)) / (variance(x, 1) + EPS).sqrt() * m.g[:, None]),
}


@pytest.mark.parametrize("name", KERNEL_ONLY)
def test_form_that_only_a_kernel_has(optimize, name):
    kind, function = KERNEL_ONLY[name]
    portable, cpu = (optimize(fixed(function), SQUARE, opset=23, target=t) for t in ("portable", "cpu"))
    between_transposes = name == "channels" and optimize is through_onnx
    assert (portable.kinds, portable.fates) == ([kind], ["fused" if between_transposes else "no-operator"])
    assert (cpu.fates, cpu.count("kernel"), cpu.count("reduce")) == (["fused"], 1, 0)


LOOK_ALIKES = {
    "fourth power": lambda m, x: x / (mean(x**4) + EPS).sqrt(),
    "cube root": lambda m, x: x / (mean(x**2) + EPS) ** (1 / 3),
    "another tensor's mean": lambda m, x: (x - mean(x.tanh())) / (variance(x) + EPS).sqrt(),
    "not centred": lambda m, x: x / (variance(x) + EPS).sqrt(),
    "centred above only": lambda m, x: (x - mean(x)) / (mean(x * x) + EPS).sqrt(),
    "different axes": lambda m, x: (x - mean(x, 1)) / (variance(x) + EPS).sqrt(),
    "no keepdims": lambda m, x: x / ((x * x).mean(-1) + EPS).sqrt(),
    "transposed statistic": lambda m, x: x / (mean(x * x) + EPS).sqrt().transpose(0, 1),
    "epsilon per feature": lambda m, x: x / (mean(x * x) + m.g.abs()).sqrt(),
    "two epsilons": lambda m, x: x / ((mean(x * x) + EPS).sqrt() + EPS),
    "wrong count": lambda m, x: (x - x.sum(-1, True) / 5) / (mean(x * x) - mean(x) ** 2 + EPS).sqrt(),
    "absolute value": lambda m, x: (x * x).sqrt() / (mean(x * x) + EPS).sqrt(),
    "statistic read elsewhere": lambda m, x: (x / (root := (mean(x * x) + EPS).sqrt()), root),
}


@pytest.mark.parametrize("name", LOOK_ALIKES)
def test_look_alike_is_left_alone(optimize, name):
    result = optimize(fixed(LOOK_ALIKES[name]), SQUARE, opset=23)
    assert set(result.fates) <= {"look-alike", "read-elsewhere"}
    assert result.fates


@pytest.mark.parametrize(
    "function",
    [
        lambda m, x: x * m.g[:, None] / (mean(x * x) + EPS).sqrt(),
        lambda m, x: x / (mean(x * x) + EPS).sqrt() * m.g[:, None],
        lambda m, x: x / (mean(x * x) + EPS).sqrt() * m.g.view(4, 1, 1, 1),
        lambda m, x: (d := x - mean(x, 1)) / (mean(d * d) + EPS).sqrt(),
    ],
    ids=[
        "inner weight on another axis",
        "weight on another axis",
        "weight wider than the input",
        "centred apart",
    ],
)
def test_rms_norm_among_other_things_keeps_its_outputs(optimize, function):
    assert RMS in optimize(fixed(function), SQUARE, opset=23).kinds


def test_group_norm_with_a_tiny_epsilon_keeps_its_constant_inputs(optimize):
    model = net(
        lambda m, x: (x - mean(x, (2, 3))) / (variance(x, (2, 3)) + 1e-12).sqrt() * m.g[:, None, None] + 1
    )
    result = optimize(model, torch.full((4, 4, 4, 4), 3.0))
    assert (
        result.kinds == ["instance norm"]
        and result.count("InstanceNormalization") == result.count("group_norm") == 0
    )


def test_tiny_epsilon_is_kept(optimize):
    model = net(lambda m, x: (x - mean(x)) / (variance(x) + 1e-12).sqrt() * m.g)
    rows = torch.cat([torch.zeros(1, 4), torch.randn(3, 4) * 1e-6])
    assert optimize(model, rows).fates == ["fused"]


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
def test_unset_epsilon_is_the_one_that_torch_uses(dtype):
    rows = (torch.randn(4, 4) * 3e-4).to(dtype)
    assert through_torch(randomized(nn.RMSNorm(4)), rows, dtype=dtype, target="cpu").fates == ["fused"]


@pytest.mark.parametrize("target", ["portable", "cpu"])
@pytest.mark.parametrize(
    "function",
    [
        lambda m, x: m.g * ((y := x.float()) * torch.rsqrt(mean(y * y) + EPS)).to(x.dtype),
        lambda m, x: ((y := x.float()) * torch.rsqrt(mean(y * y) + EPS) * (1 + m.g.float())).type_as(x),
        lambda m, x: m.g * (x * torch.rsqrt(mean(x.float().pow(2)) + EPS)).half(),
    ],
    ids=["rounded before the weight", "weight in float32", "only the statistic in float32"],
)
def test_casts_to_float32_and_back(optimize, function, target):
    result = optimize(
        net(function), torch.randn(4, 4).half() * 300, dtype=torch.float16, opset=23, target=target
    )
    assert (result.kinds, result.fates) == ([RMS], ["fused"])
    assert target == "portable" or set(result.operators) <= {"norm"}


def test_both_sides_of_a_cosine_similarity():
    result = through_torch(fixed(lambda m, x: F.cosine_similarity(x, x.sin(), -1)), SQUARE, target="cpu")
    assert (result.kinds, result.count("kernel")) == (["L2 norm"] * 2, 2)


def test_report_names_the_opset():
    result = through_onnx(fixed(SPELLINGS["rms"][1]), SQUARE, opset=17)
    assert result.fates == ["opset"]
    assert "opset=23" in result.report.remarks[0].detail


def gelu(x, root=math.sqrt(2)):  # noqa: B008
    return 0.5 * x * (1 + torch.erf(x / root))


def gelu_tanh(x, cubic=0.044715):
    return x * 0.5 * (torch.tanh(math.sqrt(2 / math.pi) * (x + cubic * x**3)) + 1)


@pytest.mark.parametrize(
    ("activation", "taken"),
    [
        (F.relu, "relu"),
        (F.silu, "silu"),
        (gelu, "gelu"),
        (gelu_tanh, "gelu_tanh"),
        (lambda x: gelu(x, 1.4), "erf"),
        (lambda x: gelu_tanh(x, 0.05), "tanh"),
        (lambda x: x * torch.sigmoid(1.702 * x), "sigmoid"),
    ],
)
def test_activation_after_a_norm(optimize, activation, taken):
    model = randomized(Net(lambda m, x: activation(m.norm(x)), norm=nn.LayerNorm(4)))
    detail = optimize(model, SQUARE, target="cpu").report.remarks[0].detail
    # With other constants it is no GELU or SiLU, and is taken step by step.
    assert set(re.findall(r"relu|silu|gelu_tanh|gelu|erf|tanh|sigmoid", detail)) == {taken}


def test_a_cosine_that_divides_the_dot_product_is_reported(optimize):
    def cosine(m, x):
        y = x.sin()
        return (x * y).sum(-1) / ((x * x).sum(-1) * (y * y).sum(-1)).sqrt().clamp_min(1e-8)

    assert optimize(net(cosine), SQUARE).fates == ["look-alike"]


OTHER_NORMS = {
    "local response": ("local response norm", lambda m, x: F.local_response_norm(x, 3)),
    "local response of images": ("local response norm", lambda m, x: F.local_response_norm(x[None], 2)),
    "p = 1": ("Lp norm", lambda m, x: F.normalize(x, p=1)),
    "p = 3": ("Lp norm", lambda m, x: F.normalize(x, p=3)),
    "p = inf": ("Lp norm", lambda m, x: F.normalize(x, p=math.inf)),
    "sum of magnitudes": ("Lp norm", lambda m, x: x / (x.abs().sum(-1, keepdim=True) + EPS)),
    "softmax": (None, lambda m, x: (e := x.exp()) / e.sum(-1, keepdim=True)),
    "quantizer": (None, lambda m, x: (x / (x.abs().amax(-1, keepdim=True) / 127)).round()),
}


@pytest.mark.parametrize("name", OTHER_NORMS)
def test_norm_that_no_rule_rewrites_gets_a_remark(optimize, name):
    kind, function = OTHER_NORMS[name]
    result = optimize(net(function), SQUARE)
    assert (result.kinds, result.fates) == (([kind], ["no-kernel"]) if kind else ([], []))


def adain(m, content, style):
    def moments(x):
        flat, column = x.view(*x.shape[:2], -1), (*x.shape[:2], 1, 1)
        deviation = (flat.var(dim=2) + EPS).sqrt().view(column)
        return flat.mean(dim=2).view(column).expand(content.shape), deviation.expand(content.shape)

    (centre, deviation), (new_centre, new_deviation) = moments(content), moments(style)
    return (content - centre) / deviation * new_deviation + new_centre


@pytest.mark.parametrize("target", ["portable", "cpu"])
@pytest.mark.parametrize("dynamic", [(), (2, 3)])
def test_adain_with_an_unbiased_variance(optimize, dynamic, target):
    result = optimize(net(adain), (4, 4, 2, 3), (4, 4, 4, 4), dynamic=dynamic, target=target)
    assert (result.kinds, result.fates) == (["instance norm"], ["fused"])


def test_unbiased_variance_follows_the_size_of_each_call():
    model = net(lambda m, x: adain(m, x, x.sin()) * m.g[:, None, None])
    x = torch.randn(3, 4, 2, 2)
    torch.testing.assert_close(through_torch(model, (4, 4, 5, 6)).model(x), model(x))


def test_unbiased_instance_norm_with_a_constant_weight(optimize):
    def forward(m, x):
        normed = (x - mean(x, (2, 3))) / (x.var((2, 3), keepdim=True) + EPS).sqrt()
        return normed * m.g[:, None, None] + m.b[:, None, None]

    result = optimize(net(forward), (4, 4, 2, 2), dynamic=(2, 3))
    assert (result.fates, result.count("reduce")) == (["fused"], 0)


def test_variance_corrected_by_another_size_is_a_look_alike():
    def forward(m, x):
        n = x.shape[0]
        return (x - mean(x, (2, 3))) / (variance(x, (2, 3)) * n / (n - 1) + EPS).sqrt()

    assert through_onnx(net(forward), (4, 4, 4, 4), dynamic=(0, 2, 3)).fates == ["look-alike"]


def test_statistics_reshaped_to_another_name_of_the_same_size():
    """As in JAX's layer norm, after the slice that tf2onnx writes for a whole axis."""
    body = """dims = Shape(x) batch = Slice(dims, zero, one) column = Concat<axis = 0>(batch, one)
        s = Slice(x, zero, end, zero) m = ReduceMean<axes = [1], keepdims = 0>(s) mean = Reshape(m, column)
        d = Sub(s, mean) q = Mul(d, d) v = ReduceMean<axes = [1], keepdims = 0>(q) var = Reshape(v, column)
        e = Add(var, eps) root = Sqrt(e) y = Div(d, root)"""
    numbers = {"zero": [0], "one": [1], "end": [10**9], "eps": np.float32(EPS)}
    arrays = {name: np.asarray(number) for name, number in numbers.items()}
    result = optimize_onnx(parse(f"g (float[n, 4] x) => (float[k, 4] y) {{ {body} }}", **arrays))
    assert (result.kinds, result.fates) == ([LAYER], ["fused"])
