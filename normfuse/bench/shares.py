"""What the two profilers have in common."""

import statistics
from collections.abc import Iterable, Mapping
from typing import Any

from normfuse.passes.compiler import PASSES, compile_graph
from normfuse.passes.ir.graph import Graph
from normfuse.passes.target import Target

RUNS = 7


def norm_nodes(graph: Graph, target: Target) -> set[Any]:
    """The ONNX or fx nodes that make up a norm. With every pass skipped, the compiler only recognizes."""
    compile_graph(graph, target, skip=PASSES)
    return {part.origin for node in graph if node.subjects for part in node.primitives}


def share(durations: Mapping[Any, list[float]], norms: Iterable[Any]) -> float:
    """The fraction of the total time that `norms` take.

    A node's time is its median times its number of calls, so that a slow first run does not count.
    """
    typical = {node: statistics.median(times) * len(times) for node, times in durations.items()}
    return sum(typical[node] for node in norms) / (sum(typical.values()) or 1)
