"""Saved modules of version 1 name this path."""

from normfuse.formats.module_v1.interface import Interface, TensorType
from normfuse.frontends.torch.trees import Call

__all__ = ["Call", "Interface", "TensorType"]
