"""Saved modules of version 1 name this path."""

from normfuse.formats.module_v1.interface import Interface, TensorType

__all__ = ["Interface", "TensorType"]
