"""Finding the values that two models have in common, from one run of each."""

from collections import defaultdict
from collections.abc import Hashable, Mapping, Sequence
from itertools import zip_longest

import numpy as np

from normfuse.verification.arrays import BFLOAT16, limits
from normfuse.verification.regions.model import ProbeInput
from normfuse.verification.regions.recording import Activation, Recording
from normfuse.verification.running.dataflow import Dataflow

# How far apart, relative to their size, two values may be and still count as one. A wrong pair costs no
# more than a region check, so this only has to stay above what rounding adds up to in a deep model.
_NEAR, _NEAR_IF_NOISY = 2e-3, 0.25
_NEAR_IN = {np.dtype(np.float16): 2e-2, BFLOAT16: 1e-1}

OutputPairs = Sequence[tuple[str, str]]


class Pairing:
    """A one-to-one match between the activations that have the same value in both models."""

    def __init__(
        self, first: Recording, second: Recording, outputs: OutputPairs = (), *, noisy: bool = False
    ) -> None:
        """Pair the values of two recordings. `outputs` are pairs that are known to correspond.

        `noisy` allows a larger distance, for a model in which rounding alone moves values far.
        """
        self.first, self.second = first, second
        self.outputs = _matched_outputs(first.flow, second.flow, outputs)
        """The pairs of corresponding outputs of the two graphs. A missing partner is ""."""
        distances = (_NEAR_IN[dtype] for dtype in first.half_types | second.half_types)
        self._near = _NEAR_IF_NOISY if noisy else max(distances, default=_NEAR)
        self.partners: dict[str, str] = {}
        """The second model's name for each paired activation of the first."""
        self.originals: dict[str, str] = {}
        """The first model's name for each paired activation of the second."""
        self.identical: set[str] = set()
        """The activations that the same step computes from the same operands in both models."""
        self._by_definition: dict[Hashable, list[str]] = defaultdict(list)
        self._by_type: dict[Hashable, list[str]] = defaultdict(list)
        self.fixed_originals: dict[str, str] = {}
        """For each index or mask of the second model, the one in the first that is computed the same way."""
        self.fixed_with_partner: set[str] = set()
        """The first model's indices and masks that have such a partner, with their duplicates."""
        self._keys: dict[str, Hashable] = {}
        """For each value of the second model, the key that stands for it in `_definition`."""
        first_keys = {name: name for name in first.activations}
        for name in first.order:
            if name in first.activations or name in first.data_dependent:
                self._by_definition[_definition(first, name, first_keys)].append(name)
            if name in first.activations and (slot := first.activations[name].slot) is not None:
                self._by_type[_type_key(first, name, slot)].append(name)
        for name in second.order:
            if name in second.activations:
                self._pair(name)
            elif name in second.data_dependent:
                self._pair_fixed(name)

    def distance(self, name: str, other: str) -> float:
        """The relative distance between the samples of two activations, or infinity if they are not close."""
        ours, theirs = self.first.activations[name], self.second.activations[other]
        if ours.slot is None or theirs.slot is None or ours.slot.shape != theirs.slot.shape:
            return np.inf
        return float(self._distances([name], theirs)[0])

    def drop(self, name: str) -> None:
        del self.originals[self.partners.pop(name)]

    def _pair_fixed(self, other: str) -> None:
        """Pair an index or a quantized value by how it is computed, as rounding may change its contents."""
        alike = self._by_definition.get(_definition(self.second, other, self._keys), ())
        if names := [name for name in alike if name in self.first.fixed]:
            self.fixed_originals[other], self._keys[other] = names[0], self.first.digests[names[0]]
            self.fixed_with_partner.update(names)

    def _pair(self, other: str) -> None:
        definition = _definition(self.second, other, self._keys)
        alike = (each for each in self._by_definition.get(definition, ()) if each in self.first.activations)
        name = next((each for each in alike if each not in self.partners), None)
        if definition is not None and name is not None:
            self.identical.add(name)
        else:
            name = self._closest(other)
        if name is not None:
            self.partners[name], self.originals[other] = other, name
            self._keys[other] = name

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
        return np.where(distances <= self._near, distances, np.inf)


def _matched_outputs(first: Dataflow, second: Dataflow, known: OutputPairs) -> OutputPairs:
    """Pair the outputs of two graphs: the `known` pairs, and the rest by position."""
    ours = [name for name in first.outputs if all(name != each for each, _ in known)]
    theirs = [name for name in second.outputs if all(name != each for _, each in known)]
    return [*known, *zip_longest(ours, theirs, fillvalue="")]


def _type_key(recording: Recording, name: str, slot: ProbeInput) -> Hashable:
    return slot.shape, slot.dtype, name in recording.flow.producers


def _definition(recording: Recording, name: str, keys: Mapping[str, Hashable]) -> Hashable:
    """A key of a value's step and operands: activations by the first model's names, the rest by content."""
    step = recording.flow.producers.get(name)
    if step is None:
        return recording.digests.get(name)
    operands = tuple(keys.get(each, recording.digests.get(each)) for each in step.inputs)
    return step.settings, operands, step.outputs.index(name)
