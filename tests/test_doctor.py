"""What a machine with no GPU is told. tests/gpu has the rest."""

import ctypes.util
import json
from functools import partial

import onnxruntime as ort
import pytest
import torch

import normfuse
from normfuse.cli import main
from normfuse.demo import demo_model
from normfuse.doctor import benchmark, cases, models
from normfuse.kernels import cpu
from normfuse.runtime import cpu as cpu_runtime
from normfuse.runtime import torch as operators
from normfuse.verification.onnx import gpu

pytestmark = pytest.mark.skipif(ctypes.util.find_library("cuda"), reason="this machine has an NVIDIA driver")


def doctor(capsys, *arguments):
    with pytest.raises(SystemExit) as ending:
        main(["doctor", *arguments])
    return ending.value.code, capsys.readouterr().out


@pytest.fixture
def fresh_provider():
    gpu.obstacle.cache_clear()
    yield
    gpu.obstacle.cache_clear()


def test_runs_what_is_present_and_times_it(capsys, monkeypatch):
    monkeypatch.setitem(cases.CASES, "cpu", cases.CASES["cpu"][1:2])
    monkeypatch.setitem(models.MODELS, "cpu", [models.SMALL])
    monkeypatch.setattr(benchmark, "SECONDS", 0)
    monkeypatch.setattr(torch, "compile", partial(torch.compile, backend="eager"))  # Inductor takes long.
    status, text = doctor(capsys, "--json", "--benchmark")
    found = json.loads(text)
    assert status == 0 and [c["status"] for c in found["checks"]] == ["ok", "ok", "missing", "ok", "missing"]
    assert [list(each["speedups"]) for each in found["benchmark"]] == [
        ["eager"],
        ["eager", "torch.compile", "copy"],
    ]


def test_names_what_is_missing_or_broken(capsys, monkeypatch, fresh_provider):
    monkeypatch.setenv("CC", "no-such-compiler")
    monkeypatch.setattr(gpu, "distributions", lambda name: [name])
    monkeypatch.setattr(cpu_runtime, "load", lambda _: cpu.no_such_function())
    monkeypatch.setattr(operators, "_plans", {})
    status, text = doctor(capsys)
    assert status == 2
    assert "Run: apt-get install gcc" in text and f"Run: {gpu.REINSTALL}" in text
    assert "failed   PyTorch on the CPU: group norm: its kernel cannot run here: AttributeError" in text


def test_a_cuda_provider_with_no_driver_is_inconclusive(monkeypatch, fresh_provider):
    monkeypatch.setattr(ort, "get_available_providers", lambda: [gpu.PROVIDER, "CPUExecutionProvider"])
    report = normfuse.optimize(demo_model(), target="cuda").report
    assert report.counts["fused"] and "failed-check" not in [remark.reason for remark in report.remarks]
    assert report.verdict.status == "inconclusive" and "CUDA provider" in report.verdict.cause
