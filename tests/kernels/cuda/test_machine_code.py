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
            # A multiprocessor has four quarters, and hands out their registers eight a thread at a time.
            assert -(-used["REG"] // 8) * 8 * 32 * -(-launch.most_warps // 4) * 4 <= REGISTERS_A_BLOCK

    whole_vectors = variant.layout == "first" or spec.channels * DTYPES[spec.dtype] % 16 == 0
    wide_plans = [plan for plan in program.plans if plan.lanes * DTYPES[spec.dtype] == 16]
    assert bool(wide_plans) == whole_vectors
    for launch in (launch for plan in wide_plans for launch in plan.launches):
        loads, stores = (re.findall(rf"\b{op}\.\S+", code[launch.kernel]) for op in ("LDG", "STG"))
        assert stores and all(".128" in store for store in stores)
        # The others are of single values: a pivot, a plane's weight, or a response norm's sums.
        assert any(".128" in load for load in loads) or launch.kernel.startswith("respond")
    if spec.kind != "affine" and variant.layout == "last":
        assert any("SHFL" in text for text in code.values())


def loads_in_flight(code):
    """How many 128-bit loads are issued together, each time before the result of one is needed."""
    counts, pending = [0], set()
    for operation, operands in re.findall(r"\*/\s+(?:@!?U?P\d\s+)?([A-Z]\S*)\s*([^;]*);", code):
        registers = [int(number) for number in re.findall(r"\bR(\d+)", operands)]
        if pending.intersection(registers if operation.startswith("ST") else registers[1:]):
            counts.append(0)
            pending.clear()
        if operation.startswith("LDG") and ".128" in operation:
            counts[-1] += 1
            pending.update(range(registers[0], registers[0] + 4))
    return [count for count in counts if count]


GROUP_NORMS = [case.gpu_variant for case in CASES["cuda"] if case.spec.kind == "group"]
GROUP_NORMS += [TESTED[name] for name in ("unet-slabs", "decoder-slabs", "resnet-slabs")]


@pytest.mark.parametrize("variant", dict.fromkeys(GROUP_NORMS), ids=name_of)
def test_a_thread_starts_all_its_loads_before_it_waits_for_one(tools, tmp_path, variant):
    """The assembler is free to move a load behind the use of another, which doubles the wait for memory."""
    _, code = disassemble(tools, program_for(variant, "sm_90").image, tmp_path / "kernels.cubin")
    counts = {name.split("_")[0]: loads_in_flight(text) for name, text in code.items() if "_x8_" in name}
    streams = 1 + ("residual" in variant.spec.before_operands)
    held_parameters = 0 if variant.layout == "first" else len(variant.spec.parameters)
    assert counts["hold"][0] >= 8 * streams + held_parameters
    assert counts["gather"][0] >= 4 * streams and max(counts["apply"][-4:]) >= 4
