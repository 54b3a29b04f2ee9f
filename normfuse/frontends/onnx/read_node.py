"""One ONNX node with what is known about its inputs."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np
import onnx_ir as ir

from normfuse.passes.ir.graph import Value
from normfuse.passes.ir.shapes import elements, static

_DTYPE_NAMES = {ir.DataType.FLOAT: "float32", ir.DataType.DOUBLE: "float64"}
DTYPES = {_DTYPE_NAMES.get(dtype, dtype.name.lower()): dtype for dtype in ir.DataType if dtype}
DTYPE_NAMES = {dtype: name for name, dtype in DTYPES.items()}
LARGEST_SHAPE_TENSOR = 64


@dataclass
class OnnxNode:
    node: ir.Node
    opset: int
    inputs: list[Value | None]
    contents: dict[Value, np.ndarray]
    """Small run-time tensors that hold sizes: each element an int, a `Size`, or None if it is unknown."""
    outputs: list[Value] = field(default_factory=list)

    @property
    def operator(self) -> str:
        domain = self.node.domain
        return self.node.op_type if not domain else f"{domain}.{self.node.op_type}"

    @property
    def x(self) -> Value:
        assert self.inputs[0] is not None
        return self.inputs[0]

    @property
    def rank(self) -> int:
        return len(self.x.dims)

    def input(self, index: int) -> Value | None:
        return self.inputs[index] if index < len(self.inputs) else None

    def attribute(self, name: str, default: Any = None) -> Any:
        found = self.node.attributes.get(name)
        return default if found is None else found.value

    def content(self, index: int) -> np.ndarray | None:
        """The elements of a small input, as far as they are known."""
        value = self.input(index)
        size = elements(value.shape) if value else None
        if value is None or size is None or size > LARGEST_SHAPE_TENSOR:
            return None
        if value.load:
            return np.asarray(value.load()).astype(object)
        return self.contents.get(value, np.full(static(value.shape) or (), None))

    def numbers(self, index: int, attribute: str = "", default: Any = None) -> list | None:
        """Numbers that older opsets give as an attribute and newer ones as an input. None if not constant."""
        if self.input(index) is None:
            found = self.attribute(attribute, default)
            return None if found is None else list(found)
        content = self.content(index)
        found = [] if content is None else content.ravel().tolist()
        return found if content is not None and all(isinstance(n, int | float) for n in found) else None

    def axis(self, default: int) -> int:
        return self.attribute("axis", default) % max(self.rank, 1)

    def is_used(self, index: int) -> bool:
        outputs = self.node.outputs
        return index < len(outputs) and bool(outputs[index].uses() or outputs[index].is_graph_output())

    def slices(self) -> dict[int, slice | None] | None:
        """What a Slice takes of each axis that it cuts; None where that is decided at run time."""
        starts, ends = self.numbers(1, "starts"), self.numbers(2, "ends")
        bounds = self.input(1)
        count = len(starts) if starts else elements(bounds.shape) if bounds else None
        axes = self.numbers(3, "axes", range(count) if count else None)
        if axes is None:
            return None
        steps = self.numbers(4, default=[1] * len(axes))
        if starts is None or ends is None or steps is None:
            return dict.fromkeys(axis % self.rank for axis in axes)
        return {axis % self.rank: slice(*cut) for axis, *cut in zip(axes, starts, ends, steps, strict=True)}


def positions(cut: slice, size: int) -> range:
    """The positions that an ONNX slice takes. It clamps a backward slice's start, where Python gives none."""
    return range(size)[slice(max(cut.start, -size), cut.stop, cut.step)]


def in_training_mode(batch_norm: OnnxNode) -> bool:
    """True if a batch norm uses the batch's own statistics, which each range of opsets says differently."""
    if batch_norm.opset >= 14:
        return bool(batch_norm.attribute("training_mode"))
    if batch_norm.opset >= 7:
        return any(value.name for value in batch_norm.node.outputs[1:])
    return not batch_norm.attribute("is_test")
