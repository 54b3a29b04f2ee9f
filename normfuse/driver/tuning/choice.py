"""The choice between a kernel's candidate schedules and the standard operators."""

import json
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field, replace

from normfuse.driver.tuning.results import Outputs, agree
from normfuse.errors import KernelError
from normfuse.kernels.cache import cached
from normfuse.kernels.cuda.candidates import candidates
from normfuse.passes.spec import KernelSpec
from normfuse.passes.trials import KernelTrial
from normfuse.report.progress import stage
from normfuse.support import timing

_SECONDS_A_KERNEL = 1.0
LEAST_GAIN = 1.03
"""The speed-up needed to replace the default. Less is noise, and the default suits other shapes better."""

Timed = Callable[[], object]
"""A function that does the work, and returns once the device has finished it."""


@dataclass(frozen=True)
class KernelCall:
    """One place where a model calls a kernel, with the operands that the example gives it."""

    site: str
    spec: KernelSpec
    device: str
    conditions: Hashable
    """A key of all else that the call's speed depends on: GPU, runtime and operands. Its repr is stable."""
    kernel: Callable[[KernelSpec], Timed]
    """Builds and loads one candidate. Both it and the function that it returns may raise `KernelError`."""
    standard: Callable[[], Timed]
    results: Callable[[KernelSpec], tuple[Outputs, Outputs]]
    """The outputs of one candidate, and then of its spec in standard operators, on a random `x`.

    Each candidate gets another `x`, or memory that it fails to write might still hold the right answer.
    """
    rules: KernelTrial = field(default_factory=KernelTrial)
    """The trial's terms before any timing: the peer, the speed-up needed, and whether the kernel can win."""
    has_schedules: bool = True
    """False for a library's call. Then `spec` only says which of our kernels would do its work."""

    @property
    def candidates(self) -> list[KernelSpec]:
        return candidates(self.spec) if self.device == "cuda" and self.has_schedules else [self.spec]


def trial_of(call: KernelCall) -> KernelTrial:
    """Build a kernel call, and time it against its peer.

    On a CPU, kernels are known to beat the standard operators, so they are timed only against other peers.
    """
    if (trial := call.rules).hopeless:
        return trial
    try:
        with stage(f"Trying a kernel for {call.spec.channels} channels"):
            if call.device == "cuda" or trial != KernelTrial():
                key = (call.spec, call.conditions, trial.peer)
                schedule, speedup = json.loads(
                    cached(key, ".json", lambda: json.dumps(_best_schedule(call)).encode())
                )
                trial = replace(trial, schedule=schedule, speedup=speedup)
            call.kernel(call.candidates[trial.schedule])()
            return trial
    except KernelError as error:
        return KernelTrial(failure=str(error).rstrip("."))


def _best_schedule(call: KernelCall) -> tuple[int, float]:
    """The best schedule that gives the right result, and its speed-up over the standard operators."""
    speedups = _speedups(call)
    merits = [speedups[0] * (LEAST_GAIN if speedups[0] >= 1 else 1), *speedups[1:]]
    for best in sorted(range(len(merits)), key=lambda index: -merits[index]):
        if agree(*call.results(call.candidates[best]), call.spec.dtype):
            return best, speedups[best]
    raise KernelError("none of its schedules gave the result of the standard operators")


def _speedups(call: KernelCall) -> list[float]:
    """Each candidate's speed-up over the standard operators. Only one candidate is loaded at a time."""
    standard, specs = call.standard(), call.candidates
    speedups, seconds_left = [], _SECONDS_A_KERNEL
    for spec in specs:
        kernel, started = call.kernel(spec), timing.clock()
        times = timing.compare(standard, kernel, seconds=_SECONDS_A_KERNEL / len(specs), min_pairs=2)
        del kernel
        speedups.append(times.speedup)
        seconds_left -= timing.clock() - started
        if seconds_left < 0:  # Calls are so long that the fewest take more than a candidate's share.
            break
    return speedups
