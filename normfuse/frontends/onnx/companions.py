"""The files that belong to an ONNX file: its external data and its operator library.

Files are searched, not parsed, so that it is quick to ask of any file, however large or broken.
"""

import itertools
import mmap
import os
import re
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

import onnx_ir as ir

from normfuse.formats.onnx_node import DOMAIN
from normfuse.frontends.onnx.tensors import all_tensors
from normfuse.support.atomic import is_spared, same_file

# Protobuf's encodings of ModelProto.ir_version, which comes first, of NodeProto.domain, and of an entry of
# TensorProto.external_data up to the length of its value.
_FIRST_BYTE = b"\x08"
_OUR_DOMAIN = re.compile(b":%c%s" % (len(DOMAIN), DOMAIN.encode()))
_LOCATION = re.compile(rb"\n\x08location\x12([\x80-\xff]?[\x00-\x7f])")


def library_path(model_path: str | os.PathLike[str]) -> Path:
    """The path of the operator library that goes beside a model with kernels."""
    path = Path(model_path)
    return path.with_name(f"{path.name.removesuffix('.onnx')}.ops.so")


def has_kernels(path: Path) -> bool:
    return _OUR_DOMAIN.search(_content(path)) is not None


def data_of(model: Any) -> set[Path]:
    """The external data files of a path or of a model in memory."""
    if isinstance(model, ir.Model):
        return {Path(t.path).absolute() for t in all_tensors(model) if isinstance(t, ir.ExternalTensor)}
    if isinstance(model, str | os.PathLike):
        return {Path(model).absolute().parent / location for location in _locations(Path(model))}
    return set()


def data_name(path: Path) -> str:
    """A name for the external data of `path`: "NAME.data", with a number if another model uses that file."""
    names = itertools.chain([f"{path.name}.data"], (f"{path.name}.{n}.data" for n in itertools.count(1)))
    return next(name for name in names if not _in_use(path.with_name(name), replaced=path))


def _in_use(data: Path, replaced: Path) -> bool:
    if is_spared(data):
        return True
    if not data.exists():
        return False
    if not any(same_file(data, read) for read in data_of(replaced)):
        return True  # It is some other model's, wherever that lies.
    # A link to the replaced model will lead to the new one.
    entry = replaced.parent.resolve() / replaced.name
    others = (
        file
        for file in data.parent.iterdir()
        if file.name != replaced.name and Path(os.path.realpath(file)) != entry and _looks_like_onnx(file)
    )
    return any(same_file(data, read) for other in others for read in data_of(other))


def _looks_like_onnx(path: Path) -> bool:
    return ".onnx" in path.suffixes[-1:] or _content(path)[:1] == _FIRST_BYTE


def _locations(path: Path) -> Iterator[str]:
    content = _content(path)
    for found in _LOCATION.finditer(content):
        length = sum((byte & 0x7F) << 7 * place for place, byte in enumerate(found[1]))
        location = content[found.end() : found.end() + length]
        if b"\0" not in location:
            yield os.fsdecode(location)


def _content(path: Path) -> mmap.mmap | bytes:
    """The file's bytes, mapped into memory. An unreadable file is empty here, and fails when it is loaded."""
    with suppress(OSError, ValueError):
        if path.is_file():
            with path.open("rb") as file:
                return mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
    return b""
