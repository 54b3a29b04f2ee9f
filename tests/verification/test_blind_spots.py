"""Differences that the usual inputs, figures and graphs do not show."""

import copy
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional

import normfuse
from normfuse.verification import verify
from tests.verification.onnx_text import model, normal, respelled
from tests.verification.test_onnx import rows

X = torch.from_numpy(normal(8, 4))
LIMITS = SimpleNamespace(rows=40)


class Net(nn.Module):
    def __init__(self, function, **buffers):
        super().__init__()
        self.function, self.calls = function, 0
        self.weight = nn.Parameter(torch.from_numpy(normal(4, 4)))
        for name, value in buffers.items():
            self.register_buffer(name, value)
        self.eval()

    def forward(self, x, mask=None):
        h = x @ self.weight
        return self.function(self, h if mask is None else h * mask)


def of(function, **buffers):
    return Net(lambda net, h: function(h), **buffers)


@pytest.mark.parametrize("dtype", [torch.float16, torch.int8])
def test_a_buffer_that_reaches_no_output_makes_no_lossy_pair(dtype):
    def dead_read(net, h):
        net.unused.float().sum()
        return functional.layer_norm(h, (4,), eps=1e-12)

    a = of(lambda h: functional.layer_norm(h, (4,)))
    verdict = verify(a, Net(dead_read, unused=torch.zeros(2, 2, dtype=dtype)), X)
    assert (verdict.status, verdict.precision) == ("different", None)


def test_an_unused_buffer_does_not_hide_a_lossy_pair():
    verdict = verify(of(torch.tanh, unused=torch.zeros(1).half()), of(torch.tanh).half(), X)
    assert verdict and verdict.precision == "float16"


def test_a_dead_cast_makes_no_lossy_pair():
    text = "{} y = LayerNormalization<epsilon={}>(x, g)"
    a, b = (rows(text.format(*each), g=normal(16)) for each in (("", 1e-5), ("h = Cast<to=10>(x)", 1e-12)))
    verdict = verify(a, b)
    assert (verdict.status, verdict.precision) == ("different", None)


@pytest.mark.parametrize(
    ("ours", "theirs", "gate"),
    [
        (lambda h: h.argmax(-1), lambda h: h.argmin(-1), "min_cosine"),
        (lambda h: h[:, :1], lambda h: -h[:, :1], "min_top1"),
        (lambda h: h.sum(), lambda h: 100 * h.sum(), "min_cosine"),
    ],
)
def test_an_output_that_no_gate_measures_is_held_to_the_budget(ours, theirs, gate):
    a, b = of(lambda h: (h, ours(h))), of(lambda h: (h, theirs(h)))
    verdict = verify(a, b, X, **{gate: 0.99})
    assert verdict.status == "different" and "above the budget of 1%" in verdict.cause
    assert verify(a, copy.deepcopy(a), X, **{gate: 0.99})


def test_single_numbers_have_one_cosine_over_all_samples():
    a = of(lambda h: h.abs().sum())
    assert verify(a, of(lambda h: h.abs().sum() + 1e-2), samples=[X, X[:1]], min_cosine=0.99)
    verdict = verify(a, of(lambda h: 1 / h.abs().sum()), samples=[X, X[:1]], min_cosine=0.99)
    assert verdict.status == "different"


@pytest.mark.parametrize(("name", "status"), [("steps", "different"), ("calls", "inconclusive")])
def test_a_state_update_that_is_dropped(name, status):
    def reads(net, h):
        return h * (1 + (getattr(net, name) >= 3))

    def updates(net, h):
        y = reads(net, h)
        setattr(net, name, getattr(net, name) + 1)
        return y

    a, b = (Net(each, steps=torch.zeros(())) for each in (updates, reads))
    for verdict in (verify(a, b, X), verify(b, a, X)):
        assert verdict.status == status and name in verdict.cause
    assert verify(a, copy.deepcopy(a), X)


def test_a_cache_is_no_state():
    def caches(net, h):
        net.table = torch.arange(4.0)
        return h + net.table

    empty = torch.zeros(0)
    assert verify(Net(caches, table=empty), of(lambda h: h + torch.arange(4.0), table=empty), X)


def test_random_outputs_are_matched_by_path():
    def named(keys, order):
        def function(h):
            values = h + torch.randn_like(h), torch.rand_like(h)
            return {key: values[position] for key, position in zip(keys, order, strict=True)}

        return of(function)

    assert not verify(named("ab", (0, 1)), named("ba", (0, 1)), X)
    assert not verify(named("ab", (0, 1)), named("ab", (1, 0)), X)
    assert verify(named("ab", (0, 1)), named("ba", (1, 0)), X)
    text = (
        "g (float[N,4] x) => (float[N,4] {0}, float[N,4] {1}) {{ {0} = RandomNormalLike(x) {1} = Exp({0}) }}"
    )
    assert not verify(model(text.format("y", "z")), model(text.format("z", "y")))


