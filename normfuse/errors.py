"""`NormfuseError` is the one exception that users need to catch."""

from collections.abc import Iterator
from contextlib import contextmanager

from normfuse.option_names import for_the_caller


class NormfuseError(Exception):
    """A refusal. Its message is one sentence that names the cause and the way out."""

    def __init__(self, message: str) -> None:
        super().__init__(for_the_caller(message))


class KernelError(NormfuseError):
    """A kernel cannot be built, loaded or launched here, which says nothing about the model."""


@contextmanager
def as_kernel_error() -> Iterator[None]:
    """Raises any failure as a `KernelError`, as one of TVM, NVRTC, LLVM or the loader is not the model's."""
    try:
        yield
    except NormfuseError as error:
        raise KernelError(*error.args) from error
    except Exception as error:
        raise KernelError(f"{type(error).__name__}: {' '.join(str(error).split()):.300}") from error
