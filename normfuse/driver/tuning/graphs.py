"""Timing whole graphs: one layout against the other, and the rewritten graph against the original."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import numpy as np

from normfuse.driver.tuning.choice import LEAST_GAIN, Timed
from normfuse.driver.tuning.results import Outputs
from normfuse.errors import KernelError
from normfuse.passes.trials import KernelTrial
from normfuse.report.progress import stage
from normfuse.support import threads, timing
from normfuse.verification.arrays import for_arithmetic, is_float
from normfuse.verification.running.dataflow import CannotRun

_SECONDS_A_RACE = 0.4
_SLOWER_BELOW = {"cuda": 0.99, "cpu": 0.95}
"""By device, the speed-up below which a graph counts as slower. A CPU is shared, so its times are noisier."""
_RACES_TO_LOSE = 3
_BROKEN_ABOVE = 0.1
"""A relative error that rounding cannot explain. The model's own check has a tighter tolerance."""


@dataclass(frozen=True)
class WholeGraph:
    """A rewritten graph on the device that it is for. Its functions may raise `CannotRun`."""

    labels: tuple[str, ...]
    """The labels of the graph and of its subgraphs."""
    device: str
    rewritten: Callable[[], Timed]
    original: Callable[[], Timed] | None
    """Loads the original graph.

    None if a compiler takes the graph next, so that its time here means nothing.
    """
    offers_layout: bool = False
    outputs: Callable[[], Outputs] = tuple
    """Gives the rewritten graph's outputs on the example, or none if they are random."""
    loads_alone: bool = False
    """Whether a `Timed` holds on to all the memory that its graph needs, so that only one may exist."""


def layout_trial(plain: WholeGraph, laid_out: WholeGraph) -> KernelTrial | None:
    """The trial of the channels-last layout if that is right and clearly faster, and else None."""
    try:
        with stage("Trying the channels-last layout"):
            if not all(map(_is_near, laid_out.outputs(), plain.outputs())):
                return None
            speedup = _race(plain.rewritten(), laid_out.rewritten()).speedup
    except (CannotRun, KernelError):  # The trial of each kernel, or else the check, finds the cause.
        return None
    return KernelTrial(speedup=speedup) if speedup >= LEAST_GAIN else None


def loss_of(graph: WholeGraph) -> KernelTrial | None:
    """The failed trial of a graph that is slower than its original in every timing, or else None."""
    # While a server's other threads are at work, noise could cost it its folds until the next reload.
    if graph.original is None or threads.others_are_running():
        return None
    try:
        with stage("Timing the result against the original"):
            if graph.loads_alone:
                race = partial(
                    timing.compare_in_turns, graph.original, graph.rewritten, seconds=_SECONDS_A_RACE
                )
            else:
                race = partial(_race, graph.original(), graph.rewritten())
            for _ in range(_RACES_TO_LOSE):
                if (speedup := race().speedup) >= _SLOWER_BELOW[graph.device]:
                    return None
    except (CannotRun, KernelError):
        return None
    return KernelTrial(speedup=speedup)


def _race(baseline: Timed, candidate: Timed) -> timing.PairedTimes:
    return timing.compare(baseline, candidate, seconds=_SECONDS_A_RACE, min_pairs=1)


def _is_near(found: np.ndarray, expected: np.ndarray) -> bool:
    """True if a float output is close to the expected one.

    Indices, and outputs whose shape they decide, always pass, since they may change with the order of a sum.
    """
    if not is_float(expected) or found.shape != expected.shape:
        return True
    finite = np.isfinite(expected := for_arithmetic(expected))
    error = for_arithmetic(found)[finite].astype(np.float64) - expected[finite]
    return bool(np.linalg.norm(error) <= _BROKEN_ABOVE * np.linalg.norm(expected[finite].astype(np.float64)))
