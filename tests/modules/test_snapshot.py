"""A snapshot stands in for the guards on a module. What it does not cover is still checked in each call."""

import copy
import gc
import weakref
from collections import OrderedDict
from types import SimpleNamespace

import pytest
import torch
from torch import nn
from torch.nn.utils import parametrizations
from torch.utils.flop_counter import FlopCounterMode

import normfuse
from normfuse import torch_internals
from normfuse.modules import traced, weights
from normfuse.modules.snapshot import Snapshot
from normfuse.torch_internals import guard_tree
from tests.frontends.torch.models import Lambda, assert_agree, batch_norms, conv_block, optimized, warm

IMAGE = torch.randn(2, 4, 6, 6)
SHIFT = 1.0


def forward(self, x):
    y = self.block(x) * self.settings.scale * self.factors[0] + self.offset + SHIFT
    y = y + getattr(self.block, "extra", 0)
    return -y if x is self.image or not self.block[0].weight.requires_grad else y


@pytest.fixture(scope="module")
def first():
    model = Lambda(
        forward, block=conv_block(), settings=SimpleNamespace(scale=2.0), factors=[3.0], image=-IMAGE
    )
    model.offset = torch.ones(1)
    return model, normfuse.optimize(model, IMAGE, target="portable", verify=False)


@pytest.fixture
def pair(first):
    return copy.deepcopy(first[0]), warm(copy.deepcopy(first[1].model), IMAGE)


def test_a_warm_call_runs_neither_all_the_guards_nor_the_look_up_of_weights(monkeypatch):
    model = nn.Sequential(conv_block(), nn.Conv2d(4, 4, 3)).eval()
    model[1].weight = model[0][0].weight
    pair = model, warm(optimized(model, IMAGE, target="portable"), IMAGE)
    monkeypatch.setattr(guard_tree, "guarded_code", None)
    monkeypatch.setattr(weights, "Watch", None)
    assert_agree(*pair, IMAGE)


