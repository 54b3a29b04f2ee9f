"""Telling the hooks that change values from those that only watch."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn

from normfuse.frontends.torch import trees

Hook = tuple[str, int]
"""The module's name, and the hook's key in its tables. Copies of a module keep the keys."""


@contextmanager
def observed(model: nn.Module) -> Iterator[set[Hook]]:
    """All the model's forward hooks. As the model runs, those that change something leave the set."""
    tables = [(n, t) for n, m in model.named_modules() for t in (m._forward_pre_hooks, m._forward_hooks)]
    hooks = [(name, table, key, hook) for name, table in tables for key, hook in table.items()]
    watchers = {(name, key) for name, _, key, _ in hooks}
    for name, table, key, hook in hooks:
        table[key] = _observed(hook, (name, key), watchers)
    yield watchers
    for _, table, key, hook in hooks:
        if key in table:
            table[key] = hook


def _observed(hook: Callable[..., Any], key: Hook, watchers: set[Hook]) -> Callable[..., Any]:
    def call(module: nn.Module, *values: Any) -> Any:
        before = _state(module, values)
        result = hook(module, *values)
        if (result is not None and result is not values[-1]) or _state(module, values) != before:
            watchers.discard(key)
        return result

    return call


def _state(module: nn.Module, values: tuple[Any, ...]) -> tuple[Any, ...]:
    visible = (values, vars(module))
    tensors = [item for item in trees.items(visible) if isinstance(item, torch.Tensor)]
    return trees.snapshot(visible), [tensor._version for tensor in tensors if not tensor.is_inference()]


def remove(model: nn.Module, hooks: set[Hook]) -> None:
    for name, key in hooks:
        module = model.get_submodule(name)
        module._forward_pre_hooks.pop(key, None)
        module._forward_hooks.pop(key, None)


def remove_backward_hooks(model: nn.Module) -> None:
    for module in model.modules():
        module._backward_hooks.clear()
        module._backward_pre_hooks.clear()


def silenced(model: nn.Module, watchers: set[Hook]) -> list[str]:
    """The names of the modules with a hook that leaves no trace in a graph."""
    watched = {name for name, _ in watchers}
    return [n for n, m in model.named_modules() if n in watched or m._backward_hooks or m._backward_pre_hooks]
