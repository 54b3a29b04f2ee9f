"""What running a kernel on the user's device showed, for the next compilation to act on."""

from dataclasses import dataclass

from normfuse.passes.plans import Veto
from normfuse.passes.remarks import Reason


@dataclass(frozen=True)
class KernelTrial:
    schedule: int = 0
    """The fastest of the kernel's candidate schedules."""
    speedup: float | None = None
    """The standard operators' time over that schedule's. None if they were not timed."""
    failure: str = ""
    """Why the kernel cannot be built, loaded or launched."""

    @property
    def veto(self) -> Veto | None:
        if self.failure:
            return Veto(Reason.KERNEL_FAILED, None, f"its kernel cannot run here: {self.failure}")
        if self.speedup is not None and self.speedup < 1:
            return Veto(Reason.SLOWER, None, f"its kernel ran at {self.ratio}")
        return None

    @property
    def ratio(self) -> str:
        return f"{self.speedup:.2f}x the speed of the standard operators"
