"""A zip file of programs for one GPU architecture, with a manifest that says which variant each one is."""

import ast
import json
import zipfile
from collections.abc import Callable, Mapping
from os import PathLike
from typing import Any

from normfuse.errors import NormfuseError
from normfuse.formats.cuda_program import Program
from normfuse.formats.kernel_spec import decode, encode, from_version_1
from normfuse.formats.variant import Variant

VERSION = 3
"""The bundle version. Raise it if an older reader would misread a `Program`, or call its kernels wrongly."""

_MANIFEST = "normfuse-bundle.json"


def write(programs: Mapping[Variant, Program], architecture: str, path: PathLike[str]) -> None:
    kernels = {variant.symbol: {**vars(variant), "spec": encode(variant.spec)} for variant in programs}
    with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr(
            _MANIFEST, json.dumps({"version": VERSION, "architecture": architecture, "kernels": kernels})
        )
        for variant, program in programs.items():
            archive.writestr(variant.symbol, program.to_bytes())


def read(path: str | PathLike[str]) -> tuple[dict[Variant, Program], int]:
    """Read a bundle. Returns its programs and their compute capability."""
    try:
        with zipfile.ZipFile(path) as archive:
            manifest = json.loads(archive.read(_MANIFEST))
            if manifest["version"] not in _READERS:
                raise NormfuseError(
                    f"{path} is a bundle of version {manifest['version']} and this normfuse reads "
                    f"1 to {VERSION}, so build it again with `normfuse kernels`."
                )
            read_variant = _READERS[manifest["version"]]
            programs = {
                read_variant(stated): Program.from_bytes(archive.read(name))
                for name, stated in manifest["kernels"].items()
            }
            return programs, int(manifest["architecture"].removeprefix("sm_"))
    except (NormfuseError, MemoryError):
        raise
    except Exception as error:  # Damage can surface in zipfile, zlib, json or ast, as nearly any error.
        raise NormfuseError(
            f"{path} is not a readable kernel bundle ({error}); build one with `normfuse kernels`."
        ) from error


def _read_variant(stated: dict[str, Any]) -> Variant:
    fields = {name: _as_tuples(value) for name, value in stated.items()}
    return Variant(**{**fields, "spec": decode(stated["spec"])})


def _as_tuples(value: Any) -> Any:
    return tuple(map(_as_tuples, value)) if isinstance(value, list) else value


def _read_version_1(stated: str) -> Variant:
    """Parse a variant of version 1, stored as text like `Variant(spec=KernelSpec(...), ...)`.

    It is never run.
    """

    def value(node: ast.expr) -> Any:
        if isinstance(node, ast.Call):
            return {keyword.arg: value(keyword.value) for keyword in node.keywords}
        return ast.literal_eval(node)

    fields = value(ast.parse(stated, mode="eval").body)
    return Variant(**{**fields, "spec": from_version_1(**fields["spec"])})


_READERS: dict[int, Callable[[Any], Variant]] = {1: _read_version_1, 2: _read_variant, 3: _read_variant}
"""Each version's variant reader. Version 3 only adds fields to programs, whose defaults suit older ones."""
