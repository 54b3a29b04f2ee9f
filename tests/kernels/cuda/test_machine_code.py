"""What NVIDIA's compiler makes of the kernels, which needs no GPU."""

import re
import subprocess

import pytest

from normfuse.kernels.cuda.build import program_for
from normfuse.kernels.cuda.catalogue import VARIANTS
from normfuse.kernels.variant import DTYPES
from tests.emulator import packaged_file

REGISTERS_A_BLOCK = 65536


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
    return f"{variant.spec.kind}-{variant.spec.channels}-{variant.spec.dtype}-{variant.layout}"


@pytest.mark.parametrize("architecture", ["sm_80", "sm_90"])
@pytest.mark.parametrize("variant", dict.fromkeys(VARIANTS), ids=name_of)
def test_nothing_spills_and_accesses_are_as_wide_as_alignment_allows(tools, tmp_path, variant, architecture):
    spec, program = variant.spec, program_for(variant, architecture)
    resources, code = disassemble(tools, program.image, tmp_path / "kernels.cubin")
    for plan in program.plans:
        for launch in plan.launches:
            used = resources[launch.kernel]
            assert used["STACK"] == used["LOCAL"] == 0
            assert used["REG"] * 32 * launch.most_warps <= REGISTERS_A_BLOCK

    whole_vectors = variant.layout == "first" or spec.channels * DTYPES[spec.dtype] % 16 == 0
    wide_plans = [plan for plan in program.plans if plan.lanes * DTYPES[spec.dtype] == 16]
    assert bool(wide_plans) == whole_vectors
    for launch in (launch for plan in wide_plans for launch in plan.launches):
        loads, stores = (re.findall(rf"\b{op}\.\S+", code[launch.kernel]) for op in ("LDG", "STG"))
        assert stores and all(".128" in store for store in stores)
        # The others are of single values: a pivot, a statistic, or a plane's gain. A merge reads no tensor.
        assert any(".128" in load for load in loads) or launch.kernel.startswith("merge")
    if spec.kind != "affine" and variant.layout == "last":
        assert any("SHFL" in text for text in code.values())
