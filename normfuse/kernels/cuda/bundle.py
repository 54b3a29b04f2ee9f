"""Kernels built ahead of time: a zip file of programs for one architecture, which run with no compiler."""

import ast
import json
import zipfile
import zlib
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from itertools import chain, combinations
from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING, Any

from normfuse.atomic import all_or_nothing
from normfuse.errors import NormfuseError
from normfuse.kernels.cuda import nvrtc
from normfuse.kernels.cuda.build import program_for
from normfuse.kernels.cuda.candidates import candidates
from normfuse.kernels.cuda.program import Program
from normfuse.kernels.variant import Variant
from normfuse.passes.spec import KernelSpec
from normfuse.runtime.encoding import decode, encode

if TYPE_CHECKING:
    from torch.export import ExportedProgram

VERSION = 2
"""Rises when an older reader would misread a `Program`, or call its kernels in the wrong way."""

_MANIFEST = "normfuse-bundle.json"
_loaded: dict[tuple[Variant, int], Program] = {}


def variants_for(specs: Iterable[KernelSpec]) -> Iterator[Variant]:
    """Each variant that a call may turn out to need, whatever its strides and whichever schedule wins."""
    for spec in chain.from_iterable(map(candidates, specs)):
        yield (rows := Variant(spec, "last"))
        if spec.kind == "group" and spec.axis == 1:
            yield replace(rows, transposes=True)
        for count in range(len(rows.strided) + 1):
            yield from (Variant(spec, "first", uniform) for uniform in combinations(rows.strided, count))


def specs_in(program: "ExportedProgram") -> Iterator[KernelSpec]:
    """Those of an optimized torch program's kernels."""
    for module in program.graph_module.modules():
        for node in module.graph.nodes if hasattr(module, "graph") else ():
            if getattr(node.target, "namespace", None) == "normfuse":
                yield decode(node.args[0])


def write(variants: Iterable[Variant], architecture: str, path: Path) -> int:
    """Build each variant for an architecture such as "sm_90", and return how many there were."""
    nvrtc.check_architecture(architecture)
    by_symbol = {variant.symbol: variant for variant in variants}
    contents = {
        symbol: {**vars(variant), "spec": encode(variant.spec)} for symbol, variant in by_symbol.items()
    }
    with all_or_nothing(path) as staged, zipfile.ZipFile(staged, "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr(
            _MANIFEST, json.dumps({"version": VERSION, "architecture": architecture, "kernels": contents})
        )
        for symbol, variant in by_symbol.items():
            archive.writestr(symbol, program_for(variant, architecture).to_bytes())
    return len(by_symbol)


def load(path: str | PathLike[str]) -> None:
    """Let this process's operators use a bundle's kernels. A bundle is code: load only one that you trust."""
    try:
        with zipfile.ZipFile(path) as archive:
            manifest = json.loads(archive.read(_MANIFEST))
            if manifest["version"] not in _READERS:
                raise NormfuseError(
                    f"{path} is a bundle of version {manifest['version']} and this normfuse reads "
                    f"1 to {VERSION}, "
                    "so build it again with `normfuse kernels`."
                )
            capability = int(manifest["architecture"].removeprefix("sm_"))
            read_variant = _READERS[manifest["version"]]
            programs = {
                (read_variant(stated), capability): Program.from_bytes(archive.read(name))
                for name, stated in manifest["kernels"].items()
            }
    except (
        OSError,
        EOFError,
        KeyError,
        ValueError,
        TypeError,
        SyntaxError,
        zipfile.BadZipFile,
        zlib.error,
    ) as error:
        raise NormfuseError(
            f"{path} is not a readable kernel bundle ({error}); build one with `normfuse kernels`."
        ) from error
    _loaded.update(programs)


def _read_variant(stated: dict[str, Any]) -> Variant:
    fields = {name: _as_tuples(value) for name, value in stated.items()}
    return Variant(**{**fields, "spec": decode(stated["spec"])})


def _as_tuples(value: Any) -> Any:
    return tuple(map(_as_tuples, value)) if isinstance(value, list) else value


def _read_version_1(stated: str) -> Variant:
    """It holds text such as `Variant(spec=KernelSpec(...), ...)`, which is parsed, never run."""

    def value(node: ast.expr) -> Any:
        if isinstance(node, ast.Call):
            return {keyword.arg: value(keyword.value) for keyword in node.keywords}
        return ast.literal_eval(node)

    fields = value(ast.parse(stated, mode="eval").body)
    return Variant(**{**fields, "spec": KernelSpec(**fields["spec"])})


_READERS: dict[int, Callable[[Any], Variant]] = {1: _read_version_1, 2: _read_variant}


def is_loaded() -> bool:
    return bool(_loaded)


def find(variant: Variant, capability: int) -> Program | None:
    """A cubin runs on its own compute capability, and on later ones of the same major version."""
    for built_for in range(capability, capability // 10 * 10 - 1, -1):
        if program := _loaded.get((variant, built_for)):
            return program
    return None
