"""Everything about a call that depends only on its operands' types, shapes and strides, worked out once."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from importlib import import_module

import torch
from torch import Tensor
from torch._C._dynamo.guards import TensorGuards, _empty_strided_cpu  # type: ignore[attr-defined]

from normfuse.kernels import supports
from normfuse.kernels.variant import STRIDED, dtype_of
from normfuse.passes.spec import KernelSpec
from normfuse.runtime.torch.geometry import Geometry, geometry_of

Outputs = Tensor | tuple[Tensor, Tensor]

_LAUNCHERS = {"cpu": "normfuse.runtime.cpu", "cuda": "normfuse.runtime.cuda"}
"""Each has `launcher(variant, sizes, device)`, which returns a function of the addresses of `variant.pointers`."""

_address = Tensor.data_ptr


class Plan:
    """A kernel call. `fits(*operands)` says whether operands are like those that it was made for."""

    def __init__(self, geometry: Geometry, operands: Sequence[Tensor]) -> None:
        spec, x = geometry.variant.spec, operands[0]
        # The check that guards torch.compile's graphs: one native call for all the operands. It also fails
        # once autocast, a tracer or a dispatch mode is turned on.
        self.fits: Callable[..., bool] = TensorGuards(
            *operands, dynamic_dims_sizes=None, dynamic_dims_strides=None
        ).check
        self.has_parameters = any(operand.requires_grad for operand in operands)
        self._geometry = geometry
        self._gives_sum = spec.gives_sum
        self._repacks = bool(geometry.repacked)
        self._launch = import_module(_LAUNCHERS[x.device.type]).launcher(
            geometry.variant, geometry.sizes, x.device
        )
        if x.is_cpu:  # What torch.compile's graphs allocate with: a third of the time of `empty_strided`.
            self._new = partial(_empty_strided_cpu, geometry.shape, geometry.strides, x.dtype)
        else:
            self._new = partial(
                torch.empty_strided, geometry.shape, geometry.strides, dtype=x.dtype, device=x.device
            )
        self._contiguous_y = spec.kind == "layer" and spec.axis == -1

    def run(self, operands: Sequence[Tensor]) -> Outputs:
        if self._repacks:
            operands = list(map(self._readable, self._geometry.variant.spec.operands, operands))
        y = self._new()
        if not self._gives_sum:
            self._launch(*map(_address, operands), _address(y))
            return y
        total = self._new()
        self._launch(*map(_address, operands), _address(y), _address(total))
        return (y.contiguous() if self._contiguous_y else y), total

    def _readable(self, name: str, operand: Tensor) -> Tensor:
        if name not in self._geometry.repacked:
            return operand
        return self._new().copy_(operand) if name == "x" or name in STRIDED else operand.contiguous()


def plan_for(spec: KernelSpec, operands: Sequence[Tensor]) -> Plan | None:
    """None where only the standard operators will do."""
    x = operands[0]
    if not all(_is_plain(operand) and operand.device == x.device for operand in operands):
        return None
    dtypes = {
        name: str(t.dtype).removeprefix("torch.") for name, t in zip(spec.operands, operands, strict=True)
    }
    # The module may have been cast since it was optimized.
    wide = dtypes.get("gain", dtypes.get("bias", dtypes["x"])) != dtypes["x"]
    spec = replace(spec, dtype=dtypes["x"], wide_parameters=wide)
    if not supports(spec, x.device.type, "torch") or any(dtype_of(spec, n) != d for n, d in dtypes.items()):
        return None
    if x.is_cuda and x.dtype != torch.float32 and torch.is_autocast_enabled("cuda"):
        return None  # There autocast widens a norm's result.
    geometry = geometry_of(spec, operands)
    return geometry and Plan(geometry, operands)


_NOT_PLAIN = ("Python", "Tracer", "Functionalize", "FuncTorchDynamicLayerFrontMode", "Negative", "ZeroTensor")
_NOT_PLAIN_KEYS = [torch._C._dispatch_key_parse(name) for name in _NOT_PLAIN]


def _is_plain(tensor: Tensor) -> bool:
    """Whether the tensor is just its memory, and nothing is recording what happens to it."""
    keys = torch._C._dispatch_keys(tensor) | torch._C._dispatch_tls_local_include_set()
    return (
        tensor.layout == torch.strided
        and not tensor.is_nested
        and not any(map(keys.has, _NOT_PLAIN_KEYS))
        and torch._C._has_storage(tensor)
    )
