"""ProbeResult the values that two models have in common, from one run of each."""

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
from normfuse.verification.probes import ProbeInput

_SAMPLE_SIZE = 128
# How far apart, relative to their size, two values may be and still count as one. A wrong pair costs no
# more than a region check, so this only has to stay above what rounding adds up to in a deep model.
_NEAR, _NEAR_IN_FLOAT16, _NEAR_IN_BFLOAT16 = 2e-3, 2e-2, 1e-1


@dataclass(frozen=True)
class Activation:
    """A value that carries the data. The slot is None for a tuple or a sequence, which cannot be probed."""

    slot: ProbeInput | None = None
    sample: np.ndarray | None = None


class Recording:
    """One run, with each value sorted as a activation, a fixed value or a constant."""

    def __init__(self, flow: Dataflow, feeds: Values) -> None:
        self.flow = flow
        self.activations: dict[str, Activation] = {}
        self.fixed: dict[str, Any] = {}
        """Shapes, indices and masks: they follow from the inputs, but cannot take just any value."""
        self.digests: dict[str, Hashable] = {}
        """Of fixed values and constants."""
        self.matrices: set[str] = set()
        self.pairing_distance = _NEAR
        for name, value in flow.observe(feeds, flow.outputs):
            self._note(name, value)

    def is_weighted(self, step: Step) -> bool:
        """Whether it is a linear layer, whose output may be taken for a free value."""
        return any(name in self.matrices for name in step.inputs)

    def _note(self, name: str, value: Any) -> None:
        array = self.flow.to_array(value)
        step = self.flow.producers.get(name)
        operands = step.inputs if step else ()
        from_activation = any(operand in self.activations for operand in operands)
        from_input = step is None or from_activation or any(operand in self.fixed for operand in operands)
        if is_narrow(array):
            self.pairing_distance = max(
                self.pairing_distance, _NEAR_IN_BFLOAT16 if array.dtype == BFLOAT16 else _NEAR_IN_FLOAT16
            )
        if (
            is_float(array)
            and array.size
            and from_input
            and (from_activation or _starts_activation(name, array, step))
        ):
            self.activations[name] = _activation(array, is_input=step is None)
        elif from_activation and isinstance(array, list | tuple):
            self.activations[name] = Activation()
        else:
            self.digests[name] = _digest(array)
            if from_input:
                self.fixed[name] = array
            elif is_matrix(array):
                self.matrices.add(name)


class Pairing:
    """Signals that are the same in both models, one to one."""

    def __init__(self, first: Recording, second: Recording) -> None:
        self.first, self.second = first, second
        self.partners: dict[str, str] = {}
        """The second model's name for each paired activation of the first."""
        self.originals: dict[str, str] = {}
        """The inverse."""
        self.identical: set[str] = set()
        """Those that the same step computes from the same operands, so that there is nothing to check."""
        self._by_definition: dict[Hashable, list[str]] = defaultdict(list)
        self._by_type: dict[Hashable, list[str]] = defaultdict(list)
        for name, activation in first.activations.items():
            self._by_definition[_definition(first, name, None)].append(name)
            if activation.slot is not None:
                self._by_type[_type_key(first, name, activation.slot)].append(name)
        for name in second.activations:
            self._pair(name)

    def distance(self, name: str, other: str) -> float:
        """Relative, on the samples. Infinite for what is not the same value."""
        ours, theirs = self.first.activations[name], self.second.activations[other]
        if ours.slot is None or theirs.slot is None or ours.slot.shape != theirs.slot.shape:
            return np.inf
        return float(self._distances([name], theirs)[0])

    def drop(self, name: str) -> None:
        del self.originals[self.partners.pop(name)]

    def _pair(self, other: str) -> None:
        definition = _definition(self.second, other, self.originals)
        name = next(
            (each for each in self._by_definition.get(definition, ()) if each not in self.partners), None
        )
        if definition is not None and name is not None:
            self.identical.add(name)
        else:
            name = self._closest(other)
        if name is not None:
            self.partners[name], self.originals[other] = other, name

    def _closest(self, other: str) -> str | None:
        activation = self.second.activations[other]
        if activation.slot is None:
            return None
        alike = self._by_type.get(_type_key(self.second, other, activation.slot), ())
        names = [name for name in alike if name not in self.partners]
        distances = self._distances(names, activation) if names else np.array([np.inf])
        if distances.min() == np.inf:
            return None
        # Along a chain of values that barely change, rounding would pick any link. Take the first.
        tied = distances <= 2 * distances.min() + 2 * float(limits(activation.slot.dtype).eps)
        return other if other in names and tied[names.index(other)] else names[int(np.argmax(tied))]

    def _distances(self, names: list[str], activation: Activation) -> np.ndarray:
        samples = np.array([self.first.activations[name].sample for name in names])
        with np.errstate(all="ignore"):
            gaps = np.linalg.norm(samples - activation.sample, axis=1)
            distances = np.where(gaps == 0, 0, gaps / np.linalg.norm(samples, axis=1))
        return np.where(
            distances <= max(self.first.pairing_distance, self.second.pairing_distance), distances, np.inf
        )


def _type_key(recording: Recording, name: str, slot: ProbeInput) -> Hashable:
    return slot.shape, slot.dtype, name in recording.flow.producers


def _definition(recording: Recording, name: str, originals: dict[str, str] | None) -> Hashable:
    """What a activation is made of, in the first model's names. None for an input."""
    step = recording.flow.producers.get(name)
    if step is None:
        return None
    operands = tuple(
        recording.digests.get(each, each if originals is None else originals.get(each))
        for each in step.inputs
    )
    return step.settings, operands, step.outputs.index(name)


def _starts_activation(name: str, array: np.ndarray, step: Step | None) -> bool:
    """An input, or an embedding of integers. Not a mask, and not arithmetic on a shape."""
    if step is None:
        return "mask" not in name.lower() and not (is_two_valued(array) and array.min() != array.max())
    return array.ndim > 1 and not is_two_valued(for_arithmetic(array))


def _activation(array: np.ndarray, is_input: bool) -> Activation:
    numbers = for_arithmetic(array)
    slot = replace(ProbeInput.like(array), non_negative=not is_input and bool(numbers.min() >= 0))
    sample = numbers.flat[_sample_positions(array.size)].astype(np.float64)
    # Masked scores are all alike, and would drown the others.
    return Activation(slot, np.where(np.abs(sample) < 1e30, sample, 0))


@cache
def _sample_positions(size: int) -> np.ndarray:
    return (
        np.arange(size) if size <= _SAMPLE_SIZE else np.random.default_rng(0).integers(0, size, _SAMPLE_SIZE)
    )


def _digest(value: Any) -> Hashable:
    if isinstance(value, list | tuple):
        return tuple(map(_digest, value))
    if not isinstance(value, np.ndarray):
        return (repr(value),)
    content = repr(value.tolist()).encode() if value.dtype == object else value.tobytes()
    return value.dtype, value.shape, hashlib.sha256(content).digest()
