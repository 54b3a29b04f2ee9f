"""Operator libraries in a fleet: on other processors, side by side, replaced, and in old runtimes."""

import os
import re
import shutil
import subprocess
import sys
import threading
from dataclasses import replace
from pathlib import Path

import numpy as np
import onnx
import onnx_ir as ir
import onnxruntime as ort
import pytest

import normfuse
from normfuse.errors import NormfuseError
from normfuse.kernels.cpu.processor import LEVEL_VARIABLE, SSE2, host_processor, supported_processors
from normfuse.kernels.ort_library import cpu, library_for
from normfuse.verification.onnx.library import register_shipped
from normfuse.verification.running.dataflow import CannotRun
from tests.kernels.cases import BLOCK, GROUP, LAYER, T5, Case, assert_right
from tests.kernels.test_ort_library import model_of, run, session_of

OLDEST_RUNTIME = "1.17.0"
ROWS, HALVES = Case(LAYER, (67, 768)), Case(T5, (33, 520))
on_x86 = pytest.mark.skipif(SSE2 not in supported_processors(), reason="only x86-64 has levels")


def library(case):
    return library_for(model_of(case))


def options_with(*libraries):
    options = ort.SessionOptions()
    for path in libraries:
        options.register_custom_ops_library(str(path))
    return options


def session(case, options):
    return ort.InferenceSession(ir.to_proto(model_of(case)).SerializeToString(), options)


def assert_runs(case, session):
    assert_right(case.spec, case.operands(), run(session, case))


# ---- Levels


@pytest.fixture
def every_level(monkeypatch):
    monkeypatch.delenv(LEVEL_VARIABLE)


@on_x86
@pytest.mark.parametrize("case", [ROWS, HALVES], ids=str)
def test_one_library_runs_at_each_level(every_level, monkeypatch, tmp_path, case):
    built, results = library(case), {}
    for name in ["", *(processor.name for processor in supported_processors())]:
        monkeypatch.setenv(LEVEL_VARIABLE, name)
        outputs = run(session(case, options_with(shutil.copy(built, tmp_path / f"{name}.so"))), case)
        assert_right(case.spec, case.operands(), outputs)
        results[name] = outputs[0].tobytes()
    # Each level adds in its own order, so the last bits tell which one ran.
    assert results.pop("") == results[supported_processors()[0].name]
    assert case is HALVES or len(set(results.values())) == len(results)


@on_x86
def test_a_level_that_the_processor_lacks_is_passed_over(every_level, monkeypatch):
    # No CPU has both AVX-512 and AMD's retired XOP.
    demanding = replace(host_processor(), features=("xop", "avx512f"))
    monkeypatch.setattr(cpu, "library_processors", lambda: (SSE2,))
    plain = run(session_of(model_of(ROWS)), ROWS)
    if demanding.name != SSE2.name:
        monkeypatch.setattr(cpu, "library_processors", lambda: (demanding, SSE2))
        np.testing.assert_array_equal(run(session_of(model_of(ROWS)), ROWS), plain)
    monkeypatch.setattr(cpu, "library_processors", lambda: (demanding,))
    with pytest.raises(Exception, match="one level that this CPU lacks"):
        session_of(model_of(ROWS))


def test_an_unknown_level_is_named(monkeypatch, tmp_path):
    copy = shutil.copy(library(ROWS), tmp_path)
    monkeypatch.setenv(LEVEL_VARIABLE, "avx3")
    with pytest.raises(NormfuseError, match=f"{LEVEL_VARIABLE} is avx3"):
        library(ROWS)
    with pytest.raises(Exception, match=f"{LEVEL_VARIABLE} names a level"):
        options_with(copy)


@on_x86
@pytest.mark.parametrize("device", ["cpu", "cuda"])
def test_needs_no_newer_system_than_the_runtime_does(every_level, device):
    built = library_for(model_of(HALVES, device=device))
    symbols = subprocess.check_output(["readelf", "--dyn-syms", "-W", built], text=True)
    needed = re.findall(r"GLOBAL .* UND (\w+)(?:@GLIBC_2\.(\d+))?", symbols)
    assert needed and not [name for name, minor in needed if not minor or int(minor) > 27]


