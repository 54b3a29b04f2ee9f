"""Launches kernels on a GPU, on torch's current stream.

A call allocates only through torch and never waits for the GPU, so a CUDA graph can capture it.
"""

import struct
from collections.abc import Callable
from dataclasses import replace

import torch

from normfuse import torch_internals
from normfuse.errors import KernelError
from normfuse.formats.cuda_program import CLUSTER_CAPABILITY, RECORD_BYTES, Launch, Program
from normfuse.formats.variant import Variant
from normfuse.kernels.cuda import bundle, nvrtc
from normfuse.kernels.cuda.build import program_for
from normfuse.runtime.cuda_driver import Grid, system_driver
from normfuse.runtime.memory import allocator


def launcher(variant: Variant, sizes: tuple[int, ...], device: torch.device) -> Callable[..., None]:
    """A function that launches the kernel, given the addresses of `variant.pointers`."""
    program, driver, index = _program(variant, device), system_driver(), device.index
    shape = (*sizes[:2], torch.cuda.get_device_properties(device).multi_processor_count)
    has_clusters = _capability(device) >= CLUSTER_CAPABILITY
    plans = [program.plan_for(sizes, aligned, has_clusters) for aligned in (True, False)]

    def grid(step: Launch) -> Grid:
        kernel = driver.kernel(program.image, step.kernel)
        return Grid(kernel, step.blocks.at(*shape), step.threads(sizes[1]), step.cluster)

    if_aligned, otherwise = (list(map(grid, plan.launches)) for plan in plans)
    run = driver.prepare(index, len(variant.pointers), if_aligned, otherwise, sizes)
    pack, stream, check = (
        struct.Struct(f"{len(variant.pointers) + 2}Q").pack,
        torch_internals.current_raw_stream,
        driver.check,
    )
    scratch_bytes = [plan.records.at(*shape) * RECORD_BYTES for plan in plans]
    new_scratch = allocator((max(scratch_bytes),), (1,), torch.uint8, device)

    def launch(*addresses: int) -> None:
        if status := run(pack(stream(index), *addresses, 0)):
            check(status)

    def launch_with_scratch(*addresses: int) -> None:
        # Freeing this early is safe: torch reuses it only for later work on the same stream.
        scratch = new_scratch()
        if status := run(pack(stream(index), *addresses, scratch.data_ptr())):
            check(status)

    return launch_with_scratch if any(scratch_bytes) else launch


def _capability(device: torch.device) -> int:
    major, minor = torch.cuda.get_device_capability(device)
    return 10 * major + minor


def _program(variant: Variant, device: torch.device) -> Program:
    capability = _capability(device)
    if torch.version.hip or capability < nvrtc.OLDEST:
        raise KernelError(f"Kernels need an NVIDIA GPU of compute capability {nvrtc.OLDEST / 10} or later.")
    # A bundle of version 1 has only the default schedule, which computes the same as any other.
    untuned = replace(variant, spec=replace(variant.spec, schedule=0))
    bundled = bundle.find(variant, capability) or bundle.find(untuned, capability)
    return bundled or program_for(variant, f"sm_{capability}")
