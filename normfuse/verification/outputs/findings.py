"""Judging the outputs of each case, and summing up all cases in one verdict."""

import math
from collections import defaultdict
from collections.abc import Callable, Container, Iterator
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from normfuse.verification.arrays import FLOAT_FORMATS, Arrays, for_arithmetic, is_float, limits
from normfuse.verification.inputs.cases import Case
from normfuse.verification.inputs.signature import Inputs
from normfuse.verification.judging.budget import Loss, comparable, within_limits
from normfuse.verification.judging.noise import NoiseTest, Outputs, largest
from normfuse.verification.judging.spread import is_masked
from normfuse.verification.judging.tolerance import EMPTY
from normfuse.verification.outputs.padding import differ_at, left_padding, without_positions
from normfuse.verification.outputs.pair import ModelPair
from normfuse.verification.running.effects import SECOND_CALL, comparable_effects, with_effects
from normfuse.verification.running.rounding import Perturbation
from normfuse.verification.verdict import Comparison, Status, Verdict, severity

# Parallel sums may end in another order from run to run, which is not randomness.
_RUN_TO_RUN_ULPS = 16
_RANDOM = "random operators change it from run to run"
_PADDING_DIFFERS = (
    "The outputs differ at padding on the left, which was left out: "
    "a token that may attend to nothing has no defined result."
)


