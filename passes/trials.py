"""What running a rewrite on the user's device showed, for the next compilation to act on."""

from collections.abc import Mapping
from dataclasses import dataclass

from normfuse.passes.plans import Veto
from normfuse.passes.remarks import Reason


@dataclass(frozen=True)
class KernelTrial:
    schedule: int = 0
    """The fastest of the kernel's candidate schedules."""
    speedup: float | None = None
    """The peer's time over that schedule's. None if they were not timed."""
    failure: str = ""
    """Why the kernel cannot be built, loaded or launched."""
    peer: str = "the standard operators"
    least_speedup: float = 1.0
    """Above 1 where the peer would gain more in the model than it shows alone."""
    hopeless: str = ""
    """Why it is sure to lose, and was not timed."""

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
"""By site: that of one call, or the `site_of` a whole pass."""


def site_of(label: str, pass_name: str) -> str:
    """Names all that a pass does to the graph with this label."""
    return f"{label}{pass_name}"
