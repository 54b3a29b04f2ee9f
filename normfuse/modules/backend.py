"""The backend behind `torch.compile(model, backend="normfuse")`."""

from collections.abc import Callable, Collection, Sequence
from typing import Any

from torch import fx, nn

from normfuse import torch_internals
from normfuse.modules import aten
from normfuse.modules.later import GraphJob
from normfuse.modules.traced import Rewriting, Rewritten, TracedGraph
from normfuse.passes import compiler
from normfuse.torch_internals import dynamo


def compile_graph(graph: fx.GraphModule, example_inputs: Sequence[Any]) -> Callable[..., Any]:
    """Fuses norms into kernels. Weights are inputs of this graph, so none is folded or goes stale."""
    _compile_encoders()
    try:
        module = aten.to_aten(graph, example_inputs, {})
    except aten.Untraceable:  # For example, it needs gradients, and the kernels have no backward pass.
        return graph.forward
    traced, held = TracedGraph(module, {}, _fuse), list(aten.attributes_of(graph).values())
    return (lambda *args: traced(*args, *held)) if held else traced


def _fuse(traced: TracedGraph, args: Sequence[Any]) -> Rewritten:
    def compile_(graph: Any, target: Any, label: str, skip: Collection[str] = ()) -> compiler.Compiled:
        return compiler.compile_graph(graph, target, label, skip=("bake", "fold", "merge"))

    rewriting = Rewriting(traced, args, is_checked=False)
    return rewriting.assemble(GraphJob(rewriting, None).attempt(compile_).changes)


def _compile_encoders() -> None:
    """Compiles the encoder of a compiled encoder-decoder model, as `generate()` calls it directly."""
    for value in dynamo.traced_frame().f_locals.values():
        is_compiled = isinstance(value, nn.Module) and torch_internals.call_override(value) is not None
        if is_compiled and getattr(getattr(value, "config", None), "is_encoder_decoder", False):
            encoder = value.get_encoder()
            if torch_internals.call_override(encoder) is None:
                encoder.compile(backend=compile_graph)
