"""The exact rewrites for int8 keep the function, in both frontends and with verification off."""

from dataclasses import replace

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

import normfuse
from normfuse.driver.int8.inputs import input_peaks
from normfuse.driver.int8.quantizer import layers_of
from normfuse.frontends.onnx import files
from normfuse.frontends.onnx.job import OnnxJob
from normfuse.passes.compiler import compile_graph
from normfuse.passes.precision.matrices import hadamard, mean_keeping_rotation
from normfuse.passes.precision.outliers import Recipe, Remedy
from tests.passes.frontends import Net, assert_close, export, randomized, run_onnx, through_onnx

WIDTH = 24
SQUARE = (2, WIDTH, WIDTH)
TOKENS = torch.arange(2 * WIDTH).reshape(2, WIDTH) % WIDTH


class RmsNorm(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.weight = nn.Parameter(torch.ones(width))

    def forward(self, x):
        return self.weight * (x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + 1e-6))


class Blocks(nn.Module):
    """Two gated feed-forward blocks, with `join` for the residual sum."""

    def __init__(self, norm=nn.LayerNorm, join=lambda x, y: x + y):
        super().__init__()
        self.join = join
        self.norms = nn.ModuleList(norm(WIDTH) for _ in range(2))
        self.gates, self.ups = (nn.ModuleList(nn.Linear(WIDTH, 40) for _ in range(2)) for _ in range(2))
        self.downs = nn.ModuleList(nn.Linear(40, WIDTH) for _ in range(2))

    def forward(self, x):
        for norm, gate, up, down in zip(self.norms, self.gates, self.ups, self.downs, strict=True):
            x = self.join(x, down(F.silu(gate(y := norm(x))) * up(y)))
        return x


def net(function, blocks=None):
    torch.manual_seed(0)
    parts = {"blocks": blocks or Blocks(), "last": nn.LayerNorm(WIDTH), "head": nn.Linear(WIDTH, WIDTH)}
    parts |= {"table": nn.Embedding(WIDTH, WIDTH), "stem": nn.Conv1d(WIDTH, WIDTH, 3, padding=1)}
    parts |= {"positions": torch.randn(WIDTH, WIDTH), "token": torch.randn(1, 1, WIDTH)}
    return randomized(Net(function, **parts))


def plain(m, x):
    return m.head(m.last(m.blocks(x)))


def with_class_token(m, x):
    x = torch.cat([m.token.expand(2, -1, -1), m.stem(x).transpose(1, 2)], 1)
    return m.head(m.last(m.blocks(x))[:, 0])


WEIGHTS = torch.linspace(-1, 3, WIDTH)
ROTATED = {
    "input": (net(plain), SQUARE),
    "decomposed RMS norm": (net(plain, Blocks(RmsNorm)), SQUARE),
    "layer scale": (net(plain, Blocks(join=lambda x, y: x + y * WEIGHTS.exp())), SQUARE),
    "tied embedding and positions": (
        net(lambda m, x: F.linear(m.last(m.blocks(m.table(x) * 3 + m.positions)), m.table.weight)),
        TOKENS,
    ),
    "exposed outputs": (net(lambda m, x: (y := m.blocks(m.table(x)), m.last(y))), TOKENS),
    "stem that ends in GELU": (net(lambda m, x: plain(m, F.gelu(m.stem(x)).transpose(1, 2))), SQUARE),
    "class token": (net(with_class_token), SQUARE),
    "masked positions": (net(lambda m, x: plain(m, m.table(x) * (x > 3).float()[..., None])), TOKENS),
    "scalar added": (net(lambda m, x: plain(m, m.table(x) + 2)), TOKENS),
    "mean over positions": (net(lambda m, x: m.head(m.last(m.blocks(x)).mean(1))), SQUARE),
    "sum over positions": (net(lambda m, x: m.head(m.last(m.blocks(x)).sum(1))), SQUARE),
    "maximum over positions": (net(lambda m, x: m.head(m.last(m.blocks(x).amax(1)))), SQUARE),
    "mean over channels": (net(lambda m, x: m.head(m.last(m.blocks(x)).mean(2))), SQUARE),
    "layer over positions": (net(lambda m, x: m.head(m.last(m.blocks(x)).transpose(1, 2))), SQUARE),
    "channels cut": (net(lambda m, x: m.last(m.blocks(x))[..., 3:7]), SQUARE),
    "padded after the norm": (net(lambda m, x: m.head(F.pad(m.last(m.blocks(x)), (0, 0, 1, 1)))), SQUARE),
}
UNROTATED = {
    "post-norm": net(lambda m, x: m.last(y := m.blocks.norms[0](x) + m.head(m.blocks.norms[0](x))) + y),
    "added to its own transpose": net(lambda m, x: m.last((y := m.blocks(x)) + y.transpose(1, 2))),
    "added to its own norm": net(lambda m, x: m.head((y := m.blocks(x)) + m.last(y))),
}


def remedies(result):
    return [step.remedy for step in result.report.quantization.steps]


@pytest.mark.parametrize("size", [8, 24, 35, 64])
def test_matrices_are_orthogonal_and_flat(size):
    for matrix in (hadamard(size), mean_keeping_rotation(size)):
        np.testing.assert_allclose(matrix @ matrix.T, np.eye(size), atol=1e-12)
    assert np.abs(hadamard(size)).max() <= np.sqrt(2 / size) + 1e-12
    np.testing.assert_allclose(np.ones(size) @ mean_keeping_rotation(size), 1)


