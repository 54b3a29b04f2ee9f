"""Follow a mask's large number through the graph. Inputs with no padding show nothing but zeros there."""

import math
from collections.abc import Container, Iterator

from normfuse.passes.ir.graph import Value
from normfuse.passes.precision.laws import Role
from normfuse.passes.precision.operations import WIDE, Operation, Operations
from normfuse.passes.rounding import LARGEST

_SMALLEST_POSITIVE_FILL = 1e8
"""A smaller factor may be a change of units."""


def makes_mask(operations: Operations, operation: Operation) -> bool:
    """As `(1 - mask) * -1e9` does, for a softmax."""
    if operation.law.role is not Role.OTHER or not any(map(operations.are_logits, operation.results)):
        return False
    return bool(_large_numbers(operation))


def exposed_to_masks(operations: Operations, preparing: Container[Operation]) -> Iterator[Operation]:
    """The operators in which a mask could become infinite, and then NaN.

    One that only adds it to the scores of a softmax is safe, as it gets a smaller number in its place.
    """
    fills: dict[Value, float] = {}
    for operation in operations.in_order:
        law = operation.law
        if law.role in (Role.MATMUL, Role.NORM):
            continue
        held = [
            fills[value]
            for slot, value in operation.operands.items()
            if value in fills and slot not in law.logits
        ]
        if law.role is Role.MOVE or operation in preparing:
            is_subtracted = makes_mask(operations, operation)
            large = _large_numbers(operation)
            held += [x for x in large if is_subtracted or not 0 < x < _SMALLEST_POSITIVE_FILL]
        if not held:
            continue
        fill = sum(held) if law.role is Role.SUM else max(held, key=abs)
        if any(factor.power for factor in law.factors):
            fills.update(dict.fromkeys(operation.results, fill))
        # Two masks add up to minus infinity in float16, which is right only if they do in float32.
        is_single = len(held) == 1 or law.role is Role.MOVE or max(held) < -LARGEST[WIDE] / 2
        are_scores = bool(operation.results) and operations.masked.issuperset(operation.results)
        if not (are_scores and is_single and max(held) < 0):
            yield operation


def _large_numbers(operation: Operation) -> list[float]:
    numbers = (value.scalar() or 0 for value in operation.operands.values())
    return [number for number in numbers if LARGEST["float16"] < abs(number) < math.inf]
