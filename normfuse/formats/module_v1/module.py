"""The modules that a file of version 1 loads as."""

from collections.abc import Callable
from typing import Any, Self

import torch
from torch import nn

from normfuse import torch_internals
from normfuse.errors import NormfuseError
from normfuse.formats import templates
from normfuse.formats.module_v1.executable import Executable

FORMAT_VERSION = 1
_LIVE_PROPERTIES = ("device", "dtype")


class OptimizedModule(nn.Module):
    """Holds the live weights under their original names, and runs one graph on them.

    Each instance has a class of its own, because `forward` is generated with the original's signature.
    """

    _executable: Executable
    _dtype: torch.dtype | None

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
        """Apply a conversion such as `.to()` or `.half()`, and recompile `forward` if the dtype changed."""
        dtype = self._dtype and fn(torch.empty(0, dtype=self._dtype)).dtype
        super()._apply(fn, recurse)
        if dtype != self._dtype:
            self._dtype = dtype
            self._compile()
        return self

    def __getattr__(self, name: str) -> Any:
        if name in _LIVE_PROPERTIES and (weight := next(self.parameters(), None)) is not None:
            return torch_internals.tables(self)["_modules"].get(name, getattr(weight, name))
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


class Gate(OptimizedModule):
    """A module that checks a call's arguments, and returns the tensors in them."""

    convertible = True

    def _apply(self, fn: Callable[[torch.Tensor], torch.Tensor], recurse: bool = True) -> Self:
        if not self.convertible and fn(torch.empty(0, dtype=self._dtype)).dtype != self._dtype:
            raise NormfuseError(
                f"This graph names {self._dtype} itself; convert the original, then optimize it."
            )
        return super()._apply(fn, recurse)


class Rebuild(nn.Module):
    """A module that gives flat results the structure that the original model returned."""

    def __init__(self, template: templates.Template) -> None:
        super().__init__()
        self.template = template

    def forward(self, *results: Any) -> Any:
        return templates.unflatten(results, self.template)
