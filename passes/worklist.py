"""Runs rules over a graph's nodes, either once or to a fixed point.

A rule is a pure function, so its answer can only change if a value that it asked the graph about gets another
producer or reader. The worklist records those values, and offers a node again in just that case.
"""

import inspect
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Sequence
from typing import Any, get_args

from normfuse.passes.committer import Committer
from normfuse.passes.ir import ops
from normfuse.passes.ir.graph import Node, Value
from normfuse.passes.plans import Answer

_MAX_VISITS = 32
"""How often one rule may visit one position.

The limit keeps time linear, and stops rules that undo each other.
"""
_QUERIES_PER_NODE = 2
_FREE_REACH = 16
"""How many nodes every search may visit. Larger ones draw on a budget that grows with the graph."""


class Rule:
    """A rewrite function with its arguments.

    The annotation of its node, such as `Node[ops.Conv]`, selects the ops.
    """

    def __init__(
        self,
        pass_name: str,
        function: Callable[..., Answer],
        *,
        last_first: bool = False,
        urgent: bool = False,
        **context: Any,
    ) -> None:
        """Wrap a rule's function.

        On a worklist rules take turns, but an `urgent` one never uses its turn up.
        """
        self.pass_name, self.function, self.context = pass_name, function, context
        self.last_first, self.urgent = last_first, urgent
        _, node, *others = inspect.signature(function).parameters.values()
        (self.takes,) = get_args(node.annotation) or (ops.Op,)
        self.searches = any(parameter.name == "reach" for parameter in others)
        """True if the function takes `reach`, the number of nodes that one search may visit."""


def run_once(committer: Committer, rule: Rule) -> bool:
    """Offer each node to the rule in order, and say whether the graph changed."""
    graph, changed = committer.graph, False
    for node in graph.nodes_of(rule.takes):
        if node in graph:
            changed |= committer.apply(rule.pass_name, node, rule.function(graph, node, **rule.context))
    return changed


class Worklist:
    """Runs rules to a fixed point.

    The rules take turns, and each turn handles all of that rule's pending nodes.
    """

    def __init__(self, committer: Committer, rules: Sequence[Rule]) -> None:
        self._committer, self._graph = committer, committer.graph
        self._pending = {rule: dict.fromkeys(self._graph.nodes_of(rule.takes)) for rule in rules}
        self._visits = {rule: Counter[int]() for rule in rules}
        self._watchers: dict[Value, list[tuple[Rule, Node]]] = defaultdict(list)
        self._budget = 10_000 + 2 * len(self._graph)
        self._graph.edits.clear()

    def run(self) -> None:
        self._wake()
        turns = Counter[Rule]()
        while rule := min(filter(self._pending.get, self._pending), key=turns.__getitem__, default=None):
            turns[rule] += not rule.urgent
            pending, visits = self._pending[rule], self._visits[rule]
            batch = sorted(pending, key=lambda node: node.position)
            visits.update({node.position for node in batch})
            for node in reversed(batch) if rule.last_first else batch:
                del pending[node]
                if node in self._graph and visits[node.position] <= _MAX_VISITS:
                    self._offer(rule, node)

    def _offer(self, rule: Rule, node: Node) -> None:
        reach = {"reach": _FREE_REACH + max(self._budget, 0)} if rule.searches else {}
        with self._graph.recording() as queries:
            answer = rule.function(self._graph, node, **rule.context, **reach)
        self._budget -= max(len(queries) // _QUERIES_PER_NODE - _FREE_REACH, 0) * rule.searches
        changed = self._committer.apply(rule.pass_name, node, answer)
        if node in self._graph:
            for value in dict.fromkeys(queries):
                self._watchers[value].append((rule, node))
        if changed:
            self._wake()

    def _wake(self) -> None:
        """Queue the new nodes, and every offer whose answer the latest edits may have changed."""
        for edited in self._graph.edits:
            for value in (*edited.operands, *edited.outputs):
                self._enqueue(self._watchers.pop(value, ()))
            if edited in self._graph:
                self._enqueue((rule, edited) for rule in self._pending if isinstance(edited.op, rule.takes))
        self._graph.edits.clear()

    def _enqueue(self, offers: Iterable[tuple[Rule, Node]]) -> None:
        for rule, node in offers:
            self._pending[rule][node] = None
