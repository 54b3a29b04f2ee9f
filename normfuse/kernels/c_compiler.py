"""Builds C glue code into shared libraries with the machine's own compiler."""

import hashlib
import mmap
import os
import shlex
import shutil
import struct
import subprocess
import tempfile
from collections.abc import Mapping
from pathlib import Path

from normfuse.errors import NormfuseError
from normfuse.kernels.cache import cached_file, directory

_FLAGS = ("-shared", "-fPIC", "-O2", "-fvisibility=hidden", "-pthread", "-s")
_ROOM_TO_LINK = 64 << 20
_SEGMENT = struct.Struct("=II6Q")
_UNUSED, _LOADED, _TABLE = 0, 1, 6
"""The ELF segment types `PT_NULL`, `PT_LOAD` and `PT_PHDR`. The last locates the segment table itself."""
_SEGMENT_TABLE_FIELD = 32
"""The offset of `e_phoff` in the header of a 64-bit ELF file."""


def command() -> list[str]:
    return shlex.split(os.environ.get("CC", "")) or ["cc"]


def is_installed() -> bool:
    return bool(shutil.which(command()[0]))


def library(files: Mapping[str, bytes]) -> Path:
    """Build a shared library from these sources, headers and objects, and return its path in the cache."""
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
        return _with_segment_table_last(Path(scratch, "library.so").read_bytes())


def _with_segment_table_last(library: bytes) -> bytes:
    """Move the ELF segment table to the end, so that the loader refuses a truncated copy instead of crashing.

    The table starts on a page boundary, or the loader would look for it in memory that it has zeroed for
    data.
    """
    start, entry_size, entries = struct.unpack_from("=Q14xHH", library, _SEGMENT_TABLE_FIELD)
    end = start + entry_size * entries
    moved = bytearray(library + bytes(-len(library) % mmap.PAGESIZE))
    struct.pack_into("=Q", moved, _SEGMENT_TABLE_FIELD, len(moved))
    for kind, flags, offset, virtual, physical, stored, size, align in _SEGMENT.iter_unpack(
        library[start:end]
    ):
        # `strip` fails on a segment that holds the ELF header without this table, so the header is cut off
        # too.
        skip = end if kind == _LOADED and offset == 0 else 0
        places = (offset + skip, virtual + skip, physical + skip)
        moved += _SEGMENT.pack(
            _UNUSED if kind == _TABLE else kind, flags, *places, stored - skip, size - skip, align
        )
    return bytes(moved)


def is_whole(library: bytes) -> bool:
    """True if an ELF file is not truncated: its segment and section tables, which come last, are whole."""
    header = library[:64].ljust(64, b"\xff")
    segments, sections, *sizes = struct.unpack_from("=QQ6x4H", header, _SEGMENT_TABLE_FIELD)
    return max(segments + sizes[0] * sizes[1], sections + sizes[2] * sizes[3]) <= len(library)


def _folder_with_room() -> str:
    """A writable folder with free space for the compiler's files, as the temporary one may be full."""
    folders = [os.environ.get("TMPDIR", ""), "/tmp", str(directory()), "/dev/shm"]
    writable = (folder for folder in folders if os.access(folder, os.W_OK))
    return max(writable, key=lambda folder: min(shutil.disk_usage(folder).free, _ROOM_TO_LINK), default=".")
