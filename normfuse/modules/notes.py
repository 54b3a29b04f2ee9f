"""What the user should know about the calls that no graph covered."""

from collections.abc import Iterator, Mapping, Sequence

from torch import fx, nn
from torch.nn.utils import parametrize

from normfuse import torch_internals
from normfuse.modules.aten import name_of
from normfuse.modules.traced import TracedGraph
from normfuse.passes.remarks import Outcome, Reason, Remark

_KINDS = ("batch", "layer", "group", "instance", "rms", "weight", "spectral")
_MOST_LISTED = 12


def within(name: str, ancestor: str) -> bool:
    return not ancestor or name == ancestor or name.startswith(f"{ancestor}.")


def on_obstacles(obstacles: Mapping[str, str]) -> Iterator[str]:
    for reason in dict.fromkeys(obstacles.values()):
        names = [name or "the model" for name, cause in obstacles.items() if cause == reason]
        rest = f" and {len(names) - _MOST_LISTED} more" if len(names) > _MOST_LISTED else ""
        yield f"Optimized part by part, because {reason}: {', '.join(names[:_MOST_LISTED])}{rest}."


def too_small(norm: nn.Module) -> Iterator[Remark]:
    for kind in norms_in(norm):
        detail = "it is the whole model, and on so small an example a graph's guards cost more than it gains"
        yield Remark(type(norm).__name__, kind, Outcome.KEPT, detail, Reason.SLOWER)


def untraced_norms(
    model: nn.Module, graphs: Sequence[tuple[str, TracedGraph]], obstacles: Mapping[str, str]
) -> Iterator[Remark]:
    """A remark for each norm that is in no graph. Such norms are found by class and function names."""
    fast_paths, shown = set[str](), set[str]()
    for root, traced in graphs:
        shown |= {root, *traced.layers_with_weights}
        bodies = (body for body in traced.module.modules() if isinstance(body, fx.GraphModule))
        for node in (node for body in bodies for node in body.graph.nodes):
            paths = [root, *(path for path, _ in node.meta.get("nn_module_stack", {}).values())]
            shown.update(paths)
            if name_of(node).startswith("_transformer_encoder_layer_fwd"):
                fast_paths.add(paths[-1])
    shown = {name.partition(".parametrizations.")[0] for name in shown}
    for name, module in model.named_modules():
        if name.rpartition(".")[0] in fast_paths:
            reason, detail = Reason.ALREADY_FUSED, "torch runs the whole encoder layer as one operator"
        elif name in shown or ".parametrizations." in f".{name}.":
            continue
        elif around := [other for other in obstacles if within(name, other) and not _is_traced(name, graphs)]:
            nearest = max(around, key=len)
            reason = Reason.NOT_CAPTURED
            detail = f"{nearest or 'the model'} was not traced: {obstacles[nearest]}"
        else:
            reason, detail = Reason.NOT_CAPTURED, "the example runs no graph that holds it"
        for kind in norms_in(module):
            yield Remark(name or type(module).__name__, kind, Outcome.KEPT, detail, reason)


def _is_traced(name: str, graphs: Sequence[tuple[str, TracedGraph]]) -> bool:
    return any(within(name, root) for root, _ in graphs)


def norms_in(module: nn.Module) -> list[str]:
    """The kinds of norm in the module itself, by the names of its class, its hooks and what it calls."""
    reparametrizations = list(torch_internals.forward_pre_hooks(module).values())
    if parametrize.is_parametrized(module):
        reparametrizations += module.parametrizations.modules()  # type: ignore[union-attr]
    classes = [type(item).__name__.lower() for item in reparametrizations]
    if next(module.children(), None) is None or hasattr(module, "running_var"):
        classes.append(type(module).__name__.lower())
    kinds = [next((f"{k} norm" for k in _KINDS if k in name), "norm") for name in classes if "norm" in name]
    code = getattr(module.forward, "__code__", None)
    called = [name for name in getattr(code, "co_names", ()) if not hasattr(module, name)]
    return kinds or [f"{kind} norm" for kind in _KINDS if f"{kind}_norm" in called]
