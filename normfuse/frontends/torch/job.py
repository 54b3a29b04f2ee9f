"""A torch model on its way through the pipeline."""

import os
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

from torch import fx, nn

from normfuse import kernels
from normfuse.errors import NormfuseError
from normfuse.frontends.job import Attempt, Change, Compile
from normfuse.frontends.torch import files
from normfuse.frontends.torch.capture import capture
from normfuse.frontends.torch.read import read
from normfuse.frontends.torch.write import copy_of, write
from normfuse.frontends.torch.write_target import TorchTarget
from normfuse.passes.compiler import PASSES, Compiled, compile_graph
from normfuse.passes.remarks import Outcome, Reason, Remark

_KERNEL_DEVICES = ("cpu", "cuda")


class TorchJob:
    def __init__(self, model: Any, inputs: Any, target: str | None) -> None:
        self.original = files.load(model) if isinstance(model, str | os.PathLike) else model
        self._capture = capture(self.original, inputs)
        stays_here = isinstance(self.original, nn.Module) and self._capture.device in _KERNEL_DEVICES
        self.target = target or (self._capture.device if stays_here else "portable")

    def attempt(self, compile_: Compile) -> Attempt:
        remarks, notes, changes = [], [], []
        for part in self._capture.parts:
            graph, compiled = rewrite(part.graph, self.target, compile_, part.name)
            remarks += [*compiled.remarks, *_nested_norms(part.graph, part.name)]
            notes += compiled.notes
            changes.append(Change(part.graph, graph, compiled.regions, part.inputs))
        model = self._capture.assemble([change.after for change in changes])
        return Attempt(model, [*remarks, *self._capture.remarks], [*notes, *self._capture.notes], changes)

    def deliver(self, model: Any) -> Any:
        return model

    def save(self, model: Any, path: Path) -> list[Path]:
        if path.suffix == ".onnx":
            raise NormfuseError(
                f"A torch model is written as .pt2, so for {path} use torch.onnx.export on it."
            )
        files.save(model, path)
        return [path]


def rewrite(
    module: fx.GraphModule, device: str, compile_: Compile, name: str = ""
) -> tuple[fx.GraphModule, Compiled]:
    """A rewritten copy of a flat graph."""
    target = TorchTarget(
        partial(kernels.supports, device=device, host="torch") if device in _KERNEL_DEVICES else None
    )
    module = copy_of(module)
    graph = read(module, name)
    compiled = compile_(graph, target, f"{name}/")
    write(module, graph, compiled.nodes, target)
    return module, compiled


def _nested_norms(module: fx.GraphModule, name: str) -> Iterator[Remark]:
    """The bodies of `cond`, loops and autocast blocks get their weights as arguments, and stay."""
    for body in module.modules():
        if body is not module and isinstance(body, fx.GraphModule):
            for found in compile_graph(read(body, name), TorchTarget(None), skip=PASSES).remarks:
                detail = "it lies inside a branch, a loop or an autocast block"
                yield Remark(found.name, found.kind, Outcome.KEPT, detail, Reason.NOT_CAPTURED)


def fuse_graph(module: fx.GraphModule, device: str) -> fx.GraphModule:
    """Norms in kernels, with no weight changed or copied."""
    return rewrite(module, device, partial(compile_graph, skip=("bake", "fold", "merge")))[0]
