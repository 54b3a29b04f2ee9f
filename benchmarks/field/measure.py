"""One tool on one model, measured the same way on both sides."""

import json
import math
import time
from collections.abc import Callable
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any, Protocol

import numpy as np

from benchmarks.zoo import CACHE
from normfuse.support import timing
from normfuse.support.atomic import all_or_nothing

WRONG = 1e-3
"""An error above this share of the output's largest magnitude is no rounding."""
_STEADY = 0.01
_MOST_ROUNDS = 3

Run = Callable[[], list[np.ndarray]]


@dataclass(frozen=True)
class Tool:
    distribution: str
    """The package whose version a stored result holds for."""
    apply: Callable[..., Any]


class Subject(Protocol):
    """A model, ready for the tools of one side."""

    original: Run
    expected: list[np.ndarray]

    def optimize(self, tool: Tool) -> Any: ...
    def runner(self, optimized: Any) -> Run: ...
    def norms(self, optimized: Any) -> int | None: ...


@dataclass(frozen=True)
class Row:
    version: str
    failure: str | None = None
    norms: int | None = None
    """None where the tool's result cannot be looked into."""
    error: float = math.nan
    pass_seconds: float = math.nan
    original_seconds: float = math.nan
    speedup: float = math.nan
    spread: tuple[float, float] = (math.nan, math.nan)
    allowed_error: float = WRONG

    @property
    def is_right(self) -> bool:
        return self.error <= self.allowed_error


def measure(subject: Subject, tool: Tool, version: str, seconds: float) -> Row:
    try:
        start = time.perf_counter()
        optimized = subject.optimize(tool)
        pass_seconds = time.perf_counter() - start
        run = subject.runner(optimized)
        error = float(np.max([_error(*pair) for pair in zip(subject.expected, run(), strict=True)]))
    except Exception as failure:  # A tool that fails on a model is a result.
        return Row(version, failure=f"{type(failure).__name__}: {failure}".splitlines()[0][:160])
    timed = _compare(subject.original, run, seconds)
    norms = subject.norms(optimized)
    return Row(version, None, norms, error, pass_seconds, timed.baseline_seconds, timed.speedup, timed.spread)


def _error(expected: np.ndarray, found: np.ndarray) -> float:
    if expected.shape != found.shape:
        return math.inf
    return np.abs(found.astype(np.float64) - expected).max() / np.abs(expected).max()


def _compare(original: Run, run: Run, seconds: float) -> timing.PairedTimes:
    """Add rounds until the median is steady, whatever it says."""
    pooled = timing.PairedTimes((), ())
    for _ in range(_MOST_ROUNDS):
        more = timing.compare(original, run, seconds=seconds)
        pooled = timing.PairedTimes(pooled.baseline + more.baseline, pooled.candidate + more.candidate)
        low, high = pooled.spread
        if (high - low) / math.sqrt(len(pooled.baseline)) < _STEADY * pooled.speedup:
            break
    return pooled


def judged(rows: dict[str, Row]) -> dict[str, Row]:
    """In a quantized model any rounding moves integers, so the runtime alone changes the original by more."""
    own = rows["original"].error if "original" in rows else 0
    return {tool: replace(row, allowed_error=max(WRONG, 2 * own)) for tool, row in rows.items()}


def stored(side: str, model: str) -> dict[str, Row]:
    """By tool."""
    path = _path(side, model)
    return {tool: Row(**row) for tool, row in json.loads(path.read_text()).items()} if path.exists() else {}


def store(side: str, model: str, rows: dict[str, Row]) -> None:
    path = _path(side, model)
    path.parent.mkdir(parents=True, exist_ok=True)
    with all_or_nothing(path) as staged:
        staged.write_text(json.dumps({tool: asdict(row) for tool, row in rows.items()}, indent=1))


def _path(side: str, model: str) -> Path:
    return CACHE / "results-v1" / side / f"{model}.json"
