"""Reports and verdicts as lines for a terminal.

Lines are `Text`, never markup, so that nothing in a layer's name is interpreted.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from decimal import ROUND_CEILING, Context
from typing import TYPE_CHECKING

from rich.text import Text

from normfuse.errors import for_the_caller
from normfuse.passes.precision.findings import Conversion
from normfuse.passes.precision.quantization import Quantization
from normfuse.passes.remarks import Outcome
from normfuse.report import int8, ranges, wording
from normfuse.report.wording import Group, printable
from normfuse.verification.verdict import Comparison, Status, Verdict, severity

if TYPE_CHECKING:
    from normfuse.report.report import Report

_MOST_NORMS_LISTED = 16
_MOST_OF_A_KIND = 4
_MOST_REGIONS = 12
_WIDEST_COLUMN = 48
_PLOT_WIDTH = 48
_BARS = "▁▂▃▄▅▆▇█"
INDENT = " " * 8
_STYLES = {
    Outcome.FOLDED: "green",
    Outcome.BAKED: "green",
    Outcome.FUSED: "cyan",
    Outcome.KEPT: "yellow",
    Status.EQUIVALENT: "bold green",
    Status.DIFFERENT: "bold red",
    Status.INCONCLUSIVE: "bold yellow",
}


def line(*parts: str | tuple[str, str]) -> Text:
    """Join plain strings and (string, style) pairs."""
    return Text.assemble(*(printable(p) if isinstance(p, str) else (printable(p[0]), p[1]) for p in parts))


def in_full(report: Report) -> Iterator[Text]:
    """A line for every norm. The totals come last, where a long listing leaves them on the screen."""
    name_width = min(_WIDEST_COLUMN, max((len(remark.name) for remark in report.remarks), default=0))
    kind_width = max((len(remark.kind) for remark in report.remarks), default=0)
    for group in wording.groups(report.remarks):
        for remark in group.remarks:
            columns = f"{remark.name:{name_width}}  {remark.kind:{kind_width}}  "
            yield line(_label(group), columns, (wording.explanation(remark), "dim"))
        yield from _advice(group)
    if report.remarks:
        yield line()
    yield from _totals(report, len(report.notes), _MOST_REGIONS)


def in_brief(report: Report, width: int) -> Iterator[Text]:
    """A report that fits a screen: a few lines for each outcome and reason, or all of a few norms."""
    if len(report.remarks) <= _MOST_NORMS_LISTED:
        yield from in_full(report)
        return
    for group in wording.groups(report.remarks):
        names = _some([remark.name for remark in group.remarks], width - len(f"{INDENT}{group.kinds}: "))
        yield line(_label(group), f"{group.kinds}: ", (names, "dim"))
        if group.reason is not None:
            first = group.remarks[0]
            yield line(INDENT, (f"{first.name}: {wording.explanation(first)}", "dim"))
        yield from _advice(group)
    yield line(("`normfuse inspect` and --report list every norm.", "dim"))
    yield line()
    yield from _totals(report, _MOST_OF_A_KIND, _MOST_OF_A_KIND)


def of_verdict(verdict: Verdict, most: int = 12) -> Iterator[Text]:
    """The verdict, with the figures of the outputs and regions that came closest to failing."""
    evidence = wording.evidence(verdict)
    yield line((verdict.status.capitalize(), _STYLES[verdict.status]), f": {evidence}" if evidence else "")
    if verdict.first_divergence is not None:
        yield line("  The models first differ at ", (verdict.first_divergence, "bold"), ".")
    outputs = sorted(verdict.outputs, key=severity, reverse=True)
    yield from _capped([f"{output.name}: {_figures(output)}" for output in outputs], most, "outputs")
    doubtful = [check for check in verdict.regions if check.status is not Status.EQUIVALENT]
    doubtful.sort(key=lambda check: check.status is not Status.DIFFERENT)
    regions = [
        f"region {check.name} is {check.status}: "
        + (_figures(check.comparison) if check.comparison and not check.detail else check.detail)
        for check in doubtful
    ]
    yield from _capped(regions, most, "regions")
    if verdict.layers:
        yield from _layer_errors(verdict, min(most, 5))
    if verdict.unpaired:
        yield line(f"  Checked only through the outputs: {_some(verdict.unpaired, 60)}")
    yield from _capped(verdict.notes, most, "notes")


def _layer_errors(verdict: Verdict, most: int) -> Iterator[Text]:
    errors = [layer.error for layer in verdict.layers]
    step = math.ceil(len(errors) / _PLOT_WIDTH)
    peak = max((error for error in errors if error < math.inf), default=0)
    shares = (min(max(errors[i : i + step]) / (peak or 1), 1) for i in range(0, len(errors), step))
    bars = "".join(_BARS[round(share * (len(_BARS) - 1))] for share in shares)
    yield line(
        f"  Relative error over {wording.counted(len(errors), 'layer')}, up to {peak:.2g}: ", (bars, "cyan")
    )
    for layer in wording.adding_most(verdict, most):
        yield line(f"    {layer.name} adds {layer.added:.2g}, to {layer.error:.2g}")


def _label(group: Group) -> tuple[str, str]:
    return f"{group.outcome:{len(INDENT)}}", _STYLES[group.outcome]


def _advice(group: Group) -> Iterator[Text]:
    if group.reason is not None:
        yield line(INDENT, (f"[{group.reason}] ", "yellow"), for_the_caller(group.reason.advice))


def _totals(report: Report, most_notes: int, most_regions: int) -> Iterator[Text]:
    yield line((wording.headline(report), "bold"))
    yield from _capped(report.notes, most_notes, "notes")
    if report.narrowing is not None:
        yield from _conversion(report.narrowing, most_regions)
    if report.quantization is not None:
        yield from _int8(report.quantization, most_regions)
    if report.verdict is None:
        yield line((wording.NOT_CHECKED, "yellow"))
    else:
        yield from of_verdict(report.verdict, _MOST_OF_A_KIND)


def _conversion(conversion: Conversion, most: int) -> Iterator[Text]:
    yield line((ranges.headline(conversion), "bold"))
    yield from (line("  ", sentence) for sentence in ranges.sentences(conversion))
    rows = map(ranges.row, ranges.by_peak(conversion))
    yield from _capped(["  {}: {} x {} = {}, headroom {}".format(*row) for row in rows], most, "regions")
    for reason, operators in ranges.float32_by_reason(conversion):
        names = _some(list(dict.fromkeys(operator.name for operator in operators)), _WIDEST_COLUMN)
        count = wording.counted(len(operators), "operator")
        yield line(
            "  ", (f"[{reason}] ", "yellow"), f"float32 in {count}: {reason.detail}", (f" ({names})", "dim")
        )


def _int8(quantization: Quantization, most: int) -> Iterator[Text]:
    yield line((int8.headline(quantization), "bold"))
    yield from (line("  ", sentence) for sentence in int8.sentences(quantization))
    excluded = int8.listed_layers(quantization)
    yield from _capped([f"  {name}" for name in excluded], most, "layers, which --report lists")


def _capped(items: Sequence[str], most: int, plural: str) -> Iterator[Text]:
    shown = (
        items if len(items) <= most else [*items[: most - 1], f"and {len(items) - most + 1} more {plural}"]
    )
    return (line("  ", item) for item in shown)


def _some(names: Sequence[str], room: int) -> str:
    """Join as many names as fit in `room` characters, at least one, and count the rest."""
    for count in range(min(len(names), max(room, 1)), 0, -1):
        text = ", ".join(names[:count]) + (f" and {len(names) - count:,} more" if count < len(names) else "")
        if len(text) <= room:
            break
    return text


def _figures(comparison: Comparison) -> str:
    figures = {"error": comparison.error, "noise floor": comparison.noise, "tolerance": comparison.tolerance}
    if not math.isnan(comparison.relative_error):
        del figures["error"]  # It is the same as the tolerance that would pass.
    parts = [f"{name} {value:.2g}" for name, value in figures.items() if not math.isnan(value)]
    if math.isfinite(comparison.passing_atol):
        parts.append(for_the_caller(f"passes at --atol {_rounded_up(comparison.passing_atol):.2g}"))
    similarity = wording.similarity(comparison)
    # The verdict's own line says why a lossy pair that could be measured did not pass.
    shows_detail = comparison.detail and not (similarity and math.isfinite(comparison.error))
    told = comparison.detail if shows_detail else ", ".join([*similarity, *parts]) or "not measured"
    return (
        f"{told} (on {comparison.case})"
        if comparison.case and comparison.status is Status.DIFFERENT
        else told
    )


def _rounded_up(value: float) -> float:
    """Round up to two significant digits, so that a tolerance still passes as it is printed."""
    return float(Context(prec=2, rounding=ROUND_CEILING).create_decimal(repr(float(value))))
