"""The models of benchmarks.float16, each with inputs to convert it on and one that it is evaluated on."""

import copy
import json
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import torch
from torch import nn

from benchmarks import verifier_models, zoo
from benchmarks.planted import plant
from benchmarks.verifier_models import Named
from benchmarks.zoo import FirstOutput
from normfuse.support.atomic import all_or_nothing

Arrays = dict[str, np.ndarray]
Inputs = tuple[torch.Tensor, ...]
TEXTS = (
    (
        "Translate to German: The old bridge was closed for repairs, so we took the ferry across the river.",
        "Die alte Brücke war wegen Reparaturen geschlossen, also nahmen wir die Fähre über den Fluss.",
    ),
    (
        "Answer and explain: why does ice float on water, although both are the same substance?",
        "Ice floats because its molecules form an open lattice, which is less dense than liquid water.",
    ),
    (
        "Summarize: The council met on Tuesday, argued for 3 hours about money, and agreed on a library.",
        "After a long debate, the members of the council decided that the town will get a library.",
    ),
    (
        "Write a review of a small restaurant by the sea, where the fish was fresh but the waiter was slow.",
        "The fish had been caught that morning, and it was worth the forty minutes that we had to wait.",
    ),
    (
        "What is 17 times 6? Think step by step, and then give the answer as a number on a line of its own.",
        "Ten times six is sixty, and seven times six is forty-two. Together that makes 102.",
    ),
    (
        "Is this review positive or negative? I wanted to like the film, but the plot made no sense at all.",
        "The review is negative, since the writer had hoped to enjoy the film and was let down by its plot.",
    ),
)


_SPOKEN = (
    "ðɪ ˈoʊld bɹˈɪdʒ wʌz klˈoʊzd.",  # noqa: RUF001
    "ˈaɪs flˈoʊts ɑːn wˈɔːɾɚ.",  # noqa: RUF001
    "ðə kˈaʊnsəl mˈɛt ɑːn tˈuːzdeɪ.",  # noqa: RUF001
    "wiː tˈʊk ðə fˈɛɹi hˈoʊm.",  # noqa: RUF001
)


@dataclass(frozen=True)
class Case:
    path: Path
    given: list[Arrays]
    unseen: Arrays
    has_tokens: bool = False
    load: Callable[[torch.dtype], nn.Module] | None = None
    """Loads the torch model in a type, as its own library does."""


def _exported(name: str, load: Callable, inputs: list[Inputs], *, has_tokens: bool = False) -> Case:
    """The last of the inputs is the unseen one."""
    if not (path := zoo.CACHE / f"float16_{name}.onnx").exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        with all_or_nothing(path) as staged:
            torch.onnx.export(load(torch.float32).eval(), inputs[-1], staged, opset_version=18, verbose=False)
    names = [value.name for value in onnx.load(path, load_external_data=False).graph.input]
    *given, unseen = (dict(zip(names, (x.numpy() for x in each), strict=True)) for each in inputs)
    return Case(path, given, unseen, has_tokens, load)


def _pretrained(kind: str, name: str, dtype: torch.dtype, **settings: object) -> nn.Module:
    import transformers

    return getattr(transformers, kind).from_pretrained(name, dtype=dtype, **settings)


def _tokens(name: str, texts: list[str], length: int) -> torch.Tensor:
    from transformers import AutoTokenizer

    rows = AutoTokenizer.from_pretrained(name)([" ".join([text] * 2) for text in texts]).input_ids
    return torch.tensor([row[:length] for row in rows])


def flan_t5(size: str) -> Case:
    name = f"google/flan-t5-{size}"

    def load(dtype: torch.dtype) -> nn.Module:
        model = _pretrained(
            "T5ForConditionalGeneration", name, dtype, use_cache=False, attn_implementation="eager"
        )
        return FirstOutput(model, "input_ids", "decoder_input_ids")

    prompts = _tokens(name, [prompt for prompt, _ in TEXTS], 24)
    prompts[:, -1] = 1  # The end token.
    answers = _tokens(name, [f"<pad>{answer}" for _, answer in TEXTS], 24)
    # All batches have one shape, and the first two repeat one text each.
    inputs = [(prompts[rows], answers[rows]) for rows in ([0] * 4, [1] * 4, [2, 3, 4, 5])]
    return _exported(f"flan_t5_{size}", load, inputs, has_tokens=True)


def language_model(title: str, name: str) -> Case:
    def load(dtype: torch.dtype) -> nn.Module:
        return FirstOutput(_pretrained("AutoModelForCausalLM", name, dtype, use_cache=False), "input_ids")

    tokens = _tokens(name, [" ".join(text) for text in TEXTS], 40)
    return _exported(title, load, [(each,) for each in tokens.split(2)], has_tokens=True)


def detr() -> Case:
    def load(dtype: torch.dtype) -> nn.Module:
        model = _pretrained("DetrForObjectDetection", "facebook/detr-resnet-50", dtype)
        return Named(model, ["pixel_values"], "logits", "pred_boxes")

    path, (given, unseen) = verifier_models.exported("DETR")
    return Case(path, [given], unseen, load=load)


def piper() -> Case:
    """With its noise turned off."""
    from huggingface_hub import hf_hub_download

    stem = "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx"
    path, settings = (Path(hf_hub_download("rhasspy/piper-voices", name)) for name in (stem, f"{stem}.json"))
    ids = json.loads(settings.read_text(encoding="utf-8"))["phoneme_id_map"]
    texts = (np.array([[ids[each][0] for each in "^_" + "_".join(text) + "_$"]]) for text in _SPOKEN)
    scales = np.array([0, 1, 0], np.float32)
    *given, unseen = ({"input": x, "input_lengths": np.array([x.size]), "scales": scales} for x in texts)
    return Case(path, given, unseen)


