"""Comparing both models' forms of a region on probes."""

import math
from collections.abc import Hashable, Iterator, Mapping
from dataclasses import dataclass, replace

import numpy as np

from normfuse.verification.arrays import (
    HALF_TYPES,
    Arrays,
    is_float,
    is_half,
    is_matrix,
)
from normfuse.verification.judging.noise import NoiseTest, largest
from normfuse.verification.judging.tolerance import MARGIN
from normfuse.verification.regions.distributions import (
    FOR_AN_AFFINE_MAP,
    LARGE,
    NO_INPUTS,
    NOT_FINITE,
    NOT_FINITE_LABELS,
    ORDINARY,
    Distribution,
    distributions_for,
    probe_values,
)
from normfuse.verification.regions.model import RegionModel
from normfuse.verification.running.dataflow import CannotRun, Subgraph, Unsupported
from normfuse.verification.running.operators import CASTS, LAYOUT_CHANGES, PRODUCTS, TESTS_OF_FINITENESS
from normfuse.verification.running.rounding import LARGE_FACTOR
from normfuse.verification.verdict import Comparison, Status, severity

_LARGEST_UNCROPPED = 1 << 13
_MAY_BE_AFFINE = (
    LAYOUT_CHANGES
    | PRODUCTS
    | {"add", "constant", "div", "mul", "neg", "sub"}
    | {"batch_norm", "batchnormalization", "_native_batch_norm_legit_no_training"}
)


@dataclass(frozen=True)
class ProbeResult:
    status: Status
    comparison: Comparison | None = None
    detail: str = ""
    ordinary: Comparison | None = None
    """The worst comparison on the probe of ordinary values."""

    @property
    def is_obvious(self) -> bool:
        """Whether ordinary values show the difference so plainly that a larger region would show it too."""
        if self.status is Status.DIFFERENT and self.comparison and self.comparison.case in NOT_FINITE_LABELS:
            return True  # A NaN spreads.
        return self.ordinary is not None and self.ordinary.error > MARGIN * self.ordinary.tolerance

    @property
    def is_clear_pass(self) -> bool:
        """True if the region agrees, and could be run on ordinary values."""
        return self.ordinary is not None and self.status is Status.EQUIVALENT


class Prober:
    """Probes regions at a small size where they run at one, and equal regions only once."""

    def __init__(self, seed: int) -> None:
        self._seed = seed
        self._known: dict[Hashable, ProbeResult] = {}

    def __call__(self, first: RegionModel, second: RegionModel) -> ProbeResult:
        if (key := (first.fingerprint(), second.fingerprint())) not in self._known:
            self._known[key] = self._probe(first, second)
        result = self._known[key]
        if result.comparison is None:
            return result
        position, slash, rest = result.comparison.name.partition("/")
        name = first.subgraph.outputs[int(position)] + slash + rest
        return replace(result, comparison=replace(result.comparison, name=name))

    def _probe(self, first: RegionModel, second: RegionModel) -> ProbeResult:
        """Probe at a small size first.

        Only the real size can fail a region, since one model may hard-code it.
        """
        shape = max((slot.shape for slot in first.slots.values()), key=math.prod, default=())
        if math.prod(shape) > _LARGEST_UNCROPPED:
            for axis in (1, -1) if len(shape) > 3 else (-1, 1):
                small = first.cropped(axis)
                if small.slots != first.slots:
                    result = _probe(small, second.cropped(axis), self._seed)
                    if result.is_clear_pass:
                        return result
        return _probe(first, second, self._seed)


def _probe(first: RegionModel, second: RegionModel, seed: int) -> ProbeResult:
    results: list[Comparison] = []
    failure = "it has no outputs"
    weights = list(first.subgraph.weights())
    in_half = any(slot.dtype in HALF_TYPES for slot in first.slots.values()) or _computes_in_half(
        first.subgraph
    )
    is_large = any(is_float(weight) and weight.size >= LARGE_FACTOR for weight in weights)
    sums = any(map(is_matrix, second.subgraph.weights()))
    responses: dict[str, Arrays] = {}
    for label, values in probe_values(first, seed, _distributions(first, second, responses)):
        try:
            expected = first.run(values)
        except CannotRun as error:
            failure = f"it cannot be run on its own: {error}"
            continue
        try:
            found = second.run(values)
        except CannotRun as error:
            status = Status.INCONCLUSIVE if isinstance(error, Unsupported) else Status.DIFFERENT
            return ProbeResult(status, detail=f"its second form cannot be run: {error}")
        usual = {result.name: result.tolerance for result in results if result.case == ORDINARY.label}
        test = NoiseTest(label, expected, found, in_half, sums, is_large, local=True, usual_tolerances=usual)
        results += test.compare(measure=not results)
        responses[label] = expected.outputs
        if label in NOT_FINITE_LABELS and not _is_guarded(first.subgraph):
            results += _caught_by_second(label, expected.outputs, found.outputs)
        if any(result.status is Status.DIFFERENT for result in results):
            break
    return _summary(results) if results else ProbeResult(Status.INCONCLUSIVE, detail=failure)


