"""Check a rewritten model, and if it fails, find the guilty rewrites and do without them."""

from collections.abc import Callable, Collection, Sequence
from typing import Any

from normfuse import verification
from normfuse.errors import NormfuseError
from normfuse.frontends.job import Attempt
from normfuse.report.progress import stage
from normfuse.verification.verdict import RegionCheck, Status, Verdict

# After so many rounds, suspects are no longer told apart: all of them go.
_PATIENT_ROUNDS = 6


def first_sound_attempt(
    attempt_without: Callable[[Collection[str]], Attempt], compare: Callable[[Any], Verdict], shapes: Any
) -> tuple[Attempt, Verdict]:
    """`attempt_without` rewrites the model but for some rewrites; `compare` holds a model against the original."""
    dropped: set[str] = set()

    def regions_fail(attempt: Attempt, suspects: Collection[str]) -> bool:
        return any(
            check.status == Status.DIFFERENT for check in _check_regions(attempt, shapes, set(suspects))
        )

    def whole_fails(attempt: Attempt, _: Collection[str]) -> bool:
        return compare(attempt.model).status == Status.DIFFERENT

    rounds = 0
    while True:
        attempt = attempt_without(dropped)
        with stage("Checking each rewritten region"):
            checks = _check_regions(attempt, shapes)
        failed = [check.region.rewrites for check in checks if check.status == Status.DIFFERENT]
        fails = regions_fail
        if not failed:
            with stage("Checking the whole model"):
                whole = compare(attempt.model)
            if whole.status != Status.DIFFERENT:
                return attempt, verification.conclude(whole, checks)
            failed, fails = (
                [tuple(dict.fromkeys(key for c in checks for key in c.region.rewrites))],
                whole_fails,
            )
        groups = [new for keys in failed if (new := [key for key in keys if key not in dropped])]
        if not groups:
            raise NormfuseError(
                "The model computes something else once it is captured or converted, before any rewrite, "
                "so check that it is deterministic, and leave its opset as it is."
            )
        rounds += 1
        certain = [key for keys in groups if len(keys) == 1 or rounds > _PATIENT_ROUNDS for key in keys]
        with stage("Finding the rewrite that failed"):
            dropped.update(
                certain
                or [
                    _bisect(
                        groups[0], lambda off, f=fails, g=groups[0]: f(attempt_without({*dropped, *off}), g)
                    )
                ]
            )  # type: ignore[misc]


def _check_regions(attempt: Attempt, shapes: Any, among: set[str] | None = None) -> list[RegionCheck]:
    checks: list[RegionCheck] = []
    for change in attempt.changes:
        if regions := [r for r in change.regions if among is None or among.intersection(r.rewrites)]:
            checks += verification.check_regions(
                change.before, change.after, regions, change.inputs, shapes=shapes
            )
    return checks


def _bisect(suspects: Sequence[str], fails_without: Callable[[Sequence[str]], bool]) -> str:
    """The first rewrite with which the model fails. Suspects stand after those that they build on."""
    sound, unsound = 0, len(suspects)
    while unsound - sound > 1:
        middle = (sound + unsound) // 2
        sound, unsound = (sound, middle) if fails_without(suspects[middle:]) else (middle, unsound)
    return suspects[unsound - 1]
