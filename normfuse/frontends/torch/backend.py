"""`torch.compile(model, backend="normfuse")`."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import fx
from torch._dynamo.backends.common import aot_autograd
from torch._functorch.aot_autograd import make_boxed_func
from torch._subclasses.fake_tensor import unset_fake_temporarily

from normfuse.frontends.torch import functional
from normfuse.frontends.torch.bindings import use_bindings
from normfuse.frontends.torch.job import fuse_graph
from normfuse.frontends.torch.lowering import copy_graph, separate_outputs


def compile_graph(graph: fx.GraphModule, example_inputs: Sequence[Any]) -> Callable[..., Any]:
    """Fuses norms into kernels. Weights are inputs of this graph, so none is folded or goes stale."""
    tensors = [value for value in example_inputs if isinstance(value, torch.Tensor)]
    if torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors):
        return graph.forward  # The kernels have no backward pass.
    device = "cuda" if any(tensor.is_cuda for tensor in tensors) else "cpu"

    def fuse(aten_graph: fx.GraphModule, _: Sequence[Any]) -> Callable[..., Any]:
        functional.simplify(aten_graph.graph)
        aten_graph.recompile()
        with unset_fake_temporarily():  # The passes evaluate the constants that the graph makes.
            fused = fuse_graph(aten_graph, device)
        body = copy_graph(fused.graph)
        separate_outputs(body, aten_graph.graph)
        use_bindings(body)
        return make_boxed_func(fx.GraphModule(fused, body).forward)

    return aot_autograd(fw_compiler=fuse)(graph, example_inputs)
