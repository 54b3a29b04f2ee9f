"""Progress of long steps. Nothing is shown unless a listener is set."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from contextvars import ContextVar

Listener = Callable[[str], AbstractContextManager[object]]

_listener: ContextVar[Listener] = ContextVar("listener", default=nullcontext)


def stage(text: str) -> AbstractContextManager[object]:
    """Wrap a long step, such as `with stage("Checking the result"):`. Stages may nest."""
    return _listener.get()(text)


@contextmanager
def listening(listener: Listener) -> Iterator[None]:
    """Run every stage inside `listener(text)`."""
    token = _listener.set(listener)
    try:
        yield
    finally:
        _listener.reset(token)
