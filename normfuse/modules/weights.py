"""Noticing, at little cost a call, that a weight has changed.

Storage is marked copy-on-write with no second owner. Any write clears that mark and copies nothing, also one
through `.data`, which no version counter sees. A digest then tells whether the values are new.

Shared and mapped memory cannot be marked, NumPy writes past the mark, and torch fails on a write to marked
storage that has been resized, as buffers are. Where such a tensor is small, its bytes are compared instead.
"""

import hashlib
import time
from collections.abc import Callable, Hashable, Iterable, Sequence
from operator import itemgetter
from typing import Any
from weakref import WeakKeyDictionary, WeakSet, WeakValueDictionary

import numpy as np
import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from normfuse import torch_internals
from normfuse.support import threads

_MOST_BYTES_COMPARED = 1 << 15
_LONGEST_WRITE = 1.0
"""The seconds within which another thread's write is assumed to end, if it began before a mark was set."""


class _Mark:
    """What is known of one storage since it was last marked."""

    def __init__(self, doubted_until: float) -> None:
        self.doubted_until = doubted_until
        self.digests: dict[Hashable, bytes] = {}
        self.watches = WeakSet[Watch]()
        self.old_memory: Tensor | None = None

    def end(self) -> None:
        """Ends the watches, as a new mark or new storage at the same address would hide a write from them."""
        for watch in list(self.watches):
            watch.has_ended = True

    __del__ = end


_marks = WeakKeyDictionary[torch.UntypedStorage, _Mark]()
_markable = WeakKeyDictionary[torch.UntypedStorage, tuple[int, bool]]()
_marking = threads.lock_that_forks_wait_for()
_shared = WeakValueDictionary[Hashable, Tensor]()


class Watch:
    """Tells whether some tensors have been written to since it was made. It may wrongly say that they have.

    It is given the tensors each time, so that it keeps none alive. Dynamo guards their types and sizes.
    """

    def __init__(self, tensors: Sequence[Tensor]) -> None:
        self.has_ended = False
        self._addresses = list(map(torch_internals.storage_address, tensors))
        # Only a tensor that is part of its storage can move within it.
        self._offsets = {i: t.storage_offset() for i, t in enumerate(tensors) if _has_room(t)}
        self._views = {i: _bytes_of(t) for i, t in enumerate(tensors) if _is_compared(t)}
        self._values = {i: view.tobytes() for i, view in self._views.items()}
        self._joined = b"".join(self._values.values())
        marked = [i for i in range(len(tensors)) if i not in self._views]
        for index in marked:
            _mark(tensors[index], self)
        # A write that is under way while the mark is set shows in the version, which grows at its end.
        self._marked, self._counted = (
            picker(marked),
            picker(i for i in marked if not tensors[i].is_inference()),
        )
        self._versions = list(map(torch_internals.write_count, self._counted(tensors)))

    def holds(self, tensors: Sequence[Tensor]) -> bool:
        return (
            list(map(torch_internals.storage_address, tensors)) == self._addresses
            and all(map(torch_internals.is_copy_on_write, self._marked(tensors)))
            and not self.has_ended
            and list(map(torch_internals.write_count, self._counted(tensors))) == self._versions
            and (
                not self._offsets or {i: tensors[i].storage_offset() for i in self._offsets} == self._offsets
            )
            and b"".join(self._views.values()) == self._joined  # type: ignore[arg-type]
        )

    def digests(self, tensors: Sequence[Tensor]) -> list[bytes]:
        """The digest of each tensor's values. They stay right for as long as the watch holds."""
        return [
            hashlib.sha256(self._values[index]).digest() if index in self._values else _known_digest(tensor)
            for index, tensor in enumerate(tensors)
        ]


def picker(indices: Iterable[int]) -> Callable[[Sequence[Any]], Sequence[Any]]:
    """Like `itemgetter`, but it gives a sequence for any number of indices."""
    wanted = list(indices)
    return itemgetter(*wanted) if len(wanted) > 1 else lambda items: [items[index] for index in wanted]


def can_watch(tensor: Tensor) -> bool:
    """True if every write to the tensor would be noticed."""
    return _is_compared(tensor) or _can_mark(tensor)


def digest(tensor: Tensor) -> bytes:
    # It reads a clone, as NumPy's access to the tensor itself would count as a write.
    dense = tensor.detach().clone(memory_format=torch.contiguous_format).cpu()
    return hashlib.sha256(_bytes_of(dense).data).digest()


def write_counts(tensors: Iterable[Tensor]) -> list[int]:
    return [torch_internals.write_count(tensor) for tensor in tensors if not tensor.is_inference()]


