"""Comparing the layers of two models: the regions between their common values, each probed on its own."""

from collections import ChainMap, defaultdict
from collections.abc import Container, Iterable
from dataclasses import dataclass, field, replace
from itertools import combinations

import numpy as np

from normfuse.passes.regions import Port, Region
from normfuse.verification.regions.model import ProbeInput, RegionModel, at_differing_rows
from normfuse.verification.regions.pairing import Pairing
from normfuse.verification.regions.probes import Prober, ProbeResult
from normfuse.verification.regions.recording import Recording
from normfuse.verification.running.dataflow import Step, Subgraph
from normfuse.verification.verdict import RegionCheck, Status

_MOST_STEPS = 400
_FARTHEST_RELATIVE = 6
_FARTHEST_COMPENSATION = 8
_MOST_WIDENINGS = 3
# A tool may rely on the range of these, so a probe goes in before them.
_BOUNDED = frozenset(
    {"sigmoid", "hardsigmoid", "tanh", "erf", "softmax", "_softmax", "clip", "clamp", "hardtanh", "relu6"}
)
_BRANCHES = frozenset({"if", "cond"})
_CONTROL_FLOW = _BRANCHES | {"loop", "scan", "while_loop"}


@dataclass
class LayerCheck:
    regions: list[RegionCheck] = field(default_factory=list)
    unpaired: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    first_divergence: str | None = None
    is_complete: bool = False
    """True if every difference between the two graphs lies in one of the regions."""


@dataclass(frozen=True)
class _Boundary:
    """A region's output and inputs by the first model's names.

    `other` is the second's name for the output.
    """

    output: str
    other: str
    inputs: tuple[str, ...]


def compare_layers(pairing: Pairing, seed: int, *, probes: bool) -> LayerCheck:
    """Find and probe the regions in which two runs differ.

    Without `probes`, only find where they first differ.
    """
    return _RegionSearch(pairing, seed).run(probes)


