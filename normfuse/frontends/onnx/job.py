"""An ONNX model on its way through the pipeline."""

from collections import Counter
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import Any

import onnx_ir as ir

from normfuse import kernels
from normfuse.errors import NormfuseError
from normfuse.frontends.job import Attempt, Calibration, Change, Compile
from normfuse.frontends.onnx import files, prepare
from normfuse.frontends.onnx.blame import blaming_if_invalid
from normfuse.frontends.onnx.editing import unlist_initializers
from normfuse.frontends.onnx.kernel_bodies import has_body
from normfuse.frontends.onnx.opset import convert
from normfuse.frontends.onnx.protos import with_default_domain
from normfuse.frontends.onnx.read import convertible_graphs, read
from normfuse.frontends.onnx.write import OnnxWriter
from normfuse.frontends.onnx.write_target import OnnxTarget
from normfuse.kernels.ort_library import library_for
from normfuse.passes.compiler import Compiled
from normfuse.passes.ir.graph import Graph
from normfuse.passes.remarks import Outcome
from normfuse.passes.spec import KernelSpec

_FIRST_CONVERTED_OPSET = 9
"""The first opset that can be rescaled or converted. Earlier ones lack broadcasting or `Where`."""


class OnnxJob:
    def __init__(
        self,
        model: Any,
        inputs: Any,
        target: str | None,
        opset: int | None,
        freeze_initializers: bool,
        avoided: Collection[str] = (),
    ) -> None:
        self.original, self.target = with_default_domain(files.load(model)), target or "portable"
        self._avoided = frozenset(avoided)
        self._inputs, self._wants_ir = inputs, isinstance(model, ir.Model)
        if freeze_initializers and prepare.listed_initializers(self.original):
            unlist_initializers(self.original)
        with blaming_if_invalid(self.original):
            conversion = convert(self.original, opset, avoided)
            converted = conversion.after if conversion else self.original
            self._unchanged, self._prepared = (
                prepare.with_port_names(converted),
                prepare.for_reading(converted),
            )
        self._converting = (
            [Change(conversion.before, conversion.after, conversion.regions, inputs)] if conversion else []
        )
        self._convertible: list[str] = []

    def attempt(self, compile_: Compile) -> Attempt:
        with blaming_if_invalid(self.original):
            return self._attempt(compile_)

    def _attempt(self, compile_: Compile) -> Attempt:
        model = self._prepared.clone()
        opset = model.opset_imports.get("", 1)

        def has_kernel(spec: KernelSpec) -> bool:
            return kernels.supports(spec, self.target, "onnx") and has_body(spec, opset)

        target = OnnxTarget(None if self.target == "portable" else has_kernel, opset, self._avoided)

        def compile_all(graphs: dict[ir.Graph, Graph]) -> list[Compiled]:
            return [compile_(graph, target, f"{index}/") for index, graph in enumerate(graphs.values())]

        if listed := prepare.listed_initializers(model):
            unlist_initializers(frozen := self._prepared.clone())
            possible = _progress(compile_all(read(frozen)))
        graphs = read(model)
        compiled = compile_all(graphs)
        convertible = set(convertible_graphs(model.graph))
        self._convertible = [f"{index}/" for index, origin in enumerate(graphs) if origin in convertible]
        remarks = [remark for result in reversed(compiled) for remark in result.remarks]
        notes = [note for result in compiled for note in result.notes]
        if listed and possible > _progress(compiled):
            notes.append(
                f"The model lists {len(listed)} of its weights as inputs, which a caller may override. "
                "If none does, --freeze-initializers takes out more normalization."
            )
        if all(
            graph.as_read.issuperset(each.nodes)
            for graph, each in zip(graphs.values(), compiled, strict=True)
        ):
            return Attempt(self._unchanged, remarks, notes, self._converting)
        writer = OnnxWriter(model, target, self.target)
        for (origin, graph), result in zip(graphs.items(), compiled, strict=True):
            writer.write(origin, graph, result.nodes)
        writer.finish()
        regions = [region for result in compiled for region in result.regions]
        change = Change(self._prepared, model, regions, self._inputs)
        return Attempt(prepare.with_port_names(model), remarks, notes, [*self._converting, change])

    def start_conversion(self, attempt: Attempt, dtype: str, samples: Sequence[Any]) -> list[Calibration]:
        if (opset := attempt.model.opset_imports.get("", _FIRST_CONVERTED_OPSET)) < _FIRST_CONVERTED_OPSET:
            raise NormfuseError(
                f"A model of opset {opset} cannot be rescaled or converted, so add --opset 13 or later."
            )
        self._converting = []  # The new opset has been checked.
        written = next(
            (each.after for each in attempt.changes if each.before is self._prepared), self._prepared
        )
        examples = [each for each in (self._inputs, *samples) if each is not None]
        return [Calibration(self._convertible, written, examples)]

    def release(self) -> None:
        """Free nothing, since the result reads the original's weights when it is delivered or saved."""

    def deliver(self, model: ir.Model) -> Any:
        return model if self._wants_ir else files.to_proto(model)

    def save(self, model: Any, path: Path) -> list[Path]:
        model = model if isinstance(model, ir.Model) else files.load(model)
        return files.save(model, path, library_for(model))


def _progress(compiled: list[Compiled]) -> tuple[int, int]:
    """How many norms are gone, and how many are fused."""
    outcomes = Counter(remark.outcome for result in compiled for remark in result.remarks)
    return outcomes[Outcome.FOLDED] + outcomes[Outcome.BAKED], outcomes[Outcome.FUSED]
