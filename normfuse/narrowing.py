"""Float16 and bfloat16: measure a graph that the exact passes have written, then rescale and convert it."""

import math
from collections import Counter, defaultdict, deque
from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import nullcontext, suppress
from dataclasses import astuple, dataclass, field, replace
from os import PathLike
from typing import Any

from normfuse.errors import NormfuseError
from normfuse.passes.ir import ops
from normfuse.passes.ir.graph import Graph
from normfuse.passes.narrow import narrow
from normfuse.passes.precision.editing import Editor
from normfuse.passes.precision.findings import Narrowing, RangeFindings
from normfuse.passes.precision.operations import WIDE, Operation, WideReason
from normfuse.passes.precision.ranges import Reach, TensorRange
from normfuse.passes.remarks import Outcome, Reason, Remark
from normfuse.report.progress import stage
from normfuse.verification import Verdict, load_inputs, measure_magnitudes
from normfuse.verification.inputs.signature import Shapes

_HELD_OUT = 1 / 4


class Unfit(NormfuseError):
    """The narrowed model failed its check."""

    def __init__(self, verdict: Verdict, dtype: str | None) -> None:
        if dtype is None:
            super().__init__(f"The rescaled model failed its check, so please report it. {verdict.cause}")
        else:
            steps = ["keep the sensitive layers in float32 with --skip"]
            if all(each.error < math.inf for each in verdict.outputs):
                steps.append("allow more with --max-error")
            if any(case.startswith("generated") for case in verdict.cases):
                steps.append("measure on real data with --inputs")
            super().__init__(
                f"The model does not hold up in {dtype}. {verdict.cause} You can {', or '.join(steps)}."
            )


Peaks = dict[tuple[Any, ...], TensorRange]
"""By a value's place in the user's model, which is the same in all the graphs that are traced from it."""


@dataclass
class Narrower:
    """What a frontend calls for each of a model's graphs."""

    dtype: str
    skip: Collection[str]
    shapes: Shapes | None
    seen: Peaks = field(default_factory=dict)
    """A module's graph is measured on few calls, and takes the peaks of its other graphs into account."""
    _measured: dict[Any, dict[str, TensorRange]] = field(default_factory=dict)
    _findings: RangeFindings = field(default_factory=RangeFindings)
    _examples: int = 0

    def measure(self, graph: Graph, host: Any, examples: list[Any], *, is_made_up: bool = False) -> None:
        self._check_types(graph)
        if self.dtype == "bfloat16":  # It has the range of float32.
            return
        wanted = {value.name for value in graph.values.values() if not value.is_constant}
        if is_made_up:
            wanted -= {name for name, place in _places(graph) if place in self.seen}
        found = self._measured[host] = {}
        with stage("Measuring ranges"), suppress(NormfuseError) if is_made_up else nullcontext():
            found |= measure_magnitudes(host, wanted, examples, self.shapes)
        self._examples = max(self._examples, len(examples))
        for name, place in () if is_made_up else _places(graph):
            if name in found:
                self.seen[place] = self.seen.get(place, found[name]) | found[name]

    def __call__(self, graph: Graph, operations: Iterable[Operation], editor: Editor, host: Any, /) -> None:
        measured = None
        if self.dtype != "bfloat16":
            measured = self._measured[host]
            for name, place in _places(graph):
                if seen := self.seen.get(place):
                    measured[name] = measured[name].reaching(seen) if name in measured else seen
        with stage("Rescaling" if self.dtype == WIDE else f"Converting to {self.dtype}"):
            self._findings += narrow(graph, operations, editor, self.dtype, measured, self.skip)

    def outcome(self, later: Iterable[Remark] = ()) -> Narrowing:
        """`later` are the remarks of fusing. A norm that became a kernel is no float32 operator any more."""
        fused = {remark.name for remark in later if remark.outcome is Outcome.FUSED}
        wide = (
            w for w in self._findings.wide if w.reason is not WideReason.STATISTICS or w.norm not in fused
        )
        converts, findings = self.dtype != WIDE, replace(self._findings, wide=tuple(wide))
        return Narrowing(self.dtype if converts else "float16", converts, self._examples, findings)

    def _check_types(self, graph: Graph) -> None:
        wanted = "float16" if self.dtype == WIDE else self.dtype
        layers = [node for node in graph.original if isinstance(node.op, ops.Linear) and node.y.is_float]
        if layers and not any(node.y.dtype in (WIDE, wanted) for node in layers):
            raise NormfuseError(
                f"The model's layers are {layers[0].y.dtype}, and only float32 is rescaled or converted, "
                "so start from the model in float32."
            )


def _places(graph: Graph) -> Iterator[tuple[str, tuple[Any, ...]]]:
    """Each run-time float32 value with its layer, its operator, and a count of those in the layer."""
    counts = Counter[tuple[str, str]]()
    for node in graph.original:
        inputs = (value for value in node.operands if value in graph.inputs)
        values = [each for each in (*node.outputs, *inputs) if each.dtype == WIDE and not each.is_constant]
        key = node.name, node.operator
        counts[key] += bool(values)
        for index, value in enumerate(values):
            yield value.name, (*key, counts[key], index, value in graph.inputs)


def encode_peaks(peaks: Peaks) -> list[tuple[Any, ...]]:
    return [(place, *astuple(magnitude)) for place, magnitude in peaks.items()]


def decode_peaks(rows: Iterable[tuple[Any, ...]]) -> Peaks:
    return {place: TensorRange(Reach(*whole), Reach(*unmasked)) for place, whole, unmasked in rows}


def samples_to_measure(samples: Sequence[Any] | None, *, holds_out: bool) -> Iterator[list[Any]]:
    """First without the last quarter, which is left for the check. If that check fails, all of them."""
    given = list(samples or ())
    for count in dict.fromkeys([len(given) - math.ceil(len(given) * _HELD_OUT) * holds_out, len(given)]):
        yield loaded(given[:count])


def loaded(samples: Iterable[Any]) -> list[Any]:
    return [load_inputs(each) if isinstance(each, str | PathLike) else each for each in samples]


def final_remarks(before: Sequence[Remark], after: Sequence[Remark]) -> list[Remark]:
    """The remarks of the exact passes, with what fusing into kernels has made of each norm since."""
    later = defaultdict[str, deque[Remark]](deque)
    for remark in after:
        later[remark.name].append(remark)

    def final(remark: Remark) -> Remark:
        if remark.outcome in (Outcome.FOLDED, Outcome.BAKED) or not later[remark.name]:
            return remark
        last = replace(later[remark.name].popleft(), kind=remark.kind)
        if last.reason is Reason.SKIPPED or (last.reason and remark.outcome is Outcome.FUSED):
            return remark
        return last

    return list(map(final, before))