class _RegionSearch:
    def __init__(self, pairing: Pairing, seed: int) -> None:
        self.pairing, self.prober = pairing, Prober(seed)
        self.first, self.second = pairing.first, pairing.second
        self.order = {name: position for position, name in enumerate(self.first.activations)}
        self.covered: set[Step] = set()
        self.both_branches: set[Step] = set()
        self.ends = {
            name: other
            for name, other in pairing.outputs
            if name in self.first.activations
            and other in self.second.activations
            and pairing.distance(name, other) < 1
        }
        self.readers: dict[str, list[tuple[str, str]]] = defaultdict(list)
        self.enclosing: dict[str, list[tuple[str, str]]] = defaultdict(list)
        """For each value, the pairs whose regions it lies inside."""

    def run(self, probes: bool) -> LayerCheck:
        pairs = {
            (name, other)
            for name, other in self.pairing.partners.items()
            if name in self.first.flow.producers and name not in self.ends and other not in self.ends.values()
        }
        targets = sorted(pairs | self.ends.items(), key=lambda pair: (self.order[pair[0]], pair[1]))
        for name, other in targets:
            sources = set(self._sources(name, other))
            for source in sources:
                self.readers[source].append((name, other))
            for step in self.first.flow.upstream([name], sources) if sources else ():
                for inner in set(step.outputs) - {name}:
                    self.enclosing[inner].append((name, other))
        checks: dict[str, RegionCheck] = {}
        for name, other in targets:
            if self._is_identical(name, other):
                self.covered |= {self.first.flow.producers[name], self.second.flow.producers[other]}
            elif (boundary := self._enclose(name, other)) is not None:
                sides = self._sides(boundary)
                self.covered.update(*(side.subgraph.steps for side in sides))
                if probes and (check := self._check(boundary, sides)) is not None:
                    checks[name] = check
        return self._report(checks, [name for name, _ in targets])

    def _is_identical(self, name: str, other: str) -> bool:
        if name not in self.pairing.identical or self.pairing.partners.get(name) != other:
            return False
        operands = self.first.flow.producers[name].inputs
        return all(each in self.pairing.partners for each in operands if each in self.first.activations)

    def _sources(self, name: str, other: str) -> Iterable[str]:
        if self._is_identical(name, other):
            return self.first.flow.producers[name].inputs
        boundary = self._enclose(name, other)
        return boundary.inputs if boundary else ()

    def _check(self, boundary: _Boundary, sides: tuple[RegionModel, RegionModel]) -> RegionCheck | None:
        """Probe one region.

        Returns None if its outputs were paired by chance, and lie inside a larger one.
        """
        finding = self._with_other_branches(sides, self.prober(*sides))
        if finding.status is Status.DIFFERENT:
            passed = [boundary.output]
            if self._is_compensated(boundary.output, passed, _FARTHEST_COMPENSATION):
                for name in self.pairing.partners.keys() & passed:
                    self.pairing.drop(name)
                return None
        if finding.is_obvious and self._is_inside_agreeing_region(boundary):
            self.pairing.drop(boundary.output)
            return None
        if finding.is_obvious and (wider := self._agreeing_wider_region(boundary)):
            boundary, sides, finding = wider
        ports = [tuple(map(self._port, names)) for names in (boundary.inputs, [boundary.output])]
        region = Region(ports[0], ports[1], rewrites=())
        label = sides[0].subgraph.label(self.pairing.identical)
        return RegionCheck(region, finding.status, label, finding.comparison, finding.detail)

    def _with_other_branches(self, sides: tuple[RegionModel, RegionModel], taken: ProbeResult) -> ProbeResult:
        """Also probe the branches that were not taken, where both models branch on the same condition."""
        ours, theirs = ([s for s in side.subgraph.steps if s.op in _BRANCHES] for side in sides)
        if taken.status is not Status.EQUIVALENT or len(ours) != len(theirs):
            return taken
        for step, other in zip(ours, theirs, strict=True):
            conditions = step.inputs[0], other.inputs[0]
            if self.pairing.fixed_originals.get(conditions[1]) != conditions[0]:
                continue
            flipped = (
                replace(side, fixed={**side.fixed, name: np.asarray(np.logical_not(side.fixed[name]))})
                for side, name in zip(sides, conditions, strict=True)
            )
            result = self.prober(*flipped)
            if result.status is Status.DIFFERENT:
                return replace(result, detail=f"in the other branch of {step.label!r}, {result.detail}")
            if result.status is Status.EQUIVALENT:
                self.both_branches.add(step)
        return taken

    def _is_inside_agreeing_region(self, boundary: _Boundary) -> bool:
        """Whether the output was paired by chance: no region starts from it, and those that hold it agree."""
        name = boundary.output
        if self.readers[name] or name in self.first.flow.outputs:
            return False
        enclosing = [self._enclose(*pair, [name]) for pair in self.enclosing[name]]
        return bool(enclosing) and all(each and self._probe(each).is_clear_pass for each in enclosing)

    def _agreeing_wider_region(
        self, boundary: _Boundary
    ) -> tuple[_Boundary, tuple[RegionModel, RegionModel], ProbeResult] | None:
        """A larger region that agrees, where inputs that were equal, or all zero, were paired by chance."""
        inner: set[str] = set()
        for _ in range(_MOST_WIDENINGS):
            inner.update(boundary.inputs)
            wider = self._enclose(boundary.output, boundary.other, inner)
            if wider is None or wider == boundary:
                break
            boundary, sides = wider, self._sides(wider)
            finding = self.prober(*sides)
            if finding.is_clear_pass:
                return boundary, sides, finding
        return None

    def _is_compensated(self, name: str, passed: list[str], reach: int) -> bool:
        """Whether every reader makes up for the difference in `name`, as when a scale near 1 has moved.

        `passed` gathers the values on the way, which then differ too.
        """
        if name in self.first.flow.outputs or not reach or not self.readers[name]:
            return False
        for reader, other in self.readers[name]:
            if reader in passed:
                continue
            if self._is_identical(reader, other) and self.first.is_weighted(
                self.first.flow.producers[reader]
            ):
                return False
            boundary = self._enclose(reader, other, passed)
            if boundary is None:
                return False
            status = self._probe(boundary).status
            if status is not Status.EQUIVALENT:
                passed.append(reader)
                if status is Status.INCONCLUSIVE or not self._is_compensated(reader, passed, reach - 1):
                    return False
        return True

    def _probe(self, boundary: _Boundary) -> ProbeResult:
        return self.prober(*self._sides(boundary))

    def _enclose(self, name: str, other: str, ignored: Iterable[str] = ()) -> _Boundary | None:
        """Grow a region backward until both models compute its output from the same independent inputs."""
        partners, originals = self.pairing.partners, self.pairing.originals
        inner = {name, originals.get(other, name), *ignored}.difference(self.first.flow.inputs)
        while True:
            ours = _frontier(self.first, name, _Except(partners, inner))
            theirs = _frontier(self.second, other, _Except(originals, {partners.get(each) for each in inner}))
            if ours is None or theirs is None:
                return None
            theirs = {originals[each] for each in theirs}
            inputs = ours | theirs
            unfit = (ours ^ theirs) | set(filter(self._is_constrained, inputs)) | self._related(inputs)
            if not (unfit := unfit.difference(self.first.flow.inputs)):
                return _Boundary(name, other, tuple(sorted(inputs, key=self.order.__getitem__)))
            inner.add(max(unfit, key=self.order.__getitem__))

    def _is_constrained(self, name: str) -> bool:
        step = self.first.flow.producers.get(name)
        is_guarded = name in self.first.guarded or self.pairing.partners.get(name) in self.second.guarded
        if is_guarded and name not in self.pairing.identical:
            return True  # The steps of a guard all give the same on finite values, and are paired by chance.
        return self.first.activations[name].slot is None or (step is not None and step.op in _BOUNDED)

    def _related(self, inputs: set[str]) -> set[str]:
        """The inputs that share a near ancestor with an earlier one, as a mean does with its x.

        A rewrite may rely on that relation, so they cannot be probed independently.
        """
        families = {name: self._family(name) for name in inputs} if len(inputs) > 1 else {}
        return {
            max(a, b, key=self.order.__getitem__)
            for a, b in combinations(families, 2)
            if not families[a].isdisjoint(families[b])
        }

    def _family(self, name: str) -> set[str]:
        family = generation = {name}
        for _ in range(_FARTHEST_RELATIVE):
            steps = filter(None, map(self.first.flow.producers.get, generation))
            parents = (each for step in steps if not self.first.is_weighted(step) for each in step.inputs)
            generation = self.first.activations.keys() & parents
            family = family | generation
        return family

    def _sides(self, boundary: _Boundary) -> tuple[RegionModel, RegionModel]:
        theirs = [self.pairing.partners[name] for name in boundary.inputs]
        signs = [_slot(self.first, name).non_negative for name in boundary.inputs]
        first = _side(self.first, dict(zip(boundary.inputs, signs, strict=True)), boundary.output)
        second = _side(self.second, dict(zip(theirs, signs, strict=True)), boundary.other)
        originals = self.pairing.fixed_originals
        shared = {name: self.first.fixed[originals[name]] for name in second.fixed if name in originals}
        return at_differing_rows(first, replace(second, fixed={**second.fixed, **shared}))

    def _port(self, name: str) -> Port:
        slot = self.first.activations[name].slot
        return Port(name, None, None) if slot is None else Port(name, slot.dtype.name, slot.shape)

    def _unpaired(self, recording: Recording, fixed_with_partner: Container[str]) -> list[str]:
        """The labels of the steps that lie in no region, except arithmetic on shapes and constants."""

        def is_unchecked(name: str) -> bool:
            if name in recording.data_dependent:
                return name not in fixed_with_partner
            return name not in recording.digests

        steps = recording.flow.in_order(recording.flow.upstream(recording.flow.outputs))
        return [s.label for s in steps if s not in self.covered and any(map(is_unchecked, s.outputs))]

    def _are_same_output(self, name: str, other: str) -> bool:
        if name in self.first.activations:
            return other in (self.ends.get(name), self.pairing.partners.get(name))
        original = self.pairing.fixed_originals.get(other)
        theirs = self.first.digests[original] if original else self.second.digests.get(other)
        return theirs is not None and self.first.digests.get(name) == theirs

    def _report(self, checks: dict[str, RegionCheck], targets: list[str]) -> LayerCheck:
        unpaired = [
            *self._unpaired(self.first, self.pairing.fixed_with_partner),
            *self._unpaired(self.second, self.pairing.fixed_originals),
        ]
        notes = [
            f"Only the path that the inputs took through {step.label!r} was compared."
            for step in self.first.flow.in_order(self.covered & self.first.flow.positions.keys())
            if step.op in _CONTROL_FLOW
            and self.pairing.identical.isdisjoint(step.outputs)
            and step not in self.both_branches
        ]
        same_outputs = all(self._are_same_output(*pair) for pair in self.pairing.outputs)
        result = LayerCheck(list(checks.values()), list(dict.fromkeys(unpaired)), notes)
        result.is_complete = same_outputs and not unpaired and not notes
        rejoined = {name for step in self.first.flow.upstream(targets) for name in step.outputs}
        for name in self.first.activations:
            if name in checks and checks[name].status is Status.DIFFERENT:
                return replace(result, first_divergence=checks[name].name)
            if name not in rejoined and name in self.first.flow.producers:
                return replace(result, first_divergence=self.first.flow.producers[name].label)
        return result


