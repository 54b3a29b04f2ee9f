"""The emulator must notice faults, or passing in it means nothing. Each test plants one in a real kernel."""

import re
from dataclasses import replace
from functools import cache

import pytest

from normfuse.errors import KernelError
from normfuse.kernels.cuda import nvrtc
from normfuse.kernels.cuda.build import with_clusters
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
        run_changed(misaligned=["weight"], plans=(replace(vector_plan, lanes=1),))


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


ARRIVE, WAIT = rb"barrier.cluster.arrive.release;", rb"barrier.cluster.wait.acquire;"


@pytest.mark.parametrize(
    ("pattern", "replacement", "fault"),
    [
        (rb"arrive.release", b"arrive.relaxed", "race on shared memory"),
        (ARRIVE + rb"(.*?)" + WAIT, rb"\1", "race on shared memory"),
        (ARRIVE, b"", "without arriving"),
        (ARRIVE, ARRIVE * 2, "arrives twice"),
        (rb"barrier.cluster.arrive.relaxed;(.*?)" + WAIT, rb"\1", "may not have started"),
        (rb"(mapa\S+ \S+ \S+) \S+;", rb"\1 2;", "no such block"),
        (rb"(mapa\S+ \S+ \S+) \S+;", rb"\1 0;", "race on shared memory"),
        (
            rb"barrier.cluster.arrive.relaxed;",
            rb"mov.u32 %r1, %cluster_ctarank; setp.eq.u32 %p1, %r1, 1; @%p1 ret; \g<0>",
            "cluster diverges",
        ),
    ],
)
def test_stops_the_misuse_of_a_cluster(gpu, emulator, pattern, replacement, fault):
    variant = TESTED["clustered-rows"]
    program = gpu.program(variant)
    image, count = re.subn(pattern, replacement, with_clusters(ptx_of(program.source)), flags=re.DOTALL)
    assert count == 1 and program.plans[0].launches[0].cluster == 2
    gpu.substitute(replace(program, image=image))
    with pytest.raises(KernelError, match=fault):
        gpu.run(variant, Case(variant.spec, (1, variant.spec.channels)).operands())


def test_stops_a_block_that_ends_while_another_writes_to_it(gpu, emulator):
    source = """#include "intrinsics.h"
    extern "C" __global__ void __launch_bounds__(256) kernel() {
        __shared__ float4 inbox[1];
        cluster_arrive_relaxed();
        cluster_wait();
        if (cluster_rank() == WRITER && threadIdx.x == 0) cluster_store(inbox, 1 - WRITER, 1, 2, 3, 4);
    }"""
    variant = TESTED["clustered-rows"]
    program = gpu.program(variant)
    plan = replace(
        program.plans[0], launches=(replace(program.plans[0].launches[0], kernel="kernel"),), lanes=1
    )
    for writer in "01":
        gpu.substitute(
            replace(program, image=with_clusters(ptx_of(source.replace("WRITER", writer))), plans=(plan,))
        )
        with pytest.raises(KernelError, match="may end while another uses its shared memory"):
            gpu.run(variant, Case(variant.spec, (1, variant.spec.channels)).operands())


@pytest.mark.parametrize("cluster", [3, 16])
def test_refuses_a_cluster_that_does_not_divide_the_grid_or_is_too_large(gpu, emulator, cluster):
    variant = TESTED["clustered-rows"]
    program = gpu.program(variant)
    first = replace(program.plans[0], launches=(replace(program.plans[0].launches[0], cluster=cluster),))
    gpu.substitute(replace(program, plans=(first, program.plans[-1])))
    with pytest.raises(KernelError, match="bad cluster size"):
        gpu.run(variant, Case(variant.spec, (8, variant.spec.channels)).operands())


@cache
def ptx_of(source):
    return nvrtc.compile_source(source, "compute_80")[0]
