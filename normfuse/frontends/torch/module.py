"""Saved modules of version 1 name this path."""

import normfuse.runtime.torch  # noqa: F401  They call these operators.
from normfuse.formats.module_v1.module import OptimizedModule, _restore

__all__ = ["OptimizedModule", "_restore"]
