"""Runs CUDA source on the CPU, behind the CUDA driver's own interface.

It finds wrong results, races on shared memory, divergent barriers and shuffles, and accesses that are
misaligned or out of bounds. It knows nothing of time, of races between blocks, or of NVRTC's machine code.
"""

import ctypes
import re
import subprocess
from importlib.metadata import distribution
from pathlib import Path

HERE = Path(__file__).parent
_COMPILE = ["g++", "-std=c++17", "-fPIC", "-fno-strict-aliasing", f"-I{HERE}"]
_INSTRUMENT = ["-fsanitize=thread,bounds", "--param=tsan-instrument-func-entry-exit=0"]


def packaged_file(package, name):
    return next(file.locate() for file in distribution(package).files if file.name == name)


class Launch(ctypes.Structure):
    _fields_ = [(name, ctypes.c_uint64) for name in ("device", "stream", "blocks", "threads")]


class Emulator:
    def __init__(self, folder):
        self.folder, self.path = folder, folder / "driver.so"
        headers = packaged_file("nvidia-cuda-runtime", "cuda.h").parent
        sources = [HERE / "driver.cpp", HERE / "machine.cpp"]
        subprocess.run([*_COMPILE, "-O2", "-shared", f"-I{headers}", *sources, "-o", self.path], check=True)
        self.driver = ctypes.CDLL(self.path)
        self.driver.emulator_launches.restype = ctypes.POINTER(Launch)
        self._built, self._images = {}, set()

    def install(self, image, source):
        """Run `source` whenever a kernel of `image` is launched."""
        if source not in self._built:
            self._built[source] = self._build(source)
        if image not in self._images:
            self._images.add(image)
            handle = ctypes.c_void_p(self._built[source]._handle)
            self.driver.emulator_add_library(image, ctypes.c_size_t(len(image)), handle)

    def allow_only(self, spans):
        """The (address, bytes) that this thread's launches may touch."""
        self.driver.emulator_forbid_all()
        for span in spans:
            self.allow(*span)

    def allow(self, address, size):
        self.driver.emulator_allow(ctypes.c_uint64(address), ctypes.c_size_t(size))

    def skip(self, share):
        """Leave out that share of each grid, from its first block on."""
        self.driver.emulator_skip(ctypes.c_double(share))

    @property
    def launches(self):
        return self.driver.emulator_launches()[: self.driver.emulator_launch_count()]

    def _build(self, source):
        kernels = set(re.findall(r"__launch_bounds__\((\d+)(?:, 1)?\) (\w+)\(", source))
        exports = "".join(f"EXPORT({name}, {threads})\n" for threads, name in kernels)
        stem = self.folder / f"kernels{len(self._built)}"
        code, library = stem.with_suffix(".o"), stem.with_suffix(".so")
        # Linked in a step of its own, to the driver's hooks and not to the sanitizers' runtimes.
        command = [*_COMPILE, *_INSTRUMENT, "-xc++", "-c", "-", "-o", code]
        subprocess.run(command, input=source + exports, text=True, check=True)
        subprocess.run(["g++", "-shared", code, self.path, "-o", library], check=True)
        return ctypes.CDLL(library)
