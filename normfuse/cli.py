"""The command line. Commands import what they need when they run, so that `--help` answers at once."""

import io
import signal
import sys
import traceback
from enum import IntEnum, StrEnum
from pathlib import Path
from types import SimpleNamespace
from typing import Annotated

import typer
from typer import Argument, Option

import normfuse
from normfuse.atomic import check_destination
from normfuse.errors import NormfuseError


class ExitStatus(IntEnum):
    EQUIVALENT = 0
    DIFFERENT = 1
    REFUSED = 2
    INCONCLUSIVE = 3


class Target(StrEnum):
    PORTABLE = "portable"
    CPU = "cpu"
    CUDA = "cuda"


class LaterStep(StrEnum):
    INT8 = "int8"


app = typer.Typer(
    no_args_is_help=True,
    add_completion=False,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["--help", "-h"], "max_content_width": 100},
    epilog="Exit status: 0 done or equivalent, 1 different, 2 bad usage or unusable input, 3 inconclusive.",
)

Model = Annotated[Path, Argument(metavar="IN", help="An .onnx or .pt2 file.")]
First = Annotated[Path, Argument(metavar="A", help="The original, as an .onnx or .pt2 file.")]
Second = Annotated[Path, Argument(metavar="B", help="The model to compare with it.")]
TargetChoice = Annotated[
    Target, Option(help="portable: standard operators only. cpu, cuda: fused kernels too.")
]
Opset = Annotated[int | None, Option(metavar="N", min=1, help="Convert an ONNX model to this opset first.")]
Freeze = Annotated[
    bool, Option("--freeze-initializers", help="Treat ONNX weights that are also inputs as constants.")
]
ReadyFor = Annotated[LaterStep | None, Option(help="Decline rewrites that would harm this later step.")]
Skip = Annotated[
    list[str] | None, Option(metavar="GLOB", help="Passes or layers to leave alone. Repeatable.")
]
Inputs = Annotated[Path | None, Option(metavar="X.npz", help="Inputs by name, instead of generated ones.")]
Shapes = Annotated[
    list[str] | None,
    Option("--shape", metavar="NAME=1,3,224,224", help="A generated input's shape. Repeatable."),
]
AsJson = Annotated[bool, Option("--json", help="Print JSON.")]


def _print_version(asked: bool) -> None:
    if asked:
        from importlib.metadata import version

        print(f"normfuse {version('normfuse')}")
        raise typer.Exit


@app.callback()
def options(
    context: typer.Context,
    version: Annotated[bool, Option("--version", callback=_print_version, help="Print the version.")] = False,
    debug: Annotated[bool, Option("--debug", help="Show the traceback of a failure.")] = False,
) -> None:
    """Take normalization out of trained ONNX and PyTorch models, and check the result."""
    context.obj.debug = debug


@app.command()
def optimize(
    model: Model,
    output: Annotated[Path, Option("--output", "-o", metavar="OUT", help="Where to write the result.")],
    target: TargetChoice = Target.PORTABLE,
    opset: Opset = None,
    freeze_initializers: Freeze = False,
    ready_for: ReadyFor = None,
    inputs: Inputs = None,
    shapes: Shapes = None,
    skip: Skip = None,
    reports: Annotated[
        list[Path] | None, Option("--report", metavar="R.json|R.html", help="Write the report. Repeatable.")
    ] = None,
    no_verify: Annotated[bool, Option("--no-verify", help="Do not check the result.")] = False,
) -> None:
    """Fold, bake and fuse norms, then check and write the result."""
    from normfuse import console
    from normfuse.report import progress, terminal
    from normfuse.report.report import check_report_path
    from normfuse.verification import load_inputs

    check_destination(output)
    for path in reports or ():
        check_report_path(path)
    with console.working(f"Optimizing {model.name}"):
        result = normfuse.optimize(
            model,
            inputs and load_inputs(inputs),
            target=target.value,
            opset=opset,
            freeze_initializers=freeze_initializers,
            ready_for=ready_for and ready_for.value,
            skip=skip or (),
            shapes=_parse_shapes(shapes),
            verify=not no_verify,
        )
        with progress.stage(f"Writing {output.name}"):
            written = result.save(output)
    for path in reports or ():
        result.report.save(path)
    console.show(terminal.in_brief(result.report, console.width()))
    console.show([terminal.line("Wrote ", ", ".join(map(str, [*written, *(reports or ())])))])


@app.command()
def inspect(
    model: Model,
    target: TargetChoice = Target.PORTABLE,
    opset: Opset = None,
    freeze_initializers: Freeze = False,
    ready_for: ReadyFor = None,
    skip: Skip = None,
    as_json: AsJson = False,
) -> None:
    """Say what optimize would do to every norm. Writes nothing."""
    from normfuse import console
    from normfuse.report import terminal

    with console.working(f"Inspecting {model.name}"):
        report = normfuse.inspect(
            model,
            target=target.value,
            opset=opset,
            freeze_initializers=freeze_initializers,
            ready_for=ready_for and ready_for.value,
            skip=skip or (),
        )
    if as_json:
        sys.stdout.write(report.to_json())
    else:
        console.show(terminal.in_full(report))