CHANGES = {
    "an object's attribute": lambda m, _: setattr(m.settings, "scale", 5.0),
    "an item of a list": lambda m, _: m.factors.__setitem__(0, 5.0),
    "a tensor that is no buffer": lambda m, _: m.offset.add_(1),
    "requires_grad": lambda m, _: m.requires_grad_(False),
    "a new attribute": lambda m, _: setattr(m.block, "extra", 1),
    "a new attribute of a class": lambda _, patch: patch.setattr(nn.Module, "extra", 1, raising=False),
    "a global": lambda _, patch: patch.setitem(globals(), "SHIFT", 4.0),
    "a function of torch": lambda _, patch: patch.setattr(nn.functional, "relu", lambda x, inplace: x),
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_change_is_honoured(pair, change, monkeypatch):
    before = torch.no_grad()(pair[0])(IMAGE)
    for each in pair:
        CHANGES[change](each, monkeypatch)
    assert not torch.allclose(pair[0](IMAGE), before)
    assert_agree(*pair, IMAGE)


@torch.no_grad()
def test_an_argument_may_be_a_buffer(pair):
    torch.testing.assert_close(*(each(each.image) for each in pair))


@torch.no_grad()
def test_a_dispatch_mode_still_sees_the_users_code(pair):
    with FlopCounterMode(display=False), torch.profiler.profile() as profile:
        pair[1](IMAGE)
    assert any("batch_norm" in event.name for event in profile.events())


def test_conditions_on_free_sizes_still_hold():
    model = Lambda(lambda self, x: self.block(x) * (2 if x.shape[0] > 4 else 3), block=conv_block())
    result = warm(optimized(model, IMAGE, target="portable"), torch.randn(3, 4, 6, 6))
    assert_agree(result, model, torch.randn(5, 4, 6, 6))


def test_a_write_is_seen_after_any_number_of_calls(pair):
    for calls in range(1, 6):
        for each in pair:
            each.block[0].weight.data.neg_()
            each.block[1].running_mean.data.add_(1)
        for _ in range(calls):
            assert_agree(*pair, IMAGE)
    assert batch_norms(pair[1], IMAGE) == 0


def test_rare_writes_do_not_add_up_to_a_weight_that_changes_in_every_call(pair, monkeypatch):
    monkeypatch.setattr(traced, "_MOST_FOLDS_IN_A_ROW", 2)
    for _ in range(3):
        pair[1].block[1].running_mean += 1
        assert batch_norms(pair[1], IMAGE) == 0


def test_a_parametrized_weight_follows_its_class():
    model, x = parametrizations.weight_norm(nn.Linear(4, 4)).eval(), torch.randn(3, 4)
    result = warm(optimized(model, x), x)
    type(model).weight = property(lambda _: torch.eye(4))  # Copies share the class.
    assert_agree(result, model, x)


def test_a_reset_of_dynamo_ends_the_graphs_under_a_snapshot():
    result = normfuse.optimize(conv_block(), IMAGE, target="portable", verify=False)
    warm(result.model, IMAGE)
    torch.compiler.reset()
    assert batch_norms(result.model, IMAGE) == 0
    assert len(result.report.coverage()[0].graphs) == 2


def test_a_layer_that_is_removed_is_freed_at_the_next_call(pair):
    weight = weakref.ref(pair[1].block[0].weight)
    pair[1].block = conv_block()
    torch.no_grad()(pair[1])(IMAGE)
    gc.collect()
    assert weight() is None


def test_the_order_of_hooks_is_covered():
    module = nn.ReLU()
    module.register_forward_hook(print), (last := module.register_forward_hook(repr))
    made = Snapshot(module)
    assert made.holds()
    OrderedDict.move_to_end(torch_internals.forward_hooks(module), last.id, last=False)
    assert not made.holds()


EDITS = {
    "an attribute that equals the old one": lambda m: setattr(m, "training", 1),
    "its class": lambda m: setattr(m, "__class__", nn.Identity),
    "an attribute of its class": lambda m: setattr(type(m), "added", None),
    "the bases of its class": lambda m: setattr(type(m), "__bases__", (nn.Identity,)),
    "its dict": lambda m: setattr(m, "__dict__", dict(vars(m))),
    "an equal parameter": lambda m: setattr(m, "weight", nn.Parameter(m.weight.detach())),
    "a hook": lambda m: m.register_forward_hook(print),
    "requires_grad": lambda m: m.weight.requires_grad_(False),
    "strides": lambda m: setattr(m.weight, "data", m.weight.data.t()),
    "sizes": lambda m: setattr(m.weight, "data", m.weight.data[:1]),
    "a type": lambda m: setattr(m.weight, "data", m.weight.data.double()),
}


@pytest.mark.parametrize("edit", EDITS)
def test_a_snapshot_sees(edit):
    module = type("Probe", (nn.Module,), {})()
    module.weight = nn.Parameter(torch.ones(2, 2))
    made = Snapshot(module)
    has_same_tensors = made.tensor_test()
    assert made.holds() and has_same_tensors()
    EDITS[edit](module)
    assert not (made.holds() and has_same_tensors())


def test_a_sparse_tensor_prevents_a_snapshot():
    assert not Snapshot(Lambda(None, held=torch.ones(2).to_sparse())).holds()


def test_a_list_in_a_tuple_is_still_compared():
    model = Lambda(lambda self, x: self.block(x) * self.held[0][0], block=conv_block(), held=([1.0], 2))
    result = optimized(model, IMAGE, target="portable")
    for factor in (1.0, 1.0, 1.0, 1.0, 3.0):
        model.held[0][0] = result.held[0][0] = factor
        assert_agree(result, model, IMAGE)


@torch.no_grad()
@pytest.mark.parametrize("wrap", [lambda model: model, nn.Sequential])
def test_an_outer_compile_sees_changes(pair, wrap):
    torch.compiler.reset()
    model, result = pair
    compiled = torch.compile(wrap(result), backend="eager", fullgraph=True)
    for change in (
        lambda m: m.block[1].running_mean.add_(1),
        lambda m: setattr(m.block[1], "eps", 1.0),
        lambda m: setattr(m.settings, "scale", 5.0),
    ):
        for _ in range(4):
            assert_agree(compiled, model, IMAGE)
        change(model), change(result)
        assert_agree(compiled, model, IMAGE)
