"""Rewritten torch graphs, and the kernel and cuDNN calls in them, as the trial times them."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import cache, partial
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor, fx

from normfuse.driver.tuning.choice import KernelCall, Timed
from normfuse.driver.tuning.graphs import WholeGraph
from normfuse.driver.tuning.results import Outputs, random_like
from normfuse.errors import KernelError, as_kernel_error
from normfuse.formats.kernel_spec import decode
from normfuse.frontends.job import KERNEL_SITE, Attempt, Change
from normfuse.frontends.torch.bindings import executable, use_bindings
from normfuse.frontends.torch.lowering import copy_graph, reuse_memory
from normfuse.frontends.torch.probing import neutral_modes, node_draws
from normfuse.frontends.torch.rewriting import COMPILATION
from normfuse.frontends.torch.strides import restore_strides
from normfuse.frontends.torch.write import WITH_BIAS
from normfuse.frontends.torch.write_target import Consumer
from normfuse.passes.ir.graph import ancestry
from normfuse.passes.spec import KernelSpec
from normfuse.passes.trials import KernelTrial, Trials
from normfuse.runtime.torch import convolution, operator_call
from normfuse.runtime.torch.launch import kernel_call, packed
from normfuse.runtime.torch.standard import standard
from normfuse.torch_internals import dynamo
from normfuse.verification.inputs.signature import Shapes
from normfuse.verification.running.dataflow import CannotRun
from normfuse.verification.torch.dataflow import torch_errors
from normfuse.verification.torch.tensors import to_array, to_tensor

CALLS = 8
"""How many calls run between two waits for a GPU, as a model's operators follow each other without one."""
FEWEST_TIMED_ELEMENTS = 1 << 20
"""A CPU graph with fewer elements in all its tensors is not timed, since its time would be noise."""
FEWEST_AGAINST_INDUCTOR = 1 << 15
"""The fewest elements for which a kernel is tried against Inductor. Below it, call overhead decides."""

# In a model, Inductor also fuses a norm with neighbours that it does not have in the trial.
_AGAINST_INDUCTOR = KernelTrial(peer="Inductor's code", least_speedup=1.1)
_TOO_SMALL = KernelTrial(hopeless="on so small a tensor, Inductor's code is faster than a call of a kernel")


@contextmanager
def running() -> Iterator[None]:
    """The context that trials run in: no gradients, no autocast, and the random generators kept."""
    with neutral_modes(), torch.no_grad():
        yield


def whole_graphs(attempt: Attempt, target: str, shapes: Shapes | None) -> Iterator[WholeGraph]:
    for change in attempt.changes:
        values = [node.meta.get("val") for node in change.before.graph.nodes if node.op == "call_function"]
        tensors = [value for value in values if isinstance(value, Tensor) and value.device.type == target]
        is_large = target != "cpu" or sum(map(_elements, tensors)) >= FEWEST_TIMED_ELEMENTS
        if change.regions and tensors and is_large:
            label, consumer, offers_layout = change.after.meta[COMPILATION]
            device = tensors[0].device
            yield WholeGraph(
                (label,),
                target,
                partial(_timed_graph, change.after, change, device),
                partial(_timed_graph, change.before, change, device) if consumer.is_eager else None,
                offers_layout,
                partial(_outputs, change),
            )


def _elements(fake: Tensor) -> int:
    count = fake.numel()
    return count if isinstance(count, int) else count.node.hint or 0


def _runnable(module: fx.GraphModule, change: Change) -> Callable[[], Any]:
    """A function that runs the graph on the example, with the costs that it will have in the model."""
    graph = copy_graph(module.graph)
    reuse_memory(graph)
    if module is change.after:
        restore_strides(graph, {})
    run = executable(fx.GraphModule(module, graph))

    def call() -> Any:
        with torch_errors():
            return run(*change.inputs)

    return call


def _timed_graph(module: fx.GraphModule, change: Change, device: torch.device) -> Timed:
    return in_a_row(_runnable(module, change), device, calls=1)


def _outputs(change: Change) -> Outputs:
    results = _runnable(change.after, change)()
    is_random = any(map(node_draws, change.after.graph.nodes))
    return [] if is_random else [to_array(result) for result in results if isinstance(result, Tensor)]


