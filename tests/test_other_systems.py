"""Windows and macOS, as far as Linux can play them: with the names that Python lacks there taken away."""

import shutil
import subprocess
import sys
from pathlib import Path

import onnx

from normfuse.demo import demo_model

ROOT = Path(__file__).parents[1]

# The libraries come first, since they have builds of their own for each system.
ELSEWHERE = """
import mmap, os, signal, sys, numpy, onnx, onnx_ir, onnxruntime, rich.console, typer
for module, names in {
    os: "fork forkpty register_at_fork memfd_create sched_getaffinity uname sysconf",
    signal: "SIGALRM SIGBUS SIGCHLD SIGHUP SIGKILL SIGPIPE SIGQUIT SIGUSR1 alarm pthread_sigmask setitimer",
    mmap: "MADV_HUGEPAGE MAP_PRIVATE PROT_READ",
}.items():
    for name in names.split():
        delattr(module, name)
signal.valid_signals = lambda: {signal.SIGABRT, signal.SIGINT, signal.SIGSEGV, signal.SIGTERM}
"""
COMMAND = "from normfuse.cli import main; main()"


def python(code, *arguments, folder):
    run = subprocess.run([sys.executable, "-c", code, *arguments], cwd=folder, capture_output=True, text=True)
    assert "Traceback" not in run.stderr and "AttributeError" not in run.stdout + run.stderr, run.stderr
    return run.returncode, " ".join((run.stdout + run.stderr).split())


def test_onnx_needs_linux_only_for_kernels(tmp_path):
    onnx.save(demo_model(), tmp_path / "a.onnx")

    def command(line):
        return python(ELSEWHERE + COMMAND, *line.split(), folder=tmp_path)

    assert command("optimize a.onnx -o b.onnx")[0] == command("verify a.onnx b.onnx")[0] == 0
    assert command("optimize a.onnx -o half.onnx --dtype float16")[0] == 0
    status, text = command("optimize a.onnx -o c.onnx --target cpu")
    assert status and "Kernels need Linux, so use the portable target" in text
    assert not (tmp_path / "c.onnx").exists()


def test_a_module_keeps_its_folds_and_says_why_it_has_no_kernel(tmp_path):
    job = """
import normfuse
from normfuse.doctor import examine
from normfuse.doctor.models import SMALL
report = normfuse.optimize(*SMALL.on("cpu")).report
assert report.verdict and report.counts["folded"] == 1
print(report.remarks[1].detail, [check.status for check in examine(benchmark=False)])
"""
    status, text = python("import torch._dynamo" + ELSEWHERE + job, folder=tmp_path)
    assert status == 0 and "Kernels need Linux" in text and str(["ok", *["missing"] * 4]) in text


def test_a_checkout_without_symlinks_runs(tmp_path):
    shutil.copytree(ROOT / "passes", tmp_path / "passes")
    shutil.copytree(ROOT / "normfuse", tmp_path / "normfuse", ignore=shutil.ignore_patterns("passes"))
    (tmp_path / "normfuse/passes").write_text("../passes")
    status, text = python("import normfuse.passes.compiler as it; print(it.__file__)", folder=tmp_path)
    assert status == 0 and Path(text).samefile(tmp_path / "passes/compiler.py")
