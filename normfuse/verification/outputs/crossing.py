"""Running both models on inputs that lie beyond their thresholds."""

import math
from collections.abc import Hashable, Iterator
from dataclasses import dataclass
from functools import cached_property
from itertools import product

import numpy as np

from normfuse.verification.arrays import digest, for_arithmetic, is_float
from normfuse.verification.inputs.cases import Case
from normfuse.verification.inputs.signature import Inputs, InputSpec, Signature, misfit, sizes_in
from normfuse.verification.inputs.variations import lengthened, resized
from normfuse.verification.outputs.check import OutputCheck
from normfuse.verification.running.runner import Runner
from normfuse.verification.running.thresholds import Kind, Sighting, Threshold, Thresholds
from normfuse.verification.verdict import Status, Verdict

_LONGEST_AXIS = 5_000
_MOST_ELEMENTS = 1 << 25
# A threshold that both models have is less likely to show a difference, and is worth less time.
_SHARE_FOR_A_SHARED_TEST = 1 / 8


@dataclass(frozen=True)
class _Suspect:
    threshold: Threshold
    sighting: Sighting
    in_first: bool
    is_alone: bool
    """True if the other model lacks the threshold. One that has it less often may have merged equal steps."""


def cross_thresholds(whole: Verdict, check: OutputCheck) -> tuple[Verdict, str | None]:
    """The verdict with the further inputs, and a cause for doubt if a threshold stayed out of reach."""
    doubt = _Crossing(check, outputs_tell=bool(whole)).run()
    return check.verdict(), doubt


