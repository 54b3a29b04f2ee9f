"""An ONNX model on its way through the pipeline."""

from functools import partial
from pathlib import Path
from typing import Any

import onnx_ir as ir

from normfuse import kernels
from normfuse.errors import NormfuseError
from normfuse.frontends.job import Attempt, Change, Compile
from normfuse.frontends.onnx import files, prepare
from normfuse.frontends.onnx.read import read
from normfuse.frontends.onnx.write import Writer
from normfuse.frontends.onnx.write_target import OnnxTarget
from normfuse.kernels.ort_library import library_for


class OnnxJob:
    def __init__(
        self, model: Any, inputs: Any, target: str | None, opset: int | None, freeze_initializers: bool
    ) -> None:
        self.original, self.target = files.load(model), target or "portable"
        self._inputs, self._wants_ir = inputs, isinstance(model, ir.Model)
        self._unchanged = self.original if opset is None else prepare.upgrade(self.original, opset)
        self._prepared = prepare.for_reading(self._unchanged)

    def attempt(self, compile_: Compile) -> Attempt:
        model = self._prepared.clone()
        has_kernel = (
            None if self.target == "portable" else partial(kernels.supports, device=self.target, host="onnx")
        )
        target = OnnxTarget(has_kernel, model.opset_imports.get("", 1))
        graphs = read(model)
        compiled = [compile_(graph, target, f"{index}/") for index, graph in enumerate(graphs.values())]
        remarks = [remark for result in reversed(compiled) for remark in result.remarks]
        notes = [note for result in compiled for note in result.notes]
        if not (regions := [region for result in compiled for region in result.regions]):
            return Attempt(self._unchanged, remarks, notes, [])
        writer = Writer(model, target, self.target)
        for (host, graph), result in zip(graphs.items(), compiled, strict=True):
            writer.write(host, graph, result.nodes)
        writer.finish()
        return Attempt(model, remarks, notes, [Change(self._prepared, model, regions, self._inputs)])

    def deliver(self, model: ir.Model) -> Any:
        return model if self._wants_ir else files.to_proto(model)

    def save(self, model: Any, path: Path) -> list[Path]:
        if path.suffix == ".pt2":
            raise NormfuseError(f"An ONNX model cannot be written as {path}, so end the name in .onnx.")
        model = model if isinstance(model, ir.Model) else files.load(model)
        return files.save(model, path, library_for(model))
