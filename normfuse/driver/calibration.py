"""Measures the ranges in the graphs that the exact passes write, for later attempts to rescale."""

import math
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import nullcontext, suppress
from dataclasses import astuple, dataclass, field
from os import PathLike
from typing import Any

from normfuse.errors import NormfuseError
from normfuse.frontends.job import Calibration
from normfuse.passes.compiler import Compiled
from normfuse.passes.ir import ops
from normfuse.passes.ir.graph import Graph, Node
from normfuse.passes.precision.convert import ConvertedGraph, Precision
from normfuse.passes.precision.findings import Conversion, LossyOperator, RangeFindings
from normfuse.passes.precision.laws import FLOAT32
from normfuse.passes.precision.ranges import Reach, TensorRange
from normfuse.passes.precision.windows import HEADROOM_FOR_GUESSES, WANTED_HEADROOM
from normfuse.report.progress import stage
from normfuse.verification import load_inputs, measure_magnitudes
from normfuse.verification.inputs.signature import Shapes

_HELD_OUT = 1 / 4
_MEASURED = (FLOAT32, "float16")


Place = tuple[Any, ...]
"""A key for a value's place in the user's model. It is the same in every graph traced from that model."""
Peaks = dict[Place, TensorRange]


@dataclass
class Calibrator:
    """Tells each compilation of a model's graphs what to do about precision, and collects what it did."""

    dtype: str
    """The type to convert to. Float32 means to rescale only."""
    shapes: Shapes | None
    seen: Peaks = field(default_factory=dict)
    """The ranges measured in all of a module's graphs, which are pooled because each sees few calls."""
    converted: dict[str, ConvertedGraph] = field(default_factory=dict)
    """What the latest attempt converted in each graph, by the graph's label."""
    _precisions: dict[str, Precision] = field(default_factory=dict)
    _places: dict[str, dict[str, Place]] = field(default_factory=dict)
    _layer_types: dict[str, list[str | None]] = field(default_factory=dict)
    _examples: int = 0

    def precision(self, label: str) -> Precision:
        return self._precisions.get(label, Precision())

    def note(self, label: str, graph: Graph, compiled: Compiled) -> None:
        if compiled.converted:
            self.converted[label] = compiled.converted
            return
        self._places[label] = dict(_places(graph, compiled.nodes))
        layers = (node for node in graph.original if isinstance(node.op, ops.Linear) and node.y.is_float)
        self._layer_types[label] = [node.y.dtype for node in layers]

    def measure(self, calibrations: Sequence[Calibration]) -> None:
        """Measure the ranges in the latest unconverted attempt.

        Every attempt after this call is converted.
        """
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
    def choices(self) -> list[LossyOperator]:
        return [choice for each in self.converted.values() for choice in each.choices]

    def outcome(self) -> Conversion:
        findings = sum((each.findings for each in self.converted.values()), RangeFindings())
        converts = self.dtype != FLOAT32
        return Conversion(self.dtype if converts else "float16", converts, self._examples, findings)

    def _ranges(self, calibration: Calibration) -> dict[str, TensorRange]:
        places = {name: place for label in calibration.labels for name, place in self._places[label].items()}
        is_made_up = calibration.is_made_up
        wanted = {name for name, place in places.items() if not (is_made_up and place in self.seen)}
        found: dict[str, TensorRange] = {}
        with stage("Measuring ranges"), suppress(NormfuseError) if is_made_up else nullcontext():
            found |= measure_magnitudes(calibration.graph, wanted, calibration.examples, self.shapes)
        self._examples = max(self._examples, len(calibration.examples))
        for name in () if is_made_up else places.keys() & found.keys():
            self.seen[places[name]] = self.seen.get(places[name], found[name]) | found[name]
        return found

    def _check_types(self, calibration: Calibration) -> None:
        wanted = "float16" if self.dtype == FLOAT32 else self.dtype
        types = [dtype for label in calibration.labels for dtype in self._layer_types[label]]
        if types and not any(dtype in (FLOAT32, wanted) for dtype in types):
            raise NormfuseError(
                f"The model's layers are {types[0]}, and only float32 is rescaled or converted, "
                "so start from the model in float32."
            )


def _places(graph: Graph, nodes: Sequence[Node]) -> Iterator[tuple[str, Place]]:
    """Yield the name and `Place` of each run-time float value: its layer, its operator and their count."""
    counts = Counter[tuple[str, str]]()
    for node in nodes:
        inputs = (value for value in node.operands if value in graph.inputs)
        values = [
            each for each in (*node.outputs, *inputs) if each.dtype in _MEASURED and not each.is_constant
        ]
        key = node.name, node.operator
        counts[key] += bool(values)
        for index, value in enumerate(values):
            if value.origin is not None or value.has_fixed_name:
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
