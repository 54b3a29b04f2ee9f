"""Late import of the TVM compiler, which is slow to load and which only a cache miss needs."""

import sys
from importlib import import_module
from types import ModuleType


def import_generator(name: str) -> ModuleType:
    """Import a module that uses TVM, and undo TVM's replacement of the exception hook."""
    hook = sys.excepthook
    try:
        return import_module(name)
    finally:
        sys.excepthook = hook
