"""The sizes of a model's values, before a conversion to a narrow type."""

from collections.abc import Container, Iterator, Sequence
from contextlib import suppress
from typing import Any

import numpy as np

from normfuse.errors import NormfuseError
from normfuse.passes.precision.ranges import TensorRange
from normfuse.verification.inputs.signature import Inputs, Shapes
from normfuse.verification.inputs.variations import variations
from normfuse.verification.running.dataflow import CannotRun, Dataflow, Step, Subgraph
from normfuse.verification.running.runner import Runner, first_run, is_torch, open_runner

_MEASURING_SEED = 1000
"""The check generates its inputs from 0 on."""
_UNINITIALIZED = ("empty", "empty_like", "empty_strided", "new_empty", "new_empty_strided")
"""Torch's operators whose results hold whatever was in memory, which is no range of the model's."""


def measure_magnitudes(
    graph: Any, wanted: Container[str], examples: Sequence[Any], shapes: Shapes | None = None
) -> dict[str, TensorRange]:
    """Of the `wanted` float32 values, by name, over all the examples.

    Takes a flat fx graph with lists of arguments, or an `onnx_ir` model, for which none may be given.
    """
    found: dict[str, TensorRange] = {}
    try:
        if is_torch(graph):
            from normfuse.verification.torch.dataflow import opened_graphs

            with opened_graphs(graph) as (flow,):
                for arguments in examples:
                    _measure(flow, flow.feeds(arguments), wanted, found)
        else:
            with open_runner(graph) as runner:
                for inputs in _accepted(runner, examples) if examples else _generated(runner, shapes):
                    _measure(*runner.dataflows(inputs)[""], wanted, found)
    except CannotRun as failure:
        raise NormfuseError(
            f"The model's ranges cannot be measured, as it does not run ({failure}), so give inputs that fit."
        ) from failure
    return found


def _accepted(runner: Runner, examples: Sequence[Any]) -> Iterator[Inputs]:
    return (runner.accept(part) for example in examples for part in runner.split(example))


def _generated(runner: Runner, shapes: Shapes | None) -> Iterator[Inputs]:
    """One input, and a batch of others."""
    with runner.loaded() as run:
        case, _ = first_run(runner, run, *runner.candidates(None, shapes, _MEASURING_SEED))
        cases = [case]
        for other in next(variations(runner.signature, case, True, _MEASURING_SEED, has_labels=False)):
            with suppress(CannotRun):
                run(other.inputs)
                cases.append(other)
                break
    return (each.inputs for each in cases)


def _measure(flow: Dataflow, feeds: Inputs, wanted: Container[str], found: dict[str, TensorRange]) -> None:
    def note(name: str, array: Any) -> None:
        if isinstance(array, np.ndarray) and array.dtype == np.float32:
            magnitude = TensorRange.of(array)
            found[name] = found[name] | magnitude if name in found else magnitude

    def watch(step: Step, operands: list[Any], results: Sequence[Any]) -> None:
        for name, result in zip(step.outputs, results, strict=True):
            if step.op in _UNINITIALIZED:
                result.zero_()
            if name in wanted:
                note(name, flow.to_array(result))

    for name, array in feeds.items():
        note(name, array)
    Subgraph(flow, feeds, flow.outputs).evaluate_strictly(feeds, watch)
