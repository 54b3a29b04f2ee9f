"""`--target cuda` on an ONNX file, where ONNX Runtime has a GPU."""

import json
import re
from dataclasses import replace
from pathlib import Path

import numpy as np
import onnx
import onnx_ir as ir
import onnxruntime as ort
import pytest
import torch
from torch import nn

import normfuse
from normfuse.doctor.models import vae_decoder
from normfuse.formats.kernel_spec import decode
from normfuse.kernels import c_compiler
from normfuse.kernels.cuda import build, nvrtc
from normfuse.runtime.cuda_driver import system_driver
from normfuse.support import timing
from normfuse.verification.onnx import gpu
from normfuse.verification.onnx.operator import Operator
from tests.gpu.test_torch_job import command, fates
from tests.verification.onnx_text import model, normal

pytestmark = pytest.mark.skipif(gpu.obstacle() is not None, reason="needs the CUDA provider")


class Block(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.group, self.linear, self.norm = nn.GroupNorm(2, 4), nn.Linear(width, width), nn.LayerNorm(width)

    def forward(self, x):
        x = nn.functional.silu(self.group(x))
        return self.norm(x + self.linear(x))


def export(path, width=64):
    net, axes = nn.Sequential(Block(width), Block(width)).eval(), {"x": {0: "batch"}}
    x = torch.randn(2, 4, width)
    torch.onnx.export(net, (x,), path, input_names=["x"], dynamic_axes=axes, opset_version=17, dynamo=False)
    return path


def spy(monkeypatch, owner, name, watch):
    real = getattr(owner, name)
    monkeypatch.setattr(owner, name, lambda *arguments: (watch(*arguments), real(*arguments))[1])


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


def test_a_kernel_that_cannot_be_built_is_reported_and_spoils_no_other(tmp_path, clock, monkeypatch):
    make = build._build
    monkeypatch.setattr(build, "_build", lambda v, to: 1 / 0 if v.spec.kind == "layer" else make(v, to))
    report = normfuse.optimize(export(tmp_path / "a.onnx", 10), target="cuda").report
    assert fates(report) == ["fused", "kernel-failed"] * 2 and "ZeroDivisionError" in report.remarks[1].detail


def test_a_schedule_with_a_wrong_result_is_dropped(clock, monkeypatch):
    make = build._build

    def right_only_in_the_last_schedule(variant, architecture):
        spec = variant.spec if variant.spec.schedule == 2 else replace(variant.spec, eps=1.0)
        return make(replace(variant, spec=spec), architecture)

    monkeypatch.setattr(build, "_build", right_only_in_the_last_schedule)
    text = "g (float[2, 14] x) => (float[2, 14] y) { n = LayerNormalization(x, weight) y = Tanh(n) }"
    result = normfuse.optimize(model(text, weight=normal(14)), np.zeros((2, 14), "f"), target="cuda")
    assert fates(result.report) == ["fused"] and result.report.verdict
    (node,) = ir.from_proto(result.model).graph
    assert decode(node.attributes.get_string("spec")).schedule == 2


def test_a_kernel_in_a_branch_is_tried(clock):
    text = """g (float[2, 64] x, bool c) => (float[2, 64] y) { y = If(c) <
        then_branch = a () => (float[2, 64] t) { e = Neg(x) n = LayerNormalization(e, weight) t = Tanh(n) },
        else_branch = b () => (float[2, 64] f) { f = Neg(x) }> }"""
    report = normfuse.optimize(model(text, weight=normal(64)), target="cuda").report
    assert "2.00x" in report.remarks[0].detail and report.verdict


def test_work_and_memory_do_not_grow_with_the_number_of_kernels(tmp_path, emulator, clock, monkeypatch):
    """On a decoder of static shapes, whose group norms are spelled with reshapes."""
    from tests.emulator.cuda_provider import usage

    decoder, x, path = vae_decoder((32, 32)).eval(), torch.randn(1, 4, 16, 16), tmp_path / "a.onnx"
    torch.onnx.export(decoder, (x,), path, opset_version=17, dynamo=False)
    system_driver()  # Its launcher is built once for all models.
    links, sources, on_the_cpu = [], [], []
    spy(monkeypatch, c_compiler, "_link", links.append)
    spy(monkeypatch, nvrtc, "compile_source", lambda source, *_: sources.append(source))
    spy(monkeypatch, Operator, "__call__", lambda _, operands, wide: on_the_cpu.append(np.shape(operands[0])))
    build.program_for.cache_clear()
    usage.reset()
    result = normfuse.optimize(path, target="cuda")
    result.save(tmp_path / "b.onnx")
    assert result.report.verdict and result.report.counts["fused"] == 18
    assert len(links) <= 2 and 0 < len(sources) == len(set(sources))
    assert usage.most_sessions == 2 and usage.most_bytes < 4 * path.stat().st_size and not usage.alive
    # Only the run that measures rounding noise goes node by node at the real size.
    assert on_the_cpu.count(x.shape) == 1 and on_the_cpu.count((1, 32, 32, 32)) < 60


def test_a_model_that_is_slower_as_a_whole_loses_its_kernels(tmp_path, emulator, clock, monkeypatch):
    launches = []

    def compare_in_turns(*loaders, **_):
        for load in loaders:
            run, launched = load(), len(emulator.launches)
            run()
            launches.append(len(emulator.launches) - launched)
        return timing.PairedTimes((0.9,), (1.0,))

    monkeypatch.setattr(timing, "compare_in_turns", compare_in_turns)
    result = normfuse.optimize(export(tmp_path / "a.onnx"), target="cuda")
    assert fates(result.report) == ["slower"] * 4 and result.report.verdict
    assert launches[:2] == [0, 4]


def test_the_manual_shows_how_to_run_it(tmp_path, emulator, clock, monkeypatch):
    manual = (Path(__file__).parents[2] / "docs/onnx.md").read_text()
    (snippet,) = [code for code in re.findall(r"```python(.*?)```", manual, re.DOTALL) if ".ops.so" in code]
    monkeypatch.chdir(tmp_path)
    normfuse.optimize(export("a.onnx"), target="cuda").save("optimized.onnx")
    exec(snippet, names := {})
    emulator.driver.emulator_reset()
    names["session"].run(None, {"x": normal(2, 4, 64)})
    assert len(emulator.launches) == 4


def test_a_released_model_runs(tmp_path):
    folder = Path(__file__).parents[1] / "released/1"
    normfuse.optimize(onnx.load(folder / "cuda.onnx")).save(tmp_path / "model.onnx")
    options, expected = ort.SessionOptions(), np.load(folder / "expected.npz")
    options.register_custom_ops_library(str(tmp_path / "model.ops.so"))
    session = ort.InferenceSession(str(folder / "cuda.onnx"), options, [(gpu.PROVIDER, {"use_tf32": "0"})])
    np.testing.assert_allclose(*session.run(None, {"x": expected["x"]}), expected["y"], rtol=1e-5, atol=1e-5)