class Findings:
    def __init__(self, pair: ModelPair) -> None:
        self._pair = pair
        self.notes: list[str] = []
        self.paths: dict[str, str] = {}
        """The second model's name for each output of the first."""
        self._failing: dict[bool, Inputs] = {}
        """The first input on which the models differ, by whether it is a variation."""
        self.most_lossy: Inputs | None = None
        self.has_given_inputs = False
        self._cases: list[str] = []
        self._variations: set[str] = set()
        """The labels of the cases that the check made up."""
        self._found: dict[str, list[Comparison]] = defaultdict(list)
        self._losses: dict[str, Loss] = {}
        self._most_loss = 0.0
        """The largest error on any one input, as a multiple of the budget."""
        self._explained: dict[str, float] = {}
        """For each output, the largest error so far that rounding to the lower precision has explained."""
        self._random: set[str] = set()
        self._first_run: tuple[Inputs, Arrays] | None = None
        self._inputs_vary = self._outputs_vary = False

    @property
    def failing(self) -> Inputs | None:
        return self._failing.get(False, self._failing.get(True))

    def note_repeated_run(self, inputs: Inputs, once: Arrays, again: Arrays) -> None:
        """Record two runs of the first model on one input, before any case, to find random outputs."""
        self._first_run = inputs, once
        self._pair.gates.check_names(once)
        self._random = {name for name, array in once.items() if not _repeats(array, again.get(name))}

    def note_failure(self, case: Case, output: str, detail: str) -> None:
        self._found[output].append(
            Comparison(output, Status.DIFFERENT, np.inf, case=case.label, detail=detail)
        )
        self._failing.setdefault(case.is_extra, case.inputs)
        self._variations.add(case.label)

    def add(self, case: Case, expected: Arrays, outputs: Arrays) -> None:
        pair = self._pair
        assert self._first_run is not None
        self._inputs_vary |= not _holds_rows_of(self._first_run[0], case.inputs)
        self._outputs_vary |= not _holds_rows_of(self._first_run[1], expected)
        kept, kept_by_second = pair.first.unchanged_buffers(outputs), pair.second.unchanged_buffers(expected)
        expected, outputs = kept | expected, kept_by_second | outputs
        effects = comparable_effects(expected, outputs) if pair.shares_a_framework else []
        expected = with_effects(expected, effects, case.inputs)
        named = with_effects(outputs, effects, case.inputs)
        outputs = pair.matched(named, expected)
        self.paths.update(zip(outputs, named, strict=True))
        random = {name for name in expected if {name, name.removeprefix(SECOND_CALL)} & self._random}
        stable = {name: array for name, array in expected.items() if name not in random}

        def rerun_first(perturbation: Perturbation) -> Arrays:
            return with_effects(pair.first.run_perturbed(case.inputs, perturbation), effects, case.inputs)

        def rerun_second(perturbation: Perturbation) -> Arrays:
            rerun = pair.second.run_perturbed(pair.second_inputs(case.inputs), perturbation)
            return pair.matched(with_effects(rerun, effects, case.inputs), expected)

        first, second = Outputs(stable, rerun_first), Outputs(outputs, rerun_second)
        if (padding := left_padding(case.inputs)) is not None:
            if differ_at(padding, stable, outputs) and _PADDING_DIFFERS not in self.notes:
                self.notes.append(_PADDING_DIFFERS)
            first, second = (_edited(side, partial(without_positions, padding)) for side in (first, second))
        results = (self._compare_lossy if pair.is_lossy else self._compare)(case, first, second)
        for result in (*results, *_unmatched(expected, outputs, random)):
            if not (case.is_extra and result.status is Status.INCONCLUSIVE):
                self._found[result.name].append(result)
            if result.status is Status.DIFFERENT:
                self._failing.setdefault(case.is_extra, case.inputs)
        self._cases.append(case.label)
        self._variations |= {case.label} if case.is_extra else set()

    def _compare(self, case: Case, first: Outputs, second: Outputs) -> list[Comparison]:
        pair = self._pair
        conversion = FLOAT_FORMATS.get(pair.precision or "")
        tolerance = pair.gates.tolerance
        test = NoiseTest(
            case.label, first, second, pair.first.is_half, tolerance=tolerance, conversion=conversion
        )
        return test.compare(measure=not (self._cases or pair.is_lossy))

    def _compare_lossy(self, case: Case, first: Outputs, second: Outputs) -> list[Comparison]:
        """Compare a lossy pair on one case, and record its errors.

        `verdict` applies the budget to all cases.
        """
        pair, results, most = self._pair, dict[str, Comparison](), 0.0
        for name, array in first.outputs.items():
            loss = self._losses.setdefault(name, Loss(name, pair.gates, pair.precision))
            found = second.outputs.get(name)
            results[name] = replace(comparable(name, array, found), case=case.label)
            error = loss.add(array, found, case.label, is_variation=case.is_extra)
            most = max(most, error / (loss.budget or math.ulp(1)))
        if most > self._most_loss:
            self._most_loss, self.most_lossy = most, case.inputs
        if pair.gates.tolerance is not None:
            return self._compare(case, first, second)
        if pair.precision in FLOAT_FORMATS and not pair.gates.allows_loss and (most <= 1 or case.is_extra):
            results |= self._unexplained(case, first, second, results)
        return list(results.values())

    def _unexplained(
        self, case: Case, first: Outputs, second: Outputs, results: dict[str, Comparison]
    ) -> dict[str, Comparison]:
        """The outputs in which an element is further off than rounding to the lower precision explains.

        A fault in a few elements would stay within the budget.
        """
        doubtful = {
            name: array
            for name, array in first.outputs.items()
            if is_float(array) and self._explained.get(name, 0) / 2 < results[name].error < math.inf
        }
        masks = {name: is_masked(array, second.outputs[name]) for name, array in doubtful.items()}
        sides = (
            _edited(side, partial(_cleared, masks)) for side in (replace(first, outputs=doubtful), second)
        )
        found = self._compare(case, *sides) if doubtful else []
        for each in found:
            self._explained[each.name] = largest([each.tolerance, self._explained.get(each.name, 0)])
        words = f"an element is off by {{:.3g}}, and {self._pair.precision} rounding explains only {{:.3g}}"
        return {
            each.name: replace(each, detail=words.format(each.error, each.tolerance))
            for each in found
            if each.status is Status.DIFFERENT
        }

    def verdict(self, inputs: Inputs | None) -> Verdict:
        """Sum up all cases. `inputs` become the failing input if the models differ."""
        pair = self._pair
        outputs = [_over_cases(results, self._variations) for results in self._found.values()]
        outputs = [
            self._losses[each.name].judged(each) if each.name in self._losses else each for each in outputs
        ]
        status, cause = self._summary(outputs)
        return Verdict(
            status,
            cause,
            tuple(outputs),
            cases=tuple(self._cases),
            notes=tuple(self.notes),
            failing_input=inputs if status is Status.DIFFERENT else None,
            precision=pair.precision,
            regions_can_decide=status is Status.INCONCLUSIVE,
        )

    def _summary(self, outputs: list[Comparison]) -> tuple[Status, str]:
        if not outputs:
            return Status.INCONCLUSIVE, "The models give no tensors to compare, so make them return some."
        worst = max(outputs, key=severity)
        if worst.status is not Status.EQUIVALENT:
            return worst.status, f"{worst.sentence}{self._next_step(worst)}."
        if self._are_constant():
            cause = f"The outputs are constant on these inputs and show nothing, so {self._better_inputs}."
            return Status.INCONCLUSIVE, cause
        return Status.EQUIVALENT, within_limits(outputs, self._pair.gates) if self._pair.is_lossy else ""

    @property
    def _better_inputs(self) -> str:
        return "try more varied samples" if self.has_given_inputs else "give real data with --inputs"

    def _next_step(self, output: Comparison) -> str:
        if output.status is Status.DIFFERENT:
            is_made_up = self.has_given_inputs and output.case in self._variations
            return ". If you never send such inputs, use --only-inputs" if is_made_up else ""
        if output.detail == _RANDOM:
            given = "use samples" if self.has_given_inputs else "give --inputs"
            return f", so {given} that turn the randomness off, or compare the models without it"
        if output.noise > 0:
            limit = "set your own limit with --max-error or --atol"
            return f", so {limit}" if self.has_given_inputs else f", so {self._better_inputs}, or {limit}"
        return f", so {self._better_inputs}"

    def _are_constant(self) -> bool:
        """True if the outputs never changed with the inputs.

        If the inputs could not be varied, each output must hold one number throughout.
        """
        if self._inputs_vary:
            return not self._outputs_vary
        assert self._first_run is not None
        return all(each.size > 1 and np.all(each == each.flat[0]) for each in self._first_run[1].values())


