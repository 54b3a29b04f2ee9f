"""A kernel spec in, code that TVM generates for a CPU or a GPU out."""

from normfuse.kernels.variant import DTYPES
from normfuse.passes.spec import KernelSpec


def supports(spec: KernelSpec, device: str, host: str) -> bool:
    """Whether `spec` has a kernel on `device` ("cpu" or "cuda") that pays in `host` ("torch" or "onnx")."""
    return spec.dtype in DTYPES and device in ("cpu", "cuda")
