"""Real architectures with random weights and statistics, and their default ONNX exports.

Nothing is downloaded. Every build of a model gives the same weights.
"""

import os
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np
import torch
from torch import nn

from benchmarks import nets
from normfuse.support.atomic import all_or_nothing

CACHE = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "normfuse-benchmarks"

Built = tuple[nn.Module, tuple[torch.Tensor, ...]]


@dataclass(frozen=True)
class Architecture:
    family: str
    build: Callable[[], Built] | None
    """None for a model that exists only as ONNX."""
    write: Callable[[Path], dict[str, np.ndarray]] | None = None
    """Writes such a model, and gives inputs for it."""


class FirstOutput(nn.Module):
    """Positional tensors in and one tensor out, which every peer can take."""

    def __init__(self, model: nn.Module, *names: str) -> None:
        super().__init__()
        self.model, self.names = model, names

    def forward(self, *inputs: torch.Tensor) -> torch.Tensor:
        return self.model(**dict(zip(self.names, inputs, strict=True)))[0]


def _timm(name: str) -> Built:
    import timm

    model = timm.create_model(name)
    return model, (torch.randn(1, 3, 224, 224),)


def _torchvision(name: str) -> Built:
    import torchvision

    return torchvision.models.get_model(name), (torch.randn(1, 3, 224, 224),)


def _text(class_name: str, **settings: object) -> Built:
    import transformers

    model_class = getattr(transformers, class_name)
    model = model_class(model_class.config_class(vocab_size=8000, use_cache=False, **settings))
    tokens = torch.randint(8000, (1, 128))
    return FirstOutput(model, "input_ids", "attention_mask"), (tokens, torch.ones_like(tokens))


def _wav2vec2() -> Built:
    from transformers import Wav2Vec2Config, Wav2Vec2Model

    model = Wav2Vec2Model(Wav2Vec2Config(num_hidden_layers=4))
    return FirstOutput(model, "input_values"), (torch.randn(1, 16000),)


def _hifigan() -> Built:
    from transformers import SpeechT5HifiGan, SpeechT5HifiGanConfig

    model = SpeechT5HifiGan(SpeechT5HifiGanConfig(upsample_initial_channel=128, initializer_range=0.05))
    model.apply_weight_norm()
    return model, (torch.randn(1, 32, 80),)


def _unet() -> Built:
    from diffusers import UNet2DModel

    model = UNet2DModel(
        block_out_channels=(64, 128, 128),
        layers_per_block=1,
        down_block_types=("DownBlock2D", "DownBlock2D", "AttnDownBlock2D"),
        up_block_types=("AttnUpBlock2D", "UpBlock2D", "UpBlock2D"),
    )
    return FirstOutput(model, "sample", "timestep"), (torch.randn(1, 3, 32, 32), torch.tensor([10]))


def _vae_decoder() -> Built:
    from diffusers.models.autoencoders.vae import Decoder

    blocks = ("UpDecoderBlock2D",) * 3
    return Decoder(4, 3, blocks, (32, 64, 128), layers_per_block=1), (torch.randn(1, 4, 32, 32),)


def _dit() -> Built:
    from diffusers import DiTTransformer2DModel

    model = DiTTransformer2DModel(num_attention_heads=6, attention_head_dim=64, num_layers=6)
    inputs = (torch.randn(1, 4, 32, 32), torch.tensor([10]), torch.tensor([3]))
    return FirstOutput(model, "hidden_states", "timestep", "class_labels"), inputs


def _net(build: Callable[[], nn.Module], *shape: int) -> Built:
    return build(), (torch.randn(shape),)


def _dcgan() -> Built:
    layers: list[nn.Module] = []
    for source, width in ((100, 512), (512, 256), (256, 128), (128, 64)):
        stride, padding = (2, 1) if layers else (1, 0)
        layers += [nn.ConvTranspose2d(source, width, 4, stride, padding, bias=False)]
        layers += [nn.BatchNorm2d(width), nn.ReLU()]
    layers += [nn.ConvTranspose2d(64, 3, 4, 2, 1, bias=False), nn.Tanh()]
    return nn.Sequential(*layers), (torch.randn(4, 100, 1, 1),)


def _scaler_mlp(path: Path) -> dict[str, np.ndarray]:
    from skl2onnx import to_onnx
    from sklearn.datasets import load_digits
    from sklearn.neural_network import MLPClassifier
    from sklearn.pipeline import make_pipeline
    from sklearn.preprocessing import StandardScaler

    digits, labels = load_digits(return_X_y=True)
    pipeline = make_pipeline(StandardScaler(), MLPClassifier(random_state=0)).fit(digits, labels)
    model = to_onnx(pipeline, digits[:1].astype(np.float32), options={"zipmap": False})
    path.write_bytes(model.SerializeToString())
    return {"X": np.random.default_rng(0).uniform(0, 16, (256, 64)).astype(np.float32)}


def _minilm_int8(path: Path) -> dict[str, np.ndarray]:
    from onnxruntime.quantization import quantize_dynamic

    model, inputs = module("minilm")
    proto = torch.onnx.export(model, inputs, verbose=False).model_proto
    del proto.graph.value_info[:]  # The quantizer transposes weights, and would trip over their old shapes.
    names = [value.name for value in proto.graph.input]
    quantize_dynamic(proto, path)
    return {name: x.numpy() for name, x in zip(names, inputs, strict=True)}


