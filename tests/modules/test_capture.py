"""Whatever the original does in a call, the optimized model does too."""

import copy
import random

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

import normfuse
from normfuse.errors import NormfuseError
from normfuse.modules.capture import capture
from normfuse.passes.remarks import Outcome, Reason
from tests.frontends.torch.models import (
    Lambda,
    assert_agree,
    batch_norms,
    calls,
    conv_block,
    needs_torchscript,
    operators,
    optimized,
    randomized,
)

IMAGE = torch.randn(1, 4, 6, 6)
ROWS = torch.randn(3, 4)


def dense_block():
    return randomized(nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4)))


def outcomes(report):
    return {remark.name: remark.reason or remark.outcome for remark in report.remarks}


def test_the_callers_model_inputs_and_generators_are_untouched():
    def forward(self, x):
        self.calls += 1
        return F.dropout(self.block(x.mul_(2)))

    model, x = Lambda(forward, block=conv_block(), calls=torch.zeros(())), IMAGE.clone()
    state, generator = copy.deepcopy(model.state_dict()), torch.get_rng_state()
    result = optimized(model, x, verify=True)
    assert torch.equal(torch.get_rng_state(), generator)
    assert torch.equal(x, IMAGE) and result.calls == 0
    assert batch_norms(result, x) == 0
    torch.testing.assert_close(model.state_dict(), state, rtol=0, atol=0)
    assert "forward" not in vars(model)
    pointers = [{tensor.data_ptr() for tensor in m.state_dict().values()} for m in (model, result)]
    assert pointers[0].isdisjoint(pointers[1])


def test_a_patched_forward_runs_on_the_copy():
    model = Lambda(
        lambda self, x: self.block(x) * self.calls.add_(1), block=dense_block(), calls=torch.zeros(())
    )
    forward = model.forward
    model.forward = lambda x: forward(x) + 1
    result = optimized(model, ROWS)
    assert_agree(result, lambda x: model.block(x) + 1, ROWS)
    assert model.calls == 0 and batch_norms(result, ROWS) == 0


def test_the_callers_modes_stay_out_of_the_result():
    model = conv_block()
    with torch.inference_mode(), torch.autocast("cpu"):
        result = optimized(model, IMAGE.clone())
    assert_agree(result, model, IMAGE)
    assert result(IMAGE).requires_grad
    with torch.inference_mode():
        assert_agree(result, model, IMAGE)
        assert batch_norms(result, IMAGE) == 0


@pytest.mark.parametrize(("shape", "expands"), [((4,), True), ((3, 1), False)])
def test_cosine_similarity_shows_its_norms_unless_the_axis_broadcasts(shape, expands):
    model = Lambda(
        lambda self, x: F.cosine_similarity(self.fc(x), self.w), fc=nn.Linear(4, 4), w=torch.randn(shape)
    )
    captured = capture(model, ROWS)
    assert operators(captured.parts[0].graph).count("aten.linalg_vector_norm.default") == 2 * expands
    assert_agree(lambda x: captured.parts[0].graph(x)[0], model, ROWS)


def through_a_view(self, x):
    y = x * 2
    y[:, :2].relu_().add_(1)
    y[1:] += 2
    return y


def through_a_view_that_outlives_a_change(self, x):
    y = x * 2
    view = y[0].relu_()
    y[:, 1] = 7
    return view, y


def seen_through_an_older_view(self, x):
    y = x * 2
    view = y.t()
    y.add_(1)
    return view


def assigned_in_a_loop(self, x):
    y = x.new_zeros(x.shape[0], 2, 4)
    for step in range(2):
        y[:, step, 1:] = x[:, 1:] + y[:, 0, :3]
    return y


def assigned_after_a_copy(self, x):
    y = x + 1
    before = y.clone()
    y[0] = y[1] * 2
    y[:, 0] = 5
    y[y > 2] = 0
    return before, y


def promoted(self, x):
    return x.half().add_(x)


def changes_its_input(self, x):
    x[0] += 1
    return x.sum()


def counts_in_a_buffer(self, x):
    self.total += 1
    return x * self.total


def assigns_to_a_buffer(self, x):
    before = self.total
    self.total = before + x.sum()
    return x * before, before


def assigns_data(self, x):
    y = x + self.mean
    self.mean.data = y.mean(0)
    return y


def tracks_statistics(self, x):
    return F.batch_norm(x, self.mean, self.var, training=True) + self.mean


