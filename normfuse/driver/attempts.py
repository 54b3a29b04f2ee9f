"""Rewriting a model again and again, until its kernels are tried and it passes its check."""

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from normfuse import verification
from normfuse.driver import calibration
from normfuse.driver.bisection import Bisection
from normfuse.driver.options import Options
from normfuse.driver.tuning import Tuner
from normfuse.frontends.job import Attempt, Rewritable
from normfuse.passes.committer import skips
from normfuse.passes.compiler import PASSES, Compiled, compile_graph
from normfuse.passes.ir.graph import Graph
from normfuse.passes.precision.convert import CONVERT, RESCALE
from normfuse.passes.precision.outliers import INT8_PASSES, Recipe
from normfuse.passes.target import Target
from normfuse.passes.trials import KernelTrial
from normfuse.report.progress import stage
from normfuse.verification import Gates, Status, Verdict

Pair = Callable[[Any], Any]
"""Gives the verifier's arguments for an attempt's model, or None if there are no inputs to run on."""


def rewrite_and_check(
    job: Rewritable, options: Options, pair: Pair, samples: Any = None, *, tries_kernels: bool
) -> tuple[Attempt, Verdict | None]:
    compare = partial(compare_with_original, pair, options, samples)
    attempt, verdict, _ = Attempts(job, options).first_sound(compare, tries_kernels=tries_kernels)
    return attempt, verdict


@dataclass(frozen=True)
class Attempts:
    """Makes attempts at rewriting one job, which differ only in the rewrites that they leave out."""

    job: Rewritable
    options: Options
    calibrator: calibration.Calibrator | None = None
    is_portable: bool = False
    dropped: Collection[str] = ()
    baseline: Attempt | None = None
    """The converted model with standard operators, which kernels are then timed and checked against."""
    recipe: Recipe | None = None

    def first_sound(
        self, compare: Callable[[Any], Verdict], *, tries_kernels: bool
    ) -> tuple[Attempt, Verdict | None, Collection[str]]:
        """The first attempt that passes its check, the verdict, and the keys that were dropped for it."""
        options = self.options
        tuner = Tuner(self.job.target, partial(self.make, ()), options.shapes, options.verify)
        attempt = tuner.tuned(self.make()) if tries_kernels else self.make()
        if not options.verify:
            return attempt, None, ()
        bisection = Bisection(partial(self.make, trials=tuner.trials), compare, options.shapes)
        attempt, verdict = bisection.first_sound_attempt(attempt)
        return attempt, tuner.qualified(verdict), bisection.dropped

    def make(self, dropped: Collection[str] = (), trials: Mapping[str, KernelTrial] | None = None) -> Attempt:
        options, calibrator = self.options, self.calibrator
        names, labels = {*PASSES, *INT8_PASSES, RESCALE, CONVERT}, dict[str, Compiled]()

        def compile_(graph: Graph, target: Target, label: str, *, skip: Collection[str] = ()) -> Compiled:
            names.update(node.name for node in graph.original)
            compiled = compile_graph(
                graph,
                target.portable if self.is_portable else target,
                label,
                skip=[*options.globs, *skip],
                dropped={*self.dropped, *dropped},
                ready_for=options.dtype or options.ready_for,
                trials=trials,
                precision=calibrator.precision(label) if calibrator else None,
                recipe=self.recipe,
            )
            labels[label] = compiled
            if calibrator:
                calibrator.note(label, graph, compiled)
            return compiled

        with stage("Rewriting"):
            attempt = self.job.attempt(compile_)
        idle = [glob for glob in options.globs if not any(skips(glob, name) for name in names)]
        notes = [f"Nothing was skipped for {glob!r}, which names no pass and no layer." for glob in idle]
        converted = {each.before: each.after for each in self.baseline.changes} if self.baseline else {}
        return replace(
            attempt,
            notes=[*notes, *attempt.notes],
            changes=[
                replace(each, before=converted.get(each.before, each.before)) for each in attempt.changes
            ],
            labels=tuple(labels),
            int8_steps=[step for each in labels.values() for step in each.int8_steps],
            unchecked=[key for each in calibrator.converted.values() for key in each.rescaled]
            if calibrator
            else [key for each in labels.values() for key in each.unchecked],
        )


def compare_with_original(
    pair: Pair, options: Options, samples: Any, model: Any, dtype: str | None = None
) -> Verdict:
    """Compare a model, which may be converted to `dtype`, with the original."""
    if (arguments := pair(model)) is None:
        return Verdict(Status.INCONCLUSIVE, "The exported graph does not run on made-up inputs.")
    gates = options.gates
    if dtype is None:  # Exact rewrites may lose nothing, and a tolerance given with a dtype is for that step.
        rtol, atol = (None, None) if options.dtype else (gates.rtol, gates.atol)
        gates = Gates(rtol=rtol, atol=atol, only_inputs=gates.only_inputs)
    return verification.compare_outputs(
        *arguments, shapes=options.shapes, samples=samples, gates=gates, dtype=dtype
    )
