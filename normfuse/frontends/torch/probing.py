"""Running the user's model without leaving a trace."""

import contextlib
import random
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch import fx, nn

from normfuse import torch_internals
from normfuse.errors import NormfuseError
from normfuse.frontends.torch import functional, trees
from normfuse.frontends.torch.copying import first_line
from normfuse.support import threads


def check_fit(model: Callable[..., Any], call: trees.ModuleCall, *, is_function: bool = False) -> None:
    """Refuse inputs that the model fails on.

    The call's tensors and the random generators stay as they were.
    """
    args, kwargs = trees.clone(call)
    with untouched_generators(), torch.no_grad():
        try:
            model(*args, **kwargs)
        except torch.OutOfMemoryError as error:
            raise NormfuseError(
                "The GPU ran out of memory for a copy of the model, so free some, or give smaller inputs."
            ) from error
        except NormfuseError:  # Such as a damaged kernel, which other inputs would not mend.
            raise
        except Exception as error:
            if is_function:
                raise NormfuseError(
                    f"The example function fails on the model ({first_line(error)}); "
                    "pass one that takes the model as its only argument."
                ) from error
            raise NormfuseError(
                f"The example inputs do not fit the model ({first_line(error)}); pass inputs that it runs "
                "on, as a tensor, a tuple of positional arguments or a dict by name."
            ) from error


def stateless_result(model: nn.Module, call: trees.ModuleCall) -> Any:
    """Return the model's result, or refuse a model with Python state, which a .pt2 file would freeze."""

    def run(buffers: Sequence[torch.Tensor] = ()) -> Any:
        for buffer, value in zip(model.buffers(), buffers, strict=False):
            buffer.data = value
        args, kwargs = trees.clone(call)
        with _SeededOperators():
            return model(*args, **kwargs)

    with untouched_generators(), torch.no_grad():
        buffers = [buffer.clone() for buffer in model.buffers()]
        first = run()
        pairs = zip(trees.flatten(trees.clone(first))[0], trees.flatten(run(buffers))[0], strict=False)
        if not all(a.shape == b.shape and torch.allclose(a, b, 1e-3, 1e-5, equal_nan=True) for a, b in pairs):
            raise NormfuseError(
                "The model keeps state or draws random numbers outside torch, which a .pt2 file would "
                "freeze; save it with torch.save instead."
            )
    return first


def node_draws(node: fx.Node) -> bool:
    """True if a node draws random numbers. Dropout and attention carry the tag even when they draw none."""
    if torch.Tag.nondeterministic_seeded not in getattr(node.target, "tags", ()):
        return False
    arguments = functional.arguments(node)
    return arguments.get("train") is not False and arguments.get("dropout_p") != 0


class _SeededOperators(torch_internals.TorchDispatchMode):
    """A mode that runs each random operator of this thread from one fixed seed, and leaves others alone."""

    supports_higher_order_operators = True

    def __torch_dispatch__(self, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        draws = torch.Tag.nondeterministic_seeded in getattr(operator, "tags", ())
        with forked_generators(0) if draws and "attention" not in str(operator) else contextlib.nullcontext():
            return operator(*args, **(kwargs or {}))


@contextlib.contextmanager
def untouched_generators() -> Iterator[None]:
    """Puts the random generators back, unless another thread would then draw the same numbers again."""
    if not threads.is_alone():
        yield
        return
    python, numpy = random.getstate(), np.random.get_state()
    try:
        with forked_generators():
            yield
    finally:
        random.setstate(python)
        np.random.set_state(numpy)


@contextlib.contextmanager
def forked_generators(seed: int | None = None) -> Iterator[None]:
    """Seed torch's generators if `seed` is given, and restore them afterwards.

    That also undoes the draws of other threads, so use it only around code that draws.
    """
    uses_gpu = torch.cuda.is_initialized()
    with torch.random.fork_rng(range(torch.cuda.device_count() if uses_gpu else 0)):
        if seed is not None:
            torch.default_generator.manual_seed(seed)
        if seed is not None and uses_gpu:
            torch.cuda.manual_seed_all(seed)
        yield


@contextlib.contextmanager
def neutral_modes() -> Iterator[None]:
    """Turn off the caller's inference mode, no-grad and autocast, which must not end up in the result."""
    with (
        torch.inference_mode(False),
        torch.enable_grad(),
        torch_internals.autocast_disabled(),
        untouched_generators(),
    ):
        yield


def current_autocast() -> Callable[[], contextlib.AbstractContextManager[Any]]:
    """A factory of contexts that enter the autocast state which is on now."""
    dtypes = {d: torch.get_autocast_dtype(d) for d in ("cpu", "cuda") if torch.is_autocast_enabled(d)}

    @contextlib.contextmanager
    def autocast() -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            for device, dtype in dtypes.items():
                stack.enter_context(torch.autocast(device, dtype))
            yield

    return autocast
