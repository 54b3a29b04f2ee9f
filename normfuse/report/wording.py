"""The grouping and the phrases that the terminal and the page share."""

from __future__ import annotations

import math
import re
from collections import Counter, defaultdict
from dataclasses import dataclass
from typing import TYPE_CHECKING

from normfuse.passes.remarks import Outcome, Reason, Remark
from normfuse.verification.verdict import Comparison, LayerError, Status, Verdict, percent

if TYPE_CHECKING:
    from normfuse.report.report import Report

NOT_CHECKED = "The result was not checked."


@dataclass(frozen=True)
class Group:
    """Norms with the same outcome and reason, in the model's order."""

    outcome: Outcome
    reason: Reason | None
    remarks: list[Remark]

    @property
    def kinds(self) -> str:
        """The count of each kind of norm, such as "20 batch norms, 1 input scaling"."""
        kinds = Counter(remark.kind for remark in self.remarks)
        return ", ".join(counted(count, kind) for kind, count in kinds.most_common())


def groups(remarks: tuple[Remark, ...]) -> list[Group]:
    """Group the remarks by outcome and reason, with the commonest reason of each outcome first."""
    members = defaultdict(list)
    for remark in remarks:
        members[remark.outcome, remark.reason].append(remark)
    found = [Group(outcome, reason, alike) for (outcome, reason), alike in members.items()]
    return sorted(found, key=lambda group: (list(Outcome).index(group.outcome), -len(group.remarks)))


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun if count == 1 else _plural(noun)}"


def _plural(noun: str) -> str:
    if noun.endswith(("s", "x", "z", "ch", "sh")):
        return f"{noun}es"
    return f"{noun[:-1]}ies" if re.search("[^aeiou]y$", noun) else f"{noun}s"


def printable(text: str) -> str:
    """Escape control characters, since names come from the user's model."""
    return text if text.isprintable() else "".join(c if c.isprintable() else repr(c)[1:-1] for c in text)


def headline(report: Report) -> str:
    if not report.remarks:
        return "No norms found"
    counts = ", ".join(f"{count:,} {outcome}" for outcome, count in report.counts.items() if count)
    return f"{counted(len(report.remarks), 'norm')}: {counts} (target {report.target})"


def explanation(remark: Remark) -> str:
    if remark.blocker in (None, remark.name) or str(remark.blocker) in remark.detail:
        return remark.detail
    return f"{remark.detail} (at {remark.blocker})"


def figure(value: float) -> str:
    return "not measured" if math.isnan(value) else f"{value:.2g}"


def similarity(output: Comparison) -> list[str]:
    """The measured figures of a lossy pair's output, such as its error and cosine, as phrases."""
    figures = {"cosine {:.6f}": output.cosine, "SNR {:.1f} dB": output.snr_db, "top-1 {:.2%}": output.top1}
    found = [text.format(value) for text, value in figures.items() if not math.isnan(value)]
    if not math.isfinite(output.relative_error):
        return found
    budget = "" if math.isnan(output.budget) else f" (budget {percent(output.budget)})"
    return [f"relative error {percent(output.relative_error)}{budget}", *found]


def adding_most(verdict: Verdict, count: int) -> list[LayerError]:
    return sorted((layer for layer in verdict.layers if layer.added), key=lambda layer: -layer.added)[:count]


def evidence(verdict: Verdict) -> str:
    """Why the verdict is what it is."""
    if verdict.cause or not verdict:
        return verdict.cause
    parts = [f"{counted(len(verdict.outputs), 'output')} on {counted(len(verdict.cases), 'input')}"]
    if passed := sum(check.status is Status.EQUIVALENT for check in verdict.regions):
        parts.append(counted(passed, "changed region"))
    return f"checked {', and '.join(parts)}"
