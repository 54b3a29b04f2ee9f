"""Small models of transformers and diffusers with random weights, whose streams overflow float16."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import nn

PEAK = 1e6
WORDS = 256


@torch.no_grad()
def plant(model: nn.Module, writers: list[nn.Module], *args: Any, **kwargs: Any) -> nn.Module:
    """The layers that write to the stream are all made louder, until the loudest reaches 1e6."""
    peaks: list[float] = []
    hooks = [each.register_forward_hook(lambda *call: peaks.append(call[2].abs().max())) for each in writers]
    model.eval()(*args, **kwargs)
    for hook, writer in zip(hooks, writers, strict=True):
        hook.remove()
        for parameter in writer.parameters():
            # Gemma's norms multiply by 1 + weight.
            offset = float("Gemma" in type(writer).__name__)
            parameter.copy_((parameter + offset) * PEAK / max(peaks) - offset)
    return model


def _decoder(family: str, writer: str, layers: int, **changes: Any) -> nn.Module:
    import transformers

    kind = getattr(transformers, f"{family}ForCausalLM")
    sizes = {"vocab_size": WORDS, "hidden_size": 64, "intermediate_size": 128, "head_dim": 16}
    sizes |= {"num_attention_heads": 4, "num_key_value_heads": 2, "num_hidden_layers": layers}
    model = kind(kind.config_class(**sizes | changes))
    return plant(model, [each.get_submodule(writer) for each in model.model.layers[1:]], **draw(model))


def llama(layers: int = 2, **changes: Any) -> nn.Module:
    return _decoder("Llama", "mlp.down_proj", layers, **{"tie_word_embeddings": True} | changes)


def qwen3(layers: int = 2) -> nn.Module:
    return _decoder("Qwen3", "mlp.down_proj", layers)


def gemma3(layers: int = 2) -> nn.Module:
    return _decoder("Gemma3", "post_feedforward_layernorm", layers)


def t5(layers: int = 2) -> nn.Module:
    from transformers import T5Config, T5ForConditionalGeneration

    sizes = {"d_model": 64, "d_kv": 16, "d_ff": 128, "num_heads": 4, "num_layers": layers}
    config = T5Config(vocab_size=WORDS, feed_forward_proj="gated-gelu", decoder_start_token_id=0, **sizes)
    model = T5ForConditionalGeneration(config)
    blocks = [*model.encoder.block[1:], *model.decoder.block[1:]]
    return plant(model, [each.layer[-1].DenseReluDense.wo for each in blocks], **draw(model))


def vae(layers: int = 1) -> nn.Module:
    from diffusers import AutoencoderKL

    blocks = {"down_block_types": ("DownEncoderBlock2D",) * 2, "up_block_types": ("UpDecoderBlock2D",) * 2}
    sizes = {"block_out_channels": (16, 32), "norm_num_groups": 8, "sample_size": 16}
    model = AutoencoderKL(layers_per_block=layers, **blocks, **sizes)
    writers = [resnet.conv2 for block in model.decoder.up_blocks for resnet in block.resnets]
    return plant(model, writers, **draw(model))


MODELS: dict[str, Callable[..., nn.Module]] = {
    each.__name__: each for each in (gemma3, llama, qwen3, t5, vae)
}


def draw(model: Any, length: int = 16) -> dict[str, torch.Tensor]:
    """One random input, by name."""
    if hasattr(model, "decode"):
        return {"sample": torch.rand(1, 3, length, length) * 2 - 1}
    names = ["input_ids", *["decoder_input_ids"] * model.config.is_encoder_decoder]
    return {name: torch.randint(3, WORDS, (2, length)) for name in names}


def save(model: Any, folder: Path) -> Path:
    """A language model gets a tokenizer, which takes each byte as a token."""
    from tokenizers import Tokenizer, models

    model.save_pretrained(folder)
    if not hasattr(model, "decode"):
        vocabulary = {chr(number): number for number in range(WORDS)}
        Tokenizer(models.BPE(vocabulary, [])).save(str(folder / "tokenizer.json"))
    return folder
