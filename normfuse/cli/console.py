"""How the command line talks: results on standard output, progress and refusals on standard error."""

import io
import os
import shutil
import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from typing import TextIO

from rich.console import Console
from rich.progress import Progress, SpinnerColumn, TextColumn, TimeElapsedColumn
from rich.text import Text

from normfuse.errors import NormfuseError
from normfuse.report import progress
from normfuse.report.terminal import INDENT, line
from normfuse.report.wording import printable


def width() -> int:
    return shutil.get_terminal_size((110, 40)).columns


def show(lines: Iterable[Text]) -> None:
    """Prints lines, wrapped at words on a terminal. A pipe gets each line whole, so that grep finds it."""
    console = Console()
    for text in lines:
        if console.is_terminal and text.cell_len > console.width > 2 * len(INDENT):
            text = Text(f"\n{INDENT}").join(text.wrap(console, console.width - len(INDENT)))
        write(_rendered(console, text))


def write(text: str) -> None:
    """Writes to standard output. A closed pipe, as after `| head`, is not an error."""
    try:
        _send(text, sys.stdout)
    except BrokenPipeError:
        pass
    except OSError as error:
        cause = str(error.strerror).lower()
        raise NormfuseError(f"Cannot print the result: {cause}, so send it to another place.") from error


def aside(*parts: str | tuple[str, str]) -> None:
    write_aside(_rendered(Console(stderr=True), line(*parts)))


def write_aside(text: str) -> None:
    with suppress(OSError):
        _send(text, sys.stderr)


def refuse(sentence: str) -> None:
    aside(("error: ", "bold red"), " ".join(sentence.splitlines()))


def _rendered(console: Console, text: Text) -> str:
    """Renders text to a string. Rich must not write it, as it exits with status 1 on a closed pipe."""
    drawing = Console(file=(drawn := io.StringIO()), force_terminal=console.is_terminal)
    drawing.print(text, soft_wrap=True)
    return drawn.getvalue()


def _send(text: str, stream: TextIO) -> None:
    try:
        print(text, end="", file=stream or io.StringIO(), flush=True)
    except OSError:
        # Python flushes once more at exit, and would change the status if that failed too.
        os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())
        raise


@contextmanager
def working(text: str) -> Iterator[None]:
    """Show a spinner with `text` and the running stages, if stderr is a terminal. Erase it afterwards."""
    console = Console(stderr=True)
    if not console.is_terminal:
        yield
        return
    columns = SpinnerColumn("line"), TextColumn("{task.description}", markup=False), TimeElapsedColumn()
    display = Progress(
        *columns,
        console=console,
        transient=True,
        redirect_stdout=False,
        refresh_per_second=4,
    )

    @contextmanager
    def shown(stage: str) -> Iterator[None]:
        task = display.add_task("  " * len(display.tasks) + printable(stage), total=None)
        try:
            yield
        finally:
            display.remove_task(task)

    with display, progress.listening(shown), progress.stage(text):
        yield
