"""A module that only its traced graphs can convert: no call, copy or file loses the scale."""

import copy
import io

import pytest
import torch
from torch import nn

import normfuse


class Loud(nn.Module):
    """Its own code applies a function to the stream, so no weight can make that smaller."""

    def __init__(self):
        super().__init__()
        self.stem, self.block, self.head = nn.Linear(8, 16), nn.Linear(16, 16), nn.Linear(16, 4)
        self.norm = nn.LayerNorm(16)
        self.block.weight.data *= 1e6

    def forward(self, x):
        stream = self.stem(x)
        stream = stream + self.block(self.norm(stream).relu())
        return {"logits": self.head(self.norm(stream)), "stream": stream, "angle": stream.atan()}


MODEL, SEEN, UNSEEN = Loud().eval(), torch.randn(5, 8), torch.randn(5, 8)


@pytest.fixture(scope="module")
def result():
    return normfuse.optimize(MODEL, SEEN, dtype="float16", target="portable")


def error(model, original=MODEL, x=UNSEEN):
    found, wanted = model(x.half())["logits"], original(x.half().float())["logits"].detach()
    assert found.dtype == torch.float16
    return float((found - wanted).abs().max() / wanted.abs().max())


def matmul_types(model):
    with torch.profiler.profile(record_shapes=True) as profile:
        model(UNSEEN.half())
    return {event.input_dtypes[0] for event in profile.events() if event.name == "aten::linear"}


def test_it_takes_and_gives_half_and_computes_in_it(result):
    assert result.report.verdict and error(result.model) < 2e-3
    assert matmul_types(result.model) == {"c10::Half"}
    assert result.model(UNSEEN)["stream"].dtype == torch.float32


def test_verify_judges_it_as_float16(result):
    verdict = normfuse.verify(MODEL, result.model, SEEN)
    assert verdict and verdict.precision == "float16"


def test_a_call_that_no_graph_covers_is_right(result):
    training = copy.deepcopy(result.model).train()
    assert error(training) < 2e-3 and matmul_types(training) == {"float"}


def test_a_checkpoint_is_that_of_the_original(result):
    fresh = Loud().eval()
    fresh.load_state_dict(copy.deepcopy(result.model).half().state_dict())
    assert torch.equal(fresh(UNSEEN)["logits"], MODEL(UNSEEN)["logits"])


def test_new_weights_are_measured_again(result):
    louder, model = copy.deepcopy(MODEL), copy.deepcopy(result.model)
    louder.block.weight.data *= 1e3
    model.load_state_dict(louder.state_dict())
    assert error(model, louder) < 2e-3 and matmul_types(model) == {"c10::Half"}


def test_saved_by_torch(result):
    torch.save(result.model, file := io.BytesIO())
    loaded = torch.load(io.BytesIO(file.getvalue()), weights_only=False)
    assert error(loaded) < 2e-3 and matmul_types(loaded) == {"c10::Half"}


def test_saved_as_a_program(result, tmp_path):
    program = torch.export.load(result.save(tmp_path / "half.pt2")[0])
    assert error(program.module()) < 2e-3
    assert {each.dtype for each in (program.state_dict | program.constants).values()} == {torch.float16}


def test_it_has_no_plain_form(result):
    with pytest.raises(normfuse.NormfuseError, match="no plain form"):
        result.plain()


def test_a_ready_model_is_exact_until_it_is_halved():
    ready = normfuse.optimize(MODEL, SEEN, ready_for="float16", skip=["fold", "fuse"]).model
    with torch.no_grad():
        assert torch.equal(ready(UNSEEN)["logits"], MODEL(UNSEEN)["logits"])
        assert error(ready.half()) < 2e-3 and matmul_types(ready) == {"c10::Half"}
        assert ready.float()(UNSEEN)["logits"].dtype == torch.float32


def test_a_model_that_was_loaded_in_bfloat16():
    model = copy.deepcopy(MODEL).bfloat16()
    result = normfuse.optimize(model, SEEN.bfloat16(), dtype="float16", target="portable")
    with torch.no_grad():
        assert error(result.model, model.float()) < 2e-3
    assert [(each.optimized, len(each.graphs)) for each in result.report.coverage()] == [(1, 1)]


def test_a_write_to_an_argument_arrives():
    class Writing(nn.Linear):
        def forward(self, x, cache):
            return cache.copy_(super().forward(x)) * 2

    model, cache = Writing(8, 8).eval(), torch.zeros(5, 8).half()
    converted = normfuse.optimize(model, (SEEN, torch.zeros(5, 8)), dtype="float16").model
    with torch.inference_mode():
        assert torch.equal(converted(UNSEEN.half(), cache), cache * 2) and cache.any()


@pytest.mark.parametrize("compiles", [False, True])
@pytest.mark.parametrize("option", ["dtype", "ready_for"])
def test_the_callers_autocast_does_not_run_it_unscaled(option, compiles):
    model = normfuse.optimize(MODEL, SEEN, target="portable", verify=False, **{option: "float16"}).model
    wanted = MODEL(UNSEEN.half().float())["logits"]
    with torch.no_grad(), torch.autocast("cpu", torch.float16):
        run = torch.compile(model, backend="eager", fullgraph=True) if compiles else model
        found = run(UNSEEN.half())["logits"]
    assert (found - wanted).abs().max() < 2e-3 * wanted.abs().max()


def test_a_part_that_is_halved_on_its_own_is_refused(result):
    model = copy.deepcopy(result.model)
    model.block.half()
    with pytest.raises(normfuse.NormfuseError, match=r"block\.weight was cast to float16"):
        model(UNSEEN)


def test_a_ready_model_that_is_halved_exports_as_half():
    ready = normfuse.optimize(MODEL, SEEN, ready_for="float16", target="portable", verify=False).model
    assert error(torch.export.export(ready.half(), (SEEN.half(),)).module()) < 2e-3


def test_it_is_not_optimized_twice(result):
    with pytest.raises(normfuse.NormfuseError, match="converted to float16 already"):
        normfuse.optimize(result.model, SEEN)


class Stock(nn.Module):
    """In evaluation, torch runs each of these layers as one operator."""

    def __init__(self):
        super().__init__()
        self.pre = nn.TransformerEncoderLayer(8, 2, 16, activation="gelu", batch_first=True, norm_first=True)
        self.post = nn.TransformerEncoderLayer(8, 2, 16, batch_first=True)
        self.attention, self.norm = nn.MultiheadAttention(8, 2, batch_first=True), nn.LayerNorm(8)
        self.pre.linear2.weight.data *= 1e6

    def forward(self, x, padding):
        x = self.norm(self.pre(x, src_key_padding_mask=padding))
        x = self.post(x, torch.ones(5, 5).triu(1).bool())
        return self.attention(x, x, x, padding)


def test_torchs_own_transformer_layers_are_converted():
    model, padding = Stock().eval(), torch.arange(5) >= torch.tensor([[5], [3]])
    result = normfuse.optimize(model, (torch.randn(2, 5, 8), padding), dtype="float16", target="portable")
    found = result.report.narrowing.findings
    assert result.report.verdict and found.overflows and not any(each.is_matmul for each in found.wide)
    with torch.no_grad():
        inputs = torch.randn(2, 5, 8), padding.flip(0)
        for ours, theirs in zip(result.model(*inputs), model(*inputs), strict=True):
            assert (ours - theirs).abs().max() < 5e-3 * theirs.abs().max()


def test_an_exporter_that_misses_the_rescaling_says_so(result):
    with pytest.warns(UserWarning, match="may overflow float16"):
        torch.export.export(result.model, (SEEN.half(),), strict=True)
