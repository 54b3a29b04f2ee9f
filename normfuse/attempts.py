"""Rewriting a model again and again, until its kernels are tried and it passes its check."""

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from normfuse import narrowing, verification
from normfuse.bisection import Bisection
from normfuse.frontends.job import Attempt, Narrowable, Rewritable
from normfuse.options import Options
from normfuse.passes.committer import skips
from normfuse.passes.compiler import PASSES, Compiled, compile_graph
from normfuse.passes.ir.graph import Graph
from normfuse.passes.precision.laws import WIDE
from normfuse.passes.precision.narrow import CONVERT, RESCALE
from normfuse.passes.target import Target
from normfuse.passes.trials import KernelTrial
from normfuse.report.progress import stage
from normfuse.tuning import Tuner
from normfuse.verification import Gates, Status, Verdict

Pair = Callable[[Any], Any]
"""Gives the verifier's arguments for an attempt's model, or None if there are no inputs to run on."""


def settle(
    job: Rewritable, options: Options, pair: Pair, samples: Any = None, *, tries_kernels: bool
) -> tuple[Attempt, Verdict | None]:
    """Rewrite, tune and check."""
    compare = partial(_compare, pair, options, samples)
    attempt, verdict, _ = _Attempts(job, options).first_sound(compare, tries_kernels=tries_kernels)
    return attempt, verdict


def settle_narrow(
    job: Narrowable,
    options: Options,
    pair: Pair,
    samples: Any = None,
    *,
    peaks: narrowing.Peaks,
    tries_kernels: bool,
) -> tuple[Attempt, Verdict | None]:
    """Check the exact rewrites in float32 and measure their result. Then rewrite for the narrow type."""
    compare = partial(_compare, pair, options, samples)
    narrower = narrowing.Narrower(options.dtype or WIDE, options.shapes, peaks)
    portable = _Attempts(job, options, narrower, is_portable=True)
    exact, first, dropped = portable.first_sound(compare, tries_kernels=False)
    portable = replace(portable, dropped=dropped)

    def compare_narrowed(model: Any) -> Verdict:
        """No kernel is to blame for a conversion's error, as each has passed its own check by now."""
        verdict = compare(model, options.dtype)
        if verdict.status is Status.DIFFERENT and options.dtype:
            raise narrowing.Unfit(verdict, options.dtype)
        return replace(verdict, regions_can_decide=False)  # No region stands for the narrowing itself.

    for measured in narrowing.samples_to_measure(samples, holds_out=options.verify):
        narrower.measure(job.start_narrowing(exact, narrower.dtype, measured))
        has_baseline = job.target != "portable" and (options.verify or tries_kernels)
        attempts = replace(portable, is_portable=False, baseline=portable.make() if has_baseline else None)
        try:
            attempt, verdict, _ = attempts.first_sound(compare_narrowed, tries_kernels=tries_kernels)
            break
        except narrowing.Unfit:
            if len(measured) == len(samples or ()):
                raise
    if verdict is not None and first is not None:
        verdict = replace(verdict, regions=(*first.regions, *verdict.regions))
    return replace(attempt, narrowing=narrower.outcome()), verdict


@dataclass(frozen=True)
class _Attempts:
    """The attempts at one job, which differ only in the rewrites that they do without."""

    job: Rewritable
    options: Options
    narrower: narrowing.Narrower | None = None
    is_portable: bool = False
    dropped: Collection[str] = ()
    baseline: Attempt | None = None
    """The converted model with standard operators, which kernels are then timed and checked against."""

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
        options, narrower = self.options, self.narrower
        names, labels = {*PASSES, RESCALE, CONVERT}, dict[str, None]()

        def compile_(graph: Graph, target: Target, label: str, *, skip: Collection[str] = ()) -> Compiled:
            names.update(node.name for node in graph.original)
            labels[label] = None
            compiled = compile_graph(
                graph,
                target.portable if self.is_portable else target,
                label,
                skip=[*options.globs, *skip],
                dropped={*self.dropped, *dropped},
                ready_for=options.dtype or options.ready_for,
                trials=trials,
                precision=narrower.precision(label) if narrower else None,
            )
            if narrower:
                narrower.note(label, graph, compiled)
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
            unchecked=[key for each in narrower.narrowed.values() for key in each.rescaled]
            if narrower
            else (),
        )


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
