"""Comparing what two whole models give for the same inputs."""

from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import numpy as np

from normfuse.verification.arrays import Arrays, for_arithmetic, is_float, limits
from normfuse.verification.dataflow import CannotRun, NoDevice, Unsupported
from normfuse.verification.inputs import CannotGuess, Case, Inputs, Shapes, variations
from normfuse.verification.noise import NoiseTest, Outputs, severity
from normfuse.verification.rounding import Perturbation
from normfuse.verification.runner import Runner, first_run
from normfuse.verification.tolerance import Tolerance
from normfuse.verification.verdict import Comparison, Status, Verdict

# Parallel sums may end in another order from run to run, which is not randomness.
_RUN_TO_RUN_ULPS = 16


@dataclass
class OutputCheck:
    """Only one of the models is loaded at a time."""

    first: Runner
    second: Runner
    tolerance: Tolerance | None = None
    second_must_load: bool = False
    """An operator that only the second model uses and the host lacks is a difference."""
    inputs: Inputs | None = field(default=None, init=False)
    """Afterwards: the most telling inputs that were found."""
    _notes: list[str] = field(default_factory=list, init=False)

    def run(self, example_inputs: Any, shapes: Shapes | None, seed: int) -> Verdict:
        try:
            candidates, generated = self.first.candidates(example_inputs, shapes, seed)
            self.inputs = candidates[0].inputs
            runs, random = self._run_first(candidates, generated, seed)
        except CannotGuess as refusal:
            return self._without_running(str(refusal))
        except CannotRun as failure:
            return self._without_running(f"The first model cannot be run: {failure}.")
        try:
            pairs = self._run_second(runs)
        except CannotRun as failure:
            excused = self._is_excused(failure)
            status = Status.INCONCLUSIVE if excused else Status.DIFFERENT
            cause = f"The second model cannot be run: {failure}."
            return Verdict(status, cause, failing_input=None if excused else self.inputs)
        return self._judge(pairs, random, generated)

    def _without_running(self, cause: str) -> Verdict:
        """With no input to run on, it can still show that only the first model loads."""
        with suppress(CannotRun):
            with self.first.loaded():
                pass
            try:
                with self.second.loaded():
                    pass
            except CannotRun as failure:
                if not self._is_excused(failure):
                    return Verdict(Status.DIFFERENT, f"The second model cannot be loaded: {failure}.")
        return Verdict(Status.INCONCLUSIVE, cause)

    def _is_excused(self, failure: CannotRun) -> bool:
        return isinstance(failure, NoDevice if self.second_must_load else Unsupported)

    def _run_first(
        self, candidates: list[Case], generated: bool, seed: int
    ) -> tuple[list[tuple[Case, Arrays]], set[str]]:
        """The cases that the first model takes, with its outputs, and the outputs that are random."""
        with self.first.loaded() as run:
            case, outputs = first_run(self.first, run, candidates, generated)
            self.inputs = case.inputs
            runs = [(case, outputs)]
            random = _unrepeatable(outputs, run(case.inputs))
            for alternatives in variations(self.first.signature, case, generated, seed):
                for other in alternatives:
                    with suppress(CannotRun):
                        outputs = run(other.inputs)
                        # A variation can leave the model's domain, where the example did not.
                        if generated or not any(map(_has_nan, outputs.values())):
                            runs.append((other, outputs))
                            break
        return runs, random

    def _run_second(self, runs: list[tuple[Case, Arrays]]) -> list[tuple[Case, Arrays, Arrays]]:
        is_promised = self._share_a_host() and self.first.declares_inputs and self.second.declares_inputs
        pairs: list[tuple[Case, Arrays, Arrays]] = []
        with self.second.loaded() as run:
            for case, expected in runs:
                try:
                    self.inputs = case.inputs
                    outputs = run(self.second.translate(self.first, case.inputs))
                except CannotRun as failure:
                    if is_promised or not pairs:
                        raise
                    self._notes.append(f"The second model does not take the {case.label}: {failure}.")
                else:
                    pairs.append((case, expected, self._renamed(outputs, expected)))
        self.inputs = pairs[:2][-1][0].inputs
        return pairs

    def _rerun_second(self, inputs: Inputs, expected: Arrays, perturbation: Perturbation) -> Arrays:
        outputs = self.second.run_perturbed(self.second.translate(self.first, inputs), perturbation)
        return self._renamed(outputs, expected)

    def _renamed(self, outputs: Arrays, expected: Arrays) -> Arrays:
        """An exporter names the outputs as it likes, but keeps their order."""
        if self._share_a_host() or len(outputs) != len(expected):
            return outputs
        names = {name.removeprefix("output/"): name for name in (*outputs, *expected)}
        keys = [names[name.removeprefix("output/")] for name in outputs]
        return dict(zip(keys if set(keys) == set(expected) else expected, outputs.values(), strict=True))

    def _share_a_host(self) -> bool:
        return type(self.first) is type(self.second)

    def _judge(self, pairs: list[tuple[Case, Arrays, Arrays]], random: set[str], generated: bool) -> Verdict:
        found: dict[str, list[Comparison]] = {}
        failing = None
        for position, (case, expected, outputs) in enumerate(pairs):
            firm = {name: array for name, array in expected.items() if name not in random}
            first = Outputs(firm, partial(self.first.run_perturbed, case.inputs))
            second = Outputs(outputs, partial(self._rerun_second, case.inputs, expected))
            trial = NoiseTest(case.label, first, second, self.first.is_narrow, tolerance=self.tolerance)
            results = trial.compare(measure=not position)
            results += _unmatched(expected, outputs, random)
            if position and not generated:
                # A variation may find a difference, but casts no doubt on the user's own example.
                results = [result for result in results if result.status is not Status.INCONCLUSIVE]
            for result in results:
                found.setdefault(result.name, []).append(result)
            if any(result.status is Status.DIFFERENT for result in results):
                failing = self.inputs = failing or case.inputs
        comparisons = tuple(map(_over_cases, found.values()))
        status, cause = _summary(comparisons, pairs)
        cases = tuple(case.label for case, _, _ in pairs)
        return Verdict(
            status, cause, comparisons, cases=cases, notes=tuple(self._notes), failing_input=failing
        )


