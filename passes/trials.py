"""The results of timing rewrites on the user's device, which the next compilation acts on."""

from collections.abc import Mapping
from dataclasses import dataclass

from normfuse.passes.plans import Veto
from normfuse.passes.remarks import Reason


@dataclass(frozen=True)
class KernelTrial:
    schedule: int = 0
    """The fastest of the kernel's candidate schedules."""
    speedup: float | None = None
    """The time of `peer` divided by that of the fastest schedule. None if they were not timed."""
    failure: str = ""
    """The reason why the kernel cannot be built, loaded or launched, or "" if it can."""
    peer: str = "the standard operators"
    least_speedup: float = 1.0
    """The speedup that the kernel needs. It exceeds 1 if the peer runs faster inside the model than alone."""
    hopeless: str = ""
    """The reason why the kernel is certain to be slower and was not timed, or ""."""

    @property
    def veto(self) -> Veto | None:
        if self.failure:
            return Veto(Reason.KERNEL_FAILED, None, f"its kernel cannot run here: {self.failure}")
        if self.hopeless:
            return Veto(Reason.SLOWER, None, self.hopeless)
        if self.speedup is not None and self.speedup < self.least_speedup:
            return Veto(Reason.SLOWER, None, f"its kernel ran at {self.ratio}")
        return None

    @property
    def ratio(self) -> str:
        return f"{self.speedup:.2f}x the speed of {self.peer}"


Trials = Mapping[str, KernelTrial]
"""Trials by site. A site names one kernel call, or a whole pass as `site_of` does."""


def site_of(label: str, pass_name: str) -> str:
    """The site that stands for everything a pass does to the graph with this label."""
    return f"{label}{pass_name}"
