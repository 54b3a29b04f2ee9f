"""Real architectures as real exporters write them, verified. Those marked `hub` have trained weights."""

import warnings
from collections import Counter

import diffusers
import numpy as np
import onnx
import pytest
import timm
import torch
import torchvision
import transformers
from huggingface_hub import hf_hub_download
from torch import nn

import normfuse
from tests.passes.frontends import Net, export, randomized, run_onnx


def optimized(model, example=None, **options):
    result = normfuse.optimize(model, example, **options)
    assert result.report.verdict, result.report.verdict
    return result


def fates(result):
    return Counter((remark.kind, str(remark.outcome)) for remark in result.report.remarks)


def operators(proto):
    return Counter(node.op_type for node in proto.graph.node)


def default_export(model, example, **options):
    with warnings.catch_warnings(action="ignore"):
        return torch.onnx.export(model, example, verbose=False, **options).model_proto


@pytest.mark.hub
def test_resnet18_from_an_unoptimized_export():
    model = timm.create_model("resnet18.a1_in1k", pretrained=True).eval()
    result = optimized(default_export(model, (torch.randn(1, 3, 64, 64),), optimize=False))
    assert fates(result) == {("batch norm", "folded"): 20}
    assert not operators(result.model)["BatchNormalization"]


@pytest.mark.hub
def test_detr_loses_its_frozen_batch_norms():
    model = transformers.DetrForObjectDetection.from_pretrained("facebook/detr-resnet-50").eval()
    result = optimized(model, {"pixel_values": torch.randn(1, 3, 64, 64)}, target="portable")
    assert fates(result)["frozen batch norm", "folded"] == 53


@pytest.mark.hub
def test_t5_as_a_module_and_in_onnx():
    # torch's ONNX exporter fails on T5's other attention.
    settings = {"use_cache": False, "attn_implementation": "eager"}
    model = transformers.T5Model.from_pretrained("google-t5/t5-small", **settings).eval()
    example = {name: torch.randint(1000, (1, 6)) for name in ("input_ids", "decoder_input_ids")}
    assert fates(optimized(model, example))["RMS norm", "fused"] == 32

    positional = Net(lambda m, x, y: m.t5(input_ids=x, decoder_input_ids=y)[0], t5=model).eval()
    proto = default_export(positional, tuple(example.values()))
    assert all("opset=23" in r.detail for r in normfuse.inspect(proto).remarks if r.kind == "RMS norm")
    assert operators(optimized(proto, opset=23).model)["RMSNormalization"] == 32


@pytest.mark.hub
def test_minilm_keeps_its_epsilon():
    proto = optimized(hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx"), opset=17).model
    norms = [node for node in proto.graph.node if node.op_type == "LayerNormalization"]
    assert [onnx.helper.get_node_attr_value(node, "epsilon") for node in norms] == [np.float32(1e-12)] * 13

    for table in (tensor for tensor in proto.graph.initializer if tensor.name.endswith("embeddings.weight")):
        table.raw_data = bytes(len(table.raw_data))
    (hidden,) = run_onnx(proto, {value.name: np.ones((1, 4), np.int64) for value in proto.graph.input})
    assert np.isfinite(hidden).all()


@pytest.mark.hub
def test_a_piper_voice_with_its_noise_off_and_on():
    path = hf_hub_download("rhasspy/piper-voices", "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx")
    quiet = {
        "input": np.arange(10, 22)[None],
        "input_lengths": np.array([12]),
        "scales": np.array([0, 1, 0], np.float32),
    }
    result = optimized(path, quiet, opset=17)
    assert fates(result)["layer norm", "fused"] == operators(result.model)["LayerNormalization"] == 36

    verdict = normfuse.verify(path, result.model)
    assert verdict.status != "different" and "random" in verdict.cause + "".join(verdict.notes)


def test_convnext_from_the_legacy_exporter():
    model = randomized(torchvision.models.convnext_tiny(layer_scale=0.5))
    proto = export(model, (torch.randn(1, 3, 32, 32),), opset=13)
    result = optimized(proto, opset=17)
    assert fates(result)["layer norm", "fused"] == operators(result.model)["LayerNormalization"] == 23


def test_every_group_norm_of_a_unet():
    blocks = {
        "down_block_types": ("DownBlock2D", "AttnDownBlock2D"),
        "up_block_types": ("AttnUpBlock2D", "UpBlock2D"),
    }
    unet = diffusers.UNet2DModel(block_out_channels=(32, 32), layers_per_block=1, norm_num_groups=4, **blocks)
    model = randomized(Net(lambda m, x, t: m.unet(x, t).sample, unet=unet))
    count = sum(isinstance(layer, nn.GroupNorm) for layer in model.modules())
    example = torch.randn(1, 3, 8, 8), torch.tensor([10])
    for form in (model, default_export(model, example)):
        assert fates(optimized(form, example, target="cpu"))["group norm", "fused"] == count


def test_standardized_weights_are_baked():
    model = randomized(timm.models.ResNetV2(layers=[1, 1], channels=(128, 128), num_classes=10))
    convs = sum(type(layer).__name__ == "StdConv2d" for layer in model.modules())
    example = (torch.randn(1, 3, 32, 32),)
    assert fates(optimized(model, example))["weight standardization", "baked"] == convs

    # The exporter bakes the small weights itself.
    result = optimized(default_export(model, example))
    assert fates(result)["weight standardization", "baked"]
    stored = {tensor.name for tensor in result.model.graph.initializer}
    assert (
        sum(node.op_type == "Conv" and node.input[1] in stored for node in result.model.graph.node)
        == convs + 1
    )
