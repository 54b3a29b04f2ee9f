"""The channels-last layout, and the strides that the user sees. No check runs, so the rules must be right."""

from types import SimpleNamespace

import pytest
import torch
from torch import nn
from torch.nn import functional as F

import normfuse
from normfuse.driver import tuning
from normfuse.support import timing
from tests.passes.frontends import Net, randomized

aten = torch.ops.aten


@pytest.fixture
def speedup(monkeypatch):
    """Small graphs are timed too, and each candidate is `speedup.value` times as fast as its peer."""

    class Speedup:
        value = 2.0

    monkeypatch.setattr("normfuse.driver.tuning.torch.FEWEST_TIMED_ELEMENTS", 0)
    monkeypatch.setattr(tuning.graphs, "_race", lambda *_: timing.PairedTimes((Speedup.value,), (1.0,)))
    return Speedup


@torch.library.custom_op("test_layout::first_in_memory", mutates_args=())
def first_in_memory(x: torch.Tensor) -> torch.Tensor:
    return x.as_strided((5,), (1,)).clone()


first_in_memory.register_fake(lambda x: x.new_empty(5))


def net(ending, rank=2):
    conv = getattr(nn, f"Conv{rank}d")
    layers = {"a": conv(3, 8, 3, padding=1), "b": conv(8, 8, 3, padding=1), "gn": nn.GroupNorm(2, 8)}
    return randomized(Net(lambda m, x: ending(m, m.gn(m.a(x)).relu()), **layers))


def writes_through_a_view(m, h):
    y = m.b(h)
    y.view(2, -1)[:, :7].mul_(3)
    return y


def writes_through_an_alias(m, h):
    y = m.b(alias := h.detach())
    alias.mul_(3)
    return y, h


ENDINGS = {
    "a feature map": lambda m, h: m.b(h),
    "an inner feature map too": lambda m, h: (h, m.b(h) + h),
    "a view": lambda m, h: m.b(h).view(2, -1),
    "a transpose": lambda m, h: m.b(h).permute(0, 2, 3, 1),
    "a slice": lambda m, h: m.b(h)[:, 2:5],
    "a copy": lambda m, h: (h, m.b(h.contiguous()), h.clone()),
    "raw memory": lambda m, h: m.b(h).as_strided((4, 4), (7, 2)),
    "a foreign operator": lambda m, h: first_in_memory(m.b(h)),
    "random numbers": lambda m, h: torch.rand_like(y := m.b(h)) * y,
    "a write": writes_through_a_view,
    "joined and resized": lambda m, h: F.interpolate(
        torch.cat([h, m.b(F.max_pool2d(h, 1))], 1), scale_factor=2
    ),
    "composites of a weight": lambda m, h: (m.b(h).type_as(m.b.bias), torch.multiply(h, m.b.bias[0])),
    "a write to an alias": writes_through_an_alias,
    "a copy of raw memory": lambda m, h: torch.as_strided_copy(m.b(h), (4, 4), (7, 2)),
    "a backend of attention": lambda m, h: aten._scaled_dot_product_flash_attention_for_cpu(h, h, h)[0],
    "padded": lambda m, h: m.b(F.pad(h, (1, 1, 1, 1), "reflect")),
}


@torch.no_grad()
def assert_same(optimized, model, x):
    results = []
    for each in (optimized, optimized, model):
        torch.manual_seed(0)
        results.append(each(x))
    torch.testing.assert_close(*results[1:], check_stride=True, atol=1e-5, rtol=1e-4)


def is_laid_out(result):
    return any("channels-last" in note for note in result.report.notes)


@pytest.mark.parametrize("name", ENDINGS)
def test_the_user_sees_eager_strides(speedup, name):
    model, x = net(ENDINGS[name]), torch.randn(2, 3, 6, 5)
    result = normfuse.optimize(model, x, verify=False)
    assert is_laid_out(result)
    assert_same(result.model, model, x)


def folding(function):
    return randomized(Net(function, conv=nn.Conv2d(3, 3, 3, padding=1), bn=nn.BatchNorm2d(3)))


