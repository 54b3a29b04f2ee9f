"""Holding a lossy model's outputs against an error budget, and against the user's other gates."""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from normfuse.verification.arrays import converted, is_float
from normfuse.verification.judging.gates import Gates, MaxError
from normfuse.verification.judging.spread import Deviation, deviations, is_masked
from normfuse.verification.judging.tolerance import MARGIN, Expected, Tolerance
from normfuse.verification.verdict import Comparison, Status, Verdict, percent, severity

# An output with fewer elements says too little about its spread, which is then taken over all inputs.
_LARGE_OUTPUT = 64
# The check's own variations of an input are no real data, and may lose this many times as much.
_ROOM_FOR_VARIATIONS = 4


def hold_to_budget(
    expected: Iterable[Mapping[str, np.ndarray]],
    found: Iterable[Mapping[str, np.ndarray]],
    max_error: MaxError | Gates = None,
    precision: str | None = None,
    cases: Sequence[str] = (),
) -> Verdict:
    """Judge outputs that are already computed: for each input, the original's arrays and the other's by name.

    Each of the verdict's `outputs` has its `relative_error` and `budget`. The error is infinite after a NaN.
    `precision` chooses the default budget, and `cases` names the inputs.
    """
    gates, losses = max_error if isinstance(max_error, Gates) else Gates(max_error), dict[str, Loss]()
    results: dict[str, list[Comparison]] = {}
    for number, (ours, theirs) in enumerate(zip(expected, found, strict=True), 1):
        for name, array in ours.items():
            other, case = (
                converted(theirs.get(name), array.dtype),
                cases[number - 1] if cases else f"sample {number}",
            )
            result = comparable(name, array, other)
            if gates.tolerance is not None:
                result = Expected(name, array, local=False).judge(other, MARGIN, gates.tolerance)
            results.setdefault(name, []).append(replace(result, case=case))
            losses.setdefault(name, Loss(name, gates, precision)).add(array, other, case)
    gates.check_names(losses)
    outputs = tuple(losses[name].judged(max(each, key=severity)) for name, each in results.items())
    if not outputs:
        return Verdict(Status.INCONCLUSIVE, "There are no outputs to compare.")
    worst = max(outputs, key=severity)
    cause = within_limits(outputs, gates) if worst.status is Status.EQUIVALENT else f"{worst.sentence}."
    return Verdict(worst.status, cause, outputs, cases=tuple(cases), precision=precision)


def comparable(name: str, expected: np.ndarray, found: np.ndarray | None) -> Comparison:
    """Check that `found` is there, has the right shape and type, and adds no NaN. Any finite error passes."""
    with np.errstate(all="ignore"):
        if (
            found is not None
            and found.dtype == expected.dtype
            and (masked := is_masked(expected, found)) is not None
        ):
            found = np.where(masked, expected, found)
        result = Expected(name, expected, local=False).judge(found, MARGIN, Tolerance(0, math.inf))
    if not math.isfinite(result.error):
        return result
    error = result.passing_atol if is_float(expected) else result.error
    return Comparison(name, Status.EQUIVALENT, error, passing_atol=result.passing_atol)


def within_limits(outputs: Sequence[Comparison], gates: Gates) -> str:
    """One sentence that names the limits which a passing lossy pair has met."""
    met = []
    if budgeted := [each for each in outputs if not math.isnan(each.budget)]:
        worst = max(budgeted, key=lambda each: each.relative_error / (each.budget or 1))
        where = f" in {worst.name!r}" if len(outputs) > 1 else ""
        error, budget = percent(worst.relative_error), percent(worst.budget)
        met.append(f"the error is {error}{where}, within the budget of {budget}")
    for figure, words, gate in _similarity_gates(gates):
        if values := [value for each in outputs if not math.isnan(value := getattr(each, figure))]:
            met.append(f"the {words} is {min(values):.6g}, where {gate:g} is enough")
    met += ["the outputs agree within the given tolerance"] * (gates.tolerance is not None)
    sentence = ", and ".join(met)
    return f"{sentence[:1].upper()}{sentence[1:]}."


@dataclass(frozen=True)
class _Case:
    label: str
    is_variation: bool


