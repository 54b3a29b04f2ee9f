"""Show that a change leaves the IR and the kernel source of the benchmark models as they were.

    python -m benchmarks.replay before    # on the old commit
    python -m benchmarks.replay after     # on the new one
    diff -r before after

For each model, frontend and target, a file holds the IR after `fuse` with a digest of every weight, each
norm's outcome and the operators that were written. Each kernel's CUDA source is in a file of its own.
"""

import argparse
import hashlib
import warnings
from collections import Counter
from pathlib import Path

import numpy as np
import onnx_ir
import torch

from benchmarks.zoo import ZOO, module, onnx_export
from normfuse.driver.pipeline import rewrite
from normfuse.formats.variant import Variant
from normfuse.kernels.compiler import import_generator
from normfuse.passes.compiler import observing
from normfuse.passes.ir import ops
from normfuse.passes.ir.text import to_text


def digest(array):
    return hashlib.sha256(np.ascontiguousarray(array, dtype=np.float32)).hexdigest()[:12]


def operators(model):
    if isinstance(model, onnx_ir.Model):
        return Counter(node.op_type for node in model.graph.all_nodes())
    return Counter(str(node.target) for node in model.graph.nodes if node.op == "call_function")


def record(model, target, specs):
    """The lines of one file. The kernels that it calls are added to `specs`."""
    lines = []

    def observe(label, stage, graph, nodes):
        if stage == "fuse":
            lines.append(to_text(graph, nodes, digest))
            specs.update(node.op.spec for node in nodes if isinstance(node.op, ops.Kernel))

    with observing(observe):
        result = rewrite(model, target=target)
    lines += [f"# {r.name}: {r.kind}, {r.outcome}, {r.reason}\n" for r in result.report.remarks]
    return lines + [f"# {count} x {name}\n" for name, count in sorted(operators(result.model).items())]


def cuda_source(spec):
    variant = Variant(spec, "first" if spec.axis == 1 else "last")
    return import_generator("normfuse.kernels.cuda.schedules").generate(variant)[0]


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("names", nargs="*", default=list(ZOO), help=f"any of {', '.join(ZOO)}")
    arguments = parser.parse_args()
    arguments.folder.mkdir(parents=True, exist_ok=True)
    warnings.simplefilter("ignore")
    specs = set()
    for name in arguments.names:
        models = {"onnx": onnx_ir.load(onnx_export(name)[0])}
        if ZOO[name].build:
            models["torch"] = torch.export.export(*module(name))
        for frontend, model in models.items():
            for target in ("portable", "cpu"):
                path = arguments.folder / f"{name}.{frontend}.{target}.txt"
                path.write_text("".join(record(model, target, specs)))
        print(name, flush=True)
    for spec in specs:
        name = f"{spec.kind}-{spec.channels}-{hashlib.sha256(repr(spec).encode()).hexdigest()[:8]}"
        (arguments.folder / f"{name}.cu").write_text(cuda_source(spec))


if __name__ == "__main__":
    main()
