"""The report as one HTML page, with no script and nothing to fetch."""

from __future__ import annotations

import json
import math
from collections.abc import Iterable, Iterator, Sequence
from importlib.resources import files
from typing import TYPE_CHECKING

from normfuse import __version__
from normfuse.errors import for_the_caller
from normfuse.passes.precision.findings import Conversion
from normfuse.passes.precision.quantization import Quantization
from normfuse.report import int8, ranges, wording
from normfuse.report.markup import Markup, element
from normfuse.report.plot import Point, errors_against_noise, errors_by_layer, peaks_by_depth
from normfuse.verification.verdict import Comparison, Verdict

if TYPE_CHECKING:
    from normfuse.report.report import Report

_MOST_ROWS_OPEN = 12
_META = Markup(
    '<meta charset="utf-8"><meta name="viewport" content="width=device-width, initial-scale=1">'
    '<meta http-equiv="Content-Security-Policy" '
    "content=\"default-src 'none'; style-src 'unsafe-inline'\">"
)
_CAPTION = (
    "Large dots are outputs of the model, and small ones are changed regions, run on their own. "
    "On the dashed line, the error is as large as the original's own rounding noise. "
    "A dot above its grey bar fails."
)
_LAYERS_CAPTION = "The error of each layer's result, relative to its size, in the order of execution."
_PEAKS_CAPTION = (
    "The peak of each layer in the order of execution: grey before rescaling, and blue after it. "
    "Float16 ends at the dashed line, so the red ones would overflow."
)


def render(report: Report) -> str:
    sections = (
        *_norms(report),
        *_ranges(report.narrowing),
        *_int8(report.quantization),
        *_verification(report.verdict),
    )
    return _page(_title(report), *_overview(report), *sections)


def render_verdict(verdict: Verdict, a: str, b: str) -> str:
    title = f"normfuse {__version__} report on {a} and {b}"
    summary = element("p", _badge(verdict.status), " ", wording.evidence(verdict))
    return _page(title, element("h1", title), summary, *_verification(verdict))


def _page(title: str, *content: Markup) -> str:
    style = Markup(files("normfuse.report").joinpath("page.css").read_text(encoding="utf-8"))
    head = element("head", _META, element("title", title), element("style", style))
    body = element("body", *content)
    return f"<!doctype html>\n{element('html', head, body, lang='en')}\n"


def _title(report: Report) -> str:
    return f"normfuse {__version__} report" + (report.model and f" on {report.model}")


def _overview(report: Report) -> Iterator[Markup]:
    yield element("h1", _title(report))
    yield element("p", wording.headline(report), class_="headline")
    shares = [element("span", class_=name, style=f"flex: {n}") for name, n in report.counts.items() if n]
    yield element("div", *shares, class_="shares")
    if report.verdict is None:
        yield element("p", wording.NOT_CHECKED)
    else:
        yield element("p", _badge(report.verdict.status), " ", wording.evidence(report.verdict))
    yield _bullets(report.notes)
    if report.options:
        options = (
            f"{name}: {json.dumps(value, ensure_ascii=False)}" for name, value in report.options.items()
        )
        yield element("small", "Options: ", element("code", ", ".join(options)))


def _norms(report: Report) -> Iterator[Markup]:
    if report.remarks:
        yield element("h2", "Norms")
    for group in wording.groups(report.remarks):
        title: list[str] = [_badge(group.outcome), f" {group.kinds}"]
        if group.reason is not None:
            title += [
                " ",
                element("code", group.reason),
                element("small", for_the_caller(group.reason.advice)),
            ]
        rows = [(element("code", r.name), r.kind, wording.explanation(r)) for r in group.remarks]
        yield _folded(title, _table(("Layer", "Kind", "Detail"), rows), len(rows))


