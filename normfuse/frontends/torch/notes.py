"""What the user should know about how a module was captured."""

from collections.abc import Iterator, Sequence

from torch import nn
from torch.nn.utils import parametrize

from normfuse.frontends.torch import hooks
from normfuse.frontends.torch.parts import Division, within
from normfuse.passes.remarks import Outcome, Reason, Remark

_KINDS = ("batch", "layer", "group", "instance", "rms", "weight", "spectral")
_MAX_LISTED = 12


def notes(division: Division) -> Iterator[str]:
    if "" in division.obstacles:
        parts = _listing(list(division.traces)) or "none could be captured"
        yield f"Optimized part by part, because {division.obstacles['']}. Parts: {parts}."
    silenced = hooks.silenced(division.model, division.probe.watchers)
    if names := [name or "the model" for name in silenced if _is_captured(name, division)]:
        yield f"Hooks that only watch no longer fire, on: {_listing(names)}."
    written = sorted({(name, str(path[0])) for name, path in division.probe.written})
    if names := [
        _join(name, key)
        for name, key in written
        if _is_captured(name, division) and not _is_hooked_weight(division.model.get_submodule(name), key)
    ]:
        yield f"A call no longer sets these attributes: {_listing(names)}."
    conditions = [
        (f"{name}: " if name else "") + trace.interface.describe(condition)
        for name, trace in division.traces.items()
        for condition in trace.interface.conditions
    ]
    if conditions:
        yield f"Calls are checked for: {_listing(conditions, '; ')}."


def remarks(division: Division) -> Iterator[Remark]:
    """One for each norm outside the parts, as far as names give it away."""
    for name, module in division.model.named_modules():
        if _is_captured(name, division) or ".parametrizations." in f".{name}.":
            continue
        nearest = max((other for other in division.obstacles if within(name, other)), key=len)
        detail = f"{nearest or 'the model'} was not captured: {division.obstacles[nearest]}"
        for kind in _norms_in(module):
            yield Remark(name or type(module).__name__, kind, Outcome.KEPT, detail, Reason.NOT_CAPTURED)


def _norms_in(module: nn.Module) -> list[str]:
    reparametrizations = list(module._forward_pre_hooks.values())
    if parametrize.is_parametrized(module):
        reparametrizations += module.parametrizations.modules()  # type: ignore[union-attr]
    classes = [type(item).__name__.lower() for item in reparametrizations]
    if not any(module.children()) or isinstance(module, nn.modules.batchnorm._NormBase):
        classes.append(type(module).__name__.lower())
    kinds = [next((f"{k} norm" for k in _KINDS if k in name), "norm") for name in classes if "norm" in name]
    code = getattr(module.forward, "__code__", None)
    called = [name for name in getattr(code, "co_names", ()) if not hasattr(module, name)]
    return kinds or [f"{kind} norm" for kind in _KINDS if f"{kind}_norm" in called]


def _is_hooked_weight(module: nn.Module, key: str) -> bool:
    return any(name.startswith(f"{key}_") for name in module._parameters)


def _is_captured(name: str, division: Division) -> bool:
    return any(within(name, part) for part in division.traces)


def _join(name: str, key: str) -> str:
    return f"{name}.{key}" if name else key


def _listing(items: Sequence[str], separator: str = ", ") -> str:
    rest = len(items) - _MAX_LISTED
    return separator.join(items[:_MAX_LISTED]) + (f" and {rest} more" if rest > 0 else "")
