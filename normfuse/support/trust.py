"""Whether the user vouches for the files of the present call, so that loading one may run its code."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

_trusted = ContextVar("trusted", default=False)


def is_trusted() -> bool:
    return _trusted.get()


@contextmanager
def trusting(trust: bool) -> Iterator[None]:
    token = _trusted.set(trust)
    try:
        yield
    finally:
        _trusted.reset(token)
