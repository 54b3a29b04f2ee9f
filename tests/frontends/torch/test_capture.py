import copy
import random

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils import parametrizations

import normfuse
from normfuse.errors import NormfuseError
from normfuse.frontends.torch.capture import capture
from tests.frontends.torch.models import Lambda, assert_agree, conv_block, operators, round_trip

IMAGE = torch.randn(1, 4, 6, 6)
ROWS = torch.randn(3, 4)


def test_the_callers_model_inputs_and_generators_are_untouched():
    def forward(self, x):
        self.calls += 1
        return F.dropout(self.block(x.mul_(2)))

    model, x = Lambda(forward, block=conv_block(), calls=torch.zeros(())), IMAGE.clone()
    state, generator = copy.deepcopy(model.state_dict()), torch.get_rng_state()
    result = round_trip(model, x)
    assert torch.equal(torch.get_rng_state(), generator)
    assert torch.equal(x, IMAGE)
    result(x)
    torch.testing.assert_close(model.state_dict(), state, rtol=0, atol=0)
    pointers = [{tensor.data_ptr() for tensor in m.state_dict().values()} for m in (model, result)]
    assert pointers[0].isdisjoint(pointers[1])


def test_a_patched_forward_runs_on_the_copy():
    model = Lambda(lambda self, x: x * self.calls.add_(1), calls=torch.zeros(()))
    forward = model.forward
    model.forward = lambda x: forward(x) + 1
    assert torch.equal(round_trip(model, ROWS)(ROWS), ROWS + 1)
    assert model.calls == 0


def test_a_global_tensor_is_not_shared():
    gain = torch.ones(4)
    result = round_trip(Lambda(lambda self, x: x * gain), ROWS)
    gain.zero_()
    assert torch.equal(result(ROWS), ROWS)


@pytest.mark.filterwarnings("ignore::FutureWarning")
@pytest.mark.parametrize(
    "wrap",
    [
        nn.utils.weight_norm,
        nn.utils.spectral_norm,
        parametrizations.weight_norm,
        parametrizations.spectral_norm,
    ],
)
def test_a_reparametrized_weight_is_computed_from_the_stored_tensors(wrap):
    model = wrap(nn.Linear(4, 4)).eval()
    model(ROWS)
    model.load_state_dict({name: torch.rand_like(value) for name, value in model.state_dict().items()})
    captured = capture(model, ROWS)
    graph = captured.parts[0].graph
    assert not graph.graph.find_nodes(op="placeholder")[1:]
    assert not any("Hooks" in note or "attributes" in note for note in captured.notes)
    assert_agree(captured.assemble([graph]), model, ROWS)


def test_the_graph_is_functional_and_high_level():
    def forward(self, x):
        with torch.no_grad(), torch.autocast("cpu", enabled=False):
            x = x.float() * 2
        y = self.block(x)
        y += x
        return F.dropout(F.instance_norm(y), training=False).view(-1)

    graph = capture(Lambda(forward, block=conv_block()), IMAGE).parts[0].graph
    names = [name.split(".")[1] for name in operators(graph)]
    assert names == ["to", "mul", "detach", "conv2d", "batch_norm", "relu", "add", "instance_norm", "reshape"]
    stacks = [node.meta["nn_module_stack"] for node in graph.graph.nodes if "batch_norm" in node.name]
    assert [path for path, _ in stacks[0].values()] == ["", "block", "block.1"]


@pytest.mark.parametrize(("shape", "expands"), [((4,), True), ((3, 1), False)])
def test_cosine_similarity_shows_its_norms_unless_the_axis_broadcasts(shape, expands):
    model = Lambda(
        lambda self, x: F.cosine_similarity(self.fc(x), self.w), fc=nn.Linear(4, 4), w=torch.randn(shape)
    )
    captured = capture(model, ROWS)
    assert operators(captured.parts[0].graph).count("aten.linalg_vector_norm.default") == 2 * expands
    assert_agree(captured.assemble([captured.parts[0].graph]), model, ROWS)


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


def tracks_statistics(self, x):
    return F.batch_norm(x, self.mean, self.var, training=True) + self.mean


@pytest.mark.parametrize(
    "forward",
    [
        *(through_a_view, through_a_view_that_outlives_a_change),
        *(seen_through_an_older_view, assigned_in_a_loop, assigned_after_a_copy, promoted),
        *(changes_its_input, counts_in_a_buffer, assigns_to_a_buffer, tracks_statistics),
    ],
)
def test_changes_in_place_keep_their_effects(forward):
    model = Lambda(forward, total=torch.ones(()), mean=torch.zeros(4), var=torch.ones(4))
    result = round_trip(model, ROWS)
    assert type(result).__name__ == "OptimizedModule"
    for _ in range(2):
        x = torch.randn(5, 4)
        ours, theirs = x.clone(), x.clone()
        torch.testing.assert_close(result(ours), model(theirs))
        assert torch.equal(ours, theirs)


