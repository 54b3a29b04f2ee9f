"""The operator library on ONNX Runtime's CUDA provider."""

from dataclasses import replace

import onnx_ir as ir
import pytest
import torch

from normfuse.errors import KernelError
from normfuse.formats.variant import Variant
from normfuse.kernels.cuda import nvrtc
from normfuse.kernels.cuda.build import program_for
from normfuse.verification.onnx import gpu
from normfuse.verification.onnx.session import Kernels, Session
from tests.kernels.cases import BLOCK, GROUP, LAYER, Case, assert_right
from tests.kernels.test_ort_library import model_of

pytestmark = pytest.mark.skipif(gpu.obstacle() is not None, reason="needs the CUDA provider")
CLUSTERED, SPLIT = Case(GROUP, (1, 30, 60, 50)), Case(GROUP, (1, 30, 101, 91))


def run(case):
    model = model_of(case, device="cuda")
    session = Session(ir.to_proto(model).SerializeToString(), Kernels(model))
    return session.run(dict(zip(case.spec.operands, case.operands(), strict=True)))


@pytest.mark.parametrize(
    "case",
    [
        Case(LAYER, (3, 5, 768)),
        Case(BLOCK, (3, 5, 77), {"residual": (1, 5, 77), "scale": (3, 1, 77), "shift": (77,)}),
        Case(BLOCK, (5, 5, 77), {"x": (5, 77), "scale": (5, 5, 1), "shift": ()}),
        Case(GROUP, (2, 30, 4, 6)),
        Case(GROUP, (2, 30, 3, 5), {"residual": (3, 1)}),
        CLUSTERED,
        SPLIT,
    ],
    ids=str,
)
def test_gives_the_formula(case):
    assert_right(case.spec, case.operands(), run(case))


def test_zero_rows_launch_nothing(emulator):
    assert run(Case(LAYER, (3, 0, 768)))[0].shape == (3, 0, 768) and not emulator.launches


@pytest.mark.parametrize(
    "shape", [(1, 30, 40, 60), (2, 30, 41, 61), (44, 30, 60, 60), (1, 30, 101, 91), (2, 30, 600, 600)]
)
def test_chooses_the_launches_that_torch_does(emulator, shape):
    emulator.sample(1)
    run(Case(GROUP, shape, {"residual": (1, 1, *shape[2:])}))
    batch, positions = shape[0], shape[2] * shape[3]
    device = torch.cuda.get_device_properties(0)
    program = program_for(Variant(GROUP, "first"), "compute_80")
    plan = program.plan_for((batch, positions, 0, 0), aligned=True, has_clusters=device.major >= 9)
    assert [(launch.blocks, launch.threads, launch.cluster) for launch in emulator.launches] == [
        (
            each.blocks.at(batch, positions, device.multi_processor_count),
            each.threads(positions),
            each.cluster,
        )
        for each in plan.launches
    ]


def test_scratch_memory_is_kept_from_run_to_run(emulator):
    run(SPLIT)
    assert len(emulator.launches) == 2 and emulator.driver.emulator_fresh_allocations() == 0


def test_a_failed_launch_is_our_error(emulator):
    emulator.driver.emulator_forbid_all()
    with pytest.raises(KernelError, match=r"CUDA error 719 in a normfuse kernel: read out of bounds"):
        run(SPLIT)


@pytest.mark.parametrize(
    ("width", "version", "message"),
    [
        (40, b"8.0", "image is invalid"),
        (48, b"9.9", "driver is older than the NVRTC that built it, so update"),
    ],
)
def test_ptx_that_the_driver_cannot_compile_is_refused(
    emulator, monkeypatch, tmp_path, width, version, message
):
    compile_source = nvrtc.compile_source

    def spoiled(*arguments):
        image = compile_source(*arguments)[0].replace(b".version 8.0", b".version " + version)
        return image.replace(b"ret;", b'.pragma "used_bytes_mask 15";\nret;'), []

    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setattr(nvrtc, "compile_source", spoiled)
    with pytest.raises(KernelError, match=message):
        run(Case(replace(LAYER, channels=width), (2, width)))
