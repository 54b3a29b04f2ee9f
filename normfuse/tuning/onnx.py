"""The kernel calls of a rewritten ONNX model, each as a small model, beside the nodes that it replaces."""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from typing import Any

import onnx_ir as ir
import onnxruntime

from normfuse.errors import KernelError
from normfuse.formats import onnx_node
from normfuse.frontends.job import KERNEL_SITE, Attempt
from normfuse.frontends.onnx.files import to_proto
from normfuse.frontends.onnx.kernel_bodies import give_bodies
from normfuse.passes.ir.graph import ancestry
from normfuse.passes.spec import KernelSpec
from normfuse.passes.trials import KernelTrial
from normfuse.runtime.cuda_driver import system_driver
from normfuse.tuning.choice import KernelCall, Timed
from normfuse.tuning.results import Outputs, random_like
from normfuse.verification.arrays import is_float
from normfuse.verification.inputs.cases import CannotGuess
from normfuse.verification.inputs.signature import Shapes
from normfuse.verification.onnx import gpu
from normfuse.verification.onnx.runner import OnnxRunner
from normfuse.verification.onnx.session import Kernels, Session
from normfuse.verification.running.dataflow import CannotRun
from normfuse.verification.running.runner import first_run

Arrays = Mapping[str, Any]


def visit_kernel_calls(
    attempt: Attempt,
    attempt_with: Callable[[Mapping[str, KernelTrial]], Attempt],
    shapes: Shapes | None,
    visit: Callable[[KernelCall], None],
) -> None:
    """Only for a GPU, and only where there is one and an input can be found."""
    kernels = {str(n.outputs[0].name): n for n in attempt.model.graph.all_nodes() if KERNEL_SITE in n.meta}
    if not kernels or not Kernels(attempt.model).on_gpu or gpu.obstacle():
        return
    # Values keep their names, so the model without kernels shows what each one replaces.
    plain = attempt_with({node.meta[KERNEL_SITE]: KernelTrial(speedup=0) for node in kernels.values()}).model
    producers = {value.name: node for node in plain.graph.all_nodes() for value in node.outputs}
    replaced = {name: _replaced(node, producers) for name, node in kernels.items() if name in producers}
    needs = {name: {*_sources(nodes), *_sources([kernels[name]])} for name, nodes in replaced.items()}
    readers, seen = Counter(source for sources in needs.values() for source in sources), {}
    runner = OnnxRunner(plain)
    with suppress(CannotGuess, CannotRun):
        with runner.loaded() as run:
            case, _ = first_run(runner, run, *runner.candidates(attempt.changes[-1].inputs, shapes, seed=0))
        for name, array in runner.flow.observe(case.inputs, needs):
            if name in readers:
                seen[name] = array
            if name in needs and seen.keys() >= needs[name]:
                readers.subtract(needs[name])
                arrays = {
                    each: seen[each] if readers[each] else seen.pop(each) for each in sorted(needs[name])
                }
                visit(_call(kernels[name], replaced[name], arrays, attempt.model))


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
    """What the nodes read from elsewhere at run time."""
    values = (value for node in nodes for value in node.inputs if value is not None)
    return [str(v.name) for v in values if v.const_value is None and v.producer() not in nodes]


def _call(node: ir.Node, replaced: list[ir.Node], arrays: Arrays, model: ir.Model) -> KernelCall:
    spec, device = onnx_node.spec_of(
        node.op_type, {name: each.value for name, each in node.attributes.items()}
    )

    def alone_with(candidate: KernelSpec) -> ir.Model:
        op_type, attributes = onnx_node.node_for(candidate, device, node.attributes.get_int("rank"))
        alone = _alone([node], node, arrays, model)
        alone.graph[0].op_type = op_type
        alone.graph[0].attributes["spec"] = ir.AttrString("spec", str(attributes["spec"]))
        return alone

    def results(candidate: KernelSpec) -> tuple[Outputs, Outputs]:
        alone, x = alone_with(candidate), str(node.inputs[0] and node.inputs[0].name)
        feeds = {str(value.name): arrays[str(value.name)] for value in alone.graph.inputs}
        feeds |= {x: random_like(feeds[x], candidate.schedule)} if x in feeds else {}
        found = Session(to_proto(alone).SerializeToString(), Kernels(alone)).run(feeds)
        give_bodies(alone)
        return found, Session(to_proto(alone).SerializeToString(), None).run(feeds)

    def kernel(candidate: KernelSpec) -> Timed:
        try:
            call = _timed(alone_with(candidate), arrays)
            call()
        except CannotRun as failure:
            raise KernelError(*failure.args) from failure
        return call

    sizes = tuple((array.shape, array.dtype.name) for array in arrays.values())
    form = tuple(each.op_type for each in replaced)
    conditions = (system_driver().device_name(0), onnxruntime.__version__, form, sizes)
    return KernelCall(
        node.meta[KERNEL_SITE],
        spec,
        device,
        conditions,
        kernel,
        lambda: _timed(_alone(replaced, node, arrays, model), arrays),
        results,
    )


def _alone(nodes: Sequence[ir.Node], kernel: ir.Node, arrays: Arrays, model: ir.Model) -> ir.Model:
    """A model of copies of `nodes`, with the kernel's outputs."""
    copies: dict[str | None, ir.Value] = {}

    def copy(value: ir.Value) -> ir.Value:
        if value.name not in copies:
            array = arrays.get(str(value.name))
            tensor = value.const_value if array is None else ir.tensor(array)
            assert tensor is not None
            constant = None if is_float(array) else tensor
            copies[value.name] = ir.val(value.name, tensor.dtype, tensor.shape.numpy(), const_value=constant)
        return copies[value.name]

    made = []
    for node in nodes:
        operands = [value and copy(value) for value in node.inputs]
        results = [ir.Value(name=value.name, type=value.type, shape=value.shape) for value in node.outputs]
        made.append(ir.Node(node.domain, node.op_type, operands, node.attributes.values(), outputs=results))
        copies.update((value.name, value) for value in results)
    given = [value for value in copies.values() if value.producer() is None]
    graph = ir.Graph(
        [value for value in given if value.const_value is None],
        [copies[value.name] for value in kernel.outputs if value.name in copies],
        nodes=made,
        initializers=[value for value in given if value.const_value is not None],
        opset_imports=dict(model.opset_imports),
        name="trial",
    )
    return ir.Model(graph, ir_version=max(model.ir_version, 4))


def _timed(model: ir.Model, arrays: Arrays) -> Timed:
    session = Session(to_proto(model).SerializeToString(), Kernels(model, on_gpu=True), deployed=True)
    return session.on_the_gpu({str(value.name): arrays[str(value.name)] for value in model.graph.inputs})
