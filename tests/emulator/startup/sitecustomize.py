"""Adapts torch, ONNX Runtime and NVRTC to the emulated machine, in every process that imports them."""

import sys
from importlib import import_module
from importlib.abc import MetaPathFinder
from importlib.util import find_spec

from tests.emulator import emulator

_STAND_INS = {"torch": "torch_ops", "onnxruntime": "cuda_provider", "cuda.bindings.nvrtc": "nvrtc"}


class _AfterImport(MetaPathFinder):
    def find_spec(self, name, path, target=None):
        if (stand_in := _STAND_INS.pop(name, None)) is None or (spec := find_spec(name)) is None:
            return None
        execute = spec.loader.exec_module

        def execute_and_adapt(module):
            execute(module)
            import_module(f"tests.emulator.{stand_in}").adapt(module)

        spec.loader.exec_module = execute_and_adapt
        _STAND_INS[name] = stand_in  # The caller may only have asked whether it exists.
        return spec


emulator()
sys.meta_path.insert(0, _AfterImport())
