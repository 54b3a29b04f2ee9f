"""What a rule answers: a plan, or a reasoned decline."""

from collections.abc import Iterable
from dataclasses import dataclass, replace

from normfuse.passes.ir.graph import Node, Subject
from normfuse.passes.notes import Note
from normfuse.passes.remarks import Outcome, Reason


@dataclass(frozen=True)
class Plan:
    """Replace `removed` by `added`, which produce every value of theirs that is still read."""

    removed: tuple[Node, ...]
    added: tuple[Node, ...]
    subjects: tuple[Subject, ...] = ()
    outcome: Outcome | None = None
    """None: the subjects stay, with less work to do."""
    detail: str = ""
    otherwise: "Decline | None" = None
    """Why the subjects stay."""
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
    """Raised by a guard deep inside a rule, which turns it into a decline."""

    def __init__(self, reason: Reason, blocker: Node | None, detail: str) -> None:
        super().__init__(detail)
        self.reason, self.blocker, self.detail = reason, blocker, detail

    def decline(self, subjects: tuple[Subject, ...]) -> Decline:
        return Decline(subjects, self.reason, self.detail, self.blocker)


def view(nodes: Iterable[Node], meaning: Node) -> Plan:
    """Plan to see `nodes` as the one node `meaning`. That changes nothing until a later plan rewrites it."""
    removed = tuple(dict.fromkeys(nodes))
    parts = tuple(part for node in removed for part in node.primitives)
    return Plan(removed, (replace(meaning, parts=parts),))