@pytest.mark.parametrize("name", ROTATED)
def test_rotated_stream_computes_the_same(optimize, name):
    model, x = ROTATED[name]
    result = optimize(model, x, ready_for="int8", dynamic=() if name in ("class token", "input") else (0,))
    assert remedies(result) == [Remedy.ROTATE, Remedy.HADAMARD_DOWN, Remedy.HADAMARD_DOWN]


@pytest.mark.parametrize("name", UNROTATED)
def test_stream_that_cannot_be_rotated_is_left(optimize, name):
    assert Remedy.ROTATE not in remedies(optimize(UNROTATED[name], SQUARE, ready_for="int8"))


def test_layer_norm_without_an_operator_is_rotated_and_keeps_its_remark():
    result = through_onnx(net(plain), SQUARE, ready_for="int8", opset=13)
    assert Remedy.ROTATE in remedies(result) and result.fates == ["opset"] * 3


def test_rotation_passes_the_check_and_can_be_skipped():
    model = export(ROTATED["tied embedding and positions"][0], (TOKENS,))
    checked, skipped = (normfuse.optimize(model, ready_for="int8", skip=skip) for skip in ((), "rotate"))
    assert checked.report.verdict
    assert Remedy.ROTATE in remedies(checked) and Remedy.ROTATE not in remedies(skipped)


def test_a_wrong_rotation_is_found_and_dropped(monkeypatch):
    monkeypatch.setattr("normfuse.passes.precision.matrices.mean_keeping_rotation", hadamard)
    result = normfuse.optimize(export(ROTATED["exposed outputs"][0], (TOKENS,)), ready_for="int8")
    assert result.report.verdict and remedies(result) == [Remedy.HADAMARD_DOWN] * 2


def test_kernels_take_the_norms_of_a_rotated_stream():
    result = through_onnx(net(plain, Blocks(RmsNorm)), SQUARE, ready_for="int8", target="cpu")
    assert Remedy.ROTATE in remedies(result) and result.fates == ["fused"] * 3


def attention(m, x, *, gives_cache=False):
    """Four heads of queries share two of keys and values, and one layer computes all three."""
    parts = m.fused(m.norm(x)).split([24, 12, 12], -1)
    q, k, v = (each.reshape(2, WIDTH, -1, 6).transpose(1, 2) for each in parts)
    k, values = (each[:, :, None].expand(-1, -1, 2, -1, -1).reshape(2, 4, WIDTH, 6) for each in (k, v))
    y = m.out(((q @ k.transpose(2, 3)).softmax(-1) @ values).transpose(1, 2).reshape(SQUARE))
    return (y, v) if gives_cache else y


def heads_merged_at_run_time(m, x):
    """The last size is given as -1, and the others are not known to be those of the heads."""
    heads = m.fused(m.norm(x))[..., :WIDTH].reshape(2, WIDTH, 4, 6)
    return m.out(heads.reshape(2, x[0, :, 0].isfinite().sum(), -1))


def halves(function):
    return lambda m, x: m.out(function(*m.fused(m.norm(x)).chunk(2, -1)))


SMOOTHED = {
    "gate": (halves(lambda a, b: F.gelu(a) * b), True),
    "both factors": (halves(lambda a, b: a * b), True),
    "ReLU": (halves(lambda a, b: a.relu()), True),
    "values of shared heads": (attention, True),
    "heads merged at run time": (heads_merged_at_run_time, True),
    "values in a cache": (lambda m, x: attention(m, x, gives_cache=True), False),
    "GELU": (halves(lambda a, b: F.gelu(a)), False),
    "square": (halves(lambda a, b: a * a), False),
    "its own ReLU": (halves(lambda a, b: a * a.relu()), False),
    "divisor": (halves(lambda a, b: a.tanh() / b), False),
    "summed over": (halves(lambda a, b: a.tanh() @ b.transpose(1, 2)), False),
}


@pytest.mark.parametrize("name", SMOOTHED)
def test_channels_are_rescaled_where_what_lies_between_allows_it(name):
    function, is_smoothed = SMOOTHED[name]
    torch.manual_seed(0)
    layers = {"norm": nn.LayerNorm(WIDTH), "fused": nn.Linear(WIDTH, 48), "out": nn.Linear(WIDTH, WIDTH)}
    x = torch.randn(SQUARE)
    model, feeds = export(randomized(Net(function, **layers)), (x,)), {"input0": x.numpy()}
    job, steps = OnnxJob(model, None, None, None, False), []

    def rewritten(recipe):
        def compile_(graph, target, label):
            compiled = compile_graph(graph, target, label, recipe=recipe)
            steps.extend(compiled.int8_steps)
            return compiled

        return job.attempt(compile_).model

    before = rewritten(recipe := Recipe(frozenset({Remedy.SMOOTH})))
    after = rewritten(replace(recipe, peaks=input_peaks(before, layers_of(before), [feeds])))
    assert len(steps) == is_smoothed
    assert_close(run_onnx(files.to_proto(after), feeds), run_onnx(model, feeds))
