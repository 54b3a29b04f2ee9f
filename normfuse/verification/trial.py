"""Two models on one input, with as many further runs as it takes to tell rounding from a difference."""

import math
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from normfuse.verification.arrays import Arrays, is_float, is_narrow
from normfuse.verification.dataflow import CannotRun
from normfuse.verification.rounding import Disturbance
from normfuse.verification.standard import MARGIN, NARROW_MARGIN, Standard, Tolerance
from normfuse.verification.verdict import Comparison, Status

# The disturbed runs to try before an error counts. A strong one moves numbers by half the margin instead of
# one rounding error, and finds the ties of a floor or an argmax that another order of rounding could tip.
_IS_STRONG = (False, True, False, False, True, False, False, True)
# Errors, over the tolerance, at which further runs would not change the picture.
_COMFORTABLE, _HOPELESS = 0.5, 100
_RUNS_OF_THE_SECOND = 3


@dataclass(frozen=True)
class Outputs:
    """What a model gave, and the means to run it again in float64."""

    outputs: Arrays
    rerun: Callable[[Disturbance], Arrays]


@dataclass
class Trial:
    case: str
    first: Outputs
    second: Outputs
    holds_narrow_values: bool
    has_long_sums: bool = True
    """Whether the second model may hold a linear layer."""
    local: bool = False
    tolerance: Tolerance | None = None

    def compare(self, *, measure: bool) -> list[Comparison]:
        """Noise costs runs, so unless `measure` is set it is measured only where the answer depends on it."""
        standards = [Standard(name, array, self.local) for name, array in self.first.outputs.items()]
        strengths = [0] * self.local + [self._margin / 2 if strong else 1 for strong in _IS_STRONG]
        with np.errstate(all="ignore"):
            results = [] if measure else [self._judge(standard) for standard in standards]
            for runs, strength in enumerate(strengths if standards else ()):
                if results and (self.tolerance or _is_settled(results, runs)):
                    break
                with suppress(CannotRun):
                    sample = self.first.rerun(Disturbance(strength, seed=runs))
                    for standard in standards:
                        standard.learn(sample.get(standard.name), strength)
                results = [
                    self._allow_own_rounding(standard, self._judge(standard)) for standard in standards
                ]
        return results

    def _judge(self, standard: Standard) -> Comparison:
        candidate = self.second.outputs.get(standard.name)
        return replace(standard.judge(candidate, self._margin, self.tolerance), case=self.case)

    def _allow_own_rounding(self, standard: Standard, result: Comparison) -> Comparison:
        """A near miss passes if it is the second model's own rounding, which a correct rewrite can raise.

        A shift that one layer adds and another takes off leaves the rounding of their weights behind. A sum
        of thousands of terms that starts from a folded bias rounds at the size of that bias every time.
        """
        room = result.tolerance * self._margin
        is_near_miss = result.status is Status.DIFFERENT and result.error <= room
        if not is_near_miss or self.tolerance or not is_float(standard.original):
            return result
        runs = [run[standard.name] for run in self._second_in_float64 if standard.name in run]
        if len(runs) < 2 or any(run.shape != standard.original.shape for run in runs):
            return result
        wide, *disturbed = runs
        forgives_sums = self.has_long_sums and self._margin == MARGIN
        candidate = (
            wide.astype(standard.original.dtype) if forgives_sums else self.second.outputs[standard.name]
        )
        lenient = standard.with_noise(np.max([np.abs(run - wide) for run in disturbed], axis=0))
        if lenient.judge(candidate, self._margin, None).status is not Status.EQUIVALENT:
            return result
        return replace(result, status=Status.EQUIVALENT, tolerance=room, detail="")

    @cached_property
    def _second_in_float64(self) -> list[Arrays]:
        """As it is, and then disturbed."""
        try:
            return [self.second.rerun(Disturbance(min(run, 1), run)) for run in range(_RUNS_OF_THE_SECOND)]
        except CannotRun:
            return []

    @cached_property
    def _margin(self) -> int:
        narrow = self.holds_narrow_values or any(map(is_narrow, self.first.outputs.values()))
        return NARROW_MARGIN if narrow else MARGIN


def severity(comparison: Comparison) -> tuple[int, float]:
    """Sorts comparisons by how close they came to failing."""
    rank = [Status.EQUIVALENT, Status.INCONCLUSIVE, Status.DIFFERENT].index(comparison.status)
    if not comparison.error:
        return rank, 0.0
    return rank, comparison.error / comparison.tolerance if comparison.tolerance else math.inf


def _is_settled(results: list[Comparison], runs: int) -> bool:
    worst = max(results, key=severity)
    _, closeness = severity(worst)
    if worst.status is Status.DIFFERENT:
        return runs >= 3 and closeness > _HOPELESS
    return runs >= 2 or closeness <= _COMFORTABLE
