"""Saved modules of version 1 name this path."""

from normfuse.formats.module_v1.module import Gate, Rebuild

__all__ = ["Gate", "Rebuild"]
