"""Read a flat functional ATen graph as a graph for the passes."""

import operator
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import fx

from normfuse import torch_internals
from normfuse.frontends.constants import Constants
from normfuse.frontends.lifted import Lifted, better_of
from normfuse.frontends.torch.read_node import AtenNode
from normfuse.frontends.torch.read_norms import lift_norm
from normfuse.frontends.torch.read_opaque import OPAQUE, holds_layers
from normfuse.frontends.torch.read_ops import LIFTINGS, call_inputs
from normfuse.passes.ir import ops
from normfuse.passes.ir.graph import Graph, Node, Value
from normfuse.passes.ir.shapes import Dim, Size, product
from normfuse.passes.remarks import Reason


def read(module: fx.GraphModule, prefix: str = "") -> Graph:
    """Read a graph into the IR.

    `prefix` is the name, in the user's model, of the module that it came from.
    """
    constants = Constants(_to_numpy)
    values: dict[fx.Node, Value] = {}
    nodes: list[Node] = []
    for origin in module.graph.nodes:
        if origin.op == "output" or origin in values:
            continue
        values[origin] = _value(origin.name, origin.meta.get("val"), origin)
        if origin.op == "get_attr" and isinstance(
            tensor := operator.attrgetter(origin.target)(module), torch.Tensor
        ):
            values[origin] = _value(str(origin.target), tensor, origin)  # New weights are named after it.
            constants.define([values[origin]], partial(_detached, tensor))
        elif origin.op not in ("placeholder", "get_attr"):
            call = AtenNode(origin, values, _outputs(origin, values))
            _define_if_constant(call, constants)
            lifted = _lift(call)
            outputs = lifted.outputs or tuple(call.outputs)
            name, position = _layer_name(origin, prefix), len(nodes)
            nodes.append(
                Node(lifted.op, lifted.inputs, outputs, name, position, origin, operator=call.operator)
            )
    inputs = (values[origin] for origin in module.graph.find_nodes(op="placeholder"))
    return Graph(
        nodes, (values[origin] for origin in module.graph.output_node().all_input_nodes), inputs, values
    )


def _outputs(origin: fx.Node, values: dict[fx.Node, Value]) -> list[Value]:
    """The values that a node gives: its own, or one for each item of its tuple.

    An unread item has no fx node.
    """
    results = origin.meta.get("val")
    takers = {user.args[1]: user for user in origin.users if user.target is operator.getitem}
    if not isinstance(results, list | tuple) or len(takers) < len(origin.users) or not takers:
        return [values[origin]]
    takers = {index % len(results): user for index, user in takers.items()}  # type: ignore[operator]
    outputs = [
        _value(user.name if (user := takers.get(i)) else origin.name, r, user) for i, r in enumerate(results)
    ]
    values.update((value.origin, value) for value in outputs if value.origin)
    return outputs


def _value(name: str, example: Any, origin: fx.Node | None) -> Value:
    if isinstance(example, torch.Tensor) and example.layout == torch.strided and not example.is_nested:
        return Value(
            name, str(example.dtype).removeprefix("torch."), tuple(map(_dim, example.shape)), origin=origin
        )
    if isinstance(example, torch.SymInt | int):
        return Value(name, "int64", (), count=_dim(example), origin=origin)
    return (
        Value(name, "float64", (), origin=origin)
        if isinstance(example, torch.SymFloat | float)
        else Value(name, None, None, origin=origin)
    )


def _dim(size: Any) -> Dim:
    return size if isinstance(size, int) else _size(size.node.expr)


def _size(expression: Any) -> Dim:
    if expression.is_Integer:
        return int(expression)
    if expression.is_Mul and all(not factor.is_number or factor.is_Integer for factor in expression.args):
        return product(map(_size, expression.args))
    if expression.is_Pow and expression.exp.is_Integer and expression.exp > 0:
        return product([_size(expression.base)] * int(expression.exp))
    factored = expression.factor() if expression.is_Add else expression
    return _size(factored) if factored.is_Mul and factored != expression else Size((str(expression),))


def _detached(tensor: torch.Tensor) -> list[torch.Tensor]:
    return [tensor.detach()]


def _to_numpy(tensor: torch.Tensor) -> np.ndarray:
    return (tensor.float() if tensor.dtype == torch.bfloat16 else tensor).cpu().numpy()


def _dequantizes(call: AtenNode) -> bool:
    """True if a node quantizes or dequantizes, or computes floats from int8 or float8 operands."""
    dtypes = (str(value.dtype) for value in call_inputs(call))
    widens = call.y.is_float and any(
        name in ("int8", "uint8") or name.startswith("float8") for name in dtypes
    )
    return widens or "quantize" in call.operator


def _define_if_constant(call: AtenNode, constants: Constants) -> None:
    origin, inputs = call.node, call_inputs(call)
    if not call.operator.startswith("aten::") or "empty" in call.operator or _dequantizes(call):
        return
    if origin.is_impure() or torch.Tag.nondeterministic_seeded in origin.target.tags:  # type: ignore[union-attr]
        return
    tensors = all(value.shape is not None and value.count is None for value in call.outputs)
    if not tensors or isinstance(origin.meta.get("val"), torch.SymFloat | float):
        return
    if not all(value.is_constant for value in inputs):
        return
    sources, target, arguments = origin.all_input_nodes, origin.target, (origin.args, origin.kwargs)

    def compute(*given: torch.Tensor) -> list[Any]:
        args, kwargs = fx.map_arg(arguments, dict(zip(sources, given, strict=True)).__getitem__)
        with torch.no_grad():
            return torch_internals.pytree.tree_leaves(target(*args, **kwargs))  # type: ignore[operator]

    constants.define(call.outputs, compute, inputs)


def _lift(call: AtenNode) -> Lifted:
    known = all(value.shape is not None for value in (*call_inputs(call), call.y))
    found: ops.Op | Lifted | None = None
    if _dequantizes(call):
        found = (known and _scaled_integers(call)) or ops.Opaque(Reason.QUANTIZED)
    elif known and call.operator and call.node.all_input_nodes:
        opaque = partial(OPAQUE.get(call.operator, lambda _: None), call)
        found = better_of(LIFTINGS.get(call.operator, lift_norm)(call), opaque)
    elif isinstance(call.node.target, torch_internals.HigherOrderOperator):
        found = ops.Body(hides_layers=holds_layers(call.node))
    return found if isinstance(found, Lifted) else Lifted(found or ops.Opaque(), call_inputs(call))


def _scaled_integers(call: AtenNode) -> ops.Op | Lifted | None:
    if call.operator == "quantized_decomposed::dequantize_per_channel":
        return ops.Dequantize(call.axis("axis"))
    factors = tuple(sorted(call_inputs(call), key=lambda value: value.is_float))
    if call.operator == "aten::mul" and len(factors) == 2:
        return Lifted(ops.Dequantize(len(call.y.dims) - 1), factors)
    return None


def _layer_name(origin: fx.Node, prefix: str) -> str:
    """The innermost module that made the call, or else the node's own name."""
    paths = [path for path, _ in origin.meta.get("nn_module_stack", {}).values()]
    return ".".join(filter(None, (prefix, paths[-1] if paths else ""))) or origin.name
