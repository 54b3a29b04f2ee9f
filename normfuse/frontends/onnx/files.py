"""Loading ONNX models into private copies, and saving them all or nothing."""

import functools
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

import numpy as np
import onnx
import onnx_ir as ir
from google.protobuf.message import DecodeError

from normfuse.errors import NormfuseError
from normfuse.frontends.onnx.companions import data_name, library_path
from normfuse.frontends.onnx.protos import deserialize, serialize
from normfuse.frontends.onnx.tensors import (
    Change,
    DataFile,
    FileTensor,
    all_tensors,
    labels,
    replace_tensors,
)
from normfuse.frontends.onnx.validation import MAX_FILE_BYTES, TOO_DEEP, validate
from normfuse.support.atomic import all_or_nothing

_ROOM_FOR_WEIGHTS = MAX_FILE_BYTES - (256 << 20)
# Shape inference reads axes and sizes only from tensors that are inside the model file.
_SMALLEST_EXTERNAL_BYTES = 1024
_ALIGNMENT = 64
# Remembered on the graph, because the passes may replace every external tensor.
_CAME_WITH_DATA = "normfuse.came_with_data"
_CHECKPOINT_MAGIC = (b"PK\x03\x04", b"\x80\x02", b"\x80\x03", b"\x80\x04", b"\x80\x05")


def load(model: str | os.PathLike[str] | onnx.ModelProto | ir.Model) -> ir.Model:
    """A sorted copy that shares nothing with `model`. External weights stay on disk until they are read."""
    name = os.fspath(model) if isinstance(model, str | os.PathLike) else "The model"
    try:
        if isinstance(model, ir.Model):
            return _copy(model)
        if isinstance(model, onnx.ModelProto):
            private = onnx.ModelProto()
            private.CopyFrom(model)
            return _from_proto(private, name, None)
        return _from_proto(_parse(Path(model)), name, Path(model))
    except OSError as error:
        cause = (error.strerror or str(error)).lower()
        raise NormfuseError(f"Cannot read {error.filename or name}: {cause}, so check the path.") from error
    except (ValueError, TypeError, RuntimeError) as error:
        raise NormfuseError(
            f"{name} is not valid ONNX ({_root_cause(error)}), so export it again."
        ) from error


def save(model: ir.Model, path: str | os.PathLike[str], library: Path | None = None) -> list[Path]:
    """Write the model, its external data if it had or needs any, and its library. Return those files."""
    path = Path(path)
    tensors = all_tensors(model)
    external = model.graph.meta.get(_CAME_WITH_DATA) or any(isinstance(t, ir.ExternalTensor) for t in tensors)
    with all_or_nothing(path) as staged:
        if external or sum(tensor.nbytes for tensor in tensors) > _ROOM_FOR_WEIGHTS:
            write_with_data(model, staged, data_name(path))
        else:
            staged.write_bytes(serialize(model).SerializeToString())
        if library is not None:
            shutil.copyfile(library, library_path(staged))
        load(staged)
        return sorted(path.with_name(file.name) for file in staged.parent.iterdir())


def write_with_data(model: ir.Model, path: Path, location: str) -> None:
    """Write the model, with its large weights in the file `location` beside it, one weight at a time."""
    with path.with_name(location).open("wb") as data:
        with _replaced(model, lambda tensor: _move_out(tensor, data, location)):
            path.write_bytes(serialize(model).SerializeToString())
        is_empty = not data.tell()
    if is_empty:
        path.with_name(location).unlink()


def to_proto(model: ir.Model) -> onnx.ModelProto:
    """The model with all its weights inside."""
    with _replaced(model, _move_in):
        return serialize(model)


