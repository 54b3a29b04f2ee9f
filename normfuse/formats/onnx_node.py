"""How an ONNX model names a kernel, for the operator library that ONNX Runtime loads beside it."""

import hashlib
from collections.abc import Mapping

from normfuse.errors import NormfuseError
from normfuse.formats.kernel_spec import VERSION, decode, encode
from normfuse.passes.spec import KernelSpec

__all__ = ["DOMAIN", "VERSION", "node_for", "spec_of"]

DOMAIN = "normfuse"

_NAMES = {"layer": "LayerNorm", "rms": "RMSNorm", "l2": "L2Norm", "group": "GroupNorm", "affine": "Affine"}


def node_for(spec: KernelSpec, device: str) -> tuple[str, dict[str, int | float | str]]:
    """The node's operator type and attributes. Its inputs are the spec's operands, in order.

    Each spec has a type of its own, so a library that lacks a model's kernel cannot load that model.
    """
    text = encode(spec)
    digest = hashlib.sha256(f"{device} {text}".encode()).hexdigest()[:12]
    return f"{_NAMES[spec.kind]}_{digest}", {"spec": text, "device": device}


def spec_of(op_type: str, attributes: Mapping[str, object]) -> tuple[KernelSpec, str]:
    """The spec and the device of a node that `node_for` described."""
    spec, device = decode(str(attributes.get("spec"))), str(attributes.get("device"))
    if spec.kind not in _NAMES or node_for(spec, device)[0] != op_type:
        raise NormfuseError(f"The attributes of {op_type} were edited, so optimize the original model again.")
    return spec, device