class Loss:
    """Accumulates the error of one output over any number of inputs."""

    def __init__(self, name: str, gates: Gates, precision: str | None) -> None:
        self._name, self._gates = name, gates
        self.budget = gates.budget(name, precision)
        self._measured: list[tuple[_Case, Deviation]] = []
        self._small: list[tuple[_Case, np.ndarray, np.ndarray]] = []
        self._labels = {False: np.zeros(2, int), True: np.zeros(2, int)}
        """For real inputs (False) and variations (True): how many labels differ, and how many there are."""
        self._similarity = _Similarity()

    def add(
        self, expected: np.ndarray, found: np.ndarray | None, case: str, *, is_variation: bool = False
    ) -> float:
        """Record the output on one input, and return its error on that input alone."""
        if found is None or expected.shape != found.shape or not expected.size:
            return 0.0
        if is_float(expected) != is_float(found):
            return 0.0
        if not is_variation:
            self._similarity.add(expected, found)
        if not is_float(expected):
            self._labels[is_variation] += (differing := int(np.sum(expected != found))), expected.size
            return differing / expected.size
        (deviation,) = deviations(self._name, [(expected, found)], self._limit(is_variation))
        if expected.size < _LARGE_OUTPUT:
            self._small.append((_Case(case, is_variation), expected, found))
        else:
            self._measured.append((_Case(case, is_variation), deviation))
        return deviation.error

    def judged(self, comparison: Comparison) -> Comparison:
        """Add the accumulated figures to `comparison`, and fail it if they miss a limit.

        `comparison` is the worst result of the tests that look at one input at a time.
        """
        measured = self._deviations()
        differing, labels = self._labels[False].tolist()
        errors = [deviation.error for case, deviation in measured if not case.is_variation]
        error = max(errors, default=differing / labels if labels else math.nan)
        output = self._similarity.described(comparison)
        gates = [each for each in _similarity_gates(self._gates) if not math.isnan(getattr(output, each[0]))]
        # The default budget holds wherever the user's own limits do not.
        is_budgeted = self._gates.stated_budget(self._name) is not None or not (
            gates or self._gates.tolerance
        )
        output = replace(
            output,
            relative_error=math.inf if output.error == math.inf else error,
            budget=self.budget if is_budgeted else math.nan,
        )
        if output.status is Status.DIFFERENT and not math.isfinite(output.error):
            return output
        failures = [
            ("", f"the {words} {getattr(output, figure):.6g} is below {gate:g}")
            for figure, words, gate in gates
            if getattr(output, figure) < gate
        ]
        if is_budgeted:
            failures += self._overruns([each for each in measured if not each[0].is_variation])
        if is_budgeted or gates:
            failures += self._overruns_in_variations(measured, max(self.budget, error))
        if failures:
            return replace(output, status=Status.DIFFERENT, case=failures[0][0], detail=failures[0][1])
        if is_budgeted and differing > self.budget * labels and output.status is Status.EQUIVALENT:
            detail = f"1 of {labels:,} values differs, which a near tie could explain"
            return replace(output, status=Status.INCONCLUSIVE, case="", detail=detail)
        return output

    def _limit(self, is_variation: bool) -> float:
        return self.budget * (_ROOM_FOR_VARIATIONS if is_variation else 1)

    def _deviations(self) -> list[tuple[_Case, Deviation]]:
        measured = list(self._measured)
        for is_variation in (False, True):
            # A variation's spread includes that of the real inputs, but not the other way round.
            pooled = [each for each in self._small if each[0].is_variation <= is_variation]
            if any(case.is_variation == is_variation for case, *_ in pooled):
                found = deviations(self._name, [(a, b) for _, a, b in pooled], self._limit(is_variation))
                cases = (case for case, *_ in pooled)
                measured += [
                    each for each in zip(cases, found, strict=True) if each[0].is_variation == is_variation
                ]
        return measured

    def _overruns(self, measured: list[tuple[_Case, Deviation]]) -> list[tuple[str, str]]:
        """How the real inputs miss the budget, if they do: the label of the input, and a description."""
        budget, (differing, labels) = percent(self.budget), self._labels[False].tolist()
        if differing > max(self.budget * labels, self.budget > 0 and labels > 1):
            share = percent(differing / labels)
            return [("", f"{share} of {labels:,} values differ, above the budget of {budget}")]
        if not measured:
            return []
        case, worst = max(measured, key=lambda each: each[1].error)
        changed = sum(deviation.changed_decisions for _, deviation in measured)
        noun = "row that was" if changed == 1 else "rows that were"
        rows = f"the best class changed in {changed:,} {noun} not nearly tied"
        if worst.error > self.budget:
            overrun = f"the error is {percent(worst.error)}, above the budget of {budget}"
            return [(case.label, f"{overrun}, and {rows}" if changed else overrun)]
        case = max(measured, key=lambda each: each[1].changed_decisions)[0]
        within = f"the error is {percent(worst.error)}, within the budget of {budget}"
        return [(case.label, f"{within}, but {rows}")] if changed else []

    def _overruns_in_variations(
        self, measured: list[tuple[_Case, Deviation]], usual: float
    ) -> list[tuple[str, str]]:
        limit = _ROOM_FOR_VARIATIONS * usual
        allowed = f"above the {percent(limit)} that a variation of an input may have"
        differing, labels = self._labels[True].tolist()
        if differing > max(limit * labels, _ROOM_FOR_VARIATIONS):
            return [("variations", f"{percent(differing / labels)} of the values differ, {allowed}")]
        return [
            (case.label, f"the error is {percent(deviation.error)}, {allowed}")
            for case, deviation in measured
            if case.is_variation and deviation.error > limit
        ]