def shared(tensor: Tensor) -> Tensor:
    """A live tensor that is equal to this one, or else this one, so that graphs share folded weights."""
    key = (digest(tensor), tensor.shape, tensor.stride(), tensor.dtype, tensor.device)
    return _shared.setdefault(key, tensor)


def shared_result(tensor: Tensor, key: Hashable, make: Callable[[], Tensor]) -> Tensor:
    """Calls `make` to derive a tensor from a weight, unless equal values and `key` have a live result."""
    key = (digest(tensor), tensor.shape, tensor.dtype, key)
    return result if (result := _shared.get(key)) is not None else _shared.setdefault(key, make())


class CopyOnRead(TorchFunctionMode):
    """Gives aliases of weights memory of their own when their values are first read.

    All that is made from an alias then fits one set of values, whatever other threads write meanwhile.
    """

    def __init__(self, aliases: Iterable[Tensor]) -> None:
        super().__init__()
        self._unread = {id(alias): alias for alias in aliases}

    def was_read(self, alias: Tensor) -> bool:
        return id(alias) not in self._unread

    def read(self, values: Iterable[Any]) -> None:
        for value in values:
            if self._unread.pop(id(value), None) is not None:
                value.data = value.clone()

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if getattr(func, "__name__", "") not in ("__get__", "dim", "size", "stride", "is_contiguous"):
            self.read(torch_internals.pytree.tree_leaves((args, kwargs)))
        return func(*args, **(kwargs or {}))


def _mark(tensor: Tensor, watch: Watch) -> None:
    storage = tensor.untyped_storage()
    with _marking:
        mark = _marks.get(storage)
        if mark is not None and torch_internals.is_copy_on_write(tensor):
            if 0 < mark.doubted_until < time.monotonic():
                mark.doubted_until, mark.digests = 0, {}
        elif _can_mark(tensor):
            if mark is not None:
                mark.end()
            # No version shows the end of a write through `.data`, but its alias shows that there may be one.
            is_in_doubt = torch_internals.has_aliases(tensor) and not threads.is_alone()
            mark = _marks[storage] = _Mark(time.monotonic() + _LONGEST_WRITE if is_in_doubt else 0)
            clone = torch_internals.lazy_clone(tensor.detach())
            # A write in this instant moves the weight, while other threads may still read the old memory.
            if torch_internals.storage_address(clone) != torch_internals.storage_address(tensor):
                mark.old_memory = clone
            del clone
        else:
            mark = _Mark(np.inf)
        mark.watches.add(watch)
        watch.has_ended |= bool(mark.doubted_until)


def _known_digest(tensor: Tensor) -> bytes:
    mark = _marks.get(tensor.untyped_storage())
    if mark is None or mark.doubted_until or not torch_internals.is_copy_on_write(tensor):
        return digest(tensor)
    key = (tensor.storage_offset(), tensor.shape, tensor.stride(), tensor.dtype, *write_counts([tensor]))
    if key not in (digests := mark.digests):
        digests[key] = digest(tensor)
    return digests[key]


def _can_mark(tensor: Tensor) -> bool:
    if torch_internals.is_copy_on_write(tensor):
        return True
    storage, address = tensor.untyped_storage(), torch_internals.storage_address(tensor)
    # Storage that NumPy has seen can never be resized again, and an array holds an alias of it.
    if not storage.resizable() and torch_internals.has_aliases(tensor):
        return False
    with _marking:
        if _markable.get(storage, (None,))[0] != address:
            if storage in _marks:
                _marks.pop(storage).end()
            try:
                torch_internals.lazy_clone(tensor.detach())
            except RuntimeError:
                _markable[storage] = address, False
            else:
                storage.data_ptr()  # This takes the mark off, as most weights are never folded.
                _markable[storage] = address, True
        return _markable[storage][1]


def _is_compared(tensor: Tensor) -> bool:
    is_small = tensor.is_cpu and tensor.nbytes <= _MOST_BYTES_COMPARED and tensor.is_contiguous()
    return is_small and not (isinstance(tensor, nn.Parameter) and _can_mark(tensor))


def _has_room(tensor: Tensor) -> bool:
    return not tensor.is_contiguous() or tensor.nbytes < tensor.untyped_storage().nbytes()


def _bytes_of(tensor: Tensor) -> np.ndarray:
    """A NumPy view of a contiguous tensor's bytes. Unlike `numpy()`, it leaves the storage resizable."""
    return np.from_dlpack(tensor.detach().as_strided([tensor.numel()], [1]).view(torch.uint8))
