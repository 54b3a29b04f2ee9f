"""What Dynamo traces differently from how it runs: `is_compiling()`, and `try` around operators."""

import dis
import operator
from collections.abc import Callable
from contextlib import AbstractContextManager
from functools import lru_cache
from itertools import pairwise
from types import CodeType

import torch
from torch import Tensor, fx

from normfuse import torch_internals
from normfuse.frontends.torch import probing
from normfuse.modules.aten import ENTER_AUTOCAST, SET_GRAD, Untraceable, name_of
from normfuse.modules.traced import TracedGraph

# These ask in order to skip checks and shortcuts that no graph can hold, and catch errors to reword them.
_LIBRARIES = {
    "normfuse",
    "torch",
    "torchvision",
    "transformers",
    "diffusers",
    "timm",
    "kernels",
    "accelerate",
    "peft",
}
_IS_CAUGHT = "normfuse_is_caught"


def watching(is_tracing: Callable[[], bool]) -> AbstractContextManager[None]:
    """For the time of a trace. Another thread's Dynamo, for which `is_tracing` says no, is left alone."""

    def on_node(node: fx.Node) -> None:
        if node.op.startswith("call") and is_tracing() and any(map(_catches, torch_internals.traced_calls())):
            node.meta[_IS_CAUGHT] = True

    return torch_internals.watching_dynamo(lambda: is_tracing() and _user_asks(), on_node)


def can_retry(graph: fx.Graph, traced: TracedGraph) -> bool:
    """Whether the user's code, with its `except` clauses, can take a failed call. `graph` is Dynamo's."""
    caught = [node for node in graph.nodes if _IS_CAUGHT in node.meta]
    if any(map(_computes, set(caught) - _needed(graph))):
        raise Untraceable("it catches the errors of an operator whose result it does not use")
    has_effects = _has_effects(traced)
    if has_effects and caught:
        raise Untraceable("it catches errors, and has side effects that a failed graph would leave behind")
    return not has_effects


def _user_asks() -> bool:
    """Also through a helper, such as `is_torchdynamo_compiling` in transformers."""
    calls = torch_internals.traced_calls()
    askers = (c for c in calls if not (c.package in _LIBRARIES and c.code.co_name.startswith("is_")))
    return next(askers).package not in _LIBRARIES


def _catches(call: torch_internals.TracedCall) -> bool:
    return call.is_in_block and call.package not in _LIBRARIES and _has_handler(call.code)


@lru_cache(256)
def _has_handler(code: CodeType) -> bool:
    names = [instruction.opname for instruction in dis.get_instructions(code)]
    is_bare = ("PUSH_EXC_INFO", "POP_TOP") in pairwise(names)
    return is_bare or "CHECK_EXC_MATCH" in names or "CHECK_EG_MATCH" in names or "suppress" in code.co_names


def _needed(graph: fx.Graph) -> set[fx.Node]:
    needed = set[fx.Node]()
    for node in reversed(graph.nodes):
        if node.op == "output" or not needed.isdisjoint(node.users):
            needed.add(node)
    return needed


def _computes(node: fx.Node) -> bool:
    """Unpacking a result, or reading a size, cannot fail."""
    if node.target is operator.getitem:
        return isinstance(node.all_input_nodes[0].meta.get("example_value"), Tensor)
    return not isinstance(node.meta.get("example_value"), int | torch.SymInt | torch.Size)


def _has_effects(traced: TracedGraph) -> bool:
    return any(node.op in ("placeholder", "get_attr") for node in traced.written) or any(
        name_of(node) in (ENTER_AUTOCAST, SET_GRAD) or probing.node_draws(node)
        for node in traced.module.graph.nodes
    )
