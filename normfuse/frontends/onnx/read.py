"""Read an ONNX model as graphs for the passes: the main one, and one for each body of a branch or loop."""

import ast
from collections.abc import Iterator, Sequence

import numpy as np
import onnx_ir as ir

from normfuse.errors import NormfuseError
from normfuse.formats import onnx_node
from normfuse.frontends.constants import Constants
from normfuse.frontends.lifted import Lifted, better_of
from normfuse.frontends.onnx import read_contents
from normfuse.frontends.onnx.kernel_bodies import is_body
from normfuse.frontends.onnx.read_faults import fault
from normfuse.frontends.onnx.read_node import DTYPE_NAMES, OnnxNode
from normfuse.frontends.onnx.read_norms import lift_norm
from normfuse.frontends.onnx.read_opaque import OPAQUE
from normfuse.frontends.onnx.read_ops import RANKED, SHAPELESS
from normfuse.frontends.onnx.read_shapes import Shapes, Type
from normfuse.passes.ir import ops
from normfuse.passes.ir.graph import Graph, Node, Value
from normfuse.passes.ir.shapes import Shape
from normfuse.passes.remarks import Reason

_LAYERS = ("MatMul", "Gemm", "Einsum", "Conv", "ConvTranspose", "Attention", "LSTM", "GRU", "RNN")


def read(model: ir.Model) -> dict[ir.Graph, Graph]:
    """Read each graph of the model into the IR, and remove stale shapes from the model's inner values."""
    reader = _read(model, trusting=True)
    if reader.faults or reader.stale():
        reader = _read(model, trusting=False)
    # A body may be written for shapes with which it is never run.
    for node, why in reader.faults.items():
        if node.graph is model.graph:
            raise NormfuseError(
                f"The model cannot run, because the {node.op_type} {layer_name(node)!r} {why}, "
                "so export it again."
            )
    for origin in reader.stale():
        if origin not in model.graph.outputs:
            origin.shape = None
    return reader.graphs


def _read(model: ir.Model, trusting: bool) -> "_Reader":
    reader = _Reader(model, trusting)
    fed = [origin for origin in model.graph.inputs if model.ir_version >= 4 or not origin.is_initializer()]
    inputs = [reader.shapes.model_input(origin) for origin in fed]
    with np.errstate(all="ignore"):
        reader.read_graph(model.graph, inputs, is_main=True)
    return reader


def subgraphs(node: ir.Node) -> list[ir.Graph]:
    return [
        graph
        for attribute in node.attributes.values()
        if attribute.type in (ir.AttributeType.GRAPH, ir.AttributeType.GRAPHS)
        for graph in (attribute.value if attribute.type == ir.AttributeType.GRAPHS else [attribute.value])
    ]


def branches_of(node: ir.Node) -> list[ir.Graph]:
    """The then and else branches of an If, in that order. Any other node has none."""
    names = ("then_branch", "else_branch") if node.op_identifier()[:2] == ("", "If") else ()
    return [node.attributes[name].as_graph() for name in names if name in node.attributes]


def convertible_graphs(graph: ir.Graph) -> Iterator[ir.Graph]:
    """Yield a graph, and its branches that hold layers. Other branches gain nothing from conversion."""
    yield graph
    for node in graph:
        for branch in filter(_holds_layers, branches_of(node)):
            yield from convertible_graphs(branch)


def _holds_layers(graph: ir.Graph) -> bool:
    return any(node.op_type in _LAYERS for node in graph.all_nodes())


