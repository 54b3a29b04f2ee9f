"""The instruction sets that kernels are built for."""

import math
import os
import platform
import sys
from dataclasses import dataclass
from functools import cache
from pathlib import Path

from numpy._core._multiarray_umath import __cpu_features__

from normfuse.errors import NormfuseError

LEVEL_VARIABLE = "NORMFUSE_CPU_LEVEL"
"""The environment variable that pins one instruction set, so that different machines give the same bits."""
LAST_CACHE_SIZE_FILE = Path("/sys/devices/system/cpu/cpu0/cache/index3/size")
"""The file with the size of the L3 cache in kB. The C library would add up all the dies of a socket."""


@dataclass(frozen=True)
class Processor:
    name: str
    """LLVM's name for a family, so that code built on one member runs on all."""
    lanes: int
    """The number of float32 values in one vector."""
    features: tuple[str, ...] = ()
    """The features that the code needs, as C's `__builtin_cpu_supports` names them."""
    system: str = f"{platform.machine()} {sys.platform}"


_AVX2 = ("avx2", "fma", "bmi2")
AVX512 = Processor("x86-64-v4", 16, (*_AVX2, "avx512f", "avx512bw", "avx512dq", "avx512vl"))
AVX2 = Processor("x86-64-v3", 8, _AVX2)
SSE2 = Processor("x86-64", 4)
GENERIC = Processor("generic", 8)


def supported_processors() -> tuple[Processor, ...]:
    """The instruction sets that this machine can run, best first."""
    if __cpu_features__.get("AVX512_SKX"):
        return AVX512, AVX2, SSE2
    if all(map(__cpu_features__.get, ("AVX2", "FMA3", "F16C"))):
        return AVX2, SSE2
    return (SSE2,) if __cpu_features__.get("SSE2") else (GENERIC,)


def host_processor() -> Processor:
    return _chosen(supported_processors())[0]


def library_processors() -> tuple[Processor, ...]:
    """The instruction sets that an operator library holds code for, best first."""
    return _chosen((AVX512, AVX2, SSE2) if SSE2 in supported_processors() else (GENERIC,))


@cache
def last_cache_bytes() -> float:
    try:
        return int(LAST_CACHE_SIZE_FILE.read_text().strip().removesuffix("K")) << 10
    except OSError:
        return math.inf


def _chosen(processors: tuple[Processor, ...]) -> tuple[Processor, ...]:
    if not (name := os.environ.get(LEVEL_VARIABLE)):
        return processors
    named = {processor.name: processor for processor in processors}
    if name not in named:
        raise NormfuseError(f"{LEVEL_VARIABLE} is {name}, so unset it or choose from {', '.join(named)}.")
    return (named[name],)