def _computes_in_half(subgraph: Subgraph) -> bool:
    """True if a step other than a cast reads a float16 or bfloat16 weight."""
    used = {name for step in subgraph.steps if step.op not in CASTS for name in step.inputs}
    constants = (step.outputs[0] for step in subgraph.steps if step.op == "constant")
    return any(name in used and is_half(w) for name, w in zip(constants, subgraph.weights(), strict=True))


def _distributions(
    first: RegionModel, second: RegionModel, responses: Mapping[str, Arrays]
) -> Iterator[Distribution]:
    """Yield the probes for a region, which are only three if it proves to be affine.

    The caller fills `responses` with the first model's outputs as the probes run.
    """
    remaining = distributions_for(first)
    steps = (*first.subgraph.steps, *second.subgraph.steps)
    if first.slots and all(step.op in _MAY_BE_AFFINE for step in steps):
        yield from FOR_AN_AFFINE_MAP
        if _is_affine(responses):
            return
        remaining = [each for each in remaining if each not in FOR_AN_AFFINE_MAP]
    yield from remaining
    yield from NOT_FINITE if _differ_in_guards(first, second) else ()


def _is_affine(responses: Mapping[str, Arrays]) -> bool:
    """True if the responses are those of an affine map.

    The operators alone do not tell, since they can also spell a square or a batch norm in training mode.
    """
    if len(responses) < len(FOR_AN_AFFINE_MAP):
        return False
    for name in responses[ORDINARY.label]:
        ordinary, zero, large = (responses[each.label][name].astype(np.float64) for each in FOR_AN_AFFINE_MAP)
        with np.errstate(all="ignore"):
            gap = np.abs((large - zero) / LARGE.deviation - (ordinary - zero)).max(initial=0)
            if not gap <= 0.05 * np.abs(ordinary - zero).max(initial=0):
                return False
    return True


def _caught_by_second(label: str, expected: Arrays, found: Arrays) -> Iterator[Comparison]:
    """Yield a failure for each output in which only the second model removes a probe's NaN or infinity.

    On other probes a NaN of the first model is an overflow, which the second need not share.
    """
    for name, array in expected.items():
        if is_float(array) and not np.isfinite(array).all() and np.isfinite(found.get(name, np.nan)).all():
            detail = "only the second model's result is finite"
            yield Comparison(name, Status.DIFFERENT, math.inf, case=label, detail=detail)


def _summary(results: list[Comparison]) -> ProbeResult:
    """Reduce the probes' results to the worst, ignoring those on which the original has no stable answer."""
    judged = {result.name for result in results if result.status is not Status.INCONCLUSIVE}
    usable = [r for r in results if r.status is not Status.INCONCLUSIVE or r.name not in judged]
    worst = max(usable, key=severity)
    worst = replace(worst, passing_atol=largest(result.passing_atol for result in usable))
    ordinary = max(
        (r for r in results if r.case in (ORDINARY.label, NO_INPUTS.label)), key=severity, default=None
    )
    if worst.status is Status.EQUIVALENT and ordinary is not None and ordinary.status is Status.INCONCLUSIVE:
        worst = ordinary  # Zeros or large values alone may hide anything, such as a random operator.
    return ProbeResult(worst.status, worst, worst.detail and f"on {worst.case}, {worst.detail}", ordinary)


def _differ_in_guards(first: RegionModel, second: RegionModel) -> bool:
    """True if the two forms may test for NaN or infinity differently.

    Only then is a NaN a fair probe, since frameworks and fused operators pass one on in their own ways.
    """
    guards = _is_guarded(first.subgraph), _is_guarded(second.subgraph)
    return any(guards) and (not all(guards) or type(first.subgraph.flow) is type(second.subgraph.flow))


def _is_guarded(subgraph: Subgraph) -> bool:
    """True if the subgraph tests for NaN or infinity, other than right after a softmax.

    Exporters put a test there for the rows of attention that are fully masked.
    """
    tests = (step for step in subgraph.steps if step.op in TESTS_OF_FINITENESS)
    sources = (filter(None, map(subgraph.flow.producers.get, step.inputs)) for step in tests)
    return any(all("softmax" not in source.op for source in each) for each in sources)
