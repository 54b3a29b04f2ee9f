"""The kernel calls of rewritten torch graphs."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from typing import Any

import torch
from torch import Tensor, fx

from normfuse.formats.kernel_spec import decode
from normfuse.frontends.job import KERNEL_SITE, Attempt
from normfuse.frontends.torch.probing import neutral_modes
from normfuse.passes.spec import KernelSpec
from normfuse.runtime.torch import operator_call
from normfuse.runtime.torch.launch import kernel_call
from normfuse.runtime.torch.standard import standard
from normfuse.tuning.choice import KernelCall, Timed
from normfuse.verification.dataflow import CannotRun
from normfuse.verification.torch.dataflow import host_errors

CALLS = 8
"""In a row between two waits for a GPU, as a model's operators follow each other."""


def visit_kernel_calls(attempt: Attempt, visit: Callable[[KernelCall], None]) -> None:
    for change in attempt.changes:
        if any(KERNEL_SITE in node.meta for node in change.after.graph.nodes):
            # A graph that fails on its example is for the check to find.
            with neutral_modes(), torch.no_grad(), suppress(CannotRun):
                _Visitor(change.after, visit).run(*change.inputs)


def in_a_row(function: Callable[[], object], device: torch.device) -> Timed:
    def on_a_gpu() -> None:
        for _ in range(CALLS):
            function()
        torch.cuda.synchronize(device)

    return on_a_gpu if device.type == "cuda" else function


class _Visitor(fx.Interpreter):
    def __init__(self, module: fx.GraphModule, visit: Callable[[KernelCall], None]) -> None:
        super().__init__(module)
        self._visit, self.extra_traceback = visit, False

    def run_node(self, n: fx.Node) -> Any:
        if KERNEL_SITE not in n.meta:
            with host_errors():
                return super().run_node(n)
        (text, operands), _ = self.fetch_args_kwargs_from_env(n)
        spec = decode(text)
        with host_errors():
            y, total = standard(spec, operands)
        self._visit(_call(n.meta[KERNEL_SITE], spec, operands))
        return (y, total) if spec.gives_sum else y


def _call(site: str, spec: KernelSpec, operands: Sequence[Tensor]) -> KernelCall:
    device = operands[0].device

    def kernel(candidate: KernelSpec) -> Timed:
        kernel_call(candidate, operands)  # Raises where the operator would warn and carry on.
        operator, arguments = operator_call(candidate, operands)
        return in_a_row(partial(operator, *arguments), device)

    name = torch.cuda.get_device_name(device) if device.type == "cuda" else ""
    conditions = (name, str(torch.__version__), *((t.shape, t.stride(), t.dtype) for t in operands))
    return KernelCall(
        site,
        spec,
        device.type,
        conditions,
        kernel,
        lambda: in_a_row(partial(standard, spec, operands), device),
    )
