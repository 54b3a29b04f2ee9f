"""The module that `optimize` returns."""

import operator

from torch import fx, nn

from normfuse.frontends.torch.interface import forward_function
from normfuse.frontends.torch.tracing import Trace


def build_module(trace: Trace, graph: fx.GraphModule) -> nn.Module:
    flat = trace.flat
    state = [weight.tensor.clone() for weight in flat.state]

    def run(module: nn.Module, *tensors: object) -> tuple:
        inputs: list = [*tensors, *state]
        outputs = operator.attrgetter("graph")(module)(*inputs)
        for index, value in zip(reversed(flat.updates), reversed(outputs), strict=False):
            inputs[index].copy_(value)
        return outputs

    module = type("OptimizedModule", (nn.Module,), {"forward": forward_function(trace.interface, run)})()
    module.graph = graph
    return module.eval()
