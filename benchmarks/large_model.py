"""Peak memory of `normfuse optimize` on a 3 GB ONNX model in which every weight changes.

Needs 15 GB of free disk. Arguments go on to `normfuse optimize`, such as --no-verify.
"""

import resource
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import onnx_ir as ir

from normfuse.frontends.onnx import files

LAYERS, WIDTH = 45, 4096


def weight(name: str, shape: tuple[int, ...], low: float, high: float) -> ir.Value:
    def make() -> ir.Tensor:
        random = np.random.default_rng(list(name.encode()))
        return ir.Tensor(low + (high - low) * random.random(shape, np.float32))

    return ir.val(name, const_value=ir.LazyTensor(make, ir.DataType.FLOAT, ir.Shape(shape)))


def large_model() -> ir.Model:
    tape = ir.tape.Tape()
    x = y = ir.val("x", ir.DataType.FLOAT, ["batch", WIDTH])
    weights = []
    for layer in range(LAYERS):
        matrix = weight(f"w{layer}", (WIDTH, WIDTH), -0.03, 0.03)
        statistics = [
            weight(f"{role}{layer}", (WIDTH,), 0.5, 1) for role in ("weight", "bias", "mean", "var")
        ]
        y = tape.op("Relu", [tape.op("BatchNormalization", [tape.op("MatMul", [y, matrix]), *statistics])])
        weights += [matrix, *statistics]
    y.type, y.shape = x.type, x.shape
    return ir.Model(
        ir.Graph([x], [y], nodes=tape.nodes, initializers=weights, opset_imports={"": 18}), ir_version=10
    )


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        source = Path(folder, "large.onnx")
        size = sum(file.stat().st_size for file in files.save(large_model(), source))
        command = [sys.executable, "-m", "normfuse", "optimize", source, "-o", source.with_stem("out")]
        subprocess.run([*command, *sys.argv[1:]], check=True)
    peak = 1024 * resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss
    print(f"model {size / 1e9:.2f} GB, peak memory {peak / 1e9:.2f} GB, {peak / size:.2f} times the model")


if __name__ == "__main__":
    main()
