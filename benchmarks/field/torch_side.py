"""The PyTorch tools, each from a module to the end of its result's first call."""

import copy
from collections.abc import Callable
from functools import partial

import torch
import torch._inductor.config
from torch import nn
from torch.fx.experimental.optimization import fuse
from torch.utils._python_dispatch import TorchDispatchMode

import normfuse
from benchmarks import zoo
from benchmarks.field.measure import Run, Tool

Inputs = tuple[torch.Tensor, ...]


def _normfuse(model: nn.Module, inputs: Inputs) -> nn.Module:
    return normfuse.optimize(model, inputs, target="cpu", verify=False).model


def _compile(model: nn.Module, inputs: Inputs) -> Callable:
    """With no cache, so that the time is that of a first compilation on any run."""
    torch.compiler.reset()
    compiled = torch.compile(model)
    with torch._inductor.config.patch(freezing=True, force_disable_caches=True), torch.no_grad():
        compiled(*inputs)
    return compiled


TOOLS = {
    "original": Tool("torch", lambda model, inputs: model),
    "normfuse": Tool("normfuse", _normfuse),
    "fx fuse": Tool("torch", lambda model, inputs: fuse(model)),
    "jit.freeze": Tool("torch", lambda model, inputs: torch.jit.freeze(torch.jit.trace(model, inputs))),
    "torch.compile": Tool("torch", _compile),
}


class Subject:
    def __init__(self, name: str) -> None:
        self._model, self._inputs = zoo.module(name)
        self.original = self.runner(self._model)
        self.expected = self.original()

    def optimize(self, tool: Tool) -> Callable:
        # Every tool gets weights of its own, so that none finds them in the processor's cache.
        with torch.no_grad():
            optimized = tool.apply(copy.deepcopy(self._model), self._inputs)
            optimized(*self._inputs)
        return optimized

    def runner(self, model: Callable) -> Run:
        return partial(self._run, model)

    @torch.no_grad()
    def _run(self, model: Callable) -> list:
        return [model(*self._inputs).numpy()]

    def norms(self, model: Callable) -> int | None:
        """The norm operators that one call runs. One that is spelled out shows by its reciprocal root."""
        if isinstance(model, torch._dynamo.OptimizedModule):
            return None
        with _NormCounter() as counter:
            self._run(model)
        return counter.count


class _NormCounter(TorchDispatchMode):
    count = 0

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        self.count += any(word in operator.name() for word in ("norm", "rsqrt", "addcmul"))
        return operator(*args, **(kwargs or {}))
