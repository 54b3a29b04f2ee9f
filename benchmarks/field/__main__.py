"""Run normfuse and its peers on the zoo, then write the tables of docs/benchmarks.md.

Each result is stored as it arrives, and holds until its tool changes, so a run can stop and resume.
"""

import argparse
import hashlib
import importlib
import warnings
from functools import cache
from importlib import metadata
from pathlib import Path

import normfuse.passes
from benchmarks.field import publish
from benchmarks.field.measure import judged, measure, store, stored
from benchmarks.zoo import ZOO

SIDES = {"onnx": 0.5, "openvino": 0.5, "torch": 1.0}
"""The seconds of each round of timing, by the runtime."""


@cache
def version(distribution: str) -> str:
    if distribution != "normfuse":
        return metadata.version(distribution)
    folders = (Path(package.__file__).parent for package in (normfuse, normfuse.passes))
    sources = sorted(
        file for folder in folders for file in folder.rglob("*") if file.suffix in (".py", ".c", ".h")
    )
    return hashlib.sha256(b"".join(file.read_bytes() for file in sources)).hexdigest()[:12]


def run(side: str, model: str, options: argparse.Namespace) -> None:
    module = importlib.import_module(f"benchmarks.field.{side}_side")
    rows = stored(side, model)
    wanted = {name: tool for name, tool in module.TOOLS.items() if name in (options.tools or module.TOOLS)}
    subject = None
    for name, tool in wanted.items():
        current = version(tool.distribution)
        if options.again or name not in rows or rows[name].version != current:
            subject = subject or module.Subject(model)
            row = rows[name] = measure(subject, tool, current, options.seconds or SIDES[side])
            store(side, model, rows)
            print(f"{side:9}{model:20}{name:20}{publish.describe(row)}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.field", description=__doc__)
    parser.add_argument("--models", nargs="*", choices=list(ZOO), default=list(ZOO), metavar="MODEL")
    parser.add_argument("--sides", nargs="+", choices=SIDES, default=list(SIDES))
    parser.add_argument("--tools", nargs="+", metavar="TOOL", help="as the tables name them")
    parser.add_argument("--seconds", type=float, help="of each round of timing")
    parser.add_argument("--again", action="store_true", help="replace stored results too")
    parser.add_argument("--no-docs", action="store_true", help="only print the results")
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    for side in options.sides:
        for model in options.models:
            # OpenVINO lacks the operators of scikit-learn's models.
            if {"onnx": True, "openvino": model != "scaler_mlp", "torch": ZOO[model].build}[side]:
                run(side, model, options)
    results = {
        side: {model: judged(rows) for model in ZOO if (rows := stored(side, model))} for side in SIDES
    }
    results = {side: models for side, models in results.items() if models}
    print(publish.summary(results))
    if not options.no_docs:
        publish.write_docs(results)


if __name__ == "__main__":
    main()
