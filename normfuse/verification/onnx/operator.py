"""One ONNX node as a model of its own, run in the nearest type that there is an operator for."""

import hashlib
from collections.abc import Callable, Hashable, Sequence
from contextlib import suppress
from functools import partial
from itertools import count
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir
from onnx.reference import ReferenceEvaluator

from normfuse.formats.onnx_node import DOMAIN
from normfuse.frontends.onnx.files import to_proto
from normfuse.verification.arrays import FLOATS, converted, is_float
from normfuse.verification.onnx.session import Kernels, Session
from normfuse.verification.running.dataflow import CannotRun, Unsupported

# ONNX Runtime has these in float32 at most. Their `onnx.reference` forms loop in Python, and its grouped
# ConvTranspose reads the wrong bias and image.
FLOAT32_ONLY = frozenset(
    {
        "Conv",
        "ConvTranspose",
        "AveragePool",
        "LpPool",
        "Resize",
        "Upsample",
        "GridSample",
        "LSTM",
        "GRU",
        "RNN",
    }
)
# ONNX Runtime lacks these in float64, and `onnx.reference` follows their specification at every opset.
_FROM_REFERENCE = frozenset({"InstanceNormalization", "GlobalAveragePool"})
RANDOM = frozenset(
    {"RandomNormal", "RandomNormalLike", "RandomUniform", "RandomUniformLike", "Bernoulli", "Multinomial"}
)
_PLAIN_ATTRIBUTES = (int, float, str, bytes)
_WORTH_THREADS = 1 << 22
"""A node whose operands have at least this many elements gets a thread for each core."""

Evaluate = Callable[[dict[str, Any]], Sequence[Any]]


class Operators:
    """The cache of one model's single-node sessions.

    Weights are fed, so nodes of one form share a session.
    """

    def __init__(self, model: ir.Model, library: Path | None) -> None:
        self.model = model
        self.kernels = Kernels(model, shipped=library)
        self.seeds = count(1)  # To ONNX Runtime's generator, 0 and 1 are the same seed.
        self.sessions: dict[Hashable, Evaluate | CannotRun] = {}


