"""Real models with their trained weights, through the public API."""

import pytest
import torch

import normfuse
from normfuse.passes.remarks import Outcome
from tests.frontends.torch.models import kernel_calls

pytestmark = pytest.mark.hub
timm = pytest.importorskip("timm")
transformers = pytest.importorskip("transformers")

MINILM = "sentence-transformers/all-MiniLM-L6-v2"


def optimized(model, example):
    result = normfuse.optimize(model.eval(), example)
    assert result.report.verdict
    return result


def count(report, kind, outcome):
    return sum((remark.kind, remark.outcome) == (kind, outcome) for remark in report.remarks)


def test_resnet18_loses_every_batch_norm(tmp_path):
    model = timm.create_model("resnet18.a1_in1k", pretrained=True)
    result = optimized(model, torch.randn(1, 3, 96, 96))
    assert count(result.report, "batch norm", Outcome.FOLDED) == len(result.report.remarks) == 20
    assert result.model.pretrained_cfg == model.pretrained_cfg
    result.save(tmp_path / "resnet18.pt2")
    program = torch.export.load(tmp_path / "resnet18.pt2")
    assert not any("norm" in str(node.target) for node in program.graph.nodes if node.op == "call_function")
    assert normfuse.verify(model, program.module(), torch.randn(3, 3, 64, 128))


def test_minilm_runs_its_layer_norms_on_kernels():
    tokenize = transformers.AutoTokenizer.from_pretrained(MINILM)
    model = transformers.AutoModel.from_pretrained(MINILM)
    result = optimized(model, tokenize(["One short sentence."], return_tensors="pt"))
    assert count(result.report, "layer norm", Outcome.FUSED) == 13
    batch = tokenize(
        ["Another.", "And one that is a good deal longer than that."], padding=True, return_tensors="pt"
    )
    assert kernel_calls(result.model, **batch) == 13
    assert result.model.config == model.config
    assert type(result.model(**batch)) is type(model(**batch))
    assert normfuse.verify(model, result.model, dict(batch))


def test_wav2vec2_bakes_its_weight_norm_and_fuses_the_rest():
    model = transformers.Wav2Vec2ForCTC.from_pretrained("facebook/wav2vec2-base-960h")
    result = optimized(model, torch.randn(1, 8000))
    assert count(result.report, "weight norm", Outcome.BAKED) == 1
    assert (
        count(result.report, "group norm", Outcome.FUSED)
        + count(result.report, "instance norm", Outcome.FUSED)
        == 1
    )
    assert count(result.report, "layer norm", Outcome.FUSED) == 26
    audio = torch.randn(2, 5000)
    assert kernel_calls(result.model, audio) == 27
    assert normfuse.verify(model, result.model, audio)


def test_distilgpt2_generates_the_same_text_under_the_compile_backend():
    tokenize = transformers.AutoTokenizer.from_pretrained("distilbert/distilgpt2")
    model = transformers.AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2").eval()
    prompt = dict(tokenize("A compiler is", return_tensors="pt"), max_new_tokens=6, do_sample=False)
    expected = model.generate(**prompt)
    model.compile(backend="normfuse")
    assert torch.equal(model.generate(**prompt), expected)
    assert kernel_calls(model.generate, **prompt) == 13 * 6
