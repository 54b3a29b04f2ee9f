"""What an optimized module runs, apart from its weights: how it is compiled, and how it is stored."""

import inspect
import operator
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import fx, nn

from normfuse import torch_internals
from normfuse.formats.module_v1 import dtypes
from normfuse.formats.module_v1.interface import Interface, forward_function


@dataclass(frozen=True)
class Executable:
    interface: Interface
    steps: tuple["StoredNode", ...]
    """The lowered graph. Its `get_attr` targets are paths in the module."""
    dtype: torch.dtype | None
    """The floating-point type of the model when it was captured."""

    def graph(self) -> fx.Graph:
        graph, nodes = fx.Graph(), dict[str, fx.Node]()
        for step in self.steps:
            call = fx.node.map_aggregate((step.target, step.args, step.kwargs), lambda a: _decode(a, nodes))
            nodes[step.name] = graph.create_node(step.op, *call, name=step.name)
        return graph

    def interface_for(self, dtype: torch.dtype | None) -> Interface:
        tensors = (
            replace(t, dtype=dtype) if dtype and t.dtype == self.dtype else t for t in self.interface.tensors
        )
        return replace(self.interface, tensors=tuple(tensors))

    def compile(self, module: nn.Module, dtype: torch.dtype | None) -> Callable[..., Any]:
        """The `forward` method for `module`, whose weights are now of `dtype`."""
        graph = self.graph()
        if self.dtype and dtype and dtype != self.dtype:
            dtypes.convert(graph, self.dtype, dtype)
        results: Any = graph.output_node().args[0]
        detached = all(getattr(each, "target", None) is torch.ops.aten.detach.default for each in results)
        _read_tables(graph, module)
        code = graph.python_code(root_module="self")
        exec(code.src, code.globals)
        run = code.globals["forward"]
        return forward_function(self.interface_for(dtype), torch.no_grad()(run) if detached else run)

    def __deepcopy__(self, memo: dict[int, Any]) -> "Executable":
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        interface = replace(self.interface, signature=_with_text_annotations(self.interface.signature))
        return Executable, (interface, self.steps, self.dtype)


@dataclass(frozen=True)
class StoredNode:
    """An fx node that can be pickled."""

    name: str
    op: str
    target: Any
    args: tuple[Any, ...]
    kwargs: dict[str, Any]


@dataclass(frozen=True)
class StoredValue:
    name: str


@dataclass(frozen=True)
class StoredGlobal:
    """An attribute of `torch` that pickle cannot name, stored as its path."""

    path: str


def _decode(value: Any, nodes: dict[str, fx.Node]) -> Any:
    if isinstance(value, StoredGlobal):
        return operator.attrgetter(value.path)(torch)
    return nodes[value.name] if isinstance(value, StoredValue) else value


def _read_tables(graph: fx.Graph, root: nn.Module) -> None:
    """Reads weights straight from the modules' tables: `Module.__getattr__` takes a microsecond a level."""
    with graph.inserting_before(next(iter(graph.nodes))):
        found: dict[str, fx.Node] = {"": graph.placeholder("self")}

    def read(path: str) -> fx.Node:
        if path not in found:
            parent, _, name = path.rpartition(".")
            owner = root.get_submodule(parent)
            table = next(key for key, table in torch_internals.tables(owner).items() if name in table)
            found[path] = graph.call_function(
                operator.getitem, (graph.call_function(getattr, (read(parent), table)), name)
            )
        return found[path]

    for node in sorted(graph.find_nodes(op="get_attr")):
        with graph.inserting_before(node):
            node.replace_all_uses_with(read(node.target))
        graph.erase_node(node)


def _with_text_annotations(signature: inspect.Signature) -> inspect.Signature:
    """Loading should not need the classes that the original's annotations name."""

    def text(annotation: Any) -> Any:
        keep = annotation is signature.empty or isinstance(annotation, str)
        return annotation if keep else inspect.formatannotation(annotation)

    parameters = [
        parameter.replace(annotation=text(parameter.annotation))
        for parameter in signature.parameters.values()
    ]
    return signature.replace(parameters=parameters, return_annotation=text(signature.return_annotation))
