"""The shared library that gives ONNX Runtime a model's kernels, with no Python and no TVM at run time.

It has three parts: the glue, a generated table of operators, and one device. A device is a module of this
package whose `files(variants)` returns the sources and objects that implement the device's half of library.h.
"""

from collections.abc import Iterator, Mapping, Sequence
from importlib import import_module
from itertools import chain
from pathlib import Path

import onnx_ir as ir

from normfuse.errors import NormfuseError
from normfuse.formats.onnx_node import DOMAIN, spec_of
from normfuse.formats.variant import Variant
from normfuse.kernels import c_compiler
from normfuse.kernels.compiler import check_system
from normfuse.kernels.ort_library.table import table_source
from normfuse.passes.spec import KernelSpec

GLUE = ("glue.c", "registration.c", "reloading.c", "library.h", "ort_api.h")


def kernel_nodes(model: ir.Model) -> list[ir.Node]:
    nodes = chain(model.graph.all_nodes(), *(function.all_nodes() for function in model.functions.values()))
    return [node for node in nodes if node.domain == DOMAIN]


def library_for(model: ir.Model) -> Path | None:
    """Build the library for a model's normfuse nodes, and return its path in the cache.

    None if it has none.
    """
    return library_of(nodes) if (nodes := kernel_nodes(model)) else None


def library_of(nodes: Sequence[ir.Node]) -> Path:
    operators: dict[str, set[Variant]] = {}
    devices = set()
    for node in nodes:
        spec, device = spec_of(node.op_type, {name: a.value for name, a in node.attributes.items()})
        operators.setdefault(node.op_type, set()).update(_variants(spec, node, device))
        devices.add(device)
    if len(devices) > 1:
        raise NormfuseError("This model has kernels for two devices, so optimize the original for just one.")
    try:
        return build_library(operators, devices.pop())
    except OSError as error:
        raise NormfuseError(
            f"Cannot build the operator library: {(error.strerror or str(error)).lower()}, "
            "so make room in the temporary folder, or use the portable target."
        ) from error


def build_library(operators: Mapping[str, set[Variant]], device: str) -> Path:
    check_system()
    ranked = {op_type: sorted(variants, key=_preference) for op_type, variants in sorted(operators.items())}
    files = {name: Path(__file__).with_name(name).read_bytes() for name in GLUE}
    files["table.c"] = table_source(ranked, device).encode()
    files |= import_module(f"{__name__}.{device}").files(
        list({v: None for variants in ranked.values() for v in variants})
    )
    return c_compiler.library(files)


def _preference(variant: Variant) -> tuple[object, ...]:
    return variant.layout != "last", -len(variant.uniform), variant.uniform


def _variants(spec: KernelSpec, node: ir.Node, device: str) -> Iterator[Variant]:
    """Yield the variants that suit the node's known shapes, and one that takes any shape.

    The general one serves another model's node of the same type, if two libraries are registered together.
    """
    shape = node.outputs[0].shape
    is_planar = spec.axis == 1
    yield Variant(spec, "first" if is_planar else "last")
    if is_planar and not spec.pads and (shape is None or all(size == 1 for size in shape[2:])):
        yield Variant(spec, "last")
        if shape is not None:
            return

    def is_uniform(name: str) -> bool | None:
        """True if the operand has one element for each line, or None if that may change from run to run."""
        operand = node.inputs[spec.operands.index(name)]
        if shape is None or operand is None or operand.shape is None:
            return None
        along = shape[2:] if is_planar else shape[spec.axis :]
        pairs = [(a, b) for a, b in zip(operand.shape[::-1], along[::-1], strict=False) if a != 1]
        if any(isinstance(a, int) or (a == b and a.value is not None) for a, b in pairs):
            return False
        return None if pairs else True

    known = {name: is_uniform(name) for name in spec.tensors}
    # An unknown size along a row is almost never 1, and only the CPU has kernels for that case.
    guesses = (False, True) if is_planar else (False,)
    if is_planar or device == "cpu":
        for guess in guesses:
            uniform = tuple(name for name, answer in known.items() if (guess if answer is None else answer))
            yield Variant(spec, "first" if is_planar else "last", uniform)
