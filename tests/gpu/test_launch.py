"""What the torch operator asks of the driver, and what it gives beside eager."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from torch._subclasses import FakeTensorMode

from normfuse.kernels.cuda import build
from normfuse.runtime import cuda, cuda_driver
from normfuse.runtime.torch import operator_call
from tests.gpu.catalogue import TESTED
from tests.kernels.cases import Case, assert_right, spec


@pytest.mark.parametrize("compiler", ["cc", "no-such-compiler"])
def test_launches_on_the_devices_current_stream(gpu, emulator, monkeypatch, tmp_path, compiler):
    variant, gpu.device = TESTED["planes"], "cuda:1"
    gpu.substitute(gpu.program(variant))
    monkeypatch.setenv("CC", compiler)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    driver = cuda_driver.Driver()
    assert (driver._launch is None) == (compiler != "cc")
    monkeypatch.setattr(cuda, "system_driver", lambda: driver)
    operands, side = Case(variant.spec, (1, 12, 100, 84)).operands(), torch.cuda.Stream("cuda:1")
    assert_right(variant.spec, operands, gpu.run(variant, operands))
    with torch.cuda.stream(side):
        assert_right(variant.spec, operands, gpu.run(variant, operands, ["x"]))
    seen = [(launch.device, launch.stream) for launch in emulator.launches]
    assert seen == [(1, 0)] + [(1, side.cuda_stream)] * 2 and side.cuda_stream
    assert [launch.cluster for launch in emulator.launches] == [8, 1, 1]


def test_a_gpu_with_no_clusters_gets_right_results_from_both_launchers(emulator):
    tests = [f"{Path(__file__).with_name(name)}.py" for name in ("test_results", "test_ort_library")]
    chosen = "(alignment and (unet or packed or clustered)) or (gives_the_formula and group) or chooses"
    command = [sys.executable, "-m", "pytest", "-q", *tests, "-k", chosen]
    run = subprocess.run(command, env=os.environ | {"EMULATOR_GPU": "80 108"}, capture_output=True, text=True)
    assert run.returncode == 0 and "skipped" not in run.stdout, run.stdout


def test_narrow_rows_share_a_block(gpu, emulator):
    variant = TESTED["narrow-rows"]
    gpu.run(variant, Case(variant.spec, (65, 64)).operands())
    assert [(launch.blocks, launch.threads) for launch in emulator.launches] == [(3, 128)]


@pytest.mark.parametrize(
    ("holder", "name", "value", "cause"),
    [
        (torch.cuda, "get_device_capability", lambda _: (7, 5), "compute capability 8.0"),
        (torch.version, "hip", "7.0", "an NVIDIA GPU"),
        (torch.cuda, "get_device_capability", lambda _: (99, 0), "'sm_990' is not a GPU architecture"),
        (build, "find_spec", lambda _: None, "TVM is missing"),
        (build, "_build", lambda *_: 1 / 0, "ZeroDivisionError"),
    ],
)
def test_without_a_kernel_the_standard_operators_run(gpu, monkeypatch, holder, name, value, cause):
    case = Case(spec("layer", 13), (3, 13))
    operator, arguments = operator_call(case.spec, [torch.from_numpy(a).cuda() for a in case.operands()])
    with monkeypatch.context() as patch, pytest.warns(match=cause):
        patch.setattr(holder, name, value)
        y = operator(*arguments)
    assert_right(case.spec, case.operands(), [y.cpu().numpy()])
    assert not gpu.calls


def group_norm(x, *parameters):
    return F.silu(F.group_norm(x, 2, *parameters))


def channels_last_group_norm(x, *parameters):
    """The operator keeps the layout, where torch's own gives NCHW on a GPU."""
    return group_norm(x, *parameters).contiguous(memory_format=torch.channels_last)


def add_and_layer_norm(x, residual, *parameters):
    total = x + residual
    return F.layer_norm(total, (16,), *parameters), total


def batch_norm(x, *parameters):
    return F.batch_norm(
        x, torch.zeros_like(parameters[0]), torch.full_like(parameters[0], 0.5), *parameters, eps=0.5
    )


GROUP, ADD = (
    spec("group", 16, 1, 2, after=("silu(norm)",)),
    spec("layer", 16, before="x + residual", after=("norm", "before")),
)
HALF, FLOAT = torch.float16, torch.float32
BESIDE_EAGER = {
    "layer norm": (spec("layer", 16), lambda x, *p: F.layer_norm(x, (16,), *p), [HALF]),
    "half residual": (ADD, add_and_layer_norm, [HALF, HALF]),
    "float residual": (ADD, add_and_layer_norm, [torch.bfloat16, FLOAT]),
    "rms norm": (spec("rms", 16, bias=False), lambda x, weight: F.rms_norm(x, (16,), weight, 1e-5), [HALF]),
    "group norm": (GROUP, group_norm, [HALF]),
    "channels-last group norm": (GROUP, channels_last_group_norm, [HALF]),
    "batch norm": (spec("affine", 16, 1), batch_norm, [HALF]),
}


def beside_eager(name):
    kernel_spec, eager, dtypes = BESIDE_EAGER[name]
    strides = (512, 1, 256, 16) if "channels-last" in name else (512, 32, 16, 1)
    operands = [
        torch.empty_strided((3, 16, 2, 16), strides, dtype=d, device="cuda").normal_() for d in dtypes
    ]
    operands += [torch.randn(16, device="cuda") for _ in kernel_spec.operands[len(dtypes) :]]
    operator, arguments = operator_call(kernel_spec, operands)
    with torch.autocast("cuda"):
        return [out if isinstance(out, tuple) else (out,) for out in (operator(*arguments), eager(*operands))]


@pytest.mark.parametrize("name", BESIDE_EAGER)
def test_under_autocast_a_kernel_gives_what_eager_does(gpu, name):
    for ours, theirs in zip(*beside_eager(name), strict=True):
        torch.testing.assert_close(ours, theirs, check_stride=True)
    assert len(gpu.calls) == 1


@pytest.mark.parametrize("name", BESIDE_EAGER)
def test_under_autocast_a_tracer_sees_eagers_types_and_strides(name):
    with FakeTensorMode():
        ours, theirs = ([(out.dtype, out.stride()) for out in side] for side in beside_eager(name))
    assert ours == theirs
