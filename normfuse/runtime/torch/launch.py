"""A kernel call, with all that depends only on the operands' types, shapes and strides worked out once."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import reduce
from importlib import import_module

import torch
from torch import Tensor

from normfuse.errors import as_kernel_error
from normfuse.formats.variant import DTYPES, STRIDED, Variant, dtype_of
from normfuse.kernels import supports
from normfuse.kernels.compiler import building
from normfuse.passes.spec import KernelSpec
from normfuse.runtime.memory import allocator
from normfuse.runtime.torch.geometry import Geometry, geometry_of
from normfuse.runtime.torch.standard import autocast_widens

KernelOutputs = Tensor | tuple[Tensor, Tensor]
KernelFunction = Callable[[Sequence[Tensor]], KernelOutputs]

_DEVICES = {"cpu": "normfuse.runtime.cpu", "cuda": "normfuse.runtime.cuda"}
"""Each has `launcher(variant, sizes, device)`: a function of the tensors' addresses."""

_address = Tensor.data_ptr


def kernel_call(spec: KernelSpec, operands: Sequence[Tensor]) -> KernelFunction | None:
    """A function of operands like these, or None where only the standard operators will do.

    Raises a `KernelError` if there should be a kernel, and it cannot be built or loaded.
    """
    x = operands[0]
    if any(operand.device != x.device for operand in operands) or not (typed := _typed(spec, operands)):
        return None
    if not supports(typed.spec, x.device.type, "torch") or not (
        geometry := geometry_of(typed.spec, operands)
    ):
        return None
    geometry = replace(geometry, variant=replace(geometry.variant, dtypes=typed.dtypes))
    with building, as_kernel_error():
        launch = import_module(_DEVICES[x.device.type]).launcher(geometry.variant, geometry.sizes, x.device)
    return _bind(geometry, launch, x.device)


def _typed(spec: KernelSpec, operands: Sequence[Tensor]) -> Variant | None:
    """With the call's dtypes: the module may have been cast since it was optimized, or run under autocast."""
    x, found = operands[0], {name: t.dtype for name, t in zip(spec.operands, operands, strict=True)}
    total = reduce(
        torch.promote_types, (found[name] for name in ("x", "pre_bias", "residual") if name in found)
    )
    found["y"] = torch.float32 if (widens := autocast_widens(spec, x)) else total
    dtypes = {name: str(dtype).removeprefix("torch.") for name, dtype in (*found.items(), ("sum", total))}
    wide = found.get("gain", found.get("bias", total)) != total
    spec = replace(spec, dtype=dtypes["sum"], wide_parameters=wide)
    others = tuple((name, dtype) for name, dtype in dtypes.items() if dtype != dtype_of(spec, name))
    return (
        Variant(spec, dtypes=others)
        if not others or (widens and DTYPES.keys() >= {*dtypes.values()})
        else None
    )


def _bind(geometry: Geometry, launch: Callable[..., None], device: torch.device) -> KernelFunction:
    variant, spec = geometry.variant, geometry.variant.spec
    contiguous_y = spec.kind == "layer" and spec.axis == -1

    def new(name: str, strides: tuple[int, ...] = geometry.strides) -> Callable[[], Tensor]:
        return allocator(geometry.shape, strides, getattr(torch, variant.dtype_of(name)), device)

    new_y, new_sum = new("y", geometry.y_strides), new("sum")

    def one_output(operands: Sequence[Tensor]) -> Tensor:
        y = new_y()
        launch(*map(_address, operands), _address(y))
        return y

    def two_outputs(operands: Sequence[Tensor]) -> tuple[Tensor, Tensor]:
        y, total = new_y(), new_sum()
        launch(*map(_address, operands), _address(y), _address(total))
        return (y.contiguous() if contiguous_y else y), total

    def readable(name: str, operand: Tensor) -> Tensor:
        if name not in geometry.repacked:
            return operand
        return new(name)().copy_(operand) if name == "x" or name in STRIDED else operand.contiguous()

    run: KernelFunction = two_outputs if spec.gives_sum else one_output
    names = spec.operands
    return (lambda operands: run(list(map(readable, names, operands)))) if geometry.repacked else run
