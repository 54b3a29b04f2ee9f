"""The layers that feed a batch norm, or are fed by one, in every call of every module that holds them."""

import inspect
from collections import Counter
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import nn

from normfuse import torch_internals
from normfuse.frontends.torch import probing
from normfuse.frontends.torch.copying import private_copy
from normfuse.modules.plain import source
from normfuse.modules.plain.uses import TooIntricate, Uses
from normfuse.modules.plain.wiring import LAYERS, Wiring, is_layer_or_norm


def wiring_of(model: nn.Module, use: Callable[[nn.Module], Any]) -> Wiring:
    """Finds which modules feed which. `use` runs the example, which shows calls from outside the model."""
    wiring, scratch = Wiring(), private_copy(model)
    names = {module: name for name, module in scratch.named_modules()}
    parents = Counter(module for _, module in scratch.named_modules(remove_duplicate=False))
    for module, name in names.items():
        if _hooks(module):
            wiring.observed[name] = f"{name} has a hook or a patched forward"
        elif parents[module] > 1:
            wiring.observed[name] = f"{name} is shared"
    _watch_example(scratch, use, wiring)
    if not any(is_layer_or_norm(each) and type(each) not in LAYERS for each in names):
        return wiring  # Nothing can be folded, and reading a large model's code takes long.
    intricate: dict[type, str] = {}  # By class, so that each of many equal blocks does not use up the bound.
    for owner in names:
        kind = type(owner)
        for name, method in () if is_layer_or_norm(owner) or kind in intricate else _methods(owner):
            try:
                Uses(wiring, names, owner, name).read(method)
            except TooIntricate:
                intricate[kind] = f"{kind.__name__}.{name} has too many loops and calls to follow"
                break
        if kind in intricate:
            wiring.exposed |= {names[module]: intricate[kind] for module in owner.modules()}
    return wiring


def _hooks(module: nn.Module) -> list[Any]:
    tables = torch_internals.forward_hooks(module), torch_internals.forward_pre_hooks(module)
    patched = [vars(module)["forward"]] if "forward" in vars(module) else []
    return [*patched, *(hook for table in tables for hook in table.values())]


def _methods(owner: nn.Module) -> Iterator[tuple[str, Any]]:
    """The methods and hooks that may run with `owner` as their first argument, each with its name."""
    children, seen = {name for name, _ in owner.named_children()}, {"__init__", "__setstate__"}
    yield "forward", type(owner).forward
    yield from (("forward", getattr(hook, "__func__", hook)) for hook in _hooks(owner))
    for kind in type(owner).__mro__:
        # A framework's base class has hundreds of methods, which were written for no model in particular.
        is_generic = (
            kind is not type(owner) and getattr(kind, "forward", nn.Module.forward) is nn.Module.forward
        )
        for name, member in () if kind.__module__.startswith("torch.") else vars(kind).items():
            method = member.fget if isinstance(member, property) else member
            if name != "forward" and name not in seen and inspect.isfunction(method):
                code = getattr(inspect.unwrap(method), "__code__", method.__code__)
                if not is_generic or children & source.names(code):
                    yield name, method
            seen.add(name)


def _watch_example(model: nn.Module, use: Callable[[nn.Module], Any], wiring: Wiring) -> None:
    def note(name: str, args: Any) -> None:
        wiring.counts[name] += 1
        wiring.ranks[name].update(arg.dim() for arg in args[:1] if isinstance(arg, torch.Tensor))

    hooks = [
        module.register_forward_pre_hook(lambda _, args, name=name: note(name, args))
        for name, module in model.named_modules()
        if is_layer_or_norm(module)
    ]
    with probing.untouched_generators(), torch.no_grad():
        use(model)
    for hook in hooks:
        hook.remove()
