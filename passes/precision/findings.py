"""What rescaling and conversion found and did, for the report."""

import math
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable
from dataclasses import dataclass, replace
from itertools import groupby

from normfuse.passes.ir import ops
from normfuse.passes.ir.graph import Node, Value
from normfuse.passes.ir.shapes import elements
from normfuse.passes.precision.laws import Laws, is_matmul
from normfuse.passes.precision.placing import Placement
from normfuse.passes.precision.windows import Windows
from normfuse.passes.remarks import Float32Reason
from normfuse.passes.rounding import LARGEST

_USUAL_SIZE = 64
"""The size assumed for a dynamic dimension that was not measured."""


@dataclass(frozen=True)
class ScaledRegion:
    """Values that were all multiplied by one power of two."""

    first: str
    last: str
    """The names of the region's first and last layer."""
    peak: float
    exponent: int

    @property
    def factor(self) -> float:
        return 2.0**self.exponent

    @property
    def peak_after(self) -> float:
        return self.peak * self.factor

    @property
    def headroom(self) -> float:
        return LARGEST["float16"] / self.peak_after


@dataclass(frozen=True)
class LayerPeak:
    name: str
    before: float
    after: float
    """The layer's largest magnitude after rescaling, among its float16 values. 0 if it has none."""


@dataclass(frozen=True)
class Float32Operator:
    """An operator that stays float32, or that would have to if another tool converts the model."""

    name: str
    operator: str
    reason: Float32Reason
    is_matmul: bool


@dataclass(frozen=True)
class LossyOperator:
    """An operator that was converted, and that stays float32 if its key is dropped."""

    key: str
    name: str
    operator: str
    work: float
    """The number of multiplications in the operator's matrix products."""


@dataclass(frozen=True)
class RangeFindings:
    regions: tuple[ScaledRegion, ...] = ()
    peaks: tuple[LayerPeak, ...] = ()
    """Each layer's largest magnitude before and after rescaling, in execution order."""
    wide: tuple[Float32Operator, ...] = ()
    """The operators that stay float32."""
    operators: int = 0
    """The number of operators that have float32 operands or results in the original."""
    steps: int = 0
    """How many multiplications were added."""
    work: float = 0.0
    """The multiplications in all matrix products, on the largest input that was measured."""
    float32_work: float = 0.0
    """The part of `work` that stays float32."""

    def __add__(self, other: "RangeFindings") -> "RangeFindings":
        """Combine the findings of two graphs. A region in both, as is common in a module, is listed once."""
        both = RangeFindings(*(ours + getattr(other, name) for name, ours in vars(self).items()))
        return replace(both, regions=tuple(dict.fromkeys(both.regions)))

    @property
    def overflows(self) -> list[LayerPeak]:
        """The layers at which a plain cast overflows."""
        return [peak for peak in self.peaks if peak.before > LARGEST["float16"]]

    @property
    def headroom(self) -> float | None:
        """Float16's maximum divided by the largest float16 value after rescaling. None if there is none."""
        highest = max((peak.after for peak in self.peaks), default=0)
        return LARGEST["float16"] / highest if highest else None


@dataclass(frozen=True)
class Conversion:
    """What rescaling and converting did to a whole model. A report holds it as `narrowing`."""

    dtype: str
    converts: bool
    """False if the model was only rescaled, for another tool to cast."""
    examples: int
    """The number of user inputs that the ranges were measured on. If 0, inputs were generated."""
    findings: RangeFindings

    @property
    def is_guessed(self) -> bool:
        """Whether this is a float16 conversion whose ranges come from generated inputs alone."""
        return self.dtype == "float16" and not self.examples


def float32_operators(kept: Iterable[tuple[Node, Float32Reason]]) -> tuple[Float32Operator, ...]:
    return tuple(
        Float32Operator(node.name, node.operator or type(node.op).__name__, reason, is_matmul(node))
        for node, reason in sorted(kept, key=lambda pair: pair[0].position)
    )


def matrix_work(node: Node, windows: Windows | None) -> float:
    """About how many multiplications a node's matrix products take."""

    def size(value: Value) -> float:
        measured = windows.range_of(value) if windows and not value.is_constant else None
        sizes = (dim if isinstance(dim, int) else _USUAL_SIZE for dim in value.shape or ())
        return measured.size if measured and measured.size else math.prod(sizes)

    if not is_matmul(node):
        return 0.0
    if isinstance(node.op, ops.Conv):
        weight = node.operands[1]
        return (
            size(node.x if node.op.transposed else node.y) * size(weight) / (elements(weight.dims[:1]) or 1)
        )
    depth = (node.x.shape or ())[-1:] if isinstance(node.op, ops.Dense | ops.MatMul) else ()
    if isinstance(node.op, ops.Dense):
        depth = node.operands[1].dims[:1] if node.op.inputs_first else node.operands[1].dims[-1:]
    return size(node.y) * ((depth and elements(depth)) or _USUAL_SIZE)


def of_ranges(
    laws: Laws, placement: Placement, windows: Windows, region_of: Callable[[Value], Hashable]
) -> RangeFindings:
    peak = windows.peak

    def after(node: Node, value: Value) -> float:
        return 0.0 if node in placement.in_float32 else peak(value) * 2.0 ** placement.exponents[value]

    outputs = [(node, value) for node in laws.nodes for value in laws[node].outputs if peak(value)]
    members = defaultdict[tuple[Hashable, int], list[tuple[str, float]]](list)
    for node, value in outputs:
        if node not in placement.in_float32 and (exponent := placement.exponents[value]):
            members[region_of(value), exponent].append((node.name, peak(value)))
    scaled = (
        ScaledRegion(found[0][0], found[-1][0], max(size for _, size in found), exponent)
        for (_, exponent), found in members.items()
    )
    layers = ((name, list(run)) for name, run in groupby(outputs, lambda output: output[0].name))
    peaks = (
        LayerPeak(name, max(peak(value) for _, value in run), max(after(*output) for output in run))
        for name, run in layers
    )
    halves = (
        (node.name, peak(y))
        for node in laws.support
        for y in node.outputs
        if y.dtype == "float16" and not y.is_constant
    )
    already_half = (LayerPeak(name, size, size) for name, size in halves if size)
    return RangeFindings(tuple(scaled), (*peaks, *already_half), steps=len(placement.steps(laws)))
