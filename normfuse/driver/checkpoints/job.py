"""Convert a checkpoint into a new one, with never more than one copy of the weights in memory."""

import gc
from collections.abc import Iterator
from dataclasses import replace
from os import PathLike
from pathlib import Path
from typing import Any

import torch

from normfuse.driver.checkpoints.calls import calls_for
from normfuse.driver.checkpoints.folder import Checkpoint, in_type
from normfuse.driver.checkpoints.reference import Reference, best_of, notes_on, running
from normfuse.driver.options import Options
from normfuse.errors import NormfuseError
from normfuse.modules.notes import norms_in
from normfuse.modules.rescaled.plan import LayerPlan, Planner, apply
from normfuse.modules.rescaled.stand_ins import CastView
from normfuse.passes.precision.findings import Conversion
from normfuse.passes.remarks import Outcome, Reason, Remark
from normfuse.report.progress import stage
from normfuse.report.wording import counted
from normfuse.support.atomic import all_or_nothing
from normfuse.support.trust import trusting
from normfuse.verification import Status, Verdict

_NO_ROOM = "A checkpoint has no place for a further multiplication or for a layer in float32"


class CheckpointJob:
    """Converts a checkpoint. It keeps only the plan, and for each check reloads and converts the weights."""

    target = "portable"

    def __init__(self, source: str | PathLike[str], example: Any, samples: Any, options: Options) -> None:
        _require_possible(options)
        self.original, self._options, self._source = source, options, Checkpoint(source)
        self._dtype = getattr(torch, options.dtype) if options.dtype else None
        self._reference: Reference | None = None
        plans = self._measure(example, samples)
        self._plan, self.verdict = self._first_sound(plans)
        self.remarks = list(self._remarks())
        self.notes = list(notes_on(self._plan))
        if dropped := self._source.dropped:
            count = counted(len(dropped), "tensor")
            self.notes.append(
                f"The model's class does not load {count}, first {dropped[0]}, so those are left out."
            )
        findings = self._plan.findings if options.dtype else replace(self._plan.findings, wide=())
        examples = self._calls.given
        self.conversion = Conversion(
            options.dtype or "float16", options.dtype is not None, examples, findings
        )

    def deliver(self, _: Any = None) -> Any:
        return self._converted(self._plan)

    def save(self, _: Any, path: Path) -> list[Path]:
        with all_or_nothing(path.resolve(), is_folder=True) as staged, trusting(self._options.trust):
            self._write(staged)
            if self._reference:
                gc.collect()
                model = Checkpoint(staged).load(self._dtype)
                model = in_type(model, self._dtype) if self._dtype else model
                if not (verdict := self._reference.judge_rescaled(model, self._options)):
                    raise NormfuseError(
                        f"The library does not load what was written as it was converted. {verdict.cause} "
                        "Export the model to ONNX or .pt2, and convert that."
                    )
        return [path]

    def _measure(self, example: Any, samples: Any) -> list[LayerPlan]:
        model, options = self._source.load(), self._options
        self._calls = calls = calls_for(model, example, samples, options)
        self._kinds = {name: norms_in(layer) for name, layer in model.named_modules() if name}
        if options.verify:
            self._reference = Reference(CastView(model, torch.float32).run, calls.checked)
        with stage("Measuring ranges"), running("The model does not run on these inputs in a 16-bit type"):
            planner = Planner(model, list(calls.checked.values()), calls.probes, adapts=False)
        with stage("Rescaling"):
            if options.dtype == "bfloat16":
                return [planner.cast()]
            return list(planner.for_checkpoint(is_exact=options.dtype is None))

    def _first_sound(self, plans: list[LayerPlan]) -> tuple[LayerPlan, Verdict | None]:
        dtype, reference = self._options.dtype or "float16", self._reference
        with running(f"The model's code does not run in {dtype}"):
            plan, verdict = best_of(
                plans,
                lambda plan: (
                    reference.judge_rescaled(self._converted(plan), self._options) if reference else None
                ),
            )
        if verdict:
            return plan, _doubted(verdict) if self._calls.has_generated and dtype == "float16" else verdict
        if verdict is None and not plan.obstacle:
            return plan, None
        steps = ["export the model to ONNX or .pt2 and convert that"]
        if verdict is not None:
            steps[:0] = ["allow more with --max-error"] * all(
                each.error < torch.inf for each in verdict.outputs
            )
        elif plan.unseen:
            steps[:0] = ["give --inputs that use every layer"]
        if self._options.dtype is None:
            steps[:0] = ["use --dtype float16, which need not be exact"]
        cause = f"No weight or setting can mend this: {plan.obstacle}." if verdict is None else verdict.cause
        raise NormfuseError(
            f"{self._source.name} does not hold up in {dtype}. {cause} {_NO_ROOM}, so {', or '.join(steps)}."
        )

    def _converted(self, plan: LayerPlan) -> Any:
        gc.collect()  # A model that was loaded before has reference cycles.
        model = self._source.load()
        with stage("Converting"):
            apply(plan, model, self._dtype, owns_memory=True)
        return model

    def _write(self, folder: Path) -> None:
        model, changed = self.deliver(), self._plan.epsilons.items()
        fields = {path.removeprefix("config."): eps for path, eps in changed if path.startswith("config.")}
        if (upcasts := getattr(model.config, "force_upcast", None)) is not None:
            fields["force_upcast"] = upcasts
        self._source.write(model, fields, self._options.dtype, folder)

    def _remarks(self) -> Iterator[Remark]:
        for name, kinds in self._kinds.items():
            exponent, follows = self._plan.norms.get(name, (0, True))
            detail = "a checkpoint keeps its layers"
            if exponent:
                detail += (
                    f"; its statistic moves by 2^{exponent:g}, {'with' if follows else 'without'} its epsilon"
                )
            yield from (Remark(name, kind, Outcome.KEPT, detail, Reason.NO_ABSORBER) for kind in kinds)


