"""What a check found. Plain data: reports render it without loading a framework."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from enum import StrEnum
from os import PathLike
from typing import Any

from normfuse.passes.regions import Region


class Status(StrEnum):
    EQUIVALENT = "equivalent"
    DIFFERENT = "different"
    INCONCLUSIVE = "inconclusive"

    @classmethod
    def worst(cls, statuses: Iterable["Status"]) -> "Status":
        return max(statuses, key=[cls.EQUIVALENT, cls.INCONCLUSIVE, cls.DIFFERENT].index)


@dataclass(frozen=True)
class Comparison:
    """One output, on the input and at the element where it came closest to failing.

    For integers, booleans and strings the figures are shares of the elements. A figure is infinite
    where there is nothing to subtract: a NaN, or another shape.
    """

    name: str
    status: Status
    error: float = 0.0
    noise: float = 0.0
    """How far rounding alone moves the first model's output."""
    tolerance: float = 0.0
    passing_atol: float = 0.0
    """The smallest absolute tolerance that would pass on every input tried."""
    case: str = ""
    """The input, in words, such as "batch=3" or "zeros"."""
    detail: str = ""
    """What the figures do not say, such as "the shape changed from (1, 8) to (8,)"."""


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
    """Why it is not equivalent."""


@dataclass(frozen=True)
class Verdict:
    """Truthy only when the models agree. "Equivalent" means checked, not proved."""

    status: Status
    cause: str = ""
    """One sentence on why the models are different, or could not be judged."""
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

    def __bool__(self) -> bool:
        return self.status is Status.EQUIVALENT

    def __str__(self) -> str:
        text = f"{self.status}: {self.cause}" if self.cause else str(self.status)
        return f"{text} The models part at {self.first_divergence}." if self.first_divergence else text

    def save_failing_input(self, path: str | PathLike[str]) -> None:
        """Write an .npz file that `verify` takes as its inputs."""
        from normfuse.verification.inputs import save_inputs

        save_inputs(self.failing_input, path)
