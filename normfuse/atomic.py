"""Writing files all or nothing."""

import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from normfuse.errors import NormfuseError


def check_destination(path: Path) -> None:
    """Refuse a place where no file can go, so that callers can ask before they start long work."""
    if not os.path.isdir(path.parent):
        raise NormfuseError(f"Cannot write {path}: there is no folder {path.parent}, so create it first.")
    if os.path.exists(path) and not path.is_file():
        raise NormfuseError(f"Cannot write {path}: it is a folder or a device, so name a file instead.")


@contextmanager
def all_or_nothing(path: Path) -> Iterator[Path]:
    """Give a stand-in for `path`. On success it takes that place, along with every file written beside it."""
    check_destination(path)
    try:
        with tempfile.TemporaryDirectory(prefix=".normfuse-", dir=path.parent) as scratch:
            new, old = Path(scratch, "new"), Path(scratch, "old")
            new.mkdir()
            old.mkdir()
            yield new / path.name
            companions = [path.with_name(file.name) for file in new.iterdir() if file.name != path.name]
            for target in (path, *companions):
                _prepare(new / target.name, target)
            if companions:
                _exchange([*companions, path], new, old)
            else:
                os.replace(new / path.name, path)
    except OSError as error:
        cause = (error.strerror or str(error)).lower()
        raise NormfuseError(f"Cannot write {path}: {cause}, so mend that or choose another place.") from error


def _prepare(file: Path, target: Path) -> None:
    """A file that replaces another takes its permissions, and is on the disk before the other goes."""
    check_destination(target)
    if target.exists():
        with file.open("rb+") as stream:
            os.fsync(stream.fileno())
        shutil.copymode(target, file)


def _exchange(targets: list[Path], new: Path, old: Path) -> None:
    """The last target leaves first and arrives last, so it never stands beside the wrong companions."""
    try:
        for target in reversed(targets):
            if os.path.lexists(target):
                os.replace(target, old / target.name)
        for target in targets:
            os.replace(new / target.name, target)
    except BaseException:
        for target in targets:
            if os.path.lexists(old / target.name):
                os.rename(old / target.name, target)
            elif not (new / target.name).exists():
                target.unlink()
        raise
