"""Float16 and bfloat16: measure the graphs that the exact passes write, for later attempts to rescale."""

import math
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import nullcontext, suppress
from dataclasses import astuple, dataclass, field, replace
from os import PathLike
from typing import Any

from normfuse.errors import NormfuseError
from normfuse.frontends.job import Calibration
from normfuse.passes.compiler import Compiled
from normfuse.passes.ir import ops
from normfuse.passes.ir.graph import Graph, Node
from normfuse.passes.precision.findings import Narrowing, NarrowOperator, RangeFindings
from normfuse.passes.precision.laws import WIDE
from normfuse.passes.precision.narrow import Narrowed, Precision
from normfuse.passes.precision.ranges import Reach, TensorRange
from normfuse.passes.precision.windows import HEADROOM_FOR_GUESSES, WANTED_HEADROOM
from normfuse.passes.remarks import WideReason
from normfuse.report.progress import stage
from normfuse.verification import Status, Verdict, load_inputs, measure_magnitudes
from normfuse.verification.inputs.signature import Shapes

_HELD_OUT = 1 / 4
_MEASURED = (WIDE, "float16")
_MOST_NAMED = 6


class Unfit(NormfuseError):
    """The converted model failed its check, or could not be judged."""

    def __init__(self, verdict: Verdict, dtype: str, needed: Sequence[NarrowOperator] = ()) -> None:
        """`needed` are the operators that a search has found to be too sensitive."""
        self.verdict, cause = verdict, verdict.cause
        if needed:
            costliest = sorted(needed, key=lambda each: -each.work)
            cause += f" These layers are too sensitive for it: {_some(each.name for each in costliest)}."
        steps = ["keep further layers in float32 with --skip"]
        if all(each.error != math.inf for each in verdict.outputs):
            steps.append("allow more with --max-error")
        if any(case.startswith("generated") for case in verdict.cases):
            steps.append("measure on real data with --inputs")
        super().__init__(f"The model does not hold up in {dtype}. {cause} You can {', or '.join(steps)}.")


class TooSensitive(NormfuseError):
    """The model misses its budget with every operator in float32, by the rounding of the exact rewrites."""

    def __init__(self, narrowing: Narrowing, overrun: float) -> None:
        phases = [each.name for each in narrowing.findings.wide if each.reason is WideReason.POSITION]
        where = f" Phases or indices amplify rounding in: {_some(phases)}." if phases else ""
        super().__init__(
            f"The model is too sensitive to be judged in {narrowing.dtype}: float32's own rounding in the "
            f"rewritten norms gives {overrun:.3g} times the error budget.{where} You can leave the norms as "
            "they are with --skip for each of bake, fold, merge and fuse, or allow more with --max-error."
        )


def _some(names: Iterable[str]) -> str:
    distinct = list(dict.fromkeys(names))
    more = f" and {len(distinct) - _MOST_NAMED:,} more" * (len(distinct) > _MOST_NAMED)
    return ", ".join(distinct[:_MOST_NAMED]) + more


def is_refused(verdict: Verdict) -> bool:
    """Whether a conversion missed its budget, or has an output that is too noisy to judge."""
    unjudged = (each for each in verdict.outputs if each.status is Status.INCONCLUSIVE)
    return verdict.status is Status.DIFFERENT or any(math.isnan(each.relative_error) for each in unjudged)


def on_guessed_ranges(verdict: Verdict) -> Verdict:
    """A pass says little about a model whose real inputs may reach further than any that were generated."""
    if not verdict:
        return verdict
    cause = (
        "It holds on generated inputs, but its ranges come from those alone, and real ones may overflow, "
        f"so give some with --inputs. {verdict.cause}"
    )
    return replace(verdict, status=Status.INCONCLUSIVE, cause=cause.strip())


Place = tuple[Any, ...]
"""Where a value is in the user's model, which is the same in all the graphs that are traced from it."""
Peaks = dict[Place, TensorRange]


