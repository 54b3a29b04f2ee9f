"""An exported program on its way through the pipeline."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from torch.export import ExportedProgram

from normfuse.errors import NormfuseError
from normfuse.frontends.job import Attempt, Calibration, Change, Compile
from normfuse.frontends.torch import exported, files, probing
from normfuse.frontends.torch.rewriting import nested_norms, rewrite


class ProgramJob:
    def __init__(self, program: ExportedProgram, inputs: Any, target: str | None) -> None:
        if callable(inputs):
            raise NormfuseError("A program has one entry point, so give its inputs instead of a function.")
        self.original: Any = program
        self.target = target or "portable"
        self._flat, self._inputs = exported.flatten_with_inputs(program, inputs)

    def attempt(self, compile_: Compile) -> Attempt:
        before = self._flat.graph
        after, compiled = rewrite(before, self.target, compile_)
        with probing.neutral_modes():
            # A portable program keeps its layouts anyway, and the next tool wants no extra operators.
            keeps_strides = bool(compiled.regions) and self.target != "portable"
            program = exported.build_program(self.original, self._flat, after, keeps_strides=keeps_strides)
        change = Change(before, after, compiled.regions, self._inputs)
        return Attempt(program, [*compiled.remarks, *nested_norms(before)], compiled.notes, [change])

    def start_conversion(self, attempt: Attempt, dtype: str, samples: Sequence[Any]) -> list[Calibration]:
        examples = [self._inputs, *exported.flat_inputs(self.original, self._flat, samples)]
        return [Calibration(attempt.labels, attempt.changes[0].after, examples)]

    def release(self) -> None:
        self.original = None
        del self._flat

    def deliver(self, model: Any) -> Any:
        return model

    def save(self, model: Any, path: Path) -> list[Path]:
        return files.save(model, path)
