"""The commands that concern a machine and its kernels."""

from pathlib import Path
from typing import Annotated, Any

import typer
from typer import Argument, Option

from normfuse.cli.arguments import AsJson, ExitStatus, Trust
from normfuse.driver import paths
from normfuse.errors import NormfuseError


def kernels(
    output: Annotated[Path, Option("--output", "-o", metavar="OUT.zip", help="Where to write the bundle.")],
    arch: Annotated[str, Option(metavar="sm_NN", help="The GPU's architecture, such as sm_90.")],
    model: Annotated[Path | None, Argument(metavar="[IN]", help="A .pt2 file, optimized or not.")] = None,
    benchmark: Annotated[
        bool, Option("--benchmark", help="The kernels that `doctor --benchmark` launches.")
    ] = False,
    trust: Trust = False,
) -> None:
    """Build CUDA kernels ahead of time, on a machine with no GPU."""
    from normfuse.cli import console
    from normfuse.driver.pipeline import rewrite
    from normfuse.kernels.cuda import bundle
    from normfuse.report import terminal, wording

    if model is None and not benchmark:
        raise NormfuseError("There is nothing to build, so name a .pt2 file or give --benchmark.")
    if model is not None and model.suffix != ".pt2":
        raise NormfuseError(
            f"{model} is no .pt2 file, and an ONNX model needs no bundle, so use `optimize --target cuda`."
        )
    paths.check(paths.read_by(model), [paths.Use(output, "the bundle")])
    with console.working(f"Building kernels for {arch}"):
        variants: list[Any] = []
        if benchmark:
            from normfuse.doctor.benchmark import gpu_variants

            variants += gpu_variants()
        if model is not None:
            program = rewrite(model, target="cuda", trust=trust).model
            variants += bundle.variants_for(bundle.specs_in(program))
        count = bundle.write(variants, arch, output)
    console.show([terminal.line(f"Wrote {output}: {wording.counted(count, 'kernel')} for {arch}")])


def doctor(
    context: typer.Context,
    benchmark: Annotated[
        bool, Option("--benchmark", help="Also time kernels against eager, torch.compile and a copy.")
    ] = False,
    bundle: Annotated[
        Path | None, Option(metavar="B.zip", help="GPU kernels from `kernels --benchmark`, instead of TVM.")
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Run the main job on each device and runtime, and say how to mend the rest."""
    from normfuse.cli import console
    from normfuse.doctor import examine, findings, versions
    from normfuse.formats import json_report
    from normfuse.kernels.cuda.bundle import load
    from normfuse.report import terminal

    if bundle is not None:
        load(bundle)
    installed, found = versions(), []
    if not as_json:
        console.show([terminal.line(", ".join(f"{name} {v}" for name, v in installed.items() if v))])
    pending = examine(benchmark=benchmark)
    while True:
        with console.working("Examining this machine"):  # Lines printed meanwhile would garble it.
            if (finding := next(pending, None)) is None:
                break
        found.append(finding)
        console.show([] if as_json else finding.lines())
    if as_json:
        console.write(json_report.to_json(findings.document(installed, found)))
    if any(finding.failed for finding in found):
        context.obj.status = ExitStatus.REFUSED
