"""The PyTorch tools, each from a module to the end of its result's first call."""

import copy
from collections.abc import Callable
from functools import partial

import torch
import torch._inductor.config
from torch import nn
from torch.fx.experimental.optimization import fuse

import normfuse
from benchmarks import zoo
from benchmarks.field.measure import Run, Tool

Inputs = tuple[torch.Tensor, ...]


def _normfuse(model: nn.Module, inputs: Inputs) -> nn.Module:
    return normfuse.optimize(model, inputs, target="cpu", verify=False).model


def _compile(model: nn.Module, inputs: Inputs) -> Callable:
    """With no cache, so that the time is that of a first compilation on any run."""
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
    "normfuse, compiled": Tool("normfuse", lambda model, inputs: _compile(_normfuse(model, inputs), inputs)),
}
if not hasattr(torch.jit, "freeze"):  # It went with TorchScript.
    del TOOLS["jit.freeze"]


class Subject:
    def __init__(self, name: str) -> None:
        self._model, self._inputs = zoo.module(name)
        self.original = self.runner(self._model)
        self.expected = self.original()

    def optimize(self, tool: Tool) -> Callable:
        torch.compiler.reset()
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
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
            self._run(model)
        return sum(_is_norm(event) and not _inside_norm(event) for event in profile.events())


def _is_norm(event) -> bool:
    return "norm" in event.name or event.name in ("aten::rsqrt", "aten::addcmul")


def _inside_norm(event) -> bool:
    parent = event.cpu_parent
    return parent is not None and (_is_norm(parent) or _inside_norm(parent))