@torch.no_grad()
def test_a_copy_of_the_input_stays_a_copy_and_an_alias_an_alias(speedup):
    def function(m, x):
        alias, turned, copy = x.detach(), x.mT.contiguous(), x.clone()
        results = *(m.bn(m.conv(each)) for each in (alias, turned, copy)), turned, torch.rand_like(copy)
        alias.mul_(3)
        return *results, x + 1

    model, x = folding(function), torch.randn(2, 3, 6, 5)
    result = normfuse.optimize(model, x.clone(), verify=False)
    assert is_laid_out(result)
    assert_same(lambda x: result.model(x.clone()), lambda x: model(x.clone()), x)


def test_a_program_has_eager_strides_where_a_size_depends_on_data(speedup):
    model, x = folding(lambda m, x: m.bn(m.conv(x))[x[:, 0, 0, 0] > -9]), torch.randn(2, 3, 6, 5)
    result = normfuse.optimize(torch.export.export(model, (x,)), target="cpu", verify=False)
    assert is_laid_out(result)
    assert_same(result.model.module(), model, x)


@torch.no_grad()
@torch._inductor.config.patch(freezing=True)
def test_eager_strides_where_inductor_freezes_the_weights(speedup):
    def like_inductor(graph, inputs):
        conversions.extend(node for node in graph.graph.nodes if "memory_format" in node.kwargs)
        return graph.forward

    model, x, conversions = folding(lambda m, x: m.bn(m.conv(x))), torch.randn(2, 3, 6, 5), []
    torch.compiler.reset()
    compiled = torch.compile(normfuse.optimize(model, x, verify=False).model, backend=like_inductor)
    assert_same(compiled, model, x)
    assert conversions


def test_other_sizes_and_volumes_and_a_program(speedup):
    model, x = net(ENDINGS["an inner feature map too"], rank=3), torch.randn(2, 3, 4, 5, 6)
    result = normfuse.optimize(model, x)
    assert is_laid_out(result) and result.report.verdict
    assert_same(result.model, model, torch.randn(3, 3, 2, 7, 3))
    result = normfuse.optimize(torch.export.export(model, (x,)), target="cpu")
    assert is_laid_out(result) and result.report.verdict
    assert_same(result.model.module(), model, x)


@pytest.mark.parametrize("exported", [False, True])
def test_sequences_run_as_thin_images(speedup, exported):
    layers = [nn.Conv1d(1, 8, 4, 2), nn.PReLU(), nn.GroupNorm(1, 8), nn.Conv1d(8, 8, 3, 1, 2, 2, groups=8)]
    layers += [nn.Conv1d(8, 8, 1), nn.Conv1d(8, 8, 3, padding="same"), nn.ConvTranspose1d(8, 2, 4, 2, 1, 1)]
    model, x = randomized(nn.Sequential(*layers)), torch.randn(2, 1, 30)
    source = torch.export.export(model, (x,)).run_decompositions() if exported else model
    result = normfuse.optimize(source, x, target="cpu")
    assert is_laid_out(result) and result.report.verdict
    assert_same(result.model.module() if exported else result.model, model, x)


def test_a_converted_weight_follows_its_source(speedup):
    model, x = net(ENDINGS["a feature map"]), torch.randn(2, 3, 6, 5)
    optimized = normfuse.optimize(model, x, verify=False).model
    assert_same(optimized, model, x)
    for each in (model, optimized):
        each.b.weight.data[0] *= -2
    assert_same(optimized, model, x)
    assert optimized.b.weight.is_contiguous()


@torch.no_grad()
def test_weights_are_packed_once_for_all_sizes(speedup):
    layers = [
        nn.Conv2d(3, 8, 3, (2, 1), (0, 1)),
        nn.GroupNorm(2, 8),
        nn.Conv2d(8, 8, 1, groups=2, bias=False),
    ]
    model = randomized(nn.Sequential(*layers, nn.Conv2d(8, 4, 3, padding="same", dilation=2)))
    optimized = normfuse.optimize(model, torch.randn(2, 3, 9, 8)).model
    for shape in [(2, 3, 9, 8), (1, 3, 40, 3), (0, 3, 9, 8)]:
        assert_same(optimized, model, torch.randn(shape))
    with torch.profiler.profile() as profile:
        optimized(torch.randn(2, 3, 9, 8))
    assert sum(event.name == "mkldnn::_convolution_pointwise" for event in profile.events()) == 2


