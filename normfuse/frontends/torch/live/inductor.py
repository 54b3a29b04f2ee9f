"""Which kernels stay under Inductor."""

from torch import fx

from normfuse.passes.spec import KernelSpec


def wants_kernel(spec: KernelSpec) -> bool:
    return False


def keep_kernels(graph: fx.Graph) -> None:
    pass
