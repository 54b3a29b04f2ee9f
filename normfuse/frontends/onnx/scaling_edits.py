"""The edits of rescaling and conversion, in an ONNX model's main graph and its branches."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import numpy as np
import onnx_ir as ir

from normfuse.frontends.job import Narrow
from normfuse.frontends.onnx.editing import FreeNames, all_values, is_read
from normfuse.frontends.onnx.read import read, subgraphs
from normfuse.frontends.onnx.read_node import DTYPES
from normfuse.frontends.onnx.scaling_laws import opened_branches, operations_of
from normfuse.passes.ir.graph import Graph, Value
from normfuse.passes.ir.shapes import static
from normfuse.passes.precision.laws import Slot
from normfuse.passes.precision.operations import WIDE, Operation


def narrowed(model: ir.Model, inputs: list[Any], narrow: Narrow) -> ir.Model:
    """A rescaled or converted copy."""
    result = model.clone()
    graphs = read(result)
    editor = OnnxEditor(result)
    narrow.measure(graphs[result.graph], model, inputs)
    stated = {
        host: list(operations_of(result, graphs[host], narrow.dtype)) for host in _inside_out(result.graph)
    }
    for host, operations in stated.items():
        editor.graph = host
        narrow(graphs[host], operations, editor, model)
    editor.finish([graphs[host] for host in stated], keeps_types=narrow.dtype == WIDE)
    return result


def _inside_out(graph: ir.Graph) -> Iterator[ir.Graph]:
    """A branch is edited first, while what it reads from outside is still float32 and unscaled."""
    for node in graph:
        for branch in opened_branches(node):
            yield from _inside_out(branch)
    yield graph


class OnnxEditor:
    def __init__(self, model: ir.Model) -> None:
        self._model = model
        self.graph = model.graph
        """The one that is being edited. New weights go to the main one."""
        self._constants: dict[Callable[[], np.ndarray], ir.Value] = {}
        self._taken = {value.name for value in all_values(model)} | {n.name for n in model.graph.all_nodes()}
        self._names = FreeNames()
        self._place: ir.Node | None = None
        self._replaced: set[ir.Value] = set()

    def before(self, operation: Operation | None) -> None:
        self._place = operation.node.host if operation else None

    def constant(self, like: Value, load: Callable[[], np.ndarray], dtype: str) -> ir.Value:
        if load in self._constants:
            return self._constants[load]
        kind, sizes = DTYPES[dtype], static(like.shape)
        shape = ir.Shape(load().shape if sizes is None else sizes)
        tensor = ir.LazyTensor(lambda: ir.Tensor(load().astype(kind.numpy(), copy=False)), kind, shape)
        name = self._unique(f"{like.name}.{dtype if dtype != WIDE else 'scaled'}")
        stored = ir.Value(name=name, type=ir.TensorType(kind), shape=shape, const_value=tensor)
        self._model.graph.register_initializer(stored)
        if self._model.ir_version < 4:
            self._model.graph.inputs.append(stored)
        self._constants[load] = stored
        return stored

    def cast(self, x: ir.Value, like: Value, dtype: str) -> ir.Value:
        return self._add("Cast", [x], like, DTYPES[dtype], {"to": int(DTYPES[dtype])})

    def multiply(self, x: ir.Value, like: Value, factor: float) -> ir.Value:
        dtype = x.dtype or ir.DataType.FLOAT
        return self._add("Mul", [x, self._number(factor, dtype)], like, dtype)

    def raise_finite(self, x: ir.Value, like: Value, floor: float) -> ir.Value:
        wide = ir.DataType.FLOAT
        raised = self._add("Max", [x, self._number(floor, wide)], like, wide)
        lowest = self._number(float(np.finfo(np.float32).min), wide)
        return self._add(
            "Where", [self._add("Less", [x, lowest], like, ir.DataType.BOOL), x, raised], like, wide
        )

    def repeat(self, operation: Operation, operands: Mapping[Slot, Any], dtype: str) -> ir.Value:
        host, like = operation.node.host, operation.results[0]
        inputs = [operands.get(index, value) for index, value in enumerate(host.inputs)]
        if host.op_type.startswith("Cast"):
            return inputs[0]
        return self._add(host.op_type, inputs, like, DTYPES[dtype], host.attributes)

    def rewire(self, operation: Operation, operands: Mapping[Slot, Any], dtype: str) -> None:
        host = operation.node.host
        for slot, new in operands.items():
            if isinstance(slot, int):
                self._replaced.add(host.inputs[slot])
                host.replace_input_with(slot, new)
            else:
                _replace_in_bodies(host, slot, new)
        if dtype == WIDE:
            return
        if host.op_type.startswith("Cast") and operation.results:
            _cast_to(host, DTYPES[dtype])
        results = {value.host for value in operation.outputs}
        for output in host.outputs:
            # An output that nothing reads may or may not follow the type.
            if output in results or output.dtype == ir.DataType.FLOAT:
                output.type = ir.TensorType(DTYPES[dtype]) if output in results else None
                output.shape = output.shape if output in results else None

    def set_epsilon(self, operation: Operation, epsilon: float) -> None:
        operation.node.host.attributes["epsilon"] = ir.AttrFloat32("epsilon", epsilon)

    def mark_scaled(self, value: Value) -> None:
        value.host.name = self._unique(f"{value.name}.scaled")

    def replace_output(self, value: Value, new: ir.Value) -> None:
        old, outputs = value.host, self.graph.outputs
        outputs[:] = [new if each is old else each for each in outputs]
        old.name, new.name = self._unique(f"{value.name}.inner"), value.name
        new.doc_string = old.doc_string
        new.metadata_props.update(old.metadata_props)

    def finish(self, graphs: Iterable[Graph], *, keeps_types: bool) -> None:
        for node in () if keeps_types else (each for graph in graphs for each in graph.original):
            # The value whose type it took may have another one now.
            if node.host.op_type == "CastLike" and node.y.dtype == WIDE:
                self._replaced.add(node.host.inputs[1])
                _cast_to(node.host, ir.DataType.FLOAT)
        self._remove_dead()

    def _remove_dead(self) -> None:
        main = self._model.graph
        for graph in reversed([main, *main.subgraphs()]):
            for node in reversed(list(graph)):
                if not self._replaced.isdisjoint(node.outputs) and not any(map(is_read, node.outputs)):
                    self._replaced.update(filter(None, node.inputs))
                    graph.remove(node, safe=True)
        dead = {value for value in self._replaced if value.is_initializer() and not is_read(value)}
        if self._model.ir_version < 4:
            main.inputs[:] = [value for value in main.inputs if value not in dead]
        for value in dead:
            if value.graph is not None and not value.is_graph_input():
                del value.graph.initializers[str(value.name)]

    def _number(self, number: float, dtype: ir.DataType) -> ir.Value:
        name = next(name for name, each in DTYPES.items() if each == dtype)
        return self.constant(Value("normfuse.factor", name, ()), lambda: np.array(number), name)

    def _add(
        self,
        operator: str,
        inputs: Iterable[ir.Value | None],
        like: Value,
        dtype: ir.DataType,
        attributes: Mapping[str, Any] | None = None,
    ) -> ir.Value:
        name = self._unique(f"{like.name}.{operator}")
        node = ir.node(operator, list(inputs), dict(attributes or {}), name=name)
        (result,) = node.outputs
        result.name, result.type, result.shape = name, ir.TensorType(dtype), like.host.shape
        if self._place is None:
            self.graph.append(node)
        else:
            self.graph.insert_before(self._place, node)
            node.metadata_props.update(self._place.metadata_props)
        return result

    def _unique(self, wanted: str) -> str:
        return self._names.take(wanted, self._taken)


def _cast_to(node: ir.Node, dtype: ir.DataType) -> None:
    node.op_type = "Cast"
    node.resize_inputs(1)
    node.attributes["to"] = ir.AttrInt64("to", int(dtype))


def _replace_in_bodies(node: ir.Node, old: Any, new: ir.Value) -> None:
    inside = {each for body in subgraphs(node) for each in body.all_nodes()}
    for reader, index in list(old.uses()):
        if reader in inside:
            reader.replace_input_with(index, new)
