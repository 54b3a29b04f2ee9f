"""The few calls into the CUDA driver that launching a kernel takes."""

import ctypes
import struct
from collections.abc import Callable, Sequence
from contextlib import suppress
from ctypes import byref, c_void_p
from functools import cache, partial
from pathlib import Path
from typing import NamedTuple

from normfuse.errors import KernelError, NormfuseError
from normfuse.formats.cuda_program import VECTOR_BYTES
from normfuse.kernels import c_compiler
from normfuse.kernels.cuda import LAUNCH_HEADER

_MOST_LAUNCHES, _MOST_SIZES = 3, 38  # These must match cuda_launch.c.
_CLUSTER_DIMENSION = 4


class Grid(NamedTuple):
    kernel: int
    blocks: int
    threads: int
    cluster: int


class _LaunchConfig(ctypes.Structure):
    """The driver's `CUlaunchConfig`, as launch.h also declares it."""

    _fields_ = (
        ("grid_and_block", ctypes.c_uint * 6),
        ("shared_bytes", ctypes.c_uint),
        ("stream", c_void_p),
        ("attributes", c_void_p),
        ("attribute_count", ctypes.c_uint),
    )


class Driver:
    def __init__(self) -> None:
        self._api = ctypes.CDLL("libcuda.so.1")
        self.check(self._api.cuInit(0))
        self._libraries: dict[bytes, c_void_p] = {}
        self._launch = None
        sources = Path(__file__).with_name("cuda_launch.c"), LAUNCH_HEADER
        # Without a C compiler, launches go through Python, which costs a few microseconds each.
        with suppress(NormfuseError):
            self._launch = ctypes.CDLL(
                str(c_compiler.library({each.name: each.read_bytes() for each in sources}))
            ).launch

    def kernel(self, image: bytes, name: str) -> int:
        """The handle of a kernel in `image`. That is loaded as a CUDA library, which serves every device."""
        library, kernel = c_void_p(), c_void_p()
        if image not in self._libraries:
            self.check(self._api.cuLibraryLoadData(byref(library), image, None, None, 0, None, None, 0))
            self._libraries[image] = library
        self.check(self._api.cuLibraryGetKernel(byref(kernel), self._libraries[image], name.encode()))
        return kernel.value or 0

    def prepare(
        self,
        device: int,
        pointers: int,
        if_aligned: Sequence[Grid],
        otherwise: Sequence[Grid],
        sizes: Sequence[int],
    ) -> Callable[[bytes], int]:
        """A function that launches the kernels and returns a CUDA status.

        It takes the stream, the tensor addresses and the scratch address, packed as bytes.
        """
        if any(grid.blocks >= 2**31 for grid in (*if_aligned, *otherwise)):
            raise KernelError("The input needs more blocks than a GPU can launch.")
        api, context = self._api, self._context(device)
        if self._launch is None:
            return partial(self._launch_from_python, context, if_aligned, otherwise, sizes)
        entries = (api.cuCtxPushCurrent_v2, api.cuCtxPopCurrent_v2, api.cuLaunchKernelEx)
        fields = [*(ctypes.cast(entry, c_void_p).value for entry in entries), context.value, pointers]
        for grids in (if_aligned, otherwise):
            fields += [field for grid in grids for field in grid] + [0, 0, 0, 0] * (
                _MOST_LAUNCHES - len(grids)
            )
        fields += [*sizes, *[0] * (_MOST_SIZES - len(sizes))]
        return partial(self._launch, struct.pack(f"{len(fields)}Q", *fields))

    def device_name(self, index: int) -> str:
        name = ctypes.create_string_buffer(256)
        self.check(self._api.cuDeviceGetName(name, len(name), self._device(index)))
        return name.value.decode()

    def check(self, status: int) -> None:
        if status:
            text = ctypes.c_char_p()
            self._api.cuGetErrorString(status, byref(text))
            raise KernelError(f"CUDA error {status} in a normfuse kernel: {(text.value or b'?').decode()}.")

    def _context(self, index: int) -> c_void_p:
        """A device's primary context, which is the one that torch uses."""
        context = c_void_p()
        self.check(self._api.cuDevicePrimaryCtxRetain(byref(context), self._device(index)))
        return context

    def _device(self, index: int) -> ctypes.c_int:
        device = ctypes.c_int()
        self.check(self._api.cuDeviceGet(byref(device), index))
        return device

    def _launch_from_python(
        self,
        context: c_void_p,
        if_aligned: Sequence[Grid],
        otherwise: Sequence[Grid],
        sizes: Sequence[int],
        call: bytes,
    ) -> int:
        """Launch as cuda_launch.c does, for machines with no C compiler, such as torch's runtime images."""
        stream, *addresses = memoryview(call).cast("Q")
        values = (ctypes.c_uint64 * (len(addresses) + len(sizes)))(*addresses, *sizes)
        first = ctypes.addressof(values)
        table = (c_void_p * len(values))(*range(first, first + ctypes.sizeof(values), 8))
        if status := self._api.cuCtxPushCurrent_v2(context):
            return status
        for grid in otherwise if any(address % VECTOR_BYTES for address in addresses) else if_aligned:
            attribute = (ctypes.c_uint * 18)(_CLUSTER_DIMENSION, 0, grid.cluster, 1, 1)
            shape = (grid.blocks, 1, 1, grid.threads, 1, 1)
            config = _LaunchConfig(shape, 0, stream, ctypes.addressof(attribute), grid.cluster > 1)
            status = status or self._api.cuLaunchKernelEx(byref(config), c_void_p(grid.kernel), table, None)
        self._api.cuCtxPopCurrent_v2(byref(c_void_p()))
        return status


@cache
def system_driver() -> Driver:
    return Driver()
