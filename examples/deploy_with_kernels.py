"""A deployment with kernels: build once with normfuse, then serve with ONNX Runtime alone.

Usage: python examples/deploy_with_kernels.py FOLDER
"""

import sys
from pathlib import Path

import numpy as np
import onnx
import onnxruntime

ENCODER = """
<ir_version: 8, opset_import: ["" : 17]>
encoder (float[batch, length, 384] x) => (float[batch, length, 384] y) {
    projected = MatMul(x, weight)
    sum = Add(projected, x)
    y = LayerNormalization<epsilon = 1e-12>(sum, gain, bias)
}
"""


def make_model() -> onnx.ModelProto:
    model, random = onnx.parser.parse_model(ENCODER), np.random.default_rng(0)
    for name, shape in {"weight": (384, 384), "gain": 384, "bias": 384}.items():
        values = random.standard_normal(shape, np.float32)
        model.graph.initializer.append(onnx.numpy_helper.from_array(values, name))
    return model


def build(folder: Path) -> None:
    """Needs normfuse and a C compiler. Writes encoder.onnx and encoder.ops.so."""
    import normfuse

    result = normfuse.optimize(make_model(), target="cpu")
    result.save(folder / "encoder.onnx")
    print(result.report)


def serve(folder: Path) -> None:
    """Needs only those two files."""
    options = onnxruntime.SessionOptions()
    options.register_custom_ops_library(str(folder.resolve() / "encoder.ops.so"))
    session = onnxruntime.InferenceSession(folder / "encoder.onnx", options)
    (y,) = session.run(None, {"x": np.ones((2, 50, 384), np.float32)})
    print("Served an output of shape", y.shape)


build(Path(sys.argv[1]))
serve(Path(sys.argv[1]))
