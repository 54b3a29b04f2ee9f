"""The small image classifier of `normfuse demo`, built from a seed."""

from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper

_WIDTH = 48
_CLASSES = 10


class _Layers:
    """Appends nodes with random weights. Each method takes a layer's name, which also names its output."""

    def __init__(self) -> None:
        self.random = np.random.default_rng(0)
        self.nodes: list[onnx.NodeProto] = []
        self.weights: list[onnx.TensorProto] = []

    def op(self, op_type: str, name: str, *inputs: str, **attributes: Any) -> str:
        self.nodes.append(helper.make_node(op_type, inputs, [name], name, **attributes))
        return name

    def constant(self, name: str, values: np.ndarray) -> str:
        self.weights.append(numpy_helper.from_array(values.astype(np.float32), name))
        return name

    def weight(self, layer: str, *shape: int) -> str:
        return self.constant(f"{layer}.weight", self.random.normal(0, np.prod(shape[1:]) ** -0.5, shape))

    def per_channel(self, layer: str, *roles: str) -> list[str]:
        centres = {"weight": 0.8, "bias": 0.0, "mean": 0.0, "var": 1.0}
        return [
            self.constant(f"{layer}.{r}", centres[r] + self.random.uniform(-0.4, 0.4, _WIDTH)) for r in roles
        ]

    def conv(self, name: str, x: str, size: int) -> str:
        return self.op("Conv", name, x, self.weight(name, _WIDTH, _WIDTH, size, size), pads=[size // 2] * 4)

    def batch_norm(self, name: str, x: str) -> str:
        return self.op(
            "BatchNormalization", name, x, *self.per_channel(name, "weight", "bias", "mean", "var")
        )

    def stem(self, image: str) -> str:
        mean = self.constant("pixels.mean", np.reshape([0.485, 0.456, 0.406], (3, 1, 1)))
        deviation = self.constant("pixels.deviation", np.reshape([0.229, 0.224, 0.225], (3, 1, 1)))
        x = self.op("Div", "pixels.scale", self.op("Sub", "pixels.centre", image, mean), deviation)
        x = self.op("Conv", "stem.conv", x, self.weight("stem.conv", _WIDTH, 3, 4, 4), strides=[4, 4])
        return self.op("Relu", "stem.relu", self.batch_norm("stem.bn", x))

    def block(self, name: str, x: str) -> str:
        """Appends a RepVGG block: a 3x3, a 1x1 and an identity branch, each with its own batch norm."""
        large = self.batch_norm(f"{name}.bn3x3", self.conv(f"{name}.conv3x3", x, 3))
        small = self.batch_norm(f"{name}.bn1x1", self.conv(f"{name}.conv1x1", x, 1))
        both = self.op("Add", f"{name}.add", large, small)
        total = self.op("Add", f"{name}.sum", both, self.batch_norm(f"{name}.bn_identity", x))
        return self.op("Relu", f"{name}.relu", total)

    def head(self, x: str) -> str:
        """Appends the classifier, with two norms that algebra cannot remove."""
        x = self.op("Relu", "head.relu", self.batch_norm("head.bn", x))
        x = self.op("Flatten", "head.flatten", self.op("GlobalAveragePool", "head.pool", x))
        x = self.op("LayerNormalization", "head.ln", x, *self.per_channel("head.ln", "weight", "bias"))
        x = self.op("Tanh", "head.tanh", x)
        return self.op("Gemm", "logits", x, self.weight("logits", _CLASSES, _WIDTH), transB=1)


def demo_model() -> onnx.ModelProto:
    layers = _Layers()
    x = layers.stem("image")
    for number in (1, 2, 3):
        x = layers.block(f"block{number}", x)
    logits = layers.head(x)
    graph = helper.make_graph(
        layers.nodes,
        "demo",
        [helper.make_tensor_value_info("image", onnx.TensorProto.FLOAT, ["batch", 3, 128, 128])],
        [helper.make_tensor_value_info(logits, onnx.TensorProto.FLOAT, ["batch", _CLASSES])],
        layers.weights,
    )
    return helper.make_model(graph, ir_version=8, opset_imports=[helper.make_opsetid("", 17)])
