"""Tell a broken model from an error of ours, when work on it ends in an exception."""

import re
from collections.abc import Iterator
from contextlib import contextmanager

import onnx_ir as ir

from normfuse.errors import NormfuseError
from normfuse.frontends.onnx import files, runtime_inference
from normfuse.frontends.onnx.read_node import LARGEST_SHAPE_TENSOR

_ONLY_UNSUPPORTED = re.compile("is not a registered function/op|Unsupported model IR|official support")


@contextmanager
def blaming_if_invalid(model: ir.Model) -> Iterator[None]:
    """Report an exception as an invalid model only if ONNX Runtime refuses the model too."""
    try:
        yield
    except (ArithmeticError, AssertionError, AttributeError, LookupError, TypeError, ValueError) as error:
        try:
            runtime_inference.resolve(files.to_proto(_without_weights(model)))
        except runtime_inference.Refused as refusal:
            if not _ONLY_UNSUPPORTED.search(cause := str(refusal)):
                raise NormfuseError(
                    f"The model is not valid ONNX (ONNX Runtime says: {cause[:240].rstrip('. ')}), "
                    "so export it again."
                ) from error
        raise


def _without_weights(model: ir.Model) -> ir.Model:
    """A copy that takes its weights as inputs, and so fits in a proto."""
    model = model.clone()
    for name, value in list(model.graph.initializers.items()):
        if (tensor := value.const_value) is not None and tensor.size > LARGEST_SHAPE_TENSOR:
            del model.graph.initializers[name]
            value.const_value, value.dtype, value.shape = None, tensor.dtype, ir.Shape(tensor.shape.numpy())
            if not value.is_graph_input():
                model.graph.inputs.append(value)
    return model
