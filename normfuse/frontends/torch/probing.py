"""Running a throwaway copy of the model, to learn what tracing cannot see."""

import contextlib
import random
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import nn

from normfuse.errors import NormfuseError
from normfuse.frontends.torch import hooks, trees
from normfuse.frontends.torch.copying import first_line, private_copy, sharing_copy
from normfuse.frontends.torch.interface import Call

Place = tuple[str, tuple[Any, ...]]
"""A module's name, and a path into its attributes."""


@dataclass(frozen=True)
class Probe:
    watchers: set[hooks.Hook]
    written: set[Place]
    """The attributes that every call sets anew."""
    stateful: set[str]
    """The modules that carry such an attribute from one call into the next."""


def probe(model: nn.Module, call: Call) -> Probe:
    scratch = private_copy(model)
    fresh = _attributes(scratch)
    with hooks.observed(scratch) as watchers:
        check_fit(scratch, call)
    warm = _attributes(scratch)
    if warm == fresh:
        return Probe(watchers, set(), set())
    second = outcome(scratch, call)
    again = _attributes(scratch)
    growing = {name for name, _ in warm.keys() ^ again.keys()}
    written = {place for place in warm.keys() & again.keys() if warm[place] != again[place]}
    stateful = growing | _readers(scratch, written, call)
    # What only the first call sets is mostly a cache, which a trace of a fresh copy computes for itself.
    once = {place[0] for place in warm.keys() - written if place not in fresh or fresh[place] != warm[place]}
    if once and not identical(_after_other_values(model, call), second):
        stateful |= once
    return Probe(watchers, written, stateful)


def _after_other_values(model: nn.Module, call: Call) -> Any:
    """The outcome of `call` as a second call, where the first had other values of the same shapes."""
    tensors, template = trees.flatten(call)
    # No index grows, as a GPU does not survive one that is out of range.
    others = [
        0.75 * t + 0.125 if t.is_floating_point() else t.flip(list(range(t.ndim))).minimum(t) for t in tensors
    ]
    scratch = private_copy(model)
    outcome(scratch, trees.unflatten(others, template))
    return outcome(scratch, call)


def _attributes(model: nn.Module) -> dict[Place, Any]:
    """A graph can follow a buffer that is assigned to, as long as it keeps its shape."""
    found = {}
    for name, module in model.named_modules():
        shapes = {
            key: None if buffer is None else str(buffer.shape) for key, buffer in module._buffers.items()
        }
        for path, item in trees.snapshot(vars(module) | {"_buffers": shapes}).items():
            found[name, path] = item
    return found


def _readers(model: nn.Module, written: set[Place], call: Call) -> set[str]:
    """The modules that read one of their `written` attributes before they set it."""

    def reads(places: set[Place]) -> bool:
        trial = sharing_copy(model)
        spoil(trial, places)
        return not identical(outcome(trial, call), expected)

    expected = outcome(sharing_copy(model), call) if written else None
    if not written or not reads(written):
        return set()
    return {name for name in {name for name, _ in written} if reads({p for p in written if p[0] == name})}


def spoil(model: nn.Module, places: set[Place]) -> None:
    """Puts something in each place that no computation can use."""
    for name, path in places:
        with contextlib.suppress(LookupError):  # A model that has not run yet may lack the place.
            _spoil(vars(model.get_submodule(name)), path)


def _spoil(holder: Any, path: tuple[Any, ...]) -> None:
    child = holder[path[0]]
    if len(path) > 1 and (isinstance(child, dict | list) or hasattr(child, "__dict__")):
        _spoil(child if isinstance(child, dict | list) else vars(child), path[1:])
    else:
        holder[path[0]] = _Spoiled()


class _Spoiled:
    def __bool__(self) -> bool:
        raise TypeError("read before it was set")

    __eq__ = __ne__ = lambda self, other: bool(self)  # type: ignore[assignment]


def check_fit(model: Callable[..., Any], call: Call) -> None:
    if isinstance(error := outcome(model, call), Exception):
        raise NormfuseError(
            f"The example inputs do not fit the model ({first_line(error)}); pass inputs that it runs on, "
            "as a tensor, a tuple of positional arguments or a dict by name."
        ) from error


def outcome(model: Callable[..., Any], call: Call) -> Any:
    """What the model returns or raises. The call's tensors and the random generators stay as they were."""
    args, kwargs = trees.clone(call)
    with untouched_generators(), torch.no_grad():
        try:
            return model(*args, **kwargs)
        except torch.OutOfMemoryError as error:
            raise NormfuseError(
                "The GPU ran out of memory for a copy of the model, so free some, or give smaller inputs."
            ) from error
        except Exception as error:
            return error


def identical(a: Any, b: Any) -> bool:
    if isinstance(a, Exception) or isinstance(b, Exception):
        return False
    left, right = dict(trees.walk(a)), dict(trees.walk(b))
    return left.keys() == right.keys() and all(_identical_items(left[path], right[path]) for path in left)


def _identical_items(a: Any, b: Any) -> bool:
    if isinstance(a, torch.Tensor) and isinstance(b, torch.Tensor):
        return a.shape == b.shape and bool(((a == b) | ((a != a) & (b != b))).all())
    return trees.same(a, b) if trees.is_plain(a) else type(a) is type(b)


@contextlib.contextmanager
def untouched_generators() -> Iterator[None]:
    python, numpy = random.getstate(), np.random.get_state()
    devices = range(torch.cuda.device_count() if torch.cuda.is_initialized() else 0)
    try:
        with torch.random.fork_rng(devices):
            yield
    finally:
        random.setstate(python)
        np.random.set_state(numpy)


@contextlib.contextmanager
def neutral_modes() -> Iterator[None]:
    """The modes in which the caller happens to optimize must not end up in the result."""
    with (
        torch.inference_mode(False),
        torch.enable_grad(),
        torch._C._DisableAutocast(),
        untouched_generators(),
    ):
        yield
