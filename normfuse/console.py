"""How the command line talks: results on standard output, progress and refusals on standard error."""

import shutil
from collections.abc import Iterable, Iterator
from contextlib import contextmanager

from rich.console import Console
from rich.progress import Progress, SpinnerColumn, TextColumn, TimeElapsedColumn
from rich.text import Text

from normfuse.report import progress
from normfuse.report.terminal import INDENT, line
from normfuse.report.wording import printable


def width() -> int:
    return shutil.get_terminal_size((110, 40)).columns


def show(lines: Iterable[Text]) -> None:
    """A terminal gets long lines wrapped at words. A pipe gets each whole, for the likes of grep."""
    console = Console()
    for text in lines:
        if console.is_terminal and text.cell_len > console.width > 2 * len(INDENT):
            text = Text(f"\n{INDENT}").join(text.wrap(console, console.width - len(INDENT)))
        console.print(text, soft_wrap=True)


def aside(text: str) -> None:
    Console(stderr=True).print(line(text), soft_wrap=True)


def refuse(sentence: str) -> None:
    Console(stderr=True).print(line(("error: ", "bold red"), " ".join(sentence.splitlines())), soft_wrap=True)


@contextmanager
def working(text: str) -> Iterator[None]:
    """On a terminal, show `text` and the stages under way, and leave nothing of them behind."""
    console = Console(stderr=True)
    columns = SpinnerColumn("line"), TextColumn("{task.description}", markup=False), TimeElapsedColumn()
    display = Progress(
        *columns,
        console=console,
        transient=True,
        redirect_stdout=False,
        refresh_per_second=4,
        disable=not console.is_terminal,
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
