"""Numbers at which a model's behaviour changes: bounds, branches, windows and the ends of tables.

Region probes keep shapes, integers and branches as they were in one run, so they never reach these.
"""

import math
import re
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import Any, NamedTuple

import numpy as np

from normfuse.verification.running.operators import ORDERINGS

Origins = frozenset[Hashable]
"""What a value was computed from: the names of inputs, and the marks below."""

_CLIPS = frozenset({"clamp", "clamp_max", "clamp_min", "clip", "max", "maximum", "min", "minimum"})
_BANDS = frozenset({"tril", "trilu", "triu"})
_MAKE_WINDOWS = ORDERINGS | _CLIPS | _BANDS | {"add", "floordiv", "mod", "remainder", "rsub", "sub"}
_NARROWEST_WINDOW = 8
_FROM_A_SHAPE = object()
# Exporters write "to the end" and "unbounded" as a huge number.
_UNBOUNDED = 1e9


class Kind(Enum):
    SLICE = auto()
    SIZE = auto()
    VALUE = auto()
    TABLE = auto()
    """The number of rows of a constant, of which a run reads only some."""
    WINDOW = auto()
    """A distance between positions, or a position, such as the width of local attention."""


class Threshold(NamedTuple):
    kind: Kind
    number: float


@dataclass
class Sighting:
    layer: str
    size: int = 0
    """How far this run goes: the length of the axis, or the rows of the table that it reaches."""
    count: int = 0
    is_in_python: bool = False
    """True if Python code tests the number, in which case it may only guard an assertion."""
    inputs: set[str] = field(default_factory=set)
    sides: set[bool] = field(default_factory=set)
    """For a threshold on a value, the outcomes of the test that were seen."""