def _similarity_gates(gates: Gates) -> list[tuple[str, str, float]]:
    """The similarity gates that are set, each as its `Comparison` field, its name and its minimum."""
    known = ("cosine", "cosine similarity", gates.min_cosine), ("top1", "top-1 agreement", gates.min_top1)
    return [(figure, words, gate) for figure, words, gate in known if gate is not None]


def unmasked(a: np.ndarray, b: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Both arrays without the elements that both models mask."""
    return (a, b) if (masked := is_masked(a, b)) is None else (a[~masked], b[~masked])


class _Similarity:
    """The cosine, signal-to-noise ratio and top-1 agreement of one output, over any number of inputs."""

    def __init__(self) -> None:
        self._cosines: list[float] = []
        self._numbers: list[tuple[float, float]] = []
        """The results of an output with one element. The cosine is taken over all of them as one vector."""
        self._signal = self._noise = 0.0
        self._agreeing = self._rows = 0

    def add(self, expected: np.ndarray, found: np.ndarray) -> None:
        if not is_float(expected):
            self._count(expected == found)
            return
        a, b = expected.astype(np.float64), found.astype(np.float64)
        # Classes lie on the last axis, or on the channels of an image.
        axis = 1 if a.ndim == 4 and a.shape[1] > 1 else -1
        if a.ndim and a.shape[axis] > 1:
            self._count(a.argmax(axis) == b.argmax(axis))
        with np.errstate(all="ignore"):
            a, b = unmasked(a.ravel(), b.ravel())
            self._signal += float(a @ a)
            self._noise += float((difference := a - b) @ difference)
        if a.size == 1:
            self._numbers.append((a[0], b[0]))
        else:
            self._cosines.append(_cosine(a, b))

    def described(self, comparison: Comparison) -> Comparison:
        with np.errstate(all="ignore"):
            snr = 10 * np.log10(np.divide(self._signal, self._noise))
        top1 = self._agreeing / self._rows if self._rows else math.nan
        pooled = [_cosine(*np.transpose(self._numbers))] if len(self._numbers) > 1 else []
        cosine = float(np.min(self._cosines + pooled or math.nan))
        return replace(comparison, cosine=cosine, snr_db=float(snr), top1=top1)

    def _count(self, agrees: np.ndarray) -> None:
        self._agreeing += int(np.sum(agrees))
        self._rows += np.size(agrees)


def _cosine(a: np.ndarray, b: np.ndarray) -> float:
    with np.errstate(all="ignore"):
        lengths = math.sqrt(a @ a) * math.sqrt(b @ b)
        return 1.0 if np.array_equal(a, b) else min(float(a @ b) / lengths, 1.0) if lengths else 0.0
