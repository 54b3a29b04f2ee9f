"""ONNX Runtime's `quantize_dynamic`, for `onnx_ir` models."""

import logging
import math
import tempfile
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import onnx_ir as ir
from onnxruntime.quantization import quantize_dynamic

from normfuse.frontends.onnx import files
from normfuse.frontends.onnx.editing import FreeNames
from normfuse.frontends.onnx.tensors import all_tensors
from normfuse.frontends.onnx.validation import MAX_FILE_BYTES
from normfuse.support import threads

_WEIGHT_POSITIONS = {"MatMul": 1, "Gemm": 1, "Conv": 1, "Attention": 1, "LSTM": 1, "Gather": 0}


class QuantizerFailed(Exception):
    """The quantizer refused a model."""


@dataclass(frozen=True)
class QuantizedLayer:
    """A node whose weight the quantizer takes."""

    name: str
    """The name that the quantizer knows the node by, as in `nodes_to_exclude`."""
    operator: str
    x: str | None
    """The name of its float input. An embedding has none."""
    y: str
    weights: int
    is_head: bool
    """True if its result is an output of the model, at most with a bias added."""

    @property
    def is_matrix_product(self) -> bool:
        return self.operator in ("MatMul", "Gemm")

    @property
    def work(self) -> float:
        """The cost of leaving the layer in float.

        It is low for lookups and convolutions, which get no slower.
        """
        return max(self.weights, 1) / (16 if self.operator in ("Gather", "Conv") else 1)


def layers_of(model: ir.Model) -> list[QuantizedLayer]:
    """The quantizable layers of the main graph, in order. A node without a unique name is given one."""
    names, taken, found = FreeNames(), {node.name for node in model.graph}, dict[str, QuantizedLayer]()
    for node in model.graph:
        position = _WEIGHT_POSITIONS.get(node.op_type)
        weight = None if position is None else node.inputs[position]
        if weight is None or weight.const_value is None or not weight.is_initializer():
            continue
        if weight.const_value.dtype != ir.DataType.FLOAT:
            continue
        if not node.name or node.name in found:
            node.name = names.take(str(node.outputs[0].name), taken)
        # The quantizer first makes a MatMul of each Gemm, under a new name.
        name = f"{node.name}_MatMul" if node.op_type == "Gemm" else node.name
        x = node.inputs[0].name if position and node.inputs[0] else None
        y = next(value.name for value in node.outputs if value.name)
        found[node.name] = QuantizedLayer(
            name, node.op_type, x, y, math.prod(weight.const_value.shape.numpy()), _is_head(node)
        )
    return list(found.values())


def _is_head(node: ir.Node) -> bool:
    biased = (each.outputs[0] for each in node.successors() if each.op_type == "Add")
    return any(value.is_graph_output() for value in (*node.outputs, *biased))


class Quantizer:
    """Writes a float model to disk once, and quantizes it any number of times."""

    def __init__(self, model: ir.Model, *, per_channel: bool) -> None:
        self.model, self.layers, self._per_channel = model, layers_of(model), per_channel
        self._is_large = sum(tensor.nbytes for tensor in all_tensors(model)) > MAX_FILE_BYTES // 2
        self._folder = tempfile.TemporaryDirectory(prefix="normfuse-", ignore_cleanup_errors=True)
        self.path = Path(self._folder.name, "model.onnx")
        files.write_with_data(model, self.path, "data")

    def __enter__(self) -> "Quantizer":
        return self

    def __exit__(self, *_: object) -> None:
        self._folder.cleanup()

    def quantized(self, excluded: Collection[str] = ()) -> ir.Model:
        """The model in int8, but for the layers of these names. It holds all its weights in memory."""
        with tempfile.TemporaryDirectory(dir=self._folder.name) as folder:
            path = Path(folder, "int8.onnx")
            try:
                with threads.silenced(), _root_logger_untouched():
                    quantize_dynamic(
                        self.path,
                        path,
                        per_channel=self._per_channel,
                        nodes_to_exclude=list(excluded),
                        use_external_data_format=self._is_large,
                    )
            except (OSError, MemoryError):
                raise
            except Exception as error:  # It raises many kinds, and has none of its own.
                raise QuantizerFailed(" ".join(str(error).split())[:240].rstrip(". ")) from error
            model = files.load(path)
            return files.load(files.to_proto(model)) if self._is_large else model


@contextmanager
def _root_logger_untouched() -> Iterator[None]:
    """Keep the quantizer's logging from installing a permanent handler on the root logger."""
    root, handler = logging.getLogger(), logging.NullHandler()
    root.addHandler(handler)
    try:
        yield
    finally:
        root.removeHandler(handler)