def _ranges(conversion: Conversion | None) -> Iterator[Markup]:
    if conversion is None:
        return
    yield element("h2", ranges.headline(conversion))
    yield _bullets(ranges.sentences(conversion))
    if peaks := conversion.findings.peaks:
        yield element("figure", peaks_by_depth(peaks), element("figcaption", _PEAKS_CAPTION))
    if rows := [
        (element("code", name), *rest) for name, *rest in map(ranges.row, conversion.findings.regions)
    ]:
        yield _folded(
            [wording.counted(len(rows), "rescaled region")], _table(ranges.COLUMNS, rows), len(rows)
        )
    for reason, operators in ranges.float32_by_reason(conversion):
        count = wording.counted(len(operators), "operator")
        title = [f"{count} in float32 ", element("code", reason), element("small", reason.detail)]
        cells = [(element("code", operator.name), operator.operator) for operator in operators]
        yield _folded(title, _table(("Layer", "Operator"), cells), len(cells))


def _int8(quantization: Quantization | None) -> Iterator[Markup]:
    if quantization is None:
        return
    yield element("h2", int8.headline(quantization))
    yield _bullets(int8.sentences(quantization))
    if rows := [(element("code", name),) for name in int8.listed_layers(quantization)]:
        yield _folded([wording.counted(len(rows), "excluded layer")], _table(("Layer",), rows), len(rows))


def _verification(verdict: Verdict | None) -> Iterator[Markup]:
    if verdict is None:
        return
    yield element("h2", "Verification")
    points = [Point(output.name, output, is_output=True) for output in verdict.outputs]
    points += [Point(r.name, r.comparison, is_output=False) for r in verdict.regions if r.comparison]
    if points := [each for each in points if each.comparison.noise >= 0 or each.comparison.error == math.inf]:
        yield element("figure", errors_against_noise(points), element("figcaption", _CAPTION))
    if verdict.first_divergence is not None:
        yield element("p", "The models first differ at ", element("code", verdict.first_divergence), ".")
    yield _bullets(verdict.notes)
    if verdict.layers:
        yield element("figure", errors_by_layer(verdict.layers), element("figcaption", _LAYERS_CAPTION))
        worst = wording.adding_most(verdict, _MOST_ROWS_OPEN)
        cells = [(element("code", each.name), f"{each.added:.2g}", f"{each.error:.2g}") for each in worst]
        yield _folded(
            ["The layers that add most error"], _table(("Layer", "Adds", "Error"), cells), len(cells)
        )
    checks = {
        "output": [_check(o.name, o.status, o, o.detail) for o in verdict.outputs],
        "changed region": [_check(r.name, r.status, r.comparison, r.detail) for r in verdict.regions],
    }
    for noun, rows in checks.items():
        if rows:
            table = _table(("Name", "Status", "Error", "Noise floor", "Tolerance", "Hardest input"), rows)
            yield _folded([wording.counted(len(rows), noun)], table, len(rows))
    if verdict.unpaired:
        title = f"{wording.counted(len(verdict.unpaired), 'layer')} checked only through the outputs"
        yield _folded([title], _bullets(verdict.unpaired), len(verdict.unpaired))


def _check(name: str, status: str, found: Comparison | None, detail: str) -> tuple[str, ...]:
    figures = [wording.figure(f) for f in (found.error, found.noise, found.tolerance)] if found else [""] * 3
    similarity = ", ".join(wording.similarity(found)) if found else ""
    told = element(
        "span", found.case if found else "", *(element("small", text) for text in (detail, similarity))
    )
    return element("code", name), _badge(status), *figures, told


def _badge(word: str) -> Markup:
    return element("span", word, class_=f"badge {word}")


def _bullets(items: Iterable[str]) -> Markup:
    return element("ul", *(element("li", item) for item in items))


def _folded(title: Sequence[str], content: Markup, rows: int) -> Markup:
    state = {"open": ""} if rows <= _MOST_ROWS_OPEN else {}
    return element("details", element("summary", *title), element("div", content), **state)


def _table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> Markup:
    body = (element("tr", *(element("td", cell) for cell in row)) for row in rows)
    return element("table", element("tr", *(element("th", name) for name in header)), *body)
