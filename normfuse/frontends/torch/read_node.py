"""One ATen node with what is known about its arguments."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from torch import fx

from normfuse import torch_internals
from normfuse.passes.ir.graph import Value, constant


@dataclass
class AtenNode:
    node: fx.Node
    values: dict[fx.Node, Value]
    outputs: list[Value]

    @property
    def operator(self) -> str:
        """The operator's name without its overload, such as "aten::add"."""
        schema = torch_internals.schema(self.node.target)
        return schema.name if schema else ""

    @cached_property
    def arguments(self) -> dict[str, Any]:
        """All arguments by name, however they were passed, with a `Value` for each node."""
        lookup: Any = self.values.__getitem__
        given = fx.map_arg((self.node.args, self.node.kwargs), lookup)
        parameters = torch_internals.schema(self.node.target).arguments
        defaults = {parameter.name: parameter.default_value for parameter in parameters}
        return defaults | dict(zip(defaults, given[0], strict=False)) | dict(given[1])

    def __getitem__(self, name: str) -> Any:
        return self.arguments.get(name)

    @property
    def x(self) -> Value:
        first = next(iter(self.arguments.values()))
        return first[0] if isinstance(first, list | tuple) else first

    @property
    def y(self) -> Value:
        return self.outputs[0]

    @property
    def rank(self) -> int:
        return len(self.x.dims)

    def axis(self, name: str = "dim") -> int:
        return self[name] % max(self.rank, 1)

    def last_axes(self, count: int) -> tuple[int, ...]:
        return tuple(range(self.rank - count, self.rank))

    def operand(self, name: str) -> Value:
        """An argument as a `Value`. A Python number becomes a constant of the result's type."""
        given = self[name]
        return given if isinstance(given, Value) else constant(name, np.array(float(given)), self.y.dtype)

    def is_literal(self, *names: str) -> bool:
        """Whether none of these arguments is decided at run time."""
        given = (self[name] if isinstance(self[name], list | tuple) else [self[name]] for name in names)
        return not any(isinstance(item, Value) for items in given for item in items)

    def is_used(self, index: int) -> bool:
        return index < len(self.outputs) and self.outputs[index].origin is not None
