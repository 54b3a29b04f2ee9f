"""ONNX Runtime sessions that take and give arrays, with the runtime's graph optimizations off."""

import ctypes
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import onnx_ir as ir
import onnxruntime as ort

from normfuse.errors import KernelError, as_kernel_error
from normfuse.kernels.ort_library import kernel_nodes, library_of
from normfuse.verification.arrays import BFLOAT16
from normfuse.verification.obstacles import is_obstacle
from normfuse.verification.onnx import gpu
from normfuse.verification.onnx.library import register_shipped
from normfuse.verification.running.dataflow import CannotRun, NoDevice, Unsupported

_LACKING = re.compile(
    "NOT_IMPLEMENTED|is not a registered function/op|No Op registered|Unsupported model IR|official support"
    "|Dilation not supported"
)


class Kernels:
    """What a session needs for the normfuse nodes of some models. One library serves them all."""

    def __init__(self, *models: ir.Model, on_gpu: bool = False, shipped: Path | None = None) -> None:
        """Collect the models' kernel nodes. `shipped` is their operator library, or None to build one."""
        self._nodes = [node for model in models for node in kernel_nodes(model)]
        self._library: Path | None = None
        self._shipped = shipped
        self._latest: dict[bytes, Session] = {}
        self.operators = {node.op_type for node in self._nodes}
        # A damaged attribute may be no string. Building the library refuses it, with a sentence.
        devices = (node.attributes.get("device") for node in self._nodes)
        self.on_gpu = on_gpu or any(each is not None and each.value == "cuda" for each in devices)

    def register(self, options: ort.SessionOptions, *, deployed: bool = True) -> list[Any]:
        """Register the operator library in `options`, and return the providers to run on."""
        if self.on_gpu and (obstacle := gpu.obstacle()):
            raise NoDevice(f"its kernels need a GPU, and {obstacle}")
        if self._nodes and self._shipped is not None:
            register_shipped(options, self._shipped, self.operators, self._built)
        elif self._nodes:
            with as_kernel_error():
                options.register_custom_ops_library(str(self._built()))
        settings = gpu.AS_DEPLOYED if deployed else gpu.FOR_THE_CHECK
        return [(gpu.PROVIDER, settings)] * self.on_gpu + ["CPUExecutionProvider"]

    def run_alone(self, model: bytes, feeds: dict[str, Any]) -> list[Any]:
        """Runs one of many small models. Only the latest stays loaded, as each holds memory on the GPU."""
        if model not in self._latest:
            self._latest.clear()
            self._latest[model] = Session(model, self, threads=1)
        return self._latest[model].run(feeds)

    def _built(self) -> Path:
        if self._library is None or not self._library.exists():
            with as_kernel_error():
                self._library = library_of(self._nodes)
        return self._library


class Session:
    def __init__(
        self, model: bytes | Path, kernels: Kernels | None, *, threads: int = 0, deployed: bool = False
    ) -> None:
        options = ort.SessionOptions()
        options.log_severity_level = gpu.FATAL_ONLY
        options.intra_op_num_threads = threads
        if not deployed:
            options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
            options.enable_cpu_mem_arena = False
            options.enable_mem_pattern = False  # It takes a second block for all values, at each new shape.
            options.add_session_config_entry("session.disable_prepacking", "1")
        # Idle threads that spin would slow down whatever runs next.
        options.add_session_config_entry("session.force_spinning_stop", "1")
        providers = kernels.register(options, deployed=deployed) if kernels else ["CPUExecutionProvider"]
        with _runtime_errors():
            self._session = ort.InferenceSession(model, options, providers, enable_fallback=False)
        ports = (*self._session.get_inputs(), *self._session.get_outputs())
        self._has_bfloat16 = any(port.type == "tensor(bfloat16)" for port in ports)

    def run(self, feeds: dict[str, Any]) -> list[Any]:
        with _runtime_errors():
            if not self._has_bfloat16:
                return self._session.run(None, feeds)
            values = {name: _to_value(array) for name, array in feeds.items()}
            return [_from_value(value) for value in self._session.run_with_ort_values(None, values)]

    def on_the_gpu(self, feeds: dict[str, Any]) -> Callable[[], None]:
        """A function that runs the model with its inputs and outputs on the GPU, so that no copy is timed."""
        binding = self._session.io_binding()
        values = {name: _to_value(array) for name, array in feeds.items()}
        with _runtime_errors():
            for output in self._session.get_outputs():
                binding.bind_output(output.name, "cuda")
            for name, value in values.items():
                binding.bind_ortvalue_input(name, value)

        def run(_alive: object = values) -> None:
            with _runtime_errors():
                self._session.run_with_iobinding(binding)

        return run


@contextmanager
def _runtime_errors() -> Iterator[None]:
    """Turn ONNX Runtime's exceptions, which have no common base, into `CannotRun` or `KernelError`."""
    try:
        yield
    except Exception as error:
        text = " ".join(str(error).split())
        if is_obstacle(error):
            raise
        if ours := re.search(r"CUDA error \d+ in a normfuse kernel.*", text):
            raise KernelError(ours[0]) from error
        kind = Unsupported if _LACKING.search(text) else CannotRun
        text = re.sub(r"^.*?\d+ : [A-Z_]+ : (Load model from .*? failed:)?", "", text)
        text = re.sub(r"/\S+\.(cc|h):\d+ (.*?\(.*?\)( const)? (\[with .*?\] )?)?", "", text)
        raise kind(f"ONNX Runtime says: {text[:240].rstrip('. ')}") from error


def _to_value(array: np.ndarray) -> ort.OrtValue:
    array = np.asarray(array, order="C")
    if array.dtype == BFLOAT16:
        return ort.OrtValue.ortvalue_from_numpy_with_onnx_type(array.view(np.uint16), ir.DataType.BFLOAT16)
    return ort.OrtValue.ortvalue_from_numpy(array)


def _from_value(value: ort.OrtValue) -> np.ndarray:
    if value.element_type() != ir.DataType.BFLOAT16:
        return value.numpy()
    content = ctypes.string_at(value.data_ptr(), value.tensor_size_in_bytes())
    return np.frombuffer(content, BFLOAT16).reshape(value.shape())
