"""A region of one model, as something to run on probes."""

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import numpy as np

from normfuse.verification.arrays import digest, for_arithmetic, is_matrix
from normfuse.verification.judging.noise import Outputs
from normfuse.verification.running.dataflow import Subgraph
from normfuse.verification.running.operators import LOOKUPS

_MOST_BYTES_HASHED = 1 << 20


@dataclass(frozen=True)
class ProbeInput:
    """A float tensor to be filled with probes."""

    shape: tuple[int, ...]
    dtype: np.dtype
    axis_order: tuple[int, ...]
    """The axes from the longest stride to the shortest. Kernels choose their code by this order."""
    non_negative: bool = False

    @classmethod
    def like(cls, array: np.ndarray) -> "ProbeInput":
        order = sorted(range(array.ndim), key=lambda axis: -(array.strides[axis] or np.inf))
        return cls(array.shape, array.dtype, tuple(order))

    def cropped(self, channel_axis: int) -> "ProbeInput":
        """A smaller shape with the same channels.

        Long axes keep their length modulo 8, for strides and pools.
        """
        kept = channel_axis % max(len(self.shape), 1)
        shape = (n if axis == kept or n < 16 else 8 + n % 8 for axis, n in enumerate(self.shape))
        return replace(self, shape=tuple(shape))

    def fill(self, values: np.ndarray) -> np.ndarray:
        stored = np.empty([self.shape[axis] for axis in self.axis_order], self.dtype)
        array = stored.transpose(np.argsort(self.axis_order))
        array[...] = np.abs(values) if self.non_negative else values
        return array


@dataclass(frozen=True)
class RegionModel:
    """A region's subgraph in one of the two models, with the inputs to run it on."""

    subgraph: Subgraph
    slots: Mapping[str, ProbeInput]
    """The inputs that take probes, in the same order for both models."""
    fixed: Mapping[str, Any] = field(default_factory=dict)
    """Shapes, indices and masks keep the values that they had in the model."""

    def cropped(self, channel_axis: int) -> "RegionModel":
        slots = {name: slot.cropped(channel_axis) for name, slot in self.slots.items()}
        shapes = {self.slots[name].shape: slot.shape for name, slot in slots.items()}
        fixed = dict(self.fixed)
        # A model of static shapes has them as constants. A feed takes a constant's place.
        constants = (step.outputs[0] for step in self.subgraph.steps if step.op == "constant")
        sizes = (each for each in zip(constants, self.subgraph.weights(), strict=True) if _is_sizes(each[1]))
        for name, value in (*sizes, *self.fixed.items()):
            if isinstance(value, np.ndarray) and value.ndim == 1 and tuple(value[:8]) in shapes:
                fixed[name] = np.array(shapes[tuple(value)], value.dtype)
        return RegionModel(self.subgraph, slots, fixed)

    def fingerprint(self) -> Hashable:
        """A key that is equal for equal regions.

        One with large weights gets a unique key, to save hashing.
        """
        arrays = [*self.fixed.values(), *self.subgraph.weights()]
        if sum(getattr(array, "nbytes", 0) for array in arrays) > _MOST_BYTES_HASHED:
            return object()
        structure = self.subgraph.structure([*self.slots, *self.fixed])
        return structure, tuple(self.slots.values()), digest(arrays)

    def run(self, values: Sequence[np.ndarray]) -> Outputs:
        filled = {
            name: slot.fill(each) for (name, slot), each in zip(self.slots.items(), values, strict=True)
        }
        run = partial(self.subgraph.run, {**self.fixed, **filled})
        return Outputs(run(), run)


def _is_sizes(value: Any) -> bool:
    return isinstance(value, np.ndarray) and value.dtype == np.int64


def at_differing_rows(first: RegionModel, second: RegionModel) -> tuple[RegionModel, RegionModel]:
    """If both regions are the same table lookup, point their indices at the rows that differ most."""
    if (ours := _lookup(first)) is None or (theirs := _lookup(second)) is None:
        return first, second
    (indices, table), (other_indices, other_table) = ours, theirs
    if table.shape != other_table.shape or not np.array_equal(indices, other_indices):
        return first, second
    with np.errstate(all="ignore"):
        gaps = np.abs(other_table - table).max(axis=1) / (np.abs(table).max(axis=1) + np.finfo("f").tiny)
    rows = np.resize(np.argsort(gaps)[::-1], indices.shape).astype(indices.dtype)
    first, second = (replace(side, fixed=dict.fromkeys(side.fixed, rows)) for side in (first, second))
    return first, second


def _lookup(side: RegionModel) -> tuple[np.ndarray, np.ndarray] | None:
    """The indices and the table of a region whose only fixed input indexes rows of a constant, or None."""
    flow = side.subgraph.flow
    readers = [step for step in side.subgraph.steps if not side.fixed.keys().isdisjoint(step.inputs)]
    if len(side.fixed) != 1 or len(readers) != 1 or readers[0].op not in LOOKUPS:
        return None
    ((name, indices),) = side.fixed.items()
    source = flow.producers.get(readers[0].inputs[0])
    if source is None or source.op != "constant":
        return None
    (stored,) = source.compute([], False)
    (found,) = readers[0].compute([stored, flow.from_array(name, indices)], False)
    table = flow.to_array(stored)
    reads_rows = is_matrix(table) and table.ndim == 2 and found.shape == (*indices.shape, table.shape[1])
    return (indices, for_arithmetic(table)) if reads_rows else None
