"""Runs a command on the emulated machine, with a kernel cache that is empty."""

import os
import subprocess
import sys
import tempfile
from pathlib import Path

from tests.emulator import HERE, packaged_file


def main():
    with tempfile.TemporaryDirectory(prefix="emulator-") as folder:
        library = Path(folder, "libcuda.so.1")
        # Triton's package has the headers that the runtime's own refer to.
        headers = packaged_file("nvidia-cuda-runtime", "cuda.h"), packaged_file("triton", "cuda.h")
        flags = ["-O2", "-shared", "-fPIC", "-Wl,-soname,libcuda.so.1", *(f"-I{h.parent}" for h in headers)]
        sources = [*HERE.glob("*.cpp"), "-xc", HERE / "unused.c"]
        subprocess.run(["g++", *flags, *sources, "-o", library], check=True)
        path = [HERE / "startup", HERE.parents[1], *filter(None, [os.environ.get("PYTHONPATH")])]
        machine = {
            "EMULATOR_FOLDER": folder,
            "LD_LIBRARY_PATH": folder,
            "LD_PRELOAD": str(library),  # Comes before the real runtime, which torch brings.
            "PYTHONPATH": os.pathsep.join(map(str, path)),
            "XDG_CACHE_HOME": folder,
        }
        return subprocess.run(sys.argv[1:], env=os.environ | machine).returncode


sys.exit(main())
