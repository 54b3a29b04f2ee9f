"""Launches kernels through the CUDA driver, on torch's current stream.

A call allocates only through torch and never waits for the GPU, so a CUDA graph can capture it.
"""

import ctypes
import struct
import threading
import warnings
from collections.abc import Callable
from functools import cache
from math import gcd

import torch

from normfuse.errors import NormfuseError
from normfuse.kernels.cuda import bundle, nvrtc
from normfuse.kernels.cuda.build import program_for
from normfuse.kernels.cuda.program import RECORD_BYTES, VECTOR_BYTES, Plan
from normfuse.kernels.variant import Variant

_MOST_ARGUMENTS = 32


def launcher(variant: Variant, sizes: tuple[int, ...], device: torch.device) -> Callable[..., None] | None:
    """A function of the addresses of `variant.pointers`, or None if this GPU can have no kernel."""
    major, minor = torch.cuda.get_device_capability(device)
    capability = 10 * major + minor
    if torch.version.hip or capability < nvrtc.OLDEST:
        return None
    try:
        program = bundle.find(variant, capability) or program_for(variant, f"sm_{capability}")
    except NormfuseError as error:
        warnings.warn(f"{error} Until then the standard operators run.", stacklevel=1)
        return None
    fast, general = (
        _plan_launcher(program.image, program.plan_for(sizes, aligned), sizes, device)
        for aligned in (True, False)
    )

    def launch(*addresses: int) -> None:
        (fast if gcd(*addresses) % VECTOR_BYTES == 0 else general)(addresses)

    return launch


class _Arguments(threading.local):
    """The pointers to arguments that a launch reads. All are 8 bytes, and copied before it returns."""

    def __init__(self) -> None:
        self.values = (ctypes.c_uint64 * _MOST_ARGUMENTS)()
        first = ctypes.addressof(self.values)
        self.table = (ctypes.c_void_p * _MOST_ARGUMENTS)(*range(first, first + ctypes.sizeof(self.values), 8))


_arguments = _Arguments()


def _plan_launcher(
    image: bytes, plan: Plan, sizes: tuple[int, ...], device: torch.device
) -> Callable[[tuple[int, ...]], None]:
    batch, positions = sizes[:2]
    # ctypes would wrap a huge grid around to a small one. The driver refuses 2^31 blocks.
    grids = [
        (
            _kernel(image, step.kernel),
            min(step.blocks.at(batch, positions), 2**31),
            1,
            1,
            step.threads(positions),
            1,
            1,
        )
        for step in plan.launches
    ]
    scratch_bytes = plan.records.at(batch, positions) * RECORD_BYTES
    driver, index = _driver(), device.index
    context = _primary_context(index)

    def launch(addresses: tuple[int, ...]) -> None:
        # Torch's allocator hands the scratch memory out again only to later work on the same stream.
        scratch = _scratch(scratch_bytes, device) if scratch_bytes else None
        values = (*addresses, 0 if scratch is None else scratch.data_ptr(), *sizes)
        struct.pack_into(f"{len(values)}Q", _arguments.values, 0, *values)
        stream = ctypes.c_void_p(torch._C._cuda_getCurrentRawStream(index))
        # The default stream means the current context's. This thread may have another device's, or none yet.
        _check(driver.cuCtxPushCurrent_v2(context))
        try:
            for grid in grids:
                _check(driver.cuLaunchKernel(*grid, 0, stream, _arguments.table, None))
        finally:
            driver.cuCtxPopCurrent_v2(None)

    return launch


def _scratch(size: int, device: torch.device) -> torch.Tensor:
    return torch.empty(size, dtype=torch.uint8, device=device)


@cache
def _driver() -> ctypes.CDLL:
    return ctypes.CDLL("libcuda.so.1")


@cache
def _primary_context(index: int) -> ctypes.c_void_p:
    """The context that torch uses for a device."""
    device, context = ctypes.c_int(), ctypes.c_void_p()
    _check(_driver().cuDeviceGet(ctypes.byref(device), index))
    _check(_driver().cuDevicePrimaryCtxRetain(ctypes.byref(context), device))
    return context


@cache
def _library(image: bytes) -> ctypes.c_void_p:
    """Unlike a module, a library serves every device."""
    library = ctypes.c_void_p()
    _check(_driver().cuLibraryLoadData(ctypes.byref(library), image, None, None, 0, None, None, 0))
    return library


def _kernel(image: bytes, name: str) -> ctypes.c_void_p:
    kernel = ctypes.c_void_p()
    _check(_driver().cuLibraryGetKernel(ctypes.byref(kernel), _library(image), name.encode()))
    return kernel


def _check(status: int) -> None:
    if status:
        text = ctypes.c_char_p()
        _driver().cuGetErrorString(status, ctypes.byref(text))
        raise RuntimeError(f"CUDA error {status} in a normfuse kernel: {(text.value or b'unknown').decode()}")
