"""Writing files all or nothing."""

import os
import shutil
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from pathlib import Path
from secrets import token_hex

from normfuse.errors import NormfuseError


@dataclass
class _Batch:
    spared: Collection[Path]
    scratch: list[Path] = field(default_factory=list)
    drafts: dict[Path, Path] = field(default_factory=dict)
    """The temporary file for each destination, in the order in which they are moved there."""


_batch: ContextVar[_Batch | None] = ContextVar("batch", default=None)


def check_destination(path: Path, *, is_folder: bool = False) -> None:
    """Refuse a place where no file can go, so that callers can ask before they start long work."""
    if not os.path.isdir(path.parent):
        raise NormfuseError(f"Cannot write {path}: there is no folder {path.parent}, so create it first.")
    if is_folder and os.path.exists(path) and (not path.is_dir() or any(path.iterdir())):
        raise NormfuseError(f"Cannot write {path}: it exists and is no empty folder, so choose a new name.")
    if not is_folder and os.path.exists(path) and not path.is_file():
        raise NormfuseError(f"Cannot write {path}: it is a folder or a device, so name a file instead.")
    if not os.access(path.parent, os.W_OK):
        raise NormfuseError(f"Cannot write {path}: its folder is read-only, so choose another place.")


def same_file(a: Path, b: Path) -> bool:
    """True if two paths name one file, through hard or symbolic links, even if it does not exist yet."""
    if os.path.exists(a) and os.path.exists(b):
        return a.samefile(b)
    return os.path.realpath(a) == os.path.realpath(b)


def is_spared(path: Path) -> bool:
    """True if the current batch must not overwrite this file. A writer that chooses a name asks first."""
    batch = _batch.get()
    return batch is not None and any(same_file(path, other) for other in batch.spared)


@contextmanager
def together(sparing: Collection[Path] = ()) -> Iterator[None]:
    """Hold back every `all_or_nothing` inside, and put all their files in place at the end, or none."""
    if _batch.get() is not None:
        yield
        return
    batch = _Batch(sparing)
    token = _batch.set(batch)
    try:
        yield
        _exchange(batch.drafts)
    finally:
        try:
            _batch.reset(token)
            _remove(batch.scratch)
        except BaseException:  # A signal may arrive while a large old file is being deleted.
            _remove(batch.scratch)
            raise


@contextmanager
def all_or_nothing(path: Path, *, is_folder: bool = False) -> Iterator[Path]:
    """Give a temporary path. On success it is moved to `path`, with every file written beside it."""
    check_destination(path, is_folder=is_folder)
    with together(), _writing(path):
        batch = _batch.get()
        assert batch is not None
        scratch = path.with_name(f".normfuse-{token_hex(8)}")
        batch.scratch.append(scratch)  # It is listed before it exists, so that no signal can leak it.
        scratch.mkdir(mode=0o700)
        new = scratch / "new"
        new.mkdir()
        (scratch / "old").mkdir()
        yield new / path.name
        companions = [path.with_name(file.name) for file in new.iterdir() if file.name != path.name]
        for target in (*companions, path):
            _prepare(new / target.name, target)
            batch.drafts[target] = new / target.name


@contextmanager
def _writing(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        cause = (error.strerror or str(error)).lower()
        raise NormfuseError(f"Cannot write {path}: {cause}, so mend that or choose another place.") from error


def _prepare(file: Path, target: Path) -> None:
    """Checks the destination. A file that replaces another gets its permissions, and is synced to disk."""
    check_destination(target, is_folder=file.is_dir())
    if target.is_file():
        with file.open("rb+") as stream:
            os.fsync(stream.fileno())
        shutil.copymode(target, file)


def _exchange(drafts: dict[Path, Path]) -> None:
    """Moves the drafts into place, and undoes that on an error.

    A model is moved out before its data and in after it, so that it never sits beside the wrong data.
    """
    old = {target: draft.parent.with_name("old") / draft.name for target, draft in drafts.items()}
    if len(drafts) == 1:
        for target, draft in drafts.items():
            with _writing(target):
                os.replace(draft, target)
        return
    try:
        for target in filter(os.path.lexists, reversed(drafts)):
            with _writing(target):
                os.replace(target, old[target])
        for target, draft in drafts.items():
            with _writing(target):
                os.replace(draft, target)
    except BaseException:
        for target, draft in drafts.items():
            if not draft.exists():
                os.rename(target, draft)
            if os.path.lexists(old[target]):
                os.rename(old[target], target)
        raise


def _remove(folders: list[Path]) -> None:
    for folder in folders:
        shutil.rmtree(folder, ignore_errors=True)
