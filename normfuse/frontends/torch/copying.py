"""A copy of a module that shares no state with it."""

import copy
import traceback
from contextlib import suppress
from types import CellType, FunctionType, MethodType
from typing import Any

import torch
from torch import fx, nn

from normfuse import torch_internals
from normfuse.errors import NormfuseError
from normfuse.frontends.torch import trees


def own_copy(module: nn.Module, substitutes: dict[int, Any] | None = None) -> nn.Module:
    """A deep copy, in which the object with each id in `substitutes` is replaced instead of copied."""
    # Hook-based weight norm caches a weight with autograd history, which deepcopy refuses.
    memo: dict[int, Any] = {
        id(value): value.detach().clone()
        for value in trees.items([vars(child) for child in module.modules()])
        if isinstance(value, torch.Tensor) and not value.is_leaf
    }
    memo.update(substitutes or {})
    try:
        duplicate = copy.deepcopy(module, memo)
    except Exception as error:
        raise NormfuseError(
            f"The module cannot be copied ({first_line(error)}); remove the attribute that prevents it."
        ) from error
    for child in duplicate.modules():
        tables: list[dict[Any, Any]] = [
            vars(child),
            torch_internals.forward_hooks(child),
            torch_internals.forward_pre_hooks(child),
        ]
        tables.append(getattr(vars(child).get("forward"), "__dict__", {}))  # It may wrap a patched one.
        for table in tables:
            table.update({k: _rebind(v, memo) for k, v in table.items() if isinstance(v, FunctionType)})
    return duplicate


def private_copy(module: nn.Module, substitutes: dict[int, Any] | None = None) -> nn.Module:
    """A copy to run. A GraphModule keeps its class, so that graphs traced from the original still fit it."""
    if not isinstance(module, fx.GraphModule):
        return own_copy(module, substitutes)
    duplicate, holder = object.__new__(type(module)), nn.Module()
    vars(holder).update(vars(module))
    kept = {id(module): duplicate, id(module.graph): module.graph, id(module.meta): module.meta}
    vars(duplicate).update(vars(own_copy(holder, kept | (substitutes or {}))))
    return duplicate


def sharing_copy(module: nn.Module, substitutes: dict[int, Any] | None = None) -> nn.Module:
    """A copy that shares the parameters, and nothing else."""
    return private_copy(module, {id(p): p for p in module.parameters()} | (substitutes or {}))


def first_line(error: BaseException) -> str:
    """What went wrong, short enough for the middle of a sentence."""
    lines = str(error).strip().splitlines()
    return lines[0][:200].rstrip(". ") if lines else type(error).__name__


def is_ours(error: BaseException) -> bool:
    """True if the innermost frame of the error's traceback is in normfuse."""
    *_, (frame, _) = traceback.walk_tb(error.__traceback__)
    return frame.f_globals.get("__name__", "").startswith("normfuse.")


def _rebind(function: FunctionType, memo: dict[int, Any]) -> FunctionType:
    """Point a function's closure at the copied objects.

    `deepcopy` shares functions, so a hook would still use the original module.
    """
    cells = tuple(_rebind_cell(cell, memo) for cell in function.__closure__ or ())
    if all(new is old for new, old in zip(cells, function.__closure__ or (), strict=True)):
        return function
    bound = FunctionType(function.__code__, function.__globals__, None, function.__defaults__, cells)
    bound.__kwdefaults__ = function.__kwdefaults__
    vars(bound).update(vars(function))
    return bound


def _rebind_cell(cell: CellType, memo: dict[int, Any]) -> CellType:
    with suppress(ValueError):  # The cell is empty.
        value = cell.cell_contents
        if isinstance(value, MethodType) and id(value.__self__) in memo:
            return CellType(MethodType(value.__func__, memo[id(value.__self__)]))
        if id(value) in memo:
            return CellType(memo[id(value)])
    return cell
