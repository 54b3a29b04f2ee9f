"""How large a model's values are, with each rounded to its declared type as on a GPU or an NPU.

ONNX Runtime's CPU provider keeps float16 values in float32 between nodes, which hides overflow. A loop
runs as one node, so only its results are rounded and measured.
"""

from collections.abc import Container, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import numpy as np

from normfuse.errors import NormfuseError
from normfuse.passes.precision.ranges import TensorRange
from normfuse.verification.arrays import Arrays, for_arithmetic, is_float, is_half, limits, named_leaves
from normfuse.verification.inputs.extremes import extremes
from normfuse.verification.inputs.signature import Inputs, Shapes
from normfuse.verification.inputs.variations import variations
from normfuse.verification.running.dataflow import CannotRun, Dataflow, Step, Subgraph, Values
from normfuse.verification.running.effects import with_effects
from normfuse.verification.running.runner import Runner, first_run, is_torch, open_runner

# A tensor whose peak is this far below the smallest normal number has lost four bits or more everywhere.
_UNDERFLOW = 1 / 16
# A mask is the lowest number of its type, give or take the score that was added to it.
_FILL = 0.99
_MEASURING_SEED = 1000
"""The check generates its inputs from 0 on."""
_UNINITIALIZED = ("empty", "empty_like", "empty_strided", "new_empty", "new_empty_strided")
"""Torch's operators whose results hold whatever was in memory, which is no range of the model's."""


@dataclass(frozen=True)
class ValueRange:
    """The measured range of one float input, weight or computed value."""

    name: str
    """The value's name in the graph, which is also the name that the passes use."""
    layer: str
    dtype: str
    magnitude: TensorRange
    """The value's range before any overflow or underflow."""
    is_weight: bool = False
    overflows: bool = False
    """Rounding to its type gave infinity. Values that only inherit an infinity do not count."""
    underflows: bool = False
    """Rounding to its type left zeros, or subnormal numbers with few bits, throughout."""

    @property
    def peak(self) -> float:
        """The largest finite magnitude. A mask does not count."""
        return (self.magnitude.unmasked if self.magnitude.whole.is_bound else self.magnitude.whole).peak

    def __str__(self) -> str:
        event = "overflows" if self.overflows else "underflows" if self.underflows else "fits"
        where = "" if self.layer == self.name else f" in {self.layer}"
        return f"{self.name!r}{where} {event} {self.dtype}, with a peak of {self.peak:.3g}"


@dataclass(frozen=True)
class StrictRun:
    outputs: Arrays
    ranges: tuple[ValueRange, ...]
    """The range of each value, in execution order."""

    @property
    def first_out_of_range(self) -> ValueRange | None:
        return first_out_of_range(self.ranges)


def run_strictly(
    model: Any, example_inputs: Any = None, *, shapes: Shapes | None = None, seed: int = 0
) -> StrictRun:
    """Takes any model and inputs that `verify` takes."""
    with open_runner(model) as runner, runner.loaded_strictly() as run:
        try:
            case, outputs = first_run(runner, run, *runner.candidates(example_inputs, shapes, seed))
            outputs = with_effects(outputs, (), case.inputs)
            graphs = runner.dataflows(case.inputs).values()
            return StrictRun(outputs, tuple(each for graph in graphs for each in ranges_in(*graph)))
        except CannotRun as failure:
            raise NormfuseError(f"The model cannot be run ({failure}), so run it where it can.") from failure


def measure_magnitudes(
    graph: Any, wanted: Container[str], examples: Sequence[Any], shapes: Shapes | None = None
) -> dict[str, TensorRange]:
    """The ranges of the float inputs and `wanted` values, by name, over all the examples.

    Takes a flat fx graph with lists of arguments, or an `onnx_ir` model, for which none may be given.
    """
    found: dict[str, TensorRange] = {}

    def measure(flow: Dataflow, feeds: Values, *, is_extreme: bool = False) -> None:
        """An extreme input shows how large a value gets, but not how large it usually is."""
        for each in ranges_in(flow, feeds, wanted):
            if each.overflows and not is_extreme:
                raise NormfuseError(
                    f"The model is {each.dtype} already, and {each}, so start from the model in float32."
                )
            known = found.get(each.name, each.magnitude)
            found[each.name] = known.reaching(each.magnitude) if is_extreme else known | each.magnitude

    try:
        if is_torch(graph):
            from normfuse.verification.torch.dataflow import opened_graphs

            with opened_graphs(graph) as (flow,):
                for arguments in examples:
                    measure(flow, flow.feeds(arguments))
        else:
            with open_runner(graph) as runner:
                usual = list(_accepted(runner, examples) if examples else _generated(runner, shapes))
                for inputs in usual:
                    measure(*runner.dataflows(inputs)[""])
                weights = (each.array for each in runner.weights()) if not examples else None
                for alternatives in extremes(runner.signature, usual[0], weights) if weights else ():
                    for inputs in alternatives:
                        with suppress(CannotRun):
                            measure(*runner.dataflows(inputs)[""], is_extreme=True)
                            break
    except CannotRun as failure:
        raise NormfuseError(
            f"The model's ranges cannot be measured, as it does not run ({failure}), so give inputs that fit."
        ) from failure
    return found


