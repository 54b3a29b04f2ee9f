"""A whole ONNX model in ONNX Runtime."""

import shutil
import tempfile
import weakref
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import replace
from functools import cached_property
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir
from onnx_ir.passes.common import InlinePass

from normfuse.errors import NormfuseError
from normfuse.frontends.onnx import files
from normfuse.frontends.onnx.companions import library_path
from normfuse.frontends.onnx.kernel_bodies import is_body
from normfuse.frontends.onnx.read import layer_name
from normfuse.frontends.onnx.tensors import all_tensors
from normfuse.support.trust import is_trusted
from normfuse.verification.arrays import HALF_TYPES, Arrays, digest, named_leaves
from normfuse.verification.inputs.signature import (
    Inputs,
    InputSpec,
    as_declared,
    check_fit,
    converted_inputs,
    misfit,
)
from normfuse.verification.onnx import gpu
from normfuse.verification.onnx.dataflow import OnnxDataflow
from normfuse.verification.onnx.formats import live_nodes, read_formats
from normfuse.verification.onnx.operator import RANDOM
from normfuse.verification.onnx.session import Kernels, Session
from normfuse.verification.onnx.signature import read_signature
from normfuse.verification.onnx.thresholds import thresholds_in
from normfuse.verification.running.dataflow import CannotRun, Dataflow, Subgraph
from normfuse.verification.running.rounding import Perturbation
from normfuse.verification.running.runner import NamedWeight, Run, Runner, by_name_or_position
from normfuse.verification.running.thresholds import Thresholds

_LARGEST_IN_MEMORY = 16 << 20


