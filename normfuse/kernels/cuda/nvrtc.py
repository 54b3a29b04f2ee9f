"""NVRTC, the compiler that a CUDA build of torch brings. It needs no GPU and no toolkit."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.resources import files
from types import ModuleType
from typing import Any

from normfuse.errors import NormfuseError

OLDEST = 80
"""The oldest supported compute capability, which is the first with conversions to bfloat16."""

PTX_VERSION, OLDEST_DRIVER = "8.0", 12
"""The PTX version of CUDA 12.0, and that release's driver, which is the first to have the library API."""


def version() -> tuple[int, int]:
    return tuple(_checked(_bindings().nvrtcVersion()))


def check_architecture(architecture: str) -> None:
    known = [f"sm_{n}" for n in _checked(_bindings().nvrtcGetSupportedArchs())[0] if n >= OLDEST]
    if architecture not in known:
        raise NormfuseError(
            f"{architecture!r} is not a GPU architecture with kernels; use one of {', '.join(known)}."
        )


def compile_source(source: str, architecture: str) -> tuple[bytes, list[str]]:
    """Compile to a cubin for "sm_NN" or to PTX for "compute_NN".

    Also returns the kernels that spill registers.
    """
    nvrtc, header = _bindings(), files(__package__).joinpath("intrinsics.h").read_bytes()
    (program,) = _checked(
        nvrtc.nvrtcCreateProgram(source.encode(), b"kernels.cu", 1, [header], [b"intrinsics.h"])
    )

    def fetch(what: str) -> bytes:
        content = bytearray(*_checked(getattr(nvrtc, f"nvrtcGet{what}Size")(program)))
        _checked(getattr(nvrtc, f"nvrtcGet{what}")(program, content))
        return bytes(content)

    try:
        flags = [f"--gpu-architecture={architecture}".encode(), b"--ptxas-options=--warn-on-spills"]
        (failed,) = nvrtc.nvrtcCompileProgram(program, len(flags), flags)
        log = fetch("ProgramLog").decode()
        if failed:
            raise RuntimeError(f"NVRTC rejected a generated kernel:\n{log}")
        image = fetch("CUBIN") if architecture.startswith("sm_") else _for_old_drivers(fetch("PTX"))
        return image, re.findall(r"spilled to local memory in function '(\w+)'", log)
    finally:
        nvrtc.nvrtcDestroyProgram(program)


def _for_old_drivers(ptx: bytes) -> bytes:
    """Relabel PTX as `PTX_VERSION` if it still assembles, and otherwise return it unchanged.

    NVRTC declares its own version whatever features it uses, and an older driver refuses that. Its
    `used_bytes_mask` pragma needs version 8.3 and is only a hint, so it is removed.
    """
    older = re.sub(rb"\.version \S+", b".version " + PTX_VERSION.encode(), ptx, count=1)
    older = re.sub(rb'\.pragma "used_bytes_mask [^"]*";', b"", older)
    return older if _assembles(older) else ptx


def _assembles(ptx: bytes) -> bool:
    linker = assembler()
    flags = ["-arch=" + re.findall(r"\.target (\w+)", ptx.decode())[0], "-O0"]
    handle = linker.create(len(flags), flags)
    try:
        linker.add_data(handle, linker.InputType.PTX, ptx, len(ptx), "kernels.ptx")
        linker.complete(handle)
    except linker.nvJitLinkError:
        return False
    finally:
        linker.destroy(handle)
    return True


def assembler() -> ModuleType:
    """The bindings of nvJitLink, which reads PTX as a driver does."""
    with _installed("the nvJitLink assembler"):
        from cuda.bindings import nvjitlink

        nvjitlink.version()
    return nvjitlink


def _bindings() -> ModuleType:
    with _installed("the NVRTC compiler"):
        from cuda.bindings import nvrtc

        nvrtc.nvrtcVersion()
    return nvrtc


@contextmanager
def _installed(tool: str) -> Iterator[None]:
    """Report a missing CUDA library. The bindings import without it, and fail only on their first call."""
    try:
        yield
    except (ImportError, RuntimeError) as error:
        raise NormfuseError(
            f"CUDA kernels need {tool}, which is missing; install normfuse with its [cuda] extra."
        ) from error


def _checked(result: tuple[Any, ...]) -> Any:
    if result[0]:
        raise RuntimeError(f"NVRTC failed with {result[0]!r}")
    return result[1:]
