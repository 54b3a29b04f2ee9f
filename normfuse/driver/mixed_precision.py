"""Mixed precision: find few operators that, left in float32, bring a lossy model within its budget.

Errors do not add up by operator, since a value is rounded if either its producer or its reader is lossy.
So every choice is judged by the error of the whole model, and neighbours are tried together.
"""

import heapq
import re
from collections import Counter
from collections.abc import Callable, Collection, Sequence
from itertools import count

from normfuse.passes.precision.findings import LossyOperator

_LAYER_NUMBER = re.compile(r"(?<=[./])\d+(?=[./]|$)")


def fewest_kept(
    choices: Sequence[LossyOperator], is_good: Callable[[Collection[str]], bool], most_trials: int
) -> list[LossyOperator]:
    """A small subset of `choices` to keep in float. `is_good` takes keys, and holds for all but not for none.

    The search starts with all of them kept. It converts the costliest run that it can, and halves each run
    that it cannot. What is undecided after `most_trials` stays kept, so the result has always passed a trial.
    """
    roles = _roles(choices)
    kept, order = {choice.key for choice in choices}, count()
    pending: list[tuple[float, int, list[LossyOperator]]] = []
    # An operator with no matrix work still costs its casts.
    least = max(sum(choice.work for choice in choices), 1) / (4 * max(len(choices), 1))

    def halve(run: list[LossyOperator]) -> None:
        places = [i for i in range(1, len(run)) if roles[run[i]] != roles[run[i - 1]]] or range(1, len(run))
        if middle := min(places, key=lambda place: abs(2 * place - len(run)), default=0):
            for half in (run[:middle], run[middle:]):
                heapq.heappush(pending, (-sum(each.work + least for each in half), next(order), half))

    halve(sorted(choices, key=roles.__getitem__))
    for _ in range(most_trials):
        if not pending:
            break
        run = heapq.heappop(pending)[-1]
        if is_good(fewer := kept - {choice.key for choice in run}):
            kept = fewer
        else:
            halve(run)
    return [choice for choice in choices if choice.key in kept]


def _roles(choices: Sequence[LossyOperator]) -> dict[LossyOperator, int]:
    """Number the choices by role, so that the same operator in every repeated block gets the same number."""
    in_layer, numbers = Counter[tuple[str, str]](), dict[tuple[str, str, int], int]()
    roles = {}
    for choice in choices:
        in_layer[choice.name, choice.operator] += 1
        role = _LAYER_NUMBER.sub("", choice.name), choice.operator, in_layer[choice.name, choice.operator]
        roles[choice] = numbers.setdefault(role, len(numbers))
    return roles
