"""The field's results as the summary in docs/benchmarks.md and a CSV file for each side."""

import csv
import os
import platform
import re
import statistics
from collections.abc import Iterable, Iterator
from importlib import metadata
from pathlib import Path

from benchmarks.field.measure import Row
from benchmarks.figures import FOLDER
from benchmarks.zoo import ZOO

Rows = dict[str, Row]
"""By tool."""
Results = dict[str, dict[str, Rows]]
"""By side, then by model."""

PAGE = FOLDER.with_name("benchmarks.md")
_MARK = "<!-- `make field` writes everything below this line. -->"
_TITLES = {"onnx": "ONNX Runtime", "openvino": "OpenVINO", "torch": "PyTorch"}
_COLUMNS = "model family original_ms tool result norms_left speedup pass_seconds error"


def describe(row: Row) -> str:
    return (
        row.failure or f"{_norms(row):>4} norms  error {_error(row):8} {_seconds(row):>7} s  {_speedup(row)}"
    )


def summary(results: Results) -> str:
    """A section in Markdown for each side, with one row for each tool."""
    return "\n\n".join(
        f"### In {_TITLES[side]}\n\n{_overall(models)}\n\n"
        f"Each model: [field-{side}.csv](figures/field-{side}.csv)."
        for side, models in results.items()
    )


def write_docs(results: Results) -> None:
    for side, models in results.items():
        with (FOLDER / f"field-{side}.csv").open("w", newline="") as file:
            csv.writer(file, lineterminator="\n").writerows([_COLUMNS.split(), *_records(models)])
    parts = [
        PAGE.read_text().partition(_MARK)[0] + _MARK,
        "## Results",
        _machine(),
        summary(results),
    ]
    PAGE.write_text("\n\n".join(parts) + "\n")


def _is_ours(tool: str) -> bool:
    return tool.startswith("normfuse")


def _tools(models: dict[str, Rows]) -> list[str]:
    tools = dict.fromkeys(tool for rows in models.values() for tool in rows)
    return sorted(tools, key=lambda tool: (tool != "original", not _is_ours(tool), tool.lower()))


def _overall(models: dict[str, Rows]) -> str:
    lines = []
    for tool in _tools(models):
        tried = [rows[tool] for rows in models.values() if tool in rows]
        if right := [row for row in tried if row.is_right]:
            speedups = [row.speedup for row in right]
            figures = (
                statistics.geometric_mean(speedups),
                statistics.median(speedups),
                min(speedups),
                max(speedups),
            )
            seconds = statistics.median(row.pass_seconds for row in right)
            lines.append(
                [tool, f"{len(right)} of {len(tried)}", *(f"{x:.2f}x" for x in figures), f"{seconds:.2f} s"]
            )
    return _table(
        ["tool", "right on", "geometric mean", "median", "worst", "best", "median pass time"], lines
    )


def _records(models: dict[str, Rows]) -> Iterator[list[str]]:
    """One line of the CSV file for each model and each tool that was tried on it."""
    tools = _tools(models)
    for model, rows in models.items():
        times = [row.original_seconds for row in rows.values() if not row.failure]
        milliseconds = f"{1000 * statistics.median(times):.3g}" if times else ""
        for tool in tools:
            if tool in rows:
                yield [model, ZOO[model].family, milliseconds, tool, *_figures(rows[tool])]


def _figures(row: Row) -> list[str]:
    if row.failure:
        return ["fails", "", "", "", ""]
    result = "right" if row.is_right else "wrong"
    return [result, _norms(row), f"{row.speedup:.2f}", _seconds(row), _error(row)]


def _norms(row: Row) -> str:
    return "?" if row.norms is None else str(row.norms)


def _error(row: Row) -> str:
    return f"{row.error:.0e}" if row.error else "0"


def _seconds(row: Row) -> str:
    return f"{row.pass_seconds:.2f}"


def _speedup(row: Row) -> str:
    return f"{row.speedup:.2f}x ({row.spread[0]:.2f} to {row.spread[1]:.2f})"


def _table(header: list[str], lines: Iterable[list[str]]) -> str:
    return "\n".join(f"| {' | '.join(line)} |" for line in (header, ["---"] * len(header), *lines))


def _machine() -> str:
    processor = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    packages = ("torch", "onnxruntime", "onnxslim", "onnxsim", "onnxscript", "openvino")
    versions = ", ".join(f"{package} {metadata.version(package)}" for package in packages)
    cores = len(os.sched_getaffinity(0))
    return (
        f"Measured on {cores} cores of {processor[1] if processor else platform.machine()}, with {versions}."
    )
