"""Rewriting a model again and again, until its kernels are tried and it passes its check."""

import math
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from normfuse import narrowing, verification
from normfuse.bisection import Bisection
from normfuse.frontends.job import Attempt, Narrowable, Rewritable
from normfuse.mixing import fewest_kept
from normfuse.options import Options
from normfuse.passes.committer import skips
from normfuse.passes.compiler import PASSES, Compiled, compile_graph
from normfuse.passes.ir.graph import Graph
from normfuse.passes.precision.findings import NarrowOperator
from normfuse.passes.precision.laws import WIDE
from normfuse.passes.precision.narrow import CONVERT, RESCALE
from normfuse.passes.precision.outliers import INT8_PASSES, Recipe
from normfuse.passes.target import Target
from normfuse.passes.trials import KernelTrial
from normfuse.report.progress import stage
from normfuse.tuning import Tuner
from normfuse.verification import Gates, Status, Verdict

_TRIALS = (32, 12, 12)
"""How many variants each search for mixed precision may try. Each works on the input that failed last."""
_SHARE_OF_BUDGET = 0.5
"""What a search aims at, so that inputs which it has not seen stay within the budget too."""

Pair = Callable[[Any], Any]
"""Gives the verifier's arguments for an attempt's model, or None if there are no inputs to run on."""


def settle(
    job: Rewritable, options: Options, pair: Pair, samples: Any = None, *, tries_kernels: bool
) -> tuple[Attempt, Verdict | None]:
    """Rewrite, tune and check."""
    compare = partial(compare_with_original, pair, options, samples)
    attempt, verdict, _ = Attempts(job, options).first_sound(compare, tries_kernels=tries_kernels)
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
    compare = partial(compare_with_original, pair, options, samples)
    narrower = narrowing.Narrower(options.dtype or WIDE, options.shapes, peaks)
    portable = Attempts(job, options, narrower, is_portable=True)
    exact, first, dropped = portable.first_sound(compare, tries_kernels=False)
    given, dtype = list(samples or ()), options.dtype

    def measure(examples: Sequence[Any]) -> None:
        narrower.measure(job.start_narrowing(exact, narrower.dtype, narrowing.loaded(examples)))

    def compare_narrowed(model: Any) -> Verdict:
        """No kernel is to blame for a conversion's error, as each has passed its own check by now."""
        verdict = compare(model, dtype)
        if dtype and narrowing.is_refused(verdict):
            raise narrowing.Unfit(verdict, dtype)
        return replace(verdict, regions_can_decide=False)  # No region stands for the narrowing itself.

    holds_out = options.verify and dtype == "float16" and bool(given)
    measure(narrowing.without_held_out(given) if holds_out else given)
    kept: list[NarrowOperator] = []
    for trials in (*_TRIALS, 0):
        portable = replace(portable, dropped={*dropped, *(each.key for each in kept)})
        has_baseline = job.target != "portable" and (options.verify or tries_kernels)
        attempts = replace(portable, is_portable=False, baseline=portable.make() if has_baseline else None)
        try:
            attempt, verdict, _ = attempts.first_sound(compare_narrowed, tries_kernels=tries_kernels)
            break
        except narrowing.Unfit as unfit:
            failed = unfit.verdict
        if not trials or failed.failing_input is None:
            raise narrowing.Unfit(failed, narrower.dtype, kept)
        if holds_out:
            measure(given)
        overrun = verification.Overrun(dict(failed.failing_input), given, options.gates, narrower.dtype)
        needed = _needed_in_float32(portable, pair, overrun, trials, is_new=holds_out)
        kept, holds_out = [*kept, *needed], False
        if needed and not _leaves_work(narrower.choices, needed):
            raise narrowing.Unfit(failed, narrower.dtype, kept)
    outcome = narrower.outcome()
    if verdict is not None and first is not None:
        verdict = replace(verdict, regions=(*first.regions, *verdict.regions))
        verdict = narrowing.on_guessed_ranges(verdict) if outcome.is_guessed else verdict
    return replace(attempt, narrowing=outcome), verdict


def _needed_in_float32(
    attempts: "Attempts", pair: Pair, overrun: verification.Overrun, trials: int, *, is_new: bool
) -> list[NarrowOperator]:
    """Further operators that have to stay float32. A model whose ranges are new may need none."""
    assert attempts.narrower is not None
    with stage("Finding the operators that need float32"):
        now = overrun(*pair(attempts.make().model), enough=math.inf)
        narrowed, choices = dict(attempts.narrower.narrowed), attempts.narrower.choices
        if is_new and now <= 1:
            return []

        def error(kept: Collection[str], enough: float) -> float:
            return overrun(*pair(attempts.make(kept).model), enough=enough)

        if (least := error({each.key for each in choices}, 1)) > 1:
            raise narrowing.TooSensitive(attempts.narrower.outcome(), least)
        # A model that failed within its budget has missed another limit, and needs a smaller error for that.
        goal = max(min(_SHARE_OF_BUDGET, now / 2), least)
        needed = fewest_kept(choices, lambda kept: error(kept, goal) <= goal, trials)
    attempts.narrower.narrowed = narrowed
    return needed


def _leaves_work(choices: Sequence[NarrowOperator], kept: Collection[NarrowOperator]) -> bool:
    """Whether a conversion without the `kept` operators is still worth having."""
    narrow = set(choices) - set(kept)
    return any(each.work for each in narrow) if any(each.work for each in choices) else bool(narrow)


@dataclass(frozen=True)
class Attempts:
    """The attempts at one job, which differ only in the rewrites that they do without."""

    job: Rewritable
    options: Options
    narrower: narrowing.Narrower | None = None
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
        options, narrower = self.options, self.narrower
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
                precision=narrower.precision(label) if narrower else None,
                recipe=self.recipe,
            )
            labels[label] = compiled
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
            int8_steps=[step for each in labels.values() for step in each.int8_steps],
            unchecked=[key for each in narrower.narrowed.values() for key in each.rescaled]
            if narrower
            else [key for each in labels.values() for key in each.unchecked],
        )


def compare_with_original(
    pair: Pair, options: Options, samples: Any, model: Any, dtype: str | None = None
) -> Verdict:
    """Holds a model, which may be converted to `dtype`, against the original."""
    if (arguments := pair(model)) is None:
        return Verdict(Status.INCONCLUSIVE, "The exported graph does not run on made-up inputs.")
    gates = options.gates
    if dtype is None:  # Exact rewrites may lose nothing, and a tolerance given with a dtype is for that step.
        rtol, atol = (None, None) if options.dtype else (gates.rtol, gates.atol)
        gates = Gates(rtol=rtol, atol=atol, only_inputs=gates.only_inputs)
    return verification.compare_outputs(
        *arguments, shapes=options.shapes, samples=samples, gates=gates, dtype=dtype
    )
