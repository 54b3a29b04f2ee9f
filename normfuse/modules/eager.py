"""What Dynamo would trace differently from how it runs: `is_compiling()`, and `try` around operators."""

import dis
import operator
import re
from collections.abc import Callable
from functools import lru_cache
from itertools import pairwise, takewhile
from types import CodeType
from typing import Any

from torch import Size, SymInt, Tensor, fx

from normfuse.frontends.torch import probing
from normfuse.modules.aten import ENTER_AUTOCAST, SET_GRAD, Untraceable, name_of
from normfuse.modules.conditions import Condition, condition_of
from normfuse.modules.traced import TracedGraph
from normfuse.torch_internals import guard_tree
from normfuse.torch_internals.dynamo import TracedFrame

_LIBRARIES = frozenset({
    "normfuse", "torch", "torchvision", "transformers", "diffusers", "timm", "kernels", "accelerate", "peft",
})  # fmt: skip
"""Packages that hear True from `is_compiling()`. They ask in order to skip what no graph can hold.

Their `except` clauses only reword errors, so a graph may ignore them.
"""
_MASK_CODE = frozenset({
    "transformers.masking_utils",
    "transformers.modeling_attn_mask_utils",
    "transformers.integrations.sdpa_attention",
})  # fmt: skip
"""Library modules that hear False, as when compiled they build masks that rule out the flash kernel."""
_HELPER = re.compile(r"is_\w*(compiling|exporting|tracing)")
"""Matches a library function that asks on behalf of its caller, such as `is_tracing` in transformers."""
_TESTS_TRUTH = ("_IF_TRUE", "_IF_FALSE", "_OR_POP", "TO_BOOL", "UNARY_NOT")
_IS_CAUGHT = "normfuse_is_caught"


class Watcher:
    """Follows one trace from instruction to instruction."""

    def __init__(self, *, follows_masks: bool) -> None:
        """Start watching a trace.

        With `follows_masks`, mask code takes the same branches as in eager mode.
        """
        self.follows_masks, self.has_failed = follows_masks, False
        self._conditions: list[Condition] = []

    def denies_compiling(self, frame: TracedFrame) -> bool:
        """True if `is_compiling` and its kin are to answer `frame` as they do in eager mode."""
        return not _is_library(frame) or self._follows(frame)

    def step(self, frame: TracedFrame, take_step: Callable[[], Any]) -> Any:
        if self._follows(frame):
            return self._step_in_mask_code(frame, take_step)
        if _is_library(frame):
            is_answer = frame.instruction.opname == "RETURN_VALUE" and _HELPER.fullmatch(frame.code.co_name)
            if is_answer and self.denies_compiling(frame.caller()):
                frame.replace_top(False)
            return take_step()
        if frame.instruction.exn_tab_entry is None or not _has_handler(frame.code):
            return take_step()
        last = next(iter(reversed(frame.graph.nodes)), None)
        result = take_step()
        for node in takewhile(lambda node: node is not last, reversed(frame.graph.nodes)):
            if node.op.startswith("call"):
                node.meta[_IS_CAUGHT] = True
        return result

    def add_guards(self) -> None:
        """Guards the graph so that it serves only calls that take the same branches. Call it in a backend."""
        for condition in self._conditions:
            guard_tree.add_last_guard(condition.holds)

    def _follows(self, frame: TracedFrame) -> bool:
        return self.follows_masks and frame.module_name in _MASK_CODE

    def _step_in_mask_code(self, frame: TracedFrame, take_step: Callable[[], Any]) -> Any:
        """Takes one step, after replacing a tensor that is about to be tested by its truth in this call."""
        node = frame.tensor_on_top() if frame.instruction.opname.endswith(_TESTS_TRUTH) else None
        if node is not None and (condition := condition_of(node, frame)):
            self._conditions.append(condition)
            frame.replace_top(condition.outcome)
        try:
            return take_step()
        except Exception:
            self.has_failed = True
            raise


def can_retry(graph: fx.Graph, traced: TracedGraph) -> bool:
    """Whether the user's code, with its `except` clauses, can take a failed call. `graph` is Dynamo's."""
    caught = [node for node in graph.nodes if _IS_CAUGHT in node.meta]
    if any(map(_computes, set(caught) - _needed(graph))):
        raise Untraceable("it catches the errors of an operator whose result it does not use")
    has_effects = _has_effects(traced)
    if has_effects and caught:
        raise Untraceable("it catches errors, and has side effects that a failed graph would leave behind")
    return not has_effects


def _is_library(frame: TracedFrame) -> bool:
    return frame.module_name.partition(".")[0] in _LIBRARIES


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
    """True if a node computes something and so may raise. Unpacking a result or reading a size cannot."""
    if node.target is operator.getitem:
        return isinstance(node.all_input_nodes[0].meta.get("example_value"), Tensor)
    return not isinstance(node.meta.get("example_value"), int | SymInt | Size)


def _has_effects(traced: TracedGraph) -> bool:
    return any(node.op in ("placeholder", "get_attr") for node in traced.written) or any(
        name_of(node) in (ENTER_AUTOCAST, SET_GRAD) or probing.node_draws(node)
        for node in traced.module.graph.nodes
    )
