"""The optimized module never answers from old weights or skipped code, and making it changes nothing."""

import contextlib
import copy
import enum
import io

import pytest
import torch
from torch import nn

import normfuse
from normfuse.modules import traced, weights
from tests.frontends.torch.models import Lambda, assert_agree, batch_norms, conv_block, optimized, warm

IMAGE = torch.randn(2, 4, 6, 6)


@pytest.fixture(scope="module")
def first():
    return (model := conv_block()), normfuse.optimize(model, IMAGE, target="portable", verify=False)


@pytest.fixture
def pair(first, request):
    if "any_size" in request.fixturenames:
        request.getfixturevalue("any_size")
    return copy.deepcopy(first[0]), warm(copy.deepcopy(first[1].model), IMAGE)


@pytest.fixture(params=["small", "large"])
def any_size(request, monkeypatch):
    if request.param == "large":
        monkeypatch.setattr(weights, "_MOST_BYTES_COMPARED", 0)
    return request.param


def test_a_weight_that_moves_within_its_storage_is_folded_again(pair, any_size):
    for row in torch.randn(2, sum(p.numel() for p in pair[0].parameters())):
        for each in pair:
            nn.utils.vector_to_parameters(row, each.parameters())
        assert_agree(*pair, IMAGE)
    for row in torch.randn(2, 4):
        for each in pair:
            each[1].running_mean.data = row
        assert_agree(*pair, IMAGE)
    assert batch_norms(pair[1], IMAGE) == 0


def test_a_weight_with_new_strides_is_folded_again(pair):
    assert_agree(*pair, IMAGE)
    for each in pair:
        each[0].weight.data = each[0].weight.data.transpose(0, 1)
    assert_agree(*pair, IMAGE)


@pytest.mark.parametrize("is_mapped", [False, True])
def test_a_write_to_shared_or_mapped_memory_is_honoured(first, pair, any_size, is_mapped, tmp_path):
    if is_mapped:
        torch.save(pair[0].state_dict(), tmp_path / "weights.pt")
        pair[1].load_state_dict(torch.load(tmp_path / "weights.pt", mmap=True), assign=True)
    else:
        pair[1].share_memory()
    assert_agree(*pair, IMAGE)
    for each in pair:
        each.train()(3 * IMAGE).square().sum().backward()
    assert_agree(*(each.eval() for each in pair), IMAGE)
    for each in pair:
        torch.optim.SGD(each.parameters(), lr=0.01, fused=True).step()
    assert_agree(*pair, IMAGE)
    assert batch_norms(pair[1], IMAGE) == (any_size == "large")
    if any_size == "large":
        remarks = [remark for graph in first[1].report.coverage()[0].graphs for remark in graph.remarks]
        assert any("shared or mapped memory" in remark.detail for remark in remarks)
    assert batch_norms(copy.deepcopy(pair[1]), IMAGE) == 0


@pytest.mark.parametrize("is_loaded", [False, True])
def test_a_write_through_numpy_is_honoured_for_as_long_as_the_view_lives(pair, any_size, is_loaded):
    model, result = pair
    if is_loaded:  # Its storage is as little resizable as one that NumPy has seen.
        torch.save(result, stream := io.BytesIO())
        result = torch.load(io.BytesIO(stream.getvalue()), weights_only=False)
        assert batch_norms(result, IMAGE) == 0
    views = [each[0].weight.detach().numpy() for each in (model, result)]
    for _ in range(3):
        assert_agree(result, model, IMAGE)
        views[0] *= -2
        views[1] *= -2
    del views
    assert_agree(result, model, IMAGE)
    assert batch_norms(result, IMAGE) == 0


def test_folding_leaves_the_weights_resizable(pair):
    pair[1][1].weight.data += 1
    assert batch_norms(pair[1], IMAGE) == 0
    assert all(tensor.untyped_storage().resizable() for tensor in pair[1].state_dict().values())


def test_a_folded_buffer_can_be_resized():
    pair = (model := conv_block()), optimized(model, IMAGE, target="portable", verify=True)
    for each in pair:
        each[1].running_var += 1
    assert_agree(*pair, IMAGE)
    for each in pair:
        each[1].running_mean.resize_(8).fill_(1).resize_(4)
    assert_agree(*pair, IMAGE)


def test_the_example_leaves_the_results_parameters_alone():
    scale = nn.Parameter(torch.ones(1), requires_grad=False)
    model = Lambda(lambda self, x: self.block(x) * self.scale.mul_(0.5), block=conv_block(), scale=scale)
    result = optimized(model, IMAGE, target="portable", verify=True)
    assert result.scale == model.scale == 1
    assert_agree(result, model, IMAGE)
    assert batch_norms(result, IMAGE) == 0


def falls_back(self, x, matrix):
    try:
        factor = torch.linalg.cholesky(matrix)
    except RuntimeError:
        factor = torch.eye(6)
    return self.block(x) @ factor


def counts_and_falls_back(self, x, matrix):
    self.count.add_(1)
    with contextlib.suppress(RuntimeError):
        matrix = torch.linalg.cholesky(matrix)
    return self.block(x) @ matrix * self.count


def only_tries(self, x, matrix):
    try:
        torch.linalg.cholesky(matrix)
    except RuntimeError:
        x = -x
    return self.block(x)