def kokoro() -> Case:
    """With a random voice."""
    from huggingface_hub import hf_hub_download

    name = "onnx-community/Kokoro-82M-v1.0-ONNX"
    path, tokenizer = (Path(hf_hub_download(name, file)) for file in ("onnx/model.onnx", "tokenizer.json"))
    ids = json.loads(tokenizer.read_text(encoding="utf-8"))["model"]["vocab"]
    style = np.random.default_rng(0).normal(0, 0.1, (1, 256)).astype(np.float32)
    texts = (np.array([[0, *(ids[each] for each in text[:12]), 0]]) for text in _SPOKEN[:2])
    given, unseen = ({"input_ids": x, "style": style, "speed": np.ones(1, np.float32)} for x in texts)
    return Case(path, [given], unseen)


def whisper_encoder() -> Case:
    """Whisper-tiny's, cut to 4 seconds, on what Piper speaks."""
    from transformers import WhisperFeatureExtractor

    name, positions, voice = "openai/whisper-tiny", 200, piper()

    def load(dtype: torch.dtype) -> nn.Module:
        encoder = _pretrained("WhisperModel", name, dtype).encoder
        encoder.config.max_source_positions = positions
        encoder.embed_positions = nn.Embedding.from_pretrained(encoder.embed_positions.weight[:positions])
        return FirstOutput(encoder, "input_features")

    session = onnxruntime.InferenceSession(voice.path.read_bytes())
    spoken = (session.run(None, each)[0].ravel() for each in (*voice.given, voice.unseen))
    sounds = [np.interp(np.arange(0, len(x), 22050 / 16000), np.arange(len(x)), x) for x in spoken]
    features = WhisperFeatureExtractor.from_pretrained(name)(sounds, sampling_rate=16000, return_tensors="pt")
    inputs = [(each[None, :, : 2 * positions].clone(),) for each in features.input_features]
    return Case(verifier_models.exported("whisper-tiny")[0], *_split(inputs, "input_features"), load=load)


def _split(inputs: list[Inputs], name: str) -> tuple[list[Arrays], Arrays]:
    *given, unseen = ({name: x.numpy()} for (x,) in inputs)
    return given, unseen


def from_zoo(name: str) -> Case:
    """With random weights, evaluated on a shuffle of its one input."""
    path, example = zoo.onnx_export(name)
    random = np.random.default_rng(0)
    return Case(path, [example], {key: random.permuted(array, axis=-1) for key, array in example.items()})


def planted(name: str, model: nn.Module, writers: list[nn.Module], draw: Callable[[], Inputs]) -> Case:
    plant(model, writers, *draw())
    return _exported(
        f"planted_{name}", lambda dtype: copy.deepcopy(model).to(dtype), [draw() for _ in range(3)]
    )


def gemma3() -> Case:
    from transformers import Gemma3ForCausalLM, Gemma3TextConfig

    sizes = {"hidden_size": 128, "intermediate_size": 512, "num_hidden_layers": 4, "head_dim": 32}
    model = Gemma3ForCausalLM(Gemma3TextConfig(vocab_size=2000, use_cache=False, **sizes))
    writers = [layer.post_feedforward_layernorm for layer in model.model.layers[1:]]
    return planted(
        "gemma3", FirstOutput(model, "input_ids"), writers, lambda: (torch.randint(2000, (2, 32)),)
    )


def vae_decoder() -> Case:
    from diffusers.models.autoencoders.vae import Decoder

    model = Decoder(4, 3, ("UpDecoderBlock2D",) * 2, (32, 64), layers_per_block=1)
    writers = [resnet.conv2 for block in model.up_blocks for resnet in block.resnets]
    return planted("vae_decoder", model, writers, lambda: (torch.randn(1, 4, 8, 8),))


def dit() -> Case:
    from diffusers import DiTTransformer2DModel

    model = DiTTransformer2DModel(num_attention_heads=4, attention_head_dim=32, num_layers=3, sample_size=16)
    return planted(
        "dit",
        FirstOutput(model, "hidden_states", "timestep", "class_labels"),
        [block.ff.net[2] for block in model.transformer_blocks],
        lambda: (torch.randn(2, 4, 16, 16), torch.randint(1000, (2,)), torch.randint(1000, (2,))),
    )


_IN_RANGE = (
    *("resnet18", "resnet50_gn", "convnextv2_atto", "segmentation", "style_transfer"),
    *("minilm", "qwen3", "gemma3", "conv_tasnet", "dit"),
)
CASES: dict[str, Callable[[], Case]] = {
    "flan_t5_small": partial(flan_t5, "small"),
    "flan_t5_base": partial(flan_t5, "base"),
    "smol_lm2": partial(language_model, "smol_lm2", "HuggingFaceTB/SmolLM2-135M-Instruct"),
    "pythia_70m": partial(language_model, "pythia_70m", "EleutherAI/pythia-70m"),
    "whisper_tiny_encoder": whisper_encoder,
    "detr": detr,
    "piper": piper,
    "kokoro": kokoro,
    "planted_gemma3": gemma3,
    "planted_vae_decoder": vae_decoder,
    "planted_dit": dit,
    **{name: partial(from_zoo, name) for name in _IN_RANGE},
}
