"""The few calls into the CUDA driver that launching a kernel takes."""

import ctypes
import struct
import threading
from collections.abc import Sequence
from ctypes import byref, c_void_p
from functools import cache
from typing import NamedTuple

_MOST_ARGUMENTS = 32


class Grid(NamedTuple):
    kernel: c_void_p
    blocks: int
    threads: int


class _Arguments(threading.local):
    """The pointers to arguments that a launch reads. All are 8 bytes, and copied before it returns."""

    def __init__(self) -> None:
        self.values = (ctypes.c_uint64 * _MOST_ARGUMENTS)()
        first = ctypes.addressof(self.values)
        self.table = (c_void_p * _MOST_ARGUMENTS)(*range(first, first + ctypes.sizeof(self.values), 8))


class Driver:
    """Expects torch to have initialized CUDA, as it has once a tensor is on a GPU."""

    def __init__(self, path: str) -> None:
        self._api = ctypes.CDLL(path)
        self._arguments = _Arguments()
        self._libraries: dict[bytes, c_void_p] = {}

    def context(self, device_index: int) -> c_void_p:
        """A device's primary context, which is the one that torch uses."""
        device, context = ctypes.c_int(), c_void_p()
        self._check(self._api.cuDeviceGet(byref(device), device_index))
        self._check(self._api.cuDevicePrimaryCtxRetain(byref(context), device))
        return context

    def kernel(self, image: bytes, name: str) -> c_void_p:
        """From a library, which unlike a module serves every device."""
        library, kernel = c_void_p(), c_void_p()
        if image not in self._libraries:
            self._check(self._api.cuLibraryLoadData(byref(library), image, None, None, 0, None, None, 0))
            self._libraries[image] = library
        self._check(self._api.cuLibraryGetKernel(byref(kernel), self._libraries[image], name.encode()))
        return kernel

    def launch(self, grids: Sequence[Grid], arguments: Sequence[int], context: c_void_p, stream: int) -> None:
        api, table, handle = self._api, self._arguments.table, c_void_p(stream)
        struct.pack_into(f"{len(arguments)}Q", self._arguments.values, 0, *arguments)
        # The default stream means the current context's. This thread may have another device's, or none yet.
        self._check(api.cuCtxPushCurrent_v2(context))
        try:
            for kernel, blocks, threads in grids:
                blocks = min(blocks, 2**31)  # Which the driver refuses, where ctypes would wrap around.
                self._check(api.cuLaunchKernel(kernel, blocks, 1, 1, threads, 1, 1, 0, handle, table, None))
        finally:
            api.cuCtxPopCurrent_v2(byref(c_void_p()))

    def _check(self, status: int) -> None:
        if status:
            text = ctypes.c_char_p()
            self._api.cuGetErrorString(status, byref(text))
            raise RuntimeError(f"CUDA error {status} in a normfuse kernel: {(text.value or b'?').decode()}")


@cache
def system_driver() -> Driver:
    return Driver("libcuda.so.1")