def _over_cases(results: list[Comparison]) -> Comparison:
    """The worst. A pass shows the largest of each figure, because noise is not measured on every case."""
    worst = max(results, key=severity)
    figures = ("error", "noise", "tolerance") if worst.status is Status.EQUIVALENT else ()
    largest = {name: max(getattr(each, name) for each in results) for name in (*figures, "passing_atol")}
    return replace(worst, **largest)


def _summary(
    comparisons: tuple[Comparison, ...], pairs: list[tuple[Case, Arrays, Arrays]]
) -> tuple[Status, str]:
    if not comparisons:
        return Status.INCONCLUSIVE, "The models give no tensors to compare."
    worst = max(comparisons, key=severity)
    if worst.status is not Status.EQUIVALENT:
        where = f" on the {worst.case}" if worst.case else ""
        return worst.status, f"In output {worst.name!r}{where}, {worst.detail}."
    if _are_constant([case.inputs for case, _, _ in pairs], [expected for _, expected, _ in pairs]):
        return Status.INCONCLUSIVE, "The outputs are constant whatever the input, so they show nothing."
    return Status.EQUIVALENT, ""


def _unmatched(expected: Arrays, outputs: Arrays, random: set[str]) -> Iterable[Comparison]:
    for name in outputs:
        if name not in expected:
            yield Comparison(name, Status.DIFFERENT, np.inf, detail="the first model has no such output")
    for name in sorted(random):
        if name in outputs:
            yield Comparison(name, Status.INCONCLUSIVE, detail="random operators change it from run to run")
        else:
            yield Comparison(name, Status.DIFFERENT, np.inf, detail="it is missing")


def _unrepeatable(once: Arrays, again: Arrays) -> set[str]:
    def repeats(array: np.ndarray, other: np.ndarray | None) -> bool:
        if other is None or not is_float(array) or array.shape != other.shape:
            return other is not None and np.array_equal(array, other)
        numbers = for_arithmetic(array)
        size = np.abs(numbers[np.isfinite(numbers)]).max(initial=0)
        slack = _RUN_TO_RUN_ULPS * min(float(limits(array.dtype).eps), 1e-4) * size
        return np.allclose(numbers, for_arithmetic(other), rtol=0, atol=slack, equal_nan=True)

    return {name for name, array in once.items() if not repeats(array, again.get(name))}


def _are_constant(inputs: list[Inputs], outputs: list[Arrays]) -> bool:
    """Where the inputs could not be varied, only outputs that hold one number throughout count."""
    if _repeat(inputs):
        return all(array.size > 1 and np.all(array == array.flat[0]) for array in outputs[0].values())
    return _repeat(outputs)


def _repeat(runs: list[Arrays]) -> bool:
    """Whether every run holds the rows of the first."""
    return all(
        name in run and np.array_equal(np.resize(array, np.shape(run[name])), run[name])
        for name, array in runs[0].items()
        for run in runs[1:]
    )


def _has_nan(array: np.ndarray) -> bool:
    return is_float(array) and bool(np.isnan(array).any())
