"""The layers that feed a batch norm, or are fed by one, in every call of the module that owns them."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import fx, nn

from normfuse import torch_internals
from normfuse.frontends.torch import probing
from normfuse.frontends.torch.copying import private_copy
from normfuse.frontends.torch.plain.paths import other_methods, paths_of

CONVS = (nn.Conv1d, nn.Conv2d, nn.Conv3d, nn.ConvTranspose1d, nn.ConvTranspose2d, nn.ConvTranspose3d)
LAYERS = (*CONVS, nn.Linear)


def is_batch_norm(module: nn.Module) -> bool:
    return "batchnorm" in type(module).__name__.lower() or (
        hasattr(module, "running_var") and "instancenorm" not in type(module).__name__.lower()
    )


@dataclass
class Wiring:
    """By module name. None stands for anything but one plain call of a module."""

    readers: dict[str, set[str | None]] = field(default_factory=lambda: defaultdict(set))
    sources: dict[str, set[str | None]] = field(default_factory=lambda: defaultdict(set))
    observed: set[str] = field(default_factory=set)
    """Modules that a hook, another parent or code that cannot be followed may see."""
    ranks: dict[str, set[int]] = field(default_factory=lambda: defaultdict(set))
    """Of the inputs that the example gives each."""
    counts: Counter[str] = field(default_factory=Counter)

    def pairs(self) -> Iterator[tuple[str, str]]:
        for first, readers in self.readers.items():
            second, *others = readers
            if second is None or others or self.sources[second] != {first}:
                continue
            if self.observed.isdisjoint((first, second)) and self.counts[first] == self.counts[second]:
                yield first, second

    def add(self, graph: fx.Graph, name_of: Callable[[str], str], *, reads_weights: bool) -> None:
        def module(node: Any) -> str | None:
            is_plain = node.op == "call_module" and len(node.args) == 1 and not node.kwargs
            return name_of(node.target) if is_plain else None

        for node in graph.nodes:
            if node.op == "call_module":
                name = name_of(node.target)
                self.readers[name] |= (
                    {module(user) for user in node.users} if len(node.users) == 1 else {None}
                )
                is_fed = module(node) is not None and isinstance(node.args[0], fx.Node)
                self.sources[name].add(module(node.args[0]) if is_fed else None)
            elif node.op == "get_attr" and reads_weights and node.target.startswith("owner."):
                self.observed.add(name_of(node.target.rpartition(".")[0]))


def wiring_of(model: nn.Module, use: Callable[[nn.Module], Any]) -> Wiring:
    """`use` runs the example, which shows the calls from parents whose code cannot be followed."""
    wiring, scratch = Wiring(), private_copy(model)
    names = {id(module): name for name, module in scratch.named_modules()}
    parents = Counter(id(module) for _, module in scratch.named_modules(remove_duplicate=False))
    for name, module in scratch.named_modules():
        has_hooks = torch_internals.forward_hooks(module) or torch_internals.forward_pre_hooks(module)
        if has_hooks or parents[id(module)] > 1 or "forward" in vars(module):
            wiring.observed.add(name)
    _watch_example(scratch, use, wiring)
    for owner in list(scratch.modules()):
        if is_batch_norm(owner) or not any(map(is_batch_norm, owner.modules())) or _is_container(owner):
            continue

        def name_of(target: str, owner: nn.Module = owner) -> str:
            return names[id(owner.get_submodule(target.removeprefix("owner").lstrip(".")))]

        own = {name: module for name, module in owner.named_children() if _holds_layers(module)}
        forwards = None if "forward" in vars(owner) else paths_of(owner, type(owner).forward)
        for graph in forwards or ():
            wiring.add(graph, name_of, reads_weights=True)
        unknown = list(own) if forwards is None else []
        for method in other_methods(owner, own):
            graphs = paths_of(owner, method, varies=False)
            for graph in graphs or ():
                wiring.add(graph, name_of, reads_weights=False)
            unknown += [name for name in own if graphs is None and name in method.__code__.co_names]
        for name in unknown:
            wiring.observed.update(names[id(layer)] for layer in _called_directly(own[name]))
    return wiring


def _is_container(module: nn.Module) -> bool:
    """It has no calls of its own."""
    return type(module).forward is nn.Module.forward


def _called_directly(module: nn.Module) -> list[nn.Module]:
    if not _is_container(module):
        return [module]
    return [layer for child in module.children() for layer in _called_directly(child)]


def _holds_layers(module: nn.Module) -> bool:
    return any(is_batch_norm(layer) or isinstance(layer, LAYERS) for layer in _called_directly(module))


def _watch_example(model: nn.Module, use: Callable[[nn.Module], Any], wiring: Wiring) -> None:
    def note(name: str, args: Any) -> None:
        wiring.counts[name] += 1
        wiring.ranks[name].update(arg.dim() for arg in args[:1] if isinstance(arg, torch.Tensor))

    hooks = [
        module.register_forward_pre_hook(lambda _, args, name=name: note(name, args))
        for name, module in model.named_modules()
        if is_batch_norm(module) or isinstance(module, LAYERS)
    ]
    with probing.untouched_generators(), torch.no_grad():
        use(model)
    for hook in hooks:
        hook.remove()
