"""The arguments and options that several commands take, and the exit status."""

from enum import IntEnum, StrEnum
from pathlib import Path
from typing import Annotated, cast

from typer import Argument, Option

from normfuse.errors import NormfuseError


class ExitStatus(IntEnum):
    EQUIVALENT = 0
    DIFFERENT = 1
    REFUSED = 2
    INCONCLUSIVE = 3


class TargetName(StrEnum):
    PORTABLE = "portable"
    CPU = "cpu"
    CUDA = "cuda"


# A plain string, because click 8.2 and later reject the member as the default of typer 0.15's choice.
PORTABLE = cast(TargetName, "portable")


class LaterStep(StrEnum):
    FLOAT16 = "float16"
    INT8 = "int8"
    FLOAT32 = "float32"


class LossyType(StrEnum):
    FLOAT16 = "float16"
    BFLOAT16 = "bfloat16"
    INT8 = "int8"


Model = Annotated[
    Path, Argument(metavar="IN", help="An .onnx or .pt2 file, or a checkpoint's folder or hub id.")
]
First = Annotated[Path, Argument(metavar="A", help="The original, as an .onnx or .pt2 file or a checkpoint.")]
Second = Annotated[Path, Argument(metavar="B", help="The model to compare with it.")]
TargetChoice = Annotated[
    TargetName, Option(help="portable: standard operators only. cpu, cuda: fused kernels too.")
]
Opset = Annotated[int | None, Option(metavar="N", min=1, help="Convert an ONNX model to this opset first.")]
Avoid = Annotated[
    list[str] | None, Option(metavar="OP,...", help="ONNX norm operators to write as primitive ones.")
]
Freeze = Annotated[
    bool, Option("--freeze-initializers", help="Treat ONNX weights that are also inputs as constants.")
]
ReadyFor = Annotated[
    LaterStep | None, Option(help="Keep the types, and leave the model fit for this later step.")
]
Dtype = Annotated[
    LossyType | None, Option(help="Convert to this type, after the exact rewrites that help it.")
]
Skip = Annotated[
    list[str] | None, Option(metavar="GLOB", help="Passes or layers to leave alone. Repeatable.")
]
InputFiles = Annotated[
    list[Path] | None,
    Option(
        "--inputs", metavar="X.npz", help="Real inputs: an .npz, .npy or .txt file, or a folder. Repeatable."
    ),
]
Tokenizer = Annotated[
    str | None, Option(metavar="NAME", help="For a .txt file: a tokenizer's file, folder or hub id.")
]
Reports = Annotated[
    list[Path] | None, Option("--report", metavar="R.json|R.html", help="Write the report. Repeatable.")
]
ShapeSpecs = Annotated[
    list[str] | None,
    Option("--shape", metavar="NAME=1,3,224,224", help="A generated input's shape. Repeatable."),
]
MaxErrors = Annotated[
    list[str] | None,
    Option(
        "--max-error",
        metavar="[OUTPUT=]X",
        help="The error allowed, such as 0.02 or 2%. Default: 1%, or 10% to make int8. Repeatable.",
    ),
]
MinCosine = Annotated[float | None, Option(min=0, max=1, help="The least cosine similarity that passes.")]
MinTop1 = Annotated[float | None, Option(min=0, max=1, help="The least top-1 agreement that passes.")]
Rtol = Annotated[float | None, Option(min=0, help="A relative tolerance, instead of the model's noise.")]
Atol = Annotated[float | None, Option(min=0, help="An absolute tolerance, instead of the model's noise.")]
OnlyInputs = Annotated[bool, Option("--only-inputs", help="Judge on the given --inputs alone.")]
Trust = Annotated[
    bool, Option("--trust", help="Load a .pt2, .ops.so or checkpoint even if that runs its code.")
]
AsJson = Annotated[bool, Option("--json", help="Print JSON.")]


def parse_max_error(specs: list[str] | None) -> float | dict[str, float] | None:
    budgets = {}
    for spec in specs or ():
        name, _, number = spec.strip().rpartition("=")
        try:
            budgets[name or "*"] = float(number.removesuffix("%")) / (100 if number.endswith("%") else 1)
        except ValueError:
            raise NormfuseError(
                f"--max-error {spec} is not a number, so write it like 0.02, 2% or logits=0.02."
            ) from None
    return budgets if budgets.keys() - {"*"} else budgets.get("*")


def parse_shapes(specs: list[str] | None) -> dict[str, tuple[int, ...]] | None:
    shapes = {}
    for spec in specs or ():
        name, _, listed = spec.rpartition("=")
        sizes = [size.strip() for size in listed.split(",")] if listed else []
        if not name or not all(size.isdecimal() for size in sizes):
            raise NormfuseError(f"--shape {spec} is not a shape, so write it like --shape image=1,3,224,224.")
        shapes[name] = tuple(map(int, sizes))
    return shapes or None
