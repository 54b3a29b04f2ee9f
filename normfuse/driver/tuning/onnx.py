"""The kernel calls of a rewritten ONNX model, each as a small model, beside the nodes that it replaces."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import dataclass
from functools import cache, partial
from typing import Any

import numpy as np
import onnx_ir as ir
import onnxruntime

from normfuse.driver.tuning.choice import KernelCall, Timed
from normfuse.driver.tuning.graphs import WholeGraph
from normfuse.driver.tuning.results import Outputs, random_like
from normfuse.errors import KernelError
from normfuse.formats import onnx_node
from normfuse.formats.variant import dtype_of
from normfuse.frontends.job import KERNEL_SITE, Attempt
from normfuse.frontends.onnx.files import to_proto
from normfuse.frontends.onnx.kernel_bodies import give_bodies
from normfuse.kernels.cuda.candidates import candidates
from normfuse.passes.ir.graph import ancestry
from normfuse.passes.spec import KernelSpec
from normfuse.passes.trials import KernelTrial
from normfuse.runtime.cuda_driver import system_driver
from normfuse.verification.arrays import is_float
from normfuse.verification.inputs.cases import CannotGuess
from normfuse.verification.inputs.signature import Shapes
from normfuse.verification.onnx import gpu
from normfuse.verification.onnx.runner import OnnxRunner
from normfuse.verification.onnx.session import Kernels, Session
from normfuse.verification.onnx.sizes import Wanted, observing, placeholder
from normfuse.verification.running.dataflow import CannotRun
from normfuse.verification.running.runner import first_run

Arrays = Mapping[str, Any]


running = nullcontext
"""The context that trials run in. Unlike torch, ONNX Runtime has no thread modes to set."""


def sites_to_try(attempt: Attempt, builds_kernels: bool) -> set[str]:
    nodes = attempt.model.graph.all_nodes() if builds_kernels else ()
    return {node.meta[KERNEL_SITE] for node in nodes if KERNEL_SITE in node.meta}


def visit_kernel_calls(
    attempt: Attempt,
    attempt_with: Callable[[Mapping[str, KernelTrial]], Attempt],
    shapes: Shapes | None,
    visit: Callable[[KernelCall], None],
) -> None:
    """Call `visit` for each GPU kernel of the attempt, if there is a GPU and an input can be found."""
    kernels = [node for node in attempt.model.graph.all_nodes() if KERNEL_SITE in node.meta]
    if not kernels or not Kernels(attempt.model).on_gpu or gpu.obstacle():
        return
    # Values keep their names, so the model without kernels shows what each one replaces.
    plain = attempt_with({node.meta[KERNEL_SITE]: KernelTrial(speedup=0) for node in kernels}).model
    producers = {value.name: node for node in plain.graph.all_nodes() for value in node.outputs}
    replaced = {node: _replaced(node, producers) for node in kernels if node.outputs[0].name in producers}
    needs = {node: sorted({*_sources(nodes), *_sources([node])}) for node, nodes in replaced.items()}
    wanted = {name: None for names in needs.values() for name in names} | _tensor_operands(kernels)
    arrays = _observed(plain, wanted, attempt.changes[-1].inputs, shapes)
    sites = [
        _Site(node, replaced[node], {name: arrays[name] for name in names}, attempt.model)
        for node, names in needs.items()
        if arrays.keys() >= set(names)
    ]
    shared = cache(partial(_shared_library, sites))
    for site in sites:
        with suppress(CannotRun):  # Standard operators that fail are for the check to find.
            visit(site.call(shared))


def whole_graphs(attempt: Attempt, target: str, shapes: Shapes | None) -> Iterator[WholeGraph]:
    """Yield the model, with its subgraphs, as one graph to time, if it has kernels for a GPU that is here."""
    if target == "cuda" and sites_to_try(attempt, True) and not gpu.obstacle():
        change = attempt.changes[-1]
        rewritten, original = (
            partial(_deployed, m, change.inputs, shapes) for m in (attempt.model, change.before)
        )
        yield WholeGraph(attempt.labels, target, rewritten, original, loads_alone=True)


def _deployed(model: ir.Model, example_inputs: Any, shapes: Shapes | None) -> Timed:
    """A function that runs the model as it is deployed on the GPU, with its inputs and outputs there."""
    runner = OnnxRunner(model)
    runner.on_gpu = True
    with suppress(CannotGuess):
        cases, _ = runner.candidates(example_inputs, shapes, seed=0)
        session = runner.session(deployed=True)
        for case in cases:
            with suppress(CannotRun):
                run = session.on_the_gpu(case.inputs)
                run()
                return run
    raise CannotRun("no input was found that it runs on")


@dataclass(frozen=True)
class _Site:
    """A kernel node. Its tensors are placeholders until a session needs them, so it holds little memory."""

    node: ir.Node
    replaced: list[ir.Node]
    arrays: Arrays
    model: ir.Model

    def call(self, shared: Callable[[], Kernels | None]) -> KernelCall:
        def load(model: ir.Model, *, deployed: bool) -> Session:
            return _session(model, shared() or Kernels(model), deployed=deployed)

        def kernel(candidate: KernelSpec) -> Timed:
            model = self.with_kernel(candidate)
            with _as_our_error():
                run = load(model, deployed=True).on_the_gpu(self._feeds(model))
                run()
            return run

        def standard() -> Timed:
            model = self._alone(self.replaced)
            return _session(model, Kernels(on_gpu=True), deployed=True).on_the_gpu(self._feeds(model))

        def results(candidate: KernelSpec) -> tuple[Outputs, Outputs]:
            model = self.with_kernel(candidate)
            feeds = self._feeds(model, seed=1 + candidate.schedule)
            with _as_our_error():
                found = load(model, deployed=False).run(feeds)
                give_bodies(model)  # With no library, the runtime runs those.
                return found, _session(model, Kernels(on_gpu=True), deployed=False).run(feeds)

        spec, device = _spec_of(self.node)
        conditions = (system_driver().device_name(0), onnxruntime.__version__, *self.form)
        return KernelCall(self.node.meta[KERNEL_SITE], spec, device, conditions, kernel, standard, results)

    @property
    def form(self) -> tuple[Any, ...]:
        """A key of the operators that the kernel replaces, and of their operands' sizes and types."""
        sizes = sorted((array.shape, array.dtype.name) for array in self.arrays.values())
        operands = [self.arrays[name].shape for name in _sources([self.node])]
        return tuple(node.op_type for node in self.replaced), tuple(sizes), tuple(operands)

    def with_kernel(self, candidate: KernelSpec) -> ir.Model:
        op_type, attributes = onnx_node.node_for(candidate, "cuda", self.node.attributes.get_int("rank"))
        model = self._alone([self.node])
        model.graph[0].op_type = op_type
        model.graph[0].attributes["spec"] = ir.AttrString("spec", str(attributes["spec"]))
        return model

    def _feeds(self, model: ir.Model, seed: int = 0) -> dict[str, np.ndarray]:
        tensors, names = _tensor_operands([self.node]), [str(value.name) for value in model.graph.inputs]
        return {
            name: random_like(self.arrays[name], (seed, index)) if name in tensors else self.arrays[name]
            for index, name in enumerate(names)
        }

    def _alone(self, nodes: Sequence[ir.Node]) -> ir.Model:
        """A model of copies of `nodes`, with the kernel's outputs."""
        copies: dict[str | None, ir.Value] = {}

        def copy(value: ir.Value) -> ir.Value:
            if (name := value.name) not in copies:
                array: Any = self.arrays.get(str(name))
                if is_float(array):
                    copies[name] = ir.val(name, ir.DataType.from_numpy(array.dtype), array.shape)
                else:
                    tensor = ir.tensor(array) if value.const_value is None else value.const_value
                    copies[name] = ir.val(name, tensor.dtype, tensor.shape.numpy(), const_value=tensor)
            return copies[name]

        made = []
        for node in nodes:
            operands = [value and copy(value) for value in node.inputs]
            results = [ir.Value(name=each.name, type=each.type, shape=each.shape) for each in node.outputs]
            made.append(
                ir.Node(node.domain, node.op_type, operands, node.attributes.values(), outputs=results)
            )
            copies.update((value.name, value) for value in results)
        given = [value for value in copies.values() if value.producer() is None]
        graph = ir.Graph(
            [value for value in given if value.const_value is None],
            [copies[value.name] for value in self.node.outputs if value.name in copies],
            nodes=made,
            initializers=[value for value in given if value.const_value is not None],
            opset_imports=dict(self.model.opset_imports),
            name="trial",
        )
        return ir.Model(graph, ir_version=max(self.model.ir_version, 4))


