"""The instruction sets that kernels are built for."""

import platform
import sys
from dataclasses import dataclass

from numpy._core._multiarray_umath import __cpu_features__


@dataclass(frozen=True)
class Processor:
    name: str
    """LLVM's name for a family, so that code built on one member runs on all."""
    lanes: int
    """How many float32 a kernel handles at a time."""
    features: tuple[str, ...] = ()
    """What code for it needs, in the words of C's `__builtin_cpu_supports`."""
    system: str = f"{platform.machine()} {sys.platform}"


_AVX2 = ("avx2", "fma", "bmi2")
AVX512 = Processor("x86-64-v4", 16, (*_AVX2, "avx512f", "avx512bw", "avx512dq", "avx512vl"))
AVX2 = Processor("x86-64-v3", 8, _AVX2)
SSE2 = Processor("x86-64", 4)
GENERIC = Processor("generic", 8)


def host_processor() -> Processor:
    if __cpu_features__.get("AVX512_SKX"):
        return AVX512
    if all(map(__cpu_features__.get, ("AVX2", "FMA3", "F16C"))):
        return AVX2
    return SSE2 if __cpu_features__.get("SSE2") else GENERIC
