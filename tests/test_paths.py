"""No command loses a file: neither an input's, nor one that it has just written."""

import json
import os
import resource
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest
from onnx import numpy_helper

import normfuse
from normfuse import cli
from normfuse.driver import pipeline
from normfuse.frontends.onnx import files

WIDTH = 32


def write_model(path, location=None, last="Relu"):
    model = onnx.parser.parse_model(
        f'<ir_version: 8, opset_import: ["" : 17]> g (float[2, {WIDTH}] x) => (float[2, {WIDTH}] y)'
        "{ a = Gemm(x, w) n = BatchNormalization(a, g, g, g, g) "
        f"l = LayerNormalization(n, g) y = {last}(l) }}"
    )
    rng = np.random.default_rng(0)
    for name, shape in (("w", (WIDTH, WIDTH)), ("g", WIDTH)):
        model.graph.initializer.append(numpy_helper.from_array(rng.uniform(1, 2, shape).astype("f"), name))
    onnx.save(model, path, "protobuf", save_as_external_data=bool(location), location=location)


def snapshot():
    return {name: Path(name).is_file() and Path(name).read_bytes() for name in os.listdir()}


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(signal, "signal", lambda *_: None)


def status_of(command):
    with pytest.raises(SystemExit) as ending:
        cli.main(command.split())
    return ending.value.code


def in_a_process(command, before="", **options):
    script = f"{before}\nfrom normfuse import cli\ncli.main({command!r}.split())"
    root = str(Path(normfuse.__file__).parent.parent)
    return subprocess.run([sys.executable, "-c", script], env={**os.environ, "PYTHONPATH": root}, **options)


@pytest.mark.parametrize(
    ("command", "victim"),
    [
        ("optimize m.onnx -o weights.json", "the input's external data"),
        ("optimize m.onnx -o o.onnx --report weights.json", "the input's external data"),
        ("optimize m.onnx -o m.onnx --report weights.json", "the input's external data"),
        ("optimize m.onnx -o here/weights.json", "the input's external data"),
        ("optimize m.onnx -o soft.onnx", "the input"),
        ("optimize soft.onnx -o m.onnx", "the input"),
        ("optimize m.onnx -o hard.onnx", "the input"),
        ("optimize m.onnx -o x.npz --inputs x.npz", "the example inputs"),
        ("optimize m.onnx -o r.json --report here/r.json", "the output"),
        ("optimize m.onnx -o o.onnx --report r.html --report r.html", "a report"),
        ("optimize m.onnx -o linked.onnx --target cpu", "the input"),
        ("verify m.onnx hard.onnx --save-failing m.onnx", "the input"),
        ("verify p.pt2 m.onnx --save-failing weights.json", "the input's external data"),
        ("verify m.onnx m.onnx --inputs x.npz --save-failing x.npz", "the example inputs"),
        ("kernels p.pt2 --arch sm_90 -o here/p.pt2", "the input"),
    ],
)
def test_a_collision_is_refused_before_any_work(command, victim, capsys, monkeypatch):
    write_model("m.onnx", "./weights.json")
    np.savez("x.npz", x=np.ones((2, WIDTH), "f"))
    Path("p.pt2").touch()
    os.link("m.onnx", "hard.onnx")
    for link, target in (("soft.onnx", "m.onnx"), ("linked.ops.so", "m.onnx"), ("here", ".")):
        os.symlink(target, link)
    before = snapshot()
    monkeypatch.setattr(files, "load", pytest.fail)
    assert status_of(command) == 2
    assert f"that file is {victim}," in capsys.readouterr().err
    assert snapshot() == before


@pytest.mark.parametrize("command", ["demo --save gone/m.onnx", "demo --save m.pt2"])
def test_the_demo_checks_its_path_first(command, monkeypatch):
    monkeypatch.setattr(normfuse, "optimize", pytest.fail, raising=False)
    monkeypatch.setattr(files, "load", pytest.fail)
    with pytest.raises(normfuse.NormfuseError):
        cli.demo(Path(command.split()[-1]))


@pytest.mark.parametrize("location", ["m.onnx.data", "./m.onnx.data"])
@pytest.mark.parametrize("source", ["m.bak", "other.onnx"])
def test_a_renamed_models_data_is_spared(location, source):
    write_model("m.onnx", location)
    os.rename("m.onnx", "m.bak")
    write_model("other.onnx", "other.data")
    before = snapshot()
    assert status_of(f"optimize {source} -o m.onnx --no-verify") == 0
    assert before.items() < snapshot().items()
    assert normfuse.verify("m.bak", "m.onnx")


