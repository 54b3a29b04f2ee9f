"""Write the passes' changes into the ONNX model that was read. What they did not change is not touched."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from normfuse.formats import onnx_node
from normfuse.frontends.job import KERNEL_SITE
from normfuse.frontends.onnx.editing import FreeNames, all_values, is_read
from normfuse.frontends.onnx.kernel_bodies import give_bodies
from normfuse.frontends.onnx.read_node import DTYPES
from normfuse.frontends.onnx.read_shapes import contradicts
from normfuse.frontends.onnx.write_target import OnnxTarget
from normfuse.passes.ir import ops
from normfuse.passes.ir.graph import Graph, Node, Value, constant
from normfuse.passes.ir.shapes import divide, static
from normfuse.passes.precision.matrices import is_rotation
from normfuse.passes.precision.rewriting import in_type
from normfuse.passes.rounding import rounded


class OnnxWriter:
    """Call `write` for each graph of the model, and then `finish`."""

    def __init__(self, model: ir.Model, target: OnnxTarget, device: str) -> None:
        self._model, self._target, self._device = model, target, device
        self._value_names = {value.name for value in all_values(model)}
        self._node_names = {node.name for node in model.graph.all_nodes()}
        self._inputs_as_read = {node: tuple(node.inputs) for node in model.graph.all_nodes()}
        self._names = FreeNames()
        self._written: dict[Value, ir.Value] = {}
        self._fresh: dict[ir.Value | ir.Node, str] = {}
        self._fixed: dict[ir.Value, str] = {}
        self._stored: dict[Callable[[], np.ndarray], ir.Value] = {}
        self._values: Mapping[ir.Value, Value] = {}
        self._maybe_dead: set[ir.Value] = set()
        self._pending: list[ir.Node] = []
        self._home = model.graph

    def write(self, origin: ir.Graph, graph: Graph, nodes: Sequence[Node]) -> None:
        # Before IR version 4 an initializer must be an input too, and a body's inputs are fixed.
        self._home = origin if self._model.ir_version >= 4 else self._model.graph
        read_as, self._values = {node.origin: node for node in graph.original}, graph.values
        for node in nodes:
            if node not in graph.as_read:
                results = self._emit(node, read_as.get(node.origin))
                origin.insert_before(graph.original[node.position].origin, self._pending)
                self._pending = []
                for value, result in zip(node.outputs, results, strict=False):
                    self._define(value, result)

    def finish(self) -> None:
        self._model.graph.sort()
        self._remove_dead()
        if onnx_node.DOMAIN in self._model.opset_imports:
            give_bodies(self._model)
        # Only now is it known which names have become free, such as that of a weight with a new value.
        for item, wanted in (*self._fixed.items(), *self._fresh.items()):
            if item.graph is not None:
                item.name = self._names.take(
                    wanted, self._node_names if isinstance(item, ir.Node) else self._value_names
                )

    def _emit(self, node: Node, source: Node | None) -> Sequence[ir.Value]:
        op = node.op
        if isinstance(op, ops.Constant) and is_rotation(node.y):
            return [self._rotation_matrix(node.y)]
        if isinstance(op, ops.Constant):
            stored, old = self._store(node.y), node.y.origin
            # What a body returns must be computed in it.
            is_returned = old is not None and old.is_graph_output() and old.graph is not self._model.graph
            return self._add(node, "Identity", [stored]) if is_returned else [stored]
        if isinstance(op, ops.Linear) and not node.keeps_operator:
            return self._layer(node)
        if isinstance(op, ops.BatchNorm) and source is None:
            return self._add(node, self._target.format.batch_norm.name, node.inputs, {"epsilon": op.eps})
        if isinstance(op, ops.StandardNorm):
            return self._norm(node, op)
        if isinstance(op, ops.Kernel):
            return self._kernel(node, op)
        if source is None or (isinstance(op, ops.Function) and op != source.op):
            return self._new_step(node, op)
        return self._changed(node, source)

    def _changed(self, node: Node, source: Node) -> Sequence[ir.Value]:
        """Copy the operator that `source` was read from, with the operands, types and epsilon of `node`."""
        origin, pairs = node.origin, list(zip(source.operands, node.operands, strict=True))
        is_retyped = any(old.dtype != new.dtype for old, new in pairs)
        if is_retyped and origin.op_type in ("Cast", "CastLike"):
            return self._add(node, "Cast", [node.x], {"to": int(DTYPES[str(node.y.dtype)])})
        swaps = {old.source or old: new.source or new for old, new in pairs}
        given = [value and self._values[value] for value in self._inputs_as_read[origin]]
        for value in filter(None, given) if is_retyped else ():
            if value.dtype == "float32":  # A constant that the op holds, such as a bound, follows the data.
                swaps.setdefault(value, in_type(value, str(node.x.dtype)))
        eps = getattr(node.op, "eps", None)
        changes = {} if eps == getattr(source.op, "eps", None) else {"epsilon": eps}
        inputs = [value and swaps.get(value, value) for value in given]
        count = len(origin.outputs) if len(node.outputs) > 1 or isinstance(node.op, ops.Norm) else 1
        results = self._add(
            node, origin.op_type, inputs, {**origin.attributes, **changes}, origin.domain, count
        )
        for result, old in zip(results, origin.outputs, strict=False):
            result.shape = old.shape if is_retyped and is_read(old) else None
            if not old.name:
                del self._fresh[result]
                result.name = ""
        return [results[value.origin.index()] for value in source.outputs]

    def _new_step(self, node: Node, op: ops.Op) -> Sequence[ir.Value]:
        """Write an op that a pass added, and that has no node in the model to copy."""
        if isinstance(op, ops.Cast):
            return self._add(node, "Cast", node.inputs, {"to": int(DTYPES[str(node.y.dtype)])})
        if isinstance(op, ops.Transpose):
            return self._add(node, "Transpose", node.inputs, {"perm": list(op.order)})
        if isinstance(op, ops.Reshape):
            return self._add(node, "Identity", node.inputs)
        if isinstance(op, ops.Rotate):
            return self._rotation(node)
        if isinstance(op, ops.Correction):
            return self._correction(node, op)
        if isinstance(op, ops.Function):
            return self._bounded(node, op.name, op.parameters)
        if isinstance(op, ops.RaiseFinite):
            lowest = constant("lowest", np.array(np.finfo(np.float32).min), "float32")
            is_infinite = self._add(node, "Less", [node.x, lowest])
            return self._add(
                node, "Where", [*is_infinite, node.x, *self._bounded(node, "at_least", [op.floor])]
            )
        if isinstance(op, ops.Product):
            return self._add(node, "Mul" if op.exponents[1] == 1 else "Div", node.inputs)
        assert isinstance(op, ops.Sum) and op.coefficients[0] == 1
        left, right = map(self._get, node.operands)
        if abs(factor := op.coefficients[1]) != 1:
            (right,) = self._add(
                node, "Mul", [right, constant(node.name, np.array(abs(factor)), node.y.dtype)]
            )
        return self._add(node, "Add" if factor > 0 else "Sub", [left, right])

    def _rotation(self, node: Node) -> Sequence[ir.Value]:
        matrix, (*outer, width) = node.operands[1], node.y.dims
        size = len(matrix.array())
        if width == size:
            return self._add(node, "MatMul", [node.x, matrix])

        def reshaped(x: Value | ir.Value, *sizes: Any) -> Sequence[ir.Value]:
            shape = constant(f"{node.name}.shape", np.array([*[0] * len(outer), *sizes]), "int64")
            return self._add(node, "Reshape", [x, shape])

        blocks = reshaped(node.x, divide(width, size), size)
        return reshaped(self._add(node, "MatMul", [*blocks, matrix])[0], width)

    def _rotation_matrix(self, value: Value) -> ir.Value:
        """Write a rotation as a Constant node, since ONNX Runtime's quantizer takes initializers for weights.

        That holds too for the rotation of an earlier run, which a fold or a rescaling has changed.
        """
        array = rounded(value.array(), value.dtype).astype(DTYPES[str(value.dtype)].numpy())
        made = ir.node("Constant", [], {"value": ir.tensor(array)})
        self._fresh[made] = self._fresh[made.outputs[0]] = value.name
        self._pending.append(made)
        return made.outputs[0]

    def _bounded(self, node: Node, function: str, bounds: Sequence[float]) -> Sequence[ir.Value]:
        x: Value | ir.Value = node.x
        operators = {"at_least": ["Max"], "at_most": ["Min"], "clip": ["Max", "Min"]}[function]
        for operator, bound in zip(operators, bounds, strict=True):
            (x,) = self._add(
                node, operator, [x, constant(f"{node.name}.bound", np.array(bound), node.y.dtype)]
            )
        return [self._pending[-1].outputs[0]]

    def _layer(self, node: Node) -> Sequence[ir.Value]:
        x, weight, bias = node.x, node.weight, node.bias
        assert weight is not None
        operator = node.origin.op_type
        factors = [weight, x] if isinstance(node.op, ops.Dense) and node.op.writes_axis == -2 else [x, weight]
        if operator == "MatMul" and bias and len(node.x.shape or ()) == 2:
            return self._add(node, "Gemm", [*factors, bias])
        if operator == "MatMul":
            product = self._copy(node, factors)
            return self._add(node, "Add", [product[0], bias]) if bias else product
        if operator == "Gemm":
            needs_bias = bias is None and self._target.opset < 11
            bias = constant(f"{node.name}.bias", np.zeros(1), weight.dtype) if needs_bias else bias
            return self._copy(node, [*factors, bias], alpha=1.0, beta=1.0)
        if node.origin.domain == "ai.onnx.ml":
            intercepts = bias.array() if bias else np.zeros(len(weight.array()))
            return self._copy(
                node, [x], coefficients=weight.array().ravel().tolist(), intercepts=intercepts.tolist()
            )
        return self._copy(node, node.inputs)

    def _norm(self, node: Node, op: ops.StandardNorm) -> Sequence[ir.Value]:
        operator = self._target.format.norms[op.form].name
        attributes: dict[str, Any] = dict(node.origin.attributes) if node.native == operator else {}
        attributes |= {"axis": -op.rank} if op.form in ("layer", "rms") else {}
        return self._add(node, operator, node.inputs, attributes | {"epsilon": float(op.eps)})

    def _correction(self, node: Node, op: ops.Correction) -> Sequence[ir.Value]:
        dtype = node.y.dtype
        axes = constant(f"{node.name}.axes", np.array(op.axes), "int64")
        (sizes,) = self._add(node, "Gather", [*self._add(node, "Shape", [node.x]), axes])
        product = self._add(node, "ReduceProd", [sizes], {"keepdims": 0})
        (n,) = self._add(node, "Cast", product, {"to": int(DTYPES[str(dtype)])})
        (rest,) = self._add(
            node, "Sub", [n, constant(f"{node.name}.correction", np.array(op.correction), dtype)]
        )
        return self._add(node, "Sqrt", self._add(node, "Div", [n, rest]))

    def _kernel(self, node: Node, op: ops.Kernel) -> Sequence[ir.Value]:
        operator, attributes = onnx_node.node_for(op.spec, self._device, len(node.y.dims))
        self._model.opset_imports[onnx_node.DOMAIN] = onnx_node.VERSION
        results = self._add(node, operator, node.inputs, attributes, onnx_node.DOMAIN, len(node.outputs))
        self._pending[-1].meta[KERNEL_SITE] = op.site
        # The runtime cannot infer what a custom operator gives, and its other optimizations need to know.
        for result, value in zip(results, node.outputs, strict=True):
            result.dtype = DTYPES[op.spec.dtype]
            result.shape = ir.Shape(
                [dim if isinstance(dim, int) else None for dim in value.shape or node.y.dims]
            )
        return results

    def _copy(
        self, node: Node, inputs: Iterable[Value | ir.Value | None], **changes: Any
    ) -> Sequence[ir.Value]:
        origin = node.origin
        return self._add(
            node, origin.op_type, inputs, {**origin.attributes, **changes}, origin.domain, len(node.outputs)
        )

    def _add(
        self,
        node: Node,
        operator: str,
        inputs: Iterable[Value | ir.Value | None],
        attributes: Mapping[str, Any] | None = None,
        domain: str = "",
        outputs: int = 1,
    ) -> Sequence[ir.Value]:
        origins = [self._get(value) if isinstance(value, Value) else value for value in inputs]
        while origins and origins[-1] is None:
            origins.pop()
        made = ir.node(operator, origins, attributes, domain=domain, num_outputs=outputs)
        if node.origin is not None:
            made.metadata_props.update(node.origin.metadata_props)
            made.doc_string = node.origin.doc_string
        same = node.origin is not None and node.origin.op_type == operator
        self._fresh[made] = node.origin.name or node.name if same else node.name
        self._fresh.update(dict.fromkeys(made.outputs, f"{node.y.name}.{operator}"))
        self._pending.append(made)
        return made.outputs

    def _get(self, value: Value) -> ir.Value:
        if value not in self._written and value.origin is None:
            if is_rotation(value):
                return self._rotation_matrix(value)
            self._written[value] = self._shared(value)
        return self._written.get(value, value.origin)

    def _shared(self, value: Value) -> ir.Value:
        """Store a constant once. If two branches read it, it moves to the main graph."""
        assert value.load is not None
        stored = self._stored.get(value.load)
        if stored is None or stored.dtype != DTYPES[str(value.dtype)]:
            stored = self._stored[value.load] = self._store(value)
        elif (graph := stored.graph) is not None and graph not in (self._home, self._model.graph):
            del graph.initializers[str(stored.name)]
            self._model.graph.register_initializer(stored)
        return stored

    def _store(self, value: Value) -> ir.Value:
        """Store a constant as an initializer of the graph that is being written."""
        dtype, load, shape = DTYPES[str(value.dtype)], value.load, ir.Shape(static(value.shape) or ())
        assert load is not None
        tensor = ir.LazyTensor(
            lambda: ir.Tensor(rounded(load(), value.dtype).astype(dtype.numpy(), copy=False)), dtype, shape
        )
        name = self._names.take("normfuse.constant", self._value_names)
        stored = ir.Value(name=name, type=ir.TensorType(dtype), shape=shape, const_value=tensor)
        self._home.register_initializer(stored)
        if self._model.ir_version < 4:
            self._model.graph.inputs.append(stored)
        self._fresh[stored] = value.name
        return stored

    def _define(self, value: Value, result: ir.Value) -> None:
        """Make `result` the value from now on, with the name and description that it had."""
        self._written[value] = result
        if value.has_fixed_name and result in self._fresh:
            self._fixed[result] = value.name
            result.type = ir.TensorType(DTYPES[value.dtype]) if value.dtype else None
            del self._fresh[result]
        elif (old := value.origin) is not None and old.name:
            if not result.is_initializer():
                result.type = old.type or result.type
                # The runtime takes a kernel's shape on trust, so a stale one would break its readers.
                if not contradicts(old.shape, result.shape):
                    result.shape = old.shape or result.shape
            result.metadata_props.update(old.metadata_props)
            result.doc_string = old.doc_string
            old.replace_all_uses_with(result, replace_graph_outputs=True)
            # Its old producer may have to stay, for the sake of another output.
            old.name, result.name = self._names.take("normfuse.unused", self._value_names), value.name
            del self._fresh[result]
            self._maybe_dead.add(old)

    def _remove_dead(self) -> None:
        """Remove the nodes and weights that lost their readers, in one pass from the end of the graph."""
        for node in reversed(list(self._model.graph.all_nodes())):
            if node.graph is None or self._maybe_dead.isdisjoint(node.outputs):
                continue
            if not any(map(is_read, node.outputs)):
                self._maybe_dead.update(filter(None, node.inputs))
                node.graph.remove(node, safe=True)
                self._node_names.discard(node.name)
                self._value_names.difference_update(output.name for output in node.outputs)
        for value in self._maybe_dead:
            if value.graph is None or not value.is_initializer() or is_read(value):
                continue
            if value.is_graph_input():
                if self._model.ir_version >= 4:
                    continue  # A caller may feed it.
                value.graph.inputs.remove(value)
            del value.graph.initializers[str(value.name)]
            self._value_names.discard(value.name)
