"""Built kernels on disk.

An entry is its content followed by a digest of that content and its key. It appears by a rename, so processes
that race write the same thing twice, and one that fails its digest is built again. An entry that cannot be
stored stays in memory, so a full, read-only or deleted folder costs only time.
"""

import hashlib
import os
import tempfile
from collections.abc import Callable
from functools import cache
from pathlib import Path

from normfuse.passes import expression, spec

_DIGEST_SIZE = hashlib.sha256().digest_size
_unstored: dict[Path, bytes] = {}


def cached(key: object, suffix: str, build: Callable[[], bytes]) -> bytes:
    """The cached result of `build`. `repr(key)` must cover all that it depends on, except our own source."""
    return _entry(_path(key, suffix), build)[:-_DIGEST_SIZE]


def cached_file(key: object, suffix: str, build: Callable[[], bytes]) -> Path:
    """The path of the cached result of `build`, for formats that ignore trailing bytes, such as ELF.

    Use the path at once and ask again next time, because the folder may be deleted.
    """
    path = _path(key, suffix)
    entry = _entry(path, build)
    return path if _read(path) else _in_memory(entry)


def directory() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "normfuse")


def _path(key: object, suffix: str) -> Path:
    return directory() / (hashlib.sha256(f"{_generator()} {key!r}".encode()).hexdigest()[:32] + suffix)


def _entry(path: Path, build: Callable[[], bytes]) -> bytes:
    if entry := _read(path) or _unstored.get(path):
        return entry
    content = build()
    entry = content + _digest(path.name, content)
    try:
        path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=path.parent) as scratch:
            draft = Path(scratch, path.name)
            draft.write_bytes(entry)
            draft.replace(path)
    except OSError:
        _unstored[path] = entry
    return entry


@cache
def _in_memory(entry: bytes) -> Path:
    """Write `entry` to a memory file. It stays open, because `dlopen` identifies a library by its path."""
    path = Path(f"/proc/self/fd/{os.memfd_create('normfuse')}")
    path.write_bytes(entry)
    return path


@cache
def _generator() -> str:
    """A digest of the source that generates kernels.

    TVM's version is left out, as TVM may not be installed.
    """
    digest = hashlib.sha256()
    here = Path(__file__).parent
    meanings = (Path(module.__file__ or "") for module in (expression, spec))
    for source in (*sorted((*here.rglob("*"), *here.with_name("formats").glob("*"))), *meanings):
        if source.suffix in (".py", ".c", ".h"):
            digest.update(source.read_bytes())
    return digest.hexdigest()


def _digest(name: str, content: bytes) -> bytes:
    return hashlib.sha256(name.encode() + content).digest()


def _read(path: Path) -> bytes | None:
    """The entry at `path`, or None if it is missing or damaged."""
    try:
        entry = path.read_bytes()
    except OSError:
        return None
    return entry if entry[-_DIGEST_SIZE:] == _digest(path.name, entry[:-_DIGEST_SIZE]) else None
