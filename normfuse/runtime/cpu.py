"""Loads CPU kernels into this process, with no linker, and runs them on torch's thread pool."""

import ctypes
import struct
import threading
from collections.abc import Callable, Sequence
from ctypes import c_int64
from functools import cache

import llvmlite.binding as llvm
import torch

from normfuse.kernels.cpu import ELEMENTS_A_TASK, object_code
from normfuse.kernels.cpu.processor import host_processor
from normfuse.kernels.variant import Variant

# Part of torch's stable C interface. Looking it up through the extension module finds it in libtorch.
_parallel_for = ctypes.CDLL(torch._C.__file__).torch_parallel_for
_loading = threading.Lock()


class Kernel:
    def __init__(self, symbol: str, code: bytes) -> None:
        llvm.initialize_native_target()
        llvm.initialize_native_asmprinter()
        machine = llvm.Target.from_default_triple().create_target_machine()
        self._engine = llvm.create_mcjit_compiler(llvm.parse_assembly(""), machine)
        self._engine.add_object_file(llvm.ObjectFileRef.from_data(code))
        self._engine.finalize_object()
        # With no declared argument types ctypes converts nothing, which halves the cost of a call.
        function = ctypes.CFUNCTYPE(None)
        self.run = function(self._engine.get_function_address(symbol))
        self.plan = function(self._engine.get_function_address(f"{symbol}_plan"))


@cache
def load(variant: Variant) -> Kernel:
    return Kernel(variant.symbol, object_code(variant, host_processor()))


def launcher(variant: Variant, sizes: Sequence[int], device: torch.device) -> Callable[..., None]:
    """A function of the addresses of `variant.pointers` that runs the kernel."""
    with _loading:
        kernel = load(variant)
    pack = struct.Struct(f"{len(variant.pointers)}Q").pack

    def tail(workspace: int, stage: int) -> bytes:
        return struct.pack(f"Qq{len(sizes)}q", workspace, stage, *sizes)

    single_stage, plan = tail(0, 0), (c_int64 * 3)()
    kernel.plan(pack(*[0] * len(variant.pointers)) + single_stage, plan)
    units, stages, workspace_bytes = plan
    elements = sizes[0] * sizes[1] * variant.spec.channels
    grain = -(-ELEMENTS_A_TASK * units // elements)
    run, begin, end, step = kernel.run, c_int64(0), c_int64(units), c_int64(grain)

    def inline(*addresses: int) -> None:
        run(begin, end, pack(*addresses) + single_stage)

    def parallel(*addresses: int) -> None:
        _parallel_for(begin, end, step, run, pack(*addresses) + single_stage)

    def staged(*addresses: int) -> None:
        workspace = ctypes.create_string_buffer(workspace_bytes)
        for stage in range(stages):
            _parallel_for(begin, end, step, run, pack(*addresses) + tail(ctypes.addressof(workspace), stage))

    return staged if stages > 1 else parallel if units >= 2 * grain else inline
