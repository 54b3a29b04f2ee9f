"""Time of `optimize` with no check, on chains of 5,000 and 50,000 nodes: python -m benchmarks.scaling"""

import gc
import time

import normfuse
from benchmarks.figures import record
from tests.passes.test_scaling import BLOCKS, chain


def seconds(block, nodes):
    model = chain(block, nodes // len(block))
    gc.collect()  # Or a small run would pay for the garbage of the large one before it.
    start = time.perf_counter()
    result = normfuse.optimize(model, verify=False)
    result.model.ByteSize()
    elapsed = time.perf_counter() - start
    assert all(remark.reason != "shared-weight" for remark in result.report.remarks), "folds were declined"
    return elapsed


def main():
    for name, block in BLOCKS.items():
        seconds(block, 10)
        before, large, after = (seconds(block, nodes) for nodes in (5_000, 50_000, 5_000))
        small = (before + after) / 2
        figures = {"seconds for 5,000 nodes": f"{small:.1f}", "for 50,000": f"{large:.1f}"}
        record("scaling", {"chain of blocks": name}, figures)


if __name__ == "__main__":
    main()
