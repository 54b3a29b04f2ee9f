"""The user's own calls on a model that lives on a GPU."""

import copy
import json
import subprocess
import sys
import warnings
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn

import normfuse
from normfuse.cli import main
from normfuse.doctor.models import SMALL
from normfuse.kernels.cuda import build, bundle, nvrtc
from normfuse.modules import traced
from normfuse.modules.backend import compile_graph
from normfuse.runtime import cuda
from tests.emulator import FOLDER as EMULATED
from tests.emulator import remember

RELEASED = Path(__file__).parents[1] / "released/1"
SHAPE = (2, 4, 4, 32)


def fates(report):
    return [str(remark.reason or remark.outcome) for remark in report.remarks]


@pytest.mark.parametrize("device", ["cuda:0", "cuda:1"][: torch.cuda.device_count()])
def test_the_main_job(gpu, clock, device):
    model, x = SMALL.on(device, SHAPE)
    with warnings.catch_warnings(action="error", category=UserWarning):
        result = normfuse.optimize(model, x)
    assert fates(result.report) == ["folded", "fused", "fused"] and result.report.verdict
    assert "at 2.00x the speed of the standard operators" in result.report.remarks[1].detail
    assert result.report.verdict.outputs[0].tolerance < 1e-3  # With TF32 it is above 0.01.
    gpu.calls.clear()
    with torch.no_grad():
        torch.testing.assert_close(result.model(x), model(x), atol=0.02, rtol=0)
    assert [variant.spec.kind for variant, *_ in gpu.calls] == ["group", "layer"]
    assert torch.backends.cudnn.allow_tf32


def test_half_channels_last_and_autocast(gpu, clock):
    model, x = SMALL.on("cuda", SHAPE)
    optimized = normfuse.optimize(model, x).model
    with torch.no_grad(), torch.autocast("cuda"):
        optimized(x)  # A new graph, whose kernels are tuned.
        gpu.calls.clear()
        torch.testing.assert_close(optimized(x), model(x), atol=0.02, rtol=0)
    # The batch norm is not folded under autocast.
    ran = [(variant.spec.kind, variant.spec.dtype) for variant, *_ in gpu.calls]
    assert ran == [("affine", "float16"), ("group", "float16"), ("layer", "float16")]
    model, x = model.half().to(memory_format=torch.channels_last), x.half()
    result = normfuse.optimize(model, x)
    assert fates(result.report) == ["folded", "fused", "fused"] and result.report.verdict
    gpu.calls.clear()
    with torch.no_grad():
        assert result.model(x).stride() == model(x).stride()
    assert {variant.layout for variant, *_ in gpu.calls} == {"last"}


def test_a_slower_kernel_leaves_the_standard_operator(gpu, clock):
    clock.speedup = 0.8
    model, x = SMALL.on("cuda", SHAPE)
    result = normfuse.optimize(model, x)
    assert fates(result.report) == ["slower"] * 3 and result.report.verdict
    assert "0.80x" in result.report.remarks[1].detail
    gpu.calls.clear()
    with torch.no_grad():
        result.model(x)
    assert not gpu.calls


def test_a_schedule_with_a_wrong_result_is_dropped_even_on_an_example_of_zeros(clock, monkeypatch):
    program_for = cuda.program_for

    def with_a_wrong_default(variant, architecture):
        spec = variant.spec if variant.spec.schedule else replace(variant.spec, eps=1.0)
        return program_for(replace(variant, spec=spec), architecture)

    monkeypatch.setattr(cuda, "program_for", with_a_wrong_default)
    model = nn.Sequential(nn.LayerNorm(13), nn.GELU()).eval().cuda()
    report = normfuse.optimize(model, torch.zeros(3, 13).cuda()).report
    assert fates(report) == ["fused"] and report.verdict


@pytest.mark.parametrize("fault", ["build", "load", "launch"])
def test_a_kernel_that_cannot_run_is_reported_with_its_cause(gpu, emulator, clock, monkeypatch, fault):
    model, x = nn.Sequential(nn.LayerNorm(11), nn.GELU()).eval().cuda(), torch.randn(3, 11).cuda()
    cause = {"build": "ZeroDivisionError", "load": "image is invalid", "launch": "out of bounds"}[fault]
    if fault == "launch":
        monkeypatch.setattr(gpu, "_allow", lambda *_, **__: None)
    elif fault == "load":
        program_for = cuda.program_for
        monkeypatch.setattr(
            cuda, "program_for", lambda *key: type(p := program_for(*key))(p.source, b"junk", p.plans)
        )
    else:
        monkeypatch.setattr(build, "_build", lambda *_: 1 / 0)
    report = normfuse.optimize(model, x).report
    assert fates(report) == ["kernel-failed"] and cause in report.remarks[0].detail and report.verdict


def test_without_a_run_on_the_gpu_there_is_no_verdict():
    verdict = normfuse.optimize(*SMALL.on("cpu", SHAPE), target="cuda").report.verdict
    assert verdict.status == "inconclusive" and "no cuda kernel has run" in verdict.cause


@pytest.mark.parametrize("switch", ["default", "older", "newer"])
def test_tf32_hides_no_fault(switch):
    model, x = SMALL.on("cuda", SHAPE)
    faulty = copy.deepcopy(model)
    faulty[1].eps = 1e-3
    faulty = normfuse.optimize(faulty, x, target="portable", verify=False).model
    matmul = torch.backends.cuda.matmul
    try:
        if switch == "older":
            torch.set_float32_matmul_precision("high")
        elif switch == "newer":
            matmul.fp32_precision = "tf32"
        assert normfuse.verify(model, faulty, x).status == "different"
        assert (matmul.fp32_precision == "tf32") == (switch != "default")
    finally:
        torch.set_float32_matmul_precision("highest")


