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
    """With a cubin for "sm_NN", or PTX for "compute_NN"."""
    return _build(variant, architecture)


def programs_for(variants: Collection[Variant], architecture: str) -> dict[Variant, Program]:
    """`program_for` each variant, with NVRTC on every core. TVM goes first, as it changes the environment."""
    sources = {_schedule(variant, architecture).source for variant in variants}
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        list(pool.map(partial(_image, architecture=architecture), sources))
    return {variant: program_for(variant, architecture) for variant in variants}


def _build(variant: Variant, architecture: str) -> Program:
    program = _schedule(variant, architecture)
    return replace(program, image=_image(program.source, architecture))


def _schedule(variant: Variant, architecture: str) -> Program:
    """The program's source and plans, which all architectures share, with no image yet."""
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
    """Cached by source, since candidate schedules often differ only in how they launch the same one."""
    return cached((source, architecture, nvrtc.version()), ".image", lambda: _compile(source, architecture))


def _compile(source: str, architecture: str) -> bytes:
    image, spilling = nvrtc.compile_source(source, architecture)
    if spilling:
        # The assembler spills to fit one more block on a multiprocessor, unless the bounds ask for one.
        for kernel in spilling:
            source = source.replace(f") {kernel}(", f", 1) {kernel}(")
        image, _ = nvrtc.compile_source(source, architecture)
    return image


def with_clusters(ptx: bytes) -> bytes:
    """PTX for sm_90 and later, from that for sm_80, which has the cluster instructions as comments."""
    return re.sub(rb"\.target \w+", b".target sm_90", ptx, count=1).replace(b"// sm_90: ", b"")
