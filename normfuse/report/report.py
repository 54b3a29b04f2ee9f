"""The report that `optimize` and `inspect` return."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING

from normfuse.passes.remarks import Remark

if TYPE_CHECKING:
    from normfuse.verification.verdict import Verdict


@dataclass(frozen=True)
class Report:
    """One remark for each norm, and the verdict on the result."""

    remarks: tuple[Remark, ...]
    target: str
    notes: tuple[str, ...] = ()
    verdict: Verdict | None = None
    """None when nothing was checked."""
