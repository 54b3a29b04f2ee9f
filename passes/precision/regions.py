"""Group the values that can share an exponent, in order of depth.

Sums, layout changes and ReLU tie their values into one *region*, and a weight starts a new one. A tie that
would leave a region no exponent is not made, so a stream of very wide range becomes several regions.
"""

import math
from collections import defaultdict
from collections.abc import Container, Iterable
from dataclasses import replace
from itertools import pairwise

from normfuse.passes.ir.graph import Value
from normfuse.passes.precision.laws import Factor, Role
from normfuse.passes.precision.operations import Operation, Operations
from normfuse.passes.precision.windows import (
    ANY,
    LEAST_HEADROOM,
    PINNED,
    SPARE_BITS,
    Exponents,
    Windows,
    between,
    common,
)
from normfuse.passes.rounding import LARGEST

_SMALLEST_HALF = 2.0**-24
_LARGEST_EPSILON = 2.0**-13


class Regions:
    def __init__(self, operations: Operations, windows: Windows, wide: Container[Operation]) -> None:
        self._operations, self._windows = operations, windows
        self._parents: dict[Value, Value] = {}
        self._allowed: dict[Value, Exponents] = {}
        """By the value that stands for each region."""
        self._statistics: set[Value] = set()
        """Powers of other values, and what follows from those. Their exponents are not theirs to choose."""
        self._loose: list[Value] = []
        """Values that cost one multiplication unless their exponent is 0."""
        for operation in operations.in_order:
            for value in operation.outputs:
                is_narrow = operation not in wide or any(r not in wide for r, _ in operations.readers[value])
                self._allowed[value] = (windows.of_output(value) if is_narrow else ANY) or ANY
            self._add(operation, is_narrow=operation not in wide)
        # Only now, or a stream would start at 0 and its early part be left with the least headroom.
        for value in (*self._loose, *(v for v in self._allowed if v in operations.graph.outputs)):
            if self.window(value).roomy >= -SPARE_BITS:
                self._restrict(value, PINNED)
        narrow = [operation for operation in operations.in_order if operation not in wide]
        self._leave_room_for_squares(narrow)
        self._keep_epsilons(narrow)

    def root(self, value: Value) -> Value:
        while (parent := self._parents.get(value)) is not None:
            self._parents[value] = self._parents.get(parent, parent)
            value = self._parents[value]
        return value

    def window(self, value: Value) -> Exponents:
        """The exponents that suit the value's whole region."""
        return self._allowed.get(self.root(value), PINNED)

    def _add(self, operation: Operation, *, is_narrow: bool) -> None:
        law, operands = operation.law, operation.operands
        for slot in operation.pinned:
            self._restrict(operands[slot], PINNED)
        for factor in () if operation.is_tie else law.factors:
            self._tie([*self._run_time(operation, factor), *(operation.passed * (factor is law.factors[0]))])
        if not operation.results:
            return
        if any(self._windows.is_shared_table(operation, slot) for slot in operands):
            self._loose += operation.results
        result = operation.results[0]
        self._tie(operation.results)
        if operation.is_tie:
            for value in self._run_time(operation, law.factors[0]):
                if law.role is Role.SUM and self.window(value).is_pinned:
                    self._loose.append(result)
                else:
                    self._tie([result, value])
            if self._statistics.intersection(operands.values()):
                self._statistics.update(operation.results)
        else:
            self._follow_product(operation, is_narrow=is_narrow)
        self._tie([result, *(operands[slot] for slot in law.addends if not operands[slot].is_constant)])
        tied = (*law.addends, *(law.factors[0].slots if operation.is_tie else ()))
        for slot in tied if is_narrow else ():
            if operands[slot].is_constant and not self._windows.is_shared_table(operation, slot):
                self._restrict(result, self._windows.of_operand(operation, slot))

    def _follow_product(self, operation: Operation, *, is_narrow: bool) -> None:
        result = operation.results[0]
        factors = [factor for factor in operation.law.factors if factor.power]
        varying = [(values[0], f.power) for f in factors if (values := self._run_time(operation, f))]
        weights = [f for f in factors if not self._run_time(operation, f) and abs(f.power) == 1]
        bases = [value for value, _ in varying]
        statistics = self._statistics.intersection(bases)
        if statistics and statistics != set(bases):
            self._restrict(result, PINNED)  # A value over its own statistic, where the exponents cancel.
        elif statistics or any(power != 1 for _, power in varying) or len(set(bases)) < len(bases):
            self._statistics.update(operation.results)
        elif weights:
            reach = common(self._windows.of_operand(operation, slot) for slot in weights[0].slots)
            ends = sorted(int(end * weights[0].power) for end in (reach.precise, reach.high))
            start = sum(self.window(value).best for value in bases)
            self._restrict(result, between(start + ends[0], start + ends[1]) if is_narrow else ANY)
        elif free := [value for value in bases if not self.window(value).is_pinned]:
            largest = min(free, key=lambda value: self.window(value).high)
            if not any(self.window(value).best for value in bases if value is not largest):
                self._tie([result, largest])
        else:
            self._restrict(result, PINNED)

    def _leave_room_for_squares(self, operations: list[Operation]) -> None:
        """On another input, a stream may reach its peak in an earlier layer."""
        peaks = defaultdict[Value, float](float)
        for value in self._allowed:
            if extent := self._windows.extent(value):
                peaks[self.root(value)] = max(peaks[self.root(value)], extent.peak)
        for operation in operations:
            if operation.results and [factor.power for factor in operation.law.factors] == [2]:
                for value in operation.run_time_operands:
                    peak = max(peaks[self.root(value)], 1)
                    roomy = math.floor(math.log2(LARGEST["float16"] / LEAST_HEADROOM / peak**2))
                    self._restrict(operation.results[0], replace(ANY, roomy=roomy))

    def _keep_epsilons(self, operations: list[Operation]) -> None:
        """One that rounds to zero makes NaN of a row of zeros. But the square has to fit first."""
        for operation in operations:
            for value in operation.operands.values():
                if operation.results and is_epsilon(operation, value):
                    lowest = min(math.ceil(math.log2(_SMALLEST_HALF / value.array().item())), 0)
                    if lowest <= self.window(operation.results[0]).best:
                        self._restrict(operation.results[0], between(lowest, ANY.high))

    def _run_time(self, operation: Operation, factor: Factor) -> list[Value]:
        return [value for slot in factor.slots if not (value := operation.operands[slot]).is_constant]

    def _tie(self, values: Iterable[Value]) -> None:
        for first, other in pairwise(values):
            ours, theirs = self.root(first), self.root(other)
            both = self.window(ours) & self.window(theirs)
            # A step between a square and its mean would have to hold the range of both anyway.
            if ours is not theirs and (both.is_comfortable or (both and other in self._statistics)):
                self._parents[ours], self._allowed[theirs] = theirs, both

    def _restrict(self, value: Value, window: Exponents) -> None:
        """Unless that leaves no exponent. A multiplication then makes up the difference."""
        own = self.window(value)
        both = own & window
        if not value.is_constant and both and (both.is_comfortable or not own.is_comfortable):
            self._allowed[self.root(value)] = both


def is_epsilon(operation: Operation, value: Value) -> bool:
    """Whether a constant is a tiny number that keeps a divisor from zero."""
    number = value.scalar() if operation.law.role in (Role.SUM, Role.FLOOR) else None
    return number is not None and 0 < number < _LARGEST_EPSILON
