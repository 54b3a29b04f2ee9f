"""Finding the largest pieces of a module that a graph can stand for: the whole, or else its children."""

from collections import defaultdict
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import nn
from torch.export.graph_signature import InputKind
from torch.nn.utils import parametrize

from normfuse.frontends.torch import hooks, probing, trees
from normfuse.frontends.torch.copying import private_copy, sharing_copy
from normfuse.frontends.torch.interface import Call
from normfuse.frontends.torch.module import plain_attributes
from normfuse.frontends.torch.tracing import Trace, Untraceable, trace


@dataclass
class Division:
    model: nn.Module
    """A private copy, which shares its weights with the traces."""
    probe: probing.Probe
    traces: dict[str, Trace] = field(default_factory=dict)
    obstacles: dict[str, str] = field(default_factory=dict)
    """Why each of these modules is not a part."""


def divide(model: nn.Module, call: Call) -> Division:
    probe = probing.probe(model, call)
    division = Division(private_copy(model), probe)
    _try_to_trace(division, "", [call])
    level = _children(division, [""])
    while level:
        calls = _record_calls(division.model, level, call)
        division.obstacles |= {name: "the example does not call it" for name in level if name not in calls}
        for name in _reached_into(division, list(calls), call):
            division.obstacles[name] = "its parent uses more of it than its result"
        for name in (name for name in calls if name not in division.obstacles):
            _try_to_trace(division, name, calls[name])
        level = _children(division, level)
    return division


def within(name: str, ancestor: str) -> bool:
    return not ancestor or name == ancestor or name.startswith(f"{ancestor}.")


def _children(division: Division, parents: list[str]) -> list[str]:
    """Each module goes by its first name only, so one that has two parents is tried once."""
    failed = {parent for parent in parents if parent in division.obstacles}
    named = division.model.named_modules()
    return [
        name
        for name, module in named
        if name and name.rpartition(".")[0] in failed and _may_normalize(module)
    ]


def _may_normalize(module: nn.Module) -> bool:
    if isinstance(module, parametrize.ParametrizationList):
        return False
    is_stock_layer = type(module).__module__.startswith("torch.nn.") and not any(module.children())
    has_hooks = bool(module._forward_pre_hooks or module._forward_hooks)
    return not is_stock_layer or has_hooks or "Norm" in type(module).__name__


def _try_to_trace(division: Division, name: str, calls: list[Call]) -> None:
    try:
        if any(within(stateful, name) for stateful in division.probe.stateful):
            raise Untraceable("it keeps state from call to call in Python attributes")
        traced = _trace_with_few_hooks(division, name, calls[0])
        if not all(map(traced.interface.covers, calls[1:])):
            raise Untraceable("it is called in several ways that no one graph covers")
        division.traces[name] = traced
    except Untraceable as obstacle:
        division.obstacles[name] = str(obstacle)


def _trace_with_few_hooks(division: Division, name: str, call: Call) -> Trace:
    """Watching hooks would get fake tensors, so they stay out unless the model may read what they keep."""

    def trace_without(watchers: set[hooks.Hook]) -> Trace:
        model = private_copy(
            division.model, {id(t): t for t in (*division.model.parameters(), *division.model.buffers())}
        )
        hooks.remove(model, watchers)
        hooks.remove_backward_hooks(model)
        return trace(model.get_submodule(name), call)

    watchers = {hook for hook in division.probe.watchers if within(hook[0], name)}
    if watchers and not division.probe.written:
        try:
            traced = trace_without(watchers)
            if all(weight.kind != InputKind.CONSTANT_TENSOR for weight in traced.flat.weights.values()):
                return traced
        except Untraceable:
            pass
    return trace_without(set())


def _record_calls(model: nn.Module, names: list[str], call: Call) -> dict[str, list[Call]]:
    """How the example reaches each module. Only the first call keeps its data."""
    calls = defaultdict[str, list[Call]](list)

    def record(name: str, call: Call) -> None:
        leaves, template = trees.flatten(call)
        copy = torch.Tensor.clone if not calls[name] else lambda t: torch.empty_like(t, device="meta")
        calls[name].append(trees.unflatten([copy(leaf.detach()) for leaf in leaves], template))

    scratch = private_copy(model)
    for name in names:
        scratch.get_submodule(name).register_forward_pre_hook(
            lambda _, args, kwargs, name=name: record(name, (args, kwargs)), prepend=True, with_kwargs=True
        )
    probing.outcome(scratch, call)
    return dict(calls)


def _reached_into(division: Division, names: list[str], call: Call) -> list[str]:
    """The modules that cannot be replaced by something that only computes their result."""
    source = private_copy(division.model)
    expected = probing.outcome(sharing_copy(source), call)
    scratch = {place for place in division.probe.written if place[0] not in division.probe.stateful}

    def search(suspects: list[str]) -> list[str]:
        inside = sharing_copy(source)
        seals = {id(source.get_submodule(name)): _Sealed(inside.get_submodule(name)) for name in suspects}
        outside = sharing_copy(source, seals)
        probing.spoil(outside, {place for place in scratch if not any(within(place[0], n) for n in suspects)})
        if probing.identical(probing.outcome(outside, call), expected):
            return []
        half = len(suspects) // 2
        return search(suspects[:half]) + search(suspects[half:]) if half else suspects

    return search(names) if names else []


class _Sealed(nn.Module):
    """Shows only what an optimized module is sure to show, and has its side effects in another copy."""

    def __init__(self, module: nn.Module) -> None:
        super().__init__()
        vars(self).update(plain_attributes(module), _inside=module, training=False)

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return self._inside(*args, **kwargs)  # type: ignore[operator]
