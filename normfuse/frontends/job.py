"""What the pipeline asks of a frontend."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

from normfuse.passes.compiler import Compiled
from normfuse.passes.ir.graph import Graph
from normfuse.passes.regions import Region
from normfuse.passes.remarks import Remark
from normfuse.passes.target import Target

KERNEL_SITE = "normfuse.site"
"""The key of `ops.Kernel.site` in the `meta` of a kernel's node, in either frontend."""

Compile = Callable[[Graph, Target, str], Compiled]
"""Runs the passes on one of a model's graphs. The string tells it from the others."""


@dataclass(frozen=True)
class Change:
    """A host graph before and after, with the inputs to run it on."""

    before: Any
    after: Any
    regions: Sequence[Region]
    inputs: Any


@dataclass(frozen=True)
class Attempt:
    model: Any
    """In the form that the verifier takes."""
    remarks: Sequence[Remark]
    notes: Sequence[str]
    changes: Sequence[Change]


class Job(Protocol):
    """A private copy of the user's model, which can be rewritten any number of times."""

    original: Any
    target: str

    def attempt(self, compile_: Compile) -> Attempt: ...

    def deliver(self, model: Any) -> Any:
        """An attempt's model, as the kind of thing that the user gave."""

    def save(self, model: Any, path: Path) -> list[Path]:
        """Write an attempt's or a delivered model, and return the files."""