class OnnxRunner(Runner):
    declares_inputs = True
    samples_per_load = 64

    def __init__(self, model: Any, *, as_shipped: bool = False) -> None:
        if not isinstance(model, ir.Model | onnx.ModelProto | str | PathLike):
            raise NormfuseError(
                f"A {type(model).__name__} is no model, so pass a torch or ONNX model, or a path."
            )
        self._model = model if isinstance(model, ir.Model) else files.load(model)
        self.signature = self._declared = read_signature(self._model)
        kernels = Kernels(self._model)
        self.on_gpu = kernels.on_gpu
        ships = as_shipped and kernels.operators
        self._library = library_path(model) if ships and isinstance(model, str | PathLike) else None
        self.formats = read_formats(self._model)
        self.is_random = any(node.op_type in RANDOM for node in self._model.graph.all_nodes())
        types = {tensor.dtype.numpy() for tensor in all_tensors(self._model)}
        self.is_half = any(
            dtype in HALF_TYPES for dtype in (*types, *(spec.dtype for spec in self.signature))
        )

    def join(self, other: Runner) -> None:
        self.on_gpu |= isinstance(other, OnnxRunner) and other.on_gpu and not gpu.obstacle()
        if isinstance(other, OnnxRunner):  # Only one of the two may still have its scaler.
            moments = {spec.name: spec.moments for spec in other.signature}
            self.signature = tuple(
                replace(spec, moments=spec.moments or moments.get(spec.name)) for spec in self.signature
            )

    def identical_outputs(self, other: Runner) -> tuple[str, ...]:
        return self.flow.outputs if self._is_identical(other) else ()

    def _is_identical(self, other: Runner) -> bool:
        if not isinstance(other, OnnxRunner) or self._interface() != other._interface():
            return False
        if (self._library or other._library) and is_trusted():
            return False  # The two libraries may hold any code.
        if self._operator_counts() != other._operator_counts():
            return False
        ours, theirs = (Subgraph(each.flow, (), each.flow.outputs) for each in (self, other))
        if ours.structure(self.flow.inputs) != theirs.structure(other.flow.inputs):
            return False
        return all(digest(a) == digest(b) for a, b in zip(ours.weights(), theirs.weights(), strict=True))

    def without_kernels(self) -> Runner | None:
        if not any(map(is_body, self._model.functions.values())):
            return None
        inlined = InlinePass()(self._model.clone()).model
        return None if Kernels(inlined).operators else OnnxRunner(inlined)

    def input_conversions(self, inputs: Inputs) -> list[Inputs]:
        return [converted_inputs(self.signature, inputs)]

    def split(self, example_inputs: Any) -> Iterator[Any]:
        inputs = self._arrays(example_inputs)
        batches = {spec.shape[0] if spec.shape else None for spec in self.signature}
        shapes: dict[InputSpec, tuple[int, ...]] = {
            spec: getattr(inputs.get(spec.name), "shape", ()) for spec in self.signature
        }
        rows = {shape[:1] for shape in shapes.values()}
        ranks_fit = all(len(shape) == len(spec.shape or ()) for spec, shape in shapes.items())
        if len(batches) == len(rows) == 1 and ranks_fit and isinstance(batch := batches.pop(), int):
            (count,) = rows.pop()
            if count > batch > 0 and count % batch == 0:
                names = [spec.name for spec in self.signature]
                for start in range(0, count, batch):
                    yield inputs | {name: inputs[name][start : start + batch] for name in names}
                return
        yield inputs

    def accept(self, example_inputs: Any) -> Inputs:
        inputs = self._arrays(example_inputs)
        check_fit(self.signature, inputs)
        return inputs

    def _arrays(self, example_inputs: Any) -> Inputs:
        """The example as arrays by input name.

        Extra arrays, such as labels, are dropped if no input is missing.
        """
        names = [spec.name for spec in self.signature]
        if not isinstance(example_inputs, Mapping):
            values = example_inputs if isinstance(example_inputs, tuple | list) else [example_inputs]
            if len(values) != len(names):
                raise NormfuseError(f"The model takes {len(names)} inputs, so give one for each of {names}.")
            example_inputs = dict(zip(names, values, strict=True))
        known = [value.name for value in self._model.graph.inputs]
        unknown = [name for name in example_inputs if name not in known]
        if unknown and not (names and example_inputs.keys() >= set(names)):
            raise NormfuseError(f"The model has no input {unknown[0]!r}, so name the inputs {names}.")
        dtypes = {spec.name: spec.dtype for spec in self.signature}
        arrays = {name: _as_array(v, dtypes.get(name)) for name, v in example_inputs.items() if name in known}
        return {name: as_declared(array, dtypes.get(name)) for name, array in arrays.items()}

    def translate(self, other: Runner, inputs: Inputs) -> Inputs:
        names = [spec.name for spec in self.signature]
        if not isinstance(other, OnnxRunner):
            return by_name_or_position(names, {k: v for k, v in inputs.items() if isinstance(v, np.ndarray)})
        if set(names) != {spec.name for spec in other.signature}:
            raise CannotRun(f"its inputs are {names}, not {[spec.name for spec in other.signature]}")
        return inputs

    @contextmanager
    def loaded(self) -> Iterator[Run]:
        sessions = [self.session(deployed=False)]
        try:
            yield lambda inputs: self._named(sessions[0].run(inputs))
        finally:
            sessions.clear()

    def loaded_strictly(self) -> AbstractContextManager[Run]:
        """Run node by node, because the CPU provider keeps float16 values in float32 between nodes."""

        def run(inputs: Inputs) -> Arrays:
            # Single nodes take inputs that the whole model's declarations refuse.
            if refusal := misfit(self._declared, inputs):
                raise CannotRun(refusal)
            return self._named(Subgraph(self.flow, inputs, self.flow.outputs).evaluate_strictly(inputs))

        return nullcontext(run)

    def run_perturbed(self, inputs: Inputs, perturbation: Perturbation) -> Arrays:
        return self._named(Subgraph(self.flow, inputs, self.flow.outputs).evaluate(inputs, perturbation))

    def dataflows(self, inputs: Inputs) -> dict[str, tuple[Dataflow, Inputs]]:
        return {"": (self.flow, inputs)}

    def returned_values(self, inputs: Inputs, flow: Dataflow, feeds: Inputs) -> dict[str, str]:
        return {name: name for name in flow.outputs}

    def thresholds(self, inputs: Inputs) -> Thresholds:
        return thresholds_in(self.flow, inputs)

    def weights(self) -> Iterator[NamedWeight]:
        steps = self.flow.in_order(self.flow.upstream(self.flow.outputs))
        embeddings = {step.inputs[0] for step in steps if step.op == "gather"}
        for step in steps:
            if step.op == "constant":
                yield NamedWeight(step.label, step.compute([], False)[0], step.outputs[0] in embeddings)

    def epsilons(self) -> dict[str, float]:
        found = ((node, node.attributes.get("epsilon")) for node in self._model.graph.all_nodes())
        return {
            layer_name(node): each.value for node, each in found if each and isinstance(each.value, float)
        }

    def timed_call(self, inputs: Inputs) -> Callable[[], object]:
        session = self.session(deployed=True)
        return lambda: session.run(inputs)

    @cached_property
    def flow(self) -> OnnxDataflow:
        return OnnxDataflow(self._model, self._library)

    def _operator_counts(self) -> Counter[str]:
        return Counter(node.op_type for node in live_nodes(self._model) if node.op_type != "Constant")

    def _interface(self) -> list[object]:
        graph = self._model.graph
        outputs = [(value.name, value.type) for value in graph.outputs]
        return [self.signature, [value.name for value in graph.inputs], outputs]

    def session(self, *, deployed: bool) -> Session:
        model, kernels = self._model, Kernels(self._model, on_gpu=self.on_gpu, shipped=self._library)
        if sum(tensor.nbytes for tensor in all_tensors(model)) <= _LARGEST_IN_MEMORY:
            return Session(files.to_proto(model).SerializeToString(), kernels, deployed=deployed)
        # The runtime maps the weights from the file, which outlives its name. Windows deletes it only later.
        with tempfile.TemporaryDirectory(prefix="normfuse-", ignore_cleanup_errors=True) as folder:
            weakref.finalize(self, shutil.rmtree, folder, ignore_errors=True)
            path = Path(folder, "model.onnx")
            try:
                files.write_with_data(model, path, "data")
            except OSError as error:
                raise NormfuseError(
                    f"Cannot write a copy of the model to check it: {str(error.strerror).lower()}, "
                    "so make room in the temporary folder, or set TMPDIR."
                ) from error
            return Session(path, kernels, deployed=deployed)

    def _named(self, results: list[Any]) -> Arrays:
        outputs = {
            str(value.name): _unzipped(each)
            for value, each in zip(self._model.graph.outputs, results, strict=True)
        }
        return {name: np.asarray(leaf) for name, leaf in named_leaves("", outputs)}


def _unzipped(result: Any) -> Any:
    """Turn the output of a classifier's ZipMap, one dict for each row, into arrays of classes and scores."""
    if not (isinstance(result, list) and result and isinstance(result[0], dict)):
        return result
    scores = np.array([list(row.values()) for row in result], np.float32)
    return {"classes": np.array(list(result[0])), "scores": scores}


def _as_array(value: Any, dtype: np.dtype | None) -> Any:
    if hasattr(value, "detach"):
        from normfuse.verification.torch.tensors import to_array

        return to_array(value)
    if dtype is None:
        return value
    try:
        keeps_type = isinstance(value, np.ndarray | np.generic) and dtype != np.dtype(object)
        return np.asarray(value, None if keeps_type else dtype)
    except (TypeError, ValueError) as error:
        raise NormfuseError(f"An example input is not an array of {dtype}, so convert it.") from error
