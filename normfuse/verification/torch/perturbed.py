"""Running torch operators on perturbed or float64 weights, one at a time, with no copy of the model."""

from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
import torch

from normfuse import torch_internals
from normfuse.verification.arrays import converted
from normfuse.verification.running.rounding import Origin, Perturbation
from normfuse.verification.torch.tensors import storage_of, to_array, to_tensor


def call_in_float64(operator: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    """Call an operator with all float operands and dtypes in float64, or in float32 if that fails."""
    try:
        args, kwargs = _retyped((args, kwargs), torch.float64)
        return operator(*args, **kwargs)
    except RuntimeError:
        args, kwargs = _retyped((args, kwargs), torch.float32)
        return _retyped(operator(*args, **kwargs), torch.float64)


def edit_floats(value: Any, change: Callable[[np.ndarray], np.ndarray]) -> Any:
    """A float tensor with `change` applied to its numbers. Anything else stays as it is."""
    if not _is_float(value):
        return value
    changed = to_tensor(change(to_array(value)), value.device)
    if value.is_contiguous() or changed.stride() == value.stride():
        return changed
    # The model may go on to take a view that depends on the layout.
    return torch.empty_like(value, dtype=changed.dtype).copy_(changed)


class PerturbedMode(torch_internals.TorchDispatchMode):
    """Hands each operator that follows from `sources` to the perturbation. Float64 is used if `widens`."""

    def __init__(self, sources: Iterable[torch.Tensor], perturbation: Perturbation, widens: bool) -> None:
        super().__init__()
        tensors = (each for each in sources if _is_float(each) and each.numel() > 1)
        self._sources = set(map(storage_of, tensors)) - {None}
        self._perturbation, self._widens = perturbation, widens

    def __torch_dispatch__(self, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, pytree = kwargs or {}, torch_internals.pytree
        leaves, structure = pytree.tree_flatten((args, kwargs))
        floats = list(filter(_is_float, leaves))
        is_moved = any(t.dtype == torch.float64 or self._is_source(t) for t in floats)
        if operator.is_view or not (is_moved or (floats and self._perturbation.moves_results)):
            return operator(*args, **kwargs)
        if torch_internals.schema(operator).is_mutable:
            written = kwargs.get("out", args[0])
            if self._widens and _is_float(written):
                args, kwargs = _retyped((args, kwargs), written.dtype)
            return operator(*args, **kwargs)

        def compute(operands: list[Any], in_float64: bool) -> list[Any]:
            given, named = pytree.tree_unflatten(operands, structure)
            return [
                call_in_float64(operator, given, named)
                if in_float64 and self._widens
                else operator(*given, **named)
            ]

        def edit(tree: Any, change: Callable[[np.ndarray], np.ndarray]) -> Any:
            def in_type(array: np.ndarray) -> np.ndarray:
                return change(array) if self._widens else converted(change(array), array.dtype)

            return pytree.tree_map(lambda leaf: edit_floats(leaf, in_type), tree)

        operands = [(leaf, Origin.WEIGHT if self._is_source(leaf) else Origin.PERTURBED) for leaf in leaves]
        return self._perturbation.run(operator.__name__.partition(".")[0], operands, compute, edit)[0]

    def _is_source(self, value: Any) -> bool:
        return _is_float(value) and storage_of(value) in self._sources


def _retyped(tree: Any, dtype: torch.dtype) -> Any:
    def retype(leaf: Any) -> Any:
        if isinstance(leaf, torch.dtype) and leaf.is_floating_point:
            return dtype
        return leaf.to(dtype) if _is_float(leaf) else leaf

    return torch_internals.pytree.tree_map(retype, tree)


def _is_float(value: Any) -> bool:
    return isinstance(value, torch.Tensor) and value.is_floating_point() and value.layout == torch.strided
