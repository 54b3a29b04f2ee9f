"""Noticing in one sweep that nothing about a module has changed: no layer, attribute, hook or weight.

Dynamo's guards visit each of these in turn, and after a forward pass each visit misses the cache. On a small
CNN that takes a third as long as the model. A seal instead copies the words of memory in which CPython and
torch keep those facts, and NumPy reads them all again at once.

That is done only with the builds that the tests have run on, and only once a trial in this process has seen
each kind of change. Anywhere else no word is read, and the guards run in full.
"""

import ctypes
import gc
import operator
import platform
import sys
import weakref
from collections import OrderedDict
from collections.abc import Callable, Iterable
from functools import cache
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from normfuse import torch_internals
from normfuse.frontends.torch import probing
from normfuse.torch_internals import TensorWords

_PYTHONS = ((3, 11), (3, 12), (3, 13))
_WORD = 8
_TYPE, _BODY, _MANAGED_DICT = 1, 2, -3
"""Words of a Python object."""
_MRO = 43
"""That of a class."""
_DICTS_HOLD_VERSIONS = sys.version_info < (3, 13)
_OF_A_DICT = _BODY + 1 if _DICTS_HOLD_VERSIONS else _BODY
"""Its version, which grows with each change, or else its length."""


class _Snapshot(NamedTuple):
    sweeps: list[tuple[np.ndarray, bytes]]
    versions: list[int]
    """Those of the `filled` dicts, if the sweeps do not show them."""
    filled: list[dict[Any, Any]]
    modules: list[weakref.ref[nn.Module]]
    held: object


class Seal:
    """Covers the classes, attributes and `MODULE_TABLES` of a module and its layers.

    Of parameters and buffers it covers all but the values. Copy-on-write marks make it cover those too.
    """

    def __init__(self, module: nn.Module) -> None:
        modules, dicts, tensors = parts = _parts_of(module)
        self.tensors = frozenset(map(id, tensors))
        self.shortcuts: list[Any] = []
        """What the module's tracer has worked out for it as it is now."""
        self.tests: dict[object, Callable[[Any], bool]] = {}
        """The same for each graph of an outer `torch.compile`."""
        self._snapshot: _Snapshot | None = None
        if not (all(map(_is_ordinary_module, modules)) and all(map(_is_ordinary_tensor, tensors))):
            return
        classes = {type(each).__mro__ for each in modules}
        filled = [] if _DICTS_HOLD_VERSIONS else list(filter(None, dicts))
        versions = _versions(filled)
        sweeps = [(words, _reader()(words).tobytes()) for words in _stages(modules, dicts, tensors)]
        if _identities(_parts_of(module)) == _identities(parts):  # Another thread may have added one.
            # The end of a layer is the end of the seal, which then keeps no weight alive.
            layers = [weakref.ref(each, self._break) for each in modules]
            self._snapshot = _Snapshot(sweeps, versions, filled, layers, (classes, dicts, tensors))

    def holds(self) -> bool:
        if (snapshot := self._snapshot) is None:
            return False
        # These two variables keep all that is read alive, whatever other threads remove meanwhile.
        modules = list(map(operator.call, snapshot.modules))
        if None in modules or (snapshot.filled and _versions(snapshot.filled) != snapshot.versions):
            return self._break()
        read = _reader()
        for words, values in snapshot.sweeps:
            if read(words).tobytes() != values:
                return self._break()
        return True

    def _break(self, _: object = None) -> bool:
        self._snapshot, self.shortcuts, self.tests = None, [], {}
        return False


class Sealer:
    """Keeps one module under seal. One that changes in every call is sealed ever more rarely."""

    def __init__(self) -> None:
        self._seal: Seal | None = None
        self._calls_without = 0

    def intact(self) -> Seal | None:
        if (seal := self._seal) is not None and seal.holds():
            self._calls_without = 0
            return seal
        self._seal = None
        return None

    def renewed(self, module: nn.Module) -> Seal | None:
        """In the second call without a seal, the fourth, the eighth and so on."""
        calls = self._calls_without = self._calls_without + 1
        if calls == 1 or calls.bit_count() > 1 or not can_seal():
            return None
        seal = self._seal = Seal(module)
        return seal if seal.holds() else None


def _parts_of(root: nn.Module) -> tuple[list[nn.Module], list[Any], list[Tensor]]:
    """Its modules, all their dicts, and the tensors in those."""
    modules, dicts, tensors, seen = [root], list[Any](), [], {id(root)}
    for module in modules:
        tables = [vars(module).get(name) for name in torch_internals.MODULE_TABLES]
        dicts += (vars(module), *tables)
        for value in [value for table in tables if table for value in list(table.values())]:
            if isinstance(value, Tensor):
                tensors.append(value)
            elif isinstance(value, nn.Module) and id(value) not in seen:
                seen.add(id(value))
                modules.append(value)
    classes = dict.fromkeys(base for kind in dict.fromkeys(map(type, modules)) for base in kind.__mro__)
    dicts += gc.get_referents(*map(vars, classes))  # A class shows its dict only through a proxy.
    return modules, dicts, tensors


def _versions(dicts: list[dict[Any, Any]]) -> list[int]:
    return list(map(torch_internals.dict_version, dicts))


