"""Finding the values that two models have in common, from one run of each."""

import hashlib
from collections import defaultdict
from collections.abc import Hashable
from dataclasses import dataclass, replace
from functools import cache
from typing import Any

import numpy as np

from normfuse.verification.arrays import BFLOAT16, for_arithmetic, is_float, is_matrix, is_narrow, limits
from normfuse.verification.dataflow import Dataflow, Step, Values
from normfuse.verification.inputs import is_two_valued
from normfuse.verification.probes import Slot

_SKETCH_SIZE = 128
# How far apart, relative to their size, two values may be and still count as one. A wrong pair costs no
# more than a region check, so this only has to stay above what rounding adds up to in a deep model.
_NEAR, _NEAR_IN_FLOAT16, _NEAR_IN_BFLOAT16 = 2e-3, 2e-2, 1e-1


@dataclass(frozen=True)
class Signal:
    """A value that carries the data. The slot is None for a tuple or a sequence, which cannot be probed."""

    slot: Slot | None = None
    sketch: np.ndarray | None = None


class Trace:
    """One run, with each value sorted as a signal, a held value or a constant."""

    def __init__(self, flow: Dataflow, feeds: Values) -> None:
        self.flow = flow
        self.signals: dict[str, Signal] = {}
        self.held: dict[str, Any] = {}
        """Shapes, indices and masks: they follow from the inputs, but cannot take just any value."""
        self.digests: dict[str, Hashable] = {}
        """Of held values and constants."""
        self.matrices: set[str] = set()
        self.nearness = _NEAR
        for name, value in flow.observe(feeds, flow.outputs):
            self._note(name, value)

    def is_weighted(self, step: Step) -> bool:
        """Whether it is a linear layer, whose output may be taken for a free value."""
        return any(name in self.matrices for name in step.inputs)

    def _note(self, name: str, value: Any) -> None:
        array = self.flow.to_array(value)
        step = self.flow.producers.get(name)
        operands = step.inputs if step else ()
        from_signal = any(operand in self.signals for operand in operands)
        from_input = step is None or from_signal or any(operand in self.held for operand in operands)
        if is_narrow(array):
            self.nearness = max(
                self.nearness, _NEAR_IN_BFLOAT16 if array.dtype == BFLOAT16 else _NEAR_IN_FLOAT16
            )
        if (
            is_float(array)
            and array.size
            and from_input
            and (from_signal or _starts_signal(name, array, step))
        ):
            self.signals[name] = _signal(array, is_input=step is None)
        elif from_signal and isinstance(array, list | tuple):
            self.signals[name] = Signal()
        else:
            self.digests[name] = _digest(array)
            if from_input:
                self.held[name] = array
            elif is_matrix(array):
                self.matrices.add(name)


class Pairing:
    """Signals that are the same in both models, one to one."""

    def __init__(self, first: Trace, second: Trace) -> None:
        self.first, self.second = first, second
        self.partners: dict[str, str] = {}
        """The second model's name for each paired signal of the first."""
        self.originals: dict[str, str] = {}
        """The inverse."""
        self.twins: set[str] = set()
        """Those that the same step computes from the same operands, so that there is nothing to check."""
        self._by_recipe: dict[Hashable, list[str]] = defaultdict(list)
        self._by_type: dict[Hashable, list[str]] = defaultdict(list)
        for name, signal in first.signals.items():
            self._by_recipe[_recipe(first, name, None)].append(name)
            if signal.slot is not None:
                self._by_type[_type_key(first, name, signal.slot)].append(name)
        for name in second.signals:
            self._pair(name)

    def distance(self, name: str, other: str) -> float:
        """Relative, on the sketches. Infinite for what is not the same value."""
        ours, theirs = self.first.signals[name], self.second.signals[other]
        if ours.slot is None or theirs.slot is None or ours.slot.shape != theirs.slot.shape:
            return np.inf
        return float(self._distances([name], theirs)[0])

    def drop(self, name: str) -> None:
        del self.originals[self.partners.pop(name)]

    def _pair(self, other: str) -> None:
        recipe = _recipe(self.second, other, self.originals)
        name = next((each for each in self._by_recipe.get(recipe, ()) if each not in self.partners), None)
        if recipe is not None and name is not None:
            self.twins.add(name)
        else:
            name = self._look_alike(other)
        if name is not None:
            self.partners[name], self.originals[other] = other, name

    def _look_alike(self, other: str) -> str | None:
        signal = self.second.signals[other]
        if signal.slot is None:
            return None
        alike = self._by_type.get(_type_key(self.second, other, signal.slot), ())
        names = [name for name in alike if name not in self.partners]
        distances = self._distances(names, signal) if names else np.array([np.inf])
        if distances.min() == np.inf:
            return None
        # Along a chain of values that barely change, rounding would pick any link. Take the first.
        tied = distances <= 2 * distances.min() + 2 * float(limits(signal.slot.dtype).eps)
        return other if other in names and tied[names.index(other)] else names[int(np.argmax(tied))]

    def _distances(self, names: list[str], signal: Signal) -> np.ndarray:
        sketches = np.array([self.first.signals[name].sketch for name in names])
        with np.errstate(all="ignore"):
            gaps = np.linalg.norm(sketches - signal.sketch, axis=1)
            distances = np.where(gaps == 0, 0, gaps / np.linalg.norm(sketches, axis=1))
        return np.where(distances <= max(self.first.nearness, self.second.nearness), distances, np.inf)


def _type_key(trace: Trace, name: str, slot: Slot) -> Hashable:
    return slot.shape, slot.dtype, name in trace.flow.producers


def _recipe(trace: Trace, name: str, originals: dict[str, str] | None) -> Hashable:
    """What a signal is made of, in the first model's names. None for an input."""
    step = trace.flow.producers.get(name)
    if step is None:
        return None
    operands = tuple(
        trace.digests.get(each, each if originals is None else originals.get(each)) for each in step.inputs
    )
    return step.settings, operands, step.outputs.index(name)


def _starts_signal(name: str, array: np.ndarray, step: Step | None) -> bool:
    """An input, or an embedding of integers. Not a mask, and not arithmetic on a shape."""
    if step is None:
        return "mask" not in name.lower() and not (is_two_valued(array) and array.min() != array.max())
    return array.ndim > 1 and not is_two_valued(for_arithmetic(array))


def _signal(array: np.ndarray, is_input: bool) -> Signal:
    numbers = for_arithmetic(array)
    slot = replace(Slot.like(array), non_negative=not is_input and bool(numbers.min() >= 0))
    sketch = numbers.flat[_sketch_positions(array.size)].astype(np.float64)
    # Masked scores are all alike, and would drown the others.
    return Signal(slot, np.where(np.abs(sketch) < 1e30, sketch, 0))


@cache
def _sketch_positions(size: int) -> np.ndarray:
    return (
        np.arange(size) if size <= _SKETCH_SIZE else np.random.default_rng(0).integers(0, size, _SKETCH_SIZE)
    )


def _digest(value: Any) -> Hashable:
    if isinstance(value, list | tuple):
        return tuple(map(_digest, value))
    if not isinstance(value, np.ndarray):
        return (repr(value),)
    content = repr(value.tolist()).encode() if value.dtype == object else value.tobytes()
    return value.dtype, value.shape, hashlib.sha256(content).digest()
