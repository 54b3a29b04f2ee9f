"""Looking inside two models: the regions between their common values, each probed on its own."""

from collections import ChainMap, defaultdict
from collections.abc import Container, Iterable
from dataclasses import dataclass, field, replace
from itertools import combinations

from normfuse.passes.regions import Port, Region
from normfuse.verification.dataflow import Step, Subgraph
from normfuse.verification.lookups import at_differing_rows
from normfuse.verification.pairing import Pairing, Recording
from normfuse.verification.probes import ProbeInput, ProbeResult, RegionModel, probe
from normfuse.verification.verdict import RegionCheck, Status

_MOST_STEPS = 400
_FARTHEST_RELATIVE = 6
_FARTHEST_COMPENSATION = 8
_MOST_WIDENINGS = 3
# A tool may rely on the range of these, so a probe goes in before them.
_BOUNDED = frozenset(
    {"sigmoid", "hardsigmoid", "tanh", "erf", "softmax", "_softmax", "clip", "clamp", "hardtanh", "relu6"}
)
_CONTROL_FLOW = frozenset({"if", "loop", "scan", "cond", "while_loop"})


@dataclass
class LayerCheck:
    regions: list[RegionCheck] = field(default_factory=list)
    unpaired: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    first_divergence: str | None = None


@dataclass(frozen=True)
class _Boundary:
    """In the first model's names, but for `other`."""

    output: str
    other: str
    inputs: tuple[str, ...]


def compare_layers(first: Recording, second: Recording, seed: int, *, probes: bool) -> LayerCheck:
    """Without `probes`, only where the two runs part is found."""
    return _Comparison(Pairing(first, second), seed).run(probes)


class _Comparison:
    def __init__(self, pairing: Pairing, seed: int) -> None:
        self.pairing, self.seed = pairing, seed
        self.first, self.second = pairing.first, pairing.second
        self.order = {name: position for position, name in enumerate(self.first.activations)}
        self.covered: set[Step] = set()
        self.ends = {
            name: other
            for name, other in zip(self.first.flow.outputs, self.second.flow.outputs, strict=False)
            if name in self.first.activations
            and other in self.second.activations
            and pairing.distance(name, other) < 1
        }
        self.readers: dict[str, list[tuple[str, str]]] = defaultdict(list)
        self.holders: dict[str, list[tuple[str, str]]] = defaultdict(list)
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
                    self.holders[inner].append((name, other))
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
        """None if the two values only looked alike, and belong inside a larger region."""
        finding = probe(*sides, [boundary.output], self.seed)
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

    def _is_inside_agreeing_region(self, boundary: _Boundary) -> bool:
        """Whether the output was paired by chance: no region starts from it, and those that hold it agree."""
        name = boundary.output
        if self.readers[name] or name in self.first.flow.outputs:
            return False
        holders = [self._enclose(*pair, [name]) for pair in self.holders[name]]
        return bool(holders) and all(each and self._probe(each).is_clear_pass for each in holders)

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
            finding = probe(*sides, [boundary.output], self.seed)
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
        return probe(*self._sides(boundary), [boundary.output], self.seed)

    def _enclose(self, name: str, other: str, ignored: Iterable[str] = ()) -> _Boundary | None:
        """Grows backward until both models compute the output from the same, freely chosen values."""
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
        return self.first.activations[name].slot is None or (step is not None and step.op in _BOUNDED)

    def _related(self, inputs: set[str]) -> set[str]:
        """Such as x and its mean, which a rewrite may rely on and separate probes would tear apart."""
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
        return at_differing_rows(
            _side(self.first, dict(zip(boundary.inputs, signs, strict=True)), boundary.output),
            _side(self.second, dict(zip(theirs, signs, strict=True)), boundary.other),
        )

    def _port(self, name: str) -> Port:
        slot = self.first.activations[name].slot
        return Port(name, None, None) if slot is None else Port(name, slot.dtype.name, slot.shape)

    def _report(self, checks: dict[str, RegionCheck], targets: list[str]) -> LayerCheck:
        inside = LayerCheck(list(checks.values()))
        for recording in (self.first, self.second):
            steps = recording.flow.in_order(recording.flow.upstream(recording.flow.outputs))
            known = recording.activations.keys() | recording.digests.keys()
            inside.unpaired += [
                step.label
                for step in steps
                if step not in self.covered
                and any(n in recording.activations or n not in known for n in step.outputs)
            ]
        inside.unpaired = list(dict.fromkeys(inside.unpaired))
        inside.notes = [
            f"Only the path that the inputs took through {step.label!r} was compared."
            for step in self.first.flow.in_order(self.covered & self.first.flow.positions.keys())
            if step.op in _CONTROL_FLOW and self.pairing.identical.isdisjoint(step.outputs)
        ]
        rejoined = {name for step in self.first.flow.upstream(targets) for name in step.outputs}
        for name in self.first.activations:
            if name in checks and checks[name].status is Status.DIFFERENT:
                return replace(inside, first_divergence=checks[name].name)
            if name not in rejoined and name in self.first.flow.producers:
                return replace(inside, first_divergence=self.first.flow.producers[name].label)
        return inside


@dataclass(frozen=True)
class _Except:
    members: Container[str]
    exceptions: Container[str | None]

    def __contains__(self, name: object) -> bool:
        return name in self.members and name not in self.exceptions


def _frontier(recording: Recording, output: str, paired: Container[str]) -> set[str] | None:
    """The nearest paired activations. None if they are too far, or if the way ends at an unpaired input."""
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
