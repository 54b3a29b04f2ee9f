"""What `optimize` returns for a module is the user's own model: in use, under change, and on its way out."""

import copy
import gc
import inspect
import io
import pickletools
import subprocess
import sys
import weakref
import zipfile
from pathlib import Path

import pytest
import torch
from torch import fx, nn
from torch.nn.utils import parametrizations

import normfuse
from normfuse import torch_internals
from normfuse.errors import NormfuseError
from normfuse.formats import saved_module
from normfuse.modules import traced, weights
from normfuse.passes.fold import absorbing
from normfuse.passes.ir.maps import ChannelMap
from tests.frontends.torch.models import (
    Lambda,
    assert_agree,
    batch_norms,
    calls,
    conv_block,
    kernel_calls,
    needs_torchscript,
    operators,
    optimized,
    randomized,
    warm,
)

IMAGE = torch.randn(2, 4, 6, 6)
RELEASED = Path(__file__).parents[1] / "released/1"


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.body, self.norm, self.head = conv_block(), nn.LayerNorm(4), nn.Linear(4, 3)
        self.temperature = 2.0
        randomized(self)

    def forward(self, x: torch.Tensor, mask=None, *, as_dict: bool = False):
        y = self.body(x).mean((2, 3))
        y = self.head(self.norm(y if mask is None else y * mask)) / self.temperature
        return {"y": y} if as_dict else y

    def features(self, x):
        return self.body(x)


@pytest.fixture(scope="module")
def first():
    model = Net()
    return model, normfuse.optimize(model, IMAGE, verify=False)


@pytest.fixture
def pair(first):
    """Copies share their graphs, so these cost no new trace."""
    return copy.deepcopy(first[0]), warm(copy.deepcopy(first[1].model), IMAGE)


def reloaded(model):
    torch.save(model, stream := io.BytesIO())
    return torch.load(io.BytesIO(stream.getvalue()), weights_only=False)


def test_it_is_a_copy_of_the_model(pair):
    model, result = pair
    assert type(result) is Net and repr(result) == repr(model)
    assert inspect.signature(result.forward) == inspect.signature(model.forward)
    torch.testing.assert_close(result.state_dict(), model.state_dict(), rtol=0, atol=0)
    assert_agree(result, model, IMAGE)
    assert (batch_norms(result, IMAGE), kernel_calls(result, IMAGE)) == (0, 1)


def test_other_calls_run_optimized_too(pair):
    model, result = pair
    for args, kwargs in [((torch.randn(1, 4, 5, 7), torch.rand(4)), {"as_dict": True})]:
        assert_agree(result, model, *args, **kwargs)
        assert batch_norms(result, *args, **kwargs) == 0
    assert_agree(result.features, model.features, IMAGE)
    assert batch_norms(result.features, IMAGE) == 0


def test_a_bad_call_raises_the_models_own_error_and_spoils_no_other():
    model = conv_block()
    result = optimized(model, IMAGE)
    with torch.no_grad(), pytest.raises(RuntimeError, match="to have 4 channels"):
        result(IMAGE[:, :3])
    assert batch_norms(result, IMAGE[:1]) == 0


def test_gradients_and_training_are_the_originals(pair):
    for mode in (False, True):
        for each in pair:
            each.train(mode)(IMAGE).square().sum().backward()
        torch.testing.assert_close(*([p.grad for p in each.parameters()] for each in pair), rtol=0, atol=0)
    for each in pair:
        torch.optim.SGD(each.eval().parameters(), 0.01).step()
    assert_agree(*pair, IMAGE)
    assert batch_norms(pair[1], IMAGE) == 0
    x = IMAGE.clone().requires_grad_()
    torch.testing.assert_close(*(torch.autograd.grad(m.requires_grad_(False)(x).sum(), x) for m in pair))


def swap_data(model):
    norm = model.body[1]
    norm.weight.data, norm.bias.data = norm.bias.data, norm.weight.data


