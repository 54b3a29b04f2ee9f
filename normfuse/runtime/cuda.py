"""Launches kernels on a GPU, on torch's current stream.

A call allocates only through torch and never waits for the GPU, so a CUDA graph can capture it.
"""

import warnings
from collections.abc import Callable
from functools import reduce
from operator import or_

import torch

from normfuse.errors import NormfuseError
from normfuse.kernels.cuda import bundle, nvrtc
from normfuse.kernels.cuda.build import program_for
from normfuse.kernels.cuda.program import RECORD_BYTES, VECTOR_BYTES, Program
from normfuse.kernels.variant import Variant
from normfuse.runtime.cuda_driver import Grid, system_driver


def launcher(variant: Variant, sizes: tuple[int, ...], device: torch.device) -> Callable[..., None] | None:
    """A function of the addresses of `variant.pointers`, or None if this GPU can have no kernel."""
    program = _program(variant, device)
    if program is None:
        return None
    driver, index, (batch, positions) = system_driver(), device.index, sizes[:2]
    context = driver.context(index)

    def prepare(aligned: bool) -> tuple[list[Grid], int]:
        plan = program.plan_for(sizes, aligned)
        grids = [
            Grid(
                driver.kernel(program.image, step.kernel),
                step.blocks.at(batch, positions),
                step.threads(positions),
            )
            for step in plan.launches
        ]
        return grids, plan.records.at(batch, positions) * RECORD_BYTES

    if_aligned, otherwise = prepare(True), prepare(False)

    def launch(*addresses: int) -> None:
        grids, scratch_bytes = otherwise if reduce(or_, addresses) % VECTOR_BYTES else if_aligned
        # Torch's allocator hands the scratch memory out again only to later work on the same stream.
        scratch = _scratch(scratch_bytes, device) if scratch_bytes else None
        arguments = (*addresses, 0 if scratch is None else scratch.data_ptr(), *sizes)
        driver.launch(grids, arguments, context, torch._C._cuda_getCurrentRawStream(index))

    return launch


def _program(variant: Variant, device: torch.device) -> Program | None:
    major, minor = torch.cuda.get_device_capability(device)
    capability = 10 * major + minor
    if torch.version.hip or capability < nvrtc.OLDEST:
        return None
    try:
        return bundle.find(variant, capability) or program_for(variant, f"sm_{capability}")
    except NormfuseError as error:
        warnings.warn(f"{error} Meanwhile the standard operators run.", stacklevel=1)
        return None


def _scratch(size: int, device: torch.device) -> torch.Tensor:
    return torch.empty(size, dtype=torch.uint8, device=device)
