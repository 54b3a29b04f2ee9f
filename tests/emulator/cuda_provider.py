"""ONNX Runtime's CUDA provider, played by its CPU provider.

As there, float32 weights of products round to TF32 unless `use_tf32` is off, and an operator library for
that provider serves no session without it.
"""

from pathlib import Path

import numpy as np
import onnx
from onnx import numpy_helper

from tests.emulator import FOLDER, emulator

CUDA, CPU = "CUDAExecutionProvider", "CPUExecutionProvider"
sessions = []
"""The providers of each session so far, with their options."""


def adapt(ort):
    class SessionOptions(ort.SessionOptions):
        needs_cuda = False

        def register_custom_ops_library(self, path):
            content, renamed = Path(path).read_bytes(), FOLDER / f"{hash(Path(path).read_bytes())}.ops.so"
            self.needs_cuda |= CUDA.encode() in content
            if not renamed.exists():
                renamed.write_bytes(content.replace(CUDA.encode(), CPU.encode() + b"\0"))
            super().register_custom_ops_library(str(renamed))

    class InferenceSession(ort.InferenceSession):
        def __init__(self, model, options=None, providers=(CPU,), **more):
            self._asked = dict((p, {}) if isinstance(p, str) else p for p in providers)
            sessions.append(self._asked)
            if CUDA not in self._asked and getattr(options, "needs_cuda", False):
                raise RuntimeError("NOT_IMPLEMENTED : Could not find an implementation for a node")
            if CUDA in self._asked and int(self._asked[CUDA].get("use_tf32", 1)):
                model = _with_tf32(
                    onnx.load_from_string(model) if isinstance(model, bytes) else onnx.load(model)
                )
            if CUDA in self._asked:
                emulator().driver.cudaSetDevice(0)
            super().__init__(model, options, [CPU], **more)

        def get_providers(self):
            return list(self._asked)

        def io_binding(self):
            binding = super().io_binding()
            bind_output = binding.bind_output
            binding.bind_output = lambda name, device_type="cpu": bind_output(name)
            return binding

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