def compare(a: Any, b: Any, example: Any, samples: Any, options: Options, seed: int) -> Verdict:
    """Compare the outputs of two checkpoints, loading one at a time. The first is run in float32."""
    first, second = Checkpoint(a), Checkpoint(b)
    model = first.load()
    original_type, calls = model.dtype, calls_for(model, example, samples, options, seed)
    reference = Reference(CastView(model, torch.float32).run, calls.checked)
    del model
    gc.collect()
    model = second.load()
    dtype = second.stored_type() or model.dtype
    is_lossy = dtype == torch.float16 or dtype not in (original_type, torch.float32)
    cast = CastView(in_type(model, dtype), None) if is_lossy else CastView(model, torch.float32)
    precision = str(dtype).removeprefix("torch.") if is_lossy else None
    try:
        with running("The second model does not run on the inputs of the first"):
            verdict = reference.judge(cast.run, options.gates, precision)
    except NormfuseError as refusal:
        if refusal.__cause__ is None:
            raise
        return Verdict(Status.DIFFERENT, str(refusal))
    return _doubted(verdict) if verdict and calls.has_generated and precision == "float16" else verdict


def _doubted(verdict: Verdict) -> Verdict:
    cause = f"{verdict.cause} But some layers saw only generated inputs, so give real ones with --inputs."
    return replace(verdict, status=Status.INCONCLUSIVE, cause=cause)


def _require_possible(options: Options) -> None:
    if options.dtype not in ("float16", "bfloat16") and options.ready_for != "float16":
        raise NormfuseError(
            "A checkpoint has no place for folded norms, so give --dtype float16, "
            "or load the model and optimize that."
        )
    given = {
        "--target": options.target not in (None, "portable"),
        "--opset": options.opset,
        "--avoid": options.avoided,
        "--freeze-initializers": options.freeze_initializers,
        "--skip": options.globs,
    }
    if flags := [flag for flag, value in given.items() if value]:
        raise NormfuseError(f"{flags[0]} does not apply to a checkpoint, so leave it out.")