@app.command()
def verify(
    a: First,
    b: Second,
    inputs: Inputs = None,
    shapes: Shapes = None,
    rtol: Annotated[
        float | None, Option(min=0, help="A relative tolerance, instead of the model's noise.")
    ] = None,
    atol: Annotated[
        float | None, Option(min=0, help="An absolute tolerance, instead of the model's noise.")
    ] = None,
    seed: Annotated[int, Option(min=0, help="The seed of generated inputs.")] = 0,
    save_failing: Annotated[
        Path | None, Option(metavar="X.npz", help="Save an input on which they differ, for --inputs.")
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Check that any two models compute the same function."""
    from normfuse import console
    from normfuse.report import document, terminal

    if save_failing is not None:
        check_destination(save_failing)
    with console.working(f"Comparing {a.name} and {b.name}"):
        verdict = normfuse.verify(a, b, inputs, rtol=rtol, atol=atol, shapes=_parse_shapes(shapes), seed=seed)
    if as_json:
        sys.stdout.write(document.to_json(document.of_verdict(verdict)))
    else:
        console.show(terminal.of_verdict(verdict))
    status = ExitStatus[verdict.status.name]
    if save_failing is not None and status is ExitStatus.DIFFERENT:
        if verdict.failing_input is None:
            console.aside("No input was saved: none that was tried shows the difference in the outputs.")
        else:
            verdict.save_failing_input(save_failing)
            console.aside(f"Wrote {save_failing}")
    raise typer.Exit(status)


@app.command()
def bench(
    a: First,
    b: Second,
    inputs: Inputs = None,
    shapes: Shapes = None,
    seconds: Annotated[float, Option(min=0, max=3600, help="How long to time for.")] = 3.0,
    as_json: AsJson = False,
) -> None:
    """Time two models in turns, and their norms' share of that time."""
    from normfuse import console
    from normfuse.bench import measure
    from normfuse.report import document

    with console.working(f"Timing {a.name} and {b.name}"):
        measured = measure(a, b, inputs, shapes=_parse_shapes(shapes), seconds=seconds)
    if as_json:
        sys.stdout.write(document.to_json(measured.to_dict()))
    else:
        console.show(measured.lines(str(a), str(b)))


@app.command()
def demo(
    save: Annotated[
        Path | None, Option(metavar="M.onnx", help="Keep the original, to try commands on.")
    ] = None,
) -> None:
    """Optimize, check and time a small built-in model."""
    from normfuse import console
    from normfuse.bench import measure
    from normfuse.demo import demo_model
    from normfuse.frontends.onnx import files
    from normfuse.report import terminal

    with console.working("Optimizing a small image classifier"):
        model = demo_model()
        if save is not None:
            files.save(files.load(model), save)
        result = normfuse.optimize(model)
        measured = measure(model, result.model, seconds=1.0)
    console.show([*terminal.in_full(result.report), terminal.line(), *measured.lines("before", "after")])


@app.command()
def kernels(
    output: Annotated[Path, Option("--output", "-o", metavar="OUT.zip", help="Where to write the bundle.")],
    arch: Annotated[str, Option(metavar="sm_NN", help="The GPU's architecture, such as sm_90.")],
    model: Annotated[Path | None, Argument(metavar="[IN]", help="A .pt2 file, optimized or not.")] = None,
    benchmark: Annotated[
        bool, Option("--benchmark", help="The kernels of the GPU tests and benchmark.")
    ] = False,
) -> None:
    """Build CUDA kernels ahead of time, on a machine with no GPU."""
    from normfuse import console
    from normfuse.kernels.cuda import bundle, catalogue
    from normfuse.report import terminal, wording

    if model is None and not benchmark:
        raise NormfuseError("There is nothing to build, so name a .pt2 file or give --benchmark.")
    if model is not None and model.suffix != ".pt2":
        raise NormfuseError(
            f"{model} is no .pt2 file, and an ONNX model needs no bundle, so use `optimize --target cuda`."
        )
    check_destination(output)
    with console.working(f"Building kernels for {arch}"):
        variants = list(catalogue.VARIANTS) if benchmark else []
        if model is not None:
            program = normfuse.optimize(model, target="cuda", verify=False).model
            variants += bundle.variants_for(bundle.specs_in(program))
        count = bundle.write(variants, arch, output)
    console.show([terminal.line(f"Wrote {output}: {wording.counted(count, 'kernel')} for {arch}")])


def _parse_shapes(specs: list[str] | None) -> dict[str, tuple[int, ...]] | None:
    shapes = {}
    for spec in specs or ():
        name, _, listed = spec.rpartition("=")
        sizes = [size.strip() for size in listed.split(",")] if listed else []
        if not name or not all(size.isdecimal() for size in sizes):
            raise NormfuseError(f"--shape {spec} is not a shape, so write it like --shape image=1,3,224,224.")
        shapes[name] = tuple(map(int, sizes))
    return shapes or None


def main(arguments: list[str] | None = None) -> None:
    """Any failure ends in one sentence and status 2: Python's own status 1 would read as "different"."""
    settings = SimpleNamespace(debug=False)
    # An exit unwinds the stack, which removes half-written files. Being killed would not.
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # Names come in any script.
    try:
        app(arguments, prog_name="normfuse", obj=settings)
    except Exception as error:
        from normfuse import console

        if settings.debug:
            traceback.print_exc()
        unforeseen = f"normfuse failed with {error!r:.300}, so please report what `normfuse --debug` shows."
        console.refuse(str(error) if isinstance(error, NormfuseError) else unforeseen)
        sys.exit(ExitStatus.REFUSED)
