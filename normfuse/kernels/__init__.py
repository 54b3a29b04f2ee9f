"""Generates CPU and GPU code for a kernel spec with TVM."""

from normfuse.formats.variant import DTYPES
from normfuse.kernels.cpu import MAX_GROUP_NORM_CHANNELS
from normfuse.kernels.cuda.candidates import WIDEST_ROW
from normfuse.passes.spec import KernelSpec


def supports(spec: KernelSpec, device: str, framework: str) -> bool:
    """True if `spec` has a worthwhile kernel on `device` ("cpu", "cuda") in `framework` ("torch", "onnx")."""
    if spec.dtype not in DTYPES or (spec.kind == "group" and spec.axis < -1):
        return False
    if device != "cpu":
        return device == "cuda" and not spec.pads and (spec.channels <= WIDEST_ROW or not spec.needs_rows)
    if spec.kind in ("group", "response"):
        return spec.channels <= MAX_GROUP_NORM_CHANNELS
    # ONNX Runtime runs a batch norm in its blocked layout, and would have to reorder around a kernel.
    return not (framework == "onnx" and spec.kind == "affine" and spec.axis == 1)