# ---- Several libraries


def test_libraries_share_options(tmp_path):
    twin = shutil.copy(library(ROWS), tmp_path)
    options = options_with(library(ROWS), library(HALVES), library(ROWS), twin)
    for case in (ROWS, HALVES):
        assert_runs(case, session(case, options))
    with pytest.raises(Exception, match="not a registered function/op"):
        session(HALVES, options_with(library(ROWS)))


@pytest.mark.parametrize("order", [1, -1])
def test_libraries_that_built_one_kernel_for_other_shapes_share_options(order):
    cases = [Case(GROUP, (4, 30, 1)), Case(GROUP, (2, 30, 9, 9), {"residual": (2, 30, 1, 1)})]
    options = options_with(*map(library, cases[::order]))
    for case in cases:
        assert_runs(case, session(case, options))


def test_options_that_are_copied_from_a_session_take_the_library_again():
    options = options_with(library(ROWS))
    for _ in range(3):
        options = session(ROWS, options).get_session_options()
        for case in (ROWS, HALVES, ROWS):
            options.register_custom_ops_library(str(library(case)))
        assert_runs(HALVES, session(HALVES, options))


# ---- A new library at the same path


def test_a_half_written_library_is_refused_at_its_first_load(tmp_path):
    content = library(ROWS).read_bytes()
    paths = [tmp_path / f"{length}.so" for length in range(10, len(content) - 64, 997)]
    for path in paths:
        path.write_bytes(content[: int(path.stem)])
    script = """if True:
        import sys, onnxruntime
        for path in sys.argv[1:]:
            try:
                onnxruntime.SessionOptions().register_custom_ops_library(path)
            except Exception:
                print("refused")"""
    assert subprocess.check_output([sys.executable, "-c", script, *paths]).count(b"refused") == len(paths)
    with pytest.raises(CannotRun, match="is cut short"):
        register_shipped(ort.SessionOptions(), paths[-1], (), lambda: library(ROWS))


def test_a_stripped_library_runs(tmp_path):
    subprocess.run(["strip", library(ROWS), "-o", tmp_path / "stripped.so"], check=True)
    assert_runs(ROWS, session(ROWS, options_with(tmp_path / "stripped.so")))


def rename_over(source, path):
    os.replace(shutil.copy(source, path.with_suffix(".new")), path)


@pytest.mark.parametrize("install", [rename_over, shutil.copyfile])
def test_a_server_loads_a_new_library_while_the_old_one_runs(tmp_path, install):
    path, cases = tmp_path / "model.ops.so", [ROWS, HALVES, Case(BLOCK, (3, 77))]
    libraries = list(map(library, cases))
    install(libraries[0], path)
    sessions, stop, runs = [session(ROWS, options_with(path))], threading.Event(), []

    def serve():
        while not stop.is_set():
            runs.append(run(sessions[0], ROWS)[0].tobytes())

    server = threading.Thread(target=serve)
    server.start()
    try:
        for case, built in [*zip(cases, libraries, strict=True)][1:]:
            install(built, path)
            sessions.append(session(case, options_with(path)))
    finally:
        stop.set()
        server.join()
    assert len(set(runs)) == 1
    for case, loaded in zip(cases, sessions, strict=True):
        assert_runs(case, loaded)


def test_a_replacement_is_unloaded_with_its_session(tmp_path):
    def footprint():
        maps = Path("/proc/self/maps").read_text()
        return maps.count("memfd:normfuse"), len(os.listdir("/proc/self/fd"))

    path = tmp_path / "model.ops.so"
    old = session(ROWS, options_with(shutil.copy(library(ROWS), path)))
    rename_over(library(HALVES), path)
    before, new = footprint(), session(HALVES, options_with(path))
    assert footprint() > before
    del new
    assert footprint() == before
    assert_runs(ROWS, old)


