"""An ONNX model as a dataflow that also lists the steps of its subgraphs."""

from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import onnx_ir as ir
from onnx_ir.passes.common import InlinePass

from normfuse.frontends.onnx.kernel_bodies import is_body
from normfuse.frontends.onnx.read import branches_of, layer_name
from normfuse.passes.regions import Port
from normfuse.verification.arrays import is_float
from normfuse.verification.onnx.operator import FLOAT32_ONLY, Operator, Operators
from normfuse.verification.running.dataflow import CannotRun, Dataflow, Step, constant_step
from normfuse.verification.running.rounding import rounding_error


class OnnxDataflow(Dataflow):
    """An ONNX model as steps. If, Loop and Scan are one step each, and their bodies are listed once too."""

    def __init__(self, model: ir.Model, library: Path | None = None) -> None:
        # A kernel node stays one step, which runs in the library and not as its function body.
        if not all(map(is_body, model.functions.values())):
            model = InlinePass(lambda function: not is_body(function))(model.clone()).model
        self._operators = Operators(model, library)
        self._names: dict[ir.Value, str] = {}
        self._values: dict[str, ir.Value] = {}
        graph = model.graph
        # The main graph keeps a name that a subgraph uses too.
        for value in (*graph.inputs, *graph.initializers.values(), *(v for n in graph for v in n.outputs)):
            self._name(value)
        self._weights: set[ir.Value] = set()
        self.trip_counts: dict[str, str] = {}
        """For each loop's iteration number, the value that it counts up to."""
        self.body_outputs: list[str] = []
        self.windows: dict[Step, list[int]] = {}
        """The widths that attention operators have as attributes."""
        inputs = [self._name(value) for value in graph.inputs if value.const_value is None]
        steps = [*self._steps(graph), *self._read(list(graph.outputs))]
        super().__init__(inputs, steps, map(self._name, graph.outputs))

    def to_array(self, value: Any) -> Any:
        return value

    def from_array(self, name: str, array: Any) -> Any:
        return array

    def edit_floats(self, value: Any, change: Callable[[np.ndarray], np.ndarray]) -> Any:
        return change(value) if is_float(value) else value

    def declared(self, name: str) -> Port | None:
        value = self._values.get(name)
        if value is None or value.dtype is None or value.shape is None:
            return None
        shape = tuple(d if isinstance(d, int) else d.value or f"axis {i}" for i, d in enumerate(value.shape))
        return Port(name, value.dtype.numpy().name, shape)

    def _name(self, value: ir.Value) -> str:
        if value not in self._names:
            name = (
                value.name
                if value.name and value.name not in self._values
                else f"{value.name}#{len(self._names)}"
            )
            self._names[value], self._values[name] = name, value
        return self._names[value]

    def _steps(self, graph: ir.Graph) -> Iterator[Step]:
        for node in graph:
            bodies = [
                attribute.value
                for attribute in node.attributes.values()
                if isinstance(attribute.value, ir.Graph)
            ]
            captured = _captured(bodies)
            operands = [*(value for value in node.inputs if value is not None), *captured]
            yield from self._read(operands)
            for body in bodies:
                yield from self._first_iteration(node, body)
                yield from self._steps(body)
                yield from self._read(list(body.outputs))
                self.body_outputs += map(self._name, body.outputs)
            if _constant(node) is None:
                yield self._step(node, operands, Operator(node, captured, self._operators))

    def _step(self, node: ir.Node, operands: list[ir.Value], operator: Operator) -> Step:
        outputs = tuple(self._name(value) for value in node.outputs if value.name)
        least_error = rounding_error(np.dtype(np.float32)) if node.op_type in FLOAT32_ONLY else 0.0
        inputs = tuple(map(self._name, operands))
        branches = tuple(
            tuple(
                self._name(inner)
                for inner, outer in zip(body.outputs, node.outputs, strict=False)
                if outer.name
            )
            for body in branches_of(node)
        )
        label, op = layer_name(node), node.op_type.lower()
        step = Step(label, op, operator.settings, inputs, outputs, operator, least_error, branches)
        widths = (each.value for name, each in node.attributes.items() if "window" in name or "chunk" in name)
        self.windows[step] = [width for width in widths if isinstance(width, int)]
        return step

    def _read(self, values: list[ir.Value]) -> Iterator[Step]:
        """Yield a step for each weight among `values` that has none yet, so that it loads just before use."""
        for value in values:
            producer = value.producer()
            tensor = value.const_value if producer is None else _constant(producer)
            if tensor is not None and value not in self._weights:
                self._weights.add(value)
                yield constant_step(self._name(value), partial(_array, tensor))

    def _first_iteration(self, node: ir.Node, body: ir.Graph) -> Iterator[Step]:
        if node.op_type == "Loop" and len(body.inputs) >= 2:
            if (trip_count := node.inputs[0]) is not None:
                self.trip_counts[self._name(body.inputs[0])] = self._name(trip_count)
            yield constant_step(self._name(body.inputs[0]), lambda: np.array(0, np.int64))
            yield constant_step(self._name(body.inputs[1]), lambda: np.array(True))
            for inner, outer in zip(body.inputs[2:], node.inputs[2:], strict=False):
                yield self._entry(inner, outer, None)
        elif node.op_type == "Scan":
            scanned = node.attributes.get_int("num_scan_inputs") or 0
            axes = node.attributes.get_ints("scan_input_axes") or [0] * scanned
            for inner, outer, axis in zip(
                body.inputs, node.inputs, [*[None] * (len(body.inputs) - scanned), *axes], strict=False
            ):
                yield self._entry(inner, outer, axis)

    def _entry(self, inner: ir.Value, outer: ir.Value | None, axis: int | None) -> Step:
        name = self._name(inner)
        inputs = () if outer is None else (self._name(outer),)
        return Step(name, "entry", name, inputs, (name,), _first_slice(axis))


def _first_slice(axis: int | None) -> Callable[[list[Any], bool], list[Any]]:
    def compute(operands: list[Any], in_float64: bool) -> list[Any]:
        try:
            return [operands[0] if axis is None else np.asarray(operands[0].take(0, axis))]
        except IndexError as error:
            raise CannotRun("a loop has no iterations") from error

    return compute


def _array(tensor: ir.TensorProtocol) -> np.ndarray:
    """A tensor as an array. Strings are decoded, since ONNX Runtime would turn bytes into "b'cat'"."""
    if tensor.dtype is not ir.DataType.STRING:
        return tensor.numpy()
    return np.char.decode(tensor.numpy().astype(bytes), errors="replace").astype(object)


def _constant(node: ir.Node) -> ir.TensorProtocol | None:
    if node.op_type != "Constant" or node.domain or "sparse_value" in node.attributes:
        return None
    if "value" in node.attributes:  # The general way takes a tenth of a millisecond, at every reader.
        return node.attributes["value"].value
    return ir.convenience.get_const_tensor(node.outputs[0])


def _captured(bodies: list[ir.Graph]) -> list[ir.Value]:
    graphs = [graph for body in bodies for graph in (body, *body.subgraphs())]
    read = (v for graph in graphs for v in (*(v for node in graph for v in node.inputs), *graph.outputs))
    return list(dict.fromkeys(value for value in read if value is not None and value.graph not in graphs))
