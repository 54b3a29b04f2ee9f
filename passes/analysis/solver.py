"""One solver for every fact that flows over the graph, forward, backward or both.

An analysis states a fact about a value and iterates. For each node that it is given, it states what follows
for the node's other values. When the iteration ends, `facts` and `region` describe all that was reached.
"""

import heapq
from collections.abc import Callable, Iterable, Iterator
from enum import IntFlag
from itertools import count
from typing import Generic, TypeVar

from normfuse.passes.ir.graph import Graph, Node, Value

Fact = TypeVar("Fact")

NEARBY = 64
"""The default limit on the nodes that one analysis visits, which keeps a pass linear in time."""


class Direction(IntFlag):
    BACKWARD = 1
    FORWARD = 2
    BOTH = 3


class Solver(Generic[Fact]):
    def __init__(
        self,
        graph: Graph,
        limit: int = NEARBY,
        *,
        join: Callable[[Fact, Fact], Fact] | None = None,
        exclude: Iterable[Node] = (),
    ) -> None:
        """Set up an analysis that visits at most `limit` nodes.

        `join` merges two facts about one value and must converge. Without it, the first fact stands.
        """
        self.facts: dict[Value, Fact] = {}
        self.region: dict[Node, None] = {}
        """The visited nodes, in the order of their first visits."""
        self.stopped_at: Node | None = None
        """The node at which `limit` stopped the analysis, if it did. The facts are then incomplete."""
        self._graph, self._limit, self._join = graph, limit, join
        self._excluded, self._done = frozenset(exclude), set(exclude)
        self._queue: list[tuple[Direction, int, int, Node]] = []
        self._serial = count()

    def state(self, value: Value, fact: Fact, direction: Direction) -> None:
        """Record a fact. If it is new, the value's producer or readers are visited, or visited again."""
        if value in self.facts:
            known = self.facts[value]
            if self._join is None or (fact := self._join(known, fact)) == known:
                return
        self.facts[value] = fact
        if Direction.BACKWARD in direction and (producer := self._graph.producer(value)):
            self._enqueue(producer, Direction.BACKWARD, -producer.position)
        if Direction.FORWARD in direction:
            for index, reader in enumerate(self._graph.readers(value)):
                if index > self._limit + len(self._excluded):
                    self.stopped_at = reader
                    break
                self._enqueue(reader, Direction.FORWARD, reader.position)

    def _enqueue(self, node: Node, direction: Direction, order: int) -> None:
        if self._join and node not in self._excluded:
            self._done.discard(node)
        if node not in self._done:
            heapq.heappush(self._queue, (direction, order, next(self._serial), node))

    def __iter__(self) -> Iterator[tuple[Node, Direction]]:
        """Visit producers last to first, then readers first to last, so one visit is often enough."""
        visits = 0
        while self._queue:
            direction, _, _, node = heapq.heappop(self._queue)
            if node in self._done:
                continue
            if (visits := visits + 1) > self._limit:
                self.stopped_at = node
                return
            self._done.add(node)
            self.region[node] = None
            yield node, direction
