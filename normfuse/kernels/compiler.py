"""Late import of the TVM compiler, which is slow to load and which only a cache miss needs."""

# These two take a lock at a fork, and TVM imports them. Imported first, they take theirs only after ours.
import concurrent.futures.thread  # noqa: F401
import logging  # noqa: F401
import os
import sys
import threading
from importlib import import_module
from types import ModuleType

building = threading.RLock()
"""Held while a kernel is built or loaded. A fork waits for it, or the child would inherit half an import, and
locks that no thread is left to release."""

os.register_at_fork(
    before=building.acquire, after_in_parent=building.release, after_in_child=building.release
)


def import_generator(name: str) -> ModuleType:
    """Import a module that uses TVM, and undo TVM's replacement of the exception hook."""
    with building:
        hook = sys.excepthook
        try:
            return import_module(name)
        finally:
            sys.excepthook = hook
