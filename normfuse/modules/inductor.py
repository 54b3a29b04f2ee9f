"""The kernels that stay under Inductor, as operators that it does not look into."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, fx

from normfuse import torch_internals
from normfuse.formats.kernel_spec import decode
from normfuse.runtime.torch import KERNEL_OPERATORS
from normfuse.runtime.torch.standard import has_channels_innermost, laid_out


def is_inductor(backend: object) -> bool:
    return "inductor" in getattr(backend, "__name__", "").lower()


def keep_kernels(module: fx.GraphModule) -> None:
    """Makes the kernel calls opaque, as Inductor would decompose them. Only those that beat it are left."""
    for name in KERNEL_OPERATORS:
        for node in module.graph.find_nodes(op="call_function", target=_operator(name)):
            node.target = _operator(f"opaque_{name}")
    module.recompile()


def _operator(name: str) -> Any:
    return getattr(torch.ops.normfuse, name).default


def _in_known_layout(operator: Callable[..., Any], spec: str, operands: Sequence[Tensor]) -> Any:
    """Calls a kernel and lays its results out by a simple rule, as Inductor relies on the fake strides."""
    x, result = operands[0], operator(spec, operands)
    innermost = 1 if not x.is_contiguous() and decode(spec).axis == 1 and has_channels_innermost(x) else -1
    if isinstance(result, Tensor):
        return laid_out(result, innermost)
    return type(result)(laid_out(y, innermost) for y in result)


def _with_shortcut(function: Callable[..., Any], dispatch: Callable[..., Any]) -> Callable[..., Any]:
    """Wraps an operator so that a call on plain tensors, as from compiled code, skips the dispatcher."""

    def call(spec: str, operands: Sequence[Tensor]) -> Any:
        is_plain = type(operands[0]) is Tensor and not torch_internals.dispatch_mode_count()
        return (function if is_plain else dispatch)(spec, operands)

    return call


_library = torch.library.Library("normfuse", "FRAGMENT")
for _name, _results in KERNEL_OPERATORS.items():
    _opaque, _function = f"opaque_{_name}", partial(_in_known_layout, _operator(_name))
    # A kernel takes the layout that Inductor chooses for the convolutions around it.
    _library.define(f"{_opaque}(str spec, Tensor[] operands) -> {_results}", tags=[torch.Tag.flexible_layout])
    _library.impl(_opaque, _function, "CompositeExplicitAutograd")
    torch.library.register_fake(f"normfuse::{_opaque}", lambda *args, f=_function: f(*args), lib=_library)
    torch_internals.replace_operator_call(_operator(_opaque), partial(_with_shortcut, _function))
