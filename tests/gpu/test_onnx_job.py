"""`--target cuda` on an ONNX file, where ONNX Runtime has a GPU."""

import json
from pathlib import Path

import numpy as np
import onnx
import onnxruntime as ort
import pytest
import torch
from torch import nn

import normfuse
from normfuse.kernels.cuda import build
from normfuse.verification.onnx import gpu
from tests.gpu.test_torch_job import command, fates

pytestmark = pytest.mark.skipif(gpu.obstacle() is not None, reason="needs the CUDA provider")


class Block(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.group, self.linear, self.norm = nn.GroupNorm(2, 4), nn.Linear(width, width), nn.LayerNorm(width)

    def forward(self, x):
        x = nn.functional.silu(self.group(x))
        return self.norm(x + self.linear(x))


def export(path, width=64):
    model, axes = nn.Sequential(Block(width), Block(width)).eval(), {"x": {0: "batch"}}
    x = torch.randn(2, 4, width)
    torch.onnx.export(model, (x,), path, input_names=["x"], dynamic_axes=axes, opset_version=17, dynamo=False)
    return path


def test_optimize_verify_and_bench_stay_on_one_provider(tmp_path, emulator, clock, capsys):
    from tests.emulator.cuda_provider import CUDA, sessions

    a, b, report = export(tmp_path / "a.onnx"), tmp_path / "b.onnx", tmp_path / "report.json"
    assert command("optimize", a, "-o", b, "--target", "cuda", "--report", report) == 0
    found = json.loads(report.read_text())
    assert [(r["outcome"], r["reason"], "2.00x" in r["detail"]) for r in found["remarks"]] == [
        ("fused", None, True)
    ] * 4
    assert found["verdict"]["status"] == "equivalent" and emulator.launches
    assert command("verify", a, b) == 0
    sessions.clear()
    assert command("bench", a, b, "--seconds", "0") == 0
    assert sessions and all(CUDA in providers for providers in sessions)


def test_a_slower_kernel_leaves_the_standard_operators(tmp_path, clock):
    clock.speedup = 0.5
    result = normfuse.optimize(export(tmp_path / "a.onnx"), target="cuda")
    assert fates(result.report) == ["slower"] * 4 and result.report.verdict
    assert result.save(tmp_path / "b.onnx") == [tmp_path / "b.onnx"]


def test_a_kernel_that_cannot_be_built_is_reported_with_its_cause(tmp_path, clock, monkeypatch):
    monkeypatch.setattr(build, "_build", lambda *_: 1 / 0)
    report = normfuse.optimize(export(tmp_path / "a.onnx", 10), target="cuda", skip="*group*").report
    assert fates(report)[1::2] == ["kernel-failed"] * 2 and "ZeroDivisionError" in report.remarks[1].detail


def test_a_released_model_runs(tmp_path):
    folder = Path(__file__).parents[1] / "released/1"
    normfuse.optimize(onnx.load(folder / "cuda.onnx")).save(tmp_path / "model.onnx")
    options, expected = ort.SessionOptions(), np.load(folder / "expected.npz")
    options.register_custom_ops_library(str(tmp_path / "model.ops.so"))
    session = ort.InferenceSession(str(folder / "cuda.onnx"), options, [(gpu.PROVIDER, {"use_tf32": "0"})])
    np.testing.assert_allclose(*session.run(None, {"x": expected["x"]}), expected["y"], rtol=1e-5, atol=1e-5)