def sites_to_try(attempt: Attempt, builds_kernels: bool) -> set[str]:
    """The sites of the kernels to try. Under Inductor all are tried, since a kernel stays only if it wins."""
    return {
        node.meta[KERNEL_SITE]
        for change in attempt.changes
        if builds_kernels or change.after.meta[COMPILATION].consumer is Consumer.INDUCTOR
        for node in change.after.graph.nodes
        if KERNEL_SITE in node.meta
    }


def visit_kernel_calls(
    attempt: Attempt,
    attempt_with: Callable[[Trials], Attempt],
    shapes: Shapes | None,
    visit: Callable[[KernelCall], None],
) -> None:
    declined = dict.fromkeys(sites_to_try(attempt, True), KernelTrial(speedup=0))
    without_kernels = cache(lambda: attempt_with(declined).changes)
    for index, change in enumerate(attempt.changes):
        if any(KERNEL_SITE in node.meta for node in change.after.graph.nodes):
            plain = cache(lambda index=index: without_kernels()[index].after)
            # A graph that fails on its example is for the check to find.
            with suppress(CannotRun):
                _Visitor(change.after, plain, visit).run(*change.inputs)


def in_a_row(function: Callable[[], object], device: torch.device, calls: int = CALLS) -> Timed:
    def on_a_gpu() -> None:
        for _ in range(calls):
            function()
        torch.cuda.synchronize(device)

    return on_a_gpu if device.type == "cuda" else function


class _Visitor(fx.Interpreter):
    """Runs a graph, and calls `visit` at each kernel call.

    `plain` gives the same graph without kernels, whose values have the same names.
    """

    def __init__(
        self, module: fx.GraphModule, plain: Callable[[], fx.GraphModule], visit: Callable[[KernelCall], None]
    ) -> None:
        super().__init__(module)
        self._plain, self._visit, self.extra_traceback = plain, visit, False
        self._is_compiled = module.meta[COMPILATION].consumer is Consumer.INDUCTOR

    def run_node(self, n: fx.Node) -> Any:
        if KERNEL_SITE not in n.meta:
            with torch_errors():
                return super().run_node(n)
        arguments, _ = self.fetch_args_kwargs_from_env(n)
        if n.target is torch.ops.normfuse.conv_relu.default:
            with torch_errors():
                result = convolution.in_steps(*arguments)
            self._visit(_cudnn_call(n.meta[KERNEL_SITE], arguments))
            return result
        spec, operands = decode(arguments[0]), arguments[1]
        with torch_errors():
            outputs = standard(spec, operands)
        self._visit(self._kernel_call(n, spec, operands))
        return packed(spec, outputs)

    def _kernel_call(self, n: fx.Node, spec: KernelSpec, operands: Sequence[Tensor]) -> KernelCall:
        device = operands[0].device

        def kernel(candidate: KernelSpec) -> Timed:
            kernel_call(candidate, operands)  # Raises where the operator would warn and carry on.
            operator, arguments = operator_call(candidate, operands)
            return in_a_row(partial(operator, *arguments), device)

        def replaced() -> Timed:
            if self._is_compiled:
                return in_a_row(_by_inductor(spec, operands), device)
            results = {user.name for user in n.users} if len(spec.outputs) > 1 else {n.name}
            sources = [node for node in n.all_input_nodes if node.op != "get_attr"]
            given = {node.meta.get(WITH_BIAS, node.name): self.env[node] for node in sources}
            unbiased = {node.meta[WITH_BIAS] for node in sources if WITH_BIAS in node.meta}
            return in_a_row(
                _excerpt(self._plain(), results, given, unbiased) or partial(standard, spec, operands), device
            )

        site, results = n.meta[KERNEL_SITE], partial(_results, operands)
        call = KernelCall(site, spec, device.type, _conditions(operands), kernel, replaced, results)
        if not self._is_compiled:
            return call
        is_large = operands[0].numel() >= FEWEST_AGAINST_INDUCTOR
        return replace(call, rules=_AGAINST_INDUCTOR if is_large else _TOO_SMALL)


