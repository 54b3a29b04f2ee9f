"""What a kernel takes that is not elementwise, and the forms that only look like it."""

import pytest
import torch
from torch import nn
from torch.nn import functional as F

from tests.passes.frontends import Net, randomized, through_onnx

HEADS, IMAGE, TOKENS = (2, 4, 4, 8), (2, 8, 8, 8), (2, 8, 8)


def block(forward):
    generator = torch.Generator().manual_seed(0)
    shapes = {"weight": (8,), "bias": (8,), "cos": (1, 1, 4, 8), "sin": (4, 8)}
    tensors = {name: torch.randn(shape, generator=generator) for name, shape in shapes.items()}
    return randomized(
        Net(forward, ln=nn.LayerNorm(8), other=nn.LayerNorm(8), gn=nn.GroupNorm(2, 8), **tensors)
    )


def response(x, axes, channel, power=2):
    lengths = x.norm(p=power, dim=axes, keepdim=True)
    return x * (lengths / (lengths.mean(channel, keepdim=True) + 1e-6))


def decomposed_response(x):
    lengths = (x * x).sum((1, 2), keepdim=True).sqrt()
    return lengths / (1e-6 + lengths.mean(-1, keepdim=True)) * x


RESPONSES = {
    "channels last": lambda m, x: m.weight * response(y := F.gelu(x), (1, 2), -1) + m.bias + y,
    "channels first": lambda m, x: (
        x + torch.addcmul(m.bias[:, None, None], m.weight[:, None, None], response(x, (2, 3), 1))
    ),
    "decomposed": lambda m, x: decomposed_response(x),
}


@pytest.mark.parametrize("name", RESPONSES)
def test_global_response_norm_is_one_kernel(optimize, name):
    result = optimize(block(RESPONSES[name]), IMAGE, target="cpu", dynamic=[0])
    assert (result.kinds, result.fates) == (["global response norm"], ["fused"])
    assert [result.count(family) for family in ("kernel", "mul", "add", "reduce")] == [1, 0, 0, 0]


def test_global_response_norm_stays_without_kernels(optimize):
    assert optimize(block(RESPONSES["channels last"]), IMAGE).fates == ["no-operator"]


@pytest.mark.parametrize("arguments", [((1, 2), 0), ((1,), -1), ((0, 1, 2), -1), ((1, 2), -1, 1)])
def test_other_axes_or_lengths_are_no_response_norm(optimize, arguments):
    assert not optimize(block(lambda m, x: response(x, *arguments)), IMAGE, target="cpu").count("kernel")


def rotate(q, cos, sin, halves=lambda q: (-q[..., 4:], q[..., :4])):
    return q * cos + torch.cat(halves(q), -1) * sin


ROTATIONS = {
    "heads first": lambda m, x: rotate(m.ln(x), m.cos, m.sin),
    "transposed": lambda m, x: rotate(m.ln(x).transpose(1, 2), m.cos, m.sin),
    "tables of the run": lambda m, x: rotate(m.ln(x).transpose(1, 2), x[:, :1].cos(), x[:, 1:2].cos()),
    "other sign": lambda m, x: rotate(m.ln(x), m.cos, m.sin, lambda q: (q[..., 4:], -q[..., :4])),
}
ROTATIONS |= {
    "pairs by unbind": lambda m, x: rotate_pairs(m.ln(x), m, lambda q: q.unflatten(-1, (4, 2)).unbind(-1)),
    "pairs by slices": lambda m, x: rotate_pairs(m.ln(x), m, lambda q: (q[..., ::2], q[..., 1::2])),
    "pairs by indices": lambda m, x: rotate_pairs(
        m.ln(x).transpose(1, 2), m, lambda q: [q.reshape(-1, 4, 4, 4, 2)[..., i] for i in (0, 1)]
    ),
}


def rotate_pairs(q, m, parts):
    real, imaginary = parts(q)
    turned = torch.stack([-imaginary, real], -1).reshape(-1, 4, 4, 8)
    return (q.float() * m.cos.float() + turned.float() * m.sin.float()).to(q.dtype)


def test_float32_tables_rotate_a_half_tensor(optimize):
    model = block(lambda m, x: rotate_pairs(m.ln(x), m, lambda q: (q[..., ::2], q[..., 1::2])))
    result = optimize(model, HEADS, target="cpu", dtype=torch.float16)
    assert [result.count(family) for family in ("kernel", "mul")] == [1, 0]


def test_one_kernel_rotates_two_joined_streams(optimize):
    model = block(lambda m, x: rotate(torch.cat([m.ln(x[:, :, :1]), m.other(x[:, :, 1:])], 2), m.cos, m.sin))
    result = optimize(model, HEADS, target="cpu")
    assert [result.count(family) for family in ("kernel", "mul", "concat")] == [3, 0, 1]


