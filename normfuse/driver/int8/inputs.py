"""Running variants of an ONNX model on the user's inputs."""

import math
from collections.abc import Iterable, Iterator, Sequence
from itertools import islice
from typing import Any

import numpy as np
import onnx_ir as ir

from normfuse.driver.calibration import without_held_out
from normfuse.driver.int8.quantizer import QuantizedLayer
from normfuse.verification import Gates, Verdict, hold_to_budget
from normfuse.verification.arrays import Arrays
from normfuse.verification.inputs.samples import each_example
from normfuse.verification.inputs.signature import Inputs
from normfuse.verification.onnx.runner import OnnxRunner

_MOST_INPUTS = 16
"""The most inputs that the search uses, since it holds their outputs. The final check streams all inputs."""
_LARGE_OUTPUT = 64


class ExpectedOutputs:
    """A set of inputs with the original model's outputs, to measure variants of the model against."""

    def __init__(self, original: ir.Model, inputs: Sequence[Inputs]) -> None:
        self.inputs, self._expected = inputs, list(run(original, inputs))

    def verdict(self, model: ir.Model, gates: Gates) -> Verdict:
        return hold_to_budget(self._expected, run(model, self.inputs), gates, "int8")

    def typical_error(self, model: ir.Model) -> float:
        """The root mean square of the model's error over the inputs, which is less noisy than the maximum."""
        found = run(model, self.inputs)
        # An output of a few numbers has a spread only over all inputs.
        if any(array.size < _LARGE_OUTPUT for array in self._expected[0].values()):
            return worst_error(hold_to_budget(self._expected, found))
        pairs = zip(self._expected, found, strict=True)
        return math.sqrt(np.mean([worst_error(hold_to_budget([a], [b])) ** 2 for a, b in pairs]))


def worst_error(verdict: Verdict) -> float:
    errors = (output.relative_error for output in verdict.outputs)
    return max((error for error in errors if not math.isnan(error)), default=0.0)


def given_inputs(original: ir.Model, example: Any, samples: Any) -> Iterator[Inputs]:
    runner = OnnxRunner(original)
    return (runner.accept(part) for _, each in each_example(example, samples) for part in runner.split(each))


def split_for_search(original: ir.Model, example: Any, samples: Any) -> tuple[list[Inputs], list[Inputs]]:
    """Sample the given inputs evenly, and split them into a set to search on and a set to report on."""
    stride = math.ceil(sum(1 for _ in given_inputs(original, example, samples)) / _MOST_INPUTS)
    inputs = list(islice(given_inputs(original, example, samples), 0, None, stride))
    count = max(len(without_held_out(inputs)), 1)
    return inputs[:count], inputs[count:]


def run(model: ir.Model, inputs: Iterable[Inputs]) -> Iterator[Arrays]:
    with OnnxRunner(model).loaded() as call:
        yield from map(call, inputs)


def input_peaks(model: ir.Model, layers: Sequence[QuantizedLayer], inputs: Sequence[Inputs]) -> Arrays:
    """The largest magnitude in each channel of each matrix product's input, by the input's name."""
    names = [layer.x for layer in layers if layer.x and layer.is_matrix_product]
    peaks: Arrays = {}
    for values in run(_showing(model, names), inputs) if names else ():
        for name, array in values.items():
            peak = np.abs(array).max(axis=tuple(range(array.ndim - 1)), initial=0)
            peaks[name] = np.maximum(peaks[name], peak) if name in peaks else peak
    return peaks


def layer_noise(
    model: ir.Model, quantized: ir.Model, layers: Sequence[QuantizedLayer], inputs: Inputs
) -> dict[QuantizedLayer, float]:
    """The relative error that each layer makes by itself. Its rows count alike, however large they are."""
    isolated = _showing(quantized, [layer.y for layer in layers])
    sources = {layer.x for layer in layers} - {value.name for value in isolated.graph.inputs}
    fed: dict[str, ir.Value] = {}
    for node in isolated.graph:
        if node.op_type == "DynamicQuantizeLinear" and (x := node.inputs[0]) and x.name in sources:
            exact = ir.Value(name=f"{x.name}.exact", type=ir.TensorType(ir.DataType.FLOAT))
            node.replace_input_with(0, fed.setdefault(str(x.name), exact))
    isolated.graph.inputs.extend(fed.values())
    (expected,) = run(_showing(model, [*fed, *(layer.y for layer in layers)]), [inputs])
    (found,) = run(isolated, [{**inputs, **{str(value.name): expected[name] for name, value in fed.items()}}])
    return {
        layer: _row_error(expected[layer.y], found[layer.y]) if layer.y in found else 0.0 for layer in layers
    }


def _row_error(expected: np.ndarray, found: np.ndarray) -> float:
    with np.errstate(all="ignore"):
        ratios = np.square(found - expected).sum(axis=-1) / np.square(expected).sum(axis=-1)
    finite = np.extract(np.isfinite(ratios), ratios)
    return math.sqrt(finite.mean()) if finite.size else 0.0


def _showing(model: ir.Model, names: Iterable[str]) -> ir.Model:
    """A copy whose outputs are the computed values of these names."""
    copy, wanted = model.clone(), set(names)
    copy.graph.outputs.clear()
    copy.graph.outputs.extend(value for node in copy.graph for value in node.outputs if value.name in wanted)
    return copy