def _parse(path: Path) -> onnx.ModelProto:
    if path.stat().st_size > MAX_FILE_BYTES:
        raise NormfuseError(
            f"{path} is over the 2 GiB of an ONNX file, so export the model with external data."
        )
    if not path.is_file():
        raise NormfuseError(f"{path} is not a file, so name the .onnx file itself.")
    content = path.read_bytes()
    if not content:
        raise NormfuseError(f"{path} is empty, so copy or export the model again.")
    if content.startswith(_CHECKPOINT_MAGIC):
        raise NormfuseError(
            f"{path} is a pickled checkpoint or an archive, which normfuse does not open, "
            "so export the model with torch.onnx.export or torch.export.save."
        )
    if content.startswith(b"version https://git-lfs"):
        raise NormfuseError(f"{path} is a Git LFS pointer, so fetch the model with `git lfs pull`.")
    try:
        return onnx.ModelProto.FromString(content)
    except DecodeError as error:
        if "depth" in str(error).lower():
            raise NormfuseError(f"{path} {TOO_DEEP}.") from error
        raise NormfuseError(
            f"{path} is truncated or not an ONNX model, so copy or export it again."
        ) from error


def _from_proto(proto: onnx.ModelProto, name: str, path: Path | None) -> ir.Model:
    in_order = validate(proto, name)
    model = deserialize(proto)
    if not in_order:
        for graph in (model.graph, *(function.graph for function in model.functions.values())):
            graph.sort()
    data_file = functools.cache(DataFile)

    def attach(tensor: ir.TensorProtocol) -> ir.TensorProtocol:
        if not isinstance(tensor, ir.ExternalTensor):
            return tensor
        if path is None:
            raise NormfuseError(
                "The model's external data is not loaded, so pass the path of its file instead."
            )
        return FileTensor(tensor, data_file(path.parent, os.fspath(tensor.location), path))

    replace_tensors(model, attach)
    model.graph.meta[_CAME_WITH_DATA] = data_file.cache_info().currsize > 0
    return model


def _copy(model: ir.Model) -> ir.Model:
    data_file = functools.cache(DataFile)

    def copy(tensor: ir.TensorProtocol) -> ir.TensorProtocol:
        if isinstance(tensor, FileTensor):
            return FileTensor(tensor, tensor.file)
        if isinstance(tensor, ir.ExternalTensor):
            return FileTensor(tensor, data_file(Path(tensor.base_dir), os.fspath(tensor.location), None))
        if isinstance(tensor, ir.LazyTensor):
            return ir.LazyTensor(lambda: _in_memory(tensor), tensor.dtype, tensor.shape, **labels(tensor))
        return _in_memory(tensor)

    private = model.clone()
    replace_tensors(private, copy)
    return private


def _in_memory(tensor: ir.TensorProtocol) -> ir.TensorProtocol:
    if tensor.dtype is ir.DataType.STRING:
        return ir.serde.deserialize_tensor(ir.serde.serialize_tensor(tensor))
    return ir.Tensor(np.array(tensor.numpy()), tensor.dtype, **labels(tensor))


def _root_cause(error: BaseException) -> str:
    while error.__cause__ is not None:
        error = error.__cause__
    return str(error).partition("\n")[0].partition(". ")[0].rstrip(".")


@contextmanager
def _replaced(model: ir.Model, change: Change) -> Iterator[None]:
    originals = iter(all_tensors(model))
    try:
        replace_tensors(model, change)
        yield
    finally:
        replace_tensors(model, lambda _: next(originals))


def _move_in(tensor: ir.TensorProtocol) -> ir.TensorProtocol:
    if isinstance(tensor, ir.ExternalTensor):
        return ir.LazyTensor(lambda: tensor, tensor.dtype, tensor.shape, **labels(tensor))
    return tensor


def _move_out(tensor: ir.TensorProtocol, data: BinaryIO, location: str) -> ir.TensorProtocol:
    if tensor.dtype is ir.DataType.STRING or tensor.nbytes < _SMALLEST_EXTERNAL_BYTES:
        return _move_in(tensor)
    data.write(bytes(-data.tell() % _ALIGNMENT))
    offset = data.tell()
    # Not `Tensor.tofile`: NumPy's writer loses the cause when the disk is full.
    if isinstance(tensor, ir.ExternalTensor):
        tensor.tofile(data)
    else:
        data.write(tensor.tobytes())
    shape = ir.Shape(tensor.shape.numpy())
    return ir.ExternalTensor(
        location, offset, data.tell() - offset, tensor.dtype, shape=shape, **labels(tensor)
    )
