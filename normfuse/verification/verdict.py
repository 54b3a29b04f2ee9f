"""What a check found. Plain data: reports render it without loading a framework."""

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from enum import StrEnum
from os import PathLike
from typing import Any

from normfuse.errors import for_the_caller
from normfuse.passes.regions import Region
from normfuse.verification.running.effects import is_effect


class Status(StrEnum):
    EQUIVALENT = "equivalent"
    DIFFERENT = "different"
    INCONCLUSIVE = "inconclusive"

    @classmethod
    def worst(cls, statuses: Iterable["Status"]) -> "Status":
        return max(statuses, key=[cls.EQUIVALENT, cls.INCONCLUSIVE, cls.DIFFERENT].index)


@dataclass(frozen=True)
class Comparison:
    """The comparison of one output, on the input and at the element where it came closest to failing.

    For integers, booleans and strings the figures are fractions of the elements. A figure that was not
    measured is NaN. The error is infinite after a NaN or a changed shape.
    """

    name: str
    status: Status
    error: float = math.nan
    noise: float = math.nan
    """How far rounding alone moves the first model's output."""
    tolerance: float = math.nan
    passing_atol: float = math.nan
    """The smallest absolute tolerance that would pass on every input tried."""
    case: str = ""
    """The input, in words, such as "batch=3" or "zeros"."""
    detail: str = ""
    """What the figures do not say, such as "the shape changed from (1, 8) to (8,)"."""
    cosine: float = math.nan
    """For a lossy pair: the cosine similarity on the input where it is lowest."""
    snr_db: float = math.nan
    """For a lossy pair: the signal-to-noise ratio over all inputs, in decibels."""
    top1: float = math.nan
    """For a lossy pair: the fraction of all rows in which both models pick the same class."""
    relative_error: float = math.nan
    """For a lossy pair: the root mean square error over the output's spread, on the worst input."""
    budget: float = math.nan
    """The largest `relative_error` that passes. NaN where another of the user's limits takes its place."""

    @property
    def sentence(self) -> str:
        """What is wrong and where, without a full stop."""
        where = f" on the {self.case}" if self.case else ""
        subject = self.name.capitalize() if is_effect(self.name) else f"In output {self.name!r}"
        return f"{subject}{where}, {self.detail}"


def percent(fraction: float) -> str:
    """Format a fraction as a percentage with three digits, which tells an error from a budget near it."""
    return f"{float(f'{100 * fraction:.3g}'):g}%"


def severity(comparison: Comparison) -> tuple[int, float]:
    """A sort key that ranks a comparison by how close it came to failing."""
    rank = [Status.EQUIVALENT, Status.INCONCLUSIVE, Status.DIFFERENT].index(comparison.status)
    if comparison.relative_error > 0 and comparison.budget > 0:
        return rank, comparison.relative_error / comparison.budget
    if not comparison.error > 0:
        return rank, 0.0
    return rank, comparison.error / comparison.tolerance if comparison.tolerance > 0 else math.inf


@dataclass(frozen=True)
class LayerError:
    """How far a layer's result in the second model is from that in the first."""

    name: str
    error: float
    """The norm of the difference over the norm of the first model's value."""
    added: float
    """How much `error` exceeds the error of the layer's inputs."""


@dataclass(frozen=True)
class RegionCheck:
    """A part where the two models differ in form, run on its own with revealing inputs."""

    region: Region
    status: Status
    name: str
    """What to call the region: its first and last layer in the first model."""
    comparison: Comparison | None = None
    """The output that came closest to failing. None if the region could not be run."""
    detail: str = ""
    """Why the region is not equivalent."""


@dataclass(frozen=True)
class Verdict:
    """Truthy only when the models agree. "Equivalent" means checked, not proved."""

    status: Status
    cause: str = ""
    """Why the models are different or could not be judged, or what an unusual pass rests on."""
    outputs: tuple[Comparison, ...] = ()
    regions: tuple[RegionCheck, ...] = ()
    unpaired: tuple[str, ...] = ()
    """Layers that have no counterpart in the other model, so only the outputs speak for them."""
    first_divergence: str | None = None
    """The first layer at which the two models part."""
    cases: tuple[str, ...] = ()
    """The inputs that both models ran on, in words."""
    notes: tuple[str, ...] = ()
    failing_input: Mapping[str, Any] | None = field(default=None, repr=False, compare=False)
    """NumPy arrays by input name, on which the outputs differ. None if only a region shows it."""
    precision: str | None = None
    """For a lossy pair, the number format that only one model has, such as "float16" or "int8"."""
    layers: tuple[LayerError, ...] = ()
    """For a lossy pair, the error of each layer in the order of execution."""
    out_of_range: str | None = None
    """For a lossy pair, the first value that overflows or underflows, in words."""
    regions_can_decide: bool = field(default=False, repr=False, compare=False)
    """True if both models load, and the verdict is inconclusive only because the outputs showed nothing."""

    def __post_init__(self) -> None:
        object.__setattr__(self, "cause", for_the_caller(self.cause))
        object.__setattr__(self, "notes", tuple(map(for_the_caller, self.notes)))

    def __bool__(self) -> bool:
        return self.status is Status.EQUIVALENT

    def __str__(self) -> str:
        text = f"{self.status}: {self.cause}" if self.cause else str(self.status)
        if self.first_divergence:
            return f"{text} The models first differ at {self.first_divergence}."
        if self and self.unpaired:
            return f"{text} (layers checked only through the outputs: {len(self.unpaired)})"
        return text

    def save_failing_input(self, path: str | PathLike[str]) -> None:
        """Write an .npz file that `verify` takes as its inputs."""
        from normfuse.verification.inputs.samples import save_inputs

        save_inputs(self.failing_input, path)
