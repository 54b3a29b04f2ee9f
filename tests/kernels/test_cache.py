import resource
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from normfuse.kernels import cache
from normfuse.kernels.cache import cached, cached_file


@pytest.fixture(autouse=True)
def empty_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))


def test_builds_once_for_each_key():
    assert cached("a", ".o", lambda: b"first") == b"first"
    assert cached("a", ".o", lambda: b"second") == b"first"
    assert cached("b", ".o", lambda: b"second") == b"second"


@pytest.mark.parametrize(
    "damage",
    [
        lambda entry: b"",
        lambda entry: entry[:-1],
        lambda entry: b"X" + entry[1:],
        lambda entry: cached_file("other", ".o", lambda: b"another kernel").read_bytes(),
    ],
    ids=["empty", "truncated", "changed", "swapped"],
)
def test_a_damaged_entry_is_built_again(damage):
    path = cached_file("a", ".o", lambda: b"code")
    path.write_bytes(damage(path.read_bytes()))
    assert cached("a", ".o", lambda: b"rebuilt") == b"rebuilt"


def test_a_change_to_the_generator_is_a_miss(tmp_path, monkeypatch):
    source = tmp_path / "kernels" / "cpu" / "schedules.py"
    source.parent.mkdir(parents=True)
    monkeypatch.setattr(cache, "__file__", str(tmp_path / "kernels" / "cache.py"))
    monkeypatch.setattr(cache, "_generator", cache._generator.__wrapped__)
    source.write_text("old")
    cached("a", ".o", lambda: b"old")
    source.write_text("new")
    assert cached("a", ".o", lambda: b"new") == b"new"


def test_racing_writers_never_show_half_an_entry():
    content = bytes(range(256)) * 4096
    with ThreadPoolExecutor(8) as pool:
        assert set(pool.map(lambda i: cached(i // 8, ".o", lambda: content), range(64))) == {content}
    assert len(list(cache.directory().iterdir())) == 8


def test_works_where_no_cache_folder_can_be_made(tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "file"))
    assert cached("a", ".o", lambda: b"code") == b"code"


def test_a_full_cache_costs_only_the_next_process_time():
    cache.directory().mkdir()
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (1, limits[1]))
    try:
        contents = cached("a", ".so", lambda: b"code"), cached("a", ".so", lambda: b"again")
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert contents == (b"code", b"code")
    assert cached_file("a", ".so", lambda: b"again").read_bytes().startswith(b"code")
    assert not list(cache.directory().iterdir())


def test_the_folder_may_be_deleted_during_a_build():
    cached("other", ".o", lambda: b"code")
    path = cached_file("a", ".o", lambda: shutil.rmtree(cache.directory()) or b"code")
    assert path.read_bytes().startswith(b"code")


def test_an_entry_is_found_where_tvm_is_not_installed(monkeypatch):
    cached("a", ".o", lambda: b"code")
    monkeypatch.setattr(cache, "_generator", cache._generator.__wrapped__)
    monkeypatch.setattr(sys, "path", [])
    assert cached("a", ".o", lambda: b"rebuilt") == b"code"


def test_a_fork_during_a_first_build_leaves_a_child_that_can_build():
    script = """
import os, signal, sys, threading, time
from normfuse.kernels.cpu import object_code
from normfuse.kernels.cpu.processor import host_processor
from normfuse.formats.variant import Variant
from normfuse.passes.spec import KernelSpec

def build(channels):
    return object_code(Variant(KernelSpec(kind="rms", dtype="float32", channels=channels)), host_processor())

threading.Thread(target=build, args=(8,)).start()
while "tvm" not in sys.modules:
    time.sleep(0.001)
if not os.fork():
    signal.alarm(60)
    os._exit(not build(16))
sys.exit(os.wait()[1] != 0)
"""
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, timeout=120)
    assert (done.returncode, done.stderr) == (0, "")
