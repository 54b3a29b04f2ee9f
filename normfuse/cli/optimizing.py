"""The commands that rewrite a model."""

from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

import normfuse
from normfuse.cli.arguments import (
    PORTABLE,
    AsJson,
    Atol,
    Avoid,
    Dtype,
    Freeze,
    InputFiles,
    MaxErrors,
    MinCosine,
    MinTop1,
    Model,
    OnlyInputs,
    Opset,
    ReadyFor,
    Reports,
    Rtol,
    ShapeSpecs,
    Skip,
    TargetChoice,
    Tokenizer,
    Trust,
    parse_max_error,
    parse_shapes,
)
from normfuse.driver import paths
from normfuse.errors import NormfuseError


def optimize(
    model: Model,
    output: Annotated[Path, Option("--output", "-o", metavar="OUT", help="Where to write the result.")],
    target: TargetChoice = PORTABLE,
    opset: Opset = None,
    avoid: Avoid = None,
    freeze_initializers: Freeze = False,
    ready_for: ReadyFor = None,
    dtype: Dtype = None,
    inputs: InputFiles = None,
    tokenizer: Tokenizer = None,
    shapes: ShapeSpecs = None,
    skip: Skip = None,
    max_error: MaxErrors = None,
    min_cosine: MinCosine = None,
    min_top1: MinTop1 = None,
    rtol: Rtol = None,
    atol: Atol = None,
    only_inputs: OnlyInputs = False,
    reports: Reports = None,
    no_verify: Annotated[bool, Option("--no-verify", help="Do not check the result.")] = False,
    trust: Trust = False,
) -> None:
    """Fold, bake and fuse norms, then check and write the result."""
    from normfuse.cli import console
    from normfuse.driver.pipeline import check_save
    from normfuse.report import progress, terminal

    check_save(model, inputs, output, reports or ())
    with console.working(f"Optimizing {model.name}"):
        result = normfuse.optimize(
            model,
            samples=inputs or None,
            tokenizer=tokenizer,
            target=target.value,
            opset=opset,
            avoid=avoid or (),
            freeze_initializers=freeze_initializers,
            ready_for=ready_for and ready_for.value,
            dtype=dtype and dtype.value,
            skip=skip or (),
            shapes=parse_shapes(shapes),
            verify=not no_verify,
            trust=trust,
            max_error=parse_max_error(max_error),
            min_cosine=min_cosine,
            min_top1=min_top1,
            rtol=rtol,
            atol=atol,
            only_inputs=only_inputs,
        )
        with progress.stage(f"Writing {output.name}"):
            written = result.save(output, reports=reports or ())
    wrote = f"Wrote {', '.join(map(str, written))}"
    try:
        console.show([*terminal.in_brief(result.report, console.width()), terminal.line(wrote)])
    except NormfuseError as error:  # The files are in place, which a failing status would deny.
        console.aside(f"{error} {wrote}")


def inspect(
    model: Model,
    after: Annotated[
        str | None, Argument(metavar="[PASS]", help="With --ir: the pass after which to print the graph.")
    ] = None,
    as_ir: Annotated[bool, Option("--ir", help="Print the graph as the passes see it.")] = False,
    target: TargetChoice = PORTABLE,
    opset: Opset = None,
    avoid: Avoid = None,
    freeze_initializers: Freeze = False,
    ready_for: ReadyFor = None,
    dtype: Dtype = None,
    inputs: InputFiles = None,
    tokenizer: Tokenizer = None,
    shapes: ShapeSpecs = None,
    skip: Skip = None,
    trust: Trust = False,
    as_json: AsJson = False,
) -> None:
    """Say what optimize would do to every norm, and where float16 would overflow. Writes nothing."""
    from normfuse.cli import console
    from normfuse.driver.ir_text import ir_text
    from normfuse.passes.compiler import STAGES
    from normfuse.report import terminal

    if after and not as_ir:
        raise NormfuseError(
            f"inspect takes one model, so leave out {after!r}, or add --ir if that is a pass."
        )
    if as_ir and as_json:
        raise NormfuseError("The IR has no JSON form, so leave out --ir or --json.")
    options: dict[str, Any] = {
        "target": target.value,
        "opset": opset,
        "avoid": avoid or (),
        "freeze_initializers": freeze_initializers,
        "ready_for": ready_for and ready_for.value,
        "dtype": dtype and dtype.value,
        "samples": inputs or None,
        "tokenizer": tokenizer,
        "shapes": parse_shapes(shapes),
        "skip": skip or (),
        "trust": trust,
    }
    with console.working(f"Inspecting {model.name}"):
        found = (
            ir_text(model, after=after or STAGES[-1], **options)
            if as_ir
            else normfuse.inspect(model, **options)
        )
    if isinstance(found, str):
        console.write(found)
    elif as_json:
        console.write(found.to_json())
    else:
        console.show(terminal.in_full(found))


def demo(
    save: Annotated[
        Path | None, Option(metavar="M.onnx", help="Keep the original, to try commands on.")
    ] = None,
) -> None:
    """Optimize, check and time a small built-in model."""
    from normfuse.bench import measure
    from normfuse.cli import console
    from normfuse.demo import demo_model
    from normfuse.frontends.onnx import files
    from normfuse.report import terminal

    if save is not None:
        paths.check_result([], save, [], onnx=True)
    with console.working("Optimizing a small image classifier"):
        model = demo_model()
        result = normfuse.optimize(model)
        measured = measure(model, result.model, seconds=1.0)
        if save is not None:
            files.save(files.load(model), save)
    console.show([*terminal.in_full(result.report), terminal.line(), *measured.lines("before", "after")])