class Thresholds(dict[Threshold, Sighting]):
    """The thresholds of one run, gathered from its operators."""

    def note_slice(self, layer: str, size: int, start: float, end: float, origins: Origins) -> None:
        """Record the bounds of a slice that cut nothing in this run. The other bounds show in its outputs."""
        for bound in (abs(start), abs(end)):
            is_idle = bound > size or (bound == size > 0 and start in (0, -size))
            if _inputs(origins) and is_idle and bound < _UNBOUNDED:
                self._sight(Threshold(Kind.SLICE, bound), layer, origins, size)

    def note_size_test(self, layer: str, size: int, bound: float, *, is_in_python: bool = False) -> None:
        """Record a comparison of a size.

        Bounds of 0 and 1 are ignored, as the variations try a batch of one.
        """
        if size > 0 and 1 < bound < _UNBOUNDED:
            self._sight(Threshold(Kind.SIZE, bound), layer, frozenset(), size).is_in_python |= is_in_python

    def note_value_test(self, layer: str, origins: Origins, bound: float, sides: Iterable[bool]) -> None:
        """Record that Python code compared a value computed from the inputs with `bound`."""
        if _inputs(origins) and abs(bound := _number(bound)) < _UNBOUNDED:
            sighting = self._sight(Threshold(Kind.VALUE, bound), layer, origins)
            sighting.sides.update(sides)
            sighting.is_in_python = True

    def note_table(self, layer: str, rows: int, reached: int, origins: Origins) -> None:
        """Record that a run reads `reached` of a table's `rows`.

        `origins` are those of the indices or bounds.
        """
        if 0 < reached <= rows:
            self._sight(Threshold(Kind.TABLE, rows), layer, origins, reached)

    def note_lookup(self, layer: str, rows: int, indices: Any, origins: Origins) -> None:
        if isinstance(indices, np.ndarray) and indices.size and indices.dtype.kind in "iu":
            self.note_table(layer, rows, int(indices.max()) + 1, origins)

    def note_window(self, layer: str, length: int, width: float) -> None:
        if _NARROWEST_WINDOW <= width < _UNBOUNDED:
            self._sight(Threshold(Kind.WINDOW, width), layer, frozenset(), length)

    def note(
        self,
        layer: str,
        op: str,
        operands: Sequence[tuple[Any, Origins]],
        result: Any,
        to_array: Callable[[Any], Any],
    ) -> Origins:
        """Record the thresholds in one operator, and return the origins of its result."""
        origins: Origins = frozenset().union(*(each for _, each in operands))
        if op in ("shape", "size"):
            return frozenset([_FROM_A_SHAPE] if origins else [])
        if op in _MAKE_WINDOWS and len(operands) > 1:
            self._note_positions(layer, op, operands, to_array)
        tests = {each for each in origins if isinstance(each, Threshold)}
        origins -= tests
        if not (tests or (origins and op in ORDERINGS | _CLIPS)):
            return origins
        if not isinstance(found := to_array(result), np.ndarray) or not found.size:
            return origins
        if op in ORDERINGS | _CLIPS:
            tests |= self._note_bounds(layer, op, [(to_array(v), each) for v, each in operands], found)
        if found.size > 1:
            # A test of every element becomes a branch once it is reduced to one answer.
            return origins | tests if found.dtype.kind in "biu" else origins
        for test in tests:
            self._sight(test, layer, origins).sides.add(bool(found.flat[0]))
        return origins

    def _note_positions(
        self, layer: str, op: str, operands: Sequence[tuple[Any, Origins]], to_array: Callable[[Any], Any]
    ) -> None:
        """Record a window where a constant meets positions, as in `key > query - 512`, or bounds a band."""
        numbers = [
            to_array(v) for v, each in operands if not each and math.prod(getattr(v, "shape", ())) == 1
        ]
        widths = [width for width in (abs(_number(each)) for each in numbers) if width >= _NARROWEST_WINDOW]
        for value, origins in operands if widths else ():
            if not all(re.search("position|mask", name) for name in _inputs(origins)):
                continue
            if not isinstance(array := to_array(value), np.ndarray) or array.size < 2:
                continue
            for width in widths if array.dtype.kind in "iu" or op in _BANDS else ():
                self.note_window(layer, max(array.shape), width)

    def _note_bounds(
        self, layer: str, op: str, operands: list[tuple[Any, Origins]], result: np.ndarray
    ) -> set[Threshold]:
        """Record the bounds of a comparison or a clip, and return the tests that may become branches."""
        value, origins = max(operands, key=lambda each: (bool(_inputs(each[1])), bool(each[1])))
        if not isinstance(value, np.ndarray):
            return set()
        numbers = (_number(v) for v, each in operands if v is not value and not _inputs(each))
        bounds = [number for number in numbers if abs(number) < _UNBOUNDED]
        is_whole = value.dtype.kind in "iu"
        if not _inputs(origins):
            for bound in bounds if is_whole and value.size == 1 else ():
                if op in ORDERINGS or bound > value.flat[0]:
                    self.note_size_test(layer, int(value.flat[0]), bound)
            return set()
        thresholds = {Threshold(Kind.VALUE, bound) for bound in bounds}
        if not is_whole:
            return thresholds if op in ORDERINGS else set()
        for each in thresholds:
            if op in _CLIPS:
                cuts = bool(np.any((result == each.number) & (value != each.number)))
                self._sight(each, layer, origins).sides |= {False, cuts}
            elif abs(each.number) > 1:  # Exporters test masks and the signs of indices in their own ways.
                self._sight(each, layer, origins).sides |= set(np.unique(result).tolist())
        return set()

    def _sight(self, threshold: Threshold, layer: str, origins: Origins, size: int = 0) -> Sighting:
        sighting = self.setdefault(threshold, Sighting(layer, size))
        sighting.count += 1
        if threshold.kind is Kind.TABLE:  # Tables of one length may be read to different depths.
            sighting.size = max(sighting.size, size)
        sighting.inputs |= _inputs(origins)
        return sighting


def _inputs(origins: Origins) -> set[str]:
    return {each for each in origins if isinstance(each, str)}


def _number(value: Any) -> float:
    """A scalar rounded to float32, as a graph would store a Python number. NaN for any other value."""
    is_number = isinstance(value, int | float) or (isinstance(value, np.ndarray) and value.size == 1)
    with np.errstate(over="ignore"):
        return float(np.asarray(value).astype(np.float32).flat[0]) if is_number else np.nan
