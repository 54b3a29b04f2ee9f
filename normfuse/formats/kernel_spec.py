"""A kernel spec as the text that saved models carry."""

import json
import math
import string
from dataclasses import fields
from functools import cache
from typing import Any, get_args

from normfuse.errors import NormfuseError
from normfuse.passes import expression
from normfuse.passes.spec import (
    EXCHANGES,
    MOST_OPERANDS,
    MOST_OUTPUTS,
    PARAMETERS,
    RESULTS,
    TENSORS,
    EpsilonPlace,
    KernelSpec,
    Kind,
    PadMode,
)

VERSION = 4
_RENAMED_FIELDS = {
    "gain": "weight",
    "rounds_before_gain": "rounds_before_weight",
    "wide_parameters": "float32_parameters",
    "wide_tables": "float32_tables",
    "wide_sum": "float32_sum",
}
"""The fields that had other names before version 4."""


def encode(spec: KernelSpec) -> str:
    return json.dumps({"version": VERSION, **_stated(spec)}, default=_stated, separators=(",", ":"))


def _stated(spec: KernelSpec) -> dict[str, Any]:
    values = ((field, getattr(spec, field.name)) for field in fields(spec))
    return {field.name: value for field, value in values if value != field.default}


@cache
def decode(text: str) -> KernelSpec:
    try:
        stated = json.loads(text)
        readers = {1: from_version_1, 2: _from_version_2, 3: _from_version_2, VERSION: _from_fields}
        spec = readers[stated.pop("version")](**stated)
        if _is_sound(spec):
            return spec
    except (ValueError, TypeError, KeyError, AttributeError, OverflowError, RecursionError):
        pass
    raise NormfuseError(
        "This model holds a kernel that is damaged or from another version of normfuse, "
        "so optimize the original model again."
    )


def _from_fields(after: Any = ("norm",), pads: Any = (), then: Any = None, **others: Any) -> KernelSpec:
    pads = tuple((int(before), int(after)) for before, after in pads)
    return KernelSpec(**others, after=tuple(after), pads=pads, then=then and _from_fields(**then))


def _from_version_2(**stated: Any) -> KernelSpec:
    return _from_fields(**_renamed(stated))


def _renamed(stated: dict[str, Any]) -> dict[str, Any]:
    """Give a spec of version 2 or 3 today's names. Its expressions call a `factor` a `weight`."""
    found = {_RENAMED_FIELDS.get(name, name): value for name, value in stated.items()}
    found["before"] = stated.get("before", "x").replace("weight", "factor")
    found["after"] = [text.replace("weight", "factor") for text in stated.get("after", ["norm"])]
    found["then"] = stated.get("then") and _renamed(stated["then"])
    return found


def from_version_1(
    *,
    pre_bias: bool = False,
    residual: bool = False,
    gives_sum: bool = False,
    scale: bool = False,
    shift: bool = False,
    activation: str | None = None,
    **others: Any,
) -> KernelSpec:
    """Convert a spec of version 1, which had a flag for each neighbour.

    Operands keep their names and order.
    """
    before = "x" + " + pre_bias" * pre_bias + " + residual" * residual
    y = "norm" + " * scale" * scale + " + shift" * shift
    after = (f"{activation}({y})" if activation else y, *["before"] * gives_sum)
    return _from_version_2(**others, before=before, after=after)


def _has_sound_fields(spec: KernelSpec) -> bool:
    """True if each scalar field has its declared type and a value that is valid for a norm."""
    plain = [(getattr(spec, each.name), each.type) for each in fields(spec) if each.type in (int, bool, str)]
    return (
        all(type(value) is kind for value, kind in plain)
        and spec.kind in get_args(Kind)
        and spec.eps_place in get_args(EpsilonPlace)
        and spec.dtype in ("float16", "bfloat16", "float32", "float64")
        and math.isfinite(spec.eps)
        and (spec.axis == 1 or spec.axis < 0)
        and min(spec.channels, spec.groups) > 0
        and spec.channels % spec.groups == 0
    )


def _is_sound(spec: KernelSpec) -> bool:
    """True if a decoded spec is safe to build.

    Operand names go into generated source, and the C glue's tables have fixed sizes.
    """
    if not _has_sound_fields(spec):
        return False
    early, *late = (expression.operands(expression.parse(text)) for text in (spec.before, *spec.after))
    names = {*early, *(name for each in late for name in each if name not in RESULTS)} - {"x"}
    stems = {name.rstrip(string.digits) for name in names}
    if (
        "x" not in early
        or not (late and all(late))
        or not stems <= {*PARAMETERS, *TENSORS} - {"weight", "bias"}
    ):
        return False
    if len(spec.operands) > MOST_OPERANDS or len(spec.outputs) > MOST_OUTPUTS:
        return False
    if spec.kind == "response" and spec.groups != spec.channels:
        return False
    if spec.pads and (spec.axis != 1 or len(spec.pads) > 2 or min(map(min, spec.pads)) < 0):
        return False
    if spec.pad_mode not in get_args(PadMode) or (spec.exchange and spec.channels % 2):
        return False
    if len({name for each in late for name in each} & {*EXCHANGES}) > 1:
        return False
    if spec.tables and (spec.tables != spec.tensors or not spec.exchange):
        return False
    if then := spec.then:
        same_rows = (then.before, then.channels, then.dtype) == ("x", spec.channels, spec.dtype)
        return spec.is_row_norm and then.is_row_norm and same_rows and not then.then and _is_sound(then)
    return spec.is_by_rows or not spec.exchange
