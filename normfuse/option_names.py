"""Messages name options as the command line has them. This gives a caller in Python its own names."""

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
