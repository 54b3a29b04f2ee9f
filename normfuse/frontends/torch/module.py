"""The module that `optimize` returns."""

import copy
import inspect
import warnings
from collections import defaultdict
from collections.abc import Callable, Mapping
from typing import Any, Self

import torch
from torch import fx, nn
from torch.export.graph_signature import InputKind

import normfuse.runtime.torch  # noqa: F401  A module that is being loaded may call these operators.
from normfuse.errors import NormfuseError
from normfuse.frontends.torch import trees
from normfuse.frontends.torch.executable import Executable
from normfuse.frontends.torch.flat import Flat, Weight
from normfuse.frontends.torch.interface import Interface
from normfuse.frontends.torch.lowering import lower

FORMAT_VERSION = 1
_LIVE_PROPERTIES = ("device", "dtype")


class OptimizedModule(nn.Module):
    """Holds the live weights under their original names, and runs one graph on them.

    Each instance has a class of its own, because `forward` is generated with the original's signature.
    """

    def __init__(self, executable: Executable, weights: nn.Module) -> None:
        super().__init__()
        adopt(self, weights)
        self._executable, self._dtype = executable, executable.dtype
        self._compile()
        self.eval()

    def _compile(self) -> None:
        kind = type(self)
        bases = kind.__bases__ if "forward" in vars(kind) else (kind,)
        forward = self._executable.compile(self, self._dtype)
        self.__class__ = type(kind.__name__, bases, {"forward": forward, "__module__": kind.__module__})

    def train(self, mode: bool = True) -> Self:
        if mode:
            raise NormfuseError(
                "An optimized module is for inference only; train the original, then optimize it again."
            )
        return super().train(False)

    def _apply(self, fn: Callable[[torch.Tensor], torch.Tensor], recurse: bool = True) -> Self:
        """Every conversion, such as `.to()` and `.half()`, comes through here."""
        dtype = self._dtype and fn(torch.empty(0, dtype=self._dtype)).dtype
        super()._apply(fn, recurse)
        if dtype != self._dtype:
            self._dtype = dtype
            self._compile()
        return self

    def __getattr__(self, name: str) -> Any:
        if name in _LIVE_PROPERTIES and (weight := next(self.parameters(), None)) is not None:
            return self._modules.get(name, getattr(weight, name))
        return super().__getattr__(name)

    def __reduce__(self) -> tuple[Any, ...]:
        return _restore, (FORMAT_VERSION, type(self).__base__), self.__getstate__()

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self._compile()


def _restore(version: int, kind: type[OptimizedModule]) -> OptimizedModule:
    if version != FORMAT_VERSION:
        raise NormfuseError(
            f"This module was saved in format {version}, and this normfuse reads format {FORMAT_VERSION}; "
            "optimize the original again."
        )
    return kind.__new__(kind)


def build_module(
    original: nn.Module, flat: Flat, interface: Interface, rewritten: fx.GraphModule
) -> nn.Module:
    graph, attributes = lower(flat, rewritten)
    weights = gather(graph, attributes, original, lambda name, _: name)
    module = OptimizedModule(Executable.of(interface, graph, floating_dtype(original, interface)), weights)
    vars(module).update(plain_attributes(original))
    return module


def floating_dtype(original: nn.Module, interface: Interface) -> torch.dtype | None:
    items: list[Any] = [*original.parameters(), *interface.tensors, *original.buffers()]
    return next((item.dtype for item in items if item.dtype.is_floating_point), None)


def gather(
    graph: fx.Graph,
    attributes: Mapping[str, Weight | fx.GraphModule],
    original: nn.Module,
    spell: Callable[[str, str], str],
) -> nn.Module:
    """A module that holds each attribute under all its names in `original`. `graph` now reads from it."""
    root = nn.Module()
    ties = defaultdict(list)
    for name, parameter in original.named_parameters(remove_duplicate=False):
        ties[id(parameter)].append(name)
    paths = {}
    for target, value in attributes.items():
        names = ties.get(id(value.tensor), [value.name]) if isinstance(value, Weight) else [target]
        for name in reversed(names):
            paths[target] = spell(name, target)
            _store(root, paths[target], value)
    for node in graph.find_nodes(op="get_attr"):
        node.target = paths[node.target]
    return root


def adopt(module: nn.Module, weights: nn.Module) -> None:
    for table in ("_modules", "_parameters", "_buffers", "_non_persistent_buffers_set"):
        getattr(module, table).update(getattr(weights, table))


def _store(module: nn.Module, path: str, value: Weight | fx.GraphModule) -> None:
    """Fills the tables directly, since the names were valid in the original whatever they are."""
    *parents, name = path.split(".")
    for parent in parents:
        module = module._modules.setdefault(parent, nn.Module().eval())  # type: ignore[assignment]
    if isinstance(value, fx.GraphModule):
        module._modules[name] = value
    elif value.kind == InputKind.PARAMETER:
        module._parameters[name] = value.tensor  # type: ignore[assignment]
    else:
        module._buffers[name] = value.tensor
        if not value.persistent:
            module._non_persistent_buffers_set.add(name)


def plain_attributes(module: nn.Module) -> dict[str, Any]:
    """Copies of the public attributes that are data, such as `config`: no weights, layers or functions."""
    names = {*vars(module), *dir(type(module))} - {*dir(nn.Module), *vars(nn.Module())}
    found = {}
    with warnings.catch_warnings(action="ignore"):
        for name in sorted(name for name in names if not name.startswith("_")):
            if name in _LIVE_PROPERTIES and name not in vars(module):
                continue
            try:
                value = getattr(module, name)
            except Exception:  # A property is the user's code.
                continue
            if all(trees.is_plain(item) and not inspect.isclass(item) for item in trees.items(value)):
                found[name] = value
    return copy.deepcopy(found)
