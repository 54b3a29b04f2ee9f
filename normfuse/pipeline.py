"""read -> passes -> write -> tune -> verify"""

import os
import warnings
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from importlib import import_module
from pathlib import Path
from typing import Any

from normfuse import narrowing, paths, threads, verification
from normfuse.atomic import together
from normfuse.attempts import Pair, settle, settle_narrow
from normfuse.errors import NormfuseError
from normfuse.formats import saved_module
from normfuse.frontends.job import Attempt, GraphOptimizer, Job, LaterGraph, LiveJob, Narrowable
from normfuse.options import Options
from normfuse.report import Report
from normfuse.report.progress import stage
from normfuse.report.report import check_report_format
from normfuse.trust import trusting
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
        if self._options.narrows:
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
            attempt, verdict = settle(job, options, job.pair, tries_kernels=False)
            remarks = list(attempt.remarks)
            # The layers' names show most norms. A hand-written one shows only in a graph.
            if {each.name for each in self.report.remarks} - {each.name for each in remarks}:
                remarks += job.also_left(
                    attempt, inspect(attempt.model, job.example_inputs, target="portable").remarks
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


def optimize(
    model: Any,
    example_inputs: Any = None,
    *,
    samples: Iterable[Any] | None = None,
    target: str | None = None,
    opset: int | None = None,
    avoid: str | Iterable[str] = (),
    freeze_initializers: bool = False,
    ready_for: str | None = None,
    dtype: str | None = None,
    skip: str | Iterable[str] = (),
    verify: bool = True,
    shapes: Mapping[str, Sequence[int]] | None = None,
    trust: bool = False,
    max_error: float | Mapping[str, float] | None = None,
    min_cosine: float | None = None,
    min_top1: float | None = None,
    rtol: float | None = None,
    atol: float | None = None,
    only_inputs: bool = False,
    tokenizer: str | os.PathLike[str] | None = None,
) -> Result:
    """A model that computes the same function with as little normalization work as algebra allows.

    Args:
        model: an `nn.Module`, `fx.GraphModule`, `ExportedProgram`, `onnx.ModelProto` or `onnx_ir.Model`,
            the path of an .onnx or .pt2 file, or the folder or hub id of a transformers or diffusers
            checkpoint. It is not changed.
        example_inputs: a tensor, a tuple, a dict by name or the path of an .npz file. Optional where the
            model declares its inputs. For a module, also a function that takes the model and uses it.
        samples: further inputs, or paths of files and folders, on which the result is checked, and a
            module is traced ahead of its calls. Without an example, the first one serves as it.
        target: "portable" for standard operators only; "cpu" or "cuda" for generated kernels too. A live
            module defaults to its device, and anything else to "portable".
        opset: convert an ONNX model to this opset first.
        avoid: the names of ONNX norm operators to write as primitive ones, for a runtime that lacks them.
        freeze_initializers: treat the weights that an ONNX model also lists as inputs as constants.
        ready_for: a later step by another tool. "int8" makes the exact rewrites that help it, and declines
            those that harm it. "float16" rescales, exactly, so that no value overflows. The types stay.
            "float32" says that no such step follows, so a scaler of widely differing features folds too.
        dtype: "float16" to rescale and then convert, or "bfloat16" to convert. The ranges are measured on
            the example and the samples, or else on generated inputs. "int8" makes an ONNX model ready, and
            has ONNX Runtime quantize it.
        skip: globs of passes, such as "fold", "fuse" or "layout", or of layers to leave alone.
        verify: check the result, and do without any rewrite that fails.
        shapes: by input name, the shapes of the inputs that are generated for that check.
        trust: load a .pt2 file or a checkpoint even if that runs code which it holds.
        max_error, min_cosine, min_top1, rtol, atol, only_inputs: what the whole model has to meet, as for
            `verify`.
        tokenizer: for .txt files of inputs: its file, folder or hub id, unless it lies beside the model.
    """
    gates = Gates(max_error, min_cosine, min_top1, rtol, atol, only_inputs)
    options = Options(
        target,
        opset,
        freeze_initializers,
        ready_for,
        skip,
        verify,
        shapes,
        trust,
        dtype,
        gates,
        tokenizer,
        avoid,
    )
    return _run(model, example_inputs, options, samples, tries_kernels=True)


def rewrite(model: Any, example_inputs: Any = None, *, samples: Any = None, **options: Any) -> Result:
    """`optimize`, whatever this machine is: nothing is checked, and no kernel is built or timed."""
    return _run(
        model, example_inputs, Options.of(**{**options, "verify": False}), samples, tries_kernels=False
    )


def inspect(model: Any, example_inputs: Any = None, **options: Any) -> Report:
    """What `optimize` would do with the same arguments. Nothing is checked, and no kernel is built."""
    if paths.is_checkpoint(model) and not (options.get("dtype") or options.get("ready_for")):
        options["dtype"] = "float16"  # Nothing else can be done to a checkpoint.
    return rewrite(model, example_inputs, **options).report


def verify(
    a: Any, b: Any, example_inputs: Any = None, *, trust: bool = False, **options: Any
) -> verification.Verdict:
    """Check that `b` computes what `a` does, at the outputs and wherever the two differ in form.

    Args:
        trust: load a .pt2 file or a checkpoint even if that runs code which it holds.
        options: `samples`, `max_error`, `min_cosine`, `min_top1`, `rtol`, `atol`, `only_inputs`,
            `tokenizer`, `shapes` and `seed`, as for `normfuse.verification.verify`.
    """
    with trusting(trust), threads.turn():
        if paths.is_checkpoint(a) and paths.is_checkpoint(b):
            seed, samples = options.pop("seed", 0), options.pop("samples", None)
            return _checkpoints().compare(a, b, example_inputs, samples, Options.of(**options), seed)
        a, b = (
            _checkpoints().Checkpoint(each).load() if paths.is_checkpoint(each) else each for each in (a, b)
        )
        return verification.verify(a, b, example_inputs, **options)


def freeze(model: Any) -> Any:
    """End all tracing and folding for a module that `optimize` has returned, and return it.

    From then on no call stalls. One that no graph covers runs the model's own code, and after its weights
    have changed its norms are no longer folded. Warm it up first with the calls that it is to serve.
    """
    if not paths.comes_from(model, "torch") or not hasattr(model, "modules"):
        raise NormfuseError(
            f"A {type(model).__name__} cannot be frozen, so pass the module in `result.model`."
        )
    from normfuse.modules import forward

    forward.freeze(model)
    return model


def _run(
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
            run = _convert_module if is_module and options.narrows else _compile
            result = run(model, example_inputs, samples, options, tries_kernels)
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
    """`conclude` has the last word on the rewritten model."""
    optimizer = _Optimizer(options)

    def pair(rewritten: Any) -> tuple[Any, Any, Any]:
        if isinstance(job, LiveJob):
            return job.pair(rewritten, example_inputs)
        return job.original, rewritten, example_inputs

    with stage("Reading the model"), trusting(options.trust):
        job = _open(model, example_inputs, samples, optimizer)
    attempt, verdict = optimizer.settle(job, pair, samples, tries_kernels=tries_kernels)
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
        narrowing=attempt.narrowing,
        quantization=attempt.quantization,
    )
    return Result(report, job, attempt.model, (), options)


def _convert_module(
    model: Any, example_inputs: Any, samples: Any, options: Options, tries_kernels: bool
) -> Result:
    """In its own layers, before the exact passes. Where those cannot hold it, in its traced graphs."""
    from normfuse.checkpoints import module

    try:
        found = module.convert(model, [example_inputs, *narrowing.loaded(samples or ())], options)
        gates = Gates(only_inputs=options.gates.only_inputs)
        exact = replace(options, dtype=None, is_rescaled=True, gates=gates)
        example, *others = found.inputs
        result = _compile(found.model, example, others or None, exact, tries_kernels, found.conclude)
        notes, outcome = found.notes, found.narrowing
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
        job = _checkpoints().CheckpointJob(source, example_inputs, samples, options)
    report = Report(tuple(job.remarks), job.target, tuple(job.notes), job.verdict, narrowing=job.narrowing)
    return Result(report, job, None, (), options)


def _checkpoints() -> Any:
    try:
        return import_module("normfuse.checkpoints.job")
    except ModuleNotFoundError as error:
        raise NormfuseError(
            f"A checkpoint needs {error.name}, so install normfuse with its [torch] extra."
        ) from error


@dataclass(frozen=True)
class _Optimizer:
    """An optimized module carries this, for the calls and the weights that it meets later."""

    options: Options
    peaks: narrowing.Peaks = field(default_factory=dict)

    @property
    def narrows(self) -> bool:
        return self.options.narrows

    @property
    def converts(self) -> bool:
        return self.options.dtype is not None

    def __call__(self, graph: LaterGraph) -> tuple[Attempt, Verdict | None]:
        options = replace(self.options, gates=self.options.gates.for_inner_graphs())
        return replace(self, options=options).settle(graph, graph.pair, None, tries_kernels=True)

    def settle(
        self, job: Narrowable, pair: Pair, samples: Any, *, tries_kernels: bool
    ) -> tuple[Attempt, Verdict | None]:
        if self.options.is_for_int8:
            from normfuse.quantizing.settling import settle_int8

            return settle_int8(job, self.options, pair, samples, tries_kernels=tries_kernels)
        if self.narrows:
            return settle_narrow(
                job, self.options, pair, samples, peaks=self.peaks, tries_kernels=tries_kernels
            )
        return settle(job, self.options, pair, samples, tries_kernels=tries_kernels)

    def converting_to(self, dtype: str | None) -> "_Optimizer":
        return replace(
            self, options=replace(self.options, dtype=dtype, ready_for=None if dtype else "float16")
        )

    def to_dict(self) -> dict[str, Any]:
        options = self.options.to_dict() | {"is_rescaled": self.options.is_rescaled}
        return saved_module.encode(options, narrowing.encode_peaks(self.peaks))


def restore_optimizer(record: Mapping[str, Any]) -> GraphOptimizer:
    """Saved modules of version 2 name this function."""
    options, peaks = saved_module.decode(record)
    return _Optimizer(Options.of(**options), narrowing.decode_peaks(peaks))


def restore_forward(record: Mapping[str, Any], *parts: Any) -> Any:
    from normfuse.modules import forward

    return forward.restore(restore_optimizer(record), record, *parts)


def _open(model: Any, inputs: Any, samples: Any, optimizer: _Optimizer) -> Job:
    """Each framework is imported only for a model of its own."""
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
    traced = (each for sample in samples or () for each in narrowing.loaded([sample]))
    return open_job(model, inputs, options.target, optimizer, traced)
