"""What a check must guard against on a GPU: TF32, and indices that are out of range."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

import torch
from torch.backends import cuda, cudnn

from normfuse import torch_internals
from normfuse.support import threads


@contextmanager
def without_tf32() -> Iterator[None]:
    """Turn TF32 off. It keeps 10 bits of each operand, and its noise would hide faults."""
    with ExitStack() as restore:
        # The switches are the process's. A call that is served beside other threads is checked as it runs.
        if not torch.cuda.is_initialized() or not (threads.was_asked() or threads.is_alone()):
            yield
            return

        def change(holder: Any, name: str, value: Any) -> None:
            restore.callback(setattr, holder, name, getattr(holder, name))
            setattr(holder, name, value)

        # Torch's older switches cannot be read once the newer ones disagree with them, so they go first.
        with suppress(RuntimeError):
            if (precision := torch.get_float32_matmul_precision()) != "highest":
                restore.callback(torch.set_float32_matmul_precision, precision)
                torch.set_float32_matmul_precision("highest")
        with suppress(RuntimeError):
            if cudnn.allow_tf32:
                change(cudnn, "allow_tf32", False)
        settings: tuple[Any, ...] = (cuda.matmul, cudnn.conv, cudnn.rnn)  # type: ignore[attr-defined]
        for setting in settings:
            if setting.fp32_precision == "tf32":
                change(setting, "fp32_precision", "ieee")
        yield


class CheckedIndices(torch_internals.TorchDispatchMode):
    """Raises for an index that is out of range, as a CPU does.

    On a GPU a bad index fails an assertion, and then every later call of the process.
    """

    def __torch_dispatch__(self, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        names = (argument.name for argument in torch_internals.schema(operator).arguments)
        named = dict(zip(names, args, strict=False)) | (kwargs or {})
        name = torch_internals.operator_name(operator)
        for index, least, size in _lookups(name, named):
            if (
                index.is_cuda
                and not index.is_floating_point()
                and bool(((index < least) | (index >= size)).any())
            ):
                raise IndexError(f"an index of {name} is out of range for a size of {size}")
        return operator(*args, **(kwargs or {}))


def _lookups(name: str, named: dict[str, Any]) -> Iterator[tuple[torch.Tensor, int, int]]:
    """Yield each tensor of indices, with the lowest valid index and the size that it indexes."""
    table, index, indices = named.get("self", named.get("weight")), named.get("index"), named.get("indices")
    if not isinstance(table, torch.Tensor) or not table.dim():
        return
    if "embedding" in name and isinstance(indices, torch.Tensor):
        yield indices, 0, len(table)
    elif isinstance(index, torch.Tensor):
        size = table.size(named["dim"]) if "dim" in named else table.numel()
        yield index, -size if name.startswith(("index_fill", "take", "put")) else 0, size
    elif "index" in name and isinstance(indices, list | tuple):
        axis = 0
        for each in indices:
            is_mask = each is not None and each.dtype in (torch.bool, torch.uint8)
            if each is not None and not is_mask and axis < table.dim():
                yield each.to(table.device), -table.size(axis), table.size(axis)
            axis += each.dim() if is_mask else 1