class _Crossing:
    """Tries to cross each suspect threshold.

    A `_cross_*` method that fails returns the input it needs, in words.
    """

    def __init__(self, check: OutputCheck, *, outputs_tell: bool) -> None:
        self._check, self._pair, self._outputs_tell = check, check.pair, outputs_tell
        self._inputs = check.examples[0]
        self._surveys: dict[Hashable, Thresholds] = {}
        self._signature = self._free_signature()
        sizes = sizes_in(self._signature, self._inputs)
        self._sizes = {dim: size for dim, size in sizes.items() if "+" not in dim}
        # A GPU does not survive an index past the end of a table.
        self._on_gpu = self._pair.first.on_gpu or self._pair.second.on_gpu

    def run(self) -> str | None:
        crossings = {
            Kind.VALUE: self._cross_value,
            Kind.TABLE: self._cross_table,
            Kind.WINDOW: self._cross_length,
        }
        doubt = None
        for suspect in sorted(self._suspects(), key=lambda each: (not each.is_alone, each.threshold.number)):
            needed = crossings.get(suspect.threshold.kind, self._cross_size)(suspect)
            if self._has_failed:
                return None
            if doubt is None and needed and suspect.is_alone and self._may_matter(suspect):
                step = "add" if self._check.findings.has_given_inputs else "give --inputs with"
                doubt = (
                    f"Only the {'first' if suspect.in_first else 'second'} model has a threshold of "
                    f"{suspect.threshold.number:g}, at {suspect.sighting.layer!r}, and no input has shown "
                    f"what it changes, so {step} {needed}, or judge on your samples alone with --only-inputs."
                )
        return doubt

    @property
    def _has_failed(self) -> bool:
        return self._check.verdict().status is Status.DIFFERENT

    def _free_signature(self) -> Signature:
        if self._pair.first.declares_inputs:
            return self._pair.first.signature
        # A module may take any size on any axis.
        return tuple(
            InputSpec(name, array.dtype, tuple(map(str, enumerate(array.shape))))
            for name, array in self._inputs.items()
        )

    def _suspects(self) -> Iterator[_Suspect]:
        both = {in_first: self._survey(self._inputs, in_first) for in_first in (True, False)}
        for in_first, own in both.items():
            for threshold, sighting in own.items():
                other = both[not in_first].get(threshold)
                if other is None or sighting.count > other.count:
                    yield _Suspect(threshold, sighting, in_first, is_alone=other is None)
                elif in_first and sighting.count == other.count and self._may_hide_difference(threshold):
                    yield _Suspect(threshold, sighting, in_first, is_alone=False)

    def _may_hide_difference(self, threshold: Threshold) -> bool:
        """True if the models may differ behind a threshold that both have: in Python code, or in a table."""
        if threshold.kind is Kind.TABLE:
            return threshold.number in self._changed_table_lengths
        return threshold.kind in (Kind.SIZE, Kind.VALUE) and not self._pair.declares_inputs

    @cached_property
    def _changed_table_lengths(self) -> set[int]:
        """The lengths of the first model's tables whose contents the second lacks, such as a stored mask.

        The float tables of a lossy pair always differ, and are compared with their rounded originals instead.
        """
        tables = (each for each in self._survey(self._inputs, True) if each.kind is Kind.TABLE)
        lengths = {int(table.number) for table in tables if table.number <= _LONGEST_AXIS}

        def stored(runner: Runner) -> dict[Hashable, set[int]]:
            arrays = (weight.array for weight in runner.weights()) if lengths else ()
            exact = (each for each in arrays if not (self._pair.is_lossy and is_float(each)))
            return {digest(each): found for each in exact if (found := lengths.intersection(each.shape))}

        ours, theirs = stored(self._pair.first), stored(self._pair.second)
        return {length for key in ours.keys() - theirs.keys() for length in ours[key]}

    def _may_matter(self, suspect: _Suspect) -> bool:
        """False if Python code does not branch on the number, or the first model's branch only raises."""
        if not suspect.sighting.is_in_python:
            return True
        if suspect.in_first:
            return len(self._pair.first.paths_around(self._inputs, suspect.threshold.number) - {None}) > 1
        inputs = self._pair.second_inputs(self._inputs)
        return len(self._pair.second.paths_around(inputs, suspect.threshold.number)) > 1

    def _seen(self, inputs: Inputs, in_first: bool) -> Thresholds:
        """The thresholds that one model meets on `inputs`, with the first model's names for the inputs."""
        if in_first:
            return self._pair.first.thresholds(inputs)
        translated = self._pair.second_inputs(inputs)
        found = self._pair.second.thresholds(translated)
        if translated.keys() != inputs.keys():
            for sighting in found.values():
                sighting.inputs = {
                    a for a, b in zip(inputs, translated, strict=False) if b in sighting.inputs
                }
        return found

    def _survey(self, inputs: Inputs, in_first: bool) -> Thresholds:
        """The result of `_seen`, cached by the shapes of the inputs."""
        if (key := (in_first, *map(np.shape, inputs.values()))) not in self._surveys:
            self._surveys[key] = self._seen(inputs, in_first)
        return self._surveys[key]

    def _size_in(self, inputs: Inputs, threshold: Threshold, in_first: bool) -> int:
        """The size that a run on `inputs` reaches at the threshold, or 0 if it does not meet it."""
        found = self._survey(inputs, in_first).get(threshold)
        return found.size if found else 0

    def _size_when_doubled(self, dim: str, threshold: Threshold, in_first: bool) -> int:
        doubled = lengthened(self._signature, self._inputs, {dim: 2 * self._sizes[dim]})
        return self._size_in(doubled.inputs, threshold, in_first)

    def _is_affordable(self, dim: str, length: int, share: float = 1) -> bool:
        elements = self._check.elements * length / max(self._sizes[dim], 1)
        is_small = length <= share * _LONGEST_AXIS and elements <= share * _MOST_ELEMENTS
        return self._outputs_tell and (length <= self._sizes[dim] or is_small)

    def _unless_exceeded(self, suspect: _Suspect) -> str | None:
        """Describe the sample that would cross the threshold, or return None if the user gave one."""
        bound = suspect.threshold.number
        if self._check.longest_axis > bound:
            return None
        others = (
            self._size_in(each, suspect.threshold, suspect.in_first) for each in self._check.examples[1:]
        )
        return None if any(size > bound for size in others) else f"a sample with a size above {bound:g}"

    def _cross_value(self, suspect: _Suspect) -> str | None:
        sides = set(suspect.sighting.sides)

        def watch(others: Inputs) -> None:
            found = self._seen(others, suspect.in_first).get(suspect.threshold)
            sides.update(found.sides if found else ())

        if not self._outputs_tell:
            return "samples on which the outputs can be judged"
        for example in self._check.examples[1:]:
            if len(sides) < 2:
                watch(example)
        for name in self._movable_inputs(suspect):
            for values in _beyond(self._inputs[name], suspect.threshold.number):
                if len(sides) > 1 or self._has_failed:
                    return None
                case = self._with_values(name, values, suspect)
                # What the first model refuses is out of its domain, and the threshold may be what says so.
                self._check.compare_further(case, second_must_run=suspect.in_first)
                watch(case.inputs)
        return None if len(sides) > 1 else "a sample on each side of it among the first four"

    def _movable_inputs(self, suspect: _Suspect) -> list[str]:
        names = (name for name in sorted(suspect.sighting.inputs) if "mask" not in name.lower())
        return [name for name in names if is_float(self._inputs[name]) or not self._on_gpu]

    def _with_values(self, name: str, values: np.ndarray, suspect: _Suspect) -> Case:
        label = f"input with {name!r} moved across {suspect.threshold.number:g}"
        return Case(label, self._inputs | {name: values}, is_extra=True)

    def _cross_table(self, suspect: _Suspect) -> str | None:
        """Run past the end of the second model's table, or to the end of a shared one whose contents differ.

        What lies past the end of the first model's table is outside its domain.
        """
        if not suspect.is_alone:
            return self._cross_length(suspect) if self._may_hide_difference(suspect.threshold) else None
        if suspect.in_first:
            return None
        rows = int(suspect.threshold.number)
        for name in self._movable_inputs(suspect):
            array = self._inputs[name]
            if not is_float(array) and (values := next(_beyond(array, rows - 1), None)) is not None:
                self._check.compare_further(self._with_values(name, values, suspect), second_must_run=True)
        return None if self._has_failed else self._cross_length(suspect)

    def _cross_length(self, suspect: _Suspect) -> str | None:
        """Cross a table's end or a window, along each dynamic dimension that takes a run closer to it."""
        threshold, size = suspect.threshold, suspect.sighting.size
        bound, is_table, needed = threshold.number, threshold.kind is Kind.TABLE, None
        if bound < size or not self._second_takes_other_sizes:
            return None
        # Just past a window, only one token sees less, which a 16-bit type's rounding would hide.
        targets = [bound + suspect.is_alone] if is_table else [2 * bound, 1.25 * bound, bound + 1]
        for dim, now in self._sizes.items():
            doubled = self._size_when_doubled(dim, threshold, suspect.in_first)
            # A run that fails on the way may have gone past the end of the table.
            growth = size if is_table and not doubled and 2 * size > bound else doubled - size
            if growth <= 0:
                continue
            lengths = [now + math.ceil((target - size) * now / growth) for target in targets]
            usable = [n for n in lengths if self._is_affordable(dim, n) and not (is_table and self._on_gpu)]
            for length in usable:
                case = lengthened(self._signature, self._inputs, {dim: length})
                if self._check.compare_further(case, second_must_run=self._second_must_take(case)):
                    break
            if not usable and not self._first_ends_before(dim, bound):
                needed = self._unless_exceeded(suspect)
        return needed

    def _second_must_take(self, case: Case) -> bool:
        """True if it is a fault for the second model to refuse the case.

        The export of a module need only take the sizes that it declares.
        """
        pair = self._pair
        return pair.is_second_free or not misfit(pair.second.signature, pair.second_inputs(case.inputs))

    def _first_ends_before(self, dim: str, bound: float) -> bool:
        """True if the first model has a table along this dimension with at most `bound` rows."""
        return any(
            self._size_when_doubled(dim, threshold, True) > sighting.size
            for threshold, sighting in self._survey(self._inputs, True).items()
            if threshold.kind is Kind.TABLE and threshold.number <= bound
        )

    def _cross_size(self, suspect: _Suspect) -> str | None:
        """Cross a slice's bound or a test of a size, by changing each dynamic dimension in turn."""
        threshold, size, sizes = suspect.threshold, suspect.sighting.size, self._sizes
        bound, is_test = threshold.number, threshold.kind is Kind.SIZE
        alike = [dim for dim in sizes if sizes[dim] == size]
        is_idle = bound > size or (is_test and bound == size)
        # A slice may be what lets the first model take a long input, and a test why the second refuses it.
        is_promised = is_idle and is_test != suspect.in_first and self._pair.is_second_free
        # A test may be for a smaller size or for that very one, and an axis's last index is one short of it.
        targets = {
            bound + 1 + is_test if bound >= size else bound - 1,
            *[bound] * (is_test and bound != size),
        }
        may_doubt = is_idle and suspect.is_alone and self._second_takes_other_sizes
        is_missed = False
        for dim, target in product(alike or sizes, sorted(targets)):
            if is_test and self._size_when_doubled(dim, threshold, suspect.in_first) == size:
                continue
            length = math.ceil(sizes[dim] * target / max(size, 1))
            if self._is_affordable(dim, length, 1 if suspect.is_alone else _SHARE_FOR_A_SHARED_TEST):
                case = resized(self._signature, self._inputs, {dim: length})
                self._check.compare_further(case, second_must_run=is_promised)
            elif may_doubt and not is_missed:
                is_missed = bool(alike) or self._size_when_doubled(dim, threshold, suspect.in_first) > size
        return self._unless_exceeded(suspect) if is_missed else None

    @property
    def _second_takes_other_sizes(self) -> bool:
        """False if the second model declares only fixed sizes, and so cannot differ at others."""
        second = self._pair.second
        dims = (dim for spec in second.signature for dim in spec.shape or ("any",))
        return not second.declares_inputs or any(isinstance(dim, str) for dim in dims)


def _beyond(array: np.ndarray, number: float) -> Iterator[np.ndarray]:
    if is_float(array):
        values, reach = for_arithmetic(array), 4 * (abs(number) + 1)
        shifted = np.abs(values) + 1
        for each in (reach * shifted, -reach * shifted, values * 1e-6, values * reach * 1e3):
            with np.errstate(over="ignore"):
                yield np.asarray(each).astype(array.dtype)
    elif array.dtype.kind in "iu":
        bounds, every_other = np.iinfo(array.dtype), np.arange(array.size).reshape(array.shape) % 2
        for whole in map(int, (number + 1, number - 1, 2 * abs(number) + 9, -2 * abs(number) - 9)):
            if bounds.min <= whole <= bounds.max:
                yield np.where(every_other, array, array.dtype.type(whole))
