"""Picks the way of rewriting that the options ask for. An optimized module keeps it, also when saved."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from normfuse.driver import calibration
from normfuse.driver.attempts import Pair, rewrite_and_check
from normfuse.driver.float16 import rewrite_for_half
from normfuse.driver.options import Options
from normfuse.formats import saved_module
from normfuse.frontends.job import Attempt, Convertible, GraphOptimizer, LaterGraph
from normfuse.verification import Verdict


@dataclass(frozen=True)
class Optimizer:
    """Rewrites graphs as the options ask. An optimized module keeps one for later calls and new weights."""

    options: Options
    peaks: calibration.Peaks = field(default_factory=dict)

    @property
    def is_for_half(self) -> bool:
        return self.options.is_for_half

    @property
    def converts(self) -> bool:
        return self.options.dtype is not None

    def __call__(self, graph: LaterGraph) -> tuple[Attempt, Verdict | None]:
        options = replace(self.options, gates=self.options.gates.for_inner_graphs())
        return replace(self, options=options).rewrite(graph, graph.pair, None, tries_kernels=True)

    def rewrite(
        self, job: Convertible, pair: Pair, samples: Any, *, tries_kernels: bool
    ) -> tuple[Attempt, Verdict | None]:
        if self.options.is_for_int8:
            from normfuse.driver.int8.rewriting import rewrite_for_int8

            return rewrite_for_int8(job, self.options, pair, samples, tries_kernels=tries_kernels)
        if self.is_for_half:
            return rewrite_for_half(
                job, self.options, pair, samples, peaks=self.peaks, tries_kernels=tries_kernels
            )
        return rewrite_and_check(job, self.options, pair, samples, tries_kernels=tries_kernels)

    def converting_to(self, dtype: str | None) -> "Optimizer":
        return replace(
            self, options=replace(self.options, dtype=dtype, ready_for=None if dtype else "float16")
        )

    def to_dict(self) -> dict[str, Any]:
        options = self.options.to_dict() | {"is_rescaled": self.options.is_rescaled}
        return saved_module.encode(options, calibration.encode_peaks(self.peaks))


def restore_optimizer(record: Mapping[str, Any]) -> GraphOptimizer:
    """Rebuild the optimizer of a saved module from its record."""
    options, peaks = saved_module.decode(record)
    return Optimizer(Options.of(**options), calibration.decode_peaks(peaks))


def restore_forward(record: Mapping[str, Any], *parts: Any) -> Any:
    from normfuse.modules import forward

    return forward.restore(restore_optimizer(record), record, *parts)
