"""The emulator must notice faults, or passing in it means nothing. Each test plants one in a real kernel."""

import re
from dataclasses import replace

import pytest

from normfuse.errors import KernelError
from normfuse.kernels.cuda import nvrtc
from tests.gpu.catalogue import TESTED
from tests.kernels.cases import Case, assert_right

VARIANT = TESTED["rows"]


@pytest.fixture
def run_changed(gpu, emulator):
    def run(pattern="", replacement="", misaligned=(), variant=VARIANT, in_ptx=False, **changes):
        program = gpu.program(variant)
        if in_ptx:
            image = re.sub(pattern, replacement, nvrtc.compile_source(program.source, "compute_80")[0])
        else:
            source, count = re.subn(pattern, replacement, program.source)
            image = nvrtc.compile_source(source, "compute_80")[0]
            assert count
        gpu.substitute(replace(program, image=image, **changes))
        operands = Case(variant.spec, (3, variant.spec.channels)).operands()
        assert_right(variant.spec, operands, gpu.run(variant, operands, misaligned))

    return run


@pytest.mark.parametrize(
    ("pattern", "replacement", "fault"),
    [
        (r"__syncthreads\(\);", "", "race on shared memory"),
        (r"\{\n", "{ if (threadIdx.x >= 32) return;\n", "block diverges"),
        (r"\{\n", "{ if (threadIdx.x == 5) return;\n", "warp diverges"),
        (r"\by\[", "y[1 + ", "write out of bounds"),
        (r"\by\[", "((decltype(+y))((char*)y + 4))[", "misaligned"),
        (r"\bx\[", "x[-1 + ", "read out of bounds"),
        (r"(__shared__.*)\[\d+\]", r"\1[1]", "shared access out of bounds"),
        (r"__launch_bounds__\(\d+\)", "__launch_bounds__(32)", "launch bounds"),
    ],
)
def test_stops_a_faulty_kernel(run_changed, pattern, replacement, fault):
    with pytest.raises(KernelError, match=fault):
        run_changed(pattern, replacement)


def test_stops_a_vector_access_to_a_misaligned_pointer(run_changed, gpu):
    vector_plan = gpu.program(VARIANT).plans[0]
    with pytest.raises(KernelError, match="misaligned"):
        run_changed(misaligned=["gain"], plans=(replace(vector_plan, lanes=1),))


@pytest.mark.parametrize(
    ("pattern", "replacement"),
    [(r"__shfl_xor_sync\([^,]+, \w+, 16, 32\)", "0"), (r"\by\[", "if (threadIdx.x != 7) y[")],
    ids=["dropped shuffle", "dropped store"],
)
def test_a_dropped_step_gives_a_wrong_result(run_changed, pattern, replacement):
    with pytest.raises(AssertionError, match="Not equal to tolerance"):
        run_changed(pattern, replacement)


def test_runs_the_ptx_of_the_intrinsics(run_changed):
    swap_halves = rb"(cvt.rn.f16x2.f32 \S+) (\S+), (\S+);", rb"\1 \3, \2;"
    with pytest.raises(AssertionError, match="Not equal to tolerance"):
        run_changed(*swap_halves, variant=TESTED["narrow-rows"], in_ptx=True)


def test_refuses_ptx_that_is_newer_than_its_driver(run_changed):
    with pytest.warns(match="PTX newer than the driver"), pytest.raises(AssertionError):
        run_changed(rb"\.version \S+", b".version 9.5", in_ptx=True)
