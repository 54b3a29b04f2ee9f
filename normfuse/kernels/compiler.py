"""Late import of the TVM compiler, which is slow to load and which only a cache miss needs."""

import os
import sys
from importlib import import_module
from types import ModuleType

from normfuse.errors import KernelError
from normfuse.support import threads

building = threads.lock_that_forks_wait_for()
"""The lock that is held while a kernel is built or loaded.

A fork waits for it, or the child would inherit half an import, and locks that no thread is left to release.
"""


def check_system() -> None:
    """Raise a `KernelError` except on Linux, as kernels are ELF objects built in memory files."""
    if sys.platform != "linux" or not hasattr(os, "memfd_create"):
        raise KernelError("Kernels need Linux, so use the portable target on the original model.")


def import_generator(name: str) -> ModuleType:
    """Import a module that uses TVM, and undo TVM's replacement of the exception hook."""
    with building:
        hook = sys.excepthook
        try:
            return import_module(name)
        finally:
            sys.excepthook = hook
