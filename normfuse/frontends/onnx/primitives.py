"""Writing norm operators as the fewest primitive ones, for a runtime or an opset that lacks them."""

from collections.abc import Callable, Mapping
from itertools import count

import numpy as np
import onnx_ir as ir

from normfuse.errors import NormfuseError
from normfuse.frontends.onnx.builder import NodeBuilder
from normfuse.frontends.onnx.editing import all_values
from normfuse.frontends.onnx.read import layer_name
from normfuse.frontends.onnx.read_node import DTYPES
from normfuse.passes.ir.graph import Value

FIRST_OPSETS = {
    "InstanceNormalization": 1,
    "LayerNormalization": 17,
    "GroupNormalization": 18,
    "RMSNormalization": 23,
    "SimplifiedLayerNormalization": 1,
}
"""The operators that can be spelled out, each with the first opset in which a runtime has it."""
_NEGATIVE_AXES_SINCE = 11


def spell_out(model: ir.Model, nodes: list[ir.Node], values: Mapping[str, Value]) -> None:
    """Replace the norms in `nodes` by primitive operators.

    `values` has each value's type and shape by name.
    """
    taken, numbers = {value.name for value in all_values(model)}, count()

    def namer(stem: str | None) -> Callable[[int], str]:
        return lambda _: next(name for number in numbers if (name := f"{stem}.{number}") not in taken)

    for node in nodes:
        builder = NodeBuilder(model.opset_imports[""], namer(node.outputs[0].name))
        results = _spelled_out(builder, node, values)
        used = [(old, new) for old, new in zip(node.outputs, results, strict=False) if old.name]
        for index, step in enumerate(builder.nodes):
            step.name = node.name and f"{node.name}/{step.op_type}_{index}"
            step.metadata_props.update(node.metadata_props)
        assert node.graph is not None
        ir.convenience.replace_nodes_and_values(
            node.graph, node, [node], builder.nodes, *zip(*used, strict=True)
        )


def _spelled_out(build: NodeBuilder, node: ir.Node, values: Mapping[str, Value]) -> list[ir.Value]:
    """Build one norm's outputs from primitive operators.

    Float16 and bfloat16 are normalized in float32, where squares cannot overflow and epsilon is not lost.
    """
    x, weight, bias = (*node.inputs, None)[:3]
    assert x is not None and weight is not None
    known, result = values[str(x.name)], values[str(node.outputs[0].name)]
    axes = _axes(node, known, build.opset)
    if known.dtype is None or result.dtype is None or axes is None:
        raise NormfuseError(
            f"{layer_name(node)} cannot be written as primitive operators, because the type or rank of its "
            "input is unknown, so declare those of the model's inputs."
        )
    precise = "float64" if known.dtype == "float64" else "float32"

    def cast(value: ir.Value, dtype: str | None, wanted: str | None) -> ir.Value:
        return value if dtype == wanted else build.op("Cast", value, to=int(DTYPES[str(wanted)]))

    y, statistics = cast(x, known.dtype, precise), []
    is_grouped = node.op_type == "GroupNormalization"
    if is_grouped:
        y = build.op("Reshape", y, np.array([0, node.attributes.get_int("num_groups"), -1]))
    if node.op_type not in ("RMSNormalization", "SimplifiedLayerNormalization"):
        statistics.append(build.reduce("Mean", y, axes))
        y = build.op("Sub", y, statistics[0])
    # An attribute is a float32, and so is its default, which shows in a float64 model.
    epsilon = np.array(np.float32(node.attributes.get_float("epsilon", 1e-5)), precise)
    root = build.op("Sqrt", build.op("Add", build.reduce("Mean", build.op("Mul", y, y), axes), epsilon))
    if any(value.name for value in node.outputs[1 + len(statistics) :]):
        statistics.append(build.op("Reciprocal", root))
    y = build.op("Div", y, root)

    # Before opset 21 a group norm has a weight for each group, and from then on one for each channel.
    by_group = is_grouped and build.opset < 21
    if is_grouped and not by_group:
        y = build.op("Reshape", y, build.op("Shape", x))
    y = cast(y, precise, result.dtype)
    for operator, parameter in (("Mul", weight), ("Add", bias)):
        if parameter is not None and (is_grouped or node.op_type == "InstanceNormalization"):
            spatial = 1 if by_group else len(known.dims) - 2
            parameter = build.op("Reshape", parameter, np.array([-1, *[1] * spatial]))
        y = y if parameter is None else build.op(operator, y, parameter)
    y = build.op("Reshape", y, build.op("Shape", x)) if by_group else y
    kinds = (values[str(value.name)].dtype if value.name else precise for value in node.outputs[1:])
    return [
        y,
        *(cast(value, precise, dtype or precise) for value, dtype in zip(statistics, kinds, strict=False)),
    ]


def _axes(node: ir.Node, x: Value, opset: int) -> list[int] | None:
    """The axes that a norm takes its statistics over, or None if they depend on an unknown rank."""
    if node.op_type == "GroupNormalization":
        return x.shape and [2]  # type: ignore[return-value]
    first = 2 if node.op_type == "InstanceNormalization" else node.attributes.get_int("axis", -1)
    if x.shape is not None:
        return list(range(len(x.shape)))[first:]
    return list(range(first, 0)) if first < 0 and opset >= _NEGATIVE_AXES_SINCE else None
