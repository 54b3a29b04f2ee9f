"""One job from end to end: read, run the passes, write, tune and verify."""

import os
import warnings
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from importlib import import_module
from pathlib import Path
from typing import Any

from normfuse import verification
from normfuse.driver import calibration, paths
from normfuse.driver.attempts import rewrite_and_check
from normfuse.driver.optimizer import Optimizer
from normfuse.driver.options import Options
from normfuse.errors import NormfuseError
from normfuse.frontends.job import Job, LiveJob
from normfuse.report import Report
from normfuse.report.progress import stage
from normfuse.report.report import check_report_format
from normfuse.support import threads
from normfuse.support.atomic import together
from normfuse.support.trust import trusting
from normfuse.verification import Gates, Verdict
from normfuse.verification.inputs.samples import example_and_others
from normfuse.verification.running.runner import with_texts_encoded

_PLAIN_KINDS = ("batch norm", "frozen batch norm", "weight norm", "spectral norm", "weight standardization")


@dataclass(frozen=True)
class Result:
    report: Report
    _job: Any = field(repr=False)
    _rewritten: Any = field(repr=False)
    _reads: Sequence[paths.Use] = field(repr=False)
    _options: Options = field(repr=False)

    @cached_property
    def model(self) -> Any:
        """The optimized model, of the kind that came in."""
        return self._job.deliver(self._rewritten)

    def plain(self) -> Any:
        """A copy of a module with the rewrites made in its layers, which needs no normfuse.

        Weight norm, spectral norm and weight standardization become plain weights, and a batch norm that is
        folded into a layer becomes `nn.Identity`. It is always checked. `plain_report` says what was left.
        """
        model, report = self._plain()
        vars(self)["plain_report"] = report
        if left := [each.name for each in report.remarks if each.reason and each.kind in _PLAIN_KINDS]:
            names = ", ".join(left[:4]) + (f" and {len(left) - 4} more" if len(left) > 4 else "")
            warnings.warn(f"The plain model keeps {names}; `plain_report` says why.", stacklevel=2)
        return model

    @cached_property
    def plain_report(self) -> Report:
        """What the latest `plain()` did to each norm, and its verdict."""
        return self._plain()[1]

    def _plain(self) -> tuple[Any, Report]:
        if not isinstance(self._job, LiveJob):
            raise NormfuseError('Only a module has layers to rewrite, so use `model` with target="portable".')
        if self._options.is_for_half:
            raise NormfuseError(
                "The model has no plain form, because only its traced graphs are rescaled, "
                "so use `model`, or save it as a .pt2 file."
            )
        from normfuse.modules.plain.job import PlainJob
        from normfuse.modules.rescaled.adapter import remove_casts

        with threads.turn():
            model, example = self._job.plain_source()
            remove_casts(model)
            job = PlainJob(model, example, self._options.globs)
            options = replace(self._options, verify=True, gates=Gates())
            attempt, verdict = rewrite_and_check(job, options, job.pair, tries_kernels=False)
            remarks = list(attempt.remarks)
            # The layers' names show most norms. A hand-written one shows only in a graph.
            if {each.name for each in self.report.remarks} - {each.name for each in remarks}:
                remarks += job.also_left(
                    attempt, rewrite(attempt.model, job.example_inputs, target="portable").report.remarks
                )
        notes = tuple(attempt.notes)
        return attempt.model, Report(
            tuple(remarks), job.target, notes, verdict, self.report.model, self.report.options
        )

    def save(
        self, path: str | os.PathLike[str], *, reports: Iterable[str | os.PathLike[str]] = ()
    ) -> list[Path]:
        """Write the model and any reports, all or nothing, and return the files written.

        A torch model is written as .pt2, and a checkpoint as a new folder. No file of the input is replaced,
        unless `path` is the input's own.
        """
        report_paths = [Path(report) for report in reports]
        spared = paths.check_output(self._job.original, self._reads, Path(path), report_paths)
        with together(sparing=spared):
            for report in report_paths:
                self.report.save(report)
            # An ONNX model that nobody has asked for yet goes to disk one weight at a time.
            written = self._job.save(vars(self).get("model", self._rewritten), Path(path))
        return [*written, *report_paths]


def check_save(model: Any, inputs: Any, path: Path, reports: Sequence[Path] = ()) -> None:
    """Refuse before the work what `Result.save` would refuse after it."""
    for report in reports:
        check_report_format(report)
    paths.check_output(model, paths.read_by(model, samples=inputs), path, reports)


def rewrite(model: Any, example_inputs: Any = None, *, samples: Any = None, **options: Any) -> Result:
    """Run `optimize` independently of this machine: nothing is checked, and no kernel is built or timed."""
    return run(
        model, example_inputs, Options.of(**{**options, "verify": False}), samples, tries_kernels=False
    )


