"""Rewriting a model again and again, until its kernels are tried and it passes its check."""

from collections.abc import Callable, Collection, Mapping
from dataclasses import replace
from functools import partial
from typing import Any

from normfuse import narrowing, verification
from normfuse.bisection import Bisection
from normfuse.frontends.job import Attempt, Narrowable, Rewritable
from normfuse.options import Options
from normfuse.passes.committer import skips
from normfuse.passes.compiler import PASSES, Compiled, compile_graph
from normfuse.passes.ir.graph import Graph
from normfuse.passes.narrow import RESCALE
from normfuse.passes.precision.operations import WIDE
from normfuse.passes.target import Target
from normfuse.passes.trials import KernelTrial
from normfuse.report.progress import stage
from normfuse.tuning import Tuner
from normfuse.verification import Gates, Status, Verdict

_BEFORE_FUSING = ("bake", "fold", "merge")

Pair = Callable[[Any], Any]
"""Gives the verifier's arguments for an attempt's model, or None if there are no inputs to run on."""


def settle(
    job: Rewritable, options: Options, pair: Pair, samples: Any = None, *, tries_kernels: bool
) -> tuple[Attempt, Verdict | None]:
    """Rewrite, tune and check."""
    return _sound_attempt(
        job, options, partial(_compare, pair, options, samples), tries_kernels=tries_kernels
    )


def settle_narrow(
    job: Narrowable,
    options: Options,
    pair: Pair,
    samples: Any = None,
    *,
    peaks: narrowing.Peaks,
    tries_kernels: bool,
) -> tuple[Attempt, Verdict | None]:
    """The same twice: in float32 with standard operators, and for the kernels once the model is narrowed."""
    compare = partial(_compare, pair, options, samples)
    exact, first = _sound_attempt(job, options, compare, tries_kernels=False, portable=True)
    later = replace(options, skip=PASSES if job.target == "portable" else [*_BEFORE_FUSING, *options.globs])

    def compare_narrowed(model: Any) -> Verdict:
        """No kernel is to blame here, as each has passed its own check by now."""
        if (verdict := compare(model, options.dtype)).status is Status.DIFFERENT:
            raise narrowing.Unfit(verdict, options.dtype)
        return replace(verdict, regions_can_decide=False)  # No region stands for the narrowing itself.

    for measured in narrowing.samples_to_measure(samples, holds_out=options.verify):
        narrower = narrowing.Narrower(options.dtype or WIDE, options.globs, options.shapes, peaks)
        narrowed = job.narrowed(exact, narrower, measured)
        try:
            attempt, verdict = _sound_attempt(narrowed, later, compare_narrowed, tries_kernels=tries_kernels)
            break
        except narrowing.Unfit:
            if len(measured) == len(samples or ()):
                raise
    if verdict is not None and first is not None:
        verdict = replace(verdict, regions=(*first.regions, *verdict.regions))
    remarks = narrowing.final_remarks(exact.remarks, attempt.remarks)
    outcome = narrower.outcome(attempt.remarks)
    return replace(attempt, remarks=remarks, notes=exact.notes, narrowing=outcome), verdict


def _sound_attempt(
    job: Rewritable,
    options: Options,
    compare: Callable[[Any], Verdict],
    *,
    tries_kernels: bool,
    portable: bool = False,
) -> tuple[Attempt, Verdict | None]:
    attempt_without = partial(_attempt, job, options, portable=portable)
    tuner = Tuner(job.target, partial(attempt_without, ()), options.shapes, options.verify)
    attempt = tuner.tuned(attempt_without()) if tries_kernels else attempt_without()
    if not options.verify:
        return attempt, None
    bisection = Bisection(partial(attempt_without, trials=tuner.trials), compare, options.shapes)
    attempt, verdict = bisection.first_sound_attempt(attempt)
    return attempt, tuner.qualified(verdict)


def _attempt(
    job: Rewritable,
    options: Options,
    dropped: Collection[str] = (),
    trials: Mapping[str, KernelTrial] | None = None,
    *,
    portable: bool = False,
) -> Attempt:
    names, globs, ready_for = {*PASSES, RESCALE}, options.globs, options.dtype or options.ready_for
    labels: dict[str, None] = {}

    def compile_(graph: Graph, target: Target, label: str, *, skip: Collection[str] = ()) -> Compiled:
        skip, labels[label] = [*globs, *skip], None
        names.update(node.name for node in graph.original)
        target = target.portable if portable else target
        return compile_graph(
            graph, target, label, skip=skip, dropped=dropped, ready_for=ready_for, trials=trials
        )

    with stage("Rewriting"):
        attempt = job.attempt(compile_)
    idle = [glob for glob in globs if not any(skips(glob, name) for name in names)]
    notes = [f"Nothing was skipped for {glob!r}, which names no pass and no layer." for glob in idle]
    return replace(attempt, notes=[*notes, *attempt.notes], labels=tuple(labels))


def _compare(pair: Pair, options: Options, samples: Any, model: Any, dtype: str | None = None) -> Verdict:
    """Holds a model, which may be converted to `dtype`, against the original."""
    if (arguments := pair(model)) is None:
        return Verdict(Status.INCONCLUSIVE, "The exported graph does not run on made-up inputs.")
    # Before a conversion the rewrites are exact, and the user's limits are for what it loses.
    is_exact_step = options.dtype is not None and dtype is None
    gates = Gates(only_inputs=options.gates.only_inputs) if is_exact_step else options.gates
    return verification.compare_outputs(
        *arguments, shapes=options.shapes, samples=samples, gates=gates, dtype=dtype
    )
