"""Built kernels on disk.

An entry is its content followed by a digest of that content and its key. It appears by a rename, so processes
that race write the same thing twice, and one that fails its digest is built again.
"""

import hashlib
import os
import tempfile
from collections.abc import Callable
from functools import cache
from importlib.metadata import version
from pathlib import Path

_DIGEST_SIZE = hashlib.sha256().digest_size


def cached(key: object, suffix: str, build: Callable[[], bytes]) -> bytes:
    """What `build` returns. The repr of `key` holds all it depends on, bar this package's source and TVM."""
    return cached_file(key, suffix, build).read_bytes()[:-_DIGEST_SIZE]


def cached_file(key: object, suffix: str, build: Callable[[], bytes]) -> Path:
    """The entry itself, for formats that ignore trailing bytes, as shared libraries do."""
    name = hashlib.sha256(f"{_generator()} {key!r}".encode()).hexdigest()[:32] + suffix
    path = directory() / name
    if not _intact(path):
        content = build()
        with tempfile.TemporaryDirectory(dir=path.parent) as scratch:
            draft = Path(scratch, name)
            draft.write_bytes(content + _digest(name, content))
            draft.replace(path)
    return path


def directory() -> Path:
    """The user's cache folder or, where that is read-only, one that lasts as long as the process."""
    path = Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "normfuse")
    try:
        path.mkdir(mode=0o700, parents=True, exist_ok=True)
    except OSError:
        return Path(_temporary().name)
    return path if os.access(path, os.W_OK) else Path(_temporary().name)


@cache
def _temporary() -> tempfile.TemporaryDirectory[str]:
    return tempfile.TemporaryDirectory(prefix="normfuse-")


@cache
def _generator() -> str:
    """Changes whenever the code that writes kernels does."""
    digest = hashlib.sha256(version("apache-tvm").encode())
    for source in sorted(Path(__file__).parent.rglob("*")):
        if source.suffix in (".py", ".c", ".h"):
            digest.update(source.read_bytes())
    return digest.hexdigest()


def _digest(name: str, content: bytes) -> bytes:
    return hashlib.sha256(name.encode() + content).digest()


def _intact(path: Path) -> bool:
    try:
        entry = path.read_bytes()
    except OSError:
        return False
    return entry[-_DIGEST_SIZE:] == _digest(path.name, entry[:-_DIGEST_SIZE])