def run(
    model: Any, example_inputs: Any, options: Options, samples: Any = None, *, tries_kernels: bool
) -> Result:
    example_inputs, samples = example_and_others(example_inputs, samples)
    reads = paths.read_by(model, example_inputs=example_inputs, samples=samples)
    inputs_file = os.fspath(example_inputs) if paths.is_path(example_inputs) else None
    name = os.fspath(model) if paths.is_path(model) else type(model).__name__
    with threads.turn():
        if paths.is_checkpoint(model):
            result = _convert_checkpoint(model, example_inputs, samples, options)
        else:
            with trusting(options.trust):
                encoded = with_texts_encoded(example_inputs, samples, [model], options.tokenizer)
                example_inputs, samples = example_and_others(*encoded)
            if paths.is_path(example_inputs):
                example_inputs = verification.load_inputs(example_inputs)
            is_module = paths.comes_from(model, "torch") and hasattr(model, "modules")
            convert = _convert_module if is_module and options.is_for_half else _compile
            result = convert(model, example_inputs, samples, options, tries_kernels)
    stated = options.to_dict() | {"target": result.report.target, "inputs": inputs_file}
    return replace(result, report=replace(result.report, model=name, options=stated), _reads=reads)


def _compile(
    model: Any,
    example_inputs: Any,
    samples: Any,
    options: Options,
    tries_kernels: bool,
    conclude: Callable[[Any, Verdict], Verdict] | None = None,
) -> Result:
    """Read, rewrite and check a model. `conclude`, if given, revises the verdict on the rewritten model."""
    optimizer = Optimizer(options)

    def pair(rewritten: Any) -> tuple[Any, Any, Any]:
        if isinstance(job, LiveJob):
            return job.pair(rewritten, example_inputs)
        return job.original, rewritten, example_inputs

    with stage("Reading the model"), trusting(options.trust):
        job = _open(model, example_inputs, samples, optimizer)
    attempt, verdict = optimizer.rewrite(job, pair, samples, tries_kernels=tries_kernels)
    if conclude and verdict is not None:
        verdict = conclude(attempt.model, verdict)
    coverage = job.finish(verdict) if isinstance(job, LiveJob) else list
    job.release()
    remarks, notes = tuple(attempt.remarks), tuple(attempt.notes)
    report = Report(
        remarks,
        job.target,
        notes,
        verdict,
        coverage=coverage,
        narrowing=attempt.conversion,
        quantization=attempt.quantization,
    )
    return Result(report, job, attempt.model, (), options)


def _convert_module(
    model: Any, example_inputs: Any, samples: Any, options: Options, tries_kernels: bool
) -> Result:
    """Convert a module in its own layers before the exact passes, or in its traced graphs if that fails."""
    module = import_checkpoints("module")
    try:
        found = module.convert(model, [example_inputs, *calibration.loaded(samples or ())], options)
        gates = Gates(only_inputs=options.gates.only_inputs)
        exact = replace(options, dtype=None, is_rescaled=True, gates=gates)
        example, *others = found.inputs
        result = _compile(found.model, example, others or None, exact, tries_kernels, found.conclude)
        notes, outcome = found.notes, found.conversion
    except module.NotInLayers as refusal:
        notes, outcome = [str(refusal)], None
    if outcome is None:
        result = _compile(model, example_inputs, samples, options, tries_kernels)
        notes = [module.mark_as_traced(result.model, *notes)]
    report = result.report
    return replace(
        result, report=replace(report, notes=(*notes, *report.notes), narrowing=outcome or report.narrowing)
    )


def _convert_checkpoint(source: Any, example_inputs: Any, samples: Any, options: Options) -> Result:
    with trusting(options.trust):
        job = import_checkpoints().CheckpointJob(source, example_inputs, samples, options)
    report = Report(tuple(job.remarks), job.target, tuple(job.notes), job.verdict, narrowing=job.conversion)
    return Result(report, job, None, (), options)


def import_checkpoints(name: str = "job") -> Any:
    """Import a module of `checkpoints`, which needs torch and SciPy."""
    try:
        return import_module(f"normfuse.driver.checkpoints.{name}")
    except ModuleNotFoundError as error:
        raise NormfuseError(
            f"This conversion needs {error.name}, so install normfuse with its [torch] extra."
        ) from error


def _open(model: Any, inputs: Any, samples: Any, optimizer: Optimizer) -> Job:
    """Open the job for an ONNX or torch model, importing only that model's framework."""
    options = optimizer.options
    if paths.is_onnx(model):
        from normfuse.frontends.onnx.job import OnnxJob

        return OnnxJob(
            model, inputs, options.target, options.opset, options.freeze_initializers, options.avoided
        )
    if not paths.is_path(model) and not paths.comes_from(model, "torch"):
        raise NormfuseError(
            f"A {type(model).__name__} is no model, so pass a torch or ONNX model, or a path."
        )
    if options.dtype == "int8":
        raise NormfuseError(
            "Only an ONNX model can be quantized, so export it first, or use --ready-for int8."
        )
    if options.opset is not None:
        raise NormfuseError("Only an ONNX model has an opset, so leave that option out.")
    if options.avoided:
        raise NormfuseError("--avoid names operators of ONNX, so export the model first.")
    if options.freeze_initializers:
        raise NormfuseError("Only an ONNX model has initializers to freeze, so leave that option out.")
    try:
        from normfuse.modules.job import open_job
    except ModuleNotFoundError as error:
        raise NormfuseError("A .pt2 file needs torch, so install normfuse with its [torch] extra.") from error
    traced = (each for sample in samples or () for each in calibration.loaded([sample]))
    return open_job(model, inputs, options.target, optimizer, traced)
