"""Loads CPU kernels into this process, with no C toolchain, and runs them on torch's thread pool."""

import ctypes
import mmap
import struct
from collections.abc import Callable, Sequence
from ctypes import c_int64
from functools import cache
from uuid import uuid4

import llvmlite.binding as llvm
import torch

from normfuse import torch_internals
from normfuse.formats.variant import DTYPES, Variant
from normfuse.kernels.cpu import ELEMENTS_A_TASK, object_code, symbol_of
from normfuse.kernels.cpu.processor import host_processor, last_cache_bytes

# This is part of torch's stable C interface. Looking it up through the extension module finds it in libtorch.
_parallel_for = ctypes.CDLL(torch_internals.extension_file).torch_parallel_for
_libc = ctypes.CDLL(None)
_HUGE_PAGE = 2 << 20


@cache
def _jit() -> llvm.LLJIT:
    """The JIT that loads kernels. It uses JITLink, which keeps an object's code and constants in one block.

    LLVM's older loader maps them apart, and aborts the process if they land over 2 GB from each other.
    """
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    return llvm.create_lljit_compiler(use_jit_link=True)


class LoadedKernel:
    def __init__(self, symbol: str, code: bytes) -> None:
        plan = f"{symbol}_plan"
        builder = llvm.JITLibraryBuilder().add_object_img(code).add_current_process()
        self._library = builder.export_symbol(symbol).export_symbol(plan).link(_jit(), uuid4().hex)
        # With no declared argument types ctypes converts nothing, which halves the cost of a call.
        function = ctypes.CFUNCTYPE(None)
        self.run, self.plan = function(self._library[symbol]), function(self._library[plan])


@cache
def load(variant: Variant) -> LoadedKernel:
    processor = host_processor()
    return LoadedKernel(symbol_of(variant, processor), object_code(variant, processor))


def launcher(variant: Variant, sizes: Sequence[int], device: torch.device) -> Callable[..., None]:
    """A function that runs the kernel, given the addresses of `variant.pointers`."""
    spec = variant.spec
    elements = sizes[0] * sizes[1] * spec.channels
    cached = _launcher(variant, sizes, elements, streams=False)
    output_bytes = elements * DTYPES[spec.dtype]
    if output_bytes < 2 * _HUGE_PAGE or not hasattr(mmap, "MADV_HUGEPAGE"):
        return cached
    may_stream = output_bytes * len(spec.outputs) >= last_cache_bytes()
    streamed = _launcher(variant, sizes, elements, streams=True)

    def large(*addresses: int) -> None:
        outputs = addresses[len(spec.operands) :]
        fresh = [address for address in outputs if not _is_resident(address + output_bytes // 2)]
        for address in fresh:
            _ask_for_huge_pages(address, output_bytes)
        (streamed if may_stream and not fresh else cached)(*addresses)

    return large


def _launcher(variant: Variant, sizes: Sequence[int], elements: int, *, streams: bool) -> Callable[..., None]:
    kernel = load(variant)
    pack = struct.Struct(f"{len(variant.pointers)}Q").pack
    pack_stage = struct.Struct("Qq").pack
    tail = struct.pack(f"q{len(sizes)}q", streams, *sizes)
    single_stage, plan = pack_stage(0, 0) + tail, (c_int64 * 3)()
    kernel.plan(pack(*[0] * len(variant.pointers)) + single_stage, plan)
    units, stages, workspace_bytes = plan
    grain = -(-ELEMENTS_A_TASK * units // elements)
    run, begin, end, step = kernel.run, c_int64(0), c_int64(units), c_int64(grain)
    new_workspace = ctypes.c_char * workspace_bytes

    def inline(*addresses: int) -> None:
        run(begin, end, pack(*addresses) + single_stage)

    def parallel(*addresses: int) -> None:
        _parallel_for(begin, end, step, run, pack(*addresses) + single_stage)

    def staged(*addresses: int) -> None:
        workspace, pointers = new_workspace(), pack(*addresses)
        _parallel_for(begin, end, step, run, pointers + pack_stage(ctypes.addressof(workspace), 0) + tail)
        if 0 in workspace[-units:]:
            _parallel_for(begin, end, step, run, pointers + pack_stage(ctypes.addressof(workspace), 1) + tail)

    return staged if stages > 1 else parallel if units >= 2 * grain else inline


def _is_resident(address: int) -> bool:
    answer = ctypes.c_ubyte()
    _libc.mincore(
        ctypes.c_void_p(address - address % mmap.PAGESIZE), ctypes.c_size_t(1), ctypes.byref(answer)
    )
    return bool(answer.value & 1)


def _ask_for_huge_pages(address: int, size: int) -> None:
    """Request huge pages, as NumPy does.

    Faulting in a large output by 4 kB pages takes longer than the norm.
    """
    skipped = -address % mmap.PAGESIZE
    _libc.madvise(ctypes.c_void_p(address + skipped), ctypes.c_size_t(size - skipped), mmap.MADV_HUGEPAGE)
