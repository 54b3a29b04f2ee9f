"""Makes `save_pretrained` refuse a model whose layers `from_pretrained` would not rebuild from its config."""

import copy
from collections.abc import Sequence
from typing import Any, NoReturn

import torch
from torch import nn

from normfuse.errors import NormfuseError
from normfuse.modules.notes import within
from normfuse.support import threads

_REFUSAL = (
    "from_pretrained would rebuild the layers that plain() has changed, and load another function, "
    "so call save_pretrained on result.model, or save the plain model with torch.save."
)


class _NoCheckpoint:
    """Stands in for `save_pretrained`. A pickle, which must not need normfuse, keeps only its message."""

    def __init__(self, message: str) -> None:
        self._message = message

    def __call__(self, *_: Any, **__: Any) -> NoReturn:
        raise NormfuseError(self._message)

    def __deepcopy__(self, memo: dict[int, Any]) -> "_NoCheckpoint":
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        return str, (self._message,)


def refuse_unfit(model: nn.Module, changed: Sequence[str]) -> None:
    """Makes `save_pretrained` raise in each part of `model` that would not load with the `changed` layers."""
    for name, module in model.named_modules():
        is_changed = hasattr(module, "save_pretrained") and any(within(each, name) for each in changed)
        if is_changed and not _is_as_configured(module):
            vars(module)["save_pretrained"] = _NoCheckpoint(_REFUSAL)


def refuse_saving(model: nn.Module, message: str) -> None:
    """Makes `save_pretrained` raise in every part of `model`."""
    for module in model.modules():
        if hasattr(module, "save_pretrained"):
            vars(module)["save_pretrained"] = _NoCheckpoint(message)


def built_from(module: Any, config: Any) -> nn.Module | None:
    """What the module's class makes of a config, without weights. None if it is not built that way."""
    try:
        with torch.device("meta"), threads.silenced():
            return getattr(type(module), "from_config", type(module))(config)
    except Exception:  # The class is the user's, and may be built in any other way.
        return None


def _is_as_configured(module: Any) -> bool:
    """True if a module's config builds the same layers, as a vocoder's does without its weight norm."""
    built = built_from(module, copy.deepcopy(getattr(module, "config", None)))
    return built is not None and _layout(built) == _layout(module)


def _layout(module: nn.Module) -> tuple[dict[str, type], set[str]]:
    return {name: type(layer) for name, layer in module.named_modules()}, set(module.state_dict())
