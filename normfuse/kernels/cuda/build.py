"""A variant's program for a GPU architecture, from the cache or else from TVM and NVRTC."""

from functools import cache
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
    if find_spec("tvm") is None:
        raise NormfuseError(
            f"No loaded bundle has this norm's kernel for {architecture} and TVM is missing, "
            "so install apache-tvm, or load a bundle from `normfuse kernels`."
        )
    nvrtc.check_architecture(architecture.replace("compute_", "sm_"))
    stored = cached(
        (variant, architecture, nvrtc.version()), ".cuda", lambda: _build(variant, architecture).to_bytes()
    )
    return Program.from_bytes(stored)


def _build(variant: Variant, architecture: str) -> Program:
    with building:
        source, plans = import_generator("normfuse.kernels.cuda.schedules").generate(variant)
    # Candidate schedules often differ only in how they launch the same source.
    image = cached((source, architecture, nvrtc.version()), ".image", lambda: _compile(source, architecture))
    return Program(source, image, plans)


def _compile(source: str, architecture: str) -> bytes:
    image, spilling = nvrtc.compile_source(source, architecture)
    if spilling:
        # The assembler spills to fit one more block on a multiprocessor, unless the bounds ask for one.
        for kernel in spilling:
            source = source.replace(f") {kernel}(", f", 1) {kernel}(")
        image, _ = nvrtc.compile_source(source, architecture)
    return image
