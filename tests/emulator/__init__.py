"""A GPU machine, on a machine with no GPU: `python -m tests.emulator COMMAND...` runs a command there.

Stand-ins for CUDA's driver and runtime are on the loader's path, so TVM, NVRTC, torch's CUDA tensors and
normfuse run unchanged. Kernels run from the PTX that NVRTC made. The emulator finds wrong results, races on
shared memory within a block or a cluster, divergent barriers and shuffles, misuse of a cluster's barrier, and
accesses that are misaligned or out of bounds. It knows nothing of time, of races in global memory, or of the
machine code that is made from the PTX.
"""

import ctypes
import hashlib
import os
import struct
import subprocess
import tempfile
from functools import cache
from importlib.metadata import distribution
from pathlib import Path

import numpy as np

from tests.emulator import ptx

HERE = Path(__file__).parent
FOLDER = Path(os.environ["EMULATOR_FOLDER"]) if "EMULATOR_FOLDER" in os.environ else None
"""Holds the stand-ins, and what has been compiled for them. None outside the emulated machine."""

ACCESS = np.dtype(
    [(name, np.int64) for name in ("block", "thread", "site", "address", "bytes", "writes", "phase")]
)


@cache
def packaged_file(package, name):
    return next(file.locate() for file in distribution(package).files if file.name == name)


class Launch(ctypes.Structure):
    _fields_ = [
        (name, ctypes.c_uint64) for name in ("device", "stream", "blocks", "threads", "cluster", "trace_end")
    ]


class Emulator:
    """Steers and observes the driver of this process."""

    def __init__(self):
        self.driver = ctypes.CDLL("libcuda.so.1")
        self.driver.emulator_launches.restype = ctypes.POINTER(Launch)
        self.driver.emulator_trace.restype = ctypes.c_void_p
        self._build = ctypes.CFUNCTYPE(ctypes.c_void_p, ctypes.c_void_p)(_module_for)
        self.driver.emulator_build_with(self._build)

    def allow(self, address, size):
        """After `emulator_forbid_all`, this thread's launches may touch only what is allowed."""
        self.driver.emulator_allow(ctypes.c_uint64(address), ctypes.c_size_t(size))

    def skip(self, share):
        """Run only the blocks that are within `1 - share` of a grid's start or end."""
        self.driver.emulator_skip(ctypes.c_double(share))

    def sample(self, blocks):
        """Run only so many blocks from all over each grid, and trace their accesses to global memory."""
        self.driver.emulator_sample(blocks)

    @property
    def launches(self):
        return self.driver.emulator_launches()[: self.driver.emulator_launch_count()]

    @property
    def traces(self):
        """For each launch, an array of `ACCESS`."""
        ends = [launch.trace_end for launch in self.launches]
        content = ctypes.string_at(self.driver.emulator_trace(), ends[-1] * ACCESS.itemsize)
        return np.split(np.frombuffer(content, ACCESS), ends[:-1])


@cache
def emulator():
    return Emulator()


def remember(cubin, text):
    """A cubin cannot run here, so the PTX that it was made from runs in its place."""
    _ptx_path(cubin).write_bytes(text.rstrip(b"\0"))


def _ptx_path(cubin):
    return FOLDER / f"{hashlib.sha256(cubin[: _elf_size(cubin)]).hexdigest()}.ptx"


def _elf_size(header):
    program_headers, section_headers = struct.unpack_from("QQ", header, 32)
    program_size, programs, section_size, sections = struct.unpack_from("4H", header, 54)
    return max(program_headers + program_size * programs, section_headers + section_size * sections)


def assembles(text, architecture="sm_90"):
    """True if NVIDIA's assembler, which a real driver has inside it, accepts the PTX. It prints why not."""
    command = [packaged_file("triton", "ptxas"), f"-arch={architecture}", "-O0", "kernels.ptx"]
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "kernels.ptx").write_bytes(text.rstrip(b"\0"))
        return subprocess.run(command, cwd=folder).returncode == 0


def _module_for(image):
    text = ctypes.string_at(image)
    if text.startswith(b"\x7fELF"):
        path = _ptx_path(ctypes.string_at(image, _elf_size(ctypes.string_at(image, 64))))
        text = path.read_bytes() if path.exists() else b""
    elif b".entry" in text and not assembles(text):
        return None
    if b".entry" not in text:
        return None
    source = ptx.translate(text.decode())
    library = FOLDER / f"{hashlib.sha256(source.encode()).hexdigest()}.so"
    if not library.exists():
        flags = ["-shared", "-fPIC", "-fwrapv", "-mfma", "-mf16c", "-ffp-contract=off", f"-I{HERE}"]
        subprocess.run(["gcc", *flags, "-xc", "-", "-o", library], input=source, text=True, check=True)
    return ctypes.CDLL(library)._handle
