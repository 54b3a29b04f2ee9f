"""Probes: inputs made to expose a wrong norm."""

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace

import numpy as np

from normfuse.passes.ir.shapes import broadcasts_to
from normfuse.verification.arrays import (
    HALF_TYPES,
    Arrays,
    for_arithmetic,
    is_float,
)
from normfuse.verification.regions.model import RegionModel


@dataclass(frozen=True)
class Distribution:
    label: str
    mean: float
    deviation: float
    cancels_bias: bool = False
    first_element: float | None = None
    """A value, such as NaN, to put in place of the first element."""


ORDINARY = Distribution("ordinary values", 0, 1)
_ZEROS = Distribution("zeros", 0, 0)
LARGE = Distribution("large values", 0, 100)
FOR_AN_AFFINE_MAP = (ORDINARY, _ZEROS, LARGE)
"""The probes that determine an affine map: zeros show its bias, and large values its weight."""
_FOR_EVERY_TYPE = (
    ORDINARY,
    Distribution("a variance near 1e-5", 0, 3e-3),
    _ZEROS,
    Distribution("constant rows", 3.3, 0),
    LARGE,
    Distribution("rows that a bias turns to zeros", 0, 0, cancels_bias=True),
)
NO_INPUTS = replace(ORDINARY, label="its weights")
NOT_FINITE = (
    Distribution("a NaN", 0, 1, first_element=math.nan),
    Distribution("an infinity", 0, 1, first_element=math.inf),
    Distribution("a negative infinity", 0, 1, first_element=-math.inf),
)
NOT_FINITE_LABELS = frozenset(each.label for each in NOT_FINITE)
_TINY = Distribution("a variance near 1e-12", 0, 1e-6)


def probe_values(
    side: RegionModel, seed: int, distributions: Iterable[Distribution]
) -> Iterator[tuple[str, list[np.ndarray]]]:
    random = np.random.default_rng(seed)
    noise = [random.standard_normal(slot.shape, np.float32) for slot in side.slots.values()]
    for each in distributions:
        values = [np.asarray(each.mean + each.deviation * base) for base in noise]
        for value in values if each.first_element is not None else ():
            value.flat[0] = each.first_element
        biases = _biases(side) if each.cancels_bias else {}
        if biases or not each.cancels_bias:
            yield each.label, [v - biases.get(name, 0) for name, v in zip(side.slots, values, strict=True)]


def distributions_for(side: RegionModel) -> list[Distribution]:
    dtypes = {slot.dtype for slot in side.slots.values()}
    if not dtypes:
        return [NO_INPUTS]
    large_mean = Distribution("a large mean", 10 if dtypes.intersection(HALF_TYPES) else 1000, 1)
    return [*_FOR_EVERY_TYPE, large_mean, *([] if np.dtype(np.float16) in dtypes else [_TINY])]


def _biases(side: RegionModel) -> Arrays:
    """The first constant vector that the region adds to an input, by that input's name.

    A probe must cancel it, or the sum would never have a small variance.
    """
    flow = side.subgraph.flow
    origins = {name: name for name in side.slots}
    for step in side.subgraph.steps:
        summed = [origins[name] for name in step.inputs if name in origins]
        if step.op != "add" or not summed:
            continue
        origins[step.outputs[0]] = summed[0]
        for name in step.inputs:
            source = flow.producers.get(name)
            if name in origins or source is None or source.op != "constant":
                continue
            bias, shape = flow.to_array(source.compute([], False)[0]), side.slots[summed[0]].shape
            if is_float(bias) and bias.size > 1 and broadcasts_to(bias.shape, shape):
                return {summed[0]: for_arithmetic(bias)}
    return {}
