"""Noticing, at little cost a call, that a weight has changed.

Storage is marked copy-on-write with no second owner. Any write clears that mark and copies nothing, also one
through `.data`, which no version counter sees. A digest then tells whether the values are new.
"""

import hashlib
import weakref
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from normfuse import torch_internals


@dataclass(eq=False)
class Contents:
    """What is known of one storage, until it is written to or freed."""

    version: Hashable
    """None if the storage is marked."""
    digests: dict[Hashable, bytes] = field(default_factory=dict)


_contents: weakref.WeakKeyDictionary[torch.UntypedStorage, Contents] = weakref.WeakKeyDictionary()
_marks_set = 0
"""Marking a storage again hides a write from whoever saw the earlier mark, so they all look again."""
_shared: weakref.WeakValueDictionary[Hashable, Tensor] = weakref.WeakValueDictionary()


def fingerprint(tensor: Tensor) -> tuple[bytes, Contents]:
    """A digest of the tensor's values, which is computed again only after a write."""
    global _marks_set
    storage = tensor.untyped_storage()
    contents = _contents.get(storage)
    if contents is None or contents.version != _version(tensor):
        contents = _contents[storage] = Contents(None)
    if (
        view := (tensor.storage_offset(), tensor.shape, tensor.stride(), tensor.dtype)
    ) not in contents.digests:
        contents.digests[view] = _digest(tensor)
        with suppress(RuntimeError):  # Shared, mapped or borrowed memory cannot be marked.
            torch_internals.lazy_clone(tensor.detach())
        contents.version = _version(tensor)
        _marks_set += 1
    return contents.digests[view], contents


def unchanged_since_now(tensors: Sequence[Tensor]) -> Callable[[Sequence[Tensor]], bool]:
    """A quick test that tensors are these, unwritten since their `fingerprint`. It may wrongly say no."""
    is_marked, address = torch_internals.is_copy_on_write, torch_internals.storage_address
    marks_set, addresses = _marks_set, list(map(address, tensors))
    identities = list(map(id, tensors))
    if all(map(is_marked, tensors)):
        return lambda given: (
            marks_set == _marks_set
            and all(map(is_marked, given))
            and list(map(id, given)) == identities
            and list(map(address, given)) == addresses
        )
    versions, alive = list(map(_version, tensors)), list(map(weakref.ref, tensors))
    return lambda given: (
        marks_set == _marks_set
        and all(tensor is known() for tensor, known in zip(given, alive, strict=True))
        and list(map(address, given)) == addresses
        and list(map(_version, given)) == versions
    )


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


def _version(tensor: Tensor) -> Hashable:
    if torch_internals.is_copy_on_write(tensor):
        return None
    if tensor.is_inference():  # It has no counter, so it is never taken for unchanged.
        return object()
    return torch_internals.version_of(tensor), torch_internals.storage_address(tensor)


def _digest(tensor: Tensor) -> bytes:
    # Of a clone, as NumPy's access to the tensor itself would count as a write.
    dense = tensor.detach().clone(memory_format=torch.contiguous_format).cpu()
    return hashlib.sha256(dense.reshape(-1).view(torch.uint8).numpy().data).digest()
