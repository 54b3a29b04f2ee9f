"""An ONNX model with norms as wide as real models', since each width compiles to other instructions."""

import numpy as np
import onnx
import onnx.parser
from onnx import numpy_helper

_LAYER_NORM = """
    (TYPE[2, 4, WIDTH] x, TYPE[2, 4, WIDTH] residual) => (TYPE[2, 4, WIDTH] y) {
        sum = Add(x, residual)
        y = LayerNormalization(sum, weight, bias)
    }"""
_GROUP_NORM = """
    (TYPE[2, WIDTH, 4, 4] x) => (TYPE[2, WIDTH, 4, 4] y) {
        norm = GroupNormalization<num_groups = 32>(x, weight, bias)
        gate = Sigmoid(norm)
        y = Mul(norm, gate)
    }"""
_NORMS = [
    *((_LAYER_NORM, "float32", width) for width in (384, 768)),
    *((_LAYER_NORM, "float16", width) for width in (384, 768, 1024, 4096)),
    (_GROUP_NORM, "float16", 320),
]


def real_widths() -> onnx.ModelProto:
    """Layer norms of a sum and a group norm before a SiLU, side by side."""
    model = onnx.parser.parse_model('<ir_version: 10, opset_import: ["": 21]> widths () => () {}')
    for text, dtype, width in _NORMS:
        text = text.replace("TYPE", dtype.removesuffix("32")).replace("WIDTH", str(width))
        graph = onnx.parser.parse_graph(f"widths {text}")
        for name, (first, last) in {"weight": (0.5, 1.5), "bias": (-0.5, 0.5)}.items():
            graph.initializer.append(
                numpy_helper.from_array(np.linspace(first, last, width, dtype=dtype), name)
            )
        model.graph.MergeFrom(onnx.compose.add_prefix_graph(graph, f"{dtype}_{width}."))
    return model
