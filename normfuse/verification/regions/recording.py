"""One run of a graph, with each value sorted as an activation, a fixed value or a constant."""

from collections.abc import Hashable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from normfuse.verification.arrays import HALF_TYPES, digest, for_arithmetic, is_float, is_matrix, sampled
from normfuse.verification.inputs.variations import is_two_valued
from normfuse.verification.regions.model import ProbeInput
from normfuse.verification.running.dataflow import Dataflow, Step, Values
from normfuse.verification.running.operators import CASTS, LAYOUT_CHANGES, ORDERINGS, TESTS_OF_FINITENESS

_SAMPLE_SIZE = 128
_READ_SHAPES = frozenset({"shape", "size", "sym_size", "sym_numel", "sym_stride"})
_CONDITIONS = (
    TESTS_OF_FINITENESS - {"nan_to_num"}
    | ORDERINGS
    | {"and", "eq", "equal", "logical_not", "ne", "not", "or"}
)
_NEVER_NEGATIVE = frozenset(
    {"_softmax", "abs", "exp", "hardsigmoid", "linalg_vector_norm", "pow", "reducel1", "reducel2", "relu"}
    | {"reducesumsquare", "relu6", "rsqrt", "sigmoid", "softmax", "softplus", "sqrt", "square", "std", "var"}
)
_CLAMPS = frozenset(
    {"clamp", "clamp_min", "clip", "dequantizelinear", "fusedconv", "fusedgemm", "hardtanh", "max", "maximum"}
)
_KEEP_SIGN = LAYOUT_CHANGES.union(
    CASTS,
    {"add", "div", "dropout", "gather", "min", "mul", "pad", "reciprocal", "tanh"},
    {"amax", "mean", "reducemax", "reducemean", "reducesum", "sum"},
    {"adaptive_avg_pool2d", "averagepool", "avg_pool2d", "globalaveragepool"},
    {"globalmaxpool", "max_pool2d", "maxpool"},
)


@dataclass(frozen=True)
class Activation:
    """A value computed from the input data. A tuple or a condition has no `slot`, and takes no probe."""

    slot: ProbeInput | None = None
    sample: np.ndarray | None = None


class Recording:
    def __init__(self, flow: Dataflow, feeds: Values) -> None:
        self.flow = flow
        self.activations: dict[str, Activation] = {}
        self.fixed: dict[str, Any] = {}
        """Shapes, indices and masks: they follow from the inputs, but cannot take just any value."""
        self.data_dependent: set[str] = set()
        """The fixed values that follow from the inputs' contents, not only from their shapes."""
        self.digests: dict[str, Hashable] = {}
        """The content hash of each fixed value and constant."""
        self.order: list[str] = []
        self.half_types: set[np.dtype] = set()
        self.guarded: set[str] = set()
        """Tests for NaN or infinity, and the values that they pick."""
        self._matrices: set[str] = set()
        self._signed: set[str] = set()
        for name, value in flow.observe(feeds, flow.outputs):
            self._note(name, flow.to_array(value), flow.producers.get(name))

    def is_weighted(self, step: Step) -> bool:
        """True if the step reads a constant matrix, so that its output can be probed like a free input."""
        return any(name in self._matrices for name in step.inputs)

    def _note(self, name: str, array: Any, step: Step | None) -> None:
        self.order.append(name)
        operands = step.inputs if step else ()
        from_activation = any(operand in self.activations for operand in operands)
        from_input = step is None or from_activation or any(operand in self.fixed for operand in operands)
        tests = (each for each in self.guarded.intersection(operands) if each in self.activations)
        if step and (step.op in TESTS_OF_FINITENESS or any(not self.activations[t].slot for t in tests)):
            self.guarded.add(name)
        has_floats = is_float(array) and array.size
        if has_floats and array.dtype in HALF_TYPES:
            self.half_types.add(array.dtype)
        if has_floats and from_input and (from_activation or _starts_activation(name, array, step)):
            if step is None or not self._is_non_negative(step, array):
                self._signed.add(name)
            self.activations[name] = _activation(array, non_negative=name not in self._signed)
        elif step and from_activation and (isinstance(array, list | tuple) or _is_condition(step, array)):
            self.activations[name] = Activation()
            self._signed.add(name)
        else:
            self.digests[name] = digest(array)
            if is_matrix(array) or (has_floats and for_arithmetic(array).min() < 0):
                self._signed.add(name)
            if from_input:
                self.fixed[name] = array
            elif is_matrix(array):
                self._matrices.add(name)
            reads_data = from_activation or not self.data_dependent.isdisjoint(operands)
            if step is None or (reads_data and step.op not in _READ_SHAPES):
                self.data_dependent.add(name)

    def _is_non_negative(self, step: Step, array: np.ndarray) -> bool:
        """True if the step's result is non-negative on every input, and not only in this run."""
        if not (least := for_arithmetic(array).min()) >= 0:
            return False
        is_square = step.op == "mul" and len(step.inputs) == 2 and len(set(step.inputs)) == 1
        if step.op in _NEVER_NEGATIVE or is_square or (step.op in _CLAMPS and least == 0):
            return True
        return (step.op in _KEEP_SIGN or step.op in _CLAMPS) and self._signed.isdisjoint(step.inputs)


def _is_condition(step: Step, array: Any) -> bool:
    return step.op in _CONDITIONS and isinstance(array, np.ndarray) and array.size > 1


def _starts_activation(name: str, array: np.ndarray, step: Step | None) -> bool:
    """True for a float input or an embedding of integers, and False for a mask or arithmetic on a shape."""
    if step is None:
        return "mask" not in name.lower() and not (is_two_valued(array) and array.min() != array.max())
    return array.ndim > 1 and not is_two_valued(for_arithmetic(array))


def _activation(array: np.ndarray, *, non_negative: bool) -> Activation:
    sample = sampled(array, _SAMPLE_SIZE)
    # Masked scores are all alike, and would hide the others.
    sample = np.where(np.abs(sample) < 1e30, sample, 0)
    return Activation(replace(ProbeInput.like(array), non_negative=non_negative), sample)
