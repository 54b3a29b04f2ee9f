"""Host glue in C, built into shared libraries by the machine's own compiler."""

import hashlib
import os
import shlex
import shutil
import subprocess
import tempfile
from collections.abc import Mapping
from pathlib import Path

from normfuse.errors import NormfuseError
from normfuse.kernels.cache import cached_file, directory

_FLAGS = ("-shared", "-fPIC", "-O2", "-fvisibility=hidden", "-pthread", "-s")
_ROOM_TO_LINK = 64 << 20


def command() -> list[str]:
    return shlex.split(os.environ.get("CC", "")) or ["cc"]


def is_installed() -> bool:
    return bool(shutil.which(command()[0]))


def library(files: Mapping[str, bytes]) -> Path:
    """The library of these sources, headers and objects, in the cache."""
    key = {name: hashlib.sha256(content).hexdigest() for name, content in files.items()}
    return cached_file(key, ".so", lambda: _link(files))


def _link(files: Mapping[str, bytes]) -> bytes:
    compiler = command()
    if not is_installed():
        raise NormfuseError(
            f"The operator library needs a C compiler and there is no {compiler[0]}, "
            "so install gcc or clang, or use the portable target."
        )
    with tempfile.TemporaryDirectory(prefix="normfuse-", dir=_folder_with_room()) as scratch:
        for name, content in files.items():
            Path(scratch, name).write_bytes(content)
        inputs = [name for name in files if not name.endswith(".h")]
        arguments = [*compiler, *_FLAGS, *inputs, "-ldl", "-o", "library.so"]
        environment = {**os.environ, "TMPDIR": os.path.abspath(scratch)}
        run = subprocess.run(
            arguments, cwd=scratch, env=environment, capture_output=True, text=True, errors="replace"
        )
        if run.returncode:
            cause = next((line for line in run.stderr.splitlines() if "error" in line), "no message")
            raise NormfuseError(
                f"{compiler[0]} could not build the operator library ({cause}), "
                "so set CC to a working C compiler, or use the portable target."
            )
        return Path(scratch, "library.so").read_bytes()


def _folder_with_room() -> str:
    """The compiler needs files, and the temporary folder may be full."""
    folders = [os.environ.get("TMPDIR", ""), "/tmp", str(directory()), "/dev/shm"]
    writable = (folder for folder in folders if os.access(folder, os.W_OK))
    return max(writable, key=lambda folder: min(shutil.disk_usage(folder).free, _ROOM_TO_LINK), default=".")
