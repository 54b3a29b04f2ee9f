"""How an ONNX model names a kernel, for the operator library that ONNX Runtime loads beside it."""

import hashlib
from collections.abc import Mapping

from normfuse.errors import NormfuseError
from normfuse.formats.kernel_spec import decode, encode
from normfuse.passes.spec import KernelSpec

DOMAIN = "normfuse"
VERSION = 1
"""The opset version of the domain. Each spec states a version of its own."""

_NAMES = {
    "layer": "LayerNorm",
    "rms": "RMSNorm",
    "l2": "L2Norm",
    "group": "GroupNorm",
    "response": "GlobalResponseNorm",
    "affine": "Affine",
}


def node_for(spec: KernelSpec, device: str, rank: int | None = None) -> tuple[str, dict[str, int | str]]:
    """The operator type and attributes of a spec's node. Its inputs and outputs are the spec's, in order.

    Each spec has its own type, so a library that lacks a model's kernel cannot run another in its place. So
    does each `rank`, which a node states if it has a function body.
    """
    attributes: dict[str, int | str] = {"spec": encode(spec), "device": device}
    attributes |= {} if rank is None else {"rank": rank}
    return _operator_type(spec, attributes), attributes


def spec_of(op_type: str, attributes: Mapping[str, object]) -> tuple[KernelSpec, str]:
    """The spec and the device of a node that `node_for` described."""
    spec = decode(str(attributes.get("spec")))
    if spec.kind not in _NAMES or _operator_type(spec, attributes) != op_type:
        raise NormfuseError(f"The attributes of {op_type} were edited, so optimize the original model again.")
    return spec, str(attributes["device"])


def _operator_type(spec: KernelSpec, attributes: Mapping[str, object]) -> str:
    stated = " ".join(str(attributes[name]) for name in ("device", "spec", "rank") if name in attributes)
    return f"{_NAMES[spec.kind]}_{hashlib.sha256(stated.encode()).hexdigest()[:12]}"
