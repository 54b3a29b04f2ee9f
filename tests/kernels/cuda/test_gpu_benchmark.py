"""As much of `python -m benchmarks.gpu` as runs with no GPU."""

import json
import subprocess
import sys
from pathlib import Path

import torch

from benchmarks.gpu import measure
from normfuse.kernels.cuda import bundle
from normfuse.kernels.cuda.catalogue import BENCHMARKED, TESTED, VARIANTS

WITHOUT_COMPILERS = """
import sys
sys.modules.update(dict.fromkeys("tvm tvm_ffi llvmlite onnx onnx_ir onnxruntime cuda.bindings".split()))
import benchmarks.gpu.__main__ as command
command.BENCHMARKED = []
command.main()
"""


def command(folder, variants):
    major, minor = torch.cuda.get_device_capability() if torch.cuda.is_available() else (9, 0)
    bundle.write(variants, f"sm_{major}{minor}", folder / "kernels.zip")
    arguments = [folder / "kernels.zip", "-o", folder / "results.json", "-k", "every_plan and narrow"]
    root = Path(__file__).parents[3]
    return subprocess.run(
        [sys.executable, "-c", WITHOUT_COMPILERS, *arguments], cwd=root, capture_output=True, text=True
    )


def test_a_bundle_is_small_and_runs_without_any_compiler(tmp_path):
    run = command(tmp_path, VARIANTS)
    assert run.returncode == 0, run.stdout + run.stderr
    assert (tmp_path / "kernels.zip").stat().st_size < 30e6
    assert list(json.loads((tmp_path / "results.json").read_text())["tests"].values()) == ["passed"]


def test_refuses_a_bundle_that_lacks_kernels(tmp_path):
    run = command(tmp_path, [TESTED["rows"]])
    assert run.returncode == 2 and "lacks kernels" in run.stderr


def test_a_case_calls_its_own_kernel_and_is_held_to_its_targets(emulated_gpu, monkeypatch):
    monkeypatch.setattr(torch, "compile", lambda module, dynamic: module)
    monkeypatch.setattr(torch.cuda, "synchronize", lambda: None)
    monkeypatch.setattr(measure, "CALLS", 1)
    variant = next(v for v, _ in BENCHMARKED if v.spec.kind == "group" and v.layout == "last")
    result = measure.measure(variant, (1, 320, 2, 2), device="cpu", modes=[measure.as_called], seconds=0)
    assert {call[0] for call in emulated_gpu.calls} == {variant}
    assert json.loads(json.dumps(result))["as_called"]["met"].keys() == {"eager", "compile"}
