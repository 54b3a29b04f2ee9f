"""Models for the float16 table of benchmarks.verifier, each exported once, with inputs of its own field."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.nn import functional

from benchmarks import zoo
from normfuse.support.atomic import all_or_nothing

Built = tuple[nn.Module, list[dict[str, torch.Tensor]]]
TEXTS = (
    "The old bridge was closed for repairs, so we took the ferry across the river and walked the last mile.",
    "Ice floats because its molecules form an open lattice, which is less dense than liquid water.",
    "The council met on Tuesday, argued for three hours about money, and agreed to build a library.",
    "I wanted to like the film, but the plot made no sense at all, and the ending came an hour too late.",
)


class Named(nn.Module):
    """A model of transformers or diffusers, with tensors in and the named fields out."""

    def __init__(self, model: nn.Module, inputs: list[str], *outputs: str) -> None:
        super().__init__()
        self.model, self.inputs, self.outputs = model, inputs, outputs

    def forward(self, *inputs: torch.Tensor) -> tuple[torch.Tensor, ...]:
        result = self.model(**dict(zip(self.inputs, inputs, strict=True)))
        return tuple(getattr(result, name) for name in self.outputs)


def _text(name: str, kind: str, output: str) -> Built:
    import transformers

    settings: Any = {"dtype": torch.float32, "attn_implementation": "eager", "use_cache": False}
    model = getattr(transformers, kind).from_pretrained(name, **settings)
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    encoded = (tokenizer(text, return_tensors="pt") for text in TEXTS)
    samples = [{key: each[key] for key in ("input_ids", "attention_mask")} for each in encoded]
    return Named(model, list(samples[0]), output), samples


def _photos(size: int) -> list[torch.Tensor]:
    """The two that come with scikit-learn, normalized as for ImageNet."""
    from sklearn.datasets import load_sample_images

    mean, deviation = torch.tensor([[0.485, 0.456, 0.406], [0.229, 0.224, 0.225]]).reshape(2, 3, 1, 1)
    photos = (torch.tensor(each).permute(2, 0, 1)[None] / 255 for each in load_sample_images().images)
    return [(functional.interpolate(each, (size, size), mode="area") - mean) / deviation for each in photos]


def _resnet() -> Built:
    import timm

    return timm.create_model("resnet18.a1_in1k", pretrained=True), [{"image": x} for x in _photos(160)]


def _detr() -> Built:
    from transformers import DetrForObjectDetection

    model = DetrForObjectDetection.from_pretrained("facebook/detr-resnet-50", attn_implementation="eager")
    return Named(model, ["pixel_values"], "logits", "pred_boxes"), [{"pixel_values": x} for x in _photos(256)]


def _whisper(seconds: int = 4) -> Built:
    """The encoder, cut to a few seconds, on sweeps with noise."""
    from transformers import WhisperFeatureExtractor, WhisperModel

    name = "openai/whisper-tiny"
    encoder = WhisperModel.from_pretrained(name, dtype=torch.float32, attn_implementation="eager").encoder
    encoder.config.max_source_positions = positions = 50 * seconds
    encoder.embed_positions = nn.Embedding.from_pretrained(encoder.embed_positions.weight[:positions].clone())
    time, random = np.arange(16000 * seconds) / 16000, np.random.default_rng(0)
    sounds = [
        np.sin(pitch * time * (1 + time)) / 4 + random.normal(0, 0.02, len(time)) for pitch in (700, 2500)
    ]
    features = WhisperFeatureExtractor.from_pretrained(name)(sounds, sampling_rate=16000, return_tensors="pt")
    samples = [{"input_features": each[None, :, : 2 * positions].clone()} for each in features.input_features]
    return Named(encoder, ["input_features"], "last_hidden_state"), samples


def _dit() -> Built:
    """With random weights."""
    model, (latent, *rest) = zoo.module("dit")
    return model, [
        dict(zip(model.names, (x, *rest), strict=True)) for x in (latent, torch.randn_like(latent))
    ]


MODELS: dict[str, Callable[[], Built]] = {
    "MiniLM": lambda: _text("sentence-transformers/all-MiniLM-L6-v2", "AutoModel", "last_hidden_state"),
    "pythia-70m": lambda: _text("EleutherAI/pythia-70m", "AutoModelForCausalLM", "logits"),
    "distilgpt2": lambda: _text("distilbert/distilgpt2", "AutoModelForCausalLM", "logits"),
    "resnet18": _resnet,
    "whisper-tiny": _whisper,
    "DETR": _detr,
    "DiT": _dit,
}


def exported(name: str) -> tuple[Path, list[dict[str, np.ndarray]]]:
    """The model's ONNX file and its samples. The batch is free, and so is the length of a text."""
    path = zoo.CACHE / "verifier" / name / "model.onnx"
    if not path.exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        model, samples = MODELS[name]()
        free = {0: "batch", 1: "length"} if "input_ids" in samples[0] else {0: "batch"}
        with all_or_nothing(path) as staged, torch.no_grad():
            for number, sample in enumerate(samples):
                np.savez(staged.with_name(f"{number}.npz"), **{k: v.numpy() for k, v in sample.items()})
            example = tuple(torch.cat([x, x]) for x in samples[0].values())
            shapes = (free,) * len(example)
            torch.onnx.export(
                model.eval(),
                example,
                staged,
                input_names=list(samples[0]),
                output_names=list(getattr(model, "outputs", ["logits" if name == "resnet18" else "sample"])),
                dynamic_shapes=shapes if name == "resnet18" else (shapes,),
                opset_version=18,
                verbose=False,
            )
    return path, [dict(np.load(file)) for file in sorted(path.parent.glob("*.npz"))]
