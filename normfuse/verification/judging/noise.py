"""Comparing two models on one input, with perturbed runs that tell rounding from a real difference."""

import math
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np

from normfuse.verification.arrays import HALF_TYPES, Arrays, converted, is_float, is_half
from normfuse.verification.judging.tolerance import HALF_MARGIN, LONE_NAN, MARGIN, Expected, Tolerance
from normfuse.verification.running.dataflow import CannotRun
from normfuse.verification.running.rounding import Perturbation
from normfuse.verification.verdict import Comparison, Status, severity

# The perturbed runs to try before an error counts. A strong one moves numbers by half the margin instead of
# one rounding error, and finds the ties of a floor or an argmax that another order of rounding could flip.
_IS_STRONG = (False, True, False, False, True, False, False, True)
# Errors, over the tolerance, at which further runs would not change the picture.
_CLEAR_PASS, _CLEAR_FAIL = 0.5, 100
_RUNS_OF_THE_SECOND = 3
_RUNS_WITHOUT_FLOAT64 = 2
# In `pool(x) - x` on a constant x, moving x changes nothing, and all the error is the rounding of the pool.
_RUN_THAT_MOVES_RESULTS = 2
# An operator's own rounding can vanish by luck on a few values, as in an instance norm of two. Float64 runs
# never show it, so a result that is still in doubt gets some more in its own type.
_LAST_RUNS_AS_WRITTEN = 4


@dataclass(frozen=True)
class Outputs:
    """A model's outputs on one input, and a function that runs it again under a perturbation."""

    outputs: Arrays
    rerun: Callable[[Perturbation], Arrays]


