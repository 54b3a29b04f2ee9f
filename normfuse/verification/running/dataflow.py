"""A graph as steps that its framework runs one at a time.

Nothing here knows what an operator computes. Running step by step shows every intermediate value, rounds each
one to its own type, and holds only the weights in use.
"""

import copy
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable, Collection, Container, Hashable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from normfuse.passes.regions import Port
from normfuse.verification.arrays import Arrays, is_float, named_leaves
from normfuse.verification.running.rounding import Compute, Origin, Perturbation

Values = Mapping[str, Any]
Watcher = Callable[["Step", list[Any], Sequence[Any]], None]
"""A callback that gets each step with its operands and its results."""


class CannotRun(Exception):
    """The framework refused or failed to run a model. The message fits into the middle of a sentence."""


class Unsupported(CannotRun):
    """The framework lacks an operator, which says nothing against the model."""


class UntrustedCode(Unsupported):
    """Running the model would run native code that the user has not vouched for."""


class NoDevice(Unsupported):
    """The model was made for hardware that this machine lacks."""


@dataclass(frozen=True, eq=False)
class Step:
    label: str
    """The layer's name in the user's model."""
    op: str
    """The framework's name of the operator, in lower case."""
    settings: Hashable
    """Steps with equal settings compute the same from equal operands."""
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    compute: Compute
    least_error: float = 0.0
    """The relative rounding error of a step that the framework cannot run in float64."""
    branches: tuple[tuple[str, ...], ...] = ()
    """For an If, the values that it returns if its first operand is true, and those for false."""


def constant_step(name: str, read: Callable[[], Any]) -> Step:
    return Step(name, "constant", name, (), (name,), lambda operands, in_float64: [read()])


class Dataflow(ABC):
    """A graph of named values. A "value" is the framework's own tensor, and an "array" is NumPy's."""

    def __init__(self, inputs: Iterable[str], steps: Iterable[Step], outputs: Iterable[str]) -> None:
        self.inputs = tuple(inputs)
        self.outputs = tuple(outputs)
        self.steps = list(steps)
        self.producers = {name: step for step in self.steps for name in step.outputs}
        self.positions = {step: position for position, step in enumerate(self.steps)}

    @abstractmethod
    def to_array(self, value: Any) -> Any:
        """A tensor as an array. Anything else stays as it is."""

    @abstractmethod
    def from_array(self, name: str, array: Any) -> Any:
        """The inverse of `to_array`, for the value called `name`."""

    @abstractmethod
    def edit_floats(self, value: Any, change: Callable[[np.ndarray], np.ndarray]) -> Any:
        """A float tensor with `change` applied to its numbers. Anything else stays as it is."""

    def declared(self, name: str) -> Port | None:
        """The type and shape that the graph declares for a value, or None."""
        return None

    def upstream(self, outputs: Iterable[str], stops: Container[str] = ()) -> Iterator[Step]:
        """The steps between `stops` and `outputs`, each once, the nearest first."""
        seen, pending = set(), list(outputs)
        while pending:
            name = pending.pop()
            step = self.producers.get(name)
            if step is not None and name not in stops and step not in seen:
                seen.add(step)
                pending += step.inputs
                yield step

    def observe(
        self,
        feeds: Values,
        targets: Collection[str],
        stand_in: Callable[[str], Any] = lambda name: None,
        watch: Watcher | None = None,
    ) -> Iterator[tuple[str, Any]]:
        """Yield each value on the way to `targets`.

        One that cannot be computed is `stand_in(name)`, or skipped.
        """
        steps = self.in_order(self.upstream(targets, feeds))
        readers = Counter(name for step in steps for name in step.inputs)
        values: dict[str, Any] = {}

        def store(names: Iterable[str], known: Values) -> Iterator[tuple[str, Any]]:
            for name in names:
                value = known[name] if name in known else self.from_array(name, stand_in(name))
                if value is not None or name in known:
                    values[name] = value
                    yield name, value

        fed = {name: self.from_array(name, array) for name, array in feeds.items()}
        yield from store([*fed, *(name for name in self.inputs if name not in fed)], fed)
        for step in steps:
            results: Sequence[Any] = ()
            with suppress(CannotRun):
                operands = [_look_up(values, name) for name in step.inputs]
                results = step.compute(operands, False)
                if watch is not None:
                    watch(step, operands, results)
            yield from store(step.outputs, dict(zip(step.outputs, results, strict=False)))
            _release(values, readers, step)

    def in_order(self, steps: Iterable[Step]) -> list[Step]:
        return sorted(steps, key=self.positions.__getitem__)


