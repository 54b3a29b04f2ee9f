"""Find the tensors of an ONNX model, and read those in external data files."""

import os
import threading
import weakref
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
import onnx_ir as ir

from normfuse.errors import NormfuseError

_CHUNK_BYTES = 16 << 20

Change = Callable[[ir.TensorProtocol], ir.TensorProtocol]


def replace_tensors(model: ir.Model, change: Change) -> None:
    """Put `change(tensor)` in place of every initializer and tensor attribute, in a fixed order."""
    for graph in _graphs(model):
        for value in graph.initializers.values():
            if value.const_value is not None:
                value.const_value = change(value.const_value)
        for node in graph:
            for name, attr in list(node.attributes.items()):
                if attr.type in (ir.AttributeType.TENSOR, ir.AttributeType.TENSORS) and not attr.is_ref():
                    single = attr.type is ir.AttributeType.TENSOR
                    changed = change(attr.value) if single else [change(tensor) for tensor in attr.value]
                    node.attributes[name] = ir.Attr(name, attr.type, changed, doc_string=attr.doc_string)


def all_tensors(model: ir.Model) -> list[ir.TensorProtocol]:
    """The model's tensors, in the order that `replace_tensors` visits them."""
    found = []

    def note(tensor: ir.TensorProtocol) -> ir.TensorProtocol:
        found.append(tensor)
        return tensor

    replace_tensors(model, note)
    return found


def _graphs(model: ir.Model) -> Iterator[ir.Graph]:
    yield from model.graphs()
    for function in model.functions.values():
        yield function.graph
        yield from function.subgraphs()


def labels(tensor: ir.TensorProtocol) -> dict[str, Any]:
    """The metadata to copy to another form of the same tensor."""
    return {
        "name": tensor.name,
        "doc_string": tensor.doc_string,
        "metadata_props": dict(tensor.metadata_props),
    }


class DataFile:
    """An external data file, held open so that its tensors outlive saving over it."""

    def __init__(self, folder: Path, location: str, model_path: Path | None) -> None:
        path = folder / location
        if not any(
            Path(os.path.realpath(path)).is_relative_to(each) for each in _allowed_folders(folder, model_path)
        ):
            raise NormfuseError(
                f"The external data {location!r} lies outside the model's folder, "
                "so save the model with its data beside it."
            )
        if not os.path.isfile(path):
            raise NormfuseError(f"The model's external data {path} is missing, so copy it beside the model.")
        self.path = path.resolve()
        self.size = path.stat().st_size
        self._lock = threading.Lock()
        self._stream = path.open("rb")
        weakref.finalize(self, self._stream.close)

    def read(self, offset: int, length: int) -> bytes:
        with self._lock:
            self._stream.seek(offset)
            data = self._stream.read(length)
        if len(data) != length:
            raise NormfuseError(
                f"The external data {self.path} changed while in use, so load the model again."
            )
        return data


def _allowed_folders(folder: Path, model_path: Path | None) -> Iterator[Path]:
    """The folders that a model's data may really be in, once links are followed."""
    folder = folder.resolve()
    yield folder
    if model_path is not None:
        yield model_path.resolve().parent
    # A Hugging Face cache links each file of snapshots/<revision>/ into blobs/.
    yield from (parent.parent / "blobs" for parent in folder.parents if parent.name == "snapshots")


class FileTensor(ir.ExternalTensor):
    """An external tensor that is read anew at each use.

    Its base class keeps a mapping and a descriptor for every tensor that was ever read, which ends with the
    whole model in memory, or no descriptors left.
    """

    def __init__(self, tensor: ir.ExternalTensor, file: DataFile) -> None:
        offset = tensor.offset or 0
        if min((offset, *tensor.shape.numpy())) < 0 or tensor.length not in (None, tensor.nbytes):
            raise NormfuseError(
                f"The data of {tensor.name!r} does not fit its shape, so export the model again."
            )
        if offset + tensor.nbytes > file.size:
            raise NormfuseError(
                f"The external data {file.path} ends before {tensor.name!r}, so copy it again."
            )
        super().__init__(
            file.path.name,
            offset,
            tensor.nbytes,
            tensor.dtype,
            shape=tensor.shape,
            base_dir=file.path.parent,
            **labels(tensor),
        )
        self.file = file

    def tobytes(self) -> bytes:
        return self.file.read(self.offset or 0, self.nbytes)

    def tofile(self, file: BinaryIO) -> None:
        for start in range(0, self.nbytes, _CHUNK_BYTES):
            file.write(self.file.read((self.offset or 0) + start, min(_CHUNK_BYTES, self.nbytes - start)))

    def numpy(self) -> np.ndarray:
        if self.dtype.bitwidth < 8:
            return ir.PackedTensor(
                np.frombuffer(self.tobytes(), np.uint8), self.dtype, shape=self.shape
            ).numpy()
        return np.frombuffer(self.tobytes(), self.dtype.numpy()).reshape(self.shape.numpy())

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        return np.array(self.numpy(), dtype, copy=copy)
