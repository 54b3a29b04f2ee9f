"""NVRTC, the compiler that a CUDA build of torch brings. It needs no GPU and no toolkit."""

import re
from importlib.resources import files
from types import ModuleType
from typing import Any

from normfuse.errors import NormfuseError

OLDEST = 80
"""The compute capability that first converts to bfloat16."""

PTX_VERSION, OLDEST_DRIVER = "8.0", 12
"""CUDA 12.0 has that version, and the first driver that loads libraries."""


def version() -> tuple[int, int]:
    return tuple(_checked(_bindings().nvrtcVersion()))


def check_architecture(architecture: str) -> None:
    known = [f"sm_{n}" for n in _checked(_bindings().nvrtcGetSupportedArchs())[0] if n >= OLDEST]
    if architecture not in known:
        raise NormfuseError(
            f"{architecture!r} is not a GPU architecture with kernels; use one of {', '.join(known)}."
        )


def compile_source(source: str, architecture: str) -> tuple[bytes, list[str]]:
    """A cubin for "sm_NN" or PTX for "compute_NN", and the names of the kernels that spill registers."""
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
        image = fetch("CUBIN") if architecture.startswith("sm_") else _for_any_driver(fetch("PTX"))
        return image, re.findall(r"spilled to local memory in function '(\w+)'", log)
    finally:
        nvrtc.nvrtcDestroyProgram(program)


def _for_any_driver(ptx: bytes) -> bytes:
    """NVRTC declares its own version of PTX, and an older driver refuses that. Kernels use nothing new."""
    return re.sub(rb"\.version \S+", b".version " + PTX_VERSION.encode(), ptx, count=1)


def _bindings() -> ModuleType:
    try:
        from cuda.bindings import nvrtc

        nvrtc.nvrtcVersion()  # The library itself loads on first use.
    except (ImportError, RuntimeError) as error:
        raise NormfuseError(
            "CUDA kernels need the NVRTC compiler, which is missing; install normfuse with its [cuda] extra."
        ) from error
    return nvrtc


def _checked(result: tuple[Any, ...]) -> Any:
    if result[0]:
        raise RuntimeError(f"NVRTC failed with {result[0]!r}")
    return result[1:]