@dataclass
class Narrower:
    """Tells each compilation of a model's graphs what to do about precision, and collects what it did."""

    dtype: str
    """What to convert to. It is float32 to rescale only."""
    shapes: Shapes | None
    seen: Peaks = field(default_factory=dict)
    """A module's graph is measured on few calls, and takes the peaks of its other graphs into account."""
    narrowed: dict[str, Narrowed] = field(default_factory=dict)
    """What the latest attempt did, by label."""
    _precisions: dict[str, Precision] = field(default_factory=dict)
    _places: dict[str, dict[str, Place]] = field(default_factory=dict)
    _layer_types: dict[str, list[str | None]] = field(default_factory=dict)
    _examples: int = 0

    def precision(self, label: str) -> Precision:
        return self._precisions.get(label, Precision())

    def note(self, label: str, graph: Graph, compiled: Compiled) -> None:
        if compiled.narrowed:
            self.narrowed[label] = compiled.narrowed
            return
        self._places[label] = dict(_places(graph, compiled.nodes))
        layers = (node for node in graph.original if isinstance(node.op, ops.Linear) and node.y.is_float)
        self._layer_types[label] = [node.y.dtype for node in layers]

    def measure(self, calibrations: Sequence[Calibration]) -> None:
        """Measure the latest attempt that was not narrowed. All later ones are."""
        for calibration in calibrations:
            self._check_types(calibration)
        # Bfloat16 has the range of float32.
        measured = [None if self.dtype == "bfloat16" else self._ranges(each) for each in calibrations]
        for calibration, ranges in zip(calibrations, measured, strict=True):
            for label in calibration.labels:
                headroom = WANTED_HEADROOM if calibration.examples else HEADROOM_FOR_GUESSES
                self._precisions[label] = Precision(self.dtype, ranges, headroom)
                for name, place in self._places[label].items():
                    if ranges is not None and (seen := self.seen.get(place)):
                        ranges[name] = ranges[name].reaching(seen) if name in ranges else seen

    @property
    def choices(self) -> list[NarrowOperator]:
        return [choice for each in self.narrowed.values() for choice in each.choices]

    def outcome(self) -> Narrowing:
        findings = sum((each.findings for each in self.narrowed.values()), RangeFindings())
        converts = self.dtype != WIDE
        return Narrowing(self.dtype if converts else "float16", converts, self._examples, findings)

    def _ranges(self, calibration: Calibration) -> dict[str, TensorRange]:
        places = {name: place for label in calibration.labels for name, place in self._places[label].items()}
        is_made_up = calibration.is_made_up
        wanted = {name for name, place in places.items() if not (is_made_up and place in self.seen)}
        found: dict[str, TensorRange] = {}
        with stage("Measuring ranges"), suppress(NormfuseError) if is_made_up else nullcontext():
            found |= measure_magnitudes(calibration.host, wanted, calibration.examples, self.shapes)
        self._examples = max(self._examples, len(calibration.examples))
        for name in () if is_made_up else places.keys() & found.keys():
            self.seen[places[name]] = self.seen.get(places[name], found[name]) | found[name]
        return found

    def _check_types(self, calibration: Calibration) -> None:
        wanted = "float16" if self.dtype == WIDE else self.dtype
        types = [dtype for label in calibration.labels for dtype in self._layer_types[label]]
        if types and not any(dtype in (WIDE, wanted) for dtype in types):
            raise NormfuseError(
                f"The model's layers are {types[0]}, and only float32 is rescaled or converted, "
                "so start from the model in float32."
            )


def _places(graph: Graph, nodes: Sequence[Node]) -> Iterator[tuple[str, Place]]:
    """Each run-time float value with its layer, its operator, and a count of those in the layer."""
    counts = Counter[tuple[str, str]]()
    for node in nodes:
        inputs = (value for value in node.operands if value in graph.inputs)
        values = [
            each for each in (*node.outputs, *inputs) if each.dtype in _MEASURED and not each.is_constant
        ]
        key = node.name, node.operator
        counts[key] += bool(values)
        for index, value in enumerate(values):
            if value.host is not None or value.has_fixed_name:
                yield value.name, (*key, counts[key], index, value in graph.inputs)


def encode_peaks(peaks: Peaks) -> list[tuple[Any, ...]]:
    return [
        (place, astuple(magnitude.whole), astuple(magnitude.unmasked)) for place, magnitude in peaks.items()
    ]


def decode_peaks(rows: Iterable[tuple[Any, ...]]) -> Peaks:
    return {place: TensorRange(Reach(*whole), Reach(*unmasked)) for place, whole, unmasked in rows}


def without_held_out(samples: Sequence[Any]) -> Sequence[Any]:
    """The samples but for the last quarter, which is left for the check."""
    return samples[: len(samples) - math.ceil(len(samples) * _HELD_OUT)]


def loaded(samples: Iterable[Any]) -> list[Any]:
    return [load_inputs(each) if isinstance(each, str | PathLike) else each for each in samples]
