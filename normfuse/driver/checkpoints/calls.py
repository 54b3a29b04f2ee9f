"""The calls that a checkpoint's model is measured and checked on: the user's inputs, or generated ones."""

import inspect
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from normfuse import torch_internals
from normfuse.driver.options import Options
from normfuse.errors import NormfuseError
from normfuse.frontends.torch import trees
from normfuse.frontends.torch.accepting import as_call
from normfuse.modules.rescaled.stand_ins import Use
from normfuse.support.trust import is_trusted
from normfuse.verification.inputs.samples import each_example
from normfuse.verification.running.runner import with_texts_encoded

_SHORT, _LONG = 8, 128
_COMMON_TOKENS = 512
"""How many of the lowest token ids count as common.

Most tokenizers put punctuation and frequent words there.
"""
_LARGEST_SIDE = 256


@dataclass(frozen=True)
class CheckpointCalls:
    checked: dict[str, Use]
    """The calls whose outputs are checked, by the name that messages use for each."""
    probes: list[Use]
    """Further calls that only look for higher peaks, and are not checked."""
    given: int
    """How many of the checked calls come from the user's inputs."""

    @property
    def has_generated(self) -> bool:
        return self.given < len(self.checked)


def calls_for(model: Any, example: Any, samples: Any, options: Options, seed: int = 0) -> CheckpointCalls:
    example, samples = with_texts_encoded(example, samples, [model], options.tokenizer)
    given, random = dict(_numbered(each_example(example, samples))), np.random.default_rng(seed)
    generated, probes = list[Any](), list[Any]()
    if options.gates.only_inputs and not given:
        raise NormfuseError("--only-inputs judges on your own inputs, so give some with --inputs.")
    if not options.gates.only_inputs:
        probes = list(_token_inputs(model, random))
        if not any(isinstance(each, Mapping) and "pixel_values" in each for each in given.values()):
            generated = list(_picture_inputs(model, random))
    if not given:
        generated, probes = [*probes, *generated] or [_float_inputs(model, options, random)], []
    checked = given | {f"generated input {number}": each for number, each in enumerate(generated, 1)}
    uses = {origin: each if callable(each) else partial(_call, each) for origin, each in checked.items()}
    return CheckpointCalls(uses, [partial(_call, each) for each in probes], len(given))


def _numbered(examples: Iterator[tuple[str, Any]]) -> Iterator[tuple[str, Any]]:
    """Make the examples' names unique by numbering repeats, since files in two folders may share a name."""
    seen: set[str] = set()
    for number, (origin, inputs) in enumerate(examples, 1):
        yield f"{origin} (input {number})" if origin in seen else origin, inputs
        seen.add(origin)


def _call(inputs: Any, model: Any) -> Any:
    """Call the model as a pipeline would: data has the model's type, and timesteps stay float32."""
    dtype = next(model.parameters()).dtype

    def typed(x: Tensor) -> Tensor:
        return x.to(dtype if x.dim() > 1 else torch.float32) if x.is_floating_point() else x

    args, kwargs = torch_internals.pytree.tree_map_only(Tensor, typed, trees.clone(as_call(inputs)))
    if _is_autoencoder(model) and len(given := [*args, *kwargs.values()]) == 1:
        return _there_and_back(model, given[0])
    if "use_cache" in inspect.signature(model.forward).parameters:
        kwargs.setdefault("use_cache", False)  # A cache is the model's own, and may hold scaled values.
    result = model(*args, **kwargs)
    if not (isinstance(result, Mapping) and "logits" in result):
        return result
    # Hidden states may be scaled too. Some models return a picture's features beside their logits.
    tensors = {name: each for name, each in result.items() if isinstance(each, Tensor)}
    return {name: each for name, each in tensors.items() if not name.endswith("hidden_states")}


def _is_autoencoder(model: Any) -> bool:
    return all(hasattr(model, name) for name in ("encode", "decode", "register_to_config"))


def _there_and_back(model: Any, x: Tensor) -> dict[str, Tensor]:
    """Run both halves of an autoencoder, and return the image and the latent.

    Users call each half on its own, so both have to keep their scale.
    """

    def encode(image: Tensor) -> Tensor:
        latent = model.encode(image)[0]
        return latent if isinstance(latent, Tensor) else latent.mode()

    if x.dim() > 1 and x.shape[1] == model.config.get("latent_channels") != model.config.get("in_channels"):
        return {"sample": (image := model.decode(x)[0]), "latent_sample": encode(image)}
    return {"sample": model.decode(latent := encode(x))[0], "latent_sample": latent}


def _token_inputs(model: Any, random: np.random.Generator) -> Iterator[dict[str, np.ndarray]]:
    """Generate token ids that are rich in first, special and delimiter tokens, where activations peak."""
    if getattr(model, "main_input_name", None) != "input_ids":
        return
    config, size = model.config.get_text_config(), len(model.get_input_embeddings().weight)
    named = (getattr(config, f"{kind}_token_id", None) for kind in ("bos", "eos", "pad", "decoder_start"))
    special = [int(each) for ids in named if ids is not None for each in np.ravel(ids) if 0 <= each < size]
    length = min(_LONG, getattr(config, "max_position_embeddings", None) or _LONG) // 2
    for shape, highest in (
        ((16, min(_SHORT, length)), min(_COMMON_TOKENS, size)),
        ((1, 2 * length - 2), size),
    ):
        ids = random.integers(highest, size=shape)
        if special:
            ids[::2, 0], ids[:, -1] = special[0], np.resize(special, len(ids))
        yield {"input_ids": ids} | ({"decoder_input_ids": ids} if model.config.is_encoder_decoder else {})


def _picture_inputs(model: Any, random: np.random.Generator) -> Iterator[dict[str, Tensor]]:
    """Generate a chat message with a picture for a multimodal model, since text skips its vision tower."""
    if not hasattr(model.config, "vision_config"):
        return
    from transformers import AutoProcessor

    picture = torch.from_numpy(random.integers(256, size=(3, 8, 8), dtype=np.uint8))
    picture = picture.repeat_interleave(_LARGEST_SIDE // 8, 1).repeat_interleave(_LARGEST_SIDE // 8, 2)
    message = {"role": "user", "content": [{"type": "image"}, {"type": "text", "text": "What is this?"}]}
    # Without a processor that takes a chat, those layers count as unused.
    with suppress(OSError, ValueError, TypeError, AttributeError, ImportError):
        processor = AutoProcessor.from_pretrained(model.name_or_path, trust_remote_code=is_trusted())
        text = processor.apply_chat_template([message], tokenize=False)
        yield dict(processor(text=text, images=picture, return_tensors="pt"))


def _float_inputs(model: Any, options: Options, random: np.random.Generator) -> Any:
    """Generate uniform noise in the shapes that the options give, or else in the shape of one image."""
    config, shapes = model.config, options.shapes
    if not shapes and _is_autoencoder(model) and isinstance(side := config.get("sample_size"), int):
        shapes = {"sample": (1, config.get("in_channels", 3), *[min(side, _LARGEST_SIDE)] * 2)}
    if not shapes and getattr(model, "main_input_name", None) == "pixel_values":
        sides = np.broadcast_to(getattr(config, "image_size", 224), 2)
        shapes = {"pixel_values": (1, getattr(config, "num_channels", 3), *sides)}
    if not shapes:
        raise NormfuseError(f"No input can be made for a {type(model).__name__}, so give some with --inputs.")
    return {name: random.uniform(-1, 1, shape).astype(np.float32) for name, shape in shapes.items()}
