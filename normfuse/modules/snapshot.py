"""Noticing quickly that no layer, attribute or hook of a module has changed.

Dynamo's guards visit each of these in turn. After a forward pass each visit misses the cache, and on a small
CNN they take as long as the model. A snapshot compares the versions of the module's dicts in a few C loops.
"""

import gc
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from normfuse import torch_internals

Shortcut = tuple[Callable[[dict[str, Any]], bool], Any, Callable[..., Any]]
"""A test of a call's arguments, the guards that it stands for, and the function that takes such a call."""


class Snapshot:
    """Records the classes, attributes and `MODULE_TABLES` of a module and its layers, to detect changes."""

    def __init__(self, root: nn.Module) -> None:
        self.shortcuts: list[Shortcut] = []
        """The graphs that calls have used, which are valid for as long as the snapshot holds."""
        self._modules, tables, self.tensors = _parts_of(root)
        self._types = list(map(type, self._modules))
        self._orders = {kind: kind.__mro__ for kind in self._types}
        classes = dict.fromkeys(base for order in self._orders.values() for base in order)
        # A class shows its dict only through a proxy. Most tables are empty, which is quicker to test.
        self._dicts = [*filter(None, tables), *gc.get_referents(*map(vars, classes))]
        self._empty = [table for table in tables if not table]
        # Moving a hook to the front changes no version.
        self._hooks = [table for table in tables if type(table) is not dict and len(table) > 1]
        self._state = self._read()
        is_complete = all(map(_is_ordinary_module, self._modules)) and all(map(_is_dense, self.tensors))
        # Another thread may have added a part before its version was read.
        if not is_complete or _identities(_parts_of(root)) != _identities(
            (self._modules, tables, self.tensors)
        ):
            self._state = ()

    def holds(self) -> bool:
        return self._read() == self._state and not any(self._empty)

    def tensor_test(self) -> Callable[[], bool]:
        """A test that the weights' dtypes, sizes and devices, and the dispatch modes, are unchanged."""
        with torch.inference_mode(False):
            tensors = (torch.empty(0, device="cpu"), *self.tensors)
        guards = torch_internals.TensorGuards(*tensors, dynamic_dims_sizes=None, dynamic_dims_strides=None)
        return lambda: guards.check(*tensors)

    def _read(self) -> tuple[Any, ...]:
        version = torch_internals.dict_version
        return (
            list(map(version, map(vars, self._modules))),
            list(map(version, self._dicts)),
            list(map(type, self._modules)) == self._types,
            [kind.__mro__ for kind in self._orders],
            list(map(list, self._hooks)),
        )


class InstanceState:
    """The state of one module instance. Its graphs are kept elsewhere, as its copies share them."""

    def __init__(self, *, is_frozen: bool = False) -> None:
        self.is_frozen = is_frozen
        self._snapshot: Snapshot | None = None
        self._calls_without = 0

    def snapshot(self) -> Snapshot | None:
        """The module's snapshot, if it has one that still holds."""
        if (snapshot := self._snapshot) is not None and snapshot.holds():
            self._calls_without = 0
            return snapshot
        self._snapshot = None
        return None

    def new_snapshot(self, module: nn.Module) -> Snapshot | None:
        """Takes a snapshot in the 2nd, 4th, 8th... call without one, as a module may change in every call."""
        calls = self._calls_without = self._calls_without + 1
        if calls == 1 or calls.bit_count() > 1:
            return None
        snapshot = self._snapshot = Snapshot(module)
        return snapshot if snapshot.holds() else None


def _parts_of(root: nn.Module) -> tuple[list[nn.Module], list[Any], list[Tensor]]:
    """A module and all its layers, their tables, and the tensors in those."""
    modules, tables, tensors, seen = [root], list[Any](), [], {id(root)}
    for module in modules:
        own = [vars(module)[name] for name in torch_internals.MODULE_TABLES if name in vars(module)]
        tables += own
        for value in [value for table in own for value in list(table.values())]:
            if isinstance(value, Tensor):
                tensors.append(value)
            elif isinstance(value, nn.Module) and id(value) not in seen:
                seen.add(id(value))
                modules.append(value)
    unique = {id(tensor): tensor for tensor in tensors}  # `TensorGuards` refuses a tied weight twice.
    return modules, [table for table in tables if isinstance(table, dict)], list(unique.values())


def _identities(parts: tuple[list[Any], ...]) -> list[int]:
    return [id(each) for part in parts for each in part]


def _is_ordinary_module(module: nn.Module) -> bool:
    attributes = dict(vars(module))
    has_tables = all(isinstance(attributes.get(name), dict) for name in torch_internals.MODULE_TABLES)
    return has_tables and not any(_contains_mutable(v) for v in attributes.values() if type(v) is tuple)


def _contains_mutable(items: tuple[Any, ...]) -> bool:
    """True if a nested tuple contains a list or a set. Dynamo guards it like a constant, yet it changes."""
    return any(
        _contains_mutable(item) if type(item) is tuple else type(item) in (list, set) for item in items
    )


def _is_dense(tensor: Tensor) -> bool:
    return type(tensor) in (Tensor, nn.Parameter) and tensor.layout == torch.strided and not tensor.is_nested
