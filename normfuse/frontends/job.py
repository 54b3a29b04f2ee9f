"""What the pipeline asks of a frontend."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol, runtime_checkable

from normfuse.passes.compiler import Compiled
from normfuse.passes.ir.graph import Graph
from normfuse.passes.precision.findings import Conversion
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
        """Run the passes, except those in `skip`, on the graph of a model that `label` identifies."""


@dataclass(frozen=True)
class Calibration:
    """An attempt's ONNX or fx graph, and the inputs to measure its values on."""

    labels: Sequence[str]
    """The labels of the graphs in `graph` that may be rescaled and converted."""
    graph: Any
    examples: list[Any]
    is_made_up: bool = False
    """True for generated examples, which count only for values that no real example has reached."""


@dataclass(frozen=True)
class Change:
    """An ONNX or fx graph before and after rewriting, with the inputs to run it on."""

    before: Any
    after: Any
    regions: Sequence[Region]
    inputs: Any


@dataclass(frozen=True)
class Attempt:
    model: Any
    """The rewritten model, in the form that the verifier takes."""
    remarks: Sequence[Remark]
    notes: Sequence[str]
    changes: Sequence[Change]
    conversion: Conversion | None = None
    unchecked: Sequence[str] = ()
    """The keys of the exact rewrites that no region stands for."""
    labels: tuple[str, ...] = ()
    """The labels of the graphs that were compiled."""
    int8_steps: Sequence[Int8Step] = ()
    quantization: Quantization | None = None


@dataclass(frozen=True)
class GraphRecord:
    """The remarks and the verdict for one graph that was traced from a module's call."""

    remarks: tuple[Remark, ...]
    verdict: Any
    """A `Verdict`, or None if nothing is checked."""
    refusal: str | None = None
    """Why the graph could not be checked, and so runs as it was traced."""


@dataclass(frozen=True)
class Coverage:
    """How the calls of one module have run, apart from those inside another module's graph."""

    module: str
    """The module's name, which is "" for the model itself."""
    optimized: int
    unoptimized: Mapping[str, int]
    """How many calls ran the module's own code or a graph as it was traced, by the reason.

    Its children may have run optimized.
    """
    graphs: tuple[GraphRecord, ...]


class Rewritable(Protocol):
    target: str

    def attempt(self, compile_: Compile) -> Attempt: ...


class Convertible(Rewritable, Protocol):
    def start_conversion(self, attempt: Attempt, dtype: str, samples: Sequence[Any]) -> list[Calibration]:
        """Return the graphs of `attempt` whose ranges are to be measured.

        Later attempts are rescaled, and converted unless `dtype` is float32.
        """


class LaterGraph(Convertible, Protocol):
    def pair(self, model: Any) -> tuple[Any, Any, Any] | None:
        """The original, an attempt's model and inputs, as the verifier takes them. None without data."""


class GraphOptimizer(Protocol):
    @property
    def is_for_half(self) -> bool:
        """True if the optimizer rescales or converts."""

    @property
    def converts(self) -> bool: ...

    def __call__(self, graph: LaterGraph, /) -> tuple[Attempt, Any]:
        """Rewrite and check a graph that a model meets after `optimize`.

        Return the attempt and its verdict.
        """

    def to_dict(self) -> dict[str, Any]:
        """The optimizer's options, as a saved module holds them."""

    def converting_to(self, dtype: str | None) -> "GraphOptimizer":
        """A copy that converts to `dtype`. With None it keeps the types, and only rescales."""


class Job(Convertible, Protocol):
    """A private copy of the user's model, which can be rewritten any number of times."""

    original: Any

    def release(self) -> None:
        """Free whatever the result does not need of the original. No attempt may follow."""

    def deliver(self, model: Any) -> Any:
        """An attempt's model, as the kind of thing that the user gave."""

    def save(self, model: Any, path: Path) -> list[Path]:
        """Write an attempt's or a delivered model, and return the files."""


@runtime_checkable
class LiveJob(Job, Protocol):
    """The job of a module, which keeps tracing and rewriting graphs after `optimize` has returned."""

    def pair(self, model: Any, example_inputs: Any) -> tuple[Any, Any, Any]:
        """The original, an attempt's model and inputs, as the verifier takes them."""

    def finish(self, verdict: Any) -> Callable[[], list[Coverage]]:
        """End the check, and return a function that tells how the model's calls have run since."""

    def plain_source(self) -> tuple[Any, Any]:
        """An unoptimized copy of the model as it is now, and the example call or function for it."""
