"""Float16 and bfloat16: rewrite in float32, measure, convert, and keep in float32 what the budget needs."""

import math
from collections.abc import Collection, Iterable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from normfuse import verification
from normfuse.driver import calibration
from normfuse.driver.attempts import Attempts, Pair, compare_with_original
from normfuse.driver.mixed_precision import fewest_kept
from normfuse.driver.options import Options
from normfuse.errors import NormfuseError
from normfuse.frontends.job import Attempt, Convertible
from normfuse.passes.precision.findings import Conversion, LossyOperator
from normfuse.passes.precision.laws import FLOAT32
from normfuse.passes.remarks import Float32Reason
from normfuse.report.progress import stage
from normfuse.verification import Status, Verdict

_TRIALS = (32, 12, 12)
"""How many variants each search for mixed precision may try. Each works on the input that failed last."""
_SHARE_OF_BUDGET = 0.5
"""The share of the error budget that a search aims at, so that unseen inputs stay within the budget too."""
_MOST_NAMED = 6


class Unfit(NormfuseError):
    """The converted model failed its check, or could not be judged."""

    def __init__(self, verdict: Verdict, dtype: str, needed: Sequence[LossyOperator] = ()) -> None:
        """Explain the failure, naming the `needed` operators that a search found too sensitive."""
        self.verdict, cause = verdict, verdict.cause
        if needed:
            costliest = sorted(needed, key=lambda each: -each.work)
            cause += f" These layers are too sensitive for it: {_some(each.name for each in costliest)}."
        steps = ["keep further layers in float32 with --skip"]
        if all(each.error != math.inf for each in verdict.outputs):
            steps.append("allow more with --max-error")
        if any(case.startswith("generated") for case in verdict.cases):
            steps.append("measure on real data with --inputs")
        super().__init__(f"The model does not hold up in {dtype}. {cause} You can {', or '.join(steps)}.")


class TooSensitive(NormfuseError):
    """The model misses its budget with every operator in float32, by the rounding of the exact rewrites."""

    def __init__(self, conversion: Conversion, overrun: float) -> None:
        phases = [each.name for each in conversion.findings.wide if each.reason is Float32Reason.POSITION]
        where = f" Phases or indices amplify rounding in: {_some(phases)}." if phases else ""
        super().__init__(
            f"The model is too sensitive to be judged in {conversion.dtype}: float32's own rounding in the "
            f"rewritten norms gives {overrun:.3g} times the error budget.{where} You can leave the norms as "
            "they are with --skip for each of bake, fold, merge and fuse, or allow more with --max-error."
        )


def _some(names: Iterable[str]) -> str:
    distinct = list(dict.fromkeys(names))
    more = f" and {len(distinct) - _MOST_NAMED:,} more" * (len(distinct) > _MOST_NAMED)
    return ", ".join(distinct[:_MOST_NAMED]) + more


def _is_refused(verdict: Verdict) -> bool:
    """Whether a conversion missed its budget, or has an output that is too noisy to judge."""
    unjudged = (each for each in verdict.outputs if each.status is Status.INCONCLUSIVE)
    return verdict.status is Status.DIFFERENT or any(math.isnan(each.relative_error) for each in unjudged)


def _on_guessed_ranges(verdict: Verdict) -> Verdict:
    """Make a passing verdict inconclusive, since real inputs may reach higher than the generated ones."""
    if not verdict:
        return verdict
    cause = (
        "It holds on generated inputs, but its ranges come from those alone, and real ones may overflow, "
        f"so give some with --inputs. {verdict.cause}"
    )
    return replace(verdict, status=Status.INCONCLUSIVE, cause=cause.strip())


