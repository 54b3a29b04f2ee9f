"""The emulator must notice faults, or passing in it means nothing. Each test plants one in a real kernel."""

import re
from dataclasses import replace

import pytest

from normfuse.kernels.cuda.catalogue import TESTED
from normfuse.runtime import cuda
from tests.kernels.cases import Case, assert_right

VARIANT = TESTED["rows"]


@pytest.fixture
def run_changed(emulated_gpu, monkeypatch):
    def run(pattern="", replacement="", misaligned=(), **changes):
        program = emulated_gpu.program(VARIANT)
        source, count = re.subn(pattern, replacement, program.source)
        assert count
        changed = replace(program, source=source, image=source.encode(), **changes)
        emulated_gpu.emulator.install(changed.image, source)
        monkeypatch.setattr(cuda, "program_for", lambda *_: changed)
        operands = Case(VARIANT.spec, (3, 768)).operands()
        assert_right(VARIANT.spec, operands, emulated_gpu.run(VARIANT, operands, misaligned))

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
        (r"(__shared__.*)\[\d+\]", r"\1[1]", "array index out of bounds"),
        (r"__launch_bounds__\(\d+\)", "__launch_bounds__(32)", "launch bounds"),
    ],
)
def test_stops_a_faulty_kernel(run_changed, pattern, replacement, fault):
    with pytest.raises(RuntimeError, match=fault):
        run_changed(pattern, replacement)


def test_stops_a_vector_access_to_a_misaligned_pointer(run_changed, emulated_gpu):
    vector_plan = emulated_gpu.program(VARIANT).plans[0]
    with pytest.raises(RuntimeError, match="misaligned"):
        run_changed(misaligned=["gain"], plans=(replace(vector_plan, lanes=1),))


@pytest.mark.parametrize(
    ("pattern", "replacement"),
    [(r"__shfl_xor_sync\([^,]+, \w+, 16, 32\)", "0"), (r"\by\[", "if (threadIdx.x != 7) y[")],
    ids=["dropped shuffle", "dropped store"],
)
def test_a_dropped_step_gives_a_wrong_result(run_changed, pattern, replacement):
    with pytest.raises(AssertionError, match="Not equal to tolerance"):
        run_changed(pattern, replacement)
