"""Running two whole models on the same inputs. One is loaded at a time, and samples pass in small groups."""

from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import replace
from itertools import chain, islice
from types import NoneType
from typing import Any

import numpy as np

from normfuse.errors import NormfuseError
from normfuse.verification.arrays import Arrays, is_float
from normfuse.verification.inputs.cases import CannotGuess, Case, example_case, is_empty
from normfuse.verification.inputs.samples import each_example
from normfuse.verification.inputs.signature import Inputs, Shapes
from normfuse.verification.inputs.variations import variations
from normfuse.verification.outputs.findings import Findings
from normfuse.verification.outputs.pair import ModelPair, load_failure
from normfuse.verification.running.dataflow import CannotRun, Unsupported
from normfuse.verification.running.runner import first_run
from normfuse.verification.verdict import Comparison, Status, Verdict

_MOST_BYTES_PER_LOAD = 64 << 20
_KEPT_EXAMPLES = 4

Runs = list[tuple[Case, Arrays]]
Examples = Iterator[tuple[str, Any]]


class OutputCheck:
    def __init__(self, pair: ModelPair) -> None:
        self.pair, self.findings = pair, Findings(pair)
        self.examples: list[Inputs] = []
        """The first few inputs that both models ran on, except variations of the user's."""
        self.elements = 0
        """The number of elements in the first of `examples` and in its outputs."""
        self.longest_axis = 0
        """The longest axis of any input that both models ran on, except variations."""
        self._inputs: Inputs | None = None

    @property
    def inputs(self) -> Inputs | None:
        """The inputs on which to compare the layers after `run`: those that failed or lost most, if any."""
        return self.findings.failing or self.findings.most_lossy or self._inputs

    def run(
        self, example_inputs: Any, shapes: Shapes | None, seed: int, samples: Iterable[Any] | None = None
    ) -> Verdict:
        examples = self._examples(example_inputs, samples)
        origin, example = next(examples, ("", None))
        self.findings.has_given_inputs = example is not None
        if self.pair.gates.only_inputs and example is None:
            raise NormfuseError("--only-inputs judges on your inputs alone, so give some with --inputs.")
        # A module's runner keeps the plain arguments of the latest example, so the first is accepted last.
        upcoming = list(islice(examples, 1))
        second = self._accept(*upcoming[0]).inputs if upcoming else None
        examples = chain(upcoming, examples)
        try:
            candidates, generated = self.pair.first.candidates(example, shapes, seed)
        except CannotGuess as refusal:
            return self._if_identical(examples) or self._without_running(str(refusal))
        except NormfuseError as refusal:
            raise _naming(origin or "example", refusal) from refusal
        if identical := self._if_identical(examples):
            return identical
        if example is not None:
            candidates = [example_case(candidates[0].inputs, origin)]
        if is_empty(candidates[0].inputs):
            return self._without_running(f"The {candidates[0].label} is empty, so give at least one row.")
        self._inputs = candidates[0].inputs
        self.pair.detect_precision(self._inputs)
        try:
            runs = self._run_first(candidates, generated, seed, second)
        except CannotGuess as refusal:
            return self._without_running(str(refusal))
        except CannotRun as failure:
            return self._without_running(_cannot_run("first", failure), can_run=False)
        try:
            self._compare(runs, is_given=not generated)
            del runs
            for example_pair in examples:
                self._compare(self._run_samples(chain([example_pair], examples)), is_given=True)
        except CannotRun as failure:
            if self.pair.excuses(failure):
                return Verdict(Status.INCONCLUSIVE, _cannot_run("second", failure))
            return Verdict(Status.DIFFERENT, _cannot_run("second", failure), failing_input=self._inputs)
        if generated and self.pair.is_lossy:
            self.findings.notes.append(
                "The inputs were generated. Only real data, with --inputs, shows the real loss."
            )
        return self.verdict()

    def compare_further(self, case: Case, *, second_must_run: bool) -> bool:
        """Compare one more case after `run`. Returns False if the first model refuses it or gives NaN."""
        pair = self.pair
        try:
            with pair.loaded(pair.first) as run:
                expected = run(case.inputs)
        except CannotRun:
            return False
        if _has_nan(expected):
            return False
        try:
            with pair.loaded(pair.second) as run:
                outputs = pair.run_second(run, case.inputs)
        except CannotRun as failure:
            if second_must_run and not pair.excuses(failure):
                detail = f"only the second model fails: {failure}"
                self.findings.note_failure(case, next(iter(expected)), detail)
            return True
        self.findings.add(case, expected, outputs)
        return True

    def verdict(self) -> Verdict:
        verdict = self.findings.verdict(self.inputs)
        if not (verdict and self.pair.gates.only_inputs):
            return verdict
        count = "the given input" if len(verdict.cases) == 1 else f"the {len(verdict.cases):,} given inputs"
        cause = f"{verdict.cause or 'The outputs agree.'} That is on {count} alone."
        return replace(verdict, cause=cause)

    def _examples(self, example_inputs: Any, samples: Iterable[Any] | None) -> Examples:
        for origin, example in each_example(example_inputs, samples):
            try:
                yield from ((origin, part) for part in self.pair.first.split(example))
            except NormfuseError as refusal:
                raise _naming(origin, refusal) from refusal

    def _if_identical(self, examples: Examples) -> Verdict | None:
        """The verdict for identical graphs and weights, which need no run.

        None for any other pair. Both models are still loaded, since other contents of a file may keep it from
        loading.
        """
        first, second = self.pair.first, self.pair.second
        if not (names := first.identical_outputs(second)):
            return None
        if {type(load_failure(runner)) for runner in (first, second)} not in ({NoneType}, {Unsupported}):
            return None
        for origin, example in examples:
            self._accept(origin, example)
        outputs = (Comparison(name, Status.EQUIVALENT, detail="not run") for name in names)
        return Verdict(Status.EQUIVALENT, "The graphs and their weights are identical.", tuple(outputs))

    def _without_running(self, cause: str, *, can_run: bool = True) -> Verdict:
        """The verdict when there is no input to run on: inconclusive, unless only the first model loads."""
        if load_failure(self.pair.first) is not None:
            return Verdict(Status.INCONCLUSIVE, cause)
        failure = load_failure(self.pair.second)
        if failure is not None and not self.pair.excuses(failure):
            return Verdict(Status.DIFFERENT, f"The second model cannot be loaded: {failure}.")
        return Verdict(Status.INCONCLUSIVE, cause, regions_can_decide=can_run and failure is None)

    def _run_first(self, candidates: list[Case], generated: bool, seed: int, second: Inputs | None) -> Runs:
        """Run the first model on the first candidate that it takes, and on the variations of that."""
        pair = self.pair
        with pair.loaded(pair.first) as run:
            case, outputs = first_run(pair.first, run, candidates, generated)
            self._inputs, runs = case.inputs, [(case, outputs)]
            self.findings.note_repeated_run(case.inputs, outputs, run(case.inputs))
            if pair.gates.only_inputs:
                return runs
            signature, has_labels = (
                pair.common_signature(case.inputs),
                not all(map(is_float, outputs.values())),
            )
            for alternatives in variations(
                signature, case, generated, seed, has_labels=has_labels, second=second
            ):
                for other in alternatives:
                    with suppress(CannotRun):
                        outputs = run(other.inputs)
                        # A variation can leave the model's domain, where the example did not.
                        if not (other.is_extra and _has_nan(outputs)):
                            runs.append((other, outputs))
                            break
        self._inputs = runs[:2][-1][0].inputs
        return runs

    def _accept(self, origin: str, example: Any) -> Case:
        try:
            return example_case(self.pair.first.accept(example), origin)
        except NormfuseError as refusal:
            raise _naming(origin, refusal) from refusal

    def _run_samples(self, examples: Examples) -> Runs:
        runs, size = [], 0
        with self.pair.loaded(self.pair.first) as run:
            for origin, example in islice(examples, self.pair.first.samples_per_load):
                case = self._accept(origin, example)
                try:
                    runs.append((case, run(case.inputs)))
                except CannotRun as failure:
                    raise NormfuseError(
                        f"The {case.label} does not fit the model ({failure}), so mend it or leave it out."
                    ) from failure
                size += sum(
                    getattr(each, "nbytes", 0) for each in (*case.inputs.values(), *runs[-1][1].values())
                )
                if size > _MOST_BYTES_PER_LOAD:
                    break
        return runs

    def _compare(self, runs: Runs, *, is_given: bool) -> None:
        """Run the second model on the same cases, and record the results.

        It must take the user's inputs, and any input that both models declare.
        """
        pair = self.pair
        both: list[tuple[Case, Arrays, Arrays]] = []
        with pair.loaded(pair.second) as run:
            for case, expected in runs:
                try:
                    both.append((case, expected, pair.run_second(run, case.inputs)))
                except CannotRun as failure:
                    if pair.declares_inputs or not both or (not case.is_extra and is_given):
                        self._inputs = case.inputs
                        raise
                    self.findings.notes.append(f"The second model does not take the {case.label}: {failure}.")
                    if self._inputs is case.inputs:
                        self._inputs = runs[0][0].inputs
        for case, expected, outputs in both:
            self.findings.add(case, expected, outputs)
            if not self.examples:
                self.elements = sum(map(np.size, (*case.inputs.values(), *expected.values())))
            sizes = () if case.is_extra else (n for each in case.inputs.values() for n in np.shape(each))
            self.longest_axis = max(self.longest_axis, *sizes, 0)
            if not case.is_extra and len(self.examples) < _KEPT_EXAMPLES:
                self.examples.append(case.inputs)


def _cannot_run(which: str, failure: CannotRun) -> str:
    is_advised = ", so " in str(failure) or not isinstance(failure, Unsupported)
    next_step = "" if is_advised else ", so verify on a machine or a runtime version where it runs"
    return f"The {which} model cannot be run: {failure}{next_step}."


def _naming(origin: str, refusal: NormfuseError) -> NormfuseError:
    return NormfuseError(str(refusal) if origin == "example" else f"In {origin}: {refusal}")


def _has_nan(outputs: Arrays) -> bool:
    return any(is_float(array) and np.isnan(array).any() for array in outputs.values())
