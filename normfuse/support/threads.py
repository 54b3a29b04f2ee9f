"""Sharing a process with threads that are not ours.

Tracing and checking a torch model lean on state that the whole process shares. So one thread does such work
at a time, and it saves and restores global state only while no other thread could be using that.
"""

# These two modules take a lock at a fork. Importing them first makes them take it only after ours.
import concurrent.futures.thread  # noqa: F401
import gc
import logging
import os
import sys
import threading
import traceback
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from types import FrameType, SimpleNamespace
from typing import Any

_WAITING = ("threading", "queue", "selectors", "socket", "ssl", "asyncio", "concurrent", "multiprocessing")
"""A thread whose innermost frame is in one of these packages waits for work."""
_TOOLS = ("tqdm", "ipykernel", "IPython", "zmq", "execnet", "debugpy", "pydevd", "_pydevd_bundle")
"""Progress bars, notebooks, debuggers and test runners keep threads that run none of the user's code."""
_POOLS = ("concurrent", "multiprocessing")
"""An idle worker of a pool wakes only when another thread gives it work."""

_turn = threading.RLock()
_local = threading.local()


def _renew_turn() -> None:
    """Gives a forked child a new lock, as the thread that held the old one does not exist there."""
    global _turn
    _turn = threading.RLock()


_at_fork = getattr(os, "register_at_fork", lambda **_: None)  # Windows has no fork.
_at_fork(after_in_child=_renew_turn)


def lock_that_forks_wait_for() -> Any:
    """A reentrant lock for work that must not be left half done in a forked child."""
    lock = threading.RLock()
    _at_fork(before=lock.acquire, after_in_parent=lock.release, after_in_child=lock.release)
    return lock


@contextmanager
def turn(*, wait: bool = True) -> Iterator[bool]:
    """Takes the process-wide lock for tracing, rewriting and checking, and yields whether it got it.

    What the user asks for, such as `optimize`, waits for its turn. A call of an optimized module never does.
    """
    lock, outer = _turn, getattr(_local, "has_waited", False)
    if not lock.acquire(blocking=wait):
        yield False
        return
    _local.has_waited = outer or wait
    try:
        yield True
    finally:
        _local.has_waited = outer
        lock.release()


def was_asked() -> bool:
    """True if this thread is doing work that the user asked for, and not serving a call."""
    return getattr(_local, "has_waited", False)


def is_alone() -> bool:
    """True if no other thread can enter the user's code, so that none could notice changed global state."""
    with _other_threads() as tops:
        return all(map(_is_harmless, tops))


def others_are_running() -> bool:
    """True if another thread is at work in the user's code, and not just waiting."""
    with _other_threads() as tops:
        is_busy = any(_package(top) not in (*_WAITING, *_TOOLS, "tornado") for top in tops)
        return is_busy and not all(map(_is_harmless, tops))


def _is_harmless(top: FrameType) -> bool:
    """True for a tool's thread or an idle worker. A timer or a server wakes by itself to run user code."""
    packages = {_package(frame) for frame, _ in traceback.walk_stack(top)}
    foreign = packages - sys.stdlib_module_names - {*_TOOLS, "tornado"}  # Notebooks run on tornado.
    return not foreign and not packages.isdisjoint((*_TOOLS, *_POOLS))


_reading_stacks = lock_that_forks_wait_for()


@contextmanager
def _other_threads() -> Iterator[list[FrameType]]:
    """Yields the innermost frame of each other thread, with the garbage collector paused.

    Python 3.11 may collect while it makes a frame's object. If a finalizer then releases the GIL, the frame's
    own thread can free it, and the process crashes.
    """
    with _reading_stacks, ExitStack() as stack:
        if gc.isenabled():
            stack.callback(gc.enable)
            gc.disable()
        yield [top for ident, top in sys._current_frames().items() if ident != threading.get_ident()]


def _package(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__")).partition(".")[0]


@contextmanager
def silenced() -> Iterator[None]:
    """Drops what this thread logs or warns of. Other threads are heard as before."""
    ident = threading.get_ident()

    def is_this_thread(_: object) -> bool:
        return threading.get_ident() == ident

    def is_kept(record: logging.LogRecord) -> bool:
        return not is_this_thread(record)

    def remove_rule() -> None:
        with suppress(ValueError):  # Another thread has reset the filters.
            filters.remove(rule)

    loggers = [logging.root, *list(logging.root.manager.loggerDict.values())]
    handlers = {logging.lastResort, *(each for logger in loggers for each in getattr(logger, "handlers", ()))}
    # `warnings.catch_warnings` would put back the filters of all threads.
    filters: Any = warnings.filters
    rule = ("ignore", None, Warning, SimpleNamespace(match=is_this_thread, pattern=""), 0)
    with ExitStack() as undo:
        filters.insert(0, rule)
        undo.callback(remove_rule)
        for handler in filter(None, handlers):
            handler.addFilter(is_kept)
            undo.callback(handler.removeFilter, is_kept)
        yield