CHANGES = {
    "attribute": lambda m: setattr(m, "temperature", 5.0),
    "epsilon": lambda m: setattr(m.body[1], "eps", 0.5),
    "hook": lambda m: m.body[0].register_forward_hook(lambda layer, args, y: y * 2),
    "state": lambda m: m.load_state_dict(Net().state_dict()),
    "assigned state": lambda m: m.load_state_dict(Net().state_dict(), assign=True),
    "one element through data": lambda m: m.body[0].weight.data[1, 2, 0, 1].add_(3),
    "through numpy": lambda m: m.body[1].running_mean.numpy().fill(1),
    "new data": lambda m: setattr(m.body[1].running_var, "data", torch.rand(4) + 1),
    "swapped data": swap_data,
    "shared memory": lambda m: m.share_memory().body[1].running_var.mul_(2),
    "layer": lambda m: m.body.__setitem__(1, nn.Identity()),
    "class": lambda m: setattr(m.body[2], "__class__", nn.Tanh),
    "order of layers": lambda m: m.body.insert(0, m.body.pop(2)),
    "forward of a layer": lambda m: setattr(m.body[2], "forward", torch.tanh),
    "attributes": lambda m: setattr(m.body[1], "__dict__", vars(m.body[1]) | {"eps": 0.5}),
    "swapped tensors": lambda m: torch.utils.swap_tensors(m.head.bias, nn.Parameter(torch.ones(3))),
    "fewer rows": lambda m: [setattr(p, "data", p.data[:1]) for p in m.head.parameters()],
    "one layer training": lambda m: m.body[1].train(),
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_change_is_honoured(pair, change):
    with torch.no_grad():
        before = pair[1](IMAGE)
        for each in pair:
            torch.manual_seed(1)
            CHANGES[change](each)
        assert not torch.allclose(pair[0](IMAGE), before)
    assert_agree(*pair, IMAGE)


def test_a_global_hook_fires(pair):
    with nn.modules.module.register_module_forward_hook(lambda layer, args, y: y + 1):
        assert_agree(*pair, IMAGE)


@pytest.mark.filterwarnings("ignore")
def test_quantized_layers_run(pair):
    model, result = (torch.ao.quantization.quantize_dynamic(each, {nn.Linear}) for each in pair)
    assert type(result.head) is type(model.head) is not nn.Linear
    assert_agree(result, model, IMAGE)
    assert batch_norms(result, IMAGE) == 0
    assert kernel_calls(pair[1], IMAGE.mT) == 1  # What stops the copy's graph does not stop this one's.


def test_a_write_is_seen_by_every_graph_that_folded_the_weight(pair):
    for each in pair:
        torch.no_grad()(each.features)(IMAGE), torch.no_grad()(each)(IMAGE)
        each.body[1].bias.data += 1
    assert_agree(*pair, IMAGE)
    assert_agree(pair[0].features, pair[1].features, IMAGE)


def test_folds_are_judged_again_for_autocast_and_other_types():
    model, x = nn.Sequential(nn.BatchNorm1d(6), nn.Linear(6, 4)).eval(), 290 + torch.randn(8, 6)
    model[0].running_mean.fill_(290)
    result = optimized(model, x, target="portable")
    assert batch_norms(result, x) == 0
    with torch.autocast("cpu"):
        assert_agree(result, model, x)
    assert_agree(result.half(), model.half(), x.half())


def test_weights_that_change_in_every_call_are_not_folded_until_they_rest(monkeypatch):
    monkeypatch.setattr(traced, "_MOST_FOLDS_IN_A_ROW", 2)
    result = normfuse.optimize(model := conv_block(), IMAGE, target="portable", verify=False)
    for _ in range(5):
        for each in (model, result.model):
            each[1].running_mean += 1
        assert_agree(result.model, model, IMAGE)
    assert len(result.report.coverage()[0].graphs) == 4
    assert_agree(result.model, model, IMAGE)
    assert batch_norms(result.model, IMAGE) == 0


@torch.no_grad()
def test_only_the_weights_that_a_fold_changes_are_kept_and_only_while_they_serve():
    def kept():
        gc.collect()
        return [tensor for tensor in weights._shared.values() if tensor.numel() >= 7 * 7]

    before = len(kept())
    result = optimized(nn.Sequential(conv_block(7), nn.Conv2d(7, 7, 1)).eval(), torch.randn(1, 7, 4, 4))
    for _ in range(2):
        result[0][1].weight += 1
        result(torch.randn(1, 7, 4, 4)), result(torch.randn(2, 7, 5, 5))
        assert len(kept()) <= before + 1
    folded = weakref.ref(next(tensor for tensor in kept() if tensor.shape == (7, 7, 3, 3)))
    del result
    kept(), kept()
    assert folded() is None


@pytest.mark.filterwarnings("ignore::FutureWarning")
@pytest.mark.parametrize("wrap", [nn.utils.weight_norm, nn.utils.spectral_norm, parametrizations.weight_norm])
def test_a_reparametrized_weight_follows_the_stored_tensors(wrap):
    model, x = wrap(nn.Linear(4, 4)).eval(), torch.randn(3, 4)
    result = normfuse.optimize(model, x, verify=False)
    assert [remark.outcome for remark in result.report.remarks] == ["baked"]
    state = {name: torch.rand_like(value) for name, value in model.state_dict().items()}
    for each in (model, result.model):
        each.load_state_dict(state)
    assert_agree(result.model, model, x)


def test_a_parametrized_layer_can_be_copied_with_its_model_or_alone():
    model, x = nn.Sequential(parametrizations.weight_norm(nn.Linear(4, 4))).eval(), torch.randn(3, 4)
    result = optimized(model, x)
    assert not calls(copy.deepcopy(result), x)["aten::_weight_norm"]
    layer = copy.deepcopy(result[0])
    result[0].bias.data += 1
    assert_agree(layer, model, x)


def test_a_later_graph_is_checked_like_the_first(monkeypatch):
    result = normfuse.optimize(model := conv_block(), IMAGE, target="portable")
    vectors = absorbing._channel_vectors

    def spoiled(layer, crossing, axis, size):
        return vectors(layer, crossing and ChannelMap(crossing.scale, crossing.shift * 0.99), axis, size)

    monkeypatch.setattr(absorbing, "_channel_vectors", spoiled)
    assert_agree(result.model, model, torch.randn(1, 4, 5, 5))
    result.model(IMAGE)
    (row,) = result.report.coverage()
    assert (row.optimized, row.unoptimized) == (1, {"gradients are needed": 1})
    assert [graph.remarks[0].reason for graph in row.graphs] == [None, "failed-check"]
    assert all(graph.verdict for graph in row.graphs)
    program = torch.export.export(result.model, (IMAGE,))
    assert_agree(program.module(), model, IMAGE)


def test_a_later_graph_that_cannot_be_checked_runs_as_it_was_traced(monkeypatch):
    def refuse(*_, **__):
        raise NormfuseError("No check.")

    result = normfuse.optimize(model := conv_block(), IMAGE, target="portable")
    monkeypatch.setattr(normfuse.verification, "compare_outputs", refuse)
    with torch.inference_mode():
        assert torch.equal(result.model(IMAGE[:1]), model(IMAGE[:1]))
    assert result.report.coverage()[0].graphs[1].refusal == "No check."


@pytest.mark.parametrize("name", ["modules.pieces.cut", "frontends.torch.functional.simplify"])
def test_an_error_of_ours_is_not_taken_for_the_models(monkeypatch, name):
    monkeypatch.setattr(f"normfuse.{name}", None)
    with pytest.raises(TypeError, match="not callable"):
        optimized(conv_block(), IMAGE)


def test_generate_runs_its_encoder_and_its_cache_optimized(tmp_path):
    transformers = pytest.importorskip("transformers")
    sizes = {"d_model": 16, "d_kv": 8, "d_ff": 16, "num_layers": 1, "num_heads": 2}
    config = transformers.T5Config(vocab_size=50, decoder_start_token_id=0, **sizes)
    model, tokens = randomized(transformers.T5ForConditionalGeneration(config)), torch.randint(2, 50, (2, 6))

    def generate(model):
        return model.generate(tokens, min_new_tokens=2, max_new_tokens=2)

    result = normfuse.optimize(model, generate, verify=False)
    assert torch.equal(generate(result.model), generate(model))
    assert not calls(generate, result.model)["aten::rsqrt"]
    assert {row.module for row in result.report.coverage() if not row.unoptimized} == {"", "encoder"}
    result.model.save_pretrained(tmp_path)
    torch.testing.assert_close(type(model).from_pretrained(tmp_path).state_dict(), model.state_dict())


@pytest.mark.skipif(torch.__version__ < "2.12", reason="Dynamo cannot trace copy.deepcopy")
def test_a_model_that_copies_its_configuration_shares_its_graph_with_its_copies():
    transformers = pytest.importorskip("transformers")
    config = transformers.T5Config(vocab_size=9, d_model=8, d_kv=4, d_ff=8, num_layers=1, num_heads=2)
    model, tokens = transformers.T5ForConditionalGeneration(config).eval(), torch.randint(9, (2, 4))
    call = {"input_ids": tokens, "decoder_input_ids": tokens + 0}
    result = normfuse.optimize(model, call, target="portable", verify=False)
    with torch.no_grad():
        torch.testing.assert_close(result.model(**call).logits, model(**call).logits)
    assert [(row.module, row.optimized, len(row.graphs)) for row in result.report.coverage()] == [("", 1, 1)]


def test_a_function_as_the_example_is_checked():
    result = normfuse.optimize(Net(), lambda model: model.features(IMAGE))
    assert result.report.verdict and result.report.verdict.regions
    assert [(r.name, str(r.reason or r.outcome)) for r in result.report.remarks] == [
        ("body.1", "folded"),
        ("norm", "not-captured"),
    ]


@pytest.mark.parametrize("prepare", [lambda model: model, fx.symbolic_trace])
def test_copies_and_pickles_stay_optimized_and_independent(prepare):
    result = optimized(prepare(model := nn.Sequential(conv_block()).eval()), IMAGE)
    for duplicate in (copy.deepcopy(result), reloaded(result)):
        assert isinstance(duplicate, fx.GraphModule) == (prepare is fx.symbolic_trace)
        assert_agree(duplicate, model, IMAGE)
        assert batch_norms(duplicate, IMAGE) == 0
        next(duplicate.parameters()).data.zero_()
        assert_agree(result, model, IMAGE)


def test_a_saved_model_names_only_what_stays_and_outlives_a_rename_in_torch(tmp_path):
    model = nn.Sequential(conv_block(), nn.GroupNorm(2, 4)).eval()
    torch.save((optimized(model, IMAGE), IMAGE, model(IMAGE)), tmp_path / "saved.pt")
    pickled = zipfile.ZipFile(tmp_path / "saved.pt").read("saved/data.pkl")
    names = {arg.replace(" ", ".") for op, arg, _ in pickletools.genops(pickled) if op.name == "GLOBAL"}
    assert {name for name in names if "normfuse" in name} == {"normfuse.restore_forward"}
    assert b"reduce_module" not in pickled
    script = f"""
import numpy, torch
from normfuse import torch_internals
torch_internals._PATHS.update(dict.fromkeys(torch_internals._LIVE | torch_internals._KERNELS, "torch:gone"))
torch.set_grad_enabled(False)
model, x, y = torch.load("saved.pt", weights_only=False)
torch.testing.assert_close(model(x), y)
folder = {str(RELEASED)!r}
expected = numpy.load(folder + "/expected.npz")
y = torch.load(folder + "/module.pt", weights_only=False)(torch.from_numpy(expected["x"]))["y"]
numpy.testing.assert_allclose(y, expected["y"], rtol=1e-5, atol=1e-5)
"""
    run = subprocess.run([sys.executable, "-c", script], cwd=tmp_path, capture_output=True, text=True)
    assert run.returncode == 0 and "lacks torch.gone" in run.stderr, run.stderr


def test_another_stored_format_is_refused(pair, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(saved_module, "VERSION", 4)
        torch.save(pair[1], stream := io.BytesIO())
    with pytest.raises(NormfuseError, match="saved in format 4"):
        torch.load(io.BytesIO(stream.getvalue()), weights_only=False)


def test_export_sees_the_optimized_graph_with_the_weights_of_the_moment(pair):
    for each in pair:
        each.body[1].running_mean.data += 1
    wrapped = Lambda(lambda self, x: self.inner(x) + 1, inner=pair[1])
    program = torch.export.export(wrapped, (IMAGE,), dynamic_shapes=[({0: torch.export.Dim.AUTO},)])
    assert [name for name in operators(program) if "norm" in name] == ["normfuse.norm.default"]
    assert_agree(program.module(), lambda x: pair[0](x) + 1, torch.randn(3, 4, 6, 6))
    # PT2E's quantizers find layers by this.
    (conv,) = program.graph.find_nodes(op="call_function", target=torch.ops.aten.conv2d.default)
    assert conv.meta["torch_fn"][1].endswith(".conv2d")
    assert batch_norms(pair[1], IMAGE) == 0


def test_a_strict_export_says_that_it_loses_the_rewrites(pair):
    with pytest.warns(UserWarning, match="strict=True sees the original code"):
        program = torch.export.export(pair[1], (IMAGE,), strict=True)
    assert_agree(program.module(), pair[0], IMAGE)


@needs_torchscript
@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("needs_gradients", [False, True])
def test_the_old_onnx_exporter_says_that_it_loses_the_rewrites(needs_gradients):
    result = warm(optimized(conv_block(), IMAGE), IMAGE)
    with (
        torch.set_grad_enabled(needs_gradients),
        pytest.warns(UserWarning, match="dynamo=False, sees the original"),
    ):
        torch.onnx.export(result, (IMAGE,), io.BytesIO(), dynamo=False)


def test_onnx_export_sees_the_optimized_graph(pair):
    pytest.importorskip("onnxscript")
    exported = torch.onnx.export(pair[1], (IMAGE,), optimize=False, verbose=False)
    assert "BatchNormalization" not in {node.op_type for node in exported.model.graph}
    assert_agree(lambda x: exported(x)[0], pair[0], IMAGE)


@pytest.mark.parametrize("freezing", [False, True])
def test_an_outer_compile_sees_the_optimized_graph(pair, freezing):
    seen = []

    def backend(graph, _):
        seen.extend(operators(graph))
        return graph.forward

    torch.compiler.reset()
    compiled = torch.compile(pair[1], backend=backend, fullgraph=True)
    with torch_internals.inductor_config.patch(freezing=freezing):
        for _ in range(2):
            assert_agree(compiled, pair[0], IMAGE)
            for each in pair:
                each.body[1].bias.data += 1
    assert any("conv2d" in name for name in seen) and not any("batch_norm" in name for name in seen)


@pytest.fixture
def kernels_beat_inductor(monkeypatch):
    monkeypatch.setattr("normfuse.driver.tuning.Tuner.try_out", lambda *_: None)


def test_inductor_with_freezing_gets_the_folds_and_the_kernels_that_beat_it(
    monkeypatch, kernels_beat_inductor
):
    def compile_fx(graph, *_, **__):
        seen.extend(operators(graph))
        return graph.forward

    seen, model = [], nn.Sequential(conv_block(), nn.GroupNorm(2, 4), nn.Linear(6, 6), nn.LayerNorm(6)).eval()
    monkeypatch.setattr("torch._inductor.compile_fx.compile_fx", compile_fx)
    with torch_internals.inductor_config.patch(freezing=True):
        assert_agree(torch.compile(optimized(model, IMAGE, verify=True), fullgraph=True), model, IMAGE)
    assert [name.split(".")[1] for name in seen if "norm" in name] == ["opaque_norm"] * 2


def test_the_kernel_that_inductor_keeps_is_not_decomposed(kernels_beat_inductor):
    seen, model = [], randomized(nn.Sequential(nn.GroupNorm(2, 4), nn.SiLU()))

    def inductor(graph, inputs):
        seen.extend(operators(graph))
        return aot_eager(graph, inputs)

    aot_eager = torch._dynamo.lookup_backend("aot_eager")
    compiled = torch.compile(optimized(model, IMAGE), backend=inductor, fullgraph=True)
    x = IMAGE.contiguous(memory_format=torch.channels_last)
    assert_agree(compiled, model, x)
    assert "normfuse.opaque_norm.default" in seen and kernel_calls(compiled, x) == 1


def test_one_stock_norm_on_a_small_example_is_left_as_it_is():
    result = normfuse.optimize(nn.LayerNorm(64).eval(), torch.randn(8, 64))
    assert [remark.reason for remark in result.report.remarks] == ["slower"] and result.report.verdict
    assert "forward" not in vars(result.model)
    x = torch.randn(512, 64)
    assert kernel_calls(optimized(nn.LayerNorm(64).eval(), x), x) == 1


def test_an_optimized_model_can_be_optimized_again(pair):
    result = normfuse.optimize(pair[1], IMAGE, skip="fuse", verify=False)
    assert_agree(result.model, pair[0], IMAGE)
    assert (batch_norms(result.model, IMAGE), kernel_calls(result.model, IMAGE)) == (0, 0)
