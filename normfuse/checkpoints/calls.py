"""The calls that a checkpoint's model is measured and checked on: the user's inputs, or generated ones."""

import inspect
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from normfuse import torch_internals
from normfuse.errors import NormfuseError
from normfuse.frontends.torch import trees
from normfuse.frontends.torch.accepting import as_call
from normfuse.modules.rescaled.stand_ins import Use
from normfuse.options import Options
from normfuse.verification.inputs.samples import each_example
from normfuse.verification.running.runner import with_texts_encoded

_SHORT, _LONG = 8, 128
_COMMON_TOKENS = 512
"""Most tokenizers give their lowest ids to punctuation and frequent words."""
_LARGEST_SIDE = 256


@dataclass(frozen=True)
class CheckpointCalls:
    checked: dict[str, Use]
    """By what to call them."""
    probes: list[Use]
    """These only look for higher peaks."""
    are_generated: bool


def calls_for(model: Any, example: Any, samples: Any, options: Options, seed: int = 0) -> CheckpointCalls:
    example, samples = with_texts_encoded(example, samples, [model], options.tokenizer)
    given = {
        origin: each if callable(each) else partial(_call, each)
        for origin, each in _numbered(each_example(example, samples))
    }
    if options.gates.only_inputs and not given:
        raise NormfuseError("--only-inputs judges on your own inputs, so give some with --inputs.")
    random = np.random.default_rng(seed)
    tokens = (
        [] if options.gates.only_inputs else [partial(_call, each) for each in _token_inputs(model, random)]
    )
    if given:
        return CheckpointCalls(given, list(tokens), False)
    generated = tokens or [partial(_call, _float_inputs(model, options, random))]
    return CheckpointCalls({f"generated input {n}": use for n, use in enumerate(generated, 1)}, [], True)


def _numbered(examples: Iterator[tuple[str, Any]]) -> Iterator[tuple[str, Any]]:
    """Files in two folders may have one name."""
    seen: set[str] = set()
    for number, (origin, inputs) in enumerate(examples, 1):
        yield f"{origin} (input {number})" if origin in seen else origin, inputs
        seen.add(origin)


def _call(inputs: Any, model: Any) -> Any:
    """As a pipeline calls it: data has the model's type, and timesteps stay float32."""
    dtype = next(model.parameters()).dtype

    def typed(x: Tensor) -> Tensor:
        return x.to(dtype if x.dim() > 1 else torch.float32) if x.is_floating_point() else x

    args, kwargs = torch_internals.pytree.tree_map_only(Tensor, typed, trees.clone(as_call(inputs)))
    if _is_autoencoder(model) and len(given := [*args, *kwargs.values()]) == 1:
        return _there_and_back(model, given[0])
    if "use_cache" in inspect.signature(model.forward).parameters:
        kwargs.setdefault("use_cache", False)  # A cache is the model's own, and may hold scaled values.
    return model(*args, **kwargs)


def _is_autoencoder(model: Any) -> bool:
    return all(hasattr(model, name) for name in ("encode", "decode", "register_to_config"))


def _there_and_back(model: Any, x: Tensor) -> dict[str, Tensor]:
    """Users call each half on its own, so both the latent and the image have to keep their scale."""

    def encode(image: Tensor) -> Tensor:
        latent = model.encode(image)[0]
        return latent if isinstance(latent, Tensor) else latent.mode()

    if x.dim() > 1 and x.shape[1] == model.config.get("latent_channels") != model.config.get("in_channels"):
        return {"sample": (image := model.decode(x)[0]), "latent_sample": encode(image)}
    return {"sample": model.decode(latent := encode(x))[0], "latent_sample": latent}


def _token_inputs(model: Any, random: np.random.Generator) -> Iterator[dict[str, np.ndarray]]:
    """A stream peaks at the first token, at special ones and at delimiters, which random ids rarely hold."""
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


def _float_inputs(model: Any, options: Options, random: np.random.Generator) -> Any:
    """Noise in the given shapes, or else one image."""
    config, shapes = model.config, options.shapes
    if not shapes and _is_autoencoder(model) and isinstance(side := config.get("sample_size"), int):
        shapes = {"sample": (1, config.get("in_channels", 3), *[min(side, _LARGEST_SIDE)] * 2)}
    if not shapes and getattr(model, "main_input_name", None) == "pixel_values":
        sides = np.broadcast_to(getattr(config, "image_size", 224), 2)
        shapes = {"pixel_values": (1, getattr(config, "num_channels", 3), *sides)}
    if not shapes:
        raise NormfuseError(f"No input can be made for a {type(model).__name__}, so give some with --inputs.")
    return {name: random.uniform(-1, 1, shape).astype(np.float32) for name, shape in shapes.items()}
