"""A whole ONNX model in ONNX Runtime."""

import tempfile
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import cached_property
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir

from normfuse.errors import NormfuseError
from normfuse.frontends.onnx import files
from normfuse.frontends.onnx.tensors import all_tensors
from normfuse.verification.arrays import NARROW, Arrays, named_leaves
from normfuse.verification.dataflow import CannotRun, Dataflow, Subgraph
from normfuse.verification.inputs import Inputs, check_fit
from normfuse.verification.onnx import gpu
from normfuse.verification.onnx.dataflow import OnnxDataflow
from normfuse.verification.onnx.session import Kernels, Session
from normfuse.verification.onnx.signature import read_signature
from normfuse.verification.rounding import Perturbation
from normfuse.verification.runner import Run, Runner, by_name_or_position

_LARGEST_IN_MEMORY = 256 << 20


class OnnxRunner(Runner):
    declares_inputs = True

    def __init__(self, model: Any) -> None:
        if not isinstance(model, ir.Model | onnx.ModelProto | str | PathLike):
            raise NormfuseError(
                f"A {type(model).__name__} is no model, so pass a torch or ONNX model, or a path."
            )
        self._model = model if isinstance(model, ir.Model) else files.load(model)
        self.signature = read_signature(self._model)
        self.on_gpu = Kernels(self._model).on_gpu
        types = {tensor.dtype.numpy() for tensor in all_tensors(self._model)}
        self.is_narrow = any(dtype in NARROW for dtype in (*types, *(spec.dtype for spec in self.signature)))

    def join(self, other: Runner) -> None:
        self.on_gpu |= isinstance(other, OnnxRunner) and other.on_gpu and not gpu.obstacle()

    def accept(self, example_inputs: Any) -> Inputs:
        names = [spec.name for spec in self.signature]
        if not isinstance(example_inputs, Mapping):
            values = example_inputs if isinstance(example_inputs, tuple | list) else [example_inputs]
            if len(values) != len(names):
                raise NormfuseError(f"The model takes {len(names)} inputs, so give one for each of {names}.")
            example_inputs = dict(zip(names, values, strict=True))
        known = [value.name for value in self._model.graph.inputs]
        if unknown := [name for name in example_inputs if name not in known]:
            raise NormfuseError(f"The model has no input {unknown[0]!r}, so name the inputs {names}.")
        dtypes = {spec.name: spec.dtype for spec in self.signature}
        inputs = {name: _as_array(value, dtypes.get(name)) for name, value in example_inputs.items()}
        check_fit(self.signature, inputs)
        return inputs

    def translate(self, other: Runner, inputs: Inputs) -> Inputs:
        names = [spec.name for spec in self.signature]
        if not isinstance(other, OnnxRunner):
            return by_name_or_position(names, {k: v for k, v in inputs.items() if isinstance(v, np.ndarray)})
        if set(names) != {spec.name for spec in other.signature}:
            raise CannotRun(f"its inputs are {names}, not {[spec.name for spec in other.signature]}")
        return inputs

    @contextmanager
    def loaded(self) -> Iterator[Run]:
        sessions = [self._session(deployed=False)]
        try:
            yield lambda inputs: self._named(sessions[0].run(inputs))
        finally:
            sessions.clear()

    def loaded_strictly(self) -> AbstractContextManager[Run]:
        """Node by node, because the CPU provider keeps float16 values in float32 between nodes."""
        return nullcontext(
            lambda inputs: self._named(Subgraph(self.flow, inputs, self.flow.outputs).evaluate(inputs))
        )

    def run_perturbed(self, inputs: Inputs, perturbation: Perturbation) -> Arrays:
        return self._named(Subgraph(self.flow, inputs, self.flow.outputs).evaluate(inputs, perturbation))

    def dataflows(self, inputs: Inputs) -> dict[str, tuple[Dataflow, Inputs]]:
        return {"": (self.flow, inputs)}

    def timed_call(self, inputs: Inputs) -> Callable[[], object]:
        session = self._session(deployed=True)
        return lambda: session.run(inputs)

    @cached_property
    def flow(self) -> OnnxDataflow:
        return OnnxDataflow(self._model)

    def _session(self, deployed: bool) -> Session:
        model, kernels = self._model, Kernels(self._model, on_gpu=self.on_gpu)
        if sum(tensor.nbytes for tensor in all_tensors(model)) <= _LARGEST_IN_MEMORY:
            return Session(files.to_proto(model).SerializeToString(), kernels, deployed=deployed)
        # The runtime maps the weights from the file, which outlives its name.
        with tempfile.TemporaryDirectory(prefix="normfuse-") as folder:
            path = Path(folder, "model.onnx")
            files.save(model, path)
            return Session(path, kernels, deployed=deployed)

    def _named(self, results: list[Any]) -> Arrays:
        outputs = {
            str(value.name): _unzipped(each)
            for value, each in zip(self._model.graph.outputs, results, strict=True)
        }
        return {name: np.asarray(leaf) for name, leaf in named_leaves("", outputs)}


def _unzipped(result: Any) -> Any:
    """A classifier's ZipMap gives one dict of float32 scores for each row."""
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