def _accepted(runner: Runner, examples: Sequence[Any]) -> Iterator[Inputs]:
    return (runner.accept(part) for example in examples for part in runner.split(example))


def _generated(runner: Runner, shapes: Shapes | None) -> Iterator[Inputs]:
    """Generate inputs to measure ranges on: one that the model runs on, and a batch if that runs too."""
    with runner.loaded() as run:
        case, _ = first_run(runner, run, *runner.candidates(None, shapes, _MEASURING_SEED))
        cases = [case]
        for other in next(variations(runner.signature, case, True, _MEASURING_SEED, has_labels=False)):
            with suppress(CannotRun):
                run(other.inputs)
                cases.append(other)
                break
    return (each.inputs for each in cases)


def first_out_of_range(ranges: Iterable[ValueRange]) -> ValueRange | None:
    """The first overflow, or else the first underflow, which is more often harmless."""
    found = [each for each in ranges if each.overflows or each.underflows]
    return min(found, key=lambda each: not each.overflows, default=None)


def ranges_in(
    flow: Dataflow, feeds: Values, wanted: Container[str] | None = None, *, only_suspects: bool = False
) -> list[ValueRange]:
    """The inputs and the `wanted` values of one run. Suspects are those that may be out of range."""
    ranges = [
        ValueRange(name, name, array.dtype.name, _magnitude(array), overflows=_holds_infinity(array))
        for name, array in feeds.items()
        if is_float(array)
    ]

    def watch(step: Step, operands: list[Any], results: Sequence[Any]) -> None:
        for position, (name, result) in enumerate(zip(step.outputs, results, strict=True)):
            if step.op in _UNINITIALIZED:
                result.zero_()
            for path, leaf in named_leaves(name, result) if wanted is None or name in wanted else ():
                if not is_float(array := flow.to_array(leaf)):
                    continue
                if _is_suspect(array):
                    exact = _unrounded(flow, step, operands, position, path)
                    ranges.append(_range(path, step, array, exact, map(flow.to_array, operands)))
                elif not only_suspects:
                    ranges.append(_range(path, step, array, None, ()))

    Subgraph(flow, feeds, flow.outputs).evaluate_strictly(feeds, watch)
    return ranges


def _range(
    name: str, step: Step, array: np.ndarray, exact: np.ndarray | None, operands: Iterable[Any]
) -> ValueRange:
    is_weight, dtype = not step.inputs, array.dtype.name
    if exact is None:
        overflows = is_weight and _holds_infinity(array)
        return ValueRange(name, step.label, dtype, _magnitude(array), is_weight, overflows)
    lost = np.isfinite(exact) & ~np.isfinite(for_arithmetic(array))
    if any(is_float(operand) and _is_fill(operand).any() for operand in operands):
        lost &= exact > 0  # A mask that turns into minus infinity still masks.
        exact = np.where(np.isneginf(for_arithmetic(array)), 0, exact)
    magnitude = TensorRange.of(exact)
    underflows = 0 < magnitude.whole.peak < _UNDERFLOW * float(limits(array.dtype).tiny)
    return ValueRange(name, step.label, dtype, magnitude, is_weight, bool(lost.any()), underflows)


def _is_suspect(array: np.ndarray) -> bool:
    if not is_half(array) or not array.size:
        return False
    # Magnitudes sort as their bits do, and NumPy is many times faster on those than on 16-bit floats.
    peak = float((array.view(np.uint16) & 0x7FFF).max().view(array.dtype))
    return not _UNDERFLOW * float(limits(array.dtype).tiny) <= peak < np.inf


def _unrounded(
    flow: Dataflow, step: Step, operands: list[Any], position: int, path: str
) -> np.ndarray | None:
    """The step's result in float64, from the same operands."""
    in_float64 = [
        flow.from_array(name, array.astype(np.float64))
        if is_float(array := flow.to_array(operand))
        else operand
        for name, operand in zip(step.inputs, operands, strict=True)
    ]
    with suppress(CannotRun):
        if operands:
            leaves = dict(named_leaves(step.outputs[position], step.compute(in_float64, True)[position]))
            return flow.to_array(leaves[path]).astype(np.float64)
    return None


def _holds_infinity(array: np.ndarray) -> bool:
    """Whether a 16-bit weight or input has overflowed. A scalar infinity is a bound, and -inf is a mask."""
    return is_half(array) and array.size > 1 and bool(np.isposinf(for_arithmetic(array)).any())


def _is_fill(array: np.ndarray) -> np.ndarray:
    return for_arithmetic(array) <= float(limits(array.dtype).min) * _FILL


def _magnitude(array: np.ndarray) -> TensorRange:
    """A 16-bit type's mask is left out, as its size does not tell it from a number."""
    numbers = for_arithmetic(array)
    return TensorRange.of(np.where(_is_fill(array), 0, numbers) if is_half(array) else numbers)
