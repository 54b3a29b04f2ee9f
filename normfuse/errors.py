"""`NormfuseError`, the one exception that users need to catch, and how messages name options.

Messages are written with the command line's flags. A caller in Python reads them with its own keywords.
"""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

_on_command_line = ContextVar("on_command_line", default=False)

_SWITCHES = {
    "--freeze-initializers": "freeze_initializers=True",
    "--no-verify": "verify=False",
    "--only-inputs": "only_inputs=True",
    "--trust": "trust=True",
}
_KEYWORDS = {"--inputs": "samples", "--shape": "shapes"} | {
    f"--{name}": name.replace("-", "_")
    for name in (
        *("atol", "avoid", "dtype", "max-error", "min-cosine", "min-top1", "opset", "ready-for", "rtol"),
        *("seed", "skip", "target", "tokenizer"),
    )
}
_OPTION = re.compile(
    r"(?<![\w-])(?P<flag>--[a-z][a-z0-9-]*)"
    r"(?: (?P<number>\d+(?:\.\d+)?(?:e[-+]?\d+)?\b)| (?P<word>b?float16|float32|int8|cpu|cuda|portable)\b"
    r"| (?P<input>\S+)=SIZES)?"
)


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


@contextmanager
def on_command_line() -> Iterator[None]:
    token = _on_command_line.set(True)
    try:
        yield
    finally:
        _on_command_line.reset(token)


def for_the_caller(message: str) -> str:
    """The message with options named as the caller gives them: `--opset 18` or `opset=18`."""
    return message if _on_command_line.get() else _OPTION.sub(_in_python, message)


def _in_python(option: re.Match[str]) -> str:
    flag = option["flag"]
    if flag in _SWITCHES:
        return f"`{_SWITCHES[flag]}`{option[0].removeprefix(flag)}"
    if flag not in _KEYWORDS:
        return option[0]
    if option["input"]:
        return f'`{_KEYWORDS[flag]}={{"{option["input"]}": SIZES}}`'
    if option["word"]:
        return f'`{_KEYWORDS[flag]}="{option["word"]}"`'
    return f"`{_KEYWORDS[flag]}={option['number']}`" if option["number"] else f"`{_KEYWORDS[flag]}`"
