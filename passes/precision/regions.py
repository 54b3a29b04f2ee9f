"""Group the values that can share an exponent, in order of depth.

Sums, layout changes and ReLU tie their values into one *region*, and a weight starts a new one. A tie that
would leave a region no exponent is not made, so a stream of very wide range becomes several regions.
"""

import math
from collections import defaultdict
from collections.abc import Container, Iterable
from dataclasses import replace
from itertools import pairwise

from normfuse.passes.ir.graph import Node, Value
from normfuse.passes.precision.keep_float32 import epsilon_of
from normfuse.passes.precision.laws import Laws, is_sum
from normfuse.passes.precision.windows import (
    ANY,
    LEAST_HEADROOM,
    PINNED,
    SPARE_BITS,
    Exponents,
    Windows,
    between,
    common,
    lowest_exponent,
)
from normfuse.passes.rounding import LARGEST


class Regions:
    def __init__(self, laws: Laws, windows: Windows, in_float32: Container[Node]) -> None:
        self._laws, self._windows = laws, windows
        self._parents: dict[Value, Value] = {}
        self._allowed: dict[Value, Exponents] = {}
        """The exponents that each region allows, keyed by the region's root value."""
        self._statistics: set[Value] = set()
        """Powers of other values, and the values computed from them. Their operands fix their exponents."""
        self._loose: list[Value] = []
        """Values that cost one multiplication unless their exponent is 0."""
        for node in laws.nodes:
            for value in laws[node].outputs:
                is_half = any(each not in in_float32 for each in (node, *laws.readers[value]))
                self._allowed[value] = (windows.of_output(value) if is_half else ANY) or ANY
            self._add(node, is_half=node not in in_float32)
        # Pin these last, or a stream would start at 0 and leave its early part the least headroom.
        for value in (*self._loose, *(v for v in self._allowed if v in laws.graph.outputs)):
            if self.window(value).roomy >= -SPARE_BITS:
                self._restrict(value, PINNED)
        half = [node for node in laws.nodes if node not in in_float32]
        self._leave_room_for_squares(half)
        self._keep_epsilons(half)
        for node in half:
            if laws.support[node].rounds_statistics:
                self._restrict(node.x, windows.of_statistics(node))

    def root(self, value: Value) -> Value:
        while (parent := self._parents.get(value)) is not None:
            self._parents[value] = self._parents.get(parent, parent)
            value = self._parents[value]
        return value

    def window(self, value: Value) -> Exponents:
        """The exponents that suit the value's whole region."""
        return self._allowed.get(self.root(value), PINNED)

    def _add(self, node: Node, *, is_half: bool) -> None:
        law = self._laws[node]
        for value in law.pinned:
            self._restrict(value, PINNED)
        for factor in () if law.is_tie else law.factors:
            self._tie([*factor.run_time, *(law.passed * (factor is law.factors[0]))])
        if not law.results:
            return
        if reads_table := self._windows.reads_shared_table(node):
            self._loose += law.results
        result = law.results[0]
        self._tie(law.results)
        if law.is_tie:
            for value in law.factors[0].run_time:
                if is_sum(node) and self.window(value).is_pinned:
                    self._loose.append(result)
                else:
                    self._tie([result, value])
            if self._statistics.intersection(law.operands):
                self._statistics.update(law.results)
        else:
            self._follow_product(node, is_half=is_half)
        self._tie([result, *(value for value in law.addends if not value.is_constant)])
        tied = (*law.addends, *(law.factors[0].values if law.is_tie else ()))
        for value in tied if is_half and not reads_table else ():
            if value.is_constant:
                self._restrict(result, self._windows.of_operand(node, value))

    def _follow_product(self, node: Node, *, is_half: bool) -> None:
        law = self._laws[node]
        result = law.results[0]
        varying = [factor for factor in law.factors if factor.power and factor.run_time]
        weights = [factor for factor in law.factors if not factor.run_time and abs(factor.power) == 1]
        bases = [factor.run_time[0] for factor in varying]
        statistics = self._statistics.intersection(bases)
        if statistics and statistics != set(bases):
            self._restrict(result, PINNED)  # A value over its own statistic, where the exponents cancel.
        elif statistics or any(factor.power != 1 for factor in varying):
            self._statistics.update(law.results)
        elif weights:
            reach = common(self._windows.of_operand(node, value) for value in weights[0].values)
            ends = sorted(int(end * weights[0].power) for end in (reach.precise, reach.high))
            start = sum(self.window(value).best for value in bases)
            self._restrict(result, between(start + ends[0], start + ends[1]) if is_half else ANY)
        elif free := [value for value in bases if not self.window(value).is_pinned]:
            largest = min(free, key=lambda value: self.window(value).high)
            if not any(self.window(value).best for value in bases if value is not largest):
                self._tie([result, largest])
        else:
            self._restrict(result, PINNED)

    def _leave_room_for_squares(self, nodes: list[Node]) -> None:
        """Leave each square enough headroom for the peak of its operand's whole region.

        On another input, a stream may reach its peak in an earlier layer.
        """
        peaks = defaultdict[Value, float](float)
        for value in self._allowed:
            if extent := self._windows.extent(value):
                peaks[self.root(value)] = max(peaks[self.root(value)], extent.peak)
        for law in map(self._laws.__getitem__, nodes):
            for value in law.run_time_operands if law.results and law.powers == [2] else ():
                peak = max(peaks[self.root(value)], 1)
                roomy = math.floor(math.log2(LARGEST["float16"] / LEAST_HEADROOM / peak**2))
                self._restrict(law.results[0], replace(ANY, roomy=roomy))

    def _keep_epsilons(self, nodes: list[Node]) -> None:
        """Keep each epsilon from rounding to zero, where the square that it is added to still fits."""
        for node in nodes:
            if (epsilon := epsilon_of(self._laws, node)) and (results := self._laws[node].results):
                lowest = lowest_exponent(epsilon)
                if lowest <= self.window(results[0]).roomy + SPARE_BITS:
                    self._restrict(results[0], between(lowest, ANY.high))

    def _tie(self, values: Iterable[Value]) -> None:
        for first, other in pairwise(values):
            ours, theirs = self.root(first), self.root(other)
            both = self.window(ours) & self.window(theirs)
            # A step between a square and its mean would have to hold the range of both anyway.
            if ours is not theirs and (both.is_comfortable or (both and other in self._statistics)):
                self._parents[ours], self._allowed[theirs] = theirs, both

    def _restrict(self, value: Value, window: Exponents) -> None:
        """Limit the exponents of the value's region to `window`, unless that leaves none or loses precision.

        In that case a run-time multiplication makes up the difference.
        """
        own = self.window(value)
        both = own & window
        if not value.is_constant and both and (both.is_comfortable or not own.is_comfortable):
            self._allowed[self.root(value)] = both
