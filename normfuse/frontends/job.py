"""What the pipeline asks of a frontend."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol, runtime_checkable

from normfuse.passes.compiler import Compiled
from normfuse.passes.ir.graph import Graph
from normfuse.passes.precision.findings import Narrowing
from normfuse.passes.precision.outliers import Int8Step
from normfuse.passes.precision.quantization import Quantization
from normfuse.passes.regions import Region
from normfuse.passes.remarks import Remark
from normfuse.passes.target import Target

KERNEL_SITE = "normfuse.site"
"""The key of `ops.Kernel.site` in the `meta` of a kernel's node, in either frontend."""


class Compile(Protocol):
    def __call__(
        self, graph: Graph, target: Target, label: str, /, *, skip: Collection[str] = ()
    ) -> Compiled:
        """Runs the passes on one of a model's graphs, but for `skip`. The label tells it from the others."""


@dataclass(frozen=True)
class Calibration:
    """An attempt's host graph, and the inputs to measure its values on."""

    labels: Sequence[str]
    """The labels of the graphs in it that may be rescaled and converted."""
    host: Any
    examples: list[Any]
    is_made_up: bool = False
    """Made-up examples count only for values that no real ones have reached."""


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
    narrowing: Narrowing | None = None
    unchecked: Sequence[str] = ()
    """The keys of the exact rewrites that no region stands for."""
    labels: tuple[str, ...] = ()
    """Those of the graphs that were compiled."""
    int8_steps: Sequence[Int8Step] = ()
    quantization: Quantization | None = None


@dataclass(frozen=True)
class GraphRecord:
    """One graph that was traced from a module's call."""

    remarks: tuple[Remark, ...]
    verdict: Any
    """A `Verdict`, or None if nothing is checked."""
    refusal: str | None = None
    """Why it could not be checked, and so runs as it was traced."""


@dataclass(frozen=True)
class Coverage:
    """How the calls of one module have run, apart from those inside another module's graph."""

    module: str
    """Its name, which is "" for the model itself."""
    optimized: int
    unoptimized: Mapping[str, int]
    """How many calls ran the module's own code or a graph as it was traced, by the reason.

    Its children may have run optimized.
    """
    graphs: tuple[GraphRecord, ...]


class Rewritable(Protocol):
    target: str

    def attempt(self, compile_: Compile) -> Attempt: ...


class Narrowable(Rewritable, Protocol):
    def start_narrowing(self, attempt: Attempt, dtype: str, samples: Sequence[Any]) -> list[Calibration]:
        """What to measure of an attempt. Later ones are rescaled, and converted unless to float32."""


class LaterGraph(Narrowable, Protocol):
    def pair(self, model: Any) -> tuple[Any, Any, Any] | None:
        """The original, an attempt's model and inputs, as the verifier takes them. None without data."""


class GraphOptimizer(Protocol):
    @property
    def narrows(self) -> bool:
        """Whether it rescales or converts."""

    @property
    def converts(self) -> bool: ...

    def __call__(self, graph: LaterGraph, /) -> tuple[Attempt, Any]:
        """Rewrites and checks a graph that a model meets after `optimize`. Also gives the verdict."""

    def to_dict(self) -> dict[str, Any]:
        """Its options, as a saved module holds them."""

    def converting_to(self, dtype: str | None) -> "GraphOptimizer":
        """One like it, for another narrow type. With None it keeps the types, and only rescales."""


class Job(Narrowable, Protocol):
    """A private copy of the user's model, which can be rewritten any number of times."""

    original: Any

    def release(self) -> None:
        """Lets go of all of the original that the result does not need. No attempt follows."""

    def deliver(self, model: Any) -> Any:
        """An attempt's model, as the kind of thing that the user gave."""

    def save(self, model: Any, path: Path) -> list[Path]:
        """Write an attempt's or a delivered model, and return the files."""


@runtime_checkable
class LiveJob(Job, Protocol):
    """The job of a module, which goes on after `optimize`."""

    def pair(self, model: Any, example_inputs: Any) -> tuple[Any, Any, Any]:
        """The original, an attempt's model and inputs, as the verifier takes them."""

    def finish(self, verdict: Any) -> Callable[[], list[Coverage]]:
        """Ends the check. The result tells how the model's calls have run since."""

    def plain_source(self) -> tuple[Any, Any]:
        """An unoptimized copy of the model as it is now, and the example call or function for it."""