@pytest.mark.parametrize("name", ROTATIONS)
def test_rotary_embedding_goes_into_the_kernel(optimize, name):
    result = optimize(block(ROTATIONS[name]), HEADS, target="cpu", dynamic=[0])
    assert [result.count(family) for family in ("kernel", "mul", "concat")] == [1, 0, 0]
    assert result.report.remarks[0].detail == "into a kernel; with the rotary embedding"


@pytest.mark.parametrize(
    "forward",
    [
        lambda m, x: rotate(m.ln(x), m.cos, m.sin, lambda q: (-q[..., :4], q[..., 4:])),
        lambda m, x: rotate(m.ln(x), m.cos, m.sin, lambda q: (-q[..., 3:], q[..., :3])),
        lambda m, x: rotate(m.ln(x), m.cos, m.sin, lambda q: (-x[..., 4:], q[..., :4])),
        lambda m, x: (rotate(q := m.ln(x), m.cos, m.sin), q),
        lambda m, x: rotate(m.ln(x), m.cos, m.sin, lambda q: (-q[..., 1::2], q[..., ::2])),
        lambda m, x: rotate(m.ln(x), m.cos, m.sin, lambda q: (-2 * q[..., 4:], q[..., :4])),
        lambda m, x: rotate(-(q := m.ln(x)), m.cos, m.sin, lambda _: (-q[..., 4:], q[..., :4])),
        lambda m, x: rotate(q := m.ln(x), m.cos, q.cos()),
    ],
)
def test_what_is_no_rotation_of_the_norm_stays(optimize, forward):
    assert optimize(block(forward), HEADS, target="cpu").count("concat") == 1


@pytest.mark.parametrize("turn", [lambda q: q, lambda q: q.transpose(1, 2)], ids=["straight", "transposed"])
def test_a_norm_is_computed_once_where_the_tables_are_cut_to_its_length(turn):
    def forward(m, x):
        length = (q := turn(m.ln(x))).shape[2]
        return rotate(q, m.cos[:, :, :length], m.cos[:, :, :length].cos())

    result = through_onnx(block(forward), HEADS, target="cpu", dynamic=[0, 1, 2])
    assert result.count("kernel") + result.count("LayerNormalization") == 1


def test_halves_that_are_found_from_the_shape_are_rotated_in_the_kernel():
    halves = lambda q: (-q[..., q.shape[-1] // 2 :], q[..., : q.shape[-1] // 2])  # noqa: E731
    model = block(lambda m, x: rotate(m.ln(x).transpose(1, 2), m.cos, m.sin, halves))
    result = through_onnx(model, HEADS, target="cpu", dynamic=[0])
    assert (result.count("kernel"), result.count("concat")) == (1, 0)


def sandwich(m, x):
    stream = x + m.ln(x.cos())
    return m.other(stream).relu(), stream


def test_a_sandwich_is_one_kernel(optimize):
    result = optimize(block(sandwich), TOKENS, target="cpu", dynamic=[0, 1])
    assert (result.fates, result.count("kernel"), result.count("add")) == (["fused", "fused"], 1, 0)


def test_a_sandwich_whose_stream_ends_there_passes_its_check(optimize):
    forward = lambda m, x: sandwich(m, x)[0]  # noqa: E731
    result = optimize(block(forward), TOKENS, target="cpu", dynamic=[0], verify=True)
    assert (result.fates, result.count("kernel")) == (["fused", "fused"], 1)


def test_a_second_norm_that_waits_for_a_reader_of_the_first_stays_apart(optimize):
    forward = lambda m, x: m.other(y := m.ln(x)) * y.mean(1, keepdim=True)  # noqa: E731
    assert optimize(block(forward), TOKENS, target="cpu").count("kernel") == 2


PADDINGS = {
    "reflect": lambda m, x: F.pad(m.gn(x).relu(), (1, 2, 3, 0), "reflect"),
    "edge, and read without": lambda m, x: (F.pad(y := m.gn(x), (2, 0, 0, 0), "replicate"), y),
    "zeros": lambda m, x: F.pad(m.gn(x), (3, 0)),
}


@pytest.mark.parametrize("name", PADDINGS)
def test_the_kernel_pads_its_output(optimize, name):
    result = optimize(block(PADDINGS[name]), IMAGE, target="cpu", dynamic=[0, 3])
    assert not any("pad" in operator.lower() for operator in result.operators)


@pytest.mark.parametrize("options", [((1, -1),), ((1, 1), "constant", 2.0), ((0, 0, 0, 0, 1, 1),)])
def test_cropping_another_fill_and_more_channels_stay(optimize, options):
    result = optimize(block(lambda m, x: F.pad(m.gn(x), *options)), IMAGE, target="cpu")
    assert "padding" not in result.report.remarks[0].detail


def test_zero_padding_is_left_for_the_convolution_in_onnx_runtime():
    model = Net(lambda m, x: m.conv(F.pad(m.gn(x), (2, 0))), gn=nn.GroupNorm(2, 8), conv=nn.Conv2d(8, 8, 3))
    assert through_onnx(randomized(model), IMAGE, target="cpu").count("Pad") == 1
