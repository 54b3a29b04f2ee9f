"""What ONNX tensors are known to hold: constants, and the sizes that shape arithmetic passes around."""

from collections.abc import Callable
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir

from normfuse.errors import NormfuseError
from normfuse.frontends.constants import Constants
from normfuse.frontends.onnx.read_node import (
    DTYPES,
    LARGEST_SHAPE_TENSOR,
    OnnxNode,
    in_training_mode,
    positions,
)
from normfuse.passes.ir.shapes import Size, divide, elements, product

# Deterministic operators that exporters leave in front of weights and shapes.
_COMPUTED = frozenset(
    """Abs Add And BatchNormalization Cast CastLike Ceil Clip Concat ConstantOfShape Div Einsum Equal Exp
    Expand Flatten Floor Gather Gemm Greater Identity InstanceNormalization LayerNormalization Less Log
    LpNormalization MatMul Max Min Mod Mul Neg Not Or Pad Pow Range Reciprocal ReduceL1 ReduceL2 ReduceMax
    ReduceMean ReduceMin ReduceProd ReduceSum ReduceSumSquare Relu Reshape Sigmoid Size Slice Softplus Split
    Sqrt Squeeze Sub Sum Tanh Tile Transpose Unsqueeze Where""".split()  # noqa: SIM905
)
_RESHAPES = ("Identity", "Reshape", "Flatten", "Squeeze", "Unsqueeze")
_SIZE_TYPES = ("int64", "int32", "float32", "float64")


def dequantizes(call: OnnxNode) -> bool:
    """Whether a node dequantizes, by the operator for that or by a plain cast."""
    is_float = call.operator == "Cast" and call.x.dtype in DTYPES and call.x.dtype not in ("bool", "string")
    return "uantizeLinear" in call.operator or (is_float and DTYPES[str(call.x.dtype)].bitwidth <= 8)


def fill(call: OnnxNode, constants: Constants) -> None:
    """Make a node's outputs constants if they are, or else note the sizes that they hold."""
    operator, outputs = call.operator, call.outputs
    inputs = call.inputs[:1] if operator == "CastLike" else call.inputs
    if operator == "Constant":
        if (tensor := constant_tensor(call.node)) is not None:
            constants.define(outputs, lambda: [tensor.numpy()])
    elif operator in _COMPUTED and all(value is None or value.is_constant for value in inputs):
        if not dequantizes(call) and outputs[0].dtype:
            computed = outputs[:1] if operator == "BatchNormalization" else outputs
            constants.define(computed, lambda *arrays: _evaluate(call, arrays), inputs)
    elif operator in _SIZE_RULES and outputs[0].dtype in (*_SIZE_TYPES, "bool"):
        size = elements(outputs[0].shape)
        content = _SIZE_RULES[operator](call) if size is not None and size <= LARGEST_SHAPE_TENSOR else None
        if content is not None:
            _note_sizes(call, np.asarray(content, dtype=object).reshape(outputs[0].shape), constants)  # type: ignore[arg-type]


def constant_tensor(node: ir.Node) -> ir.TensorProtocol | None:
    ((name, attribute),) = node.attributes.items()
    if name == "value":
        return attribute.value
    dtype = np.float32 if "float" in name else np.int64 if "int" in name else None
    return dtype and ir.Tensor(np.array(attribute.value, dtype))


def _evaluate(call: OnnxNode, arrays: tuple[Any, ...]) -> list[Any]:
    output = call.outputs[0]
    if call.operator in _RESHAPES and elements(output.shape) is not None:
        return [arrays[0].reshape(output.shape)]
    if call.operator in ("Cast", "CastLike"):
        return [arrays[0].astype(DTYPES[str(output.dtype)].numpy())]
    if call.operator == "BatchNormalization":
        return [_batch_norm(call, *arrays)]
    from onnx.reference import ReferenceEvaluator  # Slow to import, and most models do without it.

    names = [f"x{index}" if array is not None else "" for index, array in enumerate(arrays)]
    results = [f"y{index}" for index in range(len(call.outputs))]
    node = onnx.helper.make_node(call.operator, names, results)
    node.attribute.extend(map(ir.serde.serialize_attribute, call.node.attributes.values()))
    opsets = [onnx.helper.make_opsetid("", call.opset)]
    function = onnx.helper.make_function("local", "step", list(filter(None, names)), results, [node], opsets)
    try:
        return list(
            ReferenceEvaluator(function).run(None, dict(zip(names, arrays, strict=True)), attributes={})
        )
    except (ValueError, TypeError, RuntimeError, IndexError) as error:
        raise NormfuseError(
            f"The {call.operator} behind the constant {output.name} fails, so check that the model runs."
        ) from error


