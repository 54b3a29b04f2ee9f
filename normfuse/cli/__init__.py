"""The command line. Commands import what they need when they run, so that `--help` answers at once."""

import io
import sys
import traceback
from types import SimpleNamespace
from typing import Annotated

import typer
from typer import Option

import normfuse
from normfuse.cli.arguments import ExitStatus
from normfuse.cli.comparing import bench, verify
from normfuse.cli.machine import doctor, kernels
from normfuse.cli.optimizing import demo, inspect, optimize
from normfuse.cli.signals import exit_on_signals
from normfuse.errors import NormfuseError, on_command_line

app = typer.Typer(
    no_args_is_help=True,
    add_completion=False,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["--help", "-h"], "max_content_width": 100},
    epilog="Exit status: 0 done or equivalent, 1 different, 2 bad usage or unusable input, 3 inconclusive.",
)

for command in (optimize, inspect, verify, bench, demo, kernels, doctor):
    app.command()(command)


def _print_version(asked: bool) -> None:
    if asked:
        typer.echo(f"normfuse {normfuse.__version__}")
        raise typer.Exit


@app.callback()
def options(
    context: typer.Context,
    version: Annotated[bool, Option("--version", callback=_print_version, help="Print the version.")] = False,
    debug: Annotated[bool, Option("--debug", help="Show the traceback of a failure.")] = False,
) -> None:
    """Take normalization out of trained ONNX and PyTorch models, and check the result."""
    context.obj.debug = debug


def main(arguments: list[str] | None = None) -> None:
    """Run the command line. A failure prints one sentence and exits with 2, since 1 means "different"."""
    settings = SimpleNamespace(debug=False, status=ExitStatus.EQUIVALENT)
    exit_on_signals()
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # Names come in any script.
    try:
        with on_command_line():
            app(arguments, prog_name="normfuse", obj=settings)
    except SystemExit as ending:
        # Libraries exit with 1 too, as click does when the help meets a closed pipe.
        if ending.code == ExitStatus.DIFFERENT or isinstance(ending.code, str):
            sys.exit(ExitStatus.REFUSED)
        sys.exit(ending.code or settings.status)
    except BaseException as error:
        from normfuse.cli import console

        if settings.debug:
            console.write_aside(traceback.format_exc())
        unforeseen = f"normfuse failed with {error!r:.300}, so please report what `normfuse --debug` shows."
        console.refuse(str(error) if isinstance(error, NormfuseError) else unforeseen)
        sys.exit(ExitStatus.REFUSED)
