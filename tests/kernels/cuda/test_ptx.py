"""The PTX of an operator library, before the assembler that a driver has inside it."""

import re
from dataclasses import replace

import pytest

from normfuse.formats.variant import Variant
from normfuse.kernels.cuda import nvrtc
from normfuse.kernels.cuda.build import program_for, with_clusters
from normfuse.kernels.cuda.candidates import candidates
from tests.emulator import assembles
from tests.gpu.catalogue import TESTED

ROWS = replace(TESTED["rows"].spec, eps=1e-5)
REAL_WIDTHS = {
    f"{dtype}-{width}-{spec.schedule}": Variant(spec)
    for dtype, widths in {"float32": (384, 768), "float16": (96, 384, 768, 1024, 1280, 5120)}.items()
    for width in widths
    for spec in candidates(replace(ROWS, channels=width, dtype=dtype))
}
VARIANTS = TESTED | REAL_WIDTHS


def declared_version(ptx):
    (version,) = re.findall(rb"\.version (\S+)", ptx)
    return version.decode()


@pytest.mark.parametrize("name", VARIANTS)
def test_the_oldest_driver_assembles_it_for_old_and_new_gpus(name):
    ptx = program_for(VARIANTS[name], "compute_80").image
    assert declared_version(ptx) == "8.0"
    assert assembles(ptx, "sm_80") and assembles(ptx, "sm_120")
    assert b"// sm_90" not in ptx or assembles(with_clusters(ptx), "sm_90")


def test_ptx_that_needs_a_later_version_says_so():
    source = """extern "C" __global__ void kernel(unsigned* y) {
        asm("mov.u32 %0, %%aggr_smem_size;" : "=r"(*y));  // This register came with version 8.1.
    }"""
    ptx, _ = nvrtc.compile_source(source, "compute_90")
    assert float(declared_version(ptx)) > 8.0
    ptx, _ = nvrtc.compile_source(source.replace("aggr_smem_size", "cluster_ctarank"), "compute_90")
    assert declared_version(ptx) == "8.0"