_MINILM = {"hidden_size": 384, "num_hidden_layers": 6, "num_attention_heads": 12, "intermediate_size": 1536}
_SMOL_LM = {"hidden_size": 576, "num_attention_heads": 9, "num_key_value_heads": 3, "intermediate_size": 1536}

ZOO = {
    "resnet18": Architecture("CNN", partial(_torchvision, "resnet18")),
    "mobilenet_v2": Architecture("CNN", partial(_torchvision, "mobilenet_v2")),
    "shufflenet_v2_x1_0": Architecture("CNN", partial(_torchvision, "shufflenet_v2_x1_0")),
    "densenet121": Architecture("CNN", partial(_torchvision, "densenet121")),
    "resnetv2_50": Architecture("CNN", partial(_timm, "resnetv2_50")),
    "resnetv2_50x1_bit": Architecture("CNN", partial(_timm, "resnetv2_50x1_bit")),
    "convnext_atto": Architecture("CNN", partial(_timm, "convnext_atto")),
    "mobileone_s0": Architecture("re-parameterizable", partial(_timm, "mobileone_s0")),
    "repvgg_a0": Architecture("re-parameterizable", partial(_timm, "repvgg_a0")),
    "levit_128s": Architecture("vision transformer", partial(_timm, "levit_128s")),
    "deit_tiny": Architecture("vision transformer", partial(_timm, "deit_tiny_patch16_224")),
    "poolformer_s12": Architecture("vision transformer", partial(_timm, "poolformer_s12")),
    "minilm": Architecture("text", partial(_text, "BertModel", **_MINILM)),
    "distilgpt2": Architecture(
        "text", partial(_text, "GPT2Model", n_layer=6, bos_token_id=0, eos_token_id=0)
    ),
    "t5_small_encoder": Architecture("text", partial(_text, "T5EncoderModel", attn_implementation="eager")),
    "llama": Architecture("text", partial(_text, "LlamaModel", num_hidden_layers=6, **_SMOL_LM)),
    "unet2d": Architecture("diffusion", _unet),
    "wav2vec2": Architecture("speech", _wav2vec2),
    "hifigan": Architecture("speech, GAN", _hifigan),
    "dcgan": Architecture("GAN", _dcgan),
    "scaler_mlp": Architecture("scikit-learn", None, _scaler_mlp),
    "resnet50_gn": Architecture("CNN", partial(_timm, "resnet50_gn")),
    "convnextv2_atto": Architecture("CNN", partial(_timm, "convnextv2_atto")),
    "conv_tasnet": Architecture("speech separation", partial(_net, nets.ConvTasNet, 1, 1, 16000)),
    "vae_decoder": Architecture("diffusion", _vae_decoder),
    "dit": Architecture("diffusion", _dit),
    "segmentation": Architecture("instance norm", partial(_net, nets.SegmentationNet, 1, 1, 256, 256)),
    "style_transfer": Architecture("instance norm", partial(_net, nets.StyleTransferNet, 1, 3, 192, 192)),
    "qwen3": Architecture("text", partial(_text, "Qwen3Model", num_hidden_layers=6, head_dim=64, **_SMOL_LM)),
    "gemma3": Architecture(
        "text", partial(_text, "Gemma3TextModel", num_hidden_layers=6, head_dim=64, **_SMOL_LM)
    ),
    "minilm_int8": Architecture("text, int8", None, _minilm_int8),
}


def module(name: str) -> Built:
    """The model in eval mode, and example inputs."""
    build = ZOO[name].build
    if build is None:
        raise ValueError(f"{name} exists only as ONNX")
    torch.manual_seed(0)
    model, inputs = build()
    _randomize_norms(model.eval(), inputs)
    return model, inputs


@torch.no_grad()
def _randomize_norms(model: nn.Module, inputs: tuple[torch.Tensor, ...]) -> None:
    """At their defaults, norms do nothing and exporters delete them."""
    for name, parameter in model.named_parameters():
        if parameter.ndim == 1 and name.endswith("bias"):
            parameter.normal_(0, 0.1)
        elif parameter.ndim == 1:
            parameter.uniform_(0.5, 1.0)

    def match_scale(norm: nn.Module, arguments: tuple[torch.Tensor, ...]) -> None:
        """Statistics of the size of what arrives keep a deep model's values from dying out or overflowing."""
        power = arguments[0].square().mean()
        norm.running_mean.normal_(0, 0.2).mul_(power.sqrt())
        norm.running_var.uniform_(0.5, 1.5).mul_(power)

    norms = [layer for layer in model.modules() if getattr(layer, "running_var", None) is not None]
    hooks = [norm.register_forward_pre_hook(match_scale) for norm in norms]
    model(*inputs)
    for hook in hooks:
        hook.remove()


def onnx_export(name: str) -> tuple[Path, dict[str, np.ndarray]]:
    """The path of the model's default export, made once, and inputs for it."""
    path = CACHE / "exports" / name / "model.onnx"
    if not path.exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        with all_or_nothing(path) as staged:
            np.savez(staged.with_name("inputs.npz"), **_export(name, staged))
    return path, dict(np.load(path.with_name("inputs.npz")))


def _export(name: str, path: Path) -> dict[str, np.ndarray]:
    if write := ZOO[name].write:
        return write(path)
    model, inputs = module(name)
    program = torch.onnx.export(model, inputs, path, verbose=False)
    return {value.name: x.numpy() for value, x in zip(program.model.graph.inputs, inputs, strict=True)}
