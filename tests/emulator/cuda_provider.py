"""ONNX Runtime's CUDA provider, played by its CPU provider.

As there, float32 weights of products round to TF32 unless `use_tf32` is off, and an operator library for
that provider serves no session without it.
"""

import time
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from weakref import WeakKeyDictionary

import numpy as np
import onnx
from onnx import numpy_helper

from tests.emulator import FOLDER, emulator

CUDA, CPU = "CUDAExecutionProvider", "CPUExecutionProvider"
sessions = []
"""The providers of each session so far, with their options."""


@dataclass
class Usage:
    """What the sessions on the GPU have taken since `reset`."""

    sessions: int = 0
    most_sessions: int = 0
    """That were alive at one time."""
    most_bytes: int = 0
    """Of their weights, inputs and outputs. A session's arena keeps what its largest run needed."""
    seconds: float = 0.0
    """Spent on playing the GPU, which a real host would not spend."""
    alive: WeakKeyDictionary = field(default_factory=WeakKeyDictionary)

    def reset(self):
        vars(self).update(vars(Usage()))

    def hold(self, session, size):
        self.sessions += session not in self.alive
        self.alive[session] = max(self.alive.get(session, 0), size)
        self.most_sessions = max(self.most_sessions, len(self.alive))
        self.most_bytes = max(self.most_bytes, sum(self.alive.values()))

    @contextmanager
    def playing(self, is_gpu=True):
        started = time.perf_counter()
        try:
            yield
        finally:
            self.seconds += (time.perf_counter() - started) * is_gpu


usage = Usage()


def adapt(ort):
    class SessionOptions(ort.SessionOptions):
        needs_cuda = False

        def register_custom_ops_library(self, path):
            with usage.playing():
                content = Path(path).read_bytes()
                renamed = FOLDER / f"{hash(content)}.ops.so"
                self.needs_cuda |= CUDA.encode() in content
                if not renamed.exists():
                    renamed.write_bytes(content.replace(CUDA.encode(), CPU.encode() + b"\0"))
                super().register_custom_ops_library(str(renamed))

    class InferenceSession(ort.InferenceSession):
        def __init__(self, model, options=None, providers=(CPU,), **more):
            self._asked = dict((p, {}) if isinstance(p, str) else p for p in providers)
            self._is_gpu = CUDA in self._asked
            sessions.append(self._asked)
            if not self._is_gpu and getattr(options, "needs_cuda", False):
                raise RuntimeError("NOT_IMPLEMENTED : Could not find an implementation for a node")
            if self._is_gpu:
                with usage.playing():
                    proto = onnx.load_from_string(model) if isinstance(model, bytes) else onnx.load(model)
                    self._weight_bytes = proto.ByteSize()
                    if int(self._asked[CUDA].get("use_tf32", 1)):
                        model = _with_tf32(proto)
                usage.hold(self, self._weight_bytes)
                emulator().driver.cudaSetDevice(0)
            super().__init__(model, options, [CPU], **more)

        def get_providers(self):
            return list(self._asked)

        def run(self, names, feeds, *more):
            with usage.playing(self._is_gpu):
                outputs = super().run(names, feeds, *more)
            self._hold(getattr(each, "nbytes", 0) for each in (*feeds.values(), *outputs))
            return outputs

        def run_with_iobinding(self, binding, *more):
            with usage.playing(self._is_gpu):
                super().run_with_iobinding(binding, *more)
            values = (*binding.inputs.values(), *binding.get_outputs())
            self._hold(each.tensor_size_in_bytes() for each in values if each.is_tensor())

        def io_binding(self):
            return IOBinding(self)

        def _hold(self, sizes):
            if self._is_gpu:
                usage.hold(self, self._weight_bytes + sum(sizes))

    class IOBinding(ort.IOBinding):
        def __init__(self, session):
            super().__init__(session)
            self.inputs = {}

        def bind_ortvalue_input(self, name, value):
            self.inputs[name] = value
            super().bind_ortvalue_input(name, value)

        def bind_output(self, name, device_type="cpu"):
            super().bind_output(name)

    ort.SessionOptions, ort.InferenceSession = SessionOptions, InferenceSession
    ort.get_available_providers = lambda: [CUDA, CPU]


def _with_tf32(model):
    weights = {
        name
        for node in model.graph.node
        if node.op_type in ("Conv", "Gemm", "MatMul")
        for name in node.input[:2]
    }
    for tensor in model.graph.initializer:
        if tensor.name in weights and tensor.data_type == onnx.TensorProto.FLOAT:
            bits = (numpy_helper.to_array(tensor).view(np.int32) + 0x1000) & ~0x1FFF
            tensor.CopyFrom(numpy_helper.from_array(bits.view(np.float32), tensor.name))
    return model.SerializeToString()