class Operator:
    def __init__(self, node: ir.Node, captured: Sequence[ir.Value], shared: Operators) -> None:
        """Wrap a node. `captured` are the outer values that its subgraphs read, passed after its operands."""
        self._node, self._shared = node, shared
        own = [(f"normfuse:in{i}", value) for i, value in enumerate(node.inputs) if value is not None]
        self._operands = dict([*own, *((str(value.name), value) for value in captured)])
        # The n-th random operator of any model draws the same numbers, so that two models can be compared.
        self._seed = next(shared.seeds) if node.op_type in RANDOM else None
        self.settings = self._settings()

    def __call__(self, operands: list[Any], in_float64: bool) -> Sequence[Any]:
        return self._run_in_float64(operands) if in_float64 else self._run_as_written(operands)

    def _run_as_written(self, operands: list[Any]) -> Sequence[Any]:
        try:
            return self._run(operands)
        except CannotRun as failure:
            dtype = next((operand.dtype for operand in operands if is_float(operand)), None)
            if dtype is None or dtype == np.float32 or self._node.domain == DOMAIN:
                raise
            # The runtime widens a float16 operator that it lacks, but not one that loads and then fails.
            if dtype == np.float16 and not isinstance(failure, Unsupported):
                raise
        if dtype == np.float64 and self._node.op_type not in FLOAT32_ONLY:
            return self._run(operands, reference=True)
        if dtype == np.float64 and self._is_conv_with_bias(operands):
            return self._run_in_float64(operands)
        return _cast(self._run(_cast(operands, np.float32)), dtype)

    def _run_in_float64(self, operands: list[Any]) -> Sequence[Any]:
        node = self._node
        if node.op_type == "Cast" and is_float(operands[0]) and _dtype(node.attributes["to"].value) in FLOATS:
            return operands
        if node.op_type == "MeanVarianceNormalization" and self._shared.model.opset_imports[""] >= 9:
            return [_mean_variance(operands[0], node.attributes.get_ints("axes") or (0, 2, 3))]
        if self._is_conv_with_bias(operands):
            # The sum runs in float32, where a bias in it would round every term at the bias's size.
            *terms, bias = operands
            (total,) = self._run(_cast([*terms, np.zeros_like(bias)], np.float32))
            return [total + bias.reshape(-1, *[1] * (total.ndim - 2))]
        if node.domain != DOMAIN:
            with suppress(CannotRun):
                return _cast(self._run(operands, reference=node.op_type in _FROM_REFERENCE), np.float64)
            with suppress(CannotRun):
                return _cast(self._run(_cast(operands, np.float32)), np.float64)
        written = [
            operand.astype(value.dtype.numpy()) if is_float(operand) and value.dtype else operand
            for operand, value in zip(operands, self._operands.values(), strict=True)
        ]
        return _cast(self._run_as_written(written), np.float64)

    def _run(self, operands: list[Any], reference: bool = False) -> Sequence[Any]:
        types = tuple(map(_type_of, operands, self._operands.values()))
        ports = (*types, *(value.type for value in self._node.outputs))
        reference |= any(each is not None and each.dtype and _is_not_in_numpy(each.dtype) for each in ports)
        is_large = sum(getattr(operand, "size", 0) for operand in operands) >= _WORTH_THREADS
        key = (self.settings, str(types), reference, is_large)
        sessions = self._shared.sessions if self._seed is None else {}
        if key not in sessions:
            try:
                sessions[key] = self._load(self._alone(types), reference, is_large)
            except CannotRun as failure:
                sessions[key] = type(failure)(*failure.args)  # Its traceback would keep every session alive.
        evaluate = sessions[key]
        if isinstance(evaluate, CannotRun):
            raise type(evaluate)(*evaluate.args)
        return evaluate(dict(zip(self._operands, operands, strict=True)))

    def _load(self, model: onnx.ModelProto, reference: bool, is_large: bool) -> Evaluate:
        if not reference:
            kernels = self._shared.kernels if self._node.domain == DOMAIN or self._has_body() else None
            if kernels and kernels.on_gpu:
                return partial(kernels.run_alone, model.SerializeToString())
            return Session(model.SerializeToString(), kernels, threads=0 if is_large else 1).run

        def evaluate(feeds: dict[str, Any]) -> Sequence[Any]:
            try:
                return [np.asarray(result) for result in ReferenceEvaluator(model).run(None, feeds)]
            except Exception as error:
                raise Unsupported(f"nothing runs {self._node.op_type} in float64") from error

        return evaluate

    def _alone(self, types: Sequence[ir.TypeProtocol | None]) -> onnx.ModelProto:
        node, model = self._node, self._shared.model
        inputs = {
            name: ir.Value(name=name, type=type_) for name, type_ in zip(self._operands, types, strict=True)
        }
        outputs = [ir.Value(name=f"normfuse:out{i}" if v.name else "") for i, v in enumerate(node.outputs)]
        operands = [inputs.get(f"normfuse:in{i}") for i in range(len(node.inputs))]
        attributes = dict(node.attributes)
        if node.op_type == "GroupNormalization" and model.opset_imports[""] >= 21 and _is_double(types[0]):
            # By default its statistics are float32 whatever the operands are.
            attributes["stash_type"] = ir.AttrInt64("stash_type", ir.DataType.DOUBLE)
        if self._seed is not None:
            attributes.setdefault("seed", ir.AttrFloat32("seed", self._seed))
        copy = ir.Node(node.domain, node.op_type, operands, attributes.values(), outputs=outputs)
        graph = ir.Graph(
            list(inputs.values()),
            [value for value in outputs if value.name],
            nodes=[copy],
            opset_imports=dict(model.opset_imports),
            name="node",
        )
        return to_proto(ir.Model(graph, ir_version=max(model.ir_version, 4)))

    def _is_conv_with_bias(self, operands: list[Any]) -> bool:
        return (
            self._node.op_type in ("Conv", "ConvTranspose") and not self._node.domain and len(operands) == 3
        )

    def _has_body(self) -> bool:
        return any(isinstance(attribute.value, ir.Graph) for attribute in self._node.attributes.values())

    def _settings(self) -> Hashable:
        node = self._node
        attributes = {name: attribute.value for name, attribute in sorted(node.attributes.items())}
        items = (item for v in attributes.values() for item in (v if isinstance(v, list | tuple) else [v]))
        if not all(isinstance(item, _PLAIN_ATTRIBUTES) for item in items):
            untyped = self._alone([None] * len(self._operands))
            return hashlib.sha256(untyped.graph.SerializeToString(deterministic=True)).digest()
        present = tuple(
            bool(value is not None and value.name) for value in (*node.inputs, None, *node.outputs)
        )
        version = self._shared.model.opset_imports.get(node.domain, 0)
        with suppress(onnx.defs.SchemaError):
            version = onnx.defs.get_schema(node.op_type, version, node.domain).since_version
        return node.domain, node.op_type, version, present, repr(attributes)


def _mean_variance(x: np.ndarray, axes: Sequence[int]) -> np.ndarray:
    """MeanVarianceNormalization as the specification has it. ONNX Runtime leaves out the epsilon."""
    return (x - x.mean(tuple(axes), keepdims=True)) / (x.std(tuple(axes), keepdims=True) + 1e-9)


def _type_of(operand: Any, value: ir.Value) -> ir.TypeProtocol | None:
    if isinstance(operand, np.ndarray) and not isinstance(value.type, ir.OptionalType):
        return ir.TensorType(ir.DataType.from_numpy(operand.dtype))
    if isinstance(operand, list) and operand and isinstance(operand[0], np.ndarray):
        return ir.SequenceType(ir.TensorType(ir.DataType.from_numpy(operand[0].dtype)))
    return value.type


def _is_not_in_numpy(dtype: ir.DataType) -> bool:
    """True for the float8 and sub-byte types, whose arrays ONNX Runtime does not take from Python."""
    return dtype.name.startswith(("FLOAT8", "FLOAT4", "INT4", "UINT4", "INT2", "UINT2"))


def _is_double(type_: ir.TypeProtocol | None) -> bool:
    return type_ is not None and type_.dtype is ir.DataType.DOUBLE


def _dtype(code: int) -> np.dtype:
    return ir.DataType(code).numpy()


def _cast(values: Sequence[Any], dtype: Any) -> list[Any]:
    return [converted(value, np.dtype(dtype)) for value in values]
