import json
import math
import tomllib
from contextlib import nullcontext
from html.parser import HTMLParser
from pathlib import Path
from xml.etree import ElementTree

import pytest
from rich.console import Console

from normfuse.errors import NormfuseError
from normfuse.passes.regions import Region
from normfuse.passes.remarks import Outcome, Reason, Remark
from normfuse.report import Report, plot, progress, terminal, wording
from normfuse.verification.verdict import Comparison, RegionCheck, Status, Verdict

AWKWARD = "[/bold]<script>alert('x')</script>\"&\x1b[2J\n:smile:"


def check(name, status=Status.EQUIVALENT, error=1e-7):
    found = Comparison(name, status, error, noise=2e-7, tolerance=4e-6, passing_atol=error, case="zeros")
    return RegionCheck(Region((), (), ()), status, name, found)


def large_report():
    remarks = [
        Remark(f"layers.{i}.bn", "batch norm", Outcome.FOLDED, f"into layers.{i}.conv") for i in range(300)
    ]
    remarks += [
        Remark(f"{reason}.{i}", "layer norm", Outcome.KEPT, "it is in the way", reason, f"node{i}")
        for reason in (Reason.NONLINEAR, Reason.ZERO_PADDING, Reason.OPSET)
        for i in range(100)
    ]
    regions = tuple(check(remark.name) for remark in remarks[:300])
    outputs = tuple(check(f"out{i}").comparison for i in range(50))
    return Report(
        tuple(remarks), "portable", (), Verdict(Status.EQUIVALENT, "", outputs, regions, cases=("a",))
    )


def awkward_report():
    region = check(AWKWARD, Status.DIFFERENT, math.nan)
    verdict = Verdict(Status.DIFFERENT, AWKWARD, (region.comparison,), (region,), (AWKWARD,), AWKWARD)
    remark = Remark(AWKWARD, "batch norm", Outcome.KEPT, AWKWARD, Reason.NONLINEAR, AWKWARD)
    return Report((remark,), "cpu", (AWKWARD,), verdict)


def test_the_text_gives_every_norm_one_line():
    report = large_report()
    named = [line.split()[1] for line in str(report).splitlines() if line.startswith(("folded", "kept"))]
    assert sorted(named) == sorted(remark.name for remark in report.remarks)


def test_the_summary_fits_a_screen_and_says_what_to_do():
    lines = [line.plain for line in terminal.in_brief(large_report(), width=80)]
    assert len(lines) <= 24
    assert "folded  300 batch norms: layers.0.bn, layers.1.bn, layers.2.bn and 297 more" in lines
    assert "        [opset] Convert the model with `opset`." in lines
    assert "600 norms: 300 folded, 300 kept (target portable)" in lines


def test_a_small_summary_lists_every_norm():
    report = Report(large_report().remarks[295:305], "portable")
    assert "\n".join(line.plain for line in terminal.in_brief(report, 80)) == str(report)
    assert "not checked" in str(report)


def test_names_stay_text_in_the_terminal():
    console = Console(width=500)
    with console.capture() as capture:
        for line in terminal.in_full(awkward_report()):
            console.print(line)
    assert "[/bold]<script>alert('x')</script>\"&\\x1b[2J\\n:smile:" in capture.get()
    assert "\x1b[2J" not in capture.get()


def test_the_tolerance_that_would_pass_is_rounded_up():
    verdict = Verdict(Status.DIFFERENT, outputs=(check("y", Status.DIFFERENT, 0.01234).comparison,))
    assert "`atol=0.013`" in list(terminal.of_verdict(verdict))[1].plain


def test_names_stay_text_in_the_page():
    tags, attributes, texts = set(), set(), []

    class Reader(HTMLParser):
        def handle_starttag(self, tag, attrs):
            tags.add(tag)
            attributes.update(name for name, _ in attrs)

        def handle_data(self, data):
            texts.append(data)

    Reader().feed(awkward_report().to_html())
    assert "svg" in tags
    assert not tags & {"script", "link", "img"}
    assert not attributes & {"src", "href"}
    assert any(text.startswith("[/bold]<script>alert('x')</script>\"&") for text in texts)


def test_the_plot_puts_larger_errors_higher():
    errors = (0.0, 1e-9, 1e-3, math.inf)
    points = [plot.Point("y", check("y", error=error).comparison, is_output=True) for error in errors]
    dots = ElementTree.fromstring(plot.errors_against_noise(points)).findall("circle")
    heights = [-float(dot.get("cy")) for dot in dots]
    assert heights == sorted(set(heights))
    assert len(heights) == len(errors)


def test_json_is_strict_and_versioned(tmp_path):
    awkward_report().save(tmp_path / "r.json")
    document = json.loads((tmp_path / "r.json").read_text(), parse_constant=pytest.fail)
    assert document["schema_version"] == 1
    assert document["counts"] == {"folded": 0, "baked": 0, "fused": 0, "kept": 1}
    assert (document["remarks"][0]["name"], document["remarks"][0]["reason"]) == (AWKWARD, "nonlinear")
    assert document["verdict"]["outputs"][0]["error"] is None


def test_an_unknown_report_format_is_refused(tmp_path):
    with pytest.raises(NormfuseError, match=r"\.json or \.html"):
        awkward_report().save(tmp_path / "r.txt")


def test_stages_are_heard_only_while_somebody_listens(capsys):
    heard = []
    with progress.listening(lambda text: heard.append(text) or nullcontext()), progress.stage("inside"):
        pass
    with progress.stage("outside"):
        pass
    assert heard == ["inside"]
    assert capsys.readouterr() == ("", "")


@pytest.mark.parametrize("plural", ["2 biases", "2 layer norms", "2 branches", "2 entries", "2 arrays"])
def test_plurals(plural):
    nouns = ("bias", "layer norm", "branch", "entry", "array")
    assert plural in [wording.counted(2, noun) for noun in nouns]


def test_the_version_is_the_packages():
    project = tomllib.loads(Path(__file__).parents[2].joinpath("pyproject.toml").read_text())["project"]
    assert large_report().to_dict()["normfuse_version"] == project["version"]
