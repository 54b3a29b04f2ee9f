"""Track an attention mask's large fill value through the graph. Unpadded inputs never show it."""

import math
from collections.abc import Container, Iterator

from normfuse.passes.ir.graph import Node, Value
from normfuse.passes.precision.laws import FLOAT32, Laws, is_lookup, is_matmul, is_move, is_norm, is_sum
from normfuse.passes.rounding import LARGEST

_SMALLEST_POSITIVE_FILL = 1e8
"""The smallest positive constant that counts as a mask's fill value. A smaller one may convert units."""


class Masks:
    def __init__(self, laws: Laws) -> None:
        self._laws = laws
        self.scores: set[Value] = set()
        """The results of sums and moves that only a softmax reads in the end. They may hold a mask."""
        for node in reversed(laws.nodes):
            if is_sum(node) or is_move(node):
                self.scores.update(filter(self._are_logits, laws[node].results))

    def is_held_by(self, value: Value, reader: Node) -> bool:
        """Whether an operand's very negative numbers are a mask, so that any other such number will do."""
        producer = self._laws.graph.producer(value)
        return self._enters_softmax(value, reader) and not (producer and is_matmul(producer))

    def is_made_by(self, node: Node) -> bool:
        """Whether a node makes a mask for a softmax, as `(1 - mask) * -1e9` does."""
        if is_sum(node) or is_move(node) or is_matmul(node) or is_norm(node) or is_lookup(node):
            return False
        return any(map(self._are_logits, self._laws[node].results)) and bool(self._large_numbers(node))

    def exposed(self, preparing: Container[Node]) -> Iterator[Node]:
        """The nodes in which a mask could become infinite, and then NaN.

        One that only adds it to the scores of a softmax is safe, as it gets a smaller number in its place.
        """
        fills: dict[Value, float] = {}
        for node in self._laws.nodes:
            law = self._laws[node]
            if is_matmul(node) or is_norm(node):
                continue
            # A sum may add one mask twice.
            held = [fills[value] for value in node.operands if value in fills and value not in law.logits]
            if is_move(node) or node in preparing:
                is_subtracted = self.is_made_by(node)
                large = self._large_numbers(node)
                held += [x for x in large if is_subtracted or not 0 < x < _SMALLEST_POSITIVE_FILL]
            if not held:
                continue
            fill = sum(held) if is_sum(node) else max(held, key=abs)
            if any(law.powers):
                fills.update(dict.fromkeys(law.results, fill))
            # Two masks add up to minus infinity in float16, which is right only if they do in float32.
            is_single = len(held) == 1 or is_move(node) or max(held) < -LARGEST[FLOAT32] / 2
            if not (self._gives_scores(node) and is_single and max(held) < 0):
                yield node

    def _are_logits(self, value: Value) -> bool:
        readers = self._laws.readers[value]
        is_inner = bool(readers) and value not in self._laws.graph.outputs
        return is_inner and all(self._enters_softmax(value, reader) for reader in readers)

    def _enters_softmax(self, value: Value, reader: Node) -> bool:
        return value in self._laws[reader].logits or self._gives_scores(reader)

    def _gives_scores(self, node: Node) -> bool:
        results = self._laws[node].results
        return bool(results) and self.scores.issuperset(results)

    def _large_numbers(self, node: Node) -> list[float]:
        numbers = (value.scalar() or 0 for value in self._laws[node].operands)
        return [number for number in numbers if LARGEST["float16"] < abs(number) < math.inf]