def test_a_changed_input_is_returned_as_itself_and_may_not_alias_another():
    result = round_trip(Lambda(lambda self, x, y: (x.add_(1), y * 2)), (ROWS, ROWS))
    x = ROWS.clone()
    assert result(x, ROWS)[0] is x
    with pytest.raises(NormfuseError, match="shares memory"):
        result(x, x[:])


def test_a_rewrite_cannot_make_the_module_overwrite_or_return_its_input():
    captured = capture(Lambda(lambda self, x: ((x * 1).relu_(), x * 1)), ROWS)
    graph = copy.deepcopy(captured.parts[0].graph)
    for node in graph.graph.find_nodes(op="call_function", target=torch.ops.aten.mul.Tensor):
        node.replace_all_uses_with(node.args[0])
        graph.graph.erase_node(node)
    x = ROWS.clone()
    captured.assemble([graph])(x)[1].zero_()
    assert torch.equal(x, ROWS)


def test_the_callers_modes_stay_out_of_the_result():
    model = conv_block()
    with torch.inference_mode(), torch.autocast("cpu"):
        result = round_trip(model, IMAGE.clone())
    assert_agree(result, model, IMAGE)
    assert result(IMAGE).requires_grad


def test_hooks_that_change_values_are_captured_and_the_others_reported():
    model, seen = conv_block(), []
    model[0].register_forward_hook(lambda module, args, output: seen.append(output.numpy().copy()))
    model[1].register_forward_hook(lambda module, args, output: output * 3)
    model[2].register_forward_pre_hook(lambda module, args: (args[0].add_(1), None)[1])
    captured = capture(model, IMAGE)
    assert [part.name for part in captured.parts] == [""]
    assert "Hooks that only watch no longer fire, on: 0." in captured.notes
    assert_agree(captured.assemble([captured.parts[0].graph]), model, torch.randn(2, 4, 5, 5))


@pytest.mark.parametrize("inside", [True, False])
def test_features_that_a_hook_keeps_for_the_model_are_not_frozen(inside):
    features = {}

    def forward(self, x):
        return self.block(x) + (self.features if inside else features)["conv"]

    model = Lambda(forward, block=conv_block(), features={})
    store = model.features if inside else features
    model.block[0].register_forward_hook(lambda module, args, output: store.update(conv=output * 2))
    result = round_trip(model, IMAGE)
    assert model.features == {}
    assert_agree(result, model, torch.randn(1, 4, 6, 6))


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
        draws_in_python,
    ],
)
def test_python_state_is_never_frozen(forward):
    model = Lambda(forward, block=conv_block(), steps=0, previous=None, history=[], frames=IMAGE)
    model.register_buffer("mean", None)
    assert [part.name for part in capture(model, IMAGE).parts] == ["block"]


def test_a_cache_or_an_attribute_that_is_only_written_does_not_prevent_capture():
    def forward(self, x):
        if self.table is None or len(self.table) != len(x):
            self.table = torch.arange(x.shape[0])[:, None]
        self.last = x + self.table
        return self.last

    model = Lambda(forward, table=None, last=None)
    captured = capture(model, ROWS)
    assert "A call no longer sets these attributes: last." in captured.notes
    assert_agree(captured.assemble([captured.parts[0].graph]), model, torch.randn(5, 4))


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
        (lambda: conv_block().state_dict(), IMAGE, "checkpoint"),
        (lambda: torch.jit.script(conv_block()), IMAGE, "TorchScript"),
        (lambda: conv_block().to("meta"), IMAGE, "has no data"),
        (lambda: nn.LazyLinear(2).eval(), ROWS, "has no data"),
    ],
)
def test_bad_input_gets_one_sentence(model, example, message):
    with pytest.raises(NormfuseError, match=message) as refusal:
        capture(model(), example)
    assert "\n" not in str(refusal.value)


@pytest.mark.parametrize(("example", "covered", "other"), [(2, 3, 1), (1, 1, 2)])
def test_whether_squeeze_drops_an_axis_is_fixed_by_the_example(example, covered, other):
    model = Lambda(lambda self, x: self.norm(x).squeeze(0).softmax(0), norm=nn.LayerNorm(4))
    result = normfuse.optimize(model, torch.randn(example, 5, 4), verify=False).model
    assert_agree(model, result, torch.randn(covered, 7, 4))
    with pytest.raises(NormfuseError, match="optimized for calls where"):
        result(torch.randn(other, 5, 4))
