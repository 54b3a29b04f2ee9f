"""Every file that a command reads and writes, and the one rule for them: no two may be the same file.

The exception is an output that is given by the input's own name, which replaces that input.
"""

import os
import re
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from normfuse.errors import NormfuseError
from normfuse.support.atomic import check_destination, same_file

_HUB_ID = re.compile(r"\w[\w.-]*(/\w[\w.-]*){1,2}")
_FILE_SUFFIXES = (".onnx", ".ort", ".pt2", ".pt", ".pth", ".safetensors", ".bin", ".json")


@dataclass(frozen=True)
class Use:
    path: Path
    role: str
    """What error messages call the file, such as "the input"."""
    model: Path | None = None
    """The input that this file belongs to."""


def is_path(source: Any) -> bool:
    return isinstance(source, str | os.PathLike)


def comes_from(model: Any, *packages: str) -> bool:
    """Whether the model's class or a base class is from one of `packages`. None of them is imported."""
    return any(kind.__module__.partition(".")[0] in packages for kind in type(model).__mro__)


def is_checkpoint(model: Any) -> bool:
    """True for a folder with a config, and for "owner/name[/part]" unless a folder "owner" is here."""
    if not is_path(model):
        return False
    if os.path.isdir(path := Path(model)):
        return any(os.path.isfile(path / name) for name in ("config.json", "model_index.json"))
    is_name = _HUB_ID.fullmatch(path.as_posix()) is not None and path.suffix.lower() not in _FILE_SUFFIXES
    return is_name and not os.path.lexists(path.parts[0])


def is_onnx(model: Any) -> bool:
    if is_checkpoint(model):
        return False
    return Path(model).suffix != ".pt2" if is_path(model) else comes_from(model, "onnx", "onnx_ir")


def read_by(*models: Any, example_inputs: Any = None, samples: Any = None) -> list[Use]:
    """The files behind models and example inputs. The paths are absolute, to outlast a change of folder."""
    from normfuse.verification.inputs.samples import files_in

    given = [example_inputs, *(samples if isinstance(samples, list | tuple) else [samples])]
    uses = [
        Use(_entry(file), "the example inputs") for each in given if is_path(each) for file in files_in(each)
    ]
    for model in models:
        path = _entry(model) if is_path(model) else None
        if path is not None:
            uses.append(Use(path, "the input", path))
        if path is not None and is_checkpoint(model):
            uses += [Use(file, "a part of the input", path) for file in path.glob("[!.]*/**/*")]
            uses += [Use(file, "a part of the input", path) for file in path.glob("*")]
        if is_onnx(model):
            from normfuse.frontends.onnx import companions

            uses += [Use(file, "the input's external data", path) for file in companions.data_of(model)]
            if path is not None and companions.has_kernels(path):
                # A backup, such as model.bak, still has the library of the name that it had.
                libraries = {companions.library_path(name) for name in (path, path.with_suffix(".onnx"))}
                uses += [Use(library, "the input's operator library", path) for library in libraries]
    return uses


def check(reads: Iterable[Use], writes: Iterable[Use]) -> None:
    """Refuse a file that cannot be written, or that would take the place of another of the command's."""
    taken = list(reads)
    for use in writes:
        check_destination(use.path)
        for other in taken:
            if same_file(use.path, other.path):
                raise NormfuseError(
                    f"Cannot write {use.role} to {use.path}: that file is {other.role}, "
                    "so choose another name."
                )
        taken.append(use)


def check_output(model: Any, reads: Iterable[Use], output: Path, reports: Iterable[Path]) -> list[Path]:
    """Check the output and report paths for this model, as `check_result` does.

    A checkpoint needs a folder.
    """
    if not is_checkpoint(model):
        return check_result(reads, output, reports, onnx=is_onnx(model))
    if output.suffix in _FILE_SUFFIXES:
        raise NormfuseError(f"A checkpoint is written as a folder, so give another name than {output}.")
    check_destination(output.resolve(), is_folder=True)
    for report in (reports := list(reports)):
        if report.resolve().is_relative_to(output.resolve()):
            raise NormfuseError(f"Cannot write a report into the new folder {output}, so put it beside that.")
    check(reads, [Use(report, "a report") for report in reports])
    return []


def check_result(reads: Iterable[Use], output: Path, reports: Iterable[Path], *, onnx: bool) -> list[Path]:
    """Check that a model file and its reports can be written. Returns the files its data must not replace."""
    check_destination(output)
    writes = [Use(output, "the output")]
    if onnx:
        from normfuse.frontends.onnx.companions import library_path

        if output.suffix == ".pt2":
            raise NormfuseError(f"An ONNX model cannot be written as {output}, so end the name in .onnx.")
        writes.append(Use(library_path(output), "the output's operator library"))
    elif output.suffix == ".onnx":
        raise NormfuseError(f"A torch model is written as .pt2, so for {output} use torch.onnx.export on it.")
    writes += [Use(report, "a report") for report in reports]
    reads = list(reads)
    staying = [use for use in reads if use.model != _entry(output)]
    check(staying, writes)
    # Another model may share the data of one that is replaced, so nothing but new data takes its place.
    check(reads, writes[2 if onnx else 1 :])
    return [use.path for use in (*staying, *writes)]


def _entry(path: str | os.PathLike[str]) -> Path:
    """The path with its folder resolved. The last part is not, because writing replaces a link itself."""
    return Path(os.path.realpath(Path(path).parent), Path(path).name)
