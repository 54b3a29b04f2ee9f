"""Timing two things fairly on a machine whose speed drifts: back-to-back pairs, in both orders."""

import statistics
import time
from collections.abc import Callable
from dataclasses import dataclass

_SHORTEST_SAMPLE = 1e-3
_WARM_UP_CALLS = 3
_LONG_CALL = 1.0
"""The seconds above which a call needs no warm-up. If one pair is enough, such first calls are that pair."""

clock = time.perf_counter


@dataclass(frozen=True)
class PairedTimes:
    """The seconds that one call took on each side, for each pair of samples."""

    baseline: tuple[float, ...]
    candidate: tuple[float, ...]

    @property
    def baseline_seconds(self) -> float:
        return statistics.median(self.baseline)

    @property
    def candidate_seconds(self) -> float:
        return statistics.median(self.candidate)

    @property
    def speedup(self) -> float:
        """The median over the pairs of the baseline's time over the candidate's."""
        return statistics.median(self._ratios)

    @property
    def spread(self) -> tuple[float, float]:
        """The lower and upper quartile of the speedup."""
        lower, _, upper = statistics.quantiles(self._ratios, n=4, method="inclusive")
        return lower, upper

    @property
    def _ratios(self) -> list[float]:
        return [a / b for a, b in zip(self.baseline, self.candidate, strict=True)]


def compare(
    baseline: Callable[[], object],
    candidate: Callable[[], object],
    *,
    seconds: float = 1.0,
    min_pairs: int = 10,
) -> PairedTimes:
    """Time both for about `seconds` in all. Each must have finished its work when it returns."""
    sides = (baseline, candidate)
    firsts = [_sample(side, 1) for side in sides]
    if min_pairs == 1 and min(firsts) > _LONG_CALL:
        return PairedTimes((firsts[0],), (firsts[1],))
    calls = list(map(_calls_per_sample, sides, firsts))
    samples: tuple[list[float], list[float]] = ([], [])
    deadline = clock() + seconds
    while len(samples[0]) < min_pairs or clock() < deadline:
        for side in (0, 1, 1, 0):
            samples[side].append(_sample(sides[side], calls[side]))
    return PairedTimes(tuple(samples[0]), tuple(samples[1]))


def compare_in_turns(
    load_baseline: Callable[[], Callable[[], object]],
    load_candidate: Callable[[], Callable[[], object]],
    *,
    seconds: float = 1.0,
) -> PairedTimes:
    """Times two things that must not be in memory together. Each is loaded twice, once in each order."""
    samples: tuple[list[float], list[float]] = ([], [])
    for side in (0, 1, 1, 0):
        function = (load_baseline, load_candidate)[side]()
        samples[side].append(compare(function, function, seconds=seconds / 4, min_pairs=1).baseline_seconds)
        del function
    return PairedTimes(tuple(samples[0]), tuple(samples[1]))


def _calls_per_sample(function: Callable[[], object], first: float) -> int:
    fastest = min(first, *(_sample(function, 1) for _ in range(_WARM_UP_CALLS - 1)))
    return max(1, round(_SHORTEST_SAMPLE / fastest))


def _sample(function: Callable[[], object], calls: int) -> float:
    start = clock()
    for _ in range(calls):
        function()
    return (clock() - start) / calls
