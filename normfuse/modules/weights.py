"""Noticing, at little cost a call, that a weight has changed.

Storage is marked copy-on-write with no second owner. Any write clears that mark and copies nothing, also one
through `.data`, which no version counter sees. A digest then tells whether the values are new.

Shared, mapped and borrowed memory cannot be marked, and torch fails on a write to marked storage that has
been resized, as buffers are. Where such a tensor is small, its bytes are compared instead.
"""

import ctypes
import hashlib
import weakref
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from normfuse import torch_internals

_MOST_BYTES_COMPARED = 1 << 15


@dataclass(eq=False)
class Contents:
    """What is known of one storage, until it is written to or freed."""

    digests: dict[Hashable, bytes] = field(default_factory=dict)


_contents: weakref.WeakKeyDictionary[torch.UntypedStorage, Contents] = weakref.WeakKeyDictionary()
_markable: weakref.WeakKeyDictionary[torch.UntypedStorage, tuple[int, bool]] = weakref.WeakKeyDictionary()
_marks_set = 0
"""Marking a storage again hides a write from whoever saw the earlier mark, so they all look again."""
_shared: weakref.WeakValueDictionary[Hashable, Tensor] = weakref.WeakValueDictionary()


def can_watch(tensor: Tensor) -> bool:
    """Whether every write to it would be noticed."""
    return _is_compared(tensor) or _can_mark(tensor)


def fingerprint(tensor: Tensor) -> tuple[bytes, Contents]:
    """A digest of the values of a tensor that can be watched."""
    global _marks_set
    storage = tensor.untyped_storage()
    contents = _contents.get(storage)
    view = (tensor.storage_offset(), tensor.shape, tensor.stride(), tensor.dtype)
    if _is_compared(tensor):
        digest = hashlib.sha256(_memory(tensor)).digest()
        if contents is None or contents.digests.setdefault(view, digest) != digest:
            contents = _contents[storage] = Contents({view: digest})
        return digest, contents
    if contents is None or not torch_internals.is_copy_on_write(tensor):
        contents = _contents[storage] = Contents()
    if view not in contents.digests:
        contents.digests[view] = _digest(tensor)
        _marks_set += 1
        torch_internals.lazy_clone(tensor.detach())
    return contents.digests[view], contents


def unchanged_since_now(tensors: Sequence[Tensor]) -> Callable[[Sequence[Tensor]], bool]:
    """A quick test that tensors are these, unwritten since their `fingerprint`. It may wrongly say no.

    Their types, sizes and strides are left to Dynamo's guards.
    """
    is_marked, address = torch_internals.is_copy_on_write, torch_internals.storage_address
    unwritten, marks = unwritten_since_now(tensors), list(map(is_marked, tensors))
    identities, addresses = list(map(id, tensors)), list(map(address, tensors))
    # Only a tensor that is part of its storage can move within it.
    offsets = {i: t.storage_offset() for i, t in enumerate(tensors) if _has_room(t)}
    return lambda given: (
        list(map(is_marked, given)) == marks
        and list(map(id, given)) == identities
        and list(map(address, given)) == addresses
        and (not offsets or {i: given[i].storage_offset() for i in offsets} == offsets)
        and unwritten()  # Last, as only now is their memory known to be still theirs.
    )


def unwritten_since_now(tensors: Sequence[Tensor]) -> Callable[[], bool]:
    """What is left of that test once they are known to have the same memory and the same marks."""
    memory = [_memory(tensor) for tensor in tensors if _is_compared(tensor)]
    marks_set, values = _marks_set, b"".join(memory)
    return lambda: marks_set == _marks_set and b"".join(memory) == values


def to_read(tensor: Tensor) -> Tensor:
    """For the passes and the check. Storage that NumPy has seen can never be resized again."""
    is_buffer = not isinstance(tensor, nn.Parameter) and _is_compared(tensor)
    return tensor.detach().clone() if is_buffer else tensor.detach()


def shared(tensor: Tensor) -> Tensor:
    """One tensor for all the graphs that fold the same weight."""
    key = (_digest(tensor), tensor.shape, tensor.stride(), tensor.dtype, tensor.device)
    return _shared.setdefault(key, tensor)


@contextmanager
def noting_reads(read: set[int]) -> Iterator[None]:
    """Adds the id of each tensor whose values the passes ask for."""
    with _Reads(read):
        yield


class _Reads(TorchFunctionMode):
    def __init__(self, read: set[int]) -> None:
        super().__init__()
        self._read = read

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if getattr(func, "__name__", "") not in ("__get__", "dim", "size", "stride", "is_contiguous"):
            self._read.update(map(id, torch_internals.pytree.tree_leaves((args, kwargs))))
        return func(*args, **(kwargs or {}))


def _can_mark(tensor: Tensor) -> bool:
    global _marks_set
    if torch_internals.is_copy_on_write(tensor):
        return True
    storage, address = tensor.untyped_storage(), torch_internals.storage_address(tensor)
    if storage not in _markable or _markable[storage][0] != address:
        _marks_set += 1
        try:
            torch_internals.lazy_clone(tensor.detach())
        except RuntimeError:
            _markable[storage] = address, False
        else:
            storage.data_ptr()  # Takes the mark off, which would hide the latest write.
            _markable[storage] = address, True
    return _markable[storage][1]


def _is_compared(tensor: Tensor) -> bool:
    is_small = tensor.is_cpu and tensor.nbytes <= _MOST_BYTES_COMPARED and tensor.is_contiguous()
    return is_small and not (isinstance(tensor, nn.Parameter) and _can_mark(tensor))


def _has_room(tensor: Tensor) -> bool:
    return not tensor.is_contiguous() or tensor.nbytes < tensor.untyped_storage().nbytes()


def _memory(tensor: Tensor) -> memoryview:
    """It does not keep the tensor alive, and unlike NumPy's view it leaves it resizable."""
    start = torch_internals.storage_address(tensor) + tensor.storage_offset() * tensor.element_size()
    return memoryview((ctypes.c_char * tensor.nbytes).from_address(start))


def _digest(tensor: Tensor) -> bytes:
    # Of a clone, as NumPy's access to the tensor itself would count as a write.
    dense = tensor.detach().clone(memory_format=torch.contiguous_format).cpu()
    return hashlib.sha256(dense.reshape(-1).view(torch.uint8).numpy().data).digest()
