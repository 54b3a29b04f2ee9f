"""Each kernel node's function body: its spec in standard operators, for a runtime without the library."""

from collections.abc import Callable, Sequence
from functools import partial

import numpy as np
import onnx_ir as ir

from normfuse.formats.onnx_node import DOMAIN, spec_of
from normfuse.frontends.onnx.builder import NodeBuilder
from normfuse.frontends.onnx.editing import unlist_initializers
from normfuse.frontends.onnx.read_node import DTYPES
from normfuse.passes.expression import evaluate
from normfuse.passes.spec import KernelSpec, exchanges

_FUNCTIONS_SINCE = 8
"""The first IR version that has local functions."""
_OPERATORS = "Add Sub Mul Div Abs Sqrt Sin Erf Tanh Sigmoid Softplus Relu"


def has_body(spec: KernelSpec, opset: int) -> bool:
    return opset >= (9 if {"erf", "gelu"} & {*spec.functions} else 7) and (
        not spec.then or has_body(spec.then, opset)
    )


def is_body(function: ir.Function) -> bool:
    return function.domain == DOMAIN


def give_bodies(model: ir.Model) -> None:
    """Give each kernel node a function body in the model's opset, replacing any that it had."""
    for function in list(filter(is_body, model.functions.values())):
        del model.functions[function.identifier()]
    for graph in (model.graph, *(function.graph for function in model.functions.values())):
        for node in graph.all_nodes():
            if (
                node.domain == DOMAIN
                and "rank" in node.attributes
                and node.op_identifier() not in model.functions
            ):
                model.functions[node.op_identifier()] = _function(node, model.opset_imports[""])
                _allow_functions(model)


def _allow_functions(model: ir.Model) -> None:
    if model.ir_version < 4:  # Left among the inputs, its weights would turn from constants into defaults.
        unlist_initializers(model)
    model.ir_version = max(model.ir_version, _FUNCTIONS_SINCE)


def _function(node: ir.Node, opset: int) -> ir.Function:
    attributes = {name: attribute.value for name, attribute in node.attributes.items()}
    spec, body = spec_of(node.op_type, attributes)[0], _Body(opset, attributes["rank"])
    inputs = [ir.Value(name=name) for name in spec.operands]
    outputs = body.kernel(spec, inputs)
    for value, name in zip(outputs, spec.outputs, strict=True):
        value.name = name
    graph = ir.Graph(inputs, outputs, nodes=body.nodes, opset_imports={"": opset})
    declared = [ir.Attr(name, attribute.type, None) for name, attribute in node.attributes.items()]
    return ir.Function(DOMAIN, node.op_type, graph=graph, attributes=declared)


