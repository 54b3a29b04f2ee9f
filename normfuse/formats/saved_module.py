"""What `torch.save` keeps of an optimized model.

Version 3 is the user's own model, pickled as torch always does. Its `forward` is a call of
`normfuse.restore_forward` with a dict of plain data: the options below, the `target`, and the `boundary` of a
float16 model. It holds no graph and no folded weight: those are made again, and checked, at the first call.
A layer with casts around it has a call of `normfuse.restore_adapter`, with its `steps`, `in_float32`
and `arguments`.

Version 2 has the same options, in classes that `_OLD_NAMES` finds. `module_v1` reads version 1.
"""

import sys
from collections.abc import Mapping
from functools import partial
from importlib import import_module
from pkgutil import resolve_name
from types import ModuleType
from typing import Any

from normfuse.errors import NormfuseError

VERSION = 3
_OLD_NAMES = {
    # Version 1.
    "executable": {
        "Executable": "formats.module_v1.executable:Executable",
        "_Global": "formats.module_v1.executable:StoredGlobal",
        "_Step": "formats.module_v1.executable:StoredNode",
        "_Value": "formats.module_v1.executable:StoredValue",
    },
    "graph_module": {"Gate": "formats.module_v1.module:Gate", "Rebuild": "formats.module_v1.module:Rebuild"},
    "interface": {
        "Interface": "formats.module_v1.interface:Interface",
        "TensorType": "formats.module_v1.interface:TensorType",
    },
    "module": {
        "OptimizedModule": "formats.module_v1.module:OptimizedModule",
        "_restore": "formats.module_v1.module:_restore",
    },
    # Version 2.
    "live": {},
    "live.boundary": {"Boundary": "modules.boundary:Boundary"},
    "live.forward": {
        "Forward": "modules.forward:Forward",
        "restore_graph_module": "modules.forward:restore_graph_module",
    },
    "live.graphs": {"GraphCache": "modules.graphs:GraphCache"},
}
"""The names that older files use in `normfuse.frontends.torch`, by module, with their place in `normfuse`."""
_OLD_PIPELINE = {"restore_optimizer": "driver.optimizer:restore_optimizer"}
"""What version 2 names in `normfuse.pipeline`. That always follows one of `_OLD_NAMES` in the file."""
_OPTIONS = ("skip", "ready_for", "verify")
_RESCALED = "is_rescaled"
"""Present if the module's own layers are rescaled, so that `ready_for` must not rescale its graphs too."""
_GATES = ("max_error", "min_cosine", "min_top1", "rtol", "atol")
"""The thresholds of verification. A record holds only those that the user gave."""


def encode(options: Mapping[str, Any], peaks: list[Any]) -> dict[str, Any]:
    """The record to save. `peaks` are the ranges measured for float16, as rows of strings and numbers."""
    kept = {name: options[name] for name in _OPTIONS}
    kept |= {name: options[name] for name in _GATES if options[name] is not None}
    kept |= {_RESCALED: True} if options.get(_RESCALED) else {}
    return {"version": VERSION, **kept, "dtype": options["dtype"], "peaks": peaks}


def check_version(record: Mapping[str, Any]) -> None:
    if record["version"] not in (2, VERSION):
        raise NormfuseError(
            f"This module was saved in format {record['version']}, and this normfuse reads formats 1 to "
            f"{VERSION}, so update normfuse."
        )


def decode(record: Mapping[str, Any]) -> tuple[dict[str, Any], list[Any]]:
    check_version(record)
    optional = {name: record.get(name) for name in ("dtype", *_GATES)} | {_RESCALED: _RESCALED in record}
    return {name: record[name] for name in _OPTIONS} | optional, record.get("peaks", [])


def register_old_names() -> None:
    """Lets pickle import the modules of `_OLD_NAMES`. Their parent package calls this as it is imported."""
    old = {f"frontends.torch.{path}": homes for path, homes in _OLD_NAMES.items()}
    for path, homes in (old | {"pipeline": _OLD_PIPELINE}).items():
        module = ModuleType(f"normfuse.{path}")
        vars(module).update(__path__=[], __getattr__=partial(_look_up, homes))
        sys.modules[module.__name__] = module


def _look_up(homes: Mapping[str, str], name: str) -> Any:
    if name not in homes:
        raise AttributeError(name)
    import_module("normfuse.runtime.torch")  # It registers the operators that a stored graph calls.
    return resolve_name(f"normfuse.{homes[name]}")
