"""What the doctor found, as text and as JSON."""

from dataclasses import asdict, dataclass, field
from typing import Literal

from rich.text import Text

from normfuse.errors import NormfuseError
from normfuse.report.terminal import line

SCHEMA_VERSION = 1
_STYLES = {"ok": "green", "missing": "yellow", "failed": "bold red"}


@dataclass(frozen=True)
class Check:
    """The result of optimizing a small model on one device and runtime."""

    name: str
    status: Literal["ok", "missing", "failed"]
    detail: str
    remedy: str | None = None
    """A command that fixes the problem."""

    @property
    def failed(self) -> bool:
        return self.status == "failed"

    def lines(self) -> list[Text]:
        remedy = [line(f"{'':9}Run: ", (self.remedy, "bold"))] if self.remedy else []
        return [
            line((f"{self.status:9}", _STYLES[self.status]), f"{self.name}: ", (self.detail, "dim")),
            *remedy,
        ]


@dataclass(frozen=True)
class Timing:
    name: str
    device: str
    seconds: float | None = None
    speedups: dict[str, float] = field(default_factory=dict)
    """For each peer, its time divided by ours."""
    schedule: int | None = None
    note: str = ""
    failure: str = ""

    @property
    def failed(self) -> bool:
        return bool(self.failure)

    def lines(self) -> list[Text]:
        figures = [f"{self.seconds * 1e6:,.1f} us"] if self.seconds else []
        figures += [f"{speedup:.2f}x {peer}" for peer, speedup in self.speedups.items()]
        label = ("failed   ", _STYLES["failed"]) if self.failure else f"{self.device:9}"
        return [line(label, f"{self.name}: ", ", ".join(filter(None, [*figures, self.note, self.failure])))]


def document(versions: dict[str, str | None], findings: list[Check | Timing]) -> dict[str, object]:
    return {
        "schema_version": SCHEMA_VERSION,
        "versions": versions,
        "checks": [asdict(each) for each in findings if isinstance(each, Check)],
        "benchmark": [asdict(each) for each in findings if isinstance(each, Timing)],
    }


def cause_of(error: Exception) -> str:
    text = " ".join(str(error).split())
    return text if isinstance(error, NormfuseError) else f"{type(error).__name__}: {text:.300}"