def _conditions(arguments: Sequence[Any]) -> tuple[Any, ...]:
    device = arguments[0].device
    machine = torch.cuda.get_device_name(device) if device.type == "cuda" else torch.get_num_threads()
    forms = ((a.shape, a.stride(), a.dtype) if isinstance(a, Tensor) else str(a) for a in arguments)
    return machine, str(torch.__version__), *forms


def _by_inductor(spec: KernelSpec, operands: Sequence[Tensor]) -> Callable[[], object]:
    """The kernel's work as Inductor compiles it."""
    with as_kernel_error():
        compiled = dynamo.compile_by_inductor(lambda *given: standard(spec, given), operands)
    return partial(compiled, *operands)


def _cudnn_call(site: str, arguments: Sequence[Any]) -> KernelCall:
    """Describe a fused cuDNN call, whose peer is the bare convolution and then a kernel for the rest."""
    x, weight, bias, residual, *settings = arguments
    after = "relu(norm)" if residual is None else "relu(norm + residual)"
    spec = KernelSpec(
        "affine", len(bias), 1, dtype=str(x.dtype).removeprefix("torch."), after=(after,), bias=True
    )

    def fused(x: Tensor = x) -> Tensor:
        with as_kernel_error():
            return convolution.in_cudnn(x, weight, bias, residual, *settings)

    def peer() -> Timed:
        def operands() -> list[Tensor]:
            return [torch.conv2d(x, weight, None, *settings), bias, *([] if residual is None else [residual])]

        with suppress(KernelError):
            if kernel := kernel_call(spec, operands()):
                return in_a_row(lambda: kernel(operands()), x.device)
        return in_a_row(partial(convolution.in_steps, *arguments), x.device)

    def results(_: KernelSpec) -> tuple[Outputs, Outputs]:
        random = _random_like(x, seed=0)
        return [to_array(fused(random))], [to_array(convolution.in_steps(random, *arguments[1:]))]

    # Two engines may round float32 to TF32 in different places, and that has the precision of float16.
    judged_as = replace(spec, dtype="float16") if spec.dtype == "float32" else spec
    conditions = ("cuDNN", torch.backends.cudnn.version(), *_conditions(arguments))
    timed = in_a_row(fused, x.device)
    return KernelCall(
        site, judged_as, x.device.type, conditions, lambda _: timed, peer, results, has_schedules=False
    )


def _random_like(x: Tensor, seed: int) -> Tensor:
    """A random tensor with the strides and alignment of `x`, since those choose the kernel's launch."""
    memory = torch.empty(x.untyped_storage().nbytes() // x.element_size(), dtype=x.dtype, device="cpu")
    memory = to_tensor(random_like(to_array(memory), seed), x.device)
    return memory.as_strided(x.shape, x.stride(), x.storage_offset())


def _results(operands: Sequence[torch.Tensor], spec: KernelSpec) -> tuple[Outputs, Outputs]:
    operands = [_random_like(operands[0], spec.schedule), *operands[1:]]
    operator, arguments = operator_call(spec, operands)
    found = operator(*arguments)
    found = [found] if isinstance(found, torch.Tensor) else found
    return list(map(to_array, found)), list(map(to_array, standard(spec, operands)))


def _excerpt(
    module: fx.GraphModule, results: set[str], given: Mapping[str, Any], unbiased: set[str]
) -> Callable[[], object] | None:
    """The nodes that compute `results` from `given`, as the model calls them. None if they need more.

    The values in `unbiased` lack their convolution's bias, so each costs one more pass.
    """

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
    if (
        not inner
        or not given.keys() <= {node.name for node in nodes}
        or None in copies.values()
        or any(node.op == "placeholder" for node in inner)
    ):
        return None
    for node in nodes:
        if node.name in unbiased:
            copies[node] = graph.call_function(torch.add, (copies[node], 0))
    for node in inner:
        copies[node] = graph.node_copy(node, copies.__getitem__)
    graph.output([copies[node] for node in inner if node.name in results])
    use_bindings(graph)
    return partial(fx.GraphModule(torch.nn.Module(), graph).forward, *values)
