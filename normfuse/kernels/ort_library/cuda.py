"""A GPU's part of an operator library. It holds PTX, which the driver compiles for whichever GPU is there."""

import json
from collections.abc import Sequence
from dataclasses import astuple, replace
from itertools import starmap
from pathlib import Path

from normfuse.formats.cuda_program import CLUSTER_CAPABILITY, RECORD_BYTES, VECTOR_BYTES, WARP, Program
from normfuse.formats.variant import Variant
from normfuse.kernels.cuda import LAUNCH_HEADER, nvrtc
from normfuse.kernels.cuda.build import programs_for, with_clusters


def files(variants: Sequence[Variant]) -> dict[str, bytes]:
    header = [
        f"enum {{ {WARP=}, {VECTOR_BYTES=}, {RECORD_BYTES=}, {CLUSTER_CAPABILITY=} }};",
        f"enum {{ CUDA_MAJOR={nvrtc.OLDEST_DRIVER} }};",
        *starmap(_definition, programs_for(variants, f"compute_{nvrtc.OLDEST}").items()),
        "static const DeviceKernel* const KERNELS[] = {",
        *(f"&{variant.symbol}_kernel," for variant in variants),
        "};",
    ]
    return {
        "cuda.c": Path(__file__).with_suffix(".c").read_bytes(),
        LAUNCH_HEADER.name: LAUNCH_HEADER.read_bytes(),
        "cuda_kernels.h": "\n".join(header).encode(),
    }


def _definition(variant: Variant, program: Program) -> str:
    images = [program.image]
    if any(launch.cluster > 1 for plan in program.plans for launch in plan.launches):
        images.append(with_clusters(program.image))
    ptx = ", ".join(json.dumps(image.rstrip(b"\0").decode("ascii")) for image in images)
    indices = range(len(variant.sizes))
    plans = [
        astuple(replace(plan, whole_vectors=tuple(int(i in plan.whole_vectors) for i in indices)))
        for plan in program.plans
    ]
    initializer = json.dumps(plans).replace("[", "{").replace("]", "}")
    fields = f"{{{ptx}}}, (const LaunchPlan[]){initializer}, (void*[2]){{0}}"
    return f"const DeviceKernel {variant.symbol}_kernel = {{{fields}}};"
