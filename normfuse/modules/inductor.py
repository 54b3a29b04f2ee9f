"""The kernels that stay under Inductor, as an operator that it does not look into."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor, fx

import normfuse.runtime.torch  # noqa: F401  It registers the operators.
from normfuse import torch_internals
from normfuse.passes.spec import KernelSpec

_norm = torch.ops.normfuse.norm.default


def is_inductor(backend: object) -> bool:
    return "inductor" in getattr(backend, "__name__", "").lower()


def beats_inductor(device: str, spec: KernelSpec) -> bool:
    """Inductor fuses other norms with more of their neighbours, and a sum into the layer before it."""
    has_groups = spec.kind == "group" and spec.groups > 1
    return device == "cpu" and has_groups and set(spec.operands) <= {"x", "gain", "bias"}


def keep_kernels(module: fx.GraphModule) -> None:
    for node in module.graph.find_nodes(op="call_function", target=_norm):
        node.target = torch.ops.normfuse.opaque_norm.default
    module.recompile()


def _with_shortcut(dispatch: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """Compiled code calls it on plain tensors, and need not go through the dispatcher twice."""

    def call(spec: str, operands: Sequence[Tensor]) -> Tensor:
        is_plain = type(operands[0]) is Tensor and not torch_internals.dispatch_mode_count()
        return (_norm if is_plain else dispatch)(spec, operands)

    return call


_library = torch.library.Library("normfuse", "FRAGMENT")
# A kernel takes the layout that Inductor chooses for the convolutions around it.
_library.define("opaque_norm(str spec, Tensor[] operands) -> Tensor", tags=[torch.Tag.flexible_layout])
_library.impl("opaque_norm", _norm, "CompositeExplicitAutograd")
torch.library.register_fake("normfuse::opaque_norm", lambda *args: _norm(*args), lib=_library)
torch_internals.replace_operator_call(torch.ops.normfuse.opaque_norm.default, _with_shortcut)
