"""Saved modules of version 1 name this path."""

from normfuse.formats.module_v1.executable import Executable
from normfuse.formats.module_v1.executable import StoredGlobal as _Global
from normfuse.formats.module_v1.executable import StoredNode as _Step
from normfuse.formats.module_v1.executable import StoredValue as _Value

__all__ = ["Executable", "_Global", "_Step", "_Value"]
