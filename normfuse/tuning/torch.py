"""The kernel calls of rewritten torch graphs."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from functools import cache, partial
from operator import attrgetter
from typing import Any

import torch
from torch import fx

from normfuse.formats.kernel_spec import decode
from normfuse.frontends.job import KERNEL_SITE, Attempt
from normfuse.frontends.torch.bindings import use_bindings
from normfuse.frontends.torch.probing import neutral_modes
from normfuse.passes.ir.graph import ancestry
from normfuse.passes.spec import KernelSpec
from normfuse.passes.trials import KernelTrial
from normfuse.runtime.torch import operator_call
from normfuse.runtime.torch.launch import kernel_call, packed
from normfuse.runtime.torch.standard import standard
from normfuse.tuning.choice import KernelCall, Timed
from normfuse.tuning.results import Outputs, random_like
from normfuse.verification.running.dataflow import CannotRun
from normfuse.verification.torch.dataflow import host_errors
from normfuse.verification.torch.tensors import to_array, to_tensor

CALLS = 8
"""In a row between two waits for a GPU, as a model's operators follow each other."""


def visit_kernel_calls(
    attempt: Attempt,
    attempt_with: Callable[[Mapping[str, KernelTrial]], Attempt],
    visit: Callable[[KernelCall], None],
) -> None:
    sites = [
        [n.meta[KERNEL_SITE] for n in c.after.graph.nodes if KERNEL_SITE in n.meta] for c in attempt.changes
    ]
    declined = {site: KernelTrial(speedup=0) for each in sites for site in each}
    without_kernels = cache(lambda: attempt_with(declined).changes)
    for index, change in enumerate(attempt.changes):
        if sites[index]:
            plain = cache(lambda index=index: without_kernels()[index].after)
            # A graph that fails on its example is for the check to find.
            with neutral_modes(), torch.no_grad(), suppress(CannotRun):
                _Visitor(change.after, plain, visit).run(*change.inputs)


def in_a_row(function: Callable[[], object], device: torch.device) -> Timed:
    def on_a_gpu() -> None:
        for _ in range(CALLS):
            function()
        torch.cuda.synchronize(device)

    return on_a_gpu if device.type == "cuda" else function


class _Visitor(fx.Interpreter):
    """`plain` gives the same graph without kernels. Its values have the same names."""

    def __init__(
        self, module: fx.GraphModule, plain: Callable[[], fx.GraphModule], visit: Callable[[KernelCall], None]
    ) -> None:
        super().__init__(module)
        self._plain, self._visit, self.extra_traceback = plain, visit, False

    def run_node(self, n: fx.Node) -> Any:
        if KERNEL_SITE not in n.meta:
            with host_errors():
                return super().run_node(n)
        (text, operands), _ = self.fetch_args_kwargs_from_env(n)
        spec, device = decode(text), operands[0].device
        with host_errors():
            outputs = standard(spec, operands)

        def kernel(candidate: KernelSpec) -> Timed:
            kernel_call(candidate, operands)  # Raises where the operator would warn and carry on.
            operator, arguments = operator_call(candidate, operands)
            return in_a_row(partial(operator, *arguments), device)

        def replaced() -> Timed:
            results = {user.name for user in n.users} if len(outputs) > 1 else {n.name}
            given = {node.name: self.env[node] for node in n.all_input_nodes if node.op != "get_attr"}
            return in_a_row(
                _excerpt(self._plain(), results, given) or partial(standard, spec, operands), device
            )

        name = torch.cuda.get_device_name(device) if device.type == "cuda" else ""
        conditions = (name, str(torch.__version__), *((t.shape, t.stride(), t.dtype) for t in operands))
        site, results = n.meta[KERNEL_SITE], partial(_results, operands)
        self._visit(KernelCall(site, spec, device.type, conditions, kernel, replaced, results))
        return packed(spec, outputs)


def _results(operands: Sequence[torch.Tensor], spec: KernelSpec) -> tuple[Outputs, Outputs]:
    """The random `x` keeps the strides and the alignment of the real one, since they choose the launch."""
    x = operands[0]
    memory = torch.empty(x.untyped_storage().nbytes() // x.element_size(), dtype=x.dtype, device="cpu")
    memory = to_tensor(random_like(to_array(memory), spec.schedule), x.device)
    operands = [memory.as_strided(x.shape, x.stride(), x.storage_offset()), *operands[1:]]
    operator, arguments = operator_call(spec, operands)
    found = operator(*arguments)
    found = [found] if isinstance(found, torch.Tensor) else found
    return list(map(to_array, found)), list(map(to_array, standard(spec, operands)))


def _excerpt(
    module: fx.GraphModule, results: set[str], given: Mapping[str, Any]
) -> Callable[[], object] | None:
    """The nodes that compute `results` from `given`, as the model calls them. None if they need more."""

    def is_size(node: fx.Node) -> bool:
        return isinstance(node.meta.get("val"), torch.SymInt)

    def sources(node: fx.Node) -> list[fx.Node]:
        return [] if node.name in given or is_size(node) else node.all_input_nodes

    graph, copies, values = fx.Graph(), dict[fx.Node, Any](), list[Any]()
    nodes = ancestry([node for node in module.graph.nodes if node.name in results], sources)
    for node in nodes:
        if node.name in given or node.op == "get_attr":
            values.append(given[node.name] if node.name in given else attrgetter(str(node.target))(module))
            copies[node] = graph.placeholder(node.name)
        elif is_size(node):
            copies[node] = node.meta["val"].node.hint
    inner = [node for node in nodes if node not in copies]
    if not inner or None in copies.values() or any(node.op == "placeholder" for node in inner):
        return None
    for node in inner:
        copies[node] = graph.node_copy(node, copies.__getitem__)
    graph.output([copies[node] for node in inner if node.name in results])
    use_bindings(graph)
    return partial(fx.GraphModule(torch.nn.Module(), graph).forward, *values)