@pytest.mark.parametrize("options", [{"skip": "layout"}, {"target": "portable"}, {}])
def test_no_layout_unless_it_is_wanted_and_wins(speedup, options):
    speedup.value = 2.0 if options else 1.02
    result = normfuse.optimize(net(ENDINGS["a view"]), torch.randn(2, 3, 6, 5), verify=False, **options)
    assert not is_laid_out(result)


@pytest.mark.parametrize(("error", "verify"), [(0.5, False), (0.01, True)])
def test_a_wrong_layout_is_dropped_by_the_trial_or_the_check(speedup, monkeypatch, error, verify):
    from normfuse.frontends.torch.write import _FxWriter

    convert = _FxWriter._channels_last
    monkeypatch.setattr(
        _FxWriter,
        "_channels_last",
        lambda w, *given: w._call(torch.ops.aten.mul.Tensor, convert(w, *given), 1 + error),
    )
    model, x = net(ENDINGS["a feature map"]), torch.randn(2, 3, 6, 5)
    result = normfuse.optimize(model, x, verify=verify)
    assert not is_laid_out(result) and result.report.remarks[0].outcome == "fused"
    assert_same(result.model, model, x)


def test_a_slower_graph_gives_up_its_folds_first(speedup, monkeypatch):
    ratios = iter([1.0, 0.8, 0.8, 0.8, 1.2])
    monkeypatch.setattr(tuning.graphs, "_race", lambda *_: timing.PairedTimes((next(ratios),), (1.0,)))
    model = randomized(nn.Sequential(nn.Conv2d(3, 8, 1), nn.BatchNorm2d(8), nn.ReLU()))
    (remark,) = normfuse.optimize(model, torch.randn(2, 3, 6, 5), verify=False).report.remarks
    assert (remark.outcome, remark.reason) == ("fused", "slower") and "0.80x" in remark.detail


@pytest.mark.parametrize("order", [(0, 2, 1), (1, 0, 2), (0, 1, 3, 2), (0, 3, 1, 2), (3, 2, 1, 0)])
def test_a_batch_norm_gives_eager_strides_where_its_fake_has_others(order):
    x = torch.randn(7, 7, *[7] * (len(order) - 2)).permute(order)
    model = randomized(nn.Sequential(getattr(nn, f"BatchNorm{len(order) - 2}d")(7), nn.ReLU()))
    result = normfuse.optimize(model, x, verify=False)
    assert result.report.remarks[0].outcome == "fused"
    assert_same(result.model, model, x)


@pytest.mark.parametrize(
    ("ratio", "length", "stays"), [(1.5, 4096, True), (1.05, 4096, False), (9, 8, False)]
)
@torch.no_grad()
def test_under_inductor_a_kernel_stays_if_it_wins(monkeypatch, tmp_path, ratio, length, stays):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))  # It would remember another test's times.
    monkeypatch.setattr(timing, "compare", lambda *_, **__: timing.PairedTimes((ratio,), (1.0,)))
    model = randomized(Net(lambda m, x: (m.gn(y := x + x.flip(0)).relu(), y), gn=nn.GroupNorm(1, 8)))
    x = torch.randn(2, length, 8).transpose(1, 2)
    torch.compiler.reset()
    compiled = torch.compile(normfuse.optimize(model, x, verify=False).model)
    assert_same(compiled, model, x)
    with torch.profiler.profile() as profile:
        compiled(x)
    assert any("normfuse::" in event.name for event in profile.events()) == stays


def test_no_fold_is_given_up_on_times_from_a_busy_process(speedup, monkeypatch):
    speedup.value = 0.5
    monkeypatch.setattr(tuning.graphs, "threads", SimpleNamespace(others_are_running=lambda: True))
    model = randomized(nn.Sequential(nn.Conv2d(3, 8, 1), nn.BatchNorm2d(8)))
    assert normfuse.optimize(model, torch.randn(2, 3, 6, 5), verify=False).report.counts["folded"] == 1
