"""What the torch launcher asks of the driver."""

import pytest
import torch
from torch import nn

import normfuse
from normfuse.kernels.cuda import build
from normfuse.kernels.cuda.catalogue import TESTED
from normfuse.runtime.torch import operator_call
from tests.kernels.cases import Case, assert_right


def test_an_optimized_module_runs_its_kernels(gpu):
    model = nn.Sequential(
        nn.GroupNorm(2, 12, eps=1e-12), nn.SiLU(), nn.Flatten(2), nn.LayerNorm(768, eps=1e-12)
    )
    for parameter in model.parameters():
        nn.init.normal_(parameter)
    model, x = model.eval().to(gpu.device), torch.randn(2, 12, 24, 32, device=gpu.device)
    optimized = normfuse.optimize(model, x, target="cuda", verify=False).model
    with torch.no_grad():
        torch.testing.assert_close(optimized(x), model(x))
    assert [variant.spec.kind for variant, *_ in gpu.calls] == ["group", "layer"]


def test_launches_on_the_devices_current_stream(emulated_gpu):
    variant, streams = TESTED["slabs"], (0, 0x7F00_0000_1230)
    for emulated_gpu.streams[1] in streams:
        emulated_gpu.run(variant, Case(variant.spec, (5, 40, 3, 3)).operands())
    seen = [(launch.device, launch.stream) for launch in emulated_gpu.emulator.launches]
    assert seen == [(1, stream) for stream in streams for _ in range(3)]


def test_narrow_rows_share_a_block(emulated_gpu):
    variant = TESTED["narrow-rows"]
    emulated_gpu.run(variant, Case(variant.spec, (65, 64)).operands())
    assert [(launch.blocks, launch.threads) for launch in emulated_gpu.emulator.launches] == [(3, 128)]


def assert_falls_back(gpu):
    variant = TESTED["rows"]
    operands = Case(variant.spec, (3, 768)).operands()
    operator, arguments = operator_call(variant.spec, gpu.tensors(variant, operands))
    assert_right(variant.spec, operands, [operator(*arguments).numpy()])
    assert not gpu.calls


def test_an_old_gpu_runs_the_standard_operators(emulated_gpu):
    emulated_gpu.capability = (7, 5)
    assert_falls_back(emulated_gpu)


def test_an_amd_gpu_runs_the_standard_operators(emulated_gpu, monkeypatch):
    monkeypatch.setattr(torch.version, "hip", "7.0")
    assert_falls_back(emulated_gpu)


def test_a_gpu_that_nvrtc_does_not_know_gets_a_warning(emulated_gpu):
    emulated_gpu.capability = (99, 0)
    with pytest.warns(match="'sm_990' is not a GPU architecture"):
        assert_falls_back(emulated_gpu)


def test_a_missing_compiler_is_named(emulated_gpu, monkeypatch):
    emulated_gpu.capability = (8, 9)
    monkeypatch.setattr(build, "find_spec", lambda name: None)
    with pytest.warns(match="TVM is missing"):
        assert_falls_back(emulated_gpu)