def test_the_old_library_still_loads_under_the_name_of_a_backup(tmp_path):
    path = tmp_path / "model.ops.so"
    old = session(ROWS, options_with(shutil.copy(library(ROWS), path)))
    backup = path.rename(tmp_path / "backup.ops.so")
    assert_runs(ROWS, session(ROWS, options_with(backup)))
    shutil.copy(library(HALVES), path)
    for loaded in (session(ROWS, options_with(backup)), old):
        assert_runs(ROWS, loaded)


def test_a_relative_path_follows_the_working_directory(tmp_path, monkeypatch):
    sessions = []
    for case in (ROWS, HALVES):
        (folder := tmp_path / case.spec.kind).mkdir()
        monkeypatch.chdir(folder)
        sessions.append(session(case, options_with(shutil.copy(library(case), "./relative.ops.so"))))
        assert_runs(case, sessions[-1])


@pytest.mark.parametrize("size", [0, 9000])
def test_a_replacement_that_is_half_written_is_refused(tmp_path, size):
    path = tmp_path / "model.ops.so"
    old = session(ROWS, options_with(shutil.copy(library(ROWS), path)))
    path.write_bytes(library(HALVES).read_bytes()[:size])
    with pytest.raises(Exception, match="not a whole library"):
        options_with(path)
    assert_runs(ROWS, old)


# ---- The oldest runtime

_RUN_ELSEWHERE = """
import sys, numpy as np, onnxruntime as ort
assert ort.__version__ == sys.argv[1]
for threads in (1, 3):
    options = ort.SessionOptions()
    options.intra_op_num_threads = threads
    for name in sys.argv[2:]:
        options.register_custom_ops_library(f"./{name}.so")
    for name in sys.argv[2:]:
        outputs = ort.InferenceSession(f"{name}.onnx", options).run(None, dict(np.load(f"{name}.npz")))
        np.savez(f"{name}.{threads}.npz", *outputs)
"""
_SOURCE = f"""
<ir_version: 8, opset_import: ["": 17]>
g (float[67, 40] x) => (float[67, 40] y) <float[40] weight = {{{", ".join(["1.5"] * 40)}}}> {{
    normalized = LayerNormalization(x, weight)
    y = Relu(normalized)
}}
"""


@pytest.mark.hub
@pytest.mark.skipif(sys.version_info >= (3, 13), reason="that release has no wheel for this Python")
def test_the_oldest_runtime(tmp_path):
    packages = [f"onnxruntime=={OLDEST_RUNTIME}", "numpy==1.26.4"]
    install = [sys.executable, "-m", "pip", "install", "-q", "--no-deps", "--no-compile"]
    subprocess.run([*install, "--target", tmp_path / "old", *packages], check=True)
    cases = {"rows": ROWS, "halves": HALVES, "groups": Case(GROUP, (1, 30, 131, 127))}
    for name, case in cases.items():
        model = model_of(case)
        model.ir_version = 8
        ir.save(model, tmp_path / f"{name}.onnx")
        shutil.copy(library_for(model), tmp_path / f"{name}.so")
        np.savez(tmp_path / name, **dict(zip(case.spec.operands, case.operands(), strict=True)))
    # As a user gets it, with a function body that the runtime must pass over.
    normfuse.optimize(onnx.parser.parse_model(_SOURCE), target="cpu", verify=False).save(
        tmp_path / "whole.onnx"
    )
    feed = {"x": ROWS.operands()[0][:, :40]}
    np.savez(tmp_path / "whole", **feed)
    library = (tmp_path / "whole.ops.so").rename(tmp_path / "whole.so")
    with_kernel, with_body = (
        ort.InferenceSession(tmp_path / "whole.onnx", options).run(None, feed)[0]
        for options in (options_with(library), options_with())
    )
    command = [sys.executable, "-c", _RUN_ELSEWHERE, OLDEST_RUNTIME, *cases, "whole"]
    environment = {**os.environ, "PYTHONPATH": str(tmp_path / "old")}
    done = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (0, "")
    assert (
        np.load(tmp_path / "whole.3.npz")["arr_0"].tobytes() == with_kernel.tobytes() != with_body.tobytes()
    )
    for name, case in cases.items():
        for threads in (1, 3):
            assert_right(case.spec, case.operands(), [*np.load(tmp_path / f"{name}.{threads}.npz").values()])