class _Body(NodeBuilder):
    """Builds a kernel's function body, which computes in float32 as the kernel does."""

    def __init__(self, opset: int, rank: int) -> None:
        super().__init__(opset)
        self._rank = rank
        self._functions: dict[str, Callable[..., ir.Value]] = {
            **{name.lower(): partial(self.op, name) for name in _OPERATORS.split()},
            "expm1": lambda x: self.op("Sub", self.op("Exp", x), 1.0),
            "at_least": partial(self._clamp, "Max", "min"),
            "at_most": partial(self._clamp, "Min", "max"),
            "leaky_relu": lambda x, a: (
                self.op("LeakyRelu", x, alpha=a) if isinstance(a, float) else self.op("PRelu", x, a)
            ),
            "elu": lambda x, a: self.op("Elu", x, alpha=a),
        }

    def kernel(self, spec: KernelSpec, inputs: Sequence[ir.Value]) -> list[ir.Value]:
        def cast(value: ir.Value, dtype: str) -> ir.Value:
            return value if spec.dtype == "float32" else self.op("Cast", value, to=int(DTYPES[dtype]))

        def rounded(value: ir.Value) -> ir.Value:
            return cast(cast(value, spec.dtype), "float32")

        named = {name: cast(value, "float32") for name, value in zip(spec.own_operands, inputs, strict=False)}

        def operand(name: str) -> ir.Value:
            if name == spec.exchange:
                order = np.array(exchanges(spec.channels)[name])
                return self.op("Gather", named["norm"], order, axis=self._rank - 1)
            return (
                self._along_channels(spec, named[name], named["x"])
                if name in spec.parameters
                else named[name]
            )

        (before,) = evaluate(
            (spec.before,), operand, self._functions, (lambda v: v) if spec.float32_sum else rounded
        )
        is_layer_norm = spec.kind == "layer" and spec.axis < 0 and spec.eps_place == "inside" and spec.weight
        if is_layer_norm and self.opset >= 17 and not spec.rounds_before_weight:
            parameters = [operand(name) for name in ("weight", "bias") if name in named]
            norm = self.op("LayerNormalization", before, *parameters, axis=spec.axis, epsilon=float(spec.eps))
        else:
            norm = self._normalized(spec, before)
            norm = rounded(norm) if spec.rounds_before_weight else norm
            norm = self.op("Mul", norm, operand("weight")) if spec.weight else norm
            norm = self.op("Add", norm, operand("bias")) if spec.bias else norm
        named |= {"before": before, "norm": norm}
        first, *others = evaluate(spec.after, operand, self._functions)
        # A function's outputs are distinct values, and none is an input.
        outputs = [self.op("Identity", cast(y, spec.dtype)) for y in (self._padded(spec, first), *others)]
        return outputs + (
            self.kernel(spec.then, [outputs[0], *inputs[len(spec.own_operands) :]]) if spec.then else []
        )

    def _normalized(self, spec: KernelSpec, x: ir.Value) -> ir.Value:
        channel, rank = spec.axis % self._rank, self._rank
        if spec.kind == "affine":
            return x
        if spec.kind == "response":
            lengths = self.reduce("L2", x, [axis for axis in range(1, rank) if axis != channel])
            divisor = self.op("Add", self.reduce("Mean", lengths, [channel]), float(spec.eps))
            return self.op("Mul", x, self.op("Div", lengths, divisor))
        if spec.kind != "group":
            return self._divided(spec, x, [1] if spec.axis == 1 else list(range(channel, rank)))
        # Every size is spelled out, as an empty tensor leaves a size of -1 open.
        shape, keeps_zeros = self.op("Shape", x), {"allowzero": 1} if self.opset >= 14 else {}
        sizes = self.op("Concat", shape, np.array([spec.groups, spec.channels // spec.groups]), axis=0)
        order = np.array([*range(channel), rank, rank + 1, *range(channel + 1, rank)])
        grouped = self.op("Reshape", x, self.op("Gather", sizes, order), **keeps_zeros)
        grouped = self._divided(spec, grouped, [axis for axis in range(1, rank + 1) if axis != channel])
        return self.op("Reshape", grouped, shape, **keeps_zeros)

    def _divided(self, spec: KernelSpec, x: ir.Value, axes: list[int]) -> ir.Value:
        for _ in range(
            2 * (spec.kind in ("layer", "group"))
        ):  # The second removes the first mean's rounding.
            x = self.op("Sub", x, self.reduce("Mean", x, axes))
        eps = float(spec.eps)
        square = (
            self.reduce("SumSquare", x, axes)
            if spec.kind == "l2"
            else self.reduce("Mean", self.op("Mul", x, x), axes)
        )
        if spec.eps_place == "inside":
            return self.op("Div", x, self.op("Sqrt", self.op("Add", square, eps)))
        root = self.op("Sqrt", square)
        if spec.eps_place == "outside":
            return self.op("Div", x, self.op("Add", root, eps))
        least = eps if spec.eps_place == "floor" else float(np.finfo(np.float32).tiny)
        return self.op("Div", x, self._functions["at_least"](root, least))

    def _along_channels(self, spec: KernelSpec, vector: ir.Value, x: ir.Value) -> ir.Value:
        if spec.axis >= -1:
            return self.op("Reshape", vector, np.array([-1, *[1] * (self._rank - 2) * (spec.axis == 1)]))
        last = np.arange(self._rank + spec.axis, self._rank)
        return self.op("Reshape", vector, self.op("Gather", self.op("Shape", x), last))

    def _padded(self, spec: KernelSpec, y: ir.Value) -> ir.Value:
        if not spec.pads:
            return y
        pads = np.array([*[(0, 0)] * (self._rank - len(spec.pads)), *spec.pads]).T.ravel()
        mode = "constant" if spec.pad_mode == "zeros" else spec.pad_mode
        return (
            self.op("Pad", y, pads, mode=mode)
            if self.opset >= 11
            else self.op("Pad", y, pads=pads.tolist(), mode=mode)
        )

    def _clamp(self, operator: str, attribute: str, x: ir.Value, bound: float) -> ir.Value:
        """Bound `x` on one side.

        Before opset 8 that takes `Clip`, since `Max` and `Min` did not broadcast.
        """
        return self.op(operator, x, bound) if self.opset >= 8 else self.op("Clip", x, **{attribute: bound})