def _batch_norm(call: OnnxNode, x: np.ndarray, *parameters: np.ndarray) -> np.ndarray:
    """Evaluate a batch norm. ONNX's reference evaluator does not follow the specification before opset 14."""
    in_float64, axes = x.astype(np.float64), (0, *range(2, x.ndim))
    weight, bias, mean, variance = (
        p.astype(np.float64).reshape(p.shape + (1,) * (x.ndim - 1 - p.ndim)) for p in parameters
    )
    if in_training_mode(call):
        mean, variance = in_float64.mean(axes, keepdims=True), in_float64.var(axes, keepdims=True)
    return ((in_float64 - mean) / np.sqrt(variance + call.attribute("epsilon", 1e-5)) * weight + bias).astype(
        x.dtype
    )


def _note_sizes(call: OnnxNode, content: np.ndarray, constants: Constants) -> None:
    (output,) = call.outputs
    if all(isinstance(size, int | float) for size in content.flat):
        constants.define([output], lambda: [content.astype(DTYPES[str(output.dtype)].numpy())])
        return
    call.contents[output] = content
    if content.size == 1 and isinstance(content.item(), Size):
        output.count = content.item()


def _shape(call: OnnxNode) -> Any:
    return call.x.shape and call.x.shape[call.attribute("start", 0) : call.attribute("end")]


def _vector(call: OnnxNode) -> np.ndarray | None:
    content = call.content(0)
    return content if content is not None and content.ndim == 1 else None


def _gather(call: OnnxNode) -> Any:
    content, indices = _vector(call), call.numbers(1)
    if content is None or indices is None or not all(-content.size <= i < content.size for i in indices):
        return None
    return content[indices]


def _slice(call: OnnxNode) -> Any:
    content = _vector(call)
    cut = None if content is None else (call.slices() or {}).get(0)
    return None if content is None or cut is None else content[list(positions(cut, content.size))]


def _concat(call: OnnxNode) -> Any:
    pieces = [call.content(index) for index in range(len(call.inputs))]
    return np.concatenate(pieces) if all(piece is not None and piece.ndim == 1 for piece in pieces) else None  # type: ignore[arg-type]


def _product(call: OnnxNode) -> Any:
    content = _vector(call)
    return None if content is None or None in content.tolist() else product(content)


def _elementwise(function: Callable[..., Any]) -> Callable[[OnnxNode], Any]:
    def rule(call: OnnxNode) -> Any:
        contents = [call.content(index) for index in range(len(call.inputs))]
        if call.outputs[0].is_float or any(content is None for content in contents):
            return None
        return np.frompyfunc(function, len(contents), 1)(*contents)

    return rule


def _exact(a: Any, b: Any) -> bool:
    return isinstance(a, int) and isinstance(b, int)


def _is_size(a: Any) -> bool:
    return isinstance(a, Size) or (isinstance(a, int) and a >= 0)


def _equal(a: Any, b: Any) -> bool | None:
    if _exact(a, b):
        return a == b
    return False if any(isinstance(n, int) and n < 0 and _is_size(m) for n, m in ((a, b), (b, a))) else None


def _divide(a: Any, b: Any) -> Any:
    if not (_is_size(a) and _is_size(b) and b):
        return None
    return a // b if _exact(a, b) else divide(a, b)


def _same_numbers(call: OnnxNode) -> Any:
    keeps = call.x.dtype in _SIZE_TYPES and call.outputs[0].dtype in _SIZE_TYPES
    return call.content(0) if keeps else None


_SIZE_RULES: dict[str, Callable[[OnnxNode], Any]] = {
    **dict.fromkeys((*_RESHAPES, "Cast", "CastLike"), _same_numbers),
    "Shape": _shape,
    "Size": lambda call: None if call.x.shape is None else product(call.x.shape),
    "Gather": _gather,
    "Slice": _slice,
    "Concat": _concat,
    "ReduceProd": _product,
    "Add": _elementwise(lambda a, b: a + b if _exact(a, b) else None),
    "Sub": _elementwise(lambda a, b: a - b if _exact(a, b) else None),
    "Mul": _elementwise(lambda a, b: a * b if _exact(a, b) or (_is_size(a) and _is_size(b)) else None),
    "Div": _elementwise(_divide),
    "Equal": _elementwise(_equal),
    "Where": _elementwise(lambda condition, a, b: None if condition is None else a if condition else b),
}