def _identities(parts: Iterable[list[Any]]) -> list[int]:
    return [id(each) for part in parts for each in part]


def _stages(modules: list[Any], dicts: list[Any], tensors: list[Tensor]) -> list[np.ndarray]:
    """Each is read only if those before it are unchanged, as that keeps its objects alive."""
    ordered = [each for each in dicts if isinstance(each, OrderedDict) and each]
    python = [
        _words(map(id, modules), [_TYPE, _MANAGED_DICT]),
        _words({id(type(each)) for each in modules}, [_MRO]),
        _words(map(id, dicts), [_OF_A_DICT]),
        _words(map(id, ordered), range(_BODY, OrderedDict.__basicsize__ // _WORD)),  # With their order.
        _words(map(id, tensors), [_TYPE, TensorWords.IMPL]),
    ]
    address, layout = torch_internals.impl_address, torch_internals.tensor_words()
    assert layout is not None
    impls = [
        _words((address(tensor) for tensor in tensors if tensor.dim() == rank), layout.of_impl(rank))
        for rank in range(TensorWords.MOST_AXES + 1)
    ]
    autograd = _reader()(_words(map(address, tensors), [TensorWords.AUTOGRAD])).tolist()
    pointed_to = [
        _words((address(tensor.untyped_storage()) for tensor in tensors), TensorWords.OF_STORAGE),
        _words(filter(None, autograd), [layout.requires_grad]),
    ]
    return [np.unique(np.hstack(stage)) for stage in (python, impls, pointed_to)]


def _words(addresses: Iterable[int], positions: Iterable[int]) -> np.ndarray:
    """As `_reader` takes them."""
    return np.add.outer(np.fromiter(addresses, np.intp) // _WORD - 1, list(positions)).ravel()


@cache
def _reader() -> Callable[[np.ndarray], np.ndarray]:
    """A function from words to their values. Its array gets no name, as a debugger would crash on it."""
    return np.frombuffer((ctypes.c_uint64 * (1 << 56)).from_address(_WORD), np.uint64).take  # type: ignore[call-overload]


def _is_ordinary_module(module: nn.Module) -> bool:
    attributes = vars(module)
    return (
        type(module).__dictoffset__ < 0
        and _reader()(_words([id(module)], [_MANAGED_DICT]))[0] == id(attributes)
        and all(isinstance(attributes.get(name), dict) for name in torch_internals.MODULE_TABLES)
        and not any(_holds_a_list(value) for value in list(attributes.values()) if type(value) is tuple)
    )


def _holds_a_list(value: tuple[Any, ...]) -> bool:
    """Or a set. One guard compares the whole of such a tuple, and looks like that of a constant."""
    return any(_holds_a_list(item) if type(item) is tuple else type(item) in (list, set) for item in value)


def _is_ordinary_tensor(tensor: Tensor) -> bool:
    is_dense = type(tensor) in (Tensor, nn.Parameter) and tensor.layout == torch.strided
    is_wrapped = tensor.is_nested or not torch_internals.has_storage(tensor)
    return is_dense and not is_wrapped and tensor.dim() <= TensorWords.MOST_AXES


def is_known_build() -> bool:
    return (
        (sys.implementation.name, sys.platform, platform.machine()) == ("cpython", "linux", "x86_64")
        and sys.version_info[:2] in _PYTHONS
        and object.__basicsize__ == _BODY * _WORD  # Without the GIL, objects have another header.
        and torch_internals.tensor_words() is not None
    )


@cache
def can_seal() -> bool:
    with probing.neutral_modes():
        return is_known_build() and all(map(_is_seen, _CHANGES))


_CHANGES: tuple[Callable[[Any], object], ...] = (
    lambda m: setattr(m, "training", False),
    lambda m: setattr(m, "__class__", nn.Identity),
    lambda m: setattr(type(m), "added", None),
    lambda m: setattr(type(m), "__bases__", (nn.Identity,)),
    lambda m: setattr(m, "__dict__", dict(vars(m))),
    lambda m: setattr(m, "weight", nn.Parameter(m.weight.detach())),
    lambda m: m.register_forward_hook(print),
    lambda m: m.weight.requires_grad_(False),
    lambda m: m.weight.data.zero_(),
    lambda m: setattr(m.weight, "data", m.weight.data.t()),
    lambda m: setattr(m.weight, "data", m.weight.data[:1]),
    lambda m: setattr(m.weight, "data", m.weight.data.clone()),
    lambda m: setattr(m.bias, "data", m.bias.data.view(torch.int32)),
    lambda m: setattr(m.bias, "data", m.bias.data.as_strided([2], [1], 1)),
)


def _is_seen(change: Callable[[Any], object]) -> bool:
    module = type("Probe", (nn.Module,), {})()
    module.weight = nn.Parameter(torch.ones(2, 2, device="cpu", dtype=torch.float32))
    module.bias = nn.Parameter(module.weight.detach().flatten().clone()[:2], requires_grad=False)
    torch_internals.lazy_clone(module.weight.detach())
    seal = Seal(module)
    held = seal.holds()
    change(module)
    return held and not seal.holds()
