"""Copies of a module to run, so that no run changes the user's model or a later run.

Copying the weights would often take longer than the run. So a copy shares the large parameters, and a guard
stops the first operator that could write to one. From then on every copy has its own.
"""

from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, nullcontext, suppress
from typing import Any, TypeVar

import torch
from torch import nn

from normfuse import torch_internals
from normfuse.frontends.torch.copying import private_copy, sharing_copy
from normfuse.modules import forward
from normfuse.verification.running.dataflow import CannotRun
from normfuse.verification.torch import state
from normfuse.verification.torch.tensors import storage_of

_LEAST_BYTES_SHARED = 1 << 16

Guard = AbstractContextManager[Any]
T = TypeVar("T")


class Copies:
    def __init__(self, module: nn.Module) -> None:
        self._module = module
        self._shared = [weight for weight in module.parameters() if _is_worth_sharing(weight)]
        self.writes_parameters = False
        """True if any run so far has written to a parameter."""

    def run(self, job: Callable[[nn.Module, Guard], T]) -> T:
        """Call `job` with a copy of the module and the guard to run it in.

        The copy of an optimized module runs the user's Python code.
        """
        if self._shared and not self.writes_parameters:
            module, guard = self._eager(self._shared), _WriteGuard(self._shared)
            with suppress(CannotRun):  # Not every model runs under a dispatch mode.
                result = job(module, guard)
                if not guard.has_stopped:  # The model may have caught the error.
                    self._note_writes(module)
                    return result
        result = job(module := self._eager(()), nullcontext())
        self.writes_parameters |= bool(self._shared)
        self._note_writes(module)
        return result

    def unguarded(self, *, is_read_only: bool) -> nn.Module:
        """A copy that keeps its optimized graphs.

        It shares the parameters if the call `is_read_only`.
        """
        return (sharing_copy if is_read_only else private_copy)(self._module)

    def _eager(self, shared: Iterable[nn.Parameter]) -> nn.Module:
        # Parameters of the copy's own, so that assigning to `.data` changes only those.
        aliases = {id(weight): nn.Parameter(weight.detach(), weight.requires_grad) for weight in shared}
        forward.uninstall(module := private_copy(self._module, aliases))
        return module

    def _note_writes(self, module: nn.Module) -> None:
        if not self.writes_parameters:
            self.writes_parameters = state.differs(list(module.parameters()), list(self._module.parameters()))


class _WriteGuard(torch_internals.TorchDispatchMode):
    def __init__(self, weights: Iterable[torch.Tensor]) -> None:
        super().__init__()
        self._storages = set(map(storage_of, weights))
        self.has_stopped = False

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        """Keep `torch.compile` active under this mode, or a compiled part would go unchecked."""
        return True

    def __torch_dispatch__(self, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if any(storage_of(each) in self._storages for each in _exposed(operator, args, kwargs)):
            self.has_stopped = True
            raise RuntimeError("a shared parameter would be written")
        return operator(*args, **kwargs)


def _exposed(operator: Any, args: Any, kwargs: dict[str, Any]) -> Iterator[Any]:
    """Yield the operands that an operator writes.

    `detach` counts, since it leads to NumPy, which has no guard.
    """
    if operator is torch.ops.aten.detach.default:
        yield args[0]
    elif (schema := torch_internals.schema(operator)).is_mutable:
        for position, argument in enumerate(schema.arguments):
            if argument.alias_info is not None and argument.alias_info.is_write:
                operand = args[position] if position < len(args) else kwargs.get(argument.name)
                yield from torch_internals.pytree.tree_leaves(operand)


def _is_worth_sharing(weight: nn.Parameter) -> bool:
    is_plain = type(weight) is nn.Parameter and storage_of(weight) is not None and not weight.is_inference()
    return is_plain and weight.nbytes >= _LEAST_BYTES_SHARED
