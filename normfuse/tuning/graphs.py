"""Races between whole graphs: one layout against the other, and the rewritten graph against the original."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import numpy as np

from normfuse import threads, timing
from normfuse.errors import KernelError
from normfuse.passes.trials import KernelTrial
from normfuse.report.progress import stage
from normfuse.tuning.choice import LEAST_GAIN, Timed
from normfuse.tuning.results import Outputs
from normfuse.verification.arrays import for_arithmetic, is_float
from normfuse.verification.running.dataflow import CannotRun

_SECONDS_A_RACE = 0.4
_SLOWER_BELOW = {"cuda": 0.99, "cpu": 0.95}
"""A CPU's times are the noisier, as other processes share it."""
_RACES_TO_LOSE = 3
_BROKEN_ABOVE = 0.1
"""An error of this share of an output's size is no rounding. The model's own check looks closer."""


@dataclass(frozen=True)
class WholeGraph:
    """A rewritten graph on the device that it is for. Its functions may raise `CannotRun`."""

    labels: tuple[str, ...]
    """Its own, and those of its subgraphs."""
    device: str
    rewritten: Callable[[], Timed]
    original: Callable[[], Timed] | None
    """None where a compiler takes the graph next, so that running it here says nothing of its speed."""
    offers_layout: bool = False
    outputs: Callable[[], Outputs] = tuple
    """Of the rewritten graph on the example, as far as they are the same in every run."""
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
    """The failed trial of a graph that is slower than its original in every race, and else None."""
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
    """Indices, and outputs that they give a shape to, may rightly differ between two orders of summation."""
    if not is_float(expected) or found.shape != expected.shape:
        return True
    finite = np.isfinite(expected := for_arithmetic(expected))
    error = for_arithmetic(found)[finite].astype(np.float64) - expected[finite]
    return bool(np.linalg.norm(error) <= _BROKEN_ABOVE * np.linalg.norm(expected[finite].astype(np.float64)))
