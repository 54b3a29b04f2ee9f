"""A kernel spec as the text that saved models carry."""

import json
from dataclasses import fields
from functools import cache

from normfuse.errors import NormfuseError
from normfuse.passes.spec import KernelSpec

VERSION = 1


def encode(spec: KernelSpec) -> str:
    values = ((field, getattr(spec, field.name)) for field in fields(spec))
    stated = {field.name: value for field, value in values if value != field.default}
    return json.dumps({"version": VERSION, **stated}, separators=(",", ":"))


@cache
def decode(text: str) -> KernelSpec:
    try:
        stated = json.loads(text)
        if stated.pop("version") == VERSION:
            return KernelSpec(**stated)
    except (ValueError, TypeError, KeyError, AttributeError):
        pass
    raise NormfuseError(
        "This model holds a kernel that is damaged or from another version of normfuse, "
        "so optimize the original model again."
    )
