"""Reading and writing `.pt2` files."""

import os
import zipfile
from collections.abc import Iterable
from pathlib import Path

import torch
from torch import nn
from torch.export import ExportedProgram
from torch.utils import _pytree as pytree

from normfuse.atomic import all_or_nothing
from normfuse.errors import NormfuseError
from normfuse.frontends.torch.copying import first_line
from normfuse.frontends.torch.exported import stand_in
from normfuse.frontends.torch.graph_module import GATE
from normfuse.frontends.torch.module import OptimizedModule
from normfuse.frontends.torch.probing import neutral_modes
from normfuse.frontends.torch.screening import code_in
from normfuse.frontends.torch.tracing import export, exporting
from normfuse.frontends.torch.trees import Branch, Template
from normfuse.trust import is_trusted


def load(path: str | os.PathLike[str]) -> ExportedProgram:
    """Runs none of the file's code, unless the user trusts it."""
    _check_archive(Path(path))
    try:
        with exporting(), open(path, "rb") as stream:
            if not is_trusted() and (code := code_in(stream)):
                raise NormfuseError(
                    f"Loading {path} could run code, as it holds {code}, "
                    "so give --trust (trust=True in Python) only if you trust where it came from."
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


def save(model: nn.Module | ExportedProgram, path: str | os.PathLike[str]) -> None:
    """Writes a program, or a module that `optimize` returned."""
    with all_or_nothing(Path(path)) as staged, neutral_modes(), exporting():
        try:
            program = model if isinstance(model, ExportedProgram) else _export(model)
            with staged.open("wb") as stream:
                torch.export.save(program, stream)
        except (NormfuseError, OSError):
            raise
        except Exception as error:
            raise NormfuseError(
                f"The model cannot be written as .pt2 ({first_line(error)}); save it with torch.save instead."
            ) from error


def _export(model: nn.Module) -> ExportedProgram:
    entry = getattr(model, GATE, model)
    if not isinstance(entry, OptimizedModule):
        raise NormfuseError(
            "A .pt2 file holds one graph, and this model has several; save it with torch.save instead."
        )
    interface = entry._executable.interface_for(entry._dtype)
    if foreign := _foreign_types((*interface.arguments, interface.result)):
        raise NormfuseError(
            f"A .pt2 file cannot describe a {foreign[0].__name__}; optimize a call without one (for a cache, "
            "use_cache=False), or save the module with torch.save."
        )
    device = next((t.device for t in (*model.parameters(), *model.buffers())), torch.device("cpu"))
    tensors = [stand_in(tensor.example_shape, tensor.dtype, device) for tensor in interface.tensors]
    return export(model, interface.call_with(tensors))


def _foreign_types(templates: Iterable[Template]) -> list[type]:
    """The containers that torch's pytree does not know."""
    branches = [template for template in templates if isinstance(template, Branch)]
    foreign = [
        b.kind for b in branches if b.kind not in pytree.SUPPORTED_NODES and not issubclass(b.kind, tuple)
    ]
    return foreign or [kind for branch in branches for kind in _foreign_types(branch.children)]
