"""What `normfuse bench` measured."""

import statistics
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from rich.text import Text

from normfuse.formats.json_report import SCHEMA_VERSION, Document
from normfuse.report.terminal import line
from normfuse.support.timing import PairedTimes


@dataclass(frozen=True)
class Latency:
    timing: PairedTimes
    inputs: str
    """The input that both models ran on, in words."""
    norm_shares: tuple[float, float]
    """For each model, the share of its operators' time that goes to normalization."""

    def lines(self, a: str, b: str) -> Iterator[Text]:
        width = max(len(a), len(b))
        for name, (samples, share) in zip((a, b), self._sides(), strict=True):
            low, median, high = (1000 * seconds for seconds in _quartiles(samples))
            spread = f" (quartiles {low:.4g} to {high:.4g})"
            yield line(f"{name:{width}}  {median:.4g} ms", (spread, "dim"), f", {share:.0%} in normalization")
        low, high = self.timing.spread
        yield line(
            (f"Speed-up {self.timing.speedup:.2f}x", "bold"),
            f" (quartiles {low:.2f} to {high:.2f}{', so within the noise' if low <= 1 <= high else ''})",
            f", from {len(self.timing.baseline)} interleaved pairs on {self.inputs}",
        )

    def to_dict(self) -> Document:
        a, b = (
            {"seconds": _summary(*_quartiles(samples)), "norm_share": share}
            for samples, share in self._sides()
        )
        low, high = self.timing.spread
        return {
            "schema_version": SCHEMA_VERSION,
            "inputs": self.inputs,
            "pairs": len(self.timing.baseline),
            "a": a,
            "b": b,
            "speedup": _summary(low, self.timing.speedup, high),
        }

    def _sides(self) -> Iterator[tuple[Sequence[float], float]]:
        return zip((self.timing.baseline, self.timing.candidate), self.norm_shares, strict=True)


def _quartiles(samples: Sequence[float]) -> list[float]:
    return statistics.quantiles(samples, n=4, method="inclusive")


def _summary(low: float, median: float, high: float) -> Document:
    return {"lower_quartile": low, "median": median, "upper_quartile": high}
