"""A traced graph that reads a module's weights itself. Dynamo's code would fetch them all in every call."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from torch import Tensor, fx, nn

from normfuse import torch_internals
from normfuse.modules import weights
from normfuse.modules.guards import SEALED_TENSOR
from normfuse.modules.seal import Seal
from normfuse.modules.traced import TracedGraph


class GraphFailed(Exception):
    """A graph has raised and changed nothing, so the user's code can take the call."""


def weights_first(graph: fx.Graph, inputs: Sequence[Any]) -> list[Any]:
    """Reorders the inputs of Dynamo's graph, so that those which a seal covers can be bound."""
    given = dict(zip(graph.find_nodes(op="placeholder"), inputs, strict=True))
    for node in reversed(_sealed_inputs(graph)):
        if node is not (first := next(iter(graph.nodes))):
            first.prepend(node)
    return [given[node] for node in graph.find_nodes(op="placeholder")]


def _sealed_inputs(graph: fx.Graph) -> list[fx.Node]:
    inputs = graph.find_nodes(op="placeholder")
    return [node for node in inputs if SEALED_TENSOR.fullmatch(torch_internals.source_of(node))]


class ModuleGraph:
    def __init__(self, graph: fx.Graph, traced: TracedGraph, *, can_retry: bool) -> None:
        """Takes the weights off the inputs of `graph`, which is Dynamo's."""
        self._traced, self._can_retry = traced, can_retry
        sealed = _sealed_inputs(graph)
        self._weights_of = torch_internals.reader_of(sealed)
        torch_internals.drop_inputs(sealed)

    def bound_to(self, module: nn.Module, seal: Seal | None) -> Callable[..., Any]:
        """A function of the other inputs: for one call, or for as long as `seal` holds."""
        traced, stored = self._traced, self._weights_of({"module": module})
        is_current: Callable[[], bool] = _never
        latest: Callable[..., Any] = len

        def call(*given: Any) -> Any:
            nonlocal is_current, latest
            if not is_current():
                run, read = traced.rewritten_for((*stored, *given))
                # Marking a weight breaks the seal, and a write to it would mend that.
                is_sealed = seal and read is not None and max(read, default=-1) < len(stored) and seal.holds()
                latest = partial(run, *stored)
                is_current = (
                    _while_unwritten(traced, [stored[i] for i in read or ()]) if is_sealed else _never
                )
            try:
                return latest(*given)
            except Exception:
                if self._can_retry:
                    _fail_if_original_does(traced, (*stored, *given))
                raise

        return call


def _never() -> bool:
    return False


def _while_unwritten(traced: TracedGraph, read: Sequence[Tensor]) -> Callable[[], bool]:
    unwritten, epoch = weights.unwritten_since_now(read), traced.epoch
    return lambda: traced.epoch == epoch and not traced.changes and unwritten()


def _fail_if_original_does(traced: TracedGraph, args: Sequence[Any]) -> None:
    """An error that only the rewrite raises stays what it is, as no check must miss it."""
    try:
        traced.module.forward(*args)
    except Exception as error:
        raise GraphFailed(f"its graph raised an error ({type(error).__name__})") from error
