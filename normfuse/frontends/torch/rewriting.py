"""Running the passes on a flat ATen graph."""

from collections.abc import Collection, Iterator
from typing import NamedTuple

from torch import fx

from normfuse import kernels
from normfuse.frontends.job import Compile
from normfuse.frontends.torch.read import read
from normfuse.frontends.torch.write import copy_of, write
from normfuse.frontends.torch.write_target import Consumer, TorchTarget, costs_for
from normfuse.passes.compiler import PASSES, Compiled, compile_graph
from normfuse.passes.remarks import Outcome, Reason, Remark
from normfuse.passes.spec import KernelSpec

KERNEL_DEVICES = ("cpu", "cuda")
COMPILATION = "normfuse.compilation"
"""The key of a rewritten module's `Compilation` in its `meta`."""


class Compilation(NamedTuple):
    """What the tuner needs to know about the compilation that produced a graph."""

    label: str
    consumer: Consumer
    offers_layout: bool


def rewrite(
    module: fx.GraphModule,
    device: str,
    compile_: Compile,
    label: str = "/",
    skip: Collection[str] = (),
    consumer: Consumer = Consumer.PROGRAM,
) -> tuple[fx.GraphModule, Compiled]:
    """A rewritten copy of the graph."""

    def has_kernel(spec: KernelSpec) -> bool:
        is_left_to_inductor = consumer is Consumer.INDUCTOR and spec.kind == "affine"
        return kernels.supports(spec, device, "torch") and not is_left_to_inductor

    module = copy_of(module)
    target = TorchTarget(
        has_kernel if device in KERNEL_DEVICES else None,
        runtime=costs_for(device, consumer),
        graph=module.graph,
    )
    graph = read(module)
    compiled = compile_(graph, target, label, skip=skip)
    write(module, graph, compiled.nodes)
    module.meta[COMPILATION] = Compilation(label, consumer, compiled.offers_layout)
    return module, compiled


def nested_norms(module: fx.GraphModule) -> Iterator[Remark]:
    """Report the norms in `cond`, loops and autocast blocks as kept, since their weights are arguments."""
    for body in module.modules():
        if body is not module and isinstance(body, fx.GraphModule):
            for found in compile_graph(read(body), TorchTarget(None), skip=PASSES).remarks:
                detail = "it lies inside a branch, a loop or an autocast block"
                yield Remark(found.name, found.kind, Outcome.KEPT, detail, Reason.NOT_CAPTURED)