def _shared_library(sites: Sequence[_Site]) -> Kernels | None:
    """Build one library for all candidates. None if that fails, so that each is then built alone."""
    distinct = {(site.node.op_type, site.form): site for site in sites}.values()
    kernels = Kernels(*(s.with_kernel(each) for s in distinct for each in candidates(_spec_of(s.node)[0])))
    try:
        kernels.register(onnxruntime.SessionOptions())
    except KernelError:
        return None
    return kernels


def _observed(model: ir.Model, wanted: Wanted, example_inputs: Any, shapes: Shapes | None) -> Arrays:
    """Run the model and return the wanted values that it reaches.

    Values in subgraphs need a node-by-node run.
    """
    runner = OnnxRunner(model)
    found: dict[str, Any] = {}
    with suppress(CannotGuess, CannotRun):
        with observing(model, wanted) as run:
            case, found = first_run(runner, run, *runner.candidates(example_inputs, shapes, seed=0))
        if inner := wanted.keys() - found.keys():
            for name, array in runner.flow.observe(case.inputs, inner):
                if name in inner:
                    found[name] = array if wanted[name] is None else placeholder(array.shape, array.dtype)
    return found


def _tensor_operands(kernels: Sequence[ir.Node]) -> dict[str, np.dtype]:
    """The dtypes of the operands that are computed at run time, and may have the size of `x`."""
    found = {}
    for node in kernels:
        spec, _ = _spec_of(node)
        for role, value in zip(spec.operands, node.inputs, strict=True):
            if role not in spec.parameters and value is not None and value.const_value is None:
                found[str(value.name)] = np.dtype(dtype_of(spec, role))
    return found