def rewrite_for_half(
    job: Convertible,
    options: Options,
    pair: Pair,
    samples: Any = None,
    *,
    peaks: calibration.Peaks,
    tries_kernels: bool,
) -> tuple[Attempt, Verdict | None]:
    """Check the exact rewrites in float32 and measure their result. Then rewrite for the 16-bit type."""
    compare = partial(compare_with_original, pair, options, samples)
    calibrator = calibration.Calibrator(options.dtype or FLOAT32, options.shapes, peaks)
    portable = Attempts(job, options, calibrator, is_portable=True)
    exact, first, dropped = portable.first_sound(compare, tries_kernels=False)
    given, dtype = list(samples or ()), options.dtype

    def measure(examples: Sequence[Any]) -> None:
        calibrator.measure(job.start_conversion(exact, calibrator.dtype, calibration.loaded(examples)))

    def compare_converted(model: Any) -> Verdict:
        """Compare with the original, and raise `Unfit` if the conversion fails.

        Raising skips the bisection: each kernel has passed its own check by now, so none is to blame.
        """
        verdict = compare(model, dtype)
        if dtype and _is_refused(verdict):
            raise Unfit(verdict, dtype)
        return replace(verdict, regions_can_decide=False)  # No region covers the conversion itself.

    holds_out = options.verify and dtype == "float16" and bool(given)
    measure(calibration.without_held_out(given) if holds_out else given)
    kept: list[LossyOperator] = []
    for trials in (*_TRIALS, 0):
        portable = replace(portable, dropped={*dropped, *(each.key for each in kept)})
        has_baseline = job.target != "portable" and (options.verify or tries_kernels)
        attempts = replace(portable, is_portable=False, baseline=portable.make() if has_baseline else None)
        try:
            attempt, verdict, _ = attempts.first_sound(compare_converted, tries_kernels=tries_kernels)
            break
        except Unfit as unfit:
            failed = unfit.verdict
        if not trials or failed.failing_input is None:
            raise Unfit(failed, calibrator.dtype, kept)
        if holds_out:
            measure(given)
        overrun = verification.Overrun(dict(failed.failing_input), given, options.gates, calibrator.dtype)
        needed = _needed_in_float32(portable, pair, overrun, trials, is_new=holds_out)
        kept, holds_out = [*kept, *needed], False
        if needed and not _leaves_work(calibrator.choices, needed):
            raise Unfit(failed, calibrator.dtype, kept)
    outcome = calibrator.outcome()
    if verdict is not None and first is not None:
        verdict = replace(verdict, regions=(*first.regions, *verdict.regions))
        verdict = _on_guessed_ranges(verdict) if outcome.is_guessed else verdict
    return replace(attempt, conversion=outcome), verdict


def _needed_in_float32(
    attempts: Attempts, pair: Pair, overrun: verification.Overrun, trials: int, *, is_new: bool
) -> list[LossyOperator]:
    """Search for more operators to keep in float32. With newly measured ranges, none may be needed."""
    assert attempts.calibrator is not None
    with stage("Finding the operators that need float32"):
        now = overrun(*pair(attempts.make().model), enough=math.inf)
        converted, choices = dict(attempts.calibrator.converted), attempts.calibrator.choices
        if is_new and now <= 1:
            return []

        def error(kept: Collection[str], enough: float) -> float:
            return overrun(*pair(attempts.make(kept).model), enough=enough)

        if (least := error({each.key for each in choices}, 1)) > 1:
            raise TooSensitive(attempts.calibrator.outcome(), least)
        # A model that failed within its budget has missed another limit, and needs a smaller error for that.
        goal = max(min(_SHARE_OF_BUDGET, now / 2), least)
        needed = fewest_kept(choices, lambda kept: error(kept, goal) <= goal, trials)
    attempts.calibrator.converted = converted
    return needed


def _leaves_work(choices: Sequence[LossyOperator], kept: Collection[LossyOperator]) -> bool:
    """Whether a conversion without the `kept` operators is still worth having."""
    converted = set(choices) - set(kept)
    return any(each.work for each in converted) if any(each.work for each in choices) else bool(converted)