class Subgraph:
    """The part of a dataflow that computes `outputs` from `inputs`."""

    def __init__(
        self, flow: Dataflow, inputs: Container[str], outputs: Iterable[str], *, keeps_weights: bool = False
    ) -> None:
        self.flow = flow
        self.outputs = tuple(outputs)
        self.steps = flow.in_order(flow.upstream(self.outputs, inputs))
        self._weights: dict[Step, Sequence[Any]] | None = {} if keeps_weights else None
        self._least_error = max((step.least_error for step in self.steps), default=0.0)

    def label(self, unchanged: Container[str] = ()) -> str:
        """A name made of the first and the last layer, leaving out steps whose results are `unchanged`."""
        labels = [step.label for step in self.steps if step.inputs and step.outputs[0] not in unchanged]
        return " to ".join(dict.fromkeys([*labels[:1], *labels[-1:]])) or ", ".join(self.outputs)

    def structure(self, inputs: Iterable[str]) -> Hashable:
        """A key that is equal for subgraphs with the same steps and wiring.

        Names and weights do not count.
        """
        numbers = {name: number for number, name in enumerate(inputs)}
        steps = []
        for step in self.steps:
            operands = tuple(numbers.get(name, name) for name in step.inputs)
            steps.append(("constant" if step.op == "constant" else step.settings, operands))
            for name in step.outputs:
                numbers.setdefault(name, len(numbers))
        return tuple(steps), tuple(numbers.get(name, name) for name in self.outputs)

    def weights(self) -> Iterator[Any]:
        """Yield the constants as arrays, read one at a time."""
        constants = (step for step in self.steps if step.op == "constant")
        return (self.flow.to_array(self._compute(step, [])[0]) for step in constants)

    def run(self, feeds: Values, perturbation: Perturbation | None = None) -> Arrays:
        """Run the subgraph, and return its outputs as arrays named by position."""
        leaves = named_leaves("", self.evaluate(feeds, perturbation))
        return {name: np.asarray(self.flow.to_array(leaf)) for name, leaf in leaves}

    def evaluate(
        self, feeds: Values, perturbation: Perturbation | None = None, watch: Watcher | None = None
    ) -> list[Any]:
        """Compute the outputs. A perturbation acts on every step that depends on an input or a weight."""
        flow = self.flow
        values = {name: flow.from_array(name, array) for name, array in feeds.items()}
        moved: set[str] = set()
        readers = Counter([*self.outputs, *(name for step in self.steps for name in step.inputs)])
        for step in self.steps:
            operands = [_look_up(values, name) for name in step.inputs]
            if perturbation is not None and any(
                name in moved or self._is_source(name, values[name], feeds) for name in step.inputs
            ):
                origins = (self._origin(name, moved, feeds) for name in step.inputs)
                marked = list(zip(operands, origins, strict=True))
                results = perturbation.run(step.op, marked, step.compute, flow.edit_floats, self._least_error)
                named = zip(step.outputs, results, strict=True)
                moved.update(name for name, value in named if not _is_discrete(flow.to_array(value)))
            else:
                results = self._compute(step, operands)
            if watch is not None:
                watch(step, operands, results)
            for name, value in zip(step.outputs, results, strict=True):
                values.setdefault(name, value)
            _release(values, readers, step)
        return [_look_up(values, name) for name in self.outputs]

    def evaluate_strictly(self, feeds: Values, watch: Watcher | None = None) -> list[Any]:
        """Compute the outputs, and run the taken branch of each If step by step too."""

        def taken(step: Step, operands: list[Any], in_float64: bool) -> list[Any]:
            given = dict(zip(step.inputs, operands, strict=True))
            branch = step.branches[0 if operands[0] else 1]
            return Subgraph(self.flow, given, branch).evaluate_strictly(given, watch)

        opened = copy.copy(self)
        opened.steps = [replace(s, compute=partial(taken, s)) if s.branches else s for s in self.steps]
        return opened.evaluate(feeds, watch=watch)

    def _origin(self, name: str, moved: Container[str], feeds: Values) -> Origin:
        if name in moved:
            return Origin.PERTURBED
        if name in feeds:
            return Origin.INPUT
        return Origin.CONSTANTS if self.flow.producers[name].inputs else Origin.WEIGHT

    def _compute(self, step: Step, operands: list[Any]) -> Sequence[Any]:
        if step.inputs or self._weights is None:
            return step.compute(operands, False)
        if step not in self._weights:
            self._weights[step] = step.compute([], False)
        return self._weights[step]

    def _is_source(self, name: str, value: Any, feeds: Values) -> bool:
        """True for a float input or weight that a perturbation starts from.

        Scalar constants and values computed from constants are left alone, since they often end in a floor.
        """
        if self._origin(name, (), feeds) is Origin.CONSTANTS:
            return False
        return is_float(array := self.flow.to_array(value)) and (name in feeds or array.size > 1)


def _release(values: dict[str, Any], readers: Counter[str], step: Step) -> None:
    """Forget the operands that `step` was the last to read."""
    for name in step.inputs:
        readers[name] -= 1
        if not readers[name]:
            values.pop(name, None)


def _look_up(values: Values, name: str) -> Any:
    if name not in values:
        raise CannotRun(f"nothing computes {name!r}")
    return values[name]


def _is_discrete(value: Any) -> bool:
    return not (is_float(value) or isinstance(value, list | tuple))