@pytest.mark.parametrize(
    "forward",
    [
        *(through_a_view, through_a_view_that_outlives_a_change),
        *(seen_through_an_older_view, assigned_in_a_loop, assigned_after_a_copy, promoted),
        *(changes_its_input, counts_in_a_buffer, assigns_to_a_buffer, assigns_data, tracks_statistics),
    ],
)
def test_changes_in_place_keep_their_effects(forward):
    def around(self, x):
        return forward(self, self.block(x)), forward(self, x), self.block(x)

    model = Lambda(around, block=dense_block(), total=torch.ones(()), mean=torch.zeros(4), var=torch.ones(4))
    whole = normfuse.optimize(model, ROWS, verify=False)
    result = whole.model
    for _ in range(2):
        x = torch.randn(3, 4)
        ours, theirs = x.clone(), x.clone()
        with torch.no_grad():
            torch.testing.assert_close(result(ours), model(theirs))
        assert torch.equal(ours, theirs)
    torch.testing.assert_close(result.state_dict(), model.state_dict())
    assert outcomes(whole.report)["block.1"] == Outcome.FOLDED
    assert not any(row.unoptimized for row in whole.report.coverage() if row.module)


@torch.no_grad()
def test_whether_a_step_copies_or_aliases_follows_the_layout_of_each_call():
    def forward(self, x):
        y = self.block[:2](x.contiguous().div_(255))
        return y.reshape(y.shape[0], -1).relu_().sum(1), y

    def turned(self, x):
        y = self.block[:2](x)
        return y.reshape(y.shape[0], -1).relu_().sum(1), y

    for function in (forward, turned):
        model = Lambda(function, block=nn.Sequential(*conv_block()))
        result = optimized(model, IMAGE.clone())
        for layout in (torch.channels_last, torch.contiguous_format):
            ours, theirs = (IMAGE.clone(memory_format=layout) for _ in range(2))
            torch.testing.assert_close(result(ours), model(theirs), check_stride=True)
            assert torch.equal(ours, theirs)


@torch.no_grad()
@torch.no_grad()
def test_a_group_norm_keeps_its_input_channels_last():
    model = randomized(nn.Sequential(nn.GroupNorm(2, 4), nn.SiLU()))
    result = optimized(model, torch.randn(2, 4, 6, 6).contiguous(memory_format=torch.channels_last))
    for size in (6, 5, 7):
        x = torch.randn(2, 4, size, size).contiguous(memory_format=torch.channels_last)
        torch.testing.assert_close(result(x), model(x), check_stride=True)
    assert result.forward.calls.counts[None] == 3


def test_only_a_dead_value_of_the_results_form_is_overwritten():
    def forward(self, x):
        y = self.block(x)
        kept = y * 2  # `y` is read again.
        wider = y.mean(1, keepdim=True) + kept
        repeated = y.sum(0, keepdim=True).expand_as(y) + wider
        return (y > 0).long() / 2, (repeated + y).tanh(), x + 1

    model, x = Lambda(forward, block=conv_block()), torch.randn(2, 4, 6, 6)
    result, given = optimized(model, x, target="portable"), x.clone()
    assert_agree(result, model, given)
    assert torch.equal(given, x)
    found = calls(result, x)
    assert (found["aten::tanh_"], found["aten::mul_"]) == (1, 0)


def test_a_rewrite_cannot_make_the_module_overwrite_or_return_its_input():
    model = Lambda(lambda self, x: (self.norm(x).relu_(), self.norm(x)), norm=nn.BatchNorm1d(4, eps=0.5))
    model.norm.running_var.fill_(0.5)
    x = ROWS.clone()
    optimized(model, ROWS, target="portable")(x)[1].zero_()
    assert torch.equal(x, ROWS)


@pytest.mark.parametrize("compile_", [optimized, lambda model, _: torch.compile(model, backend="normfuse")])
def test_results_and_raw_views_keep_their_strides(compile_):
    def forward(self, x):
        x = x.transpose(1, 2)
        y = self.weight * (x - x.mean(-1, True)) * (x.var(-1, False, True) + 1e-5).rsqrt()
        return 2 * y.as_strided((y.shape[0], 3, 6), y.stride()), y[1:]

    model, x = Lambda(forward, weight=nn.Parameter(torch.rand(6) + 1)), torch.randn(2, 6, 4)
    with torch.no_grad():
        torch.testing.assert_close(compile_(model, x)(x), model(x), check_stride=True)