def test_a_batch_norm_limits_no_batch():
    model = nn.Sequential(nn.BatchNorm1d(2), nn.Conv1d(2, 2, 1)).eval().cuda()
    result = normfuse.optimize(model, torch.randn(2, 2, 3).cuda(), verify=False)
    assert fates(result.report) == ["folded"]
    assert torch.no_grad()(result.model)(torch.randn(70_000, 2, 3).cuda()).shape == (70_000, 2, 3)


class Tables(nn.Module):
    def __init__(self, look_up, *rows):
        super().__init__()
        self.look_up, self.tables = look_up, nn.ParameterList(torch.randn(count, 8) for count in rows)
        self.head = nn.Sequential(nn.Linear(8, 8), nn.BatchNorm1d(8))

    def forward(self, codes):
        return self.head(sum(self.look_up(table, codes[:, i]) for i, table in enumerate(self.tables)))


LOOK_UPS = {
    "embedding": torch.embedding,
    "index": lambda table, index: table[index],
    "index_select": lambda table, index: table.index_select(0, index),
    "gather": lambda table, index: table.gather(0, index[:, None].expand(-1, 8)),
}


@pytest.mark.parametrize("look_up", LOOK_UPS)
def test_no_index_out_of_range_reaches_the_gpu(look_up):
    model, codes = Tables(LOOK_UPS[look_up], 2, 1000).eval().cuda(), torch.tensor([[1, 900], [0, 5]]).cuda()
    assert normfuse.optimize(model, codes).report.verdict
    assert normfuse.verify(model, Tables(LOOK_UPS[look_up], 2, 10).eval().cuda(), codes).status == "different"
    assert codes.sum() == 906  # After a failed assertion on the device, this raises.


def test_running_out_of_memory_is_no_difference(monkeypatch):
    model, x = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4)).eval().cuda(), torch.randn(2, 4).cuda()
    monkeypatch.setattr(traced, "executable", lambda _, **__: lambda *_: torch.empty(2**40, device="cuda"))
    result = normfuse.optimize(model, x)
    assert fates(result.report) == ["folded"]
    for verdict in (result.report.verdict, normfuse.verify(model, result.model, x)):
        assert verdict.status == "inconclusive" and "out of memory" in verdict.cause


def test_models_on_two_devices_compare():
    model, x = SMALL.on("cpu", SHAPE)
    assert normfuse.verify(model, copy.deepcopy(model).cuda(), x)


@torch.no_grad()
def test_the_compile_backend(gpu):
    model, x = SMALL.on("cuda", SHAPE)
    compiled = torch.compile(model, backend=compile_graph)
    for _ in range(
        2
    ):  # Torch watches the first run's operators, and kernels do not run where they are watched.
        torch.testing.assert_close(compiled(x), model(x), atol=0.02, rtol=0)
    assert {"group", "layer"} <= {variant.spec.kind for variant, *_ in gpu.calls}


def command(*arguments):
    with pytest.raises(SystemExit) as ending:
        main(list(map(str, arguments)))
    return ending.value.code


def test_the_commands_on_a_pt2_file_and_a_bundle_with_no_compiler(tmp_path, clock, capsys):
    model, x = nn.Sequential(nn.LayerNorm(64), nn.GELU()).eval().cuda(), torch.randn(3, 64).cuda()
    a, b, kernels = tmp_path / "a.pt2", tmp_path / "b.pt2", tmp_path / "kernels.zip"
    torch.export.save(torch.export.export(model, (x,)), a)
    assert command("optimize", a, "-o", b, "--target", "cuda") == command("verify", a, b) == 0
    assert (
        command("kernels", a, "--arch", "sm_{}{}".format(*torch.cuda.get_device_capability()), "-o", kernels)
        == 0
    )
    capsys.readouterr()
    assert (
        command("bench", a, b, "--json") == 0 and json.loads(capsys.readouterr().out)["b"]["norm_share"] > 0.5
    )
    script = f"""
import sys
sys.modules.update(dict.fromkeys("tvm tvm_ffi llvmlite onnx onnxruntime cuda.bindings".split()))
import normfuse.kernels.cuda.bundle as bundle
bundle.load({str(kernels)!r})
(remark,) = __import__("normfuse").optimize({str(a)!r}, target="cuda").report.remarks
assert "x the speed of" in remark.detail, remark
"""
    subprocess.run([sys.executable, "-c", script], check=True)


@torch.no_grad()
def test_a_released_bundle_runs_its_model(gpu, monkeypatch):
    if torch.cuda.get_device_capability()[0] != 9:
        pytest.skip("it is for sm_90")
    monkeypatch.setattr(bundle, "_loaded", {})
    monkeypatch.setattr(cuda, "program_for", None)
    bundle.load(RELEASED / "bundle.zip")
    if EMULATED:
        for program in bundle._loaded.values():
            remember(program.image, nvrtc.compile_source(program.source, "compute_90")[0])
    expected, model = (
        np.load(RELEASED / "expected.npz"),
        torch.load(RELEASED / "graph_module.pt", weights_only=False),
    )
    x, large = torch.from_numpy(expected["x"]), torch.randn(1, 2, 120, 120)
    on_the_cpu = model(large)
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    np.testing.assert_allclose(model.cuda()(x.cuda()).cpu(), expected["y"], rtol=1e-5, atol=1e-5)
    torch.testing.assert_close(model(large.cuda()).cpu(), on_the_cpu, rtol=1e-4, atol=1e-4)
    assert len(gpu.calls) == 4