def test_save_spares_data_that_the_input_reads_from_another_folder(monkeypatch):
    os.mkdir("out")
    write_model("m.onnx", "out/m.onnx.data")
    data = Path("out/m.onnx.data").read_bytes()
    result = normfuse.optimize("m.onnx", verify=False)
    monkeypatch.chdir("out")
    with pytest.raises(normfuse.NormfuseError, match="external data"):
        result.save("m.onnx.data")
    assert result.save("m.onnx") == [Path("m.onnx"), Path("m.onnx.1.data")]
    assert Path("m.onnx.data").read_bytes() == data


def test_the_inputs_own_name_replaces_it_and_its_data():
    write_model("m.onnx", "m.onnx.data")
    write_model("original.onnx")
    os.symlink(".", "here")
    os.symlink("m.onnx", "latest.onnx")
    names = sorted(os.listdir())
    assert status_of("optimize m.onnx -o here/m.onnx --no-verify") == 0
    assert sorted(os.listdir()) == names
    assert "BatchNormalization" not in [node.op_type for node in onnx.load("latest.onnx").graph.node]
    assert normfuse.verify("original.onnx", "m.onnx")


def test_only_an_input_with_kernels_owns_a_library():
    write_model("m.bak")
    Path("m.ops.so").touch()
    pipeline.check_save("m.bak", None, Path("m.onnx"))
    model = onnx.load("m.bak", "protobuf")
    model.graph.node[-1].domain = "normfuse"
    onnx.save(model, "m.bak", "protobuf")
    with pytest.raises(normfuse.NormfuseError, match="the input's operator library"):
        pipeline.check_save("m.bak", None, Path("m.onnx"))


@pytest.mark.parametrize("failing", ["r.json", "r.html", "m.onnx"])
def test_the_model_and_its_reports_arrive_together_or_not_at_all(failing, monkeypatch):
    write_model("m.onnx", "m.onnx.data")
    Path("r.json").write_text("an earlier report")
    before, replace = snapshot(), os.replace

    def flaky(source, target):
        if target == Path(failing):
            raise OSError(28, "No space left on device")
        replace(source, target)

    monkeypatch.setattr(os, "replace", flaky)
    assert status_of("optimize m.onnx -o m.onnx --no-verify --report r.json --report r.html") == 2
    assert snapshot() == before


def test_reports_name_the_model_the_options_and_the_version(capsys):
    write_model("mine.onnx")
    assert status_of("optimize mine.onnx -o o.onnx --opset 18 --report r.json --report r.html") == 0
    report, page = json.loads(Path("r.json").read_text()), Path("r.html").read_text()
    assert (report["model"], report["normfuse_version"]) == ("mine.onnx", normfuse.__version__)
    assert report["options"]["opset"] == 18
    assert all(text in page for text in ("mine.onnx", normfuse.__version__, "opset: 18"))
    capsys.readouterr()
    assert status_of("verify mine.onnx o.onnx --seed 3 --json") == 0
    verdict = json.loads(capsys.readouterr().out)
    assert (verdict["models"], verdict["options"]["seed"]) == (["mine.onnx", "o.onnx"], 3)


@pytest.mark.parametrize("name", ["SIGHUP", "SIGINT", "SIGXCPU"])
def test_signals_leave_nothing_behind(name):
    """Not even a second one that arrives while the first is being cleaned up after."""
    write_model("m.onnx")
    before = (
        "import shutil, signal; from normfuse.frontends.onnx import files\n"
        f"signal.signal(signal.{name}, signal.SIG_DFL)\n"
        f"files.serialize = lambda model: signal.raise_signal(signal.{name})\n"
        "remove = shutil.rmtree\n"
        "shutil.rmtree = lambda *a, **k: (signal.raise_signal(signal.SIGUSR1), remove(*a, **k))"
    )
    done = in_a_process("optimize m.onnx -o o.onnx --no-verify --report r.json", before)
    assert done.returncode == 128 + getattr(signal, name)
    assert os.listdir() == ["m.onnx"]


@pytest.mark.parametrize(
    ("command", "status"),
    [
        ("verify m.onnx m.onnx", 0),
        ("verify m.onnx b.onnx --json", 1),
        ("--help", 2),
        ("inspect gone.onnx", 2),
    ],
)
def test_a_closed_pipe_is_no_verdict(command, status):
    write_model("m.onnx")
    write_model("b.onnx", last="Abs")
    reading, writing = os.pipe()
    os.close(reading)
    with open(writing, "wb") as pipe:
        assert in_a_process(command, stdout=pipe, stderr=pipe).returncode == status


def test_a_limit_on_file_sizes_does_not_end_the_process_inside_the_compiler(tmp_path, monkeypatch):
    write_model("m.onnx")
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cold"))
    limit = f"import resource; resource.setrlimit({resource.RLIMIT_FSIZE}, (2000, 2000))"
    done = in_a_process("optimize m.onnx -o o.onnx --target cpu", limit, capture_output=True, text=True)
    assert (done.returncode, done.stderr.count("\n")) == (2, 1)
    assert "file too large" in done.stderr