@pytest.mark.parametrize("inside", [True, False])
def test_features_that_a_hook_keeps_for_the_model_are_not_frozen(inside):
    features = {}

    def forward(self, x):
        return self.block(x) + (self.features if inside else features)["conv"]

    model = Lambda(forward, block=conv_block(), features={})
    store = model.features if inside else features
    model.block[0].register_forward_hook(lambda module, args, output: store.update(conv=output * 2))
    result = optimized(model, IMAGE)
    assert model.features == {}
    assert_agree(result, model, torch.randn(1, 4, 6, 6))


def test_hooks_that_watch_or_act_only_sometimes_still_do():
    model, seen = nn.Sequential(dense_block(), dense_block(), dense_block()).eval(), []
    model[0][0].register_forward_hook(lambda _, args, y: y.clamp(-20, 20) if y.abs().max() > 20 else None)
    model[1][0].register_forward_hook(lambda _, args, y: seen.append(y.tolist()))
    result = optimized(model, ROWS)
    seen.clear()
    assert_agree(result, model, 100 * ROWS)
    assert len(seen) == 2 and batch_norms(result, ROWS) == 2


def counts_calls(self, x):
    self.steps += 1
    return self.block(x) * self.steps


def remembers_its_input(self, x):
    previous, self.previous = self.previous, x
    return self.block(x if previous is None else x - previous)


def keeps_a_history(self, x):
    self.history.append(x.mean())
    return self.block(x) + sum(self.history)


def fills_an_empty_buffer(self, x):
    self.mean = x if self.mean is None else (self.mean + x) / 2
    return self.block(self.mean)


def grows_a_buffer(self, x):
    self.frames = torch.cat([self.frames, x])
    return self.block(self.frames)


def counts_in_numpy(self, x):
    self.counter[0] += 1
    return self.block(x) * float(self.counter[0])


def draws_from_its_generator(self, x):
    return self.block(x) * self.generator.random()


def draws_in_python(self, x):
    return self.block(x) * random.random() * np.random.rand()


@pytest.mark.parametrize(
    "forward",
    [
        counts_calls,
        remembers_its_input,
        keeps_a_history,
        fills_an_empty_buffer,
        grows_a_buffer,
        counts_in_numpy,
        draws_from_its_generator,
        draws_in_python,
    ],
)
def test_python_state_is_never_frozen(forward):
    state = {
        "steps": 0,
        "previous": None,
        "history": [],
        "counter": np.ones(1),
        "generator": random.Random(0),
    }
    model = Lambda(forward, block=conv_block(), frames=IMAGE, **state)
    model.register_buffer("mean", None)
    result = optimized(model, IMAGE)
    for seed in range(3):
        x, found = torch.randn_like(IMAGE), []
        for each in (result, model):
            random.seed(seed)
            np.random.seed(seed)
            found.append(torch.no_grad()(each)(x))
        torch.testing.assert_close(*found)


def test_a_forward_that_needs_a_new_graph_for_each_call_is_left_to_its_children(monkeypatch):
    monkeypatch.setattr("normfuse.modules.tracer.MOST_GRAPHS_IN_A_ROW", 2)
    model = Lambda(keeps_a_history, block=conv_block(), history=[])
    result = normfuse.optimize(model, IMAGE, verify=False)
    for _ in range(5):
        assert_agree(result.model, model, IMAGE)
    whole, block = result.report.coverage()
    assert "too often" in next(iter(whole.unoptimized)) and (block.module, block.optimized) == ("block", 2)


@pytest.mark.filterwarnings("ignore:The PyTorch API of nested")
def test_a_stock_transformer_encoder_still_zeroes_its_padding():
    def forward(self, x, padding):
        return self.encoder(self.embed(x).unflatten(0, (2, 3)), src_key_padding_mask=padding)

    layer = nn.TransformerEncoderLayer(4, 2, 8, batch_first=True)
    model = Lambda(forward, embed=dense_block(), encoder=nn.TransformerEncoder(layer, 1))
    x, padding = torch.randn(6, 4), torch.zeros(2, 3, dtype=torch.bool)
    result = normfuse.optimize(model, (x, padding))
    assert result.report.verdict and outcomes(result.report)["embed.1"] == Outcome.FOLDED
    padding[1, 2] = True
    assert_agree(result.model, model, x, padding)


