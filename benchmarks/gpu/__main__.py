"""The GPU tests and the GPU benchmark, with no TVM: python -m benchmarks.gpu BUNDLE -o RESULTS.json

`normfuse kernels --benchmark` builds the bundle. With no GPU the tests are emulated, and nothing is timed.
"""

import argparse
import json
import sys
import time
import traceback
from pathlib import Path

import pytest
import torch

from benchmarks.gpu.measure import measure
from normfuse.atomic import check_destination
from normfuse.errors import NormfuseError
from normfuse.kernels.cuda import bundle
from normfuse.kernels.cuda.catalogue import BENCHMARKED, VARIANTS
from normfuse.runtime.encoding import encode

TESTS = Path(__file__).parents[2] / "tests/kernels/cuda/test_results.py"
LAST_START = 7 * 60
"""No case starts later than so many seconds in, which keeps the whole run under eight minutes."""


class Outcomes:
    """A pytest plugin that keeps each test's outcome."""

    def __init__(self, by_test):
        self.by_test = by_test

    def pytest_runtest_logreport(self, report):
        if report.when == "call" or not report.passed:
            self.by_test[report.nodeid] = report.outcome


def load(path):
    """Without its kernel the operator would run torch's own, and the benchmark would time those."""
    bundle.load(path)
    major, minor = torch.cuda.get_device_capability() if torch.cuda.is_available() else (9, 0)
    if not all(bundle.find(variant, 10 * major + minor) for variant in VARIANTS):
        raise NormfuseError(
            f"{path} lacks kernels, so run `normfuse kernels --benchmark --arch sm_{major}{minor}`."
        )


def timings(deadline):
    for variant, shape in BENCHMARKED:
        try:
            if time.monotonic() > deadline:
                raise TimeoutError("no time was left for this case")
            yield measure(variant, shape)
        except Exception:  # One case's failure must not cost the others' figures.
            yield {"spec": encode(variant.spec), "shape": shape, "error": traceback.format_exc()}


def main():
    started = time.monotonic()
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("bundle", type=Path)
    parser.add_argument("-o", "--output", type=Path, required=True)
    parser.add_argument(
        "-k", default="", metavar="EXPRESSION", help="only the tests that match, as in pytest"
    )
    arguments = parser.parse_args()
    try:
        check_destination(arguments.output)
        load(arguments.bundle)
    except NormfuseError as error:
        parser.error(str(error))

    gpu = torch.cuda.get_device_name() if torch.cuda.is_available() else None
    results = {"version": 1, "gpu": gpu, "torch": torch.__version__, "tests": {}, "benchmark": []}

    def save():
        results["seconds"] = time.monotonic() - started
        arguments.output.write_text(json.dumps(results, indent=1))

    failed = pytest.main([str(TESTS), "-q", "-k", arguments.k], plugins=[Outcomes(results["tests"])])
    save()
    for timing in timings(started + LAST_START) if gpu else ():
        results["benchmark"].append(timing)
        save()
        print(
            timing["spec"], timing["shape"], timing.get("error") or timing["as_graph"]["speedup"], flush=True
        )
    sys.exit(1 if failed or any("error" in timing for timing in results["benchmark"]) else 0)


if __name__ == "__main__":
    main()
