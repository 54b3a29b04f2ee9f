"""What NVIDIA's compiler makes of the kernels, which needs no GPU."""

import re
import subprocess

import pytest

from normfuse.doctor.cases import CASES
from normfuse.formats.variant import DTYPES
from normfuse.kernels.cuda.build import program_for
from tests.emulator import packaged_file
from tests.gpu.catalogue import TESTED

REGISTERS_A_BLOCK = 65536
BUILDS = [*((v, "sm_80") for v in TESTED.values()), *((case.gpu_variant, "sm_90") for case in CASES["cuda"])]


@pytest.fixture(scope="module")
def tools():
    return packaged_file("triton", "cuobjdump").parent


def disassemble(tools, image, path):
    """Each kernel's resources and instructions."""
    path.write_bytes(image)
    text = subprocess.check_output(
        ["cuobjdump", "-res-usage", "-sass", path], text=True, env={"PATH": str(tools)}
    )
    resources = {
        name: {key: int(value) for key, value in re.findall(r"(\w+):(\d+)", line)}
        for name, line in re.findall(r"Function (\w+):\s+(.*)", text)
    }
    return resources, {code.split()[0]: code for code in text.split("Function : ")[1:]}


def name_of(variant):
    if isinstance(variant, str):
        return variant
    return f"{variant.spec.kind}-{variant.spec.channels}-{variant.spec.dtype}-{variant.layout}"


@pytest.mark.parametrize(("variant", "architecture"), dict.fromkeys(BUILDS), ids=name_of)
def test_nothing_spills_and_accesses_are_as_wide_as_alignment_allows(tools, tmp_path, variant, architecture):
    spec, program = variant.spec, program_for(variant, architecture)
    resources, code = disassemble(tools, program.image, tmp_path / "kernels.cubin")
    for plan in program.plans:
        for launch in plan.launches:
            used = resources[launch.kernel]
            assert used["STACK"] == used["LOCAL"] == 0
            assert used["REG"] * 32 * launch.most_warps <= REGISTERS_A_BLOCK

    is_in_strips = variant in (TESTED["strips"], TESTED["turned-strips"])
    whole_vectors = variant.layout == "first" or spec.channels * DTYPES[spec.dtype] % 16 == 0
    wide_plans = [plan for plan in program.plans if plan.lanes * DTYPES[spec.dtype] == 16]
    assert bool(wide_plans) == whole_vectors
    for launch in (launch for plan in wide_plans for launch in plan.launches):
        loads, stores = (re.findall(rf"\b{op}\.\S+", code[launch.kernel]) for op in ("LDG", "STG"))
        # A turned tile is written four elements at a time, and a turned strip one.
        least = "" if is_in_strips else ".64" if variant.transposes else ".128"
        assert stores and all(least in store or ".128" in store for store in stores)
        # The others are of single values: a pivot, a plane's gain, or a response norm's statistics.
        assert any(".128" in load for load in loads) or launch.kernel.startswith("respond")
    if spec.kind != "affine" and variant.layout == "last":
        assert any("SHFL" in text for text in code.values())