@dataclass
class NoiseTest:
    case: str
    first: Outputs
    second: Outputs
    holds_half_values: bool
    has_long_sums: bool = True
    """Whether the second model may hold a linear layer."""
    has_large_weights: bool = False
    """True for a region with large weights, which first gets a cheap run without float64."""
    local: bool = False
    tolerance: Tolerance | None = None
    conversion: np.dtype | None = None
    """The lower-precision type that one of the models was converted to, if any."""
    usual_tolerances: Mapping[str, float] = field(default_factory=dict)
    """A region's tolerances on ordinary values, by output."""

    def compare(self, *, measure: bool) -> list[Comparison]:
        """Judge each output.

        Measuring noise costs runs, so without `measure` that is done only for an output in doubt.
        """
        with np.errstate(all="ignore"):
            expectations = self._expectations()
            results = [] if measure else [self._judge(expected) for expected in expectations]
            if results and (self.tolerance or self._is_decided(results, 0)):
                return results
            if self.has_large_weights and not self._is_half:
                quick = self._measure(self._expectations(), Perturbation(1, 0, widens=False))
                if all(severity(result) <= (0, _CLEAR_PASS) for result in quick):
                    return quick
            strengths = [0] * self.local + [self._margin / 2 if strong else 1 for strong in _IS_STRONG]
            strengths += [1] * _LAST_RUNS_AS_WRITTEN
            for run, strength in enumerate(strengths if expectations else ()):
                results = self._measure(expectations, self._perturbation(strength, run))
                results = list(map(self._allow_own_rounding, expectations, results))
                if self.tolerance or self._is_decided(results, run + 1):
                    break
        return results

    def _is_decided(self, results: list[Comparison], runs: int) -> bool:
        worst = max(results, key=severity)
        _, closeness = severity(worst)
        if worst.status is not Status.DIFFERENT:
            return runs >= 2 or closeness <= _CLEAR_PASS
        if worst.detail == LONE_NAN and not self.local:
            return False  # It takes many runs to see whether rounding makes the first model give one too.
        # By then there was a run in float64, and one that moved the results.
        return runs > _RUN_THAT_MOVES_RESULTS + (not self.local) and closeness > _CLEAR_FAIL

    def _expectations(self) -> list[Expected]:
        outputs = self.first.outputs.items()
        return [Expected(name, array, self.local, self._rounded_to(name)) for name, array in outputs]

    def _measure(self, expectations: list[Expected], perturbation: Perturbation) -> list[Comparison]:
        with suppress(CannotRun):
            sample = self.first.rerun(perturbation)
            for expected in expectations:
                expected.learn(sample.get(expected.name), perturbation.strength)
        return [self._judge(expected) for expected in expectations]

    def _rounded_to(self, name: str) -> np.dtype | None:
        """The low-precision type that an output was rounded to, even if it was then cast to float32.

        ONNX Runtime may skip that rounding in one model and not in the other.
        """
        found = self.second.outputs.get(name)
        if self.conversion is not None or self.local or not self.holds_half_values:
            return self.conversion
        if found is None or found.dtype != np.float32:
            return None
        return next((dtype for dtype in HALF_TYPES if np.array_equal(converted(found, dtype), found)), None)

    def _perturbation(self, strength: float, run: int) -> Perturbation:
        """The perturbation of the given run.

        A whole float32 model starts without float64, which costs several times the time and memory.
        """
        if run == _RUN_THAT_MOVES_RESULTS:
            return Perturbation(strength, run, widens=False, conversion=self.conversion, moves_results=True)
        if run >= len(_IS_STRONG) + self.local:
            return Perturbation(strength, run, widens=False, conversion=self.conversion)
        is_cheap = self.conversion is not None or run < _RUNS_WITHOUT_FLOAT64
        widens = self.local or self._is_half or not is_cheap
        return Perturbation(strength, run, widens=widens, conversion=self.conversion)

    def _judge(self, expected: Expected) -> Comparison:
        candidate = self.second.outputs.get(expected.name)
        return replace(expected.judge(candidate, self._margin, self.tolerance), case=self.case)

    def _allow_own_rounding(self, expected: Expected, result: Comparison) -> Comparison:
        """Pass a near miss that is the second model's own rounding, which a correct rewrite can raise.

        A shift that one layer adds and another takes off leaves the rounding of their weights behind, however
        small the input is. A long sum that starts from a folded bias rounds at that bias's size every time.
        """
        room = largest([result.tolerance, self.usual_tolerances.get(expected.name, 0)]) * self._margin
        is_near_miss = result.status is Status.DIFFERENT and result.error <= room
        if (
            not is_near_miss
            or self.tolerance
            or self.conversion is not None
            or not is_float(expected.original)
        ):
            return result
        runs = [run[expected.name] for run in self._second_in_float64 if expected.name in run]
        if len(runs) < 2 or any(run.shape != expected.original.shape for run in runs):
            return result
        in_float64, *perturbed = runs
        forgives_sums = self.has_long_sums and self._margin == MARGIN
        candidate = (
            in_float64.astype(expected.original.dtype)
            if forgives_sums
            else self.second.outputs[expected.name]
        )
        lenient = expected.with_noise(np.max([np.abs(run - in_float64) for run in perturbed], axis=0))
        # Beside a result of zero any noise looks too large, but `room` already bounds it.
        if lenient.judge(candidate, self._margin, None).status is Status.DIFFERENT:
            return result
        return replace(result, status=Status.EQUIVALENT, tolerance=room, detail="")

    @cached_property
    def _second_in_float64(self) -> list[Arrays]:
        """The second model's outputs in float64: first unperturbed, and then from perturbed runs.

        A region's inputs are not perturbed, since that would excuse an unstable formula.
        """
        runs = range(_RUNS_OF_THE_SECOND)
        try:
            return [
                self.second.rerun(Perturbation(min(run, 1), run, moves_inputs=not self.local)) for run in runs
            ]
        except CannotRun:
            return []

    @cached_property
    def _is_half(self) -> bool:
        return self.holds_half_values or any(map(is_half, self.first.outputs.values()))

    @property
    def _margin(self) -> int:
        return HALF_MARGIN if self._is_half or self.conversion is not None else MARGIN


def largest(figures: Iterable[float]) -> float:
    """The largest figure that is not NaN, or NaN if there is none."""
    return max((figure for figure in figures if not math.isnan(figure)), default=math.nan)