class _Reader:
    def __init__(self, model: ir.Model, trusting: bool) -> None:
        self.opset, self.versions = model.opset_imports.get("", 1), model.opset_imports
        self.functions = model.functions
        self.shapes, self.constants = Shapes(model, trusting), Constants(np.asarray)
        self.values: dict[ir.Value, Value] = {}
        self.contents: dict[Value, np.ndarray] = {}
        self.graphs: dict[ir.Graph, Graph] = {}
        self.faults: dict[ir.Node, str] = {}

    def stale(self) -> list[ir.Value]:
        computed = (origin for graph in self.graphs for node in graph for origin in node.outputs)
        return [origin for origin in computed if self.shapes.is_stale(self.values[origin])]

    def read_graph(self, origin: ir.Graph, inputs: Sequence[Value], *, is_main: bool = False) -> list[Value]:
        """Read a graph whose inputs are these, and return its outputs."""
        for initializer in origin.initializers.values():
            self._read_initializer(initializer)
        # An initializer that is also an input is only a default, from IR version 4 on.
        self.values.update((value.origin, value) for value in inputs)
        nodes = [self._read_node(node, position) for position, node in enumerate(origin)]
        outputs = [self.values[value] for value in origin.outputs]
        self.graphs[origin] = Graph(nodes, outputs, inputs if is_main else (), self.values)
        return outputs

    def _read_initializer(self, origin: ir.Value) -> None:
        tensor = origin.const_value
        assert tensor is not None
        value = self.values[origin] = self.shapes.value(
            origin, (DTYPE_NAMES[tensor.dtype], tensor.shape.numpy())
        )
        self.constants.define([value], lambda: [tensor.numpy()])

    def _read_node(self, origin: ir.Node, position: int) -> Node:
        call = OnnxNode(
            origin,
            self.opset,
            [self.values[value] if value else None for value in origin.inputs],
            self.contents,
        )
        bodies = subgraphs(origin)
        types: list[Type] = []
        if found := fault(call, self.versions.get(origin.domain, 1)):
            self.faults[origin] = found
            for body in bodies:
                self.read_graph(body, [self.shapes.value(value) for value in body.inputs])
        elif (function := self.functions.get(origin.op_identifier())) and not is_body(function):
            types = self._read_call(call, function)
        else:
            types = self._read_bodies(call, bodies) if bodies else self.shapes.infer(call)
        types += [(None, None)] * (len(origin.outputs) - len(types))
        call.outputs = [self.shapes.value(*pair) for pair in zip(origin.outputs, types, strict=False)]
        self.values.update(zip(origin.outputs, call.outputs, strict=True))
        if not found:
            read_contents.fill(call, self.constants)
        is_call = origin.op_identifier() in self.functions and origin.domain != onnx_node.DOMAIN
        lifted = ops.Opaque() if found else _body(origin) if bodies or is_call else _lift(call)
        if not isinstance(lifted, Lifted):
            lifted = Lifted(lifted, (*call.inputs, *self._captured(bodies)))
        outputs = lifted.outputs or tuple(call.outputs) or (Value("", None, None),)
        return Node(
            lifted.op, lifted.inputs, outputs, layer_name(origin), position, origin, operator=call.operator
        )

    def _captured(self, bodies: list[ir.Graph]) -> list[Value]:
        """The outer values that the bodies read, which count as inputs of the node that holds them."""
        nodes = [node for body in bodies for node in body.all_nodes()]
        inside = {*bodies, *(graph for node in nodes for graph in subgraphs(node))}
        read = (*(value for node in nodes for value in node.inputs), *(v for g in inside for v in g.outputs))
        return list({self.values[value]: None for value in read if value and value.graph not in inside})

    def _read_call(self, call: OnnxNode, function: ir.Function) -> list[Type]:
        """The result types of a call to a function that was not inlined."""
        arguments = [value for value in call.inputs if value]
        if function.attributes or len(arguments) != len(function.inputs):
            return []
        inputs = [
            self.shapes.value(h, (v.dtype, v.shape)) for h, v in zip(function.inputs, arguments, strict=True)
        ]
        graphs, self.graphs = self.graphs, {}
        results = self.read_graph(function.graph, inputs)
        self.graphs = graphs
        return [(value.dtype, value.shape) for value in results]

    def _read_bodies(self, call: OnnxNode, bodies: list[ir.Graph]) -> list[Type]:
        if call.operator == "Loop" or (call.operator == "Scan" and call.opset >= 9):
            return self._read_loop(call, bodies[0])
        results = [
            self.read_graph(body, [self.shapes.value(origin) for origin in body.inputs]) for body in bodies
        ]
        if call.operator != "If":
            return []
        return [(a.dtype, _common(a.shape, b.shape)) for a, b in zip(*results, strict=True)]

    def _read_loop(self, call: OnnxNode, body: ir.Graph) -> list[Type]:
        """Read a loop's body, and return the loop's result types.

        A carried value keeps only the sizes that an iteration leaves unchanged.
        """
        is_loop, scanned = call.operator == "Loop", call.attribute("num_scan_inputs", 0)
        initial = [value for value in call.inputs[2 * is_loop : len(call.inputs) - scanned] if value]
        axes = call.attribute("scan_input_axes", [0] * scanned)
        slices: list[Type] = [
            (value.dtype, value.shape and np.delete(np.array(value.shape, dtype=object), axis).tolist())
            for value, axis in zip(call.inputs[len(call.inputs) - scanned :], axes, strict=True)
            if value
        ]
        counters: list[Type] = [("int64", None), ("bool", None)] * is_loop
        carried: list[Type] = [(value.dtype, value.shape) for value in initial]
        while True:
            inputs = [
                self.shapes.value(*pair)
                for pair in zip(body.inputs, counters + carried + slices, strict=True)
            ]
            outputs = self.read_graph(body, inputs)[is_loop:]
            kept: list[Type] = [
                (dtype, _common(shape, value.shape))
                for (dtype, shape), value in zip(carried, outputs, strict=False)
            ]
            if kept == carried:
                break
            carried = kept
        stacked = outputs[len(carried) :] if call.attribute("scan_output_axes") is None else []
        return carried + [
            (value.dtype, None if value.shape is None else (None, *value.shape)) for value in stacked
        ]


def _common(a: Sequence | None, b: Shape | None) -> tuple | None:
    if a is None or b is None or len(a) != len(b):
        return None
    return tuple(left if left == right else None for left, right in zip(a, b, strict=True))


def _lift(call: OnnxNode) -> ops.Op | Lifted:
    if call.input(0) is None:
        return ops.Opaque()
    if read_contents.dequantizes(call):
        is_weight = call.operator == "DequantizeLinear" and call.x.is_constant and call.x.shape
        return ops.Dequantize(call.axis(1)) if is_weight else ops.Opaque(Reason.QUANTIZED)
    lifting = SHAPELESS.get(call.operator) or RANKED.get(call.operator) or lift_norm
    lacks_rank = call.operator in RANKED and not call.x.shape
    found = ops.Opaque(Reason.UNKNOWN_SHAPE) if lacks_rank else lifting(call)
    return better_of(found, lambda: OPAQUE[call.operator](call) if call.operator in OPAQUE else None)


def _body(node: ir.Node) -> ops.Op:
    return ops.Body(hides_layers=not branches_of(node) and any(map(_holds_layers, subgraphs(node))))


def layer_name(node: ir.Node) -> str:
    """The torch module that the default exporter says a node came from, or else the node's own name."""
    scopes = node.metadata_props.get("pkg.torch.onnx.name_scopes", "")
    try:
        module = str(ast.literal_eval(scopes)[-2]) if scopes else ""
    except (ValueError, SyntaxError, TypeError, LookupError):
        module = ""
    return module or node.name or next((value.name for value in node.outputs if value.name), node.op_type)
