"""How far a lossy model is from its budget on a few inputs, quickly enough to try many variants of it."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import islice
from typing import Any

from normfuse.verification.arrays import Arrays, digest
from normfuse.verification.inputs.samples import each_example
from normfuse.verification.inputs.signature import Inputs
from normfuse.verification.judging.budget import hold_to_budget
from normfuse.verification.judging.gates import Gates
from normfuse.verification.outputs.padding import left_padding, without_positions
from normfuse.verification.outputs.pair import ModelPair
from normfuse.verification.running.dataflow import CannotRun
from normfuse.verification.running.runner import Runner, open_pair

_MOST_EXAMPLES = 3


@dataclass
class Overrun:
    failing: Inputs
    """The failing input of a verdict."""
    samples: Sequence[Any]
    """The user's samples. The first few are tried too, since a variant may suit one input by luck."""
    gates: Gates
    precision: str
    _runs: list[tuple[Inputs, Arrays]] = field(default_factory=list)

    def __call__(self, a: Any, b: Any, example_inputs: Any, *, enough: float = 0.0) -> float:
        """The largest error of `b`, as a multiple of the budget. It stops at the first above `enough`.

        `a` is the same in every call, and runs once.
        """
        with open_pair(a, b) as (first, second):
            second.follow(first)
            pair, worst = ModelPair(first, second, self.gates, precision=self.precision), 0.0
            inputs = self._inputs(first, example_inputs)
            if not self._runs:
                with pair.loaded(first) as run:
                    self._runs = [(each, run(each)) for each in inputs]
            with second.loaded_strictly() as run:
                for each, expected in self._runs:
                    try:
                        found = pair.matched(pair.run_second(run, each), expected)
                    except CannotRun:
                        return math.inf
                    if (worst := max(worst, self._ratio(each, expected, found))) > enough:
                        break
        return worst

    def _inputs(self, runner: Runner, example_inputs: Any) -> list[Inputs]:
        """The failing input, and the first few samples that have the same input names.

        A torch runner repeats the form of the call that it accepted last, so all must have one form.
        """

        def accepted(example: Any) -> Inputs:
            return runner.accept(next(runner.split(example)))

        if example_inputs is None:
            example_inputs = None if self.samples else runner.default_example()
        given = (example for _, example in each_example(example_inputs, self.samples or None))
        alike = list(
            islice((each for each in given if accepted(each).keys() == self.failing.keys()), _MOST_EXAMPLES)
        )
        distinct = {digest(list(each.values())): each for each in (self.failing, *map(accepted, alike))}
        return list(distinct.values())

    def _ratio(self, inputs: Inputs, expected: Arrays, found: Arrays) -> float:
        expected = {name: array for name, array in expected.items() if name in found}
        if (padding := left_padding(inputs)) is not None:
            expected, found = without_positions(padding, expected), without_positions(padding, found)
        budgets = {name: self.gates.budget(name, self.precision) for name in expected}
        outputs = hold_to_budget([expected], [found], budgets, self.precision).outputs
        ratios = (each.relative_error / (each.budget or math.ulp(1)) for each in outputs)
        return max((ratio for ratio in ratios if not math.isnan(ratio)), default=0.0)
