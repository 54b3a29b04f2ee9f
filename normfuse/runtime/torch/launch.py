"""A kernel call, with all that depends only on the operands' types, shapes and strides worked out once."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from importlib import import_module

import torch
from torch import Tensor
from torch._C._dynamo.guards import _empty_strided_cpu  # type: ignore[attr-defined]

from normfuse.kernels import supports
from normfuse.kernels.variant import STRIDED, dtype_of
from normfuse.passes.spec import KernelSpec
from normfuse.runtime.torch.geometry import Geometry, geometry_of

Outputs = Tensor | tuple[Tensor, Tensor]
Function = Callable[[Sequence[Tensor]], Outputs]

_DEVICES = {"cpu": "normfuse.runtime.cpu", "cuda": "normfuse.runtime.cuda"}
"""Each has `launcher(variant, sizes, device)`: a function of the tensors' addresses, or None if it cannot."""

_address = Tensor.data_ptr


def kernel_call(spec: KernelSpec, operands: Sequence[Tensor]) -> Function | None:
    """A function of operands like these, or None where only the standard operators will do."""
    x = operands[0]
    names = (str(operand.dtype).removeprefix("torch.") for operand in operands)
    dtypes = dict(zip(spec.operands, names, strict=True))
    # The module may have been cast since it was optimized.
    wide = dtypes.get("gain", dtypes.get("bias", dtypes["x"])) != dtypes["x"]
    spec = replace(spec, dtype=dtypes["x"], wide_parameters=wide)
    if not supports(spec, x.device.type, "torch") or any(dtype_of(spec, n) != d for n, d in dtypes.items()):
        return None
    if x.is_cuda and x.dtype != torch.float32 and torch.is_autocast_enabled("cuda"):
        return None  # There autocast widens a norm's result.
    if any(operand.device != x.device for operand in operands) or not (
        geometry := geometry_of(spec, operands)
    ):
        return None
    launch = import_module(_DEVICES[x.device.type]).launcher(geometry.variant, geometry.sizes, x.device)
    return launch and _bind(geometry, launch, _allocator(geometry, x))


def _allocator(geometry: Geometry, like: Tensor) -> Callable[[], Tensor]:
    if like.is_cpu:  # What torch.compile's graphs allocate with, as it skips the dispatcher.
        return partial(_empty_strided_cpu, geometry.shape, geometry.strides, like.dtype)
    return partial(
        torch.empty_strided, geometry.shape, geometry.strides, dtype=like.dtype, device=like.device
    )


def _bind(geometry: Geometry, launch: Callable[..., None], new: Callable[[], Tensor]) -> Function:
    spec = geometry.variant.spec
    contiguous_y = spec.kind == "layer" and spec.axis == -1

    def one_output(operands: Sequence[Tensor]) -> Tensor:
        y = new()
        launch(*map(_address, operands), _address(y))
        return y

    def two_outputs(operands: Sequence[Tensor]) -> tuple[Tensor, Tensor]:
        y, total = new(), new()
        launch(*map(_address, operands), _address(y), _address(total))
        return (y.contiguous() if contiguous_y else y), total

    def readable(name: str, operand: Tensor) -> Tensor:
        if name not in geometry.repacked:
            return operand
        return new().copy_(operand) if name == "x" or name in STRIDED else operand.contiguous()

    run: Function = two_outputs if spec.gives_sum else one_output
    names = spec.operands
    return (lambda operands: run(list(map(readable, names, operands)))) if geometry.repacked else run
