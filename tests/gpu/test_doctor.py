"""`normfuse doctor --benchmark` from a bundle, with no compiler. Its models and cases are made small."""

import json
import subprocess
import sys

import torch

from normfuse import doctor
from normfuse.kernels.cuda import build

SMALLER = """
from dataclasses import replace
from functools import partial
import os, sys, torch
from normfuse.support import timing
from normfuse.cli import main
from normfuse.doctor import benchmark, cases, models

group = next(case for case in cases.CASES["cuda"] if case.channels_last and case.shape[1] == 320)
response = next(case for case in cases.CASES["cuda"] if case.spec.kind == "response")
cases.CASES["cuda"][:] = [replace(group, shape=(1, 320, 2, width)) for width in (2, 4)]
cases.CASES["cuda"].append(replace(response, shape=(1, 2, 2, 384)))
if "EMULATOR_FOLDER" in os.environ:
    benchmark.replayed = lambda function: function  # The emulator has no graphs.
models.MODELS["cuda"][:] = [models.Model("encoder", lambda: models.encoder(64, 1), (1, 3, 64), torch.float16)]
models.SMALL = replace(models.SMALL, shape=(1, 4, 2, 32))
timing.compare = lambda a, b, **_: (a(), b(), timing.PairedTimes((2.0, 2.0), (1.0, 1.0)))[2]
torch.compile = partial(torch.compile, backend="eager")  # Triton has no stand-in.
if "doctor" in sys.argv:
    sys.modules.update(dict.fromkeys("tvm tvm_ffi llvmlite cuda.bindings".split()))
main()
"""


def normfuse(*arguments):
    run = subprocess.run([sys.executable, "-c", SMALLER, *arguments], capture_output=True, text=True)
    assert run.returncode == 0, run.stdout + run.stderr
    return run.stdout


def test_runs_from_a_bundle_alone(tmp_path, monkeypatch):
    architecture = "sm_{}{}".format(*torch.cuda.get_device_capability())
    normfuse("kernels", "--benchmark", "--arch", architecture, "-o", tmp_path / "kernels.zip")
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    found = json.loads(normfuse("doctor", "--benchmark", "--json", "--bundle", tmp_path / "kernels.zip"))
    checks = {check["name"]: check for check in found["checks"]}
    assert checks["PyTorch on the CPU"]["remedy"].startswith("pip install 'apache-tvm")
    assert "2 fused" in checks[f"PyTorch on cuda:0, {torch.cuda.get_device_name(0)}"]["detail"]
    assert [(each["name"][:9], list(each["speedups"])) for each in found["benchmark"]] == [
        ("encoder", ["eager"]),
        *[
            (name, ["eager", "torch.compile", "copy"])
            for name in ("GroupNorm", "GroupNorm", "GELU+GRN ", "GroupNorm")
        ],
    ]
    assert found["benchmark"][-1]["name"].endswith("geometric mean of 2 shapes")


def test_tries_real_widths_in_onnx_runtime(emulator, clock, monkeypatch):
    def check():
        return doctor._check("cuda", lambda: doctor._onnx_job("cuda"))

    make = build._build
    with monkeypatch.context() as patch:
        patch.setattr(build, "_build", lambda v, to: 1 / 0 if v.spec.channels == 4096 else make(v, to))
        assert check().status == "failed"
    found = check()
    assert found.status == "ok" and "7 fused" in found.detail
