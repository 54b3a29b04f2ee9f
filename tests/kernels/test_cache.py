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