@pytest.mark.parametrize("samples", [[(X,), (X, X)], [(X, X), (X,)]])
def test_samples_with_and_without_an_optional_argument(samples):
    verdict = verify(of(torch.tanh), of(torch.tanh), samples=samples)
    assert verdict and not verdict.notes
    assert verify(of(torch.tanh), of(torch.sin), samples=samples).status == "different"


def is_short(length):
    return length < 3


class Plain(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function
        self.eval()

    def forward(self, x):
        return self.function(x).tanh()


@pytest.mark.parametrize(
    ("guard", "example"),
    [
        (lambda x: x[:64], X),
        (lambda x: x[..., -9:], X),
        (lambda x: x / 255 if x.max() > 50 else x, X),
        (lambda x: -x if (x < -50).any() else x, X),
        (lambda x: x.clamp(max=3), torch.tensor([[0, 1, 2]])),
        (lambda x: x.nan_to_num(), X),
        (lambda x: -x if len(x) > 64 else x, X),
        (lambda x: -x if x.shape[0] * x.size(1) >= 900 else x, X),
        (lambda x: -x if x.shape[0] == 21 else x, X),
        (lambda x: -x if is_short(x.size(1)) else x, X),
        (lambda x: -x if len(x) > LIMITS.rows else x, X),
        (lambda x: x / 255 if x.max().item() > 50 else x, X),
        (lambda x: x / 255 if float(x.max()) > 50 else x, X),
        (lambda x: x / 255 if x.numpy().max() > 50 else x, X),
    ],
)
def test_a_guard_that_the_example_does_not_reach(guard, example):
    guarded, bare = Plain(guard), Plain(lambda x: x)
    assert verify(guarded, bare, example).status == verify(bare, guarded, example).status == "different"
    assert verify(guarded, Plain(lambda x: guard(x) * 1), example)


@pytest.mark.parametrize(
    ("dtype", "guard"),
    [
        ("float", "a = Slice(x, start, end, start)"),
        ("int64", "a = Clip(x, zero, ten)"),
        ("int64", "c = Greater(x, ten) a = Where(c, zero, x)"),
        (
            "float",
            "a = If(yes) <then_branch = t () => (float[K,4] p) { p = Slice(x, start, end, start) },"
            " else_branch = e () => (float[K,4] q) { q = Neg(x) }>",
        ),
        (
            "float",
            "s = Shape(x) n = Gather(s, zero)"
            " a = Loop(n, yes, x) <body = b (int64 i, bool go, float[K,4] v)"
            " => (bool on, float[K,4] w) { on = Identity(go) c = Greater(i, ten) w = Where(c, half, v) }>",
        ),
        ("float", "c = IsNaN(x) a = Where(c, half, x)"),
        ("float", "c = IsInf(x) a = Where(c, half, x)"),
        ("float", "m = ReduceMax(x) c = Greater(m, large) a = Where(c, half, x)"),
    ],
)
def test_an_onnx_guard_that_no_generated_input_reaches(dtype, guard):
    text = f"g ({dtype}[N,4] x) => (float[M,4] y) {{{{ {{}} b = Cast<to=1>(a) y = Add(b, half) }}}}"
    numbers = {
        "start": [0],
        "end": [64],
        "zero": 0,
        "ten": 10,
        "yes": True,
        "half": np.float32(0.5),
        "large": np.float32(900),
    }
    guarded, bare = (model(text.format(each), **numbers) for each in (guard, "a = Identity(x)"))
    assert verify(guarded, bare).status == verify(bare, guarded).status == "different"
    assert verify(guarded, respelled(guarded))


def test_a_slice_of_a_fixed_axis_may_be_dropped():
    for end in (16, 64, 10**6):
        sliced = rows("a = Slice(x, start, end, axis) y = Tanh(a)", start=[0], end=[end], axis=[1])
        assert verify(sliced, rows("y = Tanh(x)"))


def test_a_threshold_out_of_reach_is_inconclusive_until_an_input_crosses_it():
    sliced, bare = (
        rows("a = Slice(x, start, end, start) y = Tanh(a)", start=[0], end=[9000]),
        rows("y = Tanh(x)"),
    )
    verdict = verify(sliced, bare)
    assert verdict.status == "inconclusive" and "above 9000" in verdict.cause
    assert verify(sliced, bare, shapes={"x": (9001, 16)}).status == "different"
    branches = Plain(lambda x: -x if x.sin().sum() > 31 else x)
    verdict = verify(branches, Plain(lambda x: x), X)
    assert verdict.status == "inconclusive" and "threshold of 31" in verdict.cause
    assert verify(branches, Plain(lambda x: x), samples=[X, torch.full((8, 4), 1.5)]).status == "different"


def test_guards_survive_optimize_and_export():
    module = nn.Sequential(Plain(lambda x: x[:64].nan_to_num()), nn.Linear(4, 4), nn.BatchNorm1d(4)).eval()
    assert verify(module, normfuse.optimize(module, X).model, X)
    assert verify(module, torch.onnx.export(module, (X,), verbose=False).model, X)


def test_a_python_test_out_of_reach_is_inconclusive():
    verdict = verify(Plain(lambda x: -x if len(x) > 9000 else x), Plain(lambda x: x), X)
    assert verdict.status == "inconclusive" and "above 9000" in verdict.cause and "line" in verdict.cause
    large, bare = Plain(lambda x: -x if x.numel() > 90_000 else x), Plain(lambda x: x)
    assert verify(large, bare, X).status == "inconclusive"
    assert verify(large, bare, torch.randn(400, 400)).status == "different"
    same = Plain(lambda x: x + 0 if x.numel() > 90_000 else x)
    assert verify(same, bare, samples=[X, torch.randn(400, 400)])


def refusing(limit):
    def function(x):
        if x.shape[0] > limit:
            raise ValueError("too long")
        return x

    return Plain(function)


def test_a_limit_counts_only_against_the_second_model():
    bare = Plain(lambda x: x)
    assert verify(refusing(9000), bare, X)
    assert verify(bare, refusing(64), X).status == "different"
    program = torch.export.export(bare, (X,), dynamic_shapes=[{0: torch.export.Dim("n", max=9000)}])
    assert verify(bare, program, X) and verify(program, bare, X)


def test_other_code_behind_the_same_test():
    a, b = Plain(lambda x: -x if len(x) > 64 else x), Plain(lambda x: 2 * x if len(x) > 64 else x)
    assert verify(a, b, X).status == "different"


class Masked(nn.Module):
    """Causal attention, with either answer for a token that may attend to nothing."""

    def __init__(self, fill, reads_mask=True):
        super().__init__()
        self.fill, self.reads_mask = fill, reads_mask
        self.eval()

    def forward(self, x, attention_mask):
        kept = attention_mask if self.reads_mask else attention_mask.sort(descending=True).values
        allowed = torch.ones(x.shape[1], x.shape[1]).tril().bool() & kept.bool()[:, None]
        weights = (x @ x.mT).masked_fill(~allowed, -1e30).softmax(-1)
        return torch.where(allowed.any(-1, keepdim=True), weights @ x, self.fill)


def test_tokens_before_the_first_real_one_have_no_defined_result():
    inputs = X.reshape(1, 8, 4), torch.ones(1, 8, dtype=torch.long)
    whole = {"atol": 1e-4}
    verdict = verify(Masked(0.0), Masked(1.0), inputs, **whole)
    assert verdict and "padding on the left" in verdict.notes[0]
    by_length = Masked(0.0, reads_mask=False)
    assert verify(Masked(0.0), by_length, inputs, **whole).status == "different"
    of_fixed_size = torch.export.export(by_length, inputs)
    assert verify(Masked(0.0), of_fixed_size, inputs, **whole).status == "different"


@pytest.mark.parametrize(("error", "status"), [(0, "equivalent"), (1e-4, "different")])
def test_one_channel_of_a_large_fold(error, status):
    weight, gain = normal(512, 512) / 20, normal(512)
    folded = weight * gain
    folded[:, 8] *= 1 + error
    a = rows("m = MatMul(x, w) n = Mul(m, g) y = Tanh(n)", 512, w=weight, g=gain)
    verdict = verify(a, rows("n = MatMul(x, w) y = Tanh(n)", 512, w=folded))
    assert [verdict.status] == [each.status for each in verdict.regions] == [status]


def test_a_batch_norm_on_the_batch_is_no_affine_map():
    a, b = (nn.BatchNorm1d(4, eps, track_running_stats=False).eval() for eps in (1e-9, 1e-12))
    verdict = verify(a, b, X)
    assert verdict.status == "different" and "variance" in verdict.cause


class PoolMixer(nn.Module):
    """As in PoolFormer. The scale folds into the norm, through the pool and the difference."""

    def __init__(self):
        super().__init__()
        weights = (torch.from_numpy(1.3 + normal(64, seed=seed) / 10) for seed in range(3))
        self.gain, self.bias, self.scale = map(nn.Parameter, weights)
        self.eval()

    def forward(self, x):
        n = functional.group_norm(x, 1, self.gain, self.bias)
        return (functional.avg_pool2d(n, 3, 1, 1, count_include_pad=False) - n) * self.scale.view(64, 1, 1)


def test_rounding_that_a_difference_lays_bare_is_no_fault():
    report = normfuse.optimize(PoolMixer(), torch.from_numpy(normal(1, 64, 8, 8)), target="portable").report
    assert [region.status for region in report.verdict.regions] == ["equivalent"]
