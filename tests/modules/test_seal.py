"""A seal stands in for the guards on a module. All that it does not cover is still checked in each call."""

import copy
import gc
import sys
import threading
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
from normfuse.modules import seal, traced
from tests.frontends.torch.models import Lambda, assert_agree, batch_norms, conv_block, optimized, sealed

IMAGE = torch.randn(2, 4, 6, 6)
SHIFT = 1.0
needs_seals = pytest.mark.skipif(not seal.is_known_build(), reason="this build has no seals")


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
    return copy.deepcopy(first[0]), sealed(copy.deepcopy(first[1].model), IMAGE)


@needs_seals
def test_a_sealed_call_runs_neither_all_the_guards_nor_the_look_up_of_weights(monkeypatch):
    pair = (model := conv_block()), sealed(optimized(model, IMAGE, target="portable"), IMAGE)
    monkeypatch.setattr(torch_internals, "guarded_code", None)
    monkeypatch.setattr(traced.TracedGraph, "rewritten_for", None)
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
    result = sealed(optimized(model, IMAGE, target="portable"), torch.randn(3, 4, 6, 6))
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
    monkeypatch.setattr(traced, "_MOST_CHANGES_IN_A_ROW", 2)
    for _ in range(3):
        pair[1].block[1].running_mean += 1
        assert batch_norms(pair[1], IMAGE) == 0


def test_a_parametrized_weight_follows_its_class():
    model, x = parametrizations.weight_norm(nn.Linear(4, 4)).eval(), torch.randn(3, 4)
    result = sealed(optimized(model, x), x)
    type(model).weight = property(lambda _: torch.eye(4))  # Copies share the class.
    assert_agree(result, model, x)


def test_a_reset_of_dynamo_ends_the_graphs_under_a_seal():
    result = normfuse.optimize(conv_block(), IMAGE, target="portable", verify=False)
    sealed(result.model, IMAGE)
    torch.compiler.reset()
    assert batch_norms(result.model, IMAGE) == 0
    assert len(result.report.coverage()[0].graphs) == 2


def test_a_layer_that_is_removed_is_freed_at_once(pair):
    weight = weakref.ref(pair[1].block[0].weight)
    del pair[1].block
    gc.collect()
    assert weight() is None


@needs_seals
def test_the_order_of_hooks_is_sealed():
    module = nn.ReLU()
    module.register_forward_hook(print), (last := module.register_forward_hook(repr))
    made = seal.Seal(module)
    assert made.holds()
    OrderedDict.move_to_end(torch_internals.forward_hooks(module), last.id, last=False)
    assert not made.holds()


@pytest.mark.parametrize("tensor", [torch.ones(2).to_sparse(), torch.ones([1] * 6)])
@needs_seals
def test_a_tensor_that_keeps_its_sizes_elsewhere_prevents_a_seal(tensor):
    assert not seal.Seal(Lambda(None, held=tensor)).holds()


@pytest.mark.parametrize("cause", ["a change goes unseen", "another Python", "another torch", "a nightly"])
def test_where_seals_are_not_known_to_work_the_guards_run_in_full(first, cause, monkeypatch):
    monkeypatch.setattr(seal, "can_seal", seal.can_seal.__wrapped__)
    if cause == "a change goes unseen":
        monkeypatch.setattr(torch_internals.TensorWords, "OF_STORAGE", (2,))
    else:
        monkeypatch.setattr(seal, "_reader", None)
    if cause == "another Python":
        monkeypatch.setattr(seal, "_PYTHONS", ())
    elif cause != "a change goes unseen":
        version = "2.99.0+cpu" if cause == "another torch" else "2.14.0.dev20260101"
        monkeypatch.setattr(torch, "__version__", type(torch.__version__)(version))
    result = copy.deepcopy(first[1].model)
    for _ in range(4):
        assert_agree(result, first[0], IMAGE)
    assert result.forward.sealer.intact() is None and batch_norms(result, IMAGE) == 0


@needs_seals
def test_the_trial_of_seals_draws_no_random_numbers():
    state = torch.get_rng_state()
    assert seal.can_seal.__wrapped__()
    assert torch.equal(torch.get_rng_state(), state)


@needs_seals
def test_a_debugger_can_print_every_variable():
    printed = []

    def show(frame, *_):
        if frame.f_globals is vars(seal):
            printed.append(repr(frame.f_locals))
            return show

    earlier, module = sys.gettrace(), nn.Linear(2, 2)
    sys.settrace(show)
    try:
        assert seal.Seal(module).holds()
    finally:
        sys.settrace(earlier)
    assert printed and repr(vars(seal))


@needs_seals
def test_what_another_thread_removes_lives_until_the_sweep_ends(monkeypatch):
    module = conv_block()
    made, reader, alive = seal.Seal(module), seal._reader, []
    parts = [weakref.ref(module[0]), weakref.ref(module[0].weight)]

    def interrupted():
        (thread := threading.Thread(target=delattr, args=(module, "0"))).start()
        thread.join()
        alive.extend(part() is not None for part in parts)
        return reader()

    monkeypatch.setattr(seal, "_reader", interrupted)
    assert not made.holds()
    assert alive == [True, True] and parts[0]() is None


def test_a_list_in_a_tuple_is_still_compared():
    model = Lambda(lambda self, x: self.block(x) * self.held[0][0], block=conv_block(), held=([1.0], 2))
    result = optimized(model, IMAGE, target="portable")
    for factor in (1.0, 1.0, 1.0, 1.0, 3.0):
        model.held[0][0] = result.held[0][0] = factor
        assert_agree(result, model, IMAGE)


@needs_seals
@torch.no_grad()
@pytest.mark.parametrize("wrap", [lambda model: model, nn.Sequential])
def test_an_outer_compile_uses_the_seal_and_still_sees_changes(pair, wrap):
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
        assert result.forward.sealer.intact().tests
        change(model), change(result)
        assert_agree(compiled, model, IMAGE)
