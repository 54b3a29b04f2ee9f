"""The commands that take two models."""

from collections.abc import Generator
from contextlib import closing
from pathlib import Path
from typing import Annotated, Any

import typer
from typer import Option

import normfuse
from normfuse.cli.arguments import (
    AsJson,
    Atol,
    ExitStatus,
    First,
    InputFiles,
    MaxErrors,
    MinCosine,
    MinTop1,
    OnlyInputs,
    Reports,
    Rtol,
    Second,
    ShapeSpecs,
    Tokenizer,
    Trust,
    parse_max_error,
    parse_shapes,
)
from normfuse.driver import paths
from normfuse.errors import NormfuseError
from normfuse.support.trust import trusting


def verify(
    context: typer.Context,
    a: First,
    b: Second,
    inputs: InputFiles = None,
    tokenizer: Tokenizer = None,
    shapes: ShapeSpecs = None,
    max_error: MaxErrors = None,
    min_cosine: MinCosine = None,
    min_top1: MinTop1 = None,
    rtol: Rtol = None,
    atol: Atol = None,
    only_inputs: OnlyInputs = False,
    reports: Reports = None,
    seed: Annotated[int, Option(min=0, help="The seed of generated inputs.")] = 0,
    save_failing: Annotated[
        Path | None, Option(metavar="X.npz", help="Save an input on which they differ, for --inputs.")
    ] = None,
    trust: Trust = False,
    as_json: AsJson = False,
) -> None:
    """Check that any two models compute the same function."""
    from normfuse.cli import console
    from normfuse.formats import json_report
    from normfuse.report import page, terminal
    from normfuse.report.report import check_report_format
    from normfuse.support.atomic import all_or_nothing, together

    for report in reports or ():
        check_report_format(report)
    writes = [paths.Use(report, "a report") for report in reports or ()]
    if writes := writes + ([paths.Use(save_failing, "the failing input")] if save_failing else []):
        paths.check(paths.read_by(a, b, samples=inputs), writes)
    chosen: dict[str, Any] = {"rtol": rtol, "atol": atol, "shapes": parse_shapes(shapes), "seed": seed}
    chosen |= {"min_cosine": min_cosine, "min_top1": min_top1, "trust": trust}
    chosen |= {"max_error": parse_max_error(max_error), "only_inputs": only_inputs, "tokenizer": tokenizer}
    with console.working(f"Comparing {a.name} and {b.name}"):
        if len(files := _files(inputs)) > 1:
            with closing(_with_progress(files)) as samples:
                verdict = normfuse.verify(a, b, samples=samples, **chosen)
        else:
            verdict = normfuse.verify(a, b, *files, **chosen)
    document = _pair_json(json_report.of_verdict(verdict), a, b, inputs, **chosen)
    with together():
        for report in reports or ():
            text = document if report.suffix == ".json" else page.render_verdict(verdict, str(a), str(b))
            with all_or_nothing(report) as staged:
                staged.write_text(text, encoding="utf-8")
    if as_json:
        console.write(document)
    else:
        console.show(terminal.of_verdict(verdict))
    status = ExitStatus[verdict.status.name]
    if save_failing is not None and status is ExitStatus.DIFFERENT:
        if verdict.failing_input is None:
            console.aside("No input was saved: none that was tried shows the difference in the outputs.")
        else:
            verdict.save_failing_input(save_failing)
            console.aside(f"Wrote {save_failing}")
    context.obj.status = status


def bench(
    a: First,
    b: Second,
    inputs: InputFiles = None,
    tokenizer: Tokenizer = None,
    shapes: ShapeSpecs = None,
    seconds: Annotated[float, Option(min=0, max=3600, help="How long to time for.")] = 3.0,
    trust: Trust = False,
    as_json: AsJson = False,
) -> None:
    """Time two models in turns, and their norms' share of that time."""
    from normfuse.bench import measure
    from normfuse.cli import console

    chosen: dict[str, Any] = {"shapes": parse_shapes(shapes), "seconds": seconds, "tokenizer": tokenizer}
    with console.working(f"Timing {a.name} and {b.name}"), trusting(trust):
        measured = measure(a, b, _only_file(inputs), **chosen)
    if as_json:
        console.write(_pair_json(measured.to_dict(), a, b, inputs, **chosen, trust=trust))
    else:
        console.show(measured.lines(str(a), str(b)))


def _pair_json(found: dict[str, Any], a: Path, b: Path, inputs: list[Path] | None, **chosen: Any) -> str:
    from normfuse.formats import json_report

    names = [str(path) for path in inputs or ()]
    given = {"inputs": names[0] if names else None, "samples": names[1:]}
    return json_report.to_json(json_report.of_pair(found, str(a), str(b), given | chosen))


def _files(inputs: list[Path] | None) -> list[Path]:
    from normfuse.verification.inputs.samples import files_in

    return [file for path in inputs or () for file in files_in(path)]


def _only_file(inputs: list[Path] | None) -> Path | None:
    if len(files := _files(inputs)) > 1:
        raise NormfuseError("`bench` times one input, so give one file.")
    return files[0] if files else None


def _with_progress(files: list[Path]) -> Generator[Path, None, None]:
    from normfuse.report.progress import stage

    for number, file in enumerate(files, 1):
        with stage(f"Sample {number:,} of {len(files):,}"):
            yield file
