"""Checks a rewritten model, and if it fails, finds the rewrites at fault and does without them."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field
from itertools import count
from typing import Any

from normfuse import verification
from normfuse.errors import NormfuseError
from normfuse.frontends.job import Attempt
from normfuse.report.progress import stage
from normfuse.verification.obstacles import unfinished
from normfuse.verification.verdict import RegionCheck, Status, Verdict

# After this many rounds all suspects are dropped together, which bounds the time of the search.
_PATIENT_ROUNDS = 6

Test = Callable[[Attempt, Sequence[str]], bool]


@dataclass
class Bisection:
    attempt_without: Callable[[Collection[str]], Attempt]
    """Rewrites the model again, leaving out the rewrites with these keys."""
    compare: Callable[[Any], Verdict]
    """Compares a rewritten model with the original."""
    shapes: Any
    dropped: set[str] = field(default_factory=set)

    def first_sound_attempt(self, attempt: Attempt) -> tuple[Attempt, Verdict]:
        """Drop rewrites from `attempt` until its check finds no difference.

        Returns the result and its verdict.
        """
        rounds = count()
        while True:
            try:
                verdict = self._judge(attempt, patient=next(rounds) < _PATIENT_ROUNDS)
            except Exception as error:
                verdict = unfinished(error)
            if verdict is not None:
                return attempt, verdict
            attempt = self.attempt_without(self.dropped)

    def _judge(self, attempt: Attempt, *, patient: bool) -> Verdict | None:
        """Checks an attempt. If it differs from the original, drops some rewrite and returns None."""
        with stage("Checking each rewritten region"):
            checks = _check_regions(attempt, self.shapes)
        if suspects := [check.region.rewrites for check in checks if check.status == Status.DIFFERENT]:
            self._drop_guilty(suspects, self._regions_fail, patient=patient)
            return None
        with stage("Checking the whole model"):
            whole = self.compare(attempt.model)
        if whole.status != Status.DIFFERENT:
            return verification.conclude(whole, checks)
        keys = (key for check in checks for key in check.region.rewrites)
        everything = tuple(dict.fromkeys((*attempt.unchecked, *keys)))
        self._drop_guilty([everything], self._whole_fails, patient=patient)
        return None

    def _drop_guilty(self, suspects: list[tuple[str, ...]], fails: Test, *, patient: bool) -> None:
        groups = [left for keys in suspects if (left := [key for key in keys if key not in self.dropped])]
        if not groups:
            raise NormfuseError(
                "The model computes something else once it is captured or converted, before any rewrite, "
                "so check that it is deterministic, and leave its opset as it is."
            )
        certain = [key for keys in groups if len(keys) == 1 or not patient for key in keys]
        with stage("Finding the rewrite that failed"):
            self.dropped.update(certain or [self._first_guilty(groups[0], fails)])

    def _first_guilty(self, suspects: Sequence[str], fails: Test) -> str:
        """Bisects for the first rewrite that makes the model fail. Suspects are in dependency order."""
        sound, unsound = 0, len(suspects)
        while unsound - sound > 1:
            middle = (sound + unsound) // 2
            if fails(self.attempt_without({*self.dropped, *suspects[middle:]}), suspects):
                unsound = middle
            else:
                sound = middle
        return suspects[unsound - 1]

    def _regions_fail(self, attempt: Attempt, suspects: Sequence[str]) -> bool:
        return any(c.status == Status.DIFFERENT for c in _check_regions(attempt, self.shapes, set(suspects)))

    def _whole_fails(self, attempt: Attempt, suspects: Sequence[str]) -> bool:
        return self.compare(attempt.model).status == Status.DIFFERENT


def _check_regions(attempt: Attempt, shapes: Any, among: set[str] | None = None) -> list[RegionCheck]:
    checks: list[RegionCheck] = []
    for change in attempt.changes:
        if regions := [r for r in change.regions if among is None or among.intersection(r.rewrites)]:
            checks += verification.check_regions(
                change.before, change.after, regions, change.inputs, shapes=shapes
            )
    return checks
