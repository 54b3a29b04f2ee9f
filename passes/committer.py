"""The one place where a graph changes: plans are applied whole, logged, and turned into remarks."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, field, replace
from fnmatch import fnmatchcase

from normfuse.passes.ir import ops
from normfuse.passes.ir.graph import Graph, Node, Subject, Value
from normfuse.passes.notes import LATER_STEPS, Note, Topic
from normfuse.passes.plans import Answer, Decline, Plan
from normfuse.passes.remarks import Outcome, Reason, Remark
from normfuse.passes.trials import Trials, site_of


@dataclass(frozen=True, eq=False)
class Rewrite:
    key: str
    """A name that is the same in every run on one model, so that a run can leave this rewrite out."""
    builds_on: tuple["Rewrite", ...]


@dataclass
class _NormRecord:
    subject: Subject
    outcome: Outcome = Outcome.KEPT
    done: list[str] = field(default_factory=list)
    obstacle: Decline | None = None

    def remark(self) -> Remark:
        remark = Remark(self.subject.name, self.subject.kind, self.outcome, "; ".join(self.done))
        if self.obstacle is None:
            return remark
        why, blocker = self.obstacle.detail, self.obstacle.blocker
        detail = "; ".join([*self.done, why])
        return replace(
            remark, detail=detail, reason=self.obstacle.reason, blocker=blocker.name if blocker else None
        )


class Committer:
    def __init__(
        self,
        graph: Graph,
        label: str,
        skip: Collection[str],
        dropped: Collection[str],
        ready_for: str | None,
        trials: Trials | None = None,
    ) -> None:
        """Start committing rewrites to `graph`.

        `skip` holds globs of passes and layers, and `dropped` the keys of rewrites that failed a check.
        """
        self.graph, self._label, self._skip, self._dropped = graph, label, skip, dropped
        self._ready_for, self._trials = ready_for, trials or {}
        self.made_by: dict[Node, Rewrite] = {}
        self._notes: list[Note] = []
        self._decline_notes: dict[tuple[str, int], tuple[Note, ...]] = {}
        self._records: dict[Subject, _NormRecord] = {}
        self._is_converted = False

    def apply(self, name: str, node: Node, answer: Answer) -> bool:
        """Act on what a rule of the pass `name` answered for a node, and say whether the graph changed."""
        decline = self._commit(name, node, answer) if isinstance(answer, Plan) else answer
        # Only the latest answer counts: what was declined once may succeed later.
        self._decline_notes.pop((name, node.position), None)
        if decline is None:
            return answer is not None
        self._decline_notes[name, node.position] = decline.notes
        self._note_decline(decline)
        return False

    def key(self, name: str, node: Node) -> str:
        """The name of the rewrite that pass `name` makes at `node`. It is the same in every run."""
        return f"{self._label}{'converted ' * self._is_converted}{name}:{node.position}"

    def refusal(self, name: str, node: Node) -> Reason | None:
        """The reason why a whole-graph pass must leave `node` alone, or None if it may change it."""
        if any(skips(glob, each) for glob in self._skip for each in (name, node.name)):
            return Reason.SKIPPED
        return Reason.FAILED_CHECK if self.key(name, node) in self._dropped else None

    def replace_graph(self, nodes: Sequence[Node]) -> None:
        """Apply a plan for the whole graph. It is checked as a whole, so no later rewrite builds on it."""
        self.graph.replace(list(self.graph), nodes)
        self.made_by = {}

    def resume(self, trials: Trials) -> None:
        """Continue on the graph converted to a lower precision.

        `trials` apply from here on, and norms that are found from here on get no new remarks.
        """
        self._is_converted, self._trials = True, trials

    def notes(self) -> list[Note]:
        found = [*self._notes, *(note for notes in self._decline_notes.values() for note in notes)]
        # A model that is prepared for one later step needs no warning about the others.
        others = {topic for topics in LATER_STEPS.values() for topic in topics} if self._ready_for else ()
        return [note for note in found if note.topic not in others]

    @property
    def has_norms(self) -> bool:
        return bool(self._records) or any(node.subjects for node in self.graph)

    def remarks(self) -> list[Remark]:
        records = sorted(self._records.values(), key=lambda record: record.subject.position)
        return [record.remark() for record in records]

    def _commit(self, name: str, anchor: Node, plan: Plan) -> Decline | None:
        earlier = tuple({self.made_by[node]: None for node in plan.removed if node in self.made_by})
        key = self.key(name, anchor)
        is_view = all(node.parts for node in plan.added)
        if not is_view and (refusal := self._refusal(name, key, anchor, plan)):
            # A weight that was not to be baked must not be baked by a fold either.
            for node in plan.added:
                node.y.load = None if isinstance(node.op, ops.Constant) else node.y.load
            return refusal
        self.graph.replace(plan.removed, plan.added)
        if not is_view or earlier:
            rewrite = Rewrite(key, earlier)
            added = (*plan.added, *(() if is_view else self._redirect_shape_readers(plan)))
            self.made_by.update(dict.fromkeys(added, rewrite))
        self._notes += plan.notes
        for subject in plan.subjects:
            record = self._record(subject)
            # The kernel replaces the standard operator that an earlier remark names.
            if plan.outcome is record.outcome is Outcome.FUSED:
                del record.done[0]
            record.outcome = plan.outcome or record.outcome
            record.done.insert(0 if plan.outcome else len(record.done), plan.detail)
            was = next((node.op for node in plan.removed if subject in node.subjects), None)
            explains_fold = plan.outcome == Outcome.FUSED and isinstance(was, ops.Affine)
            unfolded = record.obstacle if explains_fold else None
            if not isinstance(was, ops.Kernel):
                record.obstacle = plan.otherwise or (
                    unfolded and replace(unfolded, detail=f"not folded: {unfolded.detail}")
                )
        return None

    def _refusal(self, name: str, key: str, anchor: Node, plan: Plan) -> Decline | None:
        if key in self._dropped:
            self._notes += [] if plan.subjects else [Note(Topic.DROPPED, anchor.name)]
            return Decline(
                plan.subjects, Reason.FAILED_CHECK, f"the rewrite did not pass its check ({plan.detail})"
            )
        if (trial := self._trials.get(site_of(self._label, name))) and trial.veto:
            detail = f"with the {name} pass, the whole graph ran at {trial.speedup:.2f}x its original speed"
            return Decline(plan.subjects, Reason.SLOWER, detail)
        for note in plan.notes:
            if note.topic in LATER_STEPS[self._ready_for]:
                blocker = next((node for node in plan.removed if node.name == note.name), None)
                if note.topic is Topic.RAW_FEATURES:
                    detail = f"its features differ too widely for {note.name} to read them in int8 or float16"
                    return Decline(plan.subjects, Reason.RAW_FEATURES, detail, blocker)
                detail = f"the rewrite would widen the {self._ready_for} ranges of {note.name}"
                if note.topic is Topic.FLOAT16:
                    detail = f"its mean is so large that it would cancel in {self._ready_for}"
                return Decline(plan.subjects, Reason.READY_FOR, detail, blocker, _unmerged(plan, detail))
        if not self._skip:
            return None
        touched = [part for node in plan.removed for part in (node, *node.parts)]
        for layer in (name, *(subject.name for subject in plan.subjects), *(node.name for node in touched)):
            if any(skips(glob, layer) for glob in self._skip):
                blocker = next((node for node in touched if node.name == layer), None)
                return Decline(plan.subjects, Reason.SKIPPED, f"{layer} is on the skip list", blocker)
        return None

    def _redirect_shape_readers(self, plan: Plan) -> list[Node]:
        """Point shape-only readers at a live value, so the dead one is not kept alive."""
        same_type = {
            (v.dtype, v.shape): v for node in reversed(plan.added) for v in (node.y, *node.operands[:1])
        }
        gone = {value for node in plan.removed for part in node.primitives for value in part.outputs}
        swaps: dict[Value | None, Value] = {
            value: same_type[value.dtype, value.shape]
            for value in gone
            if self.graph.producer(value) is None and value.shape and (value.dtype, value.shape) in same_type
        }
        readers = {reader: None for value in swaps if value for reader in self.graph.readers(value)}
        old = [
            node for node in readers if isinstance(node.op, ops.ShapeOf) and _precede(swaps, node, self.graph)
        ]
        new = [replace(node, inputs=tuple(swaps.get(value, value) for value in node.inputs)) for node in old]
        self.graph.replace(old, new)
        return new

    def _note_decline(self, decline: Decline) -> None:
        for subject in decline.subjects:
            record = self._record(subject)
            if record.outcome == Outcome.KEPT:
                record.obstacle = decline

    def _record(self, subject: Subject) -> _NormRecord:
        if self._is_converted:
            return self._records.get(subject) or _NormRecord(subject)
        record = self._records.setdefault(subject, _NormRecord(subject))
        record.subject = subject
        return record


def _unmerged(plan: Plan, why: str) -> tuple[Note, ...]:
    """Notes that explain a refused merge with no norm in it, which has no remark to hold the reason."""
    merges = (note for note in plan.notes if note.topic is Topic.MERGED and not plan.subjects)
    return tuple(Note(Topic.NOT_MERGED, f"{note.name} ({why})") for note in merges)


def _precede(swaps: dict[Value | None, Value], reader: Node, graph: Graph) -> bool:
    """True if every replacement value is computed before `reader`, so that using it makes no cycle."""
    producers = (graph.producer(swaps[value]) for value in reader.inputs if value in swaps)
    return all(node is None or node.position < reader.position for node in producers)


def skips(glob: str, name: str) -> bool:
    """True if `glob` matches the layer `name` or a module that contains it."""
    return any(fnmatchcase(name, pattern) for pattern in (glob, f"{glob}.*", f"{glob}/*")) or glob == name
