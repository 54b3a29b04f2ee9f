"""read -> passes -> write -> verify"""

import os
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any

from normfuse import verification
from normfuse.atomic import check_destination
from normfuse.bisection import Bisection
from normfuse.errors import NormfuseError
from normfuse.frontends.job import Attempt, Job
from normfuse.passes.committer import skips
from normfuse.passes.compiler import PASSES, Compiled, compile_graph
from normfuse.passes.graph import Graph
from normfuse.passes.target import Target
from normfuse.report import Report
from normfuse.report.progress import stage

TARGETS = ("portable", "cpu", "cuda")
LATER_STEPS = ("int8",)


@dataclass(frozen=True)
class Result:
    report: Report
    _job: Job = field(repr=False)
    _rewritten: Any = field(repr=False)

    @cached_property
    def model(self) -> Any:
        """The optimized model, of the kind that came in."""
        return self._job.deliver(self._rewritten)

    def save(self, path: str | os.PathLike[str]) -> list[Path]:
        """Write the model, all or nothing, and return the files written. A torch model is written as .pt2."""
        check_destination(Path(path))
        # An ONNX model that nobody has asked for yet goes to disk one weight at a time.
        return self._job.save(vars(self).get("model", self._rewritten), Path(path))


def optimize(
    model: Any,
    example_inputs: Any = None,
    *,
    target: str | None = None,
    opset: int | None = None,
    freeze_initializers: bool = False,
    ready_for: str | None = None,
    skip: str | Iterable[str] = (),
    verify: bool = True,
    shapes: Mapping[str, Sequence[int]] | None = None,
) -> Result:
    """A model that computes the same function with as little normalization work as algebra allows.

    Args:
        model: an `nn.Module`, `fx.GraphModule`, `ExportedProgram`, `onnx.ModelProto` or `onnx_ir.Model`,
            or the path of an .onnx or .pt2 file. It is not changed.
        example_inputs: a tensor, a tuple or a dict by name. Optional where the model declares its inputs.
        target: "portable" for standard operators only; "cpu" or "cuda" for generated kernels too. A live
            module defaults to its device, and anything else to "portable".
        opset: convert an ONNX model to this opset first.
        freeze_initializers: treat the weights that an ONNX model also lists as inputs as constants.
        ready_for: "int8" to decline the rewrites that would make a later quantization less accurate.
        skip: globs of passes ("bake", "fold", "merge", "fuse") or layers to leave alone.
        verify: check the result, and do without any rewrite that fails.
        shapes: by input name, the shapes of the inputs that are generated for that check.
    """
    if ready_for not in (None, *LATER_STEPS):
        raise NormfuseError(
            f"A model cannot be made ready for {ready_for!r}, so choose {', '.join(LATER_STEPS)}."
        )
    with stage("Reading the model"):
        job = _open(model, example_inputs, target, opset, freeze_initializers)
    globs = [skip] if isinstance(skip, str) else list(skip)

    def attempt_without(dropped: Collection[str]) -> Attempt:
        with stage("Rewriting"):
            return _attempt(job, globs, dropped, ready_for)

    if verify:
        compare = partial(
            verification.compare_outputs, job.original, example_inputs=example_inputs, shapes=shapes
        )
        attempt, verdict = Bisection(attempt_without, compare, shapes).first_sound_attempt()
    else:
        attempt, verdict = attempt_without(()), None
    return Result(
        Report(tuple(attempt.remarks), job.target, tuple(attempt.notes), verdict), job, attempt.model
    )


def inspect(model: Any, example_inputs: Any = None, **options: Any) -> Report:
    """What `optimize` would do with the same arguments. Nothing is checked, and no kernel is built."""
    return optimize(model, example_inputs, **{**options, "verify": False}).report


def _attempt(job: Job, skip: Collection[str], dropped: Collection[str], ready_for: str | None) -> Attempt:
    names = set(PASSES)

    def compile_(graph: Graph, target: Target, label: str) -> Compiled:
        names.update(node.name for node in graph.original)
        return compile_graph(graph, target, label, skip=skip, dropped=dropped, ready_for=ready_for)

    attempt = job.attempt(compile_)
    idle = [glob for glob in skip if not any(skips(glob, name) for name in names)]
    notes = [f"Nothing was skipped for {glob!r}, which names no pass and no layer." for glob in idle]
    return replace(attempt, notes=[*notes, *attempt.notes])


def _open(model: Any, inputs: Any, target: str | None, opset: int | None, freeze_initializers: bool) -> Job:
    """Each framework is imported only for a model of its own."""
    if target not in (None, *TARGETS):
        raise NormfuseError(f"There is no target {target!r}, so choose one of {', '.join(TARGETS)}.")
    packages = {kind.__module__.partition(".")[0] for kind in type(model).__mro__}
    is_path = isinstance(model, str | os.PathLike)
    if packages & {"onnx", "onnx_ir"} or (is_path and Path(model).suffix != ".pt2"):
        from normfuse.frontends.onnx.job import OnnxJob

        return OnnxJob(model, inputs, target, opset, freeze_initializers)
    if not is_path and "torch" not in packages:
        raise NormfuseError(
            f"A {type(model).__name__} is no model, so pass a torch or ONNX model, or a path."
        )
    if opset is not None:
        raise NormfuseError("Only an ONNX model has an opset, so leave that option out.")
    if freeze_initializers:
        raise NormfuseError("Only an ONNX model has initializers to freeze, so leave that option out.")
    try:
        from normfuse.frontends.torch.job import TorchJob
    except ModuleNotFoundError as error:
        raise NormfuseError("A .pt2 file needs torch, so install normfuse with its [torch] extra.") from error
    return TorchJob(model, inputs, target)