def test_a_model_that_branches_on_data_is_optimized_part_by_part():
    def forward(self, x):
        positive = x.sum() > 0
        for block in self.stages:
            x = block(x)
        return x if positive else self.rare(x)

    model = Lambda(forward, stages=nn.ModuleList([conv_block(), conv_block()]), rare=conv_block())
    result = normfuse.optimize(model, IMAGE.abs(), target="portable")
    assert outcomes(result.report) == {
        "stages.0.1": Outcome.FOLDED,
        "stages.1.1": Outcome.FOLDED,
        "rare.1": Reason.NOT_CAPTURED,
    }
    assert any("depends on the values in a tensor: the model." in note for note in result.report.notes)
    assert_agree(result.model, model, -IMAGE.abs())
    rare = result.report.coverage()[-1]
    assert rare.module == "rare" and rare.graphs[0].verdict and rare.graphs[0].remarks[0].outcome == "folded"


def test_a_norm_called_as_a_function_outside_the_graphs_is_reported():
    class Gated(nn.Module):
        def forward(self, x):
            return F.group_norm(x, 2) if x.sum() > 0 else x

    [remark] = normfuse.inspect(Gated().eval(), IMAGE).remarks
    assert (remark.kind, remark.reason) == ("group norm", Reason.NOT_CAPTURED)


def test_every_norm_is_listed_under_the_name_of_its_module():
    def forward(self, x):
        for stage in self.stages if x.sum() > 0 else ():
            x = stage(x)
        return self.head(x)

    stages = nn.ModuleList(nn.utils.parametrizations.weight_norm(nn.Linear(4, 4)) for _ in range(2))
    head = Lambda(lambda self, x: self.used(x), used=nn.LayerNorm(4), spare=nn.LayerNorm(4))
    found = outcomes(normfuse.inspect(Lambda(forward, stages=stages, head=head), ROWS.abs()))
    assert found == {
        "stages.0": "baked",
        "stages.1": "baked",
        "head.used": "fused",
        "head.spare": "not-captured",
    }


def test_a_stored_tensor_can_be_read_as_a_number():
    model = Lambda(
        lambda self, x: self.block(x) * self.scale.item(), block=conv_block(), scale=torch.rand(())
    )
    result = optimized(model, IMAGE)
    for each in (model, result):
        each.scale.fill_(3)
    assert_agree(result, model, IMAGE)


def under_autocast(self, x):
    with torch.autocast("cpu", dtype=torch.bfloat16):
        return self.block(x)


def in_a_branch(self, x):
    return torch.cond(x.sum() > 0, self.block, lambda x: self.block[0](x), (x,))


def in_inference_mode(self, x):
    with torch.inference_mode():
        return self.block[1](self.block[0](x))


@pytest.mark.parametrize("forward", [under_autocast, in_a_branch, in_inference_mode])
def test_a_norm_in_a_block_with_rules_of_its_own_is_reported(forward):
    model = Lambda(forward, block=nn.Sequential(*conv_block()[:2]))
    result = normfuse.optimize(model, IMAGE, target="portable", verify=False)
    assert [(remark.kind, bool(remark.reason)) for remark in result.report.remarks] == [("batch norm", True)]
    with torch.no_grad():
        ours, theirs = result.model(IMAGE), model(IMAGE)
    assert torch.equal(ours, theirs) and ours.is_inference() == theirs.is_inference()


def half_in_training():
    model = conv_block()
    model[1].train()
    return model


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
@pytest.mark.parametrize(
    ("model", "example", "message"),
    [
        (lambda: conv_block().train(), IMAGE, "training mode; call model.eval"),
        (half_in_training, IMAGE, "layer 1 is in training mode"),
        (lambda: torch.export.export(conv_block().train(), (IMAGE,)), None, "training mode"),
        (lambda: torch.export.export(conv_block(), (IMAGE,)), ROWS, "do not fit"),
        (conv_block, ROWS, "do not fit"),
        (conv_block, (IMAGE, IMAGE), "do not fit"),
        (conv_block, {"image": IMAGE}, "do not fit"),
        (conv_block, None, "pass example_inputs"),
        (conv_block, lambda: None, "example function fails"),
        pytest.param(lambda: torch.jit.script(conv_block()), IMAGE, "TorchScript", marks=needs_torchscript),
        (lambda: conv_block().to("meta"), IMAGE, "has no data"),
        (lambda: nn.LazyLinear(2).eval(), ROWS, "has no data"),
    ],
)
def test_bad_input_gets_one_sentence(model, example, message):
    with pytest.raises(NormfuseError, match=message) as refusal:
        normfuse.optimize(model(), example)
    assert "\n" not in str(refusal.value)
