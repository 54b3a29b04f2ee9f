"""A variant's program for a GPU architecture, from the cache or else from TVM and NVRTC."""

import os
import re
from collections.abc import Collection
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import cache, partial
from importlib.util import find_spec

from normfuse.errors import NormfuseError
from normfuse.formats.cuda_program import Program
from normfuse.formats.variant import Variant
from normfuse.kernels.cache import cached
from normfuse.kernels.compiler import building, import_generator
from normfuse.kernels.cuda import nvrtc


@cache
def program_for(variant: Variant, architecture: str) -> Program:
    """A variant's program, with a cubin for the architecture "sm_NN" or PTX for "compute_NN"."""
    return _build(variant, architecture)


def programs_for(variants: Collection[Variant], architecture: str) -> dict[Variant, Program]:
    """Build many variants, with NVRTC on every core. TVM runs first, because it changes the environment."""
    sources = {_schedule(variant, architecture).source for variant in variants}
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        list(pool.map(partial(_image, architecture=architecture), sources))
    return {variant: program_for(variant, architecture) for variant in variants}


def _build(variant: Variant, architecture: str) -> Program:
    program = _schedule(variant, architecture)
    return replace(program, image=_image(program.source, architecture))


def _schedule(variant: Variant, architecture: str) -> Program:
    """A variant's source and launch plans, which all architectures share, with no compiled image yet."""
    if find_spec("tvm") is None:
        raise NormfuseError(
            f"No loaded bundle has this norm's kernel for {architecture} and TVM is missing, "
            "so install apache-tvm, or load a bundle from `normfuse kernels`."
        )
    nvrtc.check_architecture(architecture.replace("compute_", "sm_"))
    return Program.from_bytes(cached(variant, ".cuda", lambda: _generate(variant).to_bytes()))


def _generate(variant: Variant) -> Program:
    with building:
        source, plans = import_generator("normfuse.kernels.cuda.schedules").generate(variant)
    return Program(source, b"", plans)


def _image(source: str, architecture: str) -> bytes:
    """Compile `source`. The cache key is the source, which candidate schedules often share."""
    return cached((source, architecture, nvrtc.version()), ".image", lambda: _compile(source, architecture))


def _compile(source: str, architecture: str) -> bytes:
    image, spilling = nvrtc.compile_source(source, architecture)
    if spilling:
        # The assembler spills to fit one more block on a multiprocessor, unless `__launch_bounds__` asks for
        # just one.
        for kernel in spilling:
            source = source.replace(f") {kernel}(", f", 1) {kernel}(")
        image, _ = nvrtc.compile_source(source, architecture)
    return image


def with_clusters(ptx: bytes) -> bytes:
    """Turn PTX for sm_80, which holds the cluster instructions as comments, into PTX for sm_90 and later."""
    return re.sub(rb"\.target \w+", b".target sm_90", ptx, count=1).replace(b"// sm_90: ", b"")
