"""Prepares a kernel call once for given dtypes, shapes and strides, so that each call does little work."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import reduce
from importlib import import_module

import torch
from torch import Tensor

from normfuse.errors import as_kernel_error
from normfuse.formats.variant import DTYPES, Variant, dtype_of
from normfuse.kernels import supports
from normfuse.kernels.compiler import building, check_system
from normfuse.passes import expression
from normfuse.passes.spec import EXCHANGES, KernelSpec
from normfuse.runtime.memory import allocator
from normfuse.runtime.torch.geometry import Geometry, geometry_of
from normfuse.runtime.torch.standard import autocast_widens, padded

KernelOutputs = Tensor | Sequence[Tensor]
KernelFunction = Callable[[Sequence[Tensor]], KernelOutputs]

_DEVICES = {"cpu": "normfuse.runtime.cpu", "cuda": "normfuse.runtime.cuda"}
"""The module for each device. Its `launcher(variant, sizes, device)` gives a function of tensor addresses."""

_address = Tensor.data_ptr
_AUTOCAST_ALIKE = {"add", "sub", "mul", "relu", "silu", "gelu", "gelu_tanh", "sigmoid", "tanh"}
"""Functions that are known to give the same dtype under autocast as without."""


def gives_sum(spec: KernelSpec) -> bool:
    return spec.after[1:] == ("before",) and spec.then is None


def packed(spec: KernelSpec, outputs: list[Tensor]) -> KernelOutputs:
    """`outputs` in the form that the spec's operator returns: a tensor, a pair or a list."""
    return outputs[0] if len(outputs) == 1 else tuple(outputs) if gives_sum(spec) else outputs


def kernel_call(spec: KernelSpec, operands: Sequence[Tensor]) -> KernelFunction | None:
    """A function that runs the kernel on operands like these, or None if standard operators have to.

    Raises a `KernelError` if there should be a kernel, and it cannot be built or loaded.
    """
    x = operands[0]
    if spec.pads and not (x.is_contiguous() and supports(spec, x.device.type, "torch")):
        return _then_padding(spec, operands)
    if any(operand.device != x.device for operand in operands) or not (typed := _typed(spec, operands)):
        return None
    if not supports(typed.spec, x.device.type, "torch") or not (
        geometry := geometry_of(typed.spec, operands)
    ):
        return None
    geometry = replace(geometry, variant=replace(geometry.variant, dtypes=typed.dtypes))
    check_system()
    with building, as_kernel_error():
        launch = import_module(_DEVICES[x.device.type]).launcher(geometry.variant, geometry.sizes, x.device)
    return _bind(geometry, launch, x.device)


def _then_padding(spec: KernelSpec, operands: Sequence[Tensor]) -> KernelFunction | None:
    """A call that runs the kernel without its padding, and has torch pad the result."""
    unpadded = kernel_call(replace(spec, pads=(), pad_mode="zeros"), operands)

    def run(operands: Sequence[Tensor]) -> KernelOutputs:
        y, *others = [result] if isinstance(result := unpadded(operands), Tensor) else result  # type: ignore[misc]
        return packed(spec, [padded(spec, y), *others])

    return run if unpadded else None


def _typed(spec: KernelSpec, operands: Sequence[Tensor]) -> Variant | None:
    """The variant for the dtypes of this call, or None if there is none.

    They may differ from the spec's, since the module may have been cast after it was optimized, or run under
    autocast.
    """
    x, found = operands[0], {name: t.dtype for name, t in zip(spec.operands, operands, strict=True)}
    if x.is_cuda and torch.is_autocast_enabled("cuda") and (spec.then or {*spec.functions} - _AUTOCAST_ALIKE):
        return None
    before = reduce(torch.promote_types, (found[name] for name in spec.before_operands))
    norm = torch.float32 if (widens := autocast_widens(spec, x)) else before
    # A rotary embedding ends in the dtype of its input, even if its tables are float32.
    known = found | {"before": before} | dict.fromkeys(("norm", *EXCHANGES, *spec.tables), norm)
    for name, text in zip(spec.own_outputs, spec.after, strict=True):
        found[name] = reduce(
            torch.promote_types, map(known.__getitem__, expression.operands(expression.parse(text)))
        )
    spec = _with_dtype(spec, before, operands)
    others = tuple(
        (name, _name(dtype)) for name, dtype in found.items() if _name(dtype) != dtype_of(spec, name)
    )
    is_covered = widens and all(_name(dtype) in DTYPES for dtype in found.values())
    return Variant(spec, dtypes=others) if not others or is_covered else None


def _with_dtype(spec: KernelSpec, dtype: torch.dtype, operands: Sequence[Tensor]) -> KernelSpec:
    found = {name: operand.dtype for name, operand in zip(spec.own_operands, operands, strict=False)}
    then = spec.then and _with_dtype(spec.then, dtype, [operands[0], *operands[len(found) :]])
    float32_parameters = found.get("weight", found.get("bias", dtype)) != dtype
    float32_tables = any(found[name] != dtype for name in spec.tables)
    return replace(
        spec,
        dtype=_name(dtype),
        float32_parameters=float32_parameters,
        float32_tables=float32_tables,
        then=then,
    )


def _name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def _bind(geometry: Geometry, launch: Callable[..., None], device: torch.device) -> KernelFunction:
    variant, spec = geometry.variant, geometry.variant.spec
    # A kernel with several outputs gives all the layout of `x`, but torch's layer norm gives a contiguous
    # one.
    compacted = [
        i for i in range(len(spec.after)) if (spec.kind, spec.axis) == ("layer", -1) and spec.normalizes(i)
    ]

    def new(name: str, shape: tuple[int, ...], strides: tuple[int, ...]) -> Callable[[], Tensor]:
        return allocator(shape, strides, getattr(torch, variant.dtype_of(name)), device)

    new_y = new("y", geometry.y_shape, geometry.y_strides)
    new_others = [new(name, geometry.shape, geometry.strides) for name in spec.outputs[1:]]
    pack = tuple if gives_sum(spec) else list

    def one_output(operands: Sequence[Tensor]) -> Tensor:
        y = new_y()
        launch(*map(_address, operands), _address(y))
        return y

    def several_outputs(operands: Sequence[Tensor]) -> Sequence[Tensor]:
        outputs = [new_y(), *[each() for each in new_others]]
        launch(*map(_address, operands), *map(_address, outputs))
        for index in compacted:
            outputs[index] = outputs[index].contiguous()
        return pack(outputs)

    def readable(name: str, operand: Tensor) -> Tensor:
        if name not in geometry.repacked:
            return operand
        if name in spec.parameters:
            return operand.contiguous()
        copy = new(name, *geometry.repacked[name])()
        # Along an axis on which the operand repeats, one element is enough.
        return copy.copy_(operand.expand(geometry.shape)[tuple(map(slice, copy.shape))])

    run: KernelFunction = several_outputs if new_others else one_output
    names = spec.operands
    return (lambda operands: run(list(map(readable, names, operands)))) if geometry.repacked else run
