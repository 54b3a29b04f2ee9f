"""Works out which of Dynamo's guards a snapshot makes redundant. The others still run in every call."""

import re
from collections.abc import Callable
from enum import Enum, auto
from types import NoneType
from typing import Any

import torch
from torch import Tensor, nn

from normfuse import torch_internals
from normfuse.modules.methods import is_made_for_a_layer
from normfuse.modules.snapshot import Snapshot
from normfuse.torch_internals import guard_tree
from normfuse.torch_internals.guard_tree import NO_ALIASING, SHALLOW_GUARDS, GuardNode, GuardStep, GuardTree

MODULE = "L['module']"
CLASSES = "normfuse: the classes of its layers"
"""The source name of the guard on the methods of the layers' classes, which a snapshot covers."""


def _attribute(*names: str) -> str:
    """A regex for reading one of these attributes. Dynamo uses `__dict__` under a custom `__getattr__`."""
    return rf"(\.({'|'.join(names)})|\.__dict__\['({'|'.join(names)})'\])"


_KEY = r"\['[^'\\]*'\]"
_TABLE = re.compile(f".*{_attribute(*torch_internals.MODULE_TABLES)}")
WEIGHT_SOURCE = re.compile(
    f"{re.escape(MODULE)}({_attribute(torch_internals.LAYERS)}{_KEY})*"
    f"{_attribute(*torch_internals.WEIGHTS)}{_KEY}"
)
"""Matches Dynamo's source name for a parameter or a buffer of the module, which a snapshot covers."""

_CONSTANTS = (bool, int, float, str, NoneType, tuple, torch.dtype)


class _Part(Enum):
    MODULE = auto()
    ATTRIBUTES = auto()
    TABLE = auto()
    TENSOR = auto()
    CONSTANT = auto()
    PARAMETRIZED_CLASS = auto()
    """The class that torch creates for each parametrized layer."""
    PROPERTY = auto()
    """A property of such a class, or anything inside one. Nothing changes torch's own closures."""


class RemainingGuards:
    """The guards of one graph that must still run while a snapshot holds."""

    def __init__(self, tree: GuardTree) -> None:
        self._tree, self._kept, self._tensors = tree, set[str](), set[str]()
        self._compares_tensors = False
        self._keep(tree, None)

    def under(self, snapshot: Snapshot) -> Callable[[dict[str, Any]], bool]:
        """A test of a call's arguments, valid while `snapshot` holds. Make it while all the guards hold."""
        tree, weights = self._tree.only(self._kept), frozenset(map(id, snapshot.tensors))
        if self._compares_tensors:
            self._keep_apart(tree, lambda tensor: id(tensor) not in weights)
        check, has_same_tensors = tree.check, snapshot.tensor_test()
        return lambda arguments: check(arguments) and has_same_tensors()

    def _keep(self, node: GuardNode, part: _Part | None) -> bool:
        """Records the nodes whose guards must still run, and returns whether `node` is one of them.

        `part` says what the node's value is to the snapshot, and is None for a value outside it.
        """
        kept = [
            self._keep(child, _Part.MODULE if child.source == MODULE else _part_of(child, node, part))
            for child in node.children()
            if child.source != CLASSES
        ]
        if part is _Part.TENSOR:
            self._tensors.add(node.source)
        if part is None or any(kept) or not node.guards <= _answered(node, part):
            self._kept.add(node.source)
            return True
        self._compares_tensors |= NO_ALIASING in node.guards
        return False

    def _keep_apart(self, node: GuardNode, is_no_weight: Callable[[Tensor], bool]) -> None:
        """Guards that no argument is a weight, as the pruned no-aliasing guard no longer sees the weights."""
        if NO_ALIASING in node.guards and node.source not in self._tensors:
            node.add(is_no_weight)
        for child in node.children():
            self._keep_apart(child, is_no_weight)


def _answered(node: GuardNode, part: _Part) -> frozenset[str]:
    if part in (_Part.CONSTANT, _Part.PROPERTY):
        return SHALLOW_GUARDS | guard_tree.VALUE_GUARDS
    lookups = ("__getattr__", "__getattribute__")
    if part is _Part.MODULE and all(getattr(node.kind, name) is getattr(nn.Module, name) for name in lookups):
        return SHALLOW_GUARDS | {guard_tree.NO_ATTRIBUTE}
    return SHALLOW_GUARDS


def _part_of(node: GuardNode, parent: GuardNode, within: _Part | None) -> _Part | None:
    match within, node.step:
        case _Part.MODULE, step if step is GuardStep.ATTRIBUTES or node.source.endswith(".__dict__"):
            return _Part.ATTRIBUTES
        case _Part.MODULE, GuardStep.CLASS if is_made_for_a_layer(parent.kind):
            return _Part.PARAMETRIZED_CLASS
        case _Part.PARAMETRIZED_CLASS, GuardStep.CLASS_ATTRIBUTES:
            return _Part.PARAMETRIZED_CLASS
        case _Part.PARAMETRIZED_CLASS, GuardStep.ITEM if node.kind is property:
            return _Part.PROPERTY
        case _Part.PROPERTY, _:
            return _Part.PROPERTY
        case _Part.ATTRIBUTES | _Part.TABLE | _Part.CONSTANT, GuardStep.ITEM if node.kind in _CONSTANTS:
            return _Part.CONSTANT
        case _Part.ATTRIBUTES, GuardStep.ITEM if _TABLE.fullmatch(node.source):
            return _Part.TABLE
        case _Part.TABLE, GuardStep.ITEM if issubclass(node.kind, nn.Module | Tensor):
            return _Part.MODULE if issubclass(node.kind, nn.Module) else _Part.TENSOR
    return None
