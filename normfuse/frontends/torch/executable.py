"""Saved modules of version 1 name this path."""

from normfuse.formats.module_v1.executable import Executable, _Global, _Step, _Value

__all__ = ["Executable", "_Global", "_Step", "_Value"]
