"""Writing ONNX nodes one after another, in the form that an opset wants."""

from collections.abc import Callable
from typing import Any

import numpy as np
import onnx_ir as ir


class NodeBuilder:
    def __init__(self, opset: int, new_name: Callable[[int], str] = "v{}".format) -> None:
        """Start an empty list of nodes. `new_name` maps a node's number to the name of its output."""
        self.nodes: list[ir.Node] = []
        self.opset, self._new_name = opset, new_name

    def op(self, operator: str, *inputs: ir.Value | float | np.ndarray, **attributes: Any) -> ir.Value:
        """Append a node, and return its output.

        A number becomes a float32 constant, and an integer array an int64 one.
        """
        values = [each if isinstance(each, ir.Value) else self._constant(each) for each in inputs]
        output = ir.Value(name=self._new_name(len(self.nodes)))
        self.nodes.append(ir.node(operator, values, attributes, outputs=[output]))
        return output

    def reduce(self, statistic: str, x: ir.Value, axes: list[int]) -> ir.Value:
        operator = f"Reduce{statistic}"
        return self.op(operator, x, np.array(axes)) if self.opset >= 18 else self.op(operator, x, axes=axes)

    def _constant(self, given: float | np.ndarray) -> ir.Value:
        array = np.array(given, np.float32) if isinstance(given, float) else given
        if array.dtype.kind == "f":
            return self.op("Constant", value=ir.tensor(array))
        if self.opset >= 9:
            return self.op("Constant", value=ir.tensor(array.astype(np.int64)))
        # Before opset 9, a Constant can only hold floats.
        return self.op("Cast", self._constant(array.astype(np.float32)), to=int(ir.DataType.INT64))
