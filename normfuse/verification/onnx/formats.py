"""The low-precision number formats that an ONNX model computes with."""

import re
from collections.abc import Iterator

import onnx_ir as ir

_QUANTIZED = re.compile("[Qq]uantize|^QLinear|Integer|^QGemm|^QAttention|^QEmbed")
_FOUR_BITS = re.compile("NBits|Bnb4|FpQ4")


def read_formats(model: ir.Model) -> frozenset[str]:
    return frozenset(name for node in live_nodes(model) for name in _formats(node))


def live_nodes(model: ir.Model) -> set[ir.Node]:
    """The nodes whose values reach an output, other than through their shapes."""
    live: set[ir.Node] = set()
    pending: list[ir.Value | None] = list(model.graph.outputs)
    while pending:
        node = None if (value := pending.pop()) is None else value.producer()
        if node is None or node in live or node.op_type in ("Shape", "Size"):
            continue
        live.add(node)
        pending.extend(node.inputs)
        for attribute in node.attributes.values():
            if isinstance(attribute.value, ir.Graph):
                pending.extend(attribute.value.outputs)
        if (function := model.functions.get(node.op_identifier())) is not None:
            pending.extend(function.outputs)
    return live


def _formats(node: ir.Node) -> Iterator[str]:
    types = {value.dtype.name for value in node.inputs if value is not None and value.dtype is not None}
    if node.op_type == "Cast" and (target := node.attributes.get("to")) and isinstance(target.value, int):
        types.add(ir.DataType(target.value).name)
    yield from (name.lower() for name in types & {"FLOAT16", "BFLOAT16"})
    if any(name.startswith("FLOAT8") for name in types):
        yield "float8"
    elif _FOUR_BITS.search(node.op_type) or types & {"INT4", "UINT4"}:
        yield "int8" if node.attributes.get_int("bits") == 8 else "int4"
    elif _QUANTIZED.search(node.op_type):
        yield "int8"
