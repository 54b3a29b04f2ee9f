"""The result for an `fx.GraphModule`: a plain GraphModule whose first node checks the call."""

import operator
from collections.abc import Callable
from dataclasses import replace
from inspect import Parameter, Signature
from typing import Any, Self

import torch
from torch import fx, nn

from normfuse.errors import NormfuseError
from normfuse.frontends.torch import dtypes, trees
from normfuse.frontends.torch.bindings import use_bindings
from normfuse.frontends.torch.executable import Executable
from normfuse.frontends.torch.flat import Flat, attribute_target
from normfuse.frontends.torch.interface import Interface
from normfuse.frontends.torch.lowering import lower
from normfuse.frontends.torch.module import OptimizedModule, adopt, floating_dtype, gather, plain_attributes

GATE = "normfuse_gate"


class Gate(OptimizedModule):
    """Checks the arguments, and gives the tensors in them."""

    convertible = True

    def _apply(self, fn: Callable[[torch.Tensor], torch.Tensor], recurse: bool = True) -> Self:
        if not self.convertible and fn(torch.empty(0, dtype=self._dtype)).dtype != self._dtype:
            raise NormfuseError(
                f"This graph names {self._dtype} itself; convert the original, then optimize it."
            )
        return super()._apply(fn, recurse)


class Rebuild(nn.Module):
    """Gives the results the structure that the original's had."""

    def __init__(self, template: trees.Template) -> None:
        super().__init__()
        self.template = template

    def forward(self, *results: Any) -> Any:
        return trees.unflatten(results, self.template)


def build_graph_module(
    original: fx.GraphModule, flat: Flat, interface: Interface, rewritten: fx.GraphModule
) -> fx.GraphModule:
    body, attributes = lower(flat, rewritten)
    root = gather(body, attributes, original, attribute_target)
    gate = _gate(interface, floating_dtype(original, interface))
    gate.convertible = not any(dtypes.names_dtype(node, gate._dtype) for node in body.nodes)
    use_bindings(body)

    graph = fx.Graph()
    tensors = graph.call_module(
        GATE, tuple(_placeholder(graph, p) for p in interface.signature.parameters.values())
    )
    placeholders = enumerate(body.find_nodes(op="placeholder"))
    inputs = {node: graph.call_function(operator.getitem, (tensors, index)) for index, node in placeholders}
    results: Any = graph.graph_copy(body, inputs)
    if _is_literal(interface.result):
        graph.output(trees.unflatten(results, interface.result))
    else:
        root.add_module("normfuse_rebuild", Rebuild(interface.result))
        graph.output(graph.call_module("normfuse_rebuild", tuple(results)))
    module = fx.GraphModule(nn.Module(), fx.Graph())
    module.add_module(GATE, gate)  # First, so that it can refuse a conversion before any weight changes.
    adopt(module, root)
    vars(module).update({k: v for k, v in plain_attributes(original).items() if k not in dir(module)})
    module.graph = graph
    return module.eval()


def _gate(interface: Interface, dtype: torch.dtype | None) -> Gate:
    graph, count = fx.Graph(), len(interface.tensors)
    graph.output(tuple(graph.placeholder(f"tensor_{index}") for index in range(count)))
    result = trees.Branch(tuple, None, tuple(map(trees.Leaf, range(count))))
    # The graph hands over `*args` and `**kwargs` as a tuple and a dict.
    signature = Signature(
        [Parameter(name, Parameter.POSITIONAL_ONLY) for name in interface.signature.parameters]
    )
    passing = replace(interface, signature=signature, result=result)
    return Gate(Executable.of(passing, graph, dtype), nn.Module())


def _placeholder(graph: fx.Graph, parameter: Parameter) -> fx.Node:
    stars = {Parameter.VAR_POSITIONAL: "*", Parameter.VAR_KEYWORD: "**"}.get(parameter.kind, "")  # type: ignore[call-overload]
    return graph.placeholder(stars + parameter.name, default_value=parameter.default)


def _is_literal(template: trees.Template) -> bool:
    """Whether fx can spell it."""
    if isinstance(template, trees.Branch):
        return template.kind in (tuple, list, dict) and all(map(_is_literal, template.children))
    return isinstance(template, trees.Leaf) or template.value is None