def _spec_of(node: ir.Node) -> tuple[KernelSpec, str]:
    return onnx_node.spec_of(node.op_type, {name: each.value for name, each in node.attributes.items()})


def _replaced(kernel: ir.Node, producers: Mapping[str | None, ir.Node]) -> list[ir.Node]:
    """The nodes from the kernel's operands to its outputs, in order. Sizes that they read count as given."""
    operands = set(_sources([kernel]))

    def earlier(node: ir.Node) -> list[ir.Node]:
        found = (
            value.producer() for value in node.inputs if value is not None and value.name not in operands
        )
        return [each for each in found if each is not None and each.op_type not in ("Shape", "Size")]

    return list(ancestry([producers[v.name] for v in kernel.outputs if v.name in producers], earlier))


def _sources(nodes: Sequence[ir.Node]) -> list[str]:
    """The names of the run-time values that the nodes read from other nodes or from the inputs."""
    values = (value for node in nodes for value in node.inputs if value is not None)
    return [str(v.name) for v in values if v.const_value is None and v.producer() not in nodes]


def _session(model: ir.Model, kernels: Kernels, *, deployed: bool) -> Session:
    return Session(to_proto(model).SerializeToString(), kernels, deployed=deployed)


@contextmanager
def _as_our_error() -> Iterator[None]:
    try:
        yield
    except CannotRun as failure:
        raise KernelError(*failure.args) from failure
