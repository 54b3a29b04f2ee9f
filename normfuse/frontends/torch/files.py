"""Reading and writing `.pt2` files."""

import os
import zipfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from torch import nn
from torch.export import ExportedProgram

from normfuse import torch_internals
from normfuse.errors import NormfuseError
from normfuse.formats.templates import Branch, Template
from normfuse.frontends.torch import exported, trees
from normfuse.frontends.torch.copying import first_line, is_ours, sharing_copy
from normfuse.frontends.torch.exporting import export, exporting
from normfuse.frontends.torch.probing import neutral_modes
from normfuse.frontends.torch.screening import code_in
from normfuse.support.atomic import all_or_nothing
from normfuse.support.trust import is_trusted


def load(path: str | os.PathLike[str]) -> ExportedProgram:
    """Load a `.pt2` file. One that could run code is refused, unless the user trusts it."""
    _check_archive(Path(path))
    try:
        with exporting(), open(path, "rb") as stream:
            if not is_trusted() and (code := code_in(stream)):
                raise NormfuseError(
                    f"Loading {path} could run code, as it holds {code}, "
                    "so give --trust only if you trust where it came from."
                )
            stream.seek(0)
            return torch.export.load(stream)
    except NormfuseError:
        raise
    except Exception as error:
        raise NormfuseError(
            f"Cannot load {path} ({first_line(error)}); export it again with this version of torch, "
            "and import any package that defines its operators or output types."
        ) from error


def _check_archive(path: Path) -> None:
    """Tells a program from torch's other files by the names inside, without unpickling anything."""
    advice = "export the model with torch.export.export and write it with torch.export.save"
    try:
        with zipfile.ZipFile(path) as archive:
            names = {name.partition("/")[2] for name in archive.namelist()}
    except OSError as error:
        raise NormfuseError(
            f"Cannot read {path}: {str(error.strerror).lower()}, so check the path."
        ) from error
    except zipfile.BadZipFile as error:
        raise NormfuseError(
            f"{path} is truncated, a pickled checkpoint or no .pt2 file; {advice}."
        ) from error
    if "constants.pkl" in names:
        raise NormfuseError(f"{path} is TorchScript, which is not supported; {advice}.")
    if "data.pkl" in names:
        raise NormfuseError(f"{path} is a pickled checkpoint, which holds no graph; {advice}.")


def save(
    model: nn.Module | ExportedProgram, path: Path, call: trees.ModuleCall = ((), {}), result: Any = None
) -> list[Path]:
    """Writes a program, or a module as it runs for `call`, for which it gives `result`."""
    with all_or_nothing(path) as staged, neutral_modes():
        program = model if isinstance(model, ExportedProgram) else _program_of(model, call, result)
        with staged.open("wb") as stream, exporting(), _failing_in_torch():
            torch.export.save(program, stream)
    return [path]


@contextmanager
def _failing_in_torch() -> Iterator[None]:
    try:
        yield
    except (NormfuseError, OSError):
        raise
    except Exception as error:
        if is_ours(error):
            raise
        raise NormfuseError(
            f"The model cannot be written as .pt2 ({first_line(error)}); save it with torch.save instead."
        ) from error


def _program_of(model: nn.Module, call: trees.ModuleCall, result: Any) -> ExportedProgram:
    tensors, template = trees.flatten(call)
    if foreign := _foreign_types((template, trees.flatten(result)[1])):
        raise NormfuseError(
            f"A .pt2 file cannot describe a {foreign[0].__name__}; optimize a call without one (for a cache, "
            "use_cache=False), or save the module with torch.save."
        )
    made_up = trees.unflatten([exported.stand_in(t.shape, t.dtype, t.device) for t in tensors], template)
    with _failing_in_torch():
        whole = export(sharing_copy(model), made_up)
    flat = exported.flatten_copy(whole)  # Without the weights that were folded away.
    return exported.build_program(whole, flat, flat.graph)


def _foreign_types(templates: Iterable[Template]) -> list[type]:
    """The containers that torch's pytree does not know."""
    branches = [template for template in templates if isinstance(template, Branch)]
    foreign = [
        b.kind
        for b in branches
        if b.kind not in torch_internals.pytree.SUPPORTED_NODES and not issubclass(b.kind, tuple)
    ]
    return foreign or [kind for branch in branches for kind in _foreign_types(branch.children)]