@pytest.mark.parametrize("forward", [falls_back, counts_and_falls_back, only_tries])
def test_the_model_catches_the_errors_of_its_operators(forward):
    model = Lambda(forward, block=conv_block(), count=torch.zeros(()))
    result = normfuse.optimize(model, (IMAGE, torch.eye(6)), target="portable", verify=False)
    for sign in (-1, 1):
        assert_agree(result.model, model, IMAGE, sign * torch.eye(6))
    row = result.report.coverage()[0]
    assert row.optimized == (forward is falls_back) and all("error" in reason for reason in row.unoptimized)
    assert batch_norms(result.model, IMAGE, torch.eye(6)) == 0


def test_an_error_that_only_the_rewritten_graph_raises_is_not_hidden(monkeypatch):
    monkeypatch.setattr(traced, "executable", lambda _, **__: lambda *_: torch.empty(-1))
    with torch.no_grad(), pytest.raises(RuntimeError, match="negative dimension"):
        optimized(conv_block(), IMAGE, target="portable")(IMAGE)


@pytest.mark.parametrize("asks", [torch.compiler.is_compiling, torch.compiler.is_dynamo_compiling])
def test_code_for_eager_mode_still_runs(asks):
    model = Lambda(lambda self, x: self.block(x if asks() else x.clamp(min=0)), block=conv_block())
    result = optimized(model, IMAGE, target="portable")
    assert_agree(result, model, IMAGE)
    assert batch_norms(result, IMAGE) == 0


class Sign(enum.Enum):
    PLUS, MINUS = 1, -1


class Settings:
    def __init__(self):
        self.sign, self.scale = Sign.PLUS, 2.0


def test_settings_that_the_model_copies_are_still_guarded():
    def forward(self, x):
        settings = copy.deepcopy(self.settings)
        return self.block(x) * settings.sign.value * settings.scale

    model = Lambda(forward, block=conv_block(), settings=Settings())
    result = optimized(model, IMAGE, target="portable")
    for name, value in (("scale", 2.0), ("sign", Sign.MINUS), ("scale", 3.0)):
        for each in (model, result):
            setattr(each.settings, name, value)
        assert_agree(result, model, IMAGE)


def test_an_exported_program_refuses_the_weights_that_were_folded_away(pair):
    init = torch.export.ExportedProgram.__init__
    program = torch.export.export(pair[1], (IMAGE,))
    assert torch.export.ExportedProgram.__init__ is init
    torch.export.save(program, stream := io.BytesIO())
    for each in (program, torch.export.load(io.BytesIO(stream.getvalue()))):
        assert_agree(each.module(), pair[0], IMAGE)
        with pytest.raises(RuntimeError, match=r"Unexpected key.*0\.weight.*1\.running_mean"):
            each.module().load_state_dict(pair[0].state_dict())


def test_a_shallow_copy_runs_its_own_layers(pair):
    torch.save(pair[1], stream := io.BytesIO())
    for source in (pair[1], torch.load(io.BytesIO(stream.getvalue()), weights_only=False)):
        duplicate = copy.copy(copy.copy(source))
        assert duplicate[0] is source[0]
        vars(duplicate)["_modules"] = dict(source.named_children()) | {"2": nn.Tanh()}
        for each in (duplicate, duplicate.forward, copy.deepcopy(duplicate)):
            assert_agree(each, lambda x: pair[0][:2](x).tanh(), IMAGE)
        assert batch_norms(duplicate, IMAGE) == 0
        assert_agree(source, pair[0], IMAGE)


def test_hooks_fire_while_a_model_is_optimized_and_afterwards():
    model, seen = conv_block(), []
    model[2].register_forward_hook(lambda *_: seen.append(1))
    result = optimized(model, IMAGE, target="portable")
    assert seen
    seen.clear()
    torch.no_grad()(result)(IMAGE)
    assert seen == [1]


class Scaled(nn.Module):
    def scale(self, x):
        return 2 * x


class Layer(Scaled):
    def forward(self, x):
        return self.scale(x)


PATCHES = [
    *((nn.ReLU, "forward"), (nn.BatchNorm2d, "forward"), (Layer, "__call__")),
    *((Scaled, "scale"), (Layer, "scale"), (Scaled.scale, "__code__")),
]


def test_a_method_that_is_patched_in_its_class_is_honoured_and_so_is_its_return():
    def negate(_, x):
        return -x

    model = nn.Sequential(conv_block(), Layer()).eval()
    result = normfuse.optimize(model, IMAGE, target="portable", verify=False)
    for owner, name in PATCHES:
        warm(result.model, IMAGE)
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(owner, name, negate.__code__ if name == "__code__" else negate, raising=False)
            assert_agree(result.model, model, IMAGE)
        assert_agree(result.model, model, IMAGE)
    row = result.report.coverage()[0]
    assert len(row.graphs) == 1 + len(PATCHES) and not row.unoptimized


def test_a_patched_method_of_a_module_that_is_no_layer_is_honoured(monkeypatch):
    model = Lambda(lambda self, x: self.listed[0](self.block(x)), block=conv_block(), listed=[Layer()])
    result = warm(optimized(model, IMAGE, target="portable"), IMAGE)
    monkeypatch.setattr(Scaled, "scale", lambda _, x: -x)
    assert_agree(result, model, IMAGE)


def test_a_forward_may_read_and_write_through_data():
    class Decaying(nn.Module):
        def __init__(self):
            super().__init__()
            self.layer, self.norm = nn.Linear(4, 4), nn.BatchNorm1d(4)

        def forward(self, x):
            self.layer.weight.data[:2] *= 0.5
            return self.norm(self.layer(x.data)) + self.layer.bias.data

    model, x = Decaying().eval(), torch.randn(3, 4)
    optimized = normfuse.optimize(model, x, target="portable").model
    with torch.no_grad():
        for _ in range(3):
            torch.testing.assert_close(optimized(x), model(x))
