"""Trained transformers as ONNX files, with real inputs to choose on and others to be judged on.

The weights come from the Hugging Face hub, the text with Python and the photographs with scikit-learn.
The speech is that of Debian's `pocketsphinx-testdata`, or the 16 kHz WAV files under $SPEECH.
"""

import os
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from pydoc_data.topics import topics

import numpy as np
from huggingface_hub import hf_hub_download

CACHE = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "normfuse-benchmarks" / "int8"
SPEECH = Path(os.environ.get("SPEECH", "/usr/share/pocketsphinx/test/data"))

Feeds = list[dict[str, np.ndarray]]


@dataclass(frozen=True)
class Case:
    path: Path
    given: Feeds
    unseen: Feeds
    is_language_model: bool


def _passages(repository: str, count: int = 16, length: int = 64) -> Feeds:
    """The first tokens of topics of Python's language reference, each as a batch of one."""
    from transformers import AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(repository)
    texts = (" ".join(topics[name].split()) for name in sorted(topics)[::3])
    encoded = (tokenizer(text, max_length=length, truncation=True)["input_ids"] for text in texts)
    rows = [np.array([ids]) for ids in encoded if len(ids) == length][:count]
    return [{"input_ids": ids, "attention_mask": np.ones_like(ids)} for ids in rows]


def _photographs(count: int = 12) -> Feeds:
    """Crops of one photograph, and then of another."""
    import torch
    from sklearn.datasets import load_sample_images
    from torchvision.transforms import v2

    torch.manual_seed(0)
    steps = v2.ToImage(), v2.RandomResizedCrop(224), v2.ToDtype(torch.float32, scale=True)
    crop = v2.Compose([*steps, v2.Normalize([0.485, 0.456, 0.406], [0.229, 0.224, 0.225])])
    photos = [photo.copy() for photo in load_sample_images().images for _ in range(count // 2)]
    return [{"pixel_values": crop(photo)[None].numpy()} for photo in photos]


def _speech(seconds: int) -> list[np.ndarray]:
    from scipy.io import wavfile

    sounds = [wavfile.read(path) for path in sorted(SPEECH.rglob("*.wav"))]
    if not (found := [sound[: rate * seconds] / 2**15 for rate, sound in sounds if rate == 16000]):
        raise SystemExit(f"There is no speech in {SPEECH}, so install pocketsphinx-testdata or set $SPEECH.")
    return [*found[::2], *found[1::2]]


def _export(model, feeds: Feeds, path: Path, output: str = "last_hidden_state") -> Feeds:
    """As Optimum exports: by tracing, with a free batch and a free length of text."""
    import torch

    from benchmarks.zoo import FirstOutput

    names = list(feeds[0])
    free = {name: {0: "batch", 1: "length"} if "input_ids" in names else {0: "batch"} for name in names}
    example = tuple(map(torch.from_numpy, feeds[0].values()))
    options = {"input_names": names, "output_names": [output], "dynamic_axes": free}
    torch.onnx.export(
        FirstOutput(model, *names).eval(), example, path, opset_version=17, dynamo=False, **options
    )
    return feeds


def _load(class_name: str, repository: str, **settings):
    import torch
    import transformers

    model_class = getattr(transformers, class_name)
    return model_class.from_pretrained(
        repository, dtype=torch.float32, attn_implementation="eager", **settings
    )


def _text(class_name: str, repository: str, path: Path) -> Feeds:
    if class_name == "AutoModelForCausalLM":
        return _export(_load(class_name, repository, use_cache=False), _passages(repository), path, "logits")
    return _export(_load(class_name, repository), _passages(repository), path)


def _vision(repository: str, path: Path) -> Feeds:
    return _export(_load("AutoModel", repository), _photographs(), path)


def _whisper_encoder(repository: str, path: Path, seconds: int = 6) -> Feeds:
    """With its table of positions cut to a few seconds, which is how long the recordings are."""
    from torch import nn
    from transformers import WhisperFeatureExtractor

    encoder = _load("WhisperModel", repository).encoder
    encoder.config.max_source_positions = positions = 50 * seconds
    encoder.embed_positions = nn.Embedding.from_pretrained(encoder.embed_positions.weight[:positions].clone())
    features = WhisperFeatureExtractor.from_pretrained(repository)(_speech(seconds), sampling_rate=16000)
    feeds = [{"input_features": each[None, :, : 2 * positions].copy()} for each in features.input_features]
    return _export(encoder, feeds, path)


def _published(repository: str, path: Path) -> Feeds:
    path.write_bytes(Path(hf_hub_download(repository, "onnx/model.onnx")).read_bytes())
    return [feed | {"token_type_ids": np.zeros_like(feed["input_ids"])} for feed in _passages(repository)]


_language_model = partial(_text, "AutoModelForCausalLM")

TUNED_ON: dict[str, partial[Feeds]] = {
    "distilgpt2": partial(_language_model, "distilbert/distilgpt2"),
    "SmolLM2-135M": partial(_language_model, "HuggingFaceTB/SmolLM2-135M-Instruct"),
    "whisper-tiny": partial(_whisper_encoder, "openai/whisper-tiny"),
    "dinov2-small": partial(_vision, "facebook/dinov2-small"),
    "MiniLM": partial(_published, "Xenova/all-MiniLM-L6-v2"),
}
HELD_OUT: dict[str, partial[Feeds]] = {
    "pythia-70m": partial(_language_model, "EleutherAI/pythia-70m"),
    "flan-t5-small": partial(_text, "T5EncoderModel", "google/flan-t5-small"),
    "whisper-base": partial(_whisper_encoder, "openai/whisper-base"),
    "e5-small-v2": partial(_text, "AutoModel", "intfloat/e5-small-v2"),
    "distilbert": partial(_text, "AutoModel", "distilbert/distilbert-base-uncased"),
}
"""No constant of the rewrites or of the search was chosen on these."""
MODELS = TUNED_ON | HELD_OUT


def case(name: str) -> Case:
    """The model is exported once. The first half of its inputs is given to the tools, and the rest is not."""
    path, inputs = CACHE / name / "model.onnx", CACHE / name / "inputs.npz"
    if not inputs.exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        feeds = MODELS[name](path)
        np.savez(inputs, **{key: np.stack([feed[key] for feed in feeds]) for key in feeds[0]})
    stacked = dict(np.load(inputs))
    feeds = [dict(zip(stacked, arrays, strict=True)) for arrays in zip(*stacked.values(), strict=True)]
    half, is_language_model = len(feeds) // 2, "AutoModelForCausalLM" in MODELS[name].args
    return Case(path, feeds[:half], feeds[half:], is_language_model)