@dataclass(frozen=True)
class _Except:
    members: Container[str]
    exceptions: Container[str | None]

    def __contains__(self, name: object) -> bool:
        return name in self.members and name not in self.exceptions


def _frontier(recording: Recording, output: str, paired: Container[str]) -> set[str] | None:
    """The nearest paired activations upstream of `output`.

    None if they are too far or an input is unpaired.
    """
    frontier, seen, pending = set(), {output}, [output]
    while pending:
        name = pending.pop()
        if name in paired:
            frontier.add(name)
        elif name not in recording.flow.producers or len(seen) > _MOST_STEPS:
            return None
        else:
            fresh = (recording.activations.keys() & recording.flow.producers[name].inputs) - seen
            seen |= fresh
            pending += fresh
    return frontier


def _slot(recording: Recording, name: str) -> ProbeInput:
    slot = recording.activations[name].slot
    assert slot is not None
    return slot


def _side(recording: Recording, non_negative: dict[str, bool], output: str) -> RegionModel:
    slots = {name: replace(_slot(recording, name), non_negative=sign) for name, sign in non_negative.items()}
    subgraph = Subgraph(recording.flow, ChainMap(slots, recording.fixed), [output], keeps_weights=True)
    fixed = {
        name: recording.fixed[name]
        for step in subgraph.steps
        for name in step.inputs
        if name in recording.fixed
    }
    return RegionModel(subgraph, slots, fixed)
