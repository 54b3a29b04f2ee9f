"""The operators in `torch.ops.normfuse`, which importing this package registers.

They are composite: to autograd, fake tensors, compilers and exporters they are the standard operators, and
`torch.export` keeps them whole. On plain tensors they run a kernel.
"""

import warnings
from collections.abc import Callable, Sequence
from functools import cache, partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, is_grad_enabled
from torch.overrides import has_torch_function

from normfuse import torch_internals
from normfuse.errors import KernelError
from normfuse.formats.kernel_spec import decode, encode
from normfuse.passes.spec import KernelSpec
from normfuse.runtime.torch import convolution
from normfuse.runtime.torch.launch import KernelFunction, KernelOutputs, gives_sum, kernel_call, packed
from normfuse.runtime.torch.standard import standard

KERNEL_OPERATORS = {"norm": "Tensor", "norm_and_sum": "(Tensor, Tensor)", "norms": "Tensor[]"}
"""The operators that run a kernel, each with what it returns."""

_MAX_SHAPES = 4096
_MAX_PLANS_PER_SHAPE = 8
_PLAIN_TYPES = (Tensor, torch.nn.Parameter)
_WATCHERS = ("Python", "PreDispatch", "Tracer", "Functionalize", "FuncTorchDynamicLayerFrontMode")


class _CallPlan(NamedTuple):
    fits: Callable[..., bool]
    """A test of whether operands, autocast and tracing state match those that the plan was made for."""
    with_grad: KernelFunction
    without_grad: KernelFunction


_plans: dict[tuple[str, torch.Size], list[_CallPlan]] = {}


def operator_call(spec: KernelSpec, operands: Sequence[Any]) -> tuple[Any, tuple[Any, ...]]:
    """The target and the arguments of an fx node that computes `spec` from `operands`."""
    name = "norm" if len(spec.outputs) == 1 else "norm_and_sum" if gives_sum(spec) else "norms"
    return getattr(torch.ops.normfuse, name).default, (encode(spec), list(operands))


def _standard(spec: KernelSpec, operands: Sequence[Tensor]) -> KernelOutputs:
    return packed(spec, standard(spec, operands))


@cache
def _not_plain_keys() -> list[Any]:
    return [torch_internals.dispatch_key(name) for name in (*_WATCHERS, "Negative", "ZeroTensor")]


def _is_plain(tensor: Tensor) -> bool:
    """True for an ordinary strided tensor with storage, which no tracer, transform or mode is watching."""
    keys = torch_internals.dispatch_keys(tensor) | torch_internals.thread_dispatch_keys()
    return (
        not any(map(keys.has, _not_plain_keys()))
        and tensor.layout == torch.strided
        and not tensor.is_nested
        and torch_internals.has_storage(tensor)
    )


def _compute(text: str, operands: Sequence[Tensor]) -> KernelOutputs:
    spec = decode(text)
    try:
        function = _function_for(text, spec, operands)
    except torch_internals.UnsupportedTorch as error:
        _warn(error)
        function = partial(_standard, spec)
    return function(operands)


def _warn(error: Exception) -> None:
    warnings.warn(f"A normfuse kernel cannot run here, so the standard operators do. {error}", stacklevel=1)


def _function_for(text: str, spec: KernelSpec, operands: Sequence[Tensor]) -> KernelFunction:
    if torch_internals.in_forward_ad() or not all(map(_is_plain, operands)):
        return partial(_standard, spec)
    key = (text, operands[0].shape)
    plan = next((plan for plan in _plans.get(key, ()) if plan.fits(*operands)), None)
    if plan is None:
        plan = _plan(spec, operands)
        if len(_plans) >= _MAX_SHAPES:
            _plans.clear()
        _plans[key] = [plan, *_plans.get(key, ())][:_MAX_PLANS_PER_SHAPE]
    return plan.with_grad if is_grad_enabled() else plan.without_grad


def _plan(spec: KernelSpec, operands: Sequence[Tensor]) -> _CallPlan:
    fallback = partial(_standard, spec)
    try:
        fastest = kernel_call(spec, operands) or fallback
    except KernelError as error:
        _warn(error)
        fastest = fallback
    # These are torch.compile's tensor guards, which check all operands in one native call.
    guards = torch_internals.TensorGuards(*operands, dynamic_dims_sizes=None, dynamic_dims_strides=None)
    return _CallPlan(guards.check, fallback if any(t.requires_grad for t in operands) else fastest, fastest)


def _conv_relu(*arguments: Any) -> Tensor:
    tensors = [argument for argument in arguments if isinstance(argument, Tensor)]
    needs_grad = is_grad_enabled() and any(tensor.requires_grad for tensor in tensors)
    is_plain = not needs_grad and not torch_internals.in_forward_ad() and all(map(_is_plain, tensors))
    return (convolution.conv_relu if is_plain else convolution.in_steps)(*arguments)


def _with_shortcut(dispatch: Callable[..., KernelOutputs]) -> Callable[..., KernelOutputs]:
    """Wrap an operator call to skip the dispatcher when nothing observes it.

    Dispatch outlasts a small norm.
    """

    def call(spec: str, operands: Sequence[Tensor]) -> KernelOutputs:
        if (
            _plans
            and type(operands[0]) in _PLAIN_TYPES
            and not (
                has_torch_function(operands)
                or torch_internals.dispatch_mode_count()
                or torch_internals.is_profiling()
                or torch_internals.in_forward_ad()
            )
        ):
            for fits, with_grad, without_grad in _plans.get((spec, operands[0].shape), ()):
                if fits(*operands):
                    return (with_grad if is_grad_enabled() else without_grad)(operands)
        return dispatch(spec, operands)

    return call


def _define(schema: str, function: Callable[..., Any]) -> None:
    _library.define(schema, tags=[torch.Tag.pt2_compliant_tag])
    # vmap and the TorchScript tracer look inside a composite only if it is registered for them too.
    for key in ("CompositeImplicitAutograd", "FuncTorchBatchedDecomposition", "Tracer"):
        _library.impl(schema.partition("(")[0], function, key)


_library = torch.library.Library("normfuse", "DEF")
_define(convolution.SCHEMA, _conv_relu)
for _name, _results in KERNEL_OPERATORS.items():
    _define(f"{_name}(str spec, Tensor[] operands) -> {_results}", _compute)
    torch_internals.replace_operator_call(getattr(torch.ops.normfuse, _name).default, _with_shortcut)
