"""A branch on a tensor that depends on a call's arguments alone, such as whether a batch has any padding.

The trace takes the side that its own call takes. The operators that decide become a guard of the graph.
"""

import re
from collections.abc import Callable
from dataclasses import dataclass
from functools import lru_cache, partial
from typing import Any

import torch
from torch import SymInt, Tensor, fx, nn

from normfuse import torch_internals
from normfuse.modules.aten import name_of
from normfuse.passes.ir.graph import ancestry
from normfuse.torch_internals import dynamo, guard_tree

_UNREPEATABLE = re.compile("rand|bernoulli|dropout|multinomial|normal|poisson|empty")


@dataclass(frozen=True)
class Condition:
    read: Callable[[dict[str, Any]], tuple[Any, ...]]
    """Gets the sizes and tensors that decide the branch from the locals of the traced function."""
    decide: Callable[..., bool | None]
    outcome: bool

    def holds(self, arguments: dict[str, Any]) -> bool:
        return self.decide(*self.read(arguments)) is self.outcome


def condition_of(result: fx.Node, frame: dynamo.TracedFrame) -> Condition | None:
    """A guard on the truth of `result`, a node of Dynamo's graph. None if it cannot run before the call."""
    nodes = ancestry([result], lambda node: [] if _is_size(node) else node.all_input_nodes)
    if not all(map(_is_repeatable, nodes)):
        return None
    inputs = [node for node in nodes if _is_size(node) or node.op == "placeholder"]
    graph = fx.Graph()
    copies = {node: graph.placeholder(f"input_{index}") for index, node in enumerate(inputs)}
    for node in nodes:
        if node not in copies:
            copies[node] = graph.node_copy(node, copies.__getitem__)
    graph.output(graph.call_function(bool, (copies[result],)))
    decide: Any = fx.GraphModule(nn.Module(), graph).forward
    decide = lru_cache(decide) if all(map(_is_size, inputs)) else partial(_unless_capturing, decide)
    sources = [frame.source_of_size(_value(n)) if _is_size(n) else dynamo.source_of(n) for n in inputs]
    try:
        read = guard_tree.reader_at(*sources)
        with torch_internals.dispatch_modes_disabled():
            return Condition(read, decide, bool(decide(*read(frame.root_locals))))
    except Exception:  # A source may name a global, or a helper of Dynamo's.
        return None


def _unless_capturing(decide: Callable[..., bool], *inputs: Any) -> bool | None:
    """Calls `decide`, or returns None during a CUDA graph's capture, which reading a value would spoil."""
    is_capturing = torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()
    return None if is_capturing else decide(*inputs)


def _value(node: fx.Node) -> Any:
    return node.meta.get("example_value")


def _is_size(node: fx.Node) -> bool:
    return isinstance(_value(node), SymInt)


def _is_repeatable(node: fx.Node) -> bool:
    """True if a guard can recompute the node, unlike a weight, a random draw or an overwritten tensor."""
    value = _value(node)
    if isinstance(value, nn.Parameter) or node.op in ("get_attr", "call_module"):
        return False
    if node.op != "placeholder" and _UNREPEATABLE.search(name_of(node)):
        return False
    return not isinstance(value, Tensor) or not torch_internals.write_count(value)
