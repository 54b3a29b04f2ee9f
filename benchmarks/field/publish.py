"""The field's results as the summary in docs/benchmarks.md, its plot, and a CSV file for each side."""

import csv
import os
import platform
import re
import statistics
from collections.abc import Iterable, Iterator
from importlib import metadata
from pathlib import Path

from benchmarks.field.measure import Row
from benchmarks.zoo import ZOO

Rows = dict[str, Row]
"""By tool."""
Results = dict[str, dict[str, Rows]]
"""By side, then by model."""

PAGE = Path(__file__).parents[2] / "docs" / "benchmarks.md"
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
    _plot(results, PAGE.with_name("field.svg"))
    for side, models in results.items():
        with (PAGE.parent / "figures" / f"field-{side}.csv").open("w", newline="") as file:
            csv.writer(file, lineterminator="\n").writerows([_COLUMNS.split(), *_records(models)])
    parts = [
        PAGE.read_text().partition(_MARK)[0] + _MARK,
        "## Results",
        f"{_machine()} The [plot](field.svg) shows every model.",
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


def _plot(results: Results, path: Path) -> None:
    import matplotlib
    from matplotlib.figure import Figure

    figure = Figure(figsize=(13, 9), layout="constrained")
    for axes, (side, models) in zip(
        figure.subplots(1, len(results), sharey=True, squeeze=False)[0], results.items(), strict=True
    ):
        tools = [tool for tool in _tools(models) if tool != "original"]
        for tool, marker in zip(tools, "os^vx+", strict=False):
            right = [model for model, rows in models.items() if tool in rows and rows[tool].is_right]
            points = (
                [models[model][tool].speedup for model in right],
                [list(ZOO).index(model) for model in right],
            )
            style = {"s": 55, "zorder": 3} if _is_ours(tool) else {"s": 25, "color": "0.45", "zorder": 4}
            axes.scatter(*points, label=tool, marker=marker, alpha=0.8, **style)
        axes.axvline(1, color="black", linewidth=0.8)
        axes.set(xscale="log", title=_TITLES[side], xlabel="speed-up over the original")
        axes.xaxis.set(ticks=[0.8, 1, 1.25, 1.5, 2, 3, 4], major_formatter="{x:g}x")
        axes.set(yticks=range(len(ZOO)), yticklabels=list(ZOO), ylim=(len(ZOO) - 0.5, -0.5))
        axes.minorticks_off()
        axes.grid(color="0.9")
        axes.legend(loc="best")
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "field"}):
        figure.savefig(path, metadata={"Date": None})
