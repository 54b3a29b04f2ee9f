"""A traced graph that reads a module's weights itself. Dynamo's code would fetch them all in every call."""

from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any

from torch import fx, nn

from normfuse.modules.guards import WEIGHT_SOURCE
from normfuse.modules.snapshot import InstanceState
from normfuse.modules.traced import TracedGraph
from normfuse.torch_internals import dynamo, guard_tree


class GraphFailed(Exception):
    """A graph has raised and changed nothing, so the user's code can take the call."""


def weights_first(graph: fx.Graph, inputs: Sequence[Any]) -> list[Any]:
    """Reorders the inputs of Dynamo's graph, so that the module's weights can be bound."""
    given = dict(zip(graph.find_nodes(op="placeholder"), inputs, strict=True))
    for node in reversed(_weight_inputs(graph)):
        if node is not (first := next(iter(graph.nodes))):
            first.prepend(node)
    return [given[node] for node in graph.find_nodes(op="placeholder")]


def _weight_inputs(graph: fx.Graph) -> list[fx.Node]:
    inputs = graph.find_nodes(op="placeholder")
    return [node for node in inputs if WEIGHT_SOURCE.fullmatch(dynamo.source_of(node))]


class ModuleGraph:
    def __init__(
        self, graph: fx.Graph, traced: TracedGraph, counts: Counter[str | None], *, can_retry: bool
    ) -> None:
        """Takes the weights off the inputs of Dynamo's `graph`, so that Dynamo's code does not pass them."""
        self._traced, self._counts, self._can_retry = traced, counts, can_retry
        inputs = _weight_inputs(graph)
        self._weights_of = guard_tree.reader_at(*map(dynamo.source_of, inputs))
        for node in inputs:
            node.replace_all_uses_with(None)  # type: ignore[arg-type]
            graph.erase_node(node)

    def bound_to(self, module: nn.Module, state: InstanceState) -> Callable[..., Any]:
        """The graph as a function of its non-weight inputs. It is valid while `module` keeps its tensors."""
        traced, counts, stored, latest = (
            self._traced,
            self._counts,
            self._weights_of({"module": module}),
            None,
        )

        def call(*given: Any) -> Any:
            nonlocal latest
            args = stored + given
            choice = latest = traced.choose(args, latest, may_fold=not state.is_frozen)
            try:
                result = choice.run(*args)
            except Exception:
                if self._can_retry:
                    _fail_if_original_does(traced, args)
                raise
            counts[choice.reason] += 1
            return result

        return call


def _fail_if_original_does(traced: TracedGraph, args: Sequence[Any]) -> None:
    """Raises `GraphFailed` if the unoptimized graph fails too. An error of the rewrite alone must surface."""
    try:
        traced.module.forward(*args)
    except Exception as error:
        raise GraphFailed(f"its graph raised an error ({type(error).__name__})") from error
