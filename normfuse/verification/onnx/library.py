"""The operator library that ships beside an ONNX file. It is native code, so loading it runs it."""

import hashlib
from collections.abc import Callable, Iterable
from pathlib import Path

import onnxruntime as ort

from normfuse.kernels.c_compiler import is_whole
from normfuse.kernels.cache import cached_file
from normfuse.support.trust import is_trusted
from normfuse.verification.running.dataflow import CannotRun, UntrustedCode

_ELF = b"\x7fELF"
_WAY_OUT = "so optimize the original again, and keep the library with the model"


def register_shipped(
    options: ort.SessionOptions, path: Path, operators: Iterable[str], build: Callable[[], Path]
) -> None:
    """Load the library at `path`, but only if it equals what `build` makes or the user trusts it."""
    try:
        content = path.read_bytes()
    except OSError as error:
        cause = str(error.strerror).lower()
        raise CannotRun(f"its operator library {path} cannot be read ({cause}), {_WAY_OUT}") from error
    if not content.startswith(_ELF):
        raise CannotRun(f"{path} is not a shared library, {_WAY_OUT}")
    if not is_whole(content):
        raise CannotRun(f"{path} is cut short, so copy it again")
    if missing := sorted(name for name in operators if name.encode() not in content):
        raise CannotRun(f"{path} was built for another model and lacks {missing[0]}, {_WAY_OUT}")
    if not is_trusted() and content != build().read_bytes():
        raise UntrustedCode(
            f"{path} is not the library that normfuse builds for it on this machine, "
            "so give --trust if its code may be run, or optimize the original again"
        )
    # The copy is named by its hash, because the loader keeps serving whatever a path held first.
    copy = cached_file(hashlib.sha256(content).digest(), ".so", lambda: content)
    try:
        options.register_custom_ops_library(str(copy))
    except Exception as error:  # ONNX Runtime's exceptions have no common base.
        raise CannotRun(f"{path} cannot be loaded, {_WAY_OUT}") from error
