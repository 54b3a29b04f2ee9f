"""Kernels built ahead of time: programs for one architecture, which run with no compiler."""

from collections.abc import Iterable, Iterator
from dataclasses import replace
from itertools import chain, combinations
from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING

from normfuse.formats import cuda_bundle
from normfuse.formats.cuda_program import Program
from normfuse.formats.kernel_spec import decode
from normfuse.formats.variant import Variant
from normfuse.kernels.cuda import nvrtc
from normfuse.kernels.cuda.build import programs_for
from normfuse.kernels.cuda.candidates import candidates
from normfuse.passes.spec import KernelSpec
from normfuse.support.atomic import all_or_nothing

if TYPE_CHECKING:
    from torch.export import ExportedProgram

_loaded: dict[tuple[Variant, int], Program] = {}


_MOST_MIXED = 4
"""The most broadcast operands for which a bundle holds every mix of uniform and not, as each doubles it."""


def variants_for(specs: Iterable[KernelSpec]) -> Iterator[Variant]:
    """Yield every variant that a call of `specs` may need, whatever its strides and its schedule."""
    for spec in chain.from_iterable(map(candidates, specs)):
        spec = replace(spec, pads=(), pad_mode="zeros")
        yield Variant(spec, "last")
        counts = range(len(spec.tensors) + 1) if len(spec.tensors) <= _MOST_MIXED else (0, len(spec.tensors))
        for count in () if spec.needs_rows else counts:
            yield from (Variant(spec, "first", uniform) for uniform in combinations(spec.tensors, count))


def specs_in(program: "ExportedProgram") -> Iterator[KernelSpec]:
    """Yield the spec of each kernel call in an optimized torch program."""
    for module in program.graph_module.modules():
        for node in module.graph.nodes if hasattr(module, "graph") else ():
            if getattr(node.target, "namespace", None) == "normfuse" and isinstance(node.args[0], str):
                yield decode(node.args[0])


def write(variants: Iterable[Variant], architecture: str, path: Path) -> int:
    """Build each variant for an architecture such as "sm_90", and return how many there were."""
    nvrtc.check_architecture(architecture)
    programs = programs_for(list(variants), architecture)
    with all_or_nothing(path) as staged:
        cuda_bundle.write(programs, architecture, staged)
    return len(programs)


def load(path: str | PathLike[str]) -> None:
    """Let this process's operators use a bundle's kernels. A bundle is code: load only one that you trust."""
    programs, capability = cuda_bundle.read(path)
    _loaded.update({(variant, capability): program for variant, program in programs.items()})


def is_loaded() -> bool:
    return bool(_loaded)


def find(variant: Variant, capability: int) -> Program | None:
    """A loaded program for this variant.

    A cubin also runs on later capabilities of the same major version.
    """
    for built_for in range(capability, capability // 10 * 10 - 1, -1):
        if program := _loaded.get((variant, built_for)):
            return program
    return None
