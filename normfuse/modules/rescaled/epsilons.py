"""The epsilons that a module holds as attributes, and the fields of a config that they come from."""

import copy
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import nn

from normfuse.modules.notes import within
from normfuse.modules.plain.checkpoints import built_from

# Numbers that differ by this share are the same in float32, and can still be told apart as Python floats.
_TAG = 2.0**-40


def find(model: nn.Module) -> dict[str, float]:
    """A model's epsilons by path, such as "norm.eps" or "config.rms_norm_eps".

    A shared config counts once.
    """
    found: dict[str, float] = {}
    seen: set[int] = set()

    def visit(prefix: str, holder: Any) -> None:
        seen.add(id(holder))
        for name, value in (holder if isinstance(holder, Mapping) else vars(holder)).items():
            if isinstance(holder, nn.RMSNorm) and name == "eps" and value is None:
                value = torch.finfo(torch.float32).eps
            if "eps" in name.lower().replace("steps", "") and isinstance(value, float) and 0 < value < 1:
                found[prefix + name] = value
            elif (
                hasattr(value, "to_json_string")
                and not isinstance(value, nn.Module)
                and id(value) not in seen
            ):
                visit(f"{prefix}{name}.", value)

    for path, layer in model.named_modules():
        prefix = f"{path}." if path else ""
        visit(prefix, layer)
        if hasattr(layer, "register_to_config"):  # Diffusers keeps a dict, behind a property.
            visit(f"{prefix}config.", layer.config)
    return found


def assign(model: nn.Module, path: str, value: Any) -> None:
    *steps, name = path.split(".")
    holder: Any = model
    for step in steps:
        owner, holder = holder, getattr(holder, step)
    if isinstance(holder, Mapping):
        owner.register_to_config(**{name: value})
    else:
        setattr(holder, name, value)


def tag(model: nn.Module) -> dict[float, str]:
    """Nudge each epsilon to a unique number that identifies it wherever it is used.

    Returns paths by number.
    """
    tags = {value * (1 + count * _TAG): path for count, (path, value) in enumerate(find(model).items(), 1)}
    for number, path in tags.items():
        assign(model, path, number)
    return tags


def checkpoints_in(model: nn.Module) -> list[str]:
    """The names of the outermost modules that save themselves as a config and weights."""
    names: list[str] = []
    for name, layer in model.named_modules():
        is_saved = hasattr(layer, "save_pretrained") and hasattr(layer, "config")
        if is_saved and not any(within(name, outer) for outer in names):
            names.append(name)
    return names


def configured(tagged: nn.Module, tags: Mapping[float, str], part: str) -> Iterator[tuple[str, str]]:
    """Yield the path of each epsilon in `part` that comes from its config, with the path of that field.

    They are found by building the part's class from the tagged config.
    """
    layer: Any = tagged.get_submodule(part)
    config = copy.deepcopy(layer.config)
    if isinstance(config, Mapping):  # Diffusers would not pass on a field that was left at its default.
        config = {name: value for name, value in config.items() if name != "_use_default_values"}
    if (built := built_from(layer, config)) is None:
        return
    prefix, present = f"{part}." if part else "", find(tagged)
    for path, number in find(built).items():
        if number in tags and abs(present.get(prefix + path, 0) / number - 1) < 1e-6:
            yield prefix + path, tags[number]
