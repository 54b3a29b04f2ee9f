"""Optimized and plain models in the tools that people hand a model to next."""

import copy

import pytest
import torch
from torch import nn

import normfuse
from tests.frontends.torch.models import assert_agree, calls, conv_block, operators, optimized, randomized

pytestmark = pytest.mark.filterwarnings("ignore")
IMAGE = torch.randn(2, 4, 6, 6)
WORDS = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "one", "two", "three"]


def classifier():
    return randomized(nn.Sequential(conv_block(), nn.Flatten(), nn.Linear(144, 32), nn.BatchNorm1d(32)))


def always_optimized(result):
    return {row.module for row in result.report.coverage() if row.optimized and not row.unoptimized}


def test_aot_inductor_compiles_the_folds_and_the_kernels_standard_form(tmp_path):
    model = randomized(nn.Sequential(conv_block(), nn.LayerNorm(6)))
    program = torch.export.export(optimized(model, IMAGE), (IMAGE,))
    assert [name for name in operators(program) if "norm" in name] == ["normfuse.norm.default"]
    quick = {"cpp.vec_isa_ok": False, "aot_inductor.precompile_headers": False}
    quick["aot_inductor.compile_wrapper_opt_level"] = "O0"
    path = torch._inductor.aoti_compile_and_package(
        program, package_path=str(tmp_path / "model.pt2"), inductor_configs=quick
    )
    compiled = torch._inductor.aoti_load_package(path)
    assert_agree(compiled, model, IMAGE)
    assert not any("norm" in name for name in calls(compiled, IMAGE))


def test_pt2e_quantizes_the_folded_layers():
    pt2e = pytest.importorskip("torchao.quantization.pt2e.quantize_pt2e")
    x86 = pytest.importorskip("torchao.quantization.pt2e.quantizer.x86_inductor_quantizer")
    model = classifier()
    quantizer = x86.X86InductorQuantizer().set_global(x86.get_default_x86_inductor_quantization_config())
    observed = pt2e.prepare_pt2e(torch.export.export(optimized(model, IMAGE), (IMAGE,)).module(), quantizer)
    observed(IMAGE)
    quantized = pt2e.convert_pt2e(observed)
    layers = [
        node for node in quantized.graph.nodes if str(node.target).startswith(("aten.conv", "aten.linear"))
    ]
    assert len(layers) == 2 and all("dequantize" in str(x.target) for layer in layers for x in layer.args[:2])
    assert not any("batch_norm" in name for name in operators(quantized))
    assert torch.cosine_similarity(quantized(IMAGE), model(IMAGE)).min() > 0.99


def with_torchao(model):
    quantization = pytest.importorskip("torchao.quantization")
    quantization.quantize_(model := copy.deepcopy(model), quantization.Int8WeightOnlyConfig())
    assert type(model[2].weight) is not nn.Parameter
    return model


def with_quantize_dynamic(model):
    model = torch.ao.quantization.quantize_dynamic(model, {nn.Linear})
    assert model[2].weight().is_quantized
    return model


@pytest.mark.parametrize("quantize", [with_torchao, with_quantize_dynamic])
def test_layer_quantizers_take_the_plain_and_the_optimized_model(quantize):
    result = normfuse.optimize(model := classifier(), IMAGE, verify=False)
    plain = quantize(result.plain())
    assert not calls(plain, IMAGE)["aten::batch_norm"]
    assert torch.cosine_similarity(plain(IMAGE), model(IMAGE)).min() > 0.99
    live = quantize(result.model)
    assert_agree(live, quantize(model), IMAGE)
    assert calls(live, IMAGE)["aten::batch_norm"] == 1


@pytest.fixture(scope="module")
def bert(tmp_path_factory):
    transformers = pytest.importorskip("transformers")
    folder = tmp_path_factory.mktemp("bert")
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    model = transformers.BertForSequenceClassification(transformers.BertConfig(vocab_size=8, **sizes))
    randomized(model).save_pretrained(folder)
    transformers.BertTokenizer(vocab={word: i for i, word in enumerate(WORDS)}).save_pretrained(folder)
    return str(folder)


def test_a_transformers_pipeline_runs_optimized(bert):
    transformers = pytest.importorskip("transformers")
    stock = transformers.pipeline("text-classification", bert, device="cpu")
    result = normfuse.optimize(stock.model, stock.tokenizer("one two", return_tensors="pt"), verify=False)
    ours = transformers.pipeline("text-classification", result.model, tokenizer=stock.tokenizer, device="cpu")
    (found,), (expected,) = ours("three two one"), stock("three two one")
    assert found == expected | {"score": pytest.approx(expected["score"])}
    assert always_optimized(result) == {""}
    assert not calls(ours, "three two one")["aten::layer_norm"]


def test_a_sentence_transformer_encodes_optimized(bert):
    model = pytest.importorskip("sentence_transformers").SentenceTransformer(bert, device="cpu").eval()
    result = normfuse.optimize(model, lambda model: model.encode(["one", "two three"]))
    assert result.report.verdict
    texts = ["three", "one two three one", "two"]
    torch.testing.assert_close(result.model.encode(texts), model.encode(texts))
    assert not calls(result.model.encode, texts)["aten::layer_norm"]


def test_a_diffusers_pipeline_runs_its_unet_and_its_decoder_optimized(tmp_path):
    diffusers = pytest.importorskip("diffusers")
    sizes = {"block_out_channels": (8,), "layers_per_block": 1, "norm_num_groups": 2}
    blocks = {"down_block_types": ("DownBlock2D",), "up_block_types": ("UpBlock2D",)}
    unet = diffusers.UNet2DModel(4, in_channels=3, mid_block_type=None, **blocks, **sizes)
    vae = diffusers.VQModel(mid_block_add_attention=False, **sizes)
    stock = diffusers.LDMPipeline(randomized(vae), randomized(unet), diffusers.DDIMScheduler())

    def images(pipeline):
        return pipeline(num_inference_steps=2, generator=torch.Generator(), output_type="np").images

    def pipeline_with(**parts):
        return diffusers.LDMPipeline(**stock.components | parts)

    results = {
        name: normfuse.optimize(part, lambda m, name=name: images(pipeline_with(**{name: m})), verify=False)
        for name, part in (("unet", unet), ("vqvae", vae))
    }
    ours = pipeline_with(**{name: result.model for name, result in results.items()})
    torch.testing.assert_close(images(ours), images(stock), rtol=1e-4, atol=1e-4)
    assert [always_optimized(result) for result in results.values()] == [{""}, {"decoder"}]
    assert not calls(images, ours)["aten::group_norm"]
    ours.save_pretrained(tmp_path)
    assert (images(diffusers.LDMPipeline.from_pretrained(tmp_path)) == images(stock)).all()
