"""The C table of a library's operators, whose types are in library.h."""

from collections.abc import Iterable, Mapping, Sequence

from normfuse.formats.onnx_node import DOMAIN
from normfuse.formats.variant import DTYPES, Variant, dtype_of
from normfuse.kernels.cpu import overwritable_operands
from normfuse.passes.spec import KernelSpec

_TYPES = {"float32": "FLOAT", "float16": "FLOAT16", "bfloat16": "BFLOAT16"}


def table_source(operators: Mapping[str, Sequence[Variant]], device: str) -> str:
    """The C source of the table. `operators` gives each operator type's variants, best first."""
    kernels = (variant.symbol for variants in operators.values() for variant in variants)
    return "\n".join(
        [
            '#include "library.h"',
            *(f"extern const DeviceKernel {symbol}_kernel;" for symbol in kernels),
            f'const char DOMAIN_NAME[] = "{DOMAIN}";',
            f"const size_t OPERATOR_COUNT = {len(operators)};",
            f"Operator OPERATORS[] = {_braces(_operator(*item, device) for item in operators.items())};",
        ]
    )


def _operator(op_type: str, variants: Sequence[Variant], device: str) -> str:
    spec = variants[0].spec
    fields = {
        "name": f'"{op_type}"',
        "channels": int(spec.channels),
        "axis": int(spec.axis),
        "grouped": int(spec.kind in ("group", "response")),
        "has_tables": int(bool(spec.tables)),
        "element_size": DTYPES[spec.dtype],
        "operand_count": len(spec.operands),
        "output_count": len(spec.outputs),
        "overwritten": overwritable_operands(spec) if device == "cpu" else 0,
        "variant_count": len(variants),
        "roles": _braces(_role(spec, name) for name in spec.operands),
        "types": _braces(f"ONNX_TENSOR_ELEMENT_DATA_TYPE_{_TYPES[dtype_of(spec, n)]}" for n in spec.operands),
        "variants": "(const Variant[])" + _braces(map(_variant, variants)),
    }
    if spec.pads:
        pads = _braces(map(_braces, spec.pads))
        fields |= {"padded_axes": len(spec.pads), "pads": pads, "pad_mode": spec.pad_mode.upper()}
    return "\n" + _braces(f".{name} = {value}" for name, value in fields.items())


def _role(spec: KernelSpec, name: str) -> str:
    if name in spec.tensors:
        return "RESIDUAL" if name in spec.before_operands else "MODULATION"
    return "X" if name == "x" else "VECTOR"


def _variant(variant: Variant) -> str:
    uniform = _braces(int(name in variant.uniform) for name in variant.spec.operands)
    return _braces([f"&{variant.symbol}_kernel", int(variant.layout == "first"), uniform])


def _braces(items: Iterable[object]) -> str:
    return "{" + ", ".join(map(str, items)) + "}"