def _edited(side: Outputs, edit: Callable[[Arrays], Arrays]) -> Outputs:
    return Outputs(edit(side.outputs), lambda perturbation: edit(side.rerun(perturbation)))


def _cleared(masks: dict[str, np.ndarray | None], outputs: Arrays) -> Arrays:
    """The outputs with zeros for the masked scores, whose size would otherwise set the tolerance."""
    return outputs | {
        name: np.where(mask, np.zeros((), outputs[name].dtype), outputs[name])
        for name, mask in masks.items()
        if mask is not None and name in outputs and outputs[name].shape == mask.shape
    }


def _over_cases(results: list[Comparison], variations: Container[str]) -> Comparison:
    """One output's worst result.

    A pass takes the largest of each figure, since not every case measures noise.
    """
    results = [result for result in results if result.detail != EMPTY] or results
    # A failure on one of the user's own inputs says more than a larger one on a variation.
    real = [each for each in results if each.status is Status.DIFFERENT and each.case not in variations]
    worst = max(real or results, key=severity)
    figures = ("error", "noise", "tolerance") if worst.status is Status.EQUIVALENT else ()
    found: dict[str, Any] = {
        name: largest(getattr(each, name) for each in results) for name in (*figures, "passing_atol")
    }
    return replace(worst, **found)


def _unmatched(expected: Arrays, outputs: Arrays, random: set[str]) -> Iterator[Comparison]:
    for name in outputs:
        if name not in expected:
            yield Comparison(name, Status.DIFFERENT, np.inf, detail="the first model has no such output")
    for name in sorted(random):
        if name in outputs:
            yield Comparison(name, Status.INCONCLUSIVE, detail=_RANDOM)
        else:
            yield Comparison(name, Status.DIFFERENT, np.inf, detail="it is missing")


def _repeats(array: np.ndarray, other: np.ndarray | None) -> bool:
    if other is None or array.shape != other.shape:
        return False
    if (is_equal := np.array_equal(array, other)) or not is_float(array):
        return is_equal
    numbers = for_arithmetic(array)
    size = np.abs(numbers[np.isfinite(numbers)]).max(initial=0)
    slack = _RUN_TO_RUN_ULPS * min(float(limits(array.dtype).eps), 1e-4) * size
    return np.allclose(numbers, for_arithmetic(other), rtol=0, atol=slack, equal_nan=True)


def _holds_rows_of(first: Arrays, other: Arrays) -> bool:
    return all(
        name in other and np.array_equal(np.resize(array, np.shape(other[name])), other[name])
        for name, array in first.items()
    )
