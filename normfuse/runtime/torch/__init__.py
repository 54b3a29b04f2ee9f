"""The operators in `torch.ops.normfuse`, which importing this package registers.

They are composite: to autograd, fake tensors, compilers and exporters they are the standard operators, and
`torch.export` keeps them whole. On plain tensors they run a kernel.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad, profiler
from torch.overrides import has_torch_function

from normfuse.passes.spec import KernelSpec
from normfuse.runtime.encoding import decode, encode
from normfuse.runtime.torch.plan import Outputs, Plan, plan_for
from normfuse.runtime.torch.standard import standard

_MAX_SHAPES = 4096
_MAX_PLANS_A_SHAPE = 8
_plans: dict[tuple[str, torch.Size], list[Plan]] = {}


def operator_call(spec: KernelSpec, operands: Sequence[Any]) -> tuple[torch._ops.OpOverload, tuple[Any, ...]]:
    """The target and the arguments of an fx node that computes `spec` from `operands`."""
    packet = torch.ops.normfuse.norm_and_sum if spec.gives_sum else torch.ops.normfuse.norm
    return packet.default, (encode(spec), list(operands))


def _run_planned(text: str, operands: Sequence[Tensor]) -> Outputs | None:
    x = operands[0]
    if type(x) is Tensor and forward_ad._current_level < 0:  # A subclass's shape may be symbolic.
        for plan in _plans.get((text, x.shape), ()):
            if plan.fits(*operands) and not (plan.has_parameters and torch.is_grad_enabled()):
                return plan.run(operands)
    return None


def _compute(text: str, operands: Sequence[Tensor]) -> Outputs:
    if (outputs := _run_planned(text, operands)) is not None:
        return outputs
    spec = decode(text)
    differentiated = forward_ad._current_level >= 0 or (
        torch.is_grad_enabled() and any(operand.requires_grad for operand in operands)
    )
    if differentiated or (plan := plan_for(spec, operands)) is None:
        y, total = standard(spec, operands)
        return (y, total) if spec.gives_sum else y
    if len(_plans) >= _MAX_SHAPES:
        _plans.clear()
    key = (text, operands[0].shape)
    _plans[key] = [plan, *_plans.get(key, ())][:_MAX_PLANS_A_SHAPE]
    return plan.run(operands)


def _with_shortcut(dispatch: Callable[..., Outputs]) -> Callable[..., Outputs]:
    """The dispatcher's way back into Python takes longer than a small norm, so skip it while nobody watches."""

    def call(spec: str, operands: Sequence[Tensor]) -> Outputs:
        if profiler._is_profiler_enabled or has_torch_function(operands):
            return dispatch(spec, operands)
        outputs = _run_planned(spec, operands)
        return dispatch(spec, operands) if outputs is None else outputs

    return call


_library = torch.library.Library("normfuse", "DEF")
for _name, _results in (("norm", "Tensor"), ("norm_and_sum", "(Tensor, Tensor)")):
    _library.define(f"{_name}(str spec, Tensor[] operands) -> {_results}", tags=[torch.Tag.pt2_compliant_tag])
    _library.impl(_name, _compute, "CompositeImplicitAutograd")
    _overload = getattr(torch.ops.normfuse, _name).default
    _overload._op = _with_shortcut(_overload._op)
