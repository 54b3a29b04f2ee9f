"""The casts around a module that is converted to 16 bits only in its traced graphs.

Its own code and its parameters stay float32 and unscaled. Only its graphs hold 16-bit, rescaled weights, each
with the epsilons that go with them, so a call that no graph covers is still right. This serves a module whose
own layers cannot hold a conversion, and every float16 module that was saved in version 2.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from normfuse import torch_internals
from normfuse.errors import NormfuseError
from normfuse.frontends.torch.copying import own_copy
from normfuse.passes.precision.windows import LEAST_HEADROOM

HALF_TYPES = (torch.float16, torch.bfloat16)
_DEVICES = ("cpu", "cuda", "mps", "xpu")


@dataclass
class Boundary:
    dtype: torch.dtype | None
    """The dtype that the model takes and returns, or None if it is only rescaled for float16."""
    fits: dict[tuple[int, int], bool] = field(default_factory=dict)
    """Whether a result fits float16, by its position and the number of results. One that does not stays
    float32. Its first value decides, as looking at every one would make each call wait for a GPU."""

    def to_dict(self) -> dict[str, Any]:
        """The plain data that a saved module stores for this boundary."""
        return {"dtype": self.dtype and str(self.dtype).removeprefix("torch."), "fits": dict(self.fits)}

    @classmethod
    def from_dict(cls, record: dict[str, Any]) -> "Boundary":
        return cls(record["dtype"] and getattr(torch, record["dtype"]), record["fits"])

    def call(self, run: Callable[[Any, Any], Any], args: Any, kwargs: Any) -> Any:
        """Calls `run` with float32 copies of the 16-bit arguments, and copies back what it writes to them."""
        if torch_internals.any_autocast_enabled() and self.overrides_autocast():
            with torch_internals.autocast_disabled():
                return _in_float32(run, args, kwargs)
        return run(args, kwargs) if self.dtype is None else _in_float32(run, args, kwargs)

    def traced_call(self, run: Callable[[Any, Any], Any], args: Any, kwargs: Any) -> Any:
        """Call `run` with float32 copies of the 16-bit arguments, under an outer tracer.

        Writes to the copies cannot be detected there, so nothing is copied back.
        """
        if devices := self.overrides_autocast():
            with torch.autocast(devices[0], enabled=False):
                return self.traced_call(run, *to_float32((args, kwargs)))
        return run(args, kwargs) if self.dtype is None else run(*to_float32((args, kwargs)))

    def overrides_autocast(self) -> list[str]:
        """The devices on which the caller's autocast would run the unscaled weights in a 16-bit type."""
        return [
            device
            for device in _DEVICES
            if torch.is_autocast_enabled(device)
            and (self.dtype is not None or torch.get_autocast_dtype(device) == torch.float16)
        ]

    def results(self, result: Any, *, is_real: bool = True) -> Any:
        """Casts the model's float32 results to `dtype`, except those that are too large for float16."""
        if self.dtype is None and (self.fits or not is_real):  # They are noted for a later `half()`.
            return result
        leaves, structure = flatten(result)
        for index, leaf in enumerate(leaves):
            if isinstance(leaf, Tensor) and leaf.dtype == torch.float32:
                key = index, len(leaves)
                if is_real and key not in self.fits and leaf.numel():
                    peak = leaf.detach().nan_to_num(0, 0, 0).abs().max().item()
                    self.fits[key] = peak * LEAST_HEADROOM <= torch.finfo(torch.float16).max
                if self.dtype == torch.bfloat16 or (self.dtype and self.fits.get(key)):
                    leaves[index] = leaf.to(self.dtype)
        return result if self.dtype is None else torch_internals.pytree.tree_unflatten(leaves, structure)


def _in_float32(run: Callable[[Any, Any], Any], args: Any, kwargs: Any) -> Any:
    given, structure = flatten((args, kwargs))
    if not any(map(_is_half, given)):
        return run(args, kwargs)
    with torch.inference_mode(False):  # An inference tensor would not count the writes to it.
        copies = {id(x): x.float() for x in given if _is_half(x)}
    result = run(*torch_internals.pytree.tree_unflatten([copies.get(id(x), x) for x in given], structure))
    for x in given:
        if id(x) in copies and torch_internals.write_count(copies[id(x)]):
            x.copy_(copies[id(x)])
    return result


def require_whole(module: nn.Module, name: str) -> None:
    """Refuses a model with a float16 parameter, as from `half()` on one layer, which would run unscaled."""
    for path, parameter in module.named_parameters(prefix=name):
        if parameter.dtype == torch.float16:
            raise NormfuseError(
                f"{path} was cast to float16 on its own and would run unscaled, so load the float32 "
                "weights again, and call half() on the whole model."
            )


def to_float32(value: Any) -> Any:
    """Casts the float16 and bfloat16 tensors in a nested value to float32."""
    leaves, structure = flatten(value)
    return torch_internals.pytree.tree_unflatten([x.float() if _is_half(x) else x for x in leaves], structure)


def to_half(value: Any, dtype: torch.dtype) -> Any:
    leaves, structure = flatten(value)
    found = [x.to(dtype) if isinstance(x, Tensor) and x.dtype == torch.float32 else x for x in leaves]
    return torch_internals.pytree.tree_unflatten(found, structure)


def in_float32(model: nn.Module) -> nn.Module:
    """The model itself, or a float32 copy of one that was loaded in a 16-bit type."""
    return own_copy(model).float() if any(map(_is_half, model.parameters())) else model


def type_after(convert: Callable[[Tensor], Tensor]) -> torch.dtype | None:
    """The type that a function of `Module.to` or its kin gives to floats. None if it leaves types alone."""
    found = {convert(torch.empty(0, dtype=dtype)).dtype for dtype in (torch.float16, torch.float32)}
    return found.pop() if len(found) == 1 else None


def keeping_float32(convert: Callable[[Tensor], Tensor]) -> Callable[[Tensor], Tensor]:
    """Wraps a conversion of `Module.to`, so that it moves floats to its device but leaves them float32."""

    def move(tensor: Tensor) -> Tensor:
        if not tensor.is_floating_point():
            return convert(tensor)
        return tensor.to(convert(tensor.new_empty(0)).device, torch.float32)

    return move


def flatten(value: Any) -> tuple[list[Any], Any]:
    """Flattens tuples, lists and dicts. Other objects, such as a cache, stay whole to keep their identity."""
    return torch_internals.pytree.tree_flatten(value, is_leaf=_is_whole)


def _is_whole(value: Any) -> bool:
    return not isinstance(value, tuple | list | dict)


def _is_half(value: Any) -> bool:
    return isinstance(value, Tensor) and value.dtype in HALF_TYPES
