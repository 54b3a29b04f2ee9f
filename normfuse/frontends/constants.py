"""Constants that a model computes, which its framework evaluates on demand."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from normfuse.passes.ir.graph import Value, ancestry
from normfuse.passes.ir.shapes import elements

# Vectors and shapes are asked for often. Large weights are not kept, so that they need not all fit.
_LARGEST_KEPT = 1 << 14


@dataclass(frozen=True, eq=False)
class _Recipe:
    function: Callable[..., Sequence[Any]]
    inputs: Sequence[Value | None]
    outputs: Sequence[Value]


class Constants:
    def __init__(self, to_numpy: Callable[[Any], np.ndarray]) -> None:
        self._to_numpy = to_numpy
        self._steps: dict[Value, _Recipe] = {}
        self._kept: dict[Value | None, Any] = {None: None}

    def define(
        self,
        outputs: Sequence[Value],
        function: Callable[..., Sequence[Any]],
        inputs: Sequence[Value | None] = (),
    ) -> None:
        """Make `outputs` constants: what `function` gives for the framework's tensors of `inputs`."""
        step = _Recipe(function, inputs, outputs)
        for value in outputs:
            self._steps[value] = step
            value.load = lambda value=value: self._to_numpy(self.evaluate(value))  # type: ignore[misc]

    def evaluate(self, value: Value) -> Any:
        def missing(values: Sequence[Value | None]) -> list[_Recipe]:
            return [self._steps[value] for value in values if value and value not in self._kept]

        known: dict[Value | None, Any] = {}
        for step in ancestry(missing([value]), lambda step: missing(step.inputs)):
            results = step.function(*(known.get(source, self._kept.get(source)) for source in step.inputs))
            for output, result in zip(step.outputs, results, strict=False):
                size = elements(output.shape)
                (self._kept if size is not None and size <= _LARGEST_KEPT else known)[output] = result
        return known[value] if value in known else self._kept[value]
