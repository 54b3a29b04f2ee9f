"""A wrong rule is planted, and `optimize` has to find its rewrites, do without them and say so."""

from dataclasses import replace

import pytest
import torch
from torch import nn

import normfuse
from normfuse.driver import bisection
from normfuse.passes import compiler
from normfuse.passes.fold import absorbing
from normfuse.passes.ir import ops
from normfuse.passes.ir.maps import ChannelMap
from normfuse.passes.plans import Plan
from tests.passes.frontends import Net, export, randomized, through_onnx, through_torch

pytestmark = pytest.mark.parametrize("optimize", [through_torch, through_onnx], ids=["torch", "onnx"])
IMAGE = (2, 4, 6, 6)


def stack(*widths):
    torch.manual_seed(0)
    blocks = [
        nn.Sequential(nn.Conv2d(before, width, 1), nn.BatchNorm2d(width), nn.Tanh())
        for before, width in zip((4, *widths), widths, strict=False)
    ]
    return randomized(nn.Sequential(*blocks))


def spoil_folds(monkeypatch, *widths):
    """Maps with so many channels lose a hundredth of their shift on the way into a layer."""
    vectors = absorbing._channel_vectors

    def spoiled(layer, crossing, axis, size):
        if crossing and size in widths:
            crossing = ChannelMap(crossing.scale, crossing.shift * 0.99)
        return vectors(layer, crossing, axis, size)

    monkeypatch.setattr(absorbing, "_channel_vectors", spoiled)


def test_only_the_wrong_folds_are_dropped(optimize, monkeypatch):
    spoil_folds(monkeypatch, 5, 7)
    result = optimize(stack(4, 5, 6, 7, 8), IMAGE, verify=True)
    assert result.fates == ["folded", "failed-check", "folded", "failed-check", "folded"]
    assert result.count("batch_norm") == 2
    assert result.report.verdict


def test_without_the_check_the_wrong_fold_goes_through(optimize, monkeypatch):
    spoil_folds(monkeypatch, 5)
    with pytest.raises(AssertionError, match="Not equal to tolerance"):
        optimize(stack(4, 5), IMAGE)


def test_the_whole_model_is_bisected_where_no_region_shows_the_fault(optimize, monkeypatch):
    spoil_folds(monkeypatch, 6)
    check = bisection.verification.check_regions

    def blind(*arguments, **options):
        return [replace(each, status="inconclusive") for each in check(*arguments, **options)]

    monkeypatch.setattr(bisection.verification, "check_regions", blind)
    result = optimize(stack(4, 5, 6, 7, 8), IMAGE, verify=True)
    assert result.fates == ["folded", "folded", "failed-check", "folded", "folded"]


def test_sound_rewrites_in_the_same_region_are_kept(optimize, monkeypatch):
    merge = compiler.merge_branches

    def drops_the_bias(graph, node):
        if plan := merge(graph, node):
            (conv,) = plan.added
            return replace(plan, added=(replace(conv, inputs=(*conv.inputs[:2], None)),))
        return None

    monkeypatch.setattr(compiler, "merge_branches", drops_the_bias)
    branches = {name: stack(4)[0][:2] for name in "ab"}
    result = optimize(Net(lambda m, x: m.a(x) + m.b(x), **branches).eval(), IMAGE, verify=True)
    assert result.fates == ["folded", "folded"]
    assert result.count("conv") == 2
    assert any("failed its check" in note for note in result.report.notes)


def test_a_dropped_epsilon_that_the_outputs_hide(optimize, monkeypatch):
    fuse = compiler.fuse.fuse_norm

    def drops_epsilon(graph, node, **context):
        plan = fuse(graph, node, **context)
        if isinstance(plan, Plan):
            (call,) = plan.added
            return replace(plan, added=(replace(call, op=ops.Kernel(replace(call.op.spec, eps=0.0))),))
        return plan

    monkeypatch.setattr(compiler.fuse, "fuse_norm", drops_epsilon)
    model = randomized(nn.Sequential(nn.LayerNorm(8, eps=1e-12)))
    assert optimize(model, (3, 8), target="cpu").fates == ["fused"]
    assert optimize(model, (3, 8), target="cpu", verify=True).fates == ["failed-check"]


def test_a_random_model_is_served_on_the_strength_of_its_regions(optimize, monkeypatch):
    spoil_folds(monkeypatch, 5)
    model = Net(lambda m, x: m.body(x + torch.randn_like(x)), body=stack(4, 5)).eval()
    example = (torch.randn(IMAGE),)
    report = normfuse.optimize(export(model, example) if optimize is through_onnx else model, example).report
    assert [str(remark.reason or remark.outcome) for remark in report.remarks] == ["folded", "failed-check"]
    assert report.verdict and "random" in report.verdict.notes[-1]
    assert all(region.status == "equivalent" for region in report.verdict.regions)
