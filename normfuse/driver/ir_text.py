"""A model's graph as the passes see it, for `normfuse inspect --ir`."""

from collections.abc import Sequence
from typing import Any

from normfuse.driver import paths
from normfuse.driver.pipeline import rewrite
from normfuse.errors import NormfuseError
from normfuse.passes.compiler import STAGES, observing
from normfuse.passes.ir.graph import Graph, Node
from normfuse.passes.ir.text import to_text


def ir_text(model: Any, example_inputs: Any = None, *, after: str = STAGES[-1], **options: Any) -> str:
    """The IR after one of `STAGES`, with the options of `optimize`. Each subgraph gets a heading."""
    if after not in STAGES:
        raise NormfuseError(f"There is no pass {after!r}, so choose one of {', '.join(STAGES)}.")
    if paths.is_checkpoint(model):
        raise NormfuseError("No pass runs on a checkpoint, so leave out --ir, or export the model.")
    texts: dict[str, str] = {}

    def record(label: str, stage: str, graph: Graph, nodes: Sequence[Node]) -> None:
        # A graph is compiled for the last time once all is known, such as the ranges of its values.
        if stage == after:
            texts[label] = to_text(graph, nodes)

    with observing(record):
        rewrite(model, example_inputs, **options)
    if len(texts) == 1:
        return "".join(texts.values())
    return "\n".join(f"# graph {label.strip('/')}".strip() + f"\n{text}" for label, text in texts.items())
