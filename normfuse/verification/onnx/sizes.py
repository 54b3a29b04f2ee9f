"""The sizes of a model's inner values, from one run on the GPU.

Running it node by node on the CPU shows them too, but takes minutes on inputs that are meant for a GPU.
"""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress

import numpy as np
import onnx_ir as ir

from normfuse.passes.regions import Region
from normfuse.verification.arrays import FLOATS, Arrays
from normfuse.verification.inputs.signature import Inputs
from normfuse.verification.onnx.runner import OnnxRunner
from normfuse.verification.running.dataflow import CannotRun
from normfuse.verification.running.runner import Run

Wanted = Mapping[str, np.dtype | None]
"""The values to observe, by name: a dtype if the shape is enough, or None if the contents matter."""


def placeholder(shape: Sequence[int], dtype: np.dtype) -> np.ndarray:
    """An array of zeros that takes no memory."""
    return np.broadcast_to(np.zeros((), dtype), shape)


@contextmanager
def observing(model: ir.Model, wanted: Wanted) -> Iterator[Run]:
    """A run that gives the wanted values of the main graph, with placeholders where a shape is enough."""
    model = model.clone()
    values = {name: value for name, value in _main_values(model).items() if name in wanted}
    outputs: dict[str, str] = {}
    for name, value in values.items():
        result = ir.Value(name=f"normfuse:{len(outputs)}")
        operator = "Identity" if wanted[name] is None else "Shape"
        model.graph.append(ir.node(operator, [value], outputs=[result]))
        model.graph.outputs.append(result)
        outputs[str(result.name)] = name
    runner = OnnxRunner(model)
    runner.on_gpu = True

    with runner.loaded() as run:

        def observe(inputs: Inputs) -> Arrays:
            found = {outputs[key]: array for key, array in run(inputs).items() if key in outputs}
            return {
                name: array if (dtype := wanted[name]) is None else placeholder(array.tolist(), dtype)
                for name, array in found.items()
            }

        yield observe


def with_ports(model: ir.Model, regions: Sequence[Region], attempts: Iterable[Inputs]) -> list[Inputs]:
    """The first attempt that runs, with the values of the regions' inputs added, or else all attempts."""
    floats, attempts = {dtype.name: dtype for dtype in FLOATS}, list(attempts)
    ports = [port for region in regions for port in region.inputs]
    wanted = {p.name: floats.get(p.dtype or "") if len(p.shape or ()) > 1 else None for p in ports}
    if wanted.keys() <= _main_values(model).keys():
        with suppress(CannotRun), observing(model, wanted) as observe:
            for inputs in attempts:
                with suppress(CannotRun):
                    return [observe(inputs) | inputs]
    return attempts


def _main_values(model: ir.Model) -> dict[str, ir.Value]:
    graph = model.graph
    values = (*graph.inputs, *graph.initializers.values(), *(v for node in graph for v in node.outputs))
    return {value.name: value for value in values if value.name}
