import json
import os
import pickle
import pty
import signal
import subprocess
import sys
import zipfile
from contextlib import suppress
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import onnx
import pytest
import torch

import normfuse
from normfuse import cli
from normfuse.demo import demo_model
from normfuse.passes.ir.text import parse

IMAGE = np.random.default_rng(0).random((2, 3, 128, 128), np.float32)


@pytest.fixture
def run(tmp_path, monkeypatch, capfd):
    """Runs a command line in a folder that holds the demo's model as m.onnx."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(signal, "signal", lambda *_: None)
    onnx.save(demo_model(), "m.onnx")

    def run(command):
        with pytest.raises(SystemExit) as ending:
            cli.main(command.split())
        out, err = capfd.readouterr()
        return SimpleNamespace(status=ending.value.code, out=out, err=err)

    return run


def save_text_model(path, body):
    header = '<ir_version: 8, opset_import: ["" : 17]> g (float[2, 8] x) => (float[2, 8] y)'
    onnx.save(onnx.parser.parse_model(f"{header} {{ {body} }}"), path)


def save_program(path):
    torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.Linear(8, 64), torch.nn.BatchNorm1d(64), torch.nn.LayerNorm(64))
    model(torch.randn(16, 8))
    torch.export.save(torch.export.export(model.eval(), (torch.randn(4, 8),)), path)


def test_demo(run):
    done = run("demo --save demo.onnx")
    assert (done.status, done.err) == (0, "")
    for phrase in ("13 norms: 11 folded, 2 kept", "Equivalent", "before", "after", "Speed-up"):
        assert phrase in done.out
    assert len(onnx.load("demo.onnx").graph.node) == len(demo_model().graph.node)


def test_optimize_writes_the_model_and_its_reports(run):
    np.savez("x.npz", image=IMAGE)
    done = run("optimize m.onnx -o out.onnx --inputs x.npz --skip block1 --report r.json --report r.html")
    assert (done.status, done.err) == (0, "")
    assert "Wrote out.onnx, r.json, r.html" in done.out
    assert "\x1b" not in done.out
    report = json.loads(Path("r.json").read_text())
    assert report["verdict"]["status"] == "equivalent"
    assert "example 2x3x128x128" in report["verdict"]["cases"]
    assert {r["name"][:6] for r in report["remarks"] if r["reason"] == "skipped"} == {"block1"}
    assert "block2.bn3x3" in Path("r.html").read_text()
    assert "block2.bn3x3" not in [node.name for node in onnx.load("out.onnx").graph.node]


def test_optimize_in_place_without_a_check(run):
    done = run("optimize m.onnx -o m.onnx --no-verify --opset 18")
    assert done.status == 0
    assert "not checked" in done.out
    assert onnx.load("m.onnx").opset_import[0].version == 18


def test_inspect_writes_nothing(run):
    report = json.loads(run("inspect m.onnx --json").out)
    listing = run("inspect m.onnx").out
    assert report["counts"]["folded"] == 11
    assert all(remark["name"] in listing for remark in report["remarks"])
    assert os.listdir() == ["m.onnx"]


@pytest.mark.parametrize(
    ("a", "b", "flags", "status", "word"),
    [
        ("y = Relu(x)", "zero = Sub(x, x) y = Max(x, zero)", "", 0, "equivalent"),
        ("y = Relu(x)", "y = Abs(x)", "", 1, "different"),
        ("y = Relu(x)", "y = Abs(x)", "--atol 100", 0, "equivalent"),
        ("y = RandomNormalLike(x)", "y = RandomNormalLike(x)", "", 0, "equivalent"),
        ("y = RandomNormalLike(x)", "y = RandomUniformLike(x)", "", 3, "inconclusive"),
        ("y = Relu(x)", "y = LeakyRelu(x)", "--min-cosine 0.99 --min-top1 0.5", 0, "equivalent"),
        ("y = Relu(x)", "y = Abs(x)", "--min-cosine 0.99", 1, "different"),
    ],
)
def test_the_verdict_is_the_exit_status(run, a, b, flags, status, word):
    save_text_model("a.onnx", a)
    save_text_model("b.onnx", b)
    done, as_json = run(f"verify a.onnx b.onnx {flags}"), run(f"verify a.onnx b.onnx {flags} --json")
    assert done.status == as_json.status == status
    assert done.out.lower().startswith(word)
    assert json.loads(as_json.out)["status"] == word


def test_a_failing_input_can_be_replayed(run):
    save_text_model("a.onnx", "y = Relu(x)")
    save_text_model("b.onnx", "y = Abs(x)")
    assert run("verify a.onnx b.onnx --save-failing x.npz").status == 1
    assert (np.load("x.npz")["x"] < 0).any()
    assert run("verify a.onnx b.onnx --inputs x.npz").status == 1


def test_verify_takes_every_file_of_inputs_and_writes_reports(run):
    save_text_model("a.onnx", "y = Relu(x)")
    save_text_model("b.onnx", "y = Abs(x)")
    run("verify a.onnx b.onnx --save-failing bad.npz")
    os.mkdir("data")
    np.save("data/good.npy", np.abs(np.load("bad.npz")["x"]).astype(np.float64))
    verify = "verify a.onnx b.onnx --atol 0"
    assert run(f"{verify} --inputs data").status == 0
    assert run(f"{verify} --inputs bad.npz --inputs data").status == 1
    assert run(f"{verify} --inputs data --inputs bad.npz --report r.json --report r.html").status == 1
    assert "bad.npz" in json.loads(Path("r.json").read_text())["cause"]
    assert "bad.npz" in Path("r.html").read_text()
    assert run(f"{verify} --inputs data --save-failing data/good.npy").status == 2
    assert run("bench a.onnx b.onnx --inputs data --inputs bad.npz").status == 2


def test_optimize_checks_every_file_of_inputs(run):
    save_program("m.pt2")
    os.mkdir("data")
    for rows in "ab":
        np.savez(f"data/{rows}.npz", input=np.random.default_rng(ord(rows)).random((4, 8), np.float32))
    assert run("optimize m.pt2 -o out.pt2 --inputs data --report r.json").status == 0
    assert json.loads(Path("r.json").read_text())["verdict"]["cases"][-1] == "sample b.npz 4x8"
    assert run("optimize m.pt2 -o data/b.npz --inputs data").status == 2


def test_bench_finds_a_norm_that_is_spelled_out(run):
    save_text_model("a.onnx", "s = Mul(x, x) m = ReduceMean<axes=[1]>(s) r = Sqrt(m) y = Div(x, r)")
    save_text_model("b.onnx", "y = Relu(x)")
    measured = json.loads(run("bench a.onnx b.onnx --seconds 0 --json").out)
    assert (measured["a"]["norm_share"], measured["b"]["norm_share"]) == (1, 0)
    assert measured["pairs"] >= 10
    assert measured["speedup"]["lower_quartile"] <= measured["speedup"]["upper_quartile"]


def test_pt2_in_and_out(run):
    save_program("m.pt2")
    np.savez("x.npz", input=np.ones((4, 8), np.float32))
    assert "1 folded" in run("optimize m.pt2 -o out.pt2 --inputs x.npz").out
    assert "aten.batch_norm" not in str(torch.export.load("out.pt2").graph)
    assert run("verify m.pt2 out.pt2").status == 0
    assert 0 < json.loads(run("bench m.pt2 out.pt2 --seconds 0 --json").out)["a"]["norm_share"] < 1


def test_kernels_bundles_a_programs_kernels(run):
    save_program("m.pt2")
    assert run("kernels m.pt2 --arch sm_90 -o k.zip").status == 0
    with zipfile.ZipFile("k.zip") as bundle:
        assert len(bundle.namelist()) > 1


@pytest.mark.parametrize(
    ("command", "cause"),
    [
        ("optimize gone.onnx -o out.onnx", "no such file"),
        ("optimize cut.onnx -o out.onnx", "truncated"),
        ("optimize weights.pth -o out.onnx", "pickled checkpoint"),
        ("optimize weights.pt2 -o out.pt2", "pickled checkpoint"),
        ("optimize m.onnx -o gone/out.onnx", "no folder gone"),
        ("optimize m.onnx -o .", "is a folder"),
        ("optimize m.onnx -o out.pt2", "end the name in .onnx"),
        ("optimize m.onnx -o out.onnx --report r.txt", ".json or .html"),
        ("optimize m.onnx -o out.onnx --opset 9", "opset 17 to 9"),
        ("optimize m.onnx -o out.onnx --shape image=1,x", "not a shape"),
        ("optimize m.onnx -o out.onnx --shape pixels=1,3", "no input 'pixels'"),
        ("optimize m.onnx -o out.onnx --inputs small.npz", "has the shape"),
        ("optimize m.onnx -o out.onnx --inputs cut.onnx", "not an .npz"),
        ("inspect cut.onnx --json", "truncated"),
        ("verify m.onnx cut.onnx", "truncated"),
        ("bench m.onnx other.onnx", "cannot be run"),
        ("kernels --arch sm_90 -o k.zip", "nothing to build"),
        ("kernels m.onnx --arch sm_90 -o k.zip", "needs no bundle"),
    ],
)
def test_bad_input_gets_one_sentence_and_writes_nothing(run, command, cause):
    Path("cut.onnx").write_bytes(Path("m.onnx").read_bytes()[:9000])
    for name in ("weights.pth", "weights.pt2"):
        Path(name).write_bytes(pickle.dumps({"weight": 1.0}))
    np.savez("small.npz", image=IMAGE[0])
    save_text_model("other.onnx", "y = Relu(x)")
    before = sorted(os.listdir())
    done = run(command)
    assert (done.status, done.out, done.err.count("\n")) == (2, "", 1)
    assert cause in done.err
    assert sorted(os.listdir()) == before


@pytest.mark.parametrize("command", ["", "optimize m.onnx", "inspect m.onnx --target tpu", "compile"])
def test_bad_usage(run, command):
    assert run(command).status == 2


def test_a_fault_of_ours_does_not_read_as_a_verdict(run, monkeypatch):
    monkeypatch.setattr(normfuse, "verify", lambda *_, **__: 1 / 0, raising=False)
    done = run("verify m.onnx m.onnx")
    assert done.status == 2
    assert "ZeroDivisionError" in done.err
    assert "Traceback" not in done.err
    assert "Traceback" in run("--debug verify m.onnx m.onnx").err


def test_termination_while_writing_leaves_nothing_behind(run):
    script = (
        "import os, signal; from normfuse import cli; from normfuse.frontends.onnx import files\n"
        "files.serialize = lambda model: os.kill(os.getpid(), signal.SIGTERM)\n"
        "cli.main('optimize m.onnx -o out.onnx --no-verify'.split())"
    )
    assert subprocess.run([sys.executable, "-c", script]).returncode == 128 + signal.SIGTERM
    assert os.listdir() == ["m.onnx"]


def test_a_terminal_gets_progress_and_colour(run):
    screen, device = pty.openpty()
    command = [sys.executable, "-m", "normfuse", "inspect", "m.onnx"]
    shown = b""
    with subprocess.Popen(command, stdout=device, stderr=device, env={"TERM": "xterm"}):
        os.close(device)
        with open(screen, "rb", buffering=0) as stream, suppress(OSError):
            while chunk := stream.read(4096):
                shown += chunk
    assert b"Inspecting m.onnx" in shown
    assert b"\x1b[32mfolded" in shown


def test_inspect_prints_the_ir(run):
    before, after = run("inspect m.onnx --ir recognize"), run("inspect m.onnx --ir")
    assert (before.status, after.status) == (0, 0)
    assert len(parse(before.out)) > len(parse(after.out)) and "# batch norm" in before.out


@pytest.mark.parametrize(
    ("options", "message"),
    [("--ir flod", "no pass 'flod'"), ("fold", "add --ir"), ("--ir --json", "no JSON")],
)
def test_inspect_refuses_a_wrong_use_of_ir(run, options, message):
    result = run(f"inspect m.onnx {options}")
    assert result.status == 2 and message in result.err
