"""Which kernels stay under Inductor. It fuses the other norms with more of their neighbours than a kernel."""

import torch
from torch import fx

import normfuse.runtime.torch  # noqa: F401  It registers the operators.
from normfuse.passes.spec import KernelSpec


def is_inductor(backend: object) -> bool:
    return "inductor" in getattr(backend, "__name__", "").lower()


def wants_kernel(device: str, spec: KernelSpec) -> bool:
    """A group norm is a long reduction, which Inductor cannot fuse into a neighbour."""
    return device == "cpu" and spec.kind == "group"


def keep_kernels(graph: fx.Graph) -> None:
    operators = torch.ops.normfuse
    for name in ("norm", "norm_and_sum"):
        for node in graph.find_nodes(op="call_function", target=getattr(operators, name).default):
            node.target = getattr(operators, f"opaque_{name}").default
