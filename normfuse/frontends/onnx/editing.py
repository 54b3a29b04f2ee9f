"""What every edit of an ONNX model needs: its values, who reads them, and names that are free."""

from collections.abc import Iterable
from itertools import chain, count

import onnx_ir as ir


class FreeNames:
    def __init__(self) -> None:
        self._suffixes: dict[str, count[int]] = {}

    def take(self, wanted: str, taken: set[str | None]) -> str:
        """Return `wanted`, with a numeric suffix if it is in `taken`, and add the result to `taken`."""
        numbered = (f"{wanted}_{number}" for number in self._suffixes.setdefault(wanted, count(1)))
        name = next(name for name in chain([wanted], numbered) if name not in taken)
        taken.add(name)
        return name


def is_read(value: ir.Value) -> bool:
    return bool(value.uses()) or value.is_graph_output()


def unlist_initializers(model: ir.Model) -> None:
    model.graph.inputs[:] = [value for value in model.graph.inputs if not value.is_initializer()]


def all_values(model: ir.Model) -> Iterable[ir.Value]:
    for graph in model.graphs():
        yield from dict.fromkeys([*graph.inputs, *graph.initializers.values()])
        for node in graph:
            yield from node.outputs
