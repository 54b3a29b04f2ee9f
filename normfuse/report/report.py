"""The report that `optimize` and `inspect` return."""

import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from normfuse.errors import NormfuseError, for_the_caller
from normfuse.formats import json_report
from normfuse.frontends.job import Coverage
from normfuse.passes.precision.findings import Conversion
from normfuse.passes.precision.quantization import Quantization
from normfuse.passes.remarks import Outcome, Remark
from normfuse.report import page, terminal, wording
from normfuse.support.atomic import all_or_nothing
from normfuse.verification.verdict import Verdict


@dataclass(frozen=True, repr=False)
class Report:
    """One remark for each norm, and the verdict on the result. `str(report)` gives every norm a line."""

    remarks: tuple[Remark, ...]
    target: str
    notes: tuple[str, ...] = ()
    verdict: Verdict | None = None
    """The result of the check, or None when nothing was checked."""
    model: str = ""
    """The model's path as it was given, or else the name of its class."""
    options: Mapping[str, Any] = field(default_factory=dict, hash=False)
    """What `optimize` was called with, as plain data."""
    coverage: Callable[[], list[Coverage]] = field(default=list, compare=False)
    """Call it to learn which calls of the model have run optimized so far, and why the others have not."""
    narrowing: Conversion | None = None
    """What was rescaled for float16, and what stays float32."""
    quantization: Quantization | None = None
    """What was rewritten for int8, and the errors under the quantizer."""

    def __post_init__(self) -> None:
        remarks = (replace(each, detail=for_the_caller(each.detail)) for each in self.remarks)
        object.__setattr__(self, "remarks", tuple(remarks))
        object.__setattr__(self, "notes", tuple(map(for_the_caller, self.notes)))

    @property
    def counts(self) -> dict[Outcome, int]:
        return {outcome: sum(remark.outcome is outcome for remark in self.remarks) for outcome in Outcome}

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"coverage": self.coverage().copy}

    def __str__(self) -> str:
        return "\n".join(line.plain for line in terminal.in_full(self))

    def __repr__(self) -> str:
        return f"<Report: {wording.headline(self)}>"

    def to_dict(self) -> dict[str, Any]:
        return json_report.of_report(self)

    def to_json(self) -> str:
        return json_report.to_json(self.to_dict())

    def to_html(self) -> str:
        return page.render(self)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the report as JSON or as one self-contained page, by the suffix of `path`."""
        path = Path(path)
        check_report_format(path)
        with all_or_nothing(path) as staged:
            staged.write_text(self.to_json() if path.suffix == ".json" else self.to_html(), encoding="utf-8")


def check_report_format(path: Path) -> None:
    if path.suffix not in (".json", ".html"):
        raise NormfuseError(
            f"Cannot tell the format of the report {path}, so end its name in .json or .html."
        )
