"""What a rule returns: a plan for a rewrite, or the reason why it declines."""

from collections.abc import Iterable
from dataclasses import dataclass, replace

from normfuse.passes.ir.graph import Node, Subject
from normfuse.passes.notes import Note
from normfuse.passes.remarks import Outcome, Reason


@dataclass(frozen=True)
class Plan:
    """A rewrite that replaces `removed` with `added`, which must produce every removed value still in use."""

    removed: tuple[Node, ...]
    added: tuple[Node, ...]
    subjects: tuple[Subject, ...] = ()
    outcome: Outcome | None = None
    """What becomes of the subjects. None means that they stay, with less work to do."""
    detail: str = ""
    otherwise: "Decline | None" = None
    """The reason why the subjects stay, or get no better outcome."""
    notes: tuple[Note, ...] = ()


@dataclass(frozen=True)
class Decline:
    subjects: tuple[Subject, ...]
    reason: Reason
    detail: str
    blocker: Node | None = None
    notes: tuple[Note, ...] = ()


Answer = Plan | Decline | None


class Veto(Exception):
    """An exception that a guard raises deep inside a rule. The rule turns it into a `Decline`."""

    def __init__(self, reason: Reason, blocker: Node | None, detail: str) -> None:
        super().__init__(detail)
        self.reason, self.blocker, self.detail = reason, blocker, detail

    def decline(self, subjects: tuple[Subject, ...]) -> Decline:
        return Decline(subjects, self.reason, self.detail, self.blocker)


def view(nodes: Iterable[Node], meaning: Node) -> Plan:
    """Plan to view `nodes` as the one node `meaning`. The model changes only if a later plan rewrites it."""
    removed = tuple(dict.fromkeys(nodes))
    parts = tuple(part for node in removed for part in node.primitives)
    return Plan(removed, (replace(meaning, parts=parts),))
