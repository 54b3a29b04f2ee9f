"""Rescale a model whose code stays as it is: only its weights and epsilons may change.

Every law is a linear equation between exponents, and so is the sharing of a weight or of a setting. Overflow,
underflow and an epsilon that does not follow its norm are costs, and the cheapest solution is the plan.
"""

import math
from collections import defaultdict
from collections.abc import Collection, Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace

from normfuse.passes.ir import ops
from normfuse.passes.ir.graph import Graph, Node, Value
from normfuse.passes.precision import findings
from normfuse.passes.precision.equations import Equations
from normfuse.passes.precision.findings import RangeFindings
from normfuse.passes.precision.keep_float32 import epsilon_of
from normfuse.passes.precision.laws import Laws, is_move, is_sum, op_at
from normfuse.passes.precision.masks import Masks
from normfuse.passes.precision.placing import Placement
from normfuse.passes.precision.ranges import TensorRange
from normfuse.passes.precision.windows import LEAST_HEADROOM, SMALLEST_HALF, WANTED_HEADROOM, Windows
from normfuse.passes.remarks import Float32Reason
from normfuse.passes.rounding import LARGEST
from normfuse.passes.target import TypeSupport

SMALLEST_HEADROOM = 2
"""The smallest factor between an activation's peak and float16's maximum that a plan may leave."""

# What each bit costs: beyond the required and the wanted headroom, below the two limits of a value's window,
# between an epsilon and its norm, in an added multiplication, and away from the model's own exponent.
_OVERFLOW, _LITTLE_HEADROOM, _UNDERFLOW, _FEW_BITS, _INEXACT, _STEP, _MOVE = 1e4, 4, 30, 1, 0.1, 0.5, 0.01
# The cost per bit of a misscaled epsilon or addend, by the share of its sum from which that cost applies.
_LAGGING_SHARES = {2.0**-11: 3, 2.0**-7: 30}
# A norm's weight that is stored as its distance from 1 loses a bit with each halving.
_OFFSET_SHARES = {2.0**-2: _FEW_BITS, 2.0**-6: _UNDERFLOW}


@dataclass
class ObservedModel:
    """A recording of a model that ran in a 16-bit type. The graph labels those 16-bit values float32."""

    graph: Graph
    ranges: dict[str, TensorRange]
    """The measured range of each activation, parameter and buffer, by name."""
    half: Collection[Value]
    """The values that had the 16-bit type. The model's own code holds the others in float32."""
    pinned: Mapping[Value, str] = field(default_factory=dict)
    """The values that must keep their scale, each with a phrase for what demands it."""
    aliases: Sequence[tuple[Value, Value]] = ()
    """Pairs of values that share memory."""
    zeros: Collection[Value] = ()
    """The values that are created as zeros, and so are correct at any exponent."""
    attributes: Mapping[Node, Mapping[float, str]] = field(default_factory=dict)
    """For each node, the numbers that it takes from the model's attributes, with each attribute's name."""


@dataclass(frozen=True)
class Freedom:
    """What a plan may change."""

    weights: Collection[Value]
    settings: Mapping[str, str]
    """For each epsilon attribute that may change, the setting that controls it, such as a config field."""
    steps: Mapping[Node, Hashable] = field(default_factory=dict)
    """The copy nodes that may become multiplications, each with a key. Equal keys get the same factor."""
    pinned: Mapping[Value, str] = field(default_factory=dict)
    headroom: int = LEAST_HEADROOM
    is_exact: bool = False
    """Whether every epsilon must be rescaled with its norm's input, even where it is too small to matter."""
    frees_addends: bool = False
    """Whether an addend may keep another scale than a sum in which it is too small to matter."""


@dataclass(frozen=True)
class Solution:
    weights: Mapping[Value, tuple[int, float]]
    """For each stored tensor w, its exponent e and the offset c that the code adds to it.

    The new tensor is (w + c) * 2**e - c.
    """
    settings: Mapping[str, int]
    steps: Mapping[Hashable, int]
    norms: Mapping[str, tuple[float, bool]]
    """For each layer with an epsilon: the exponent of its statistic, and whether the epsilon has it too."""
    is_exact: bool
    """Whether every epsilon and addend has the same exponent as the sum that it enters."""
    findings: RangeFindings
    obstacle: str | None
    """Why some value still does not fit, as a clause."""


def solve(observed: ObservedModel, freedom: Freedom) -> Solution:
    return _Problem(observed, freedom).solution()


def final_readers(graph: Graph, value: Value) -> Iterator[tuple[Node, Value]]:
    """The nodes that compute with `value`, looking through layout changes, each with the operand it reads."""
    pending = [value]
    while pending:
        for reader in graph.readers(operand := pending.pop()):
            if is_move(reader) and len({each for each in reader.operands if each.is_float}) == 1:
                pending += reader.outputs
            else:
                yield reader, operand


class _ObservedWindows(Windows):
    """Exponent windows from a recording. No weight is loaded, and values held in float32 have a peak of 0."""

    def __init__(self, laws: Laws, observed: ObservedModel) -> None:
        self._observed = observed
        self.masked: set[Value] = set()
        self._saturated: set[Value] = set()
        """Values that may overflow because they only feed a tanh or a sigmoid, such as the cube in GELU."""
        for node in reversed(laws.nodes):
            readers = laws.readers[node.y]
            if readers and node.y not in laws.graph.outputs and all(map(self._saturates, readers)):
                self._saturated.add(node.y)
        super().__init__(laws, Masks(laws), {}, WANTED_HEADROOM)

    def range_of(self, value: Value) -> TensorRange | None:
        return self._observed.ranges.get(value.name) if value.origin else super().range_of(value)

    def reads_shared_table(self, node: Node) -> bool:
        return False

    def peak(self, value: Value) -> float:
        extent = self.extent(value, masked=value in self.masked)
        return (
            extent.peak if extent and value in self._observed.half and value not in self._saturated else 0.0
        )

    def _saturates(self, node: Node) -> bool:
        if isinstance(node.op, ops.Function):
            return node.op.name in ("tanh", "sigmoid")
        is_scaling = node.op == ops.Product((1, 1)) and any(each.scalar() for each in node.operands)
        return (is_scaling or is_sum(node)) and node.y in self._saturated


class _Problem:
    def __init__(self, observed: ObservedModel, freedom: Freedom) -> None:
        self._observed, self._freedom, self._graph = observed, freedom, observed.graph
        self._laws = Laws(self._graph, dict.fromkeys(self._graph.original, TypeSupport()), ())
        self._windows, self._equations = _ObservedWindows(self._laws, observed), Equations()
        self._offsets: dict[Value, tuple[float, Value]] = {}
        """For each stored tensor that the code adds a number to, as in `1 + w`: the number and the sum."""
        self._free: set[Value] = {*freedom.weights, *observed.zeros}
        self._norms: list[tuple[str, Value, float, Hashable]] = []
        """For each epsilon: its layer, the value and the power that give its statistic, and its setting."""
        self._lags: list[list[tuple[Hashable, float]]] = []
        for value, cause in (*observed.pinned.items(), *freedom.pinned.items()):
            self._equations.pin(value, cause)
        for pair in observed.aliases:
            self._equations.tie(pair)
        for weight in freedom.weights:
            self._find_offset(weight)
        for node in self._graph.original:
            self._add_law(node)
        self._add_ranges()

    def solution(self) -> Solution:
        by_root, laws = self._equations.solve(), self._laws

        def exponent(key: Hashable) -> int:
            return by_root[self._equations.root(key)]

        placement = Placement({})
        for node in laws.nodes:
            placement.exponents.update((value, exponent(value)) for value in laws[node].outputs)
            placement.reads[node] = {value: exponent(value) for value in laws[node].operands}
        steps = {key: exponent(("step", key)) for key in self._freedom.steps.values()}
        kept = ((node, Float32Reason.OWN_CODE) for node in laws.nodes if self._is_float32(node))
        found = replace(
            findings.of_ranges(laws, placement, self._windows, self._equations.root),
            wide=findings.float32_operators(kept),
            operators=len(laws.nodes),
            steps=sum(map(bool, steps.values())),
        )
        return Solution(
            {each: (exponent(each), self._offsets.get(each, (0.0,))[0]) for each in self._freedom.weights},
            {name: exponent(("setting", name)) for name in self._freedom.settings.values()},
            {key: step for key, step in steps.items() if step},
            {
                layer: (power * exponent(value), power * exponent(value) == exponent(epsilon))
                for layer, value, power, epsilon in self._norms
            },
            not any(sum(factor * exponent(key) for key, factor in lag) for lag in self._lags),
            found,
            self._obstacle(by_root),
        )

    def _find_offset(self, weight: Value) -> None:
        """Record the constant that all readers add to `weight`, if there is one.

        Some norms multiply by `1 + weight`, which can be scaled although the 1 is in the code.
        """
        sums = {}
        for reader, operand in final_readers(self._graph, weight):
            others = [each for each in reader.operands if each is not operand]
            if reader.op != ops.Sum((1, 1)) or len(others) != 1 or others[0].origin or not others[0].scalar():
                return
            sums[others[0]] = reader.y
        if len(numbers := {each.scalar() or 0.0 for each in sums}) == 1:
            self._offsets[weight] = numbers.pop(), next(iter(sums.values()))
            self._free.update(sums)

    def _add_law(self, node: Node) -> None:
        law, equations = self._laws[node], self._equations
        if node in self._freedom.steps:
            equations.require_zero(
                [(node.x, 1), (step := ("step", self._freedom.steps[node]), 1), (node.y, -1)]
            )
            self._penalize_distance([(step, 1)], _STEP)
            self._pin_sources(node, law.operands)
            return
        epsilon = self._add_epsilon(node)
        self._pin_sources(node, [value for value in law.operands if value is not epsilon])
        where = f"{node.operator.removeprefix('aten::')} in {node.name}"
        for value in law.pinned:
            equations.pin(value, f"an operand of {where}")
        loose = {epsilon, *self._free_addends(node, epsilon)}
        groups = [[value for value in factor.values if value not in loose] for factor in law.factors]
        for group in groups:
            equations.tie(group)
        equations.tie([*law.passed, *(groups[0] if groups else ())])
        equations.tie(results := [*law.results, *law.addends])
        terms = [(group[0], power) for group, power in zip(groups, law.powers, strict=True) if power]
        if not results or results[0] in self._observed.zeros:
            return
        if not terms:
            equations.pin(results[0], f"the result of {where}")
        elif law.is_tie:
            equations.tie([terms[0][0], results[0]])
        else:
            equations.require_zero([*terms, (results[0], -1)])

    def _pin_sources(self, node: Node, operands: Sequence[Value]) -> None:
        for value in operands:
            is_source = self._graph.producer(value) is None and value not in self._free
            if is_source and value.scalar() not in (0, math.inf, -math.inf):
                what = "a constant" if value.is_constant else "an input"
                self._equations.pin(value, f"{what} of {node.name}")

    def _add_epsilon(self, node: Node) -> Value | None:
        """Couple a node's epsilon to its statistic. Returns the operand that holds the epsilon, if any."""
        law, named = self._laws[node], self._observed.attributes.get(node, {})
        holder, statistics = None, list[tuple[Value, float]]()
        if number := getattr(node.op, "eps", None):
            moved = ((value, vars(op_at(node, {value: 1}))["eps"] / number) for value in law.operands)
            statistics = [(value, math.log2(factor)) for value, factor in moved if factor != 1]
        elif law.is_tie and (is_sum(node) or isinstance(node.op, ops.Function)):
            literals = {value.scalar(): value for value in law.operands if value.origin is None}
            number = next((each for each in literals if each in named), epsilon_of(self._laws, node))
            holder = literals.get(number)
            statistics = [(value, 1.0) for value in law.operands if holder and value is not holder]
        for other, attribute in named.items():
            if other != number or len(statistics) != 1:
                self._equations.pin(self._setting(attribute), "")
        if not number or len(statistics) != 1:
            return None
        (value, power), epsilon = statistics[0], self._setting(named.get(number))
        self._norms.append((node.name, value, power, epsilon))
        if holder and node.y in self._observed.half:  # An epsilon of zero turns a row of zeros into NaN.
            lowest = min(math.ceil(math.log2(SMALLEST_HALF / number)), 0)
            self._equations.penalize_below([(epsilon, 1)], lowest, _UNDERFLOW)
        extent = self._windows.extent(value)
        self._couple([(epsilon, 1), (value, -power)], number, extent.typical**power if extent else 0)
        return holder

    def _free_addends(self, node: Node, epsilon: Value | None) -> Iterator[Value]:
        """Yield the addends that are so small beside their sum that they may keep another exponent.

        A small residual stream then need not shrink for a layer whose output swamps it.
        """
        law, total = self._laws[node], self._windows.extent(node.y)
        if not (self._freedom.frees_addends and is_sum(node) and law.is_tie and total and epsilon is None):
            return
        for value in law.run_time_operands:
            if (extent := self._windows.extent(value)) and 0 < extent.peak < min(
                _LAGGING_SHARES
            ) * total.typical:
                self._couple([(value, 1), (node.y, -1)], extent.peak, total.typical)
                yield value

    def _couple(self, lag: list[tuple[Hashable, float]], small: float, total: float) -> None:
        """Require or encourage a `small` addend to have the same exponent as its `total`.

        The terms in `lag` add up to the addend's exponent minus that of the total.
        """
        self._lags.append(lag)
        if self._freedom.is_exact or not total:
            self._equations.require_zero(lag)
            return
        self._penalize_distance(lag, _INEXACT)
        for share, cost in _LAGGING_SHARES.items():
            room = math.floor(math.log2(share * total / small))
            self._equations.penalize_above(lag, max(room, 0), cost)
            if room < 0:
                self._equations.penalize_below(lag, 0, cost)

    def _setting(self, attribute: str | None) -> Hashable:
        key = ("setting", self._freedom.settings.get(attribute or ""))
        if key[1] is None:
            self._equations.pin(key, "an epsilon that no setting holds")
        return key

    def _add_ranges(self) -> None:
        """Add the costs of overflow, underflow and rescaling.

        Tied values pay once, at their tightest limit.
        """
        equations, windows = self._equations, self._windows
        highest = defaultdict[tuple[Hashable, float], float](lambda: math.inf)
        lowest = defaultdict[tuple[Hashable, float], float](lambda: -math.inf)
        moving = dict[Hashable, None]()
        for value in self._graph.values.values():
            if equations.why_pinned(value) is not None:
                windows.masked.add(value)  # A mask may overflow to minus infinity. The check sees any harm.
                continue
            moving[root := equations.root(value)] = None
            for limit, cost in self._upper_limits(value):
                highest[root, cost] = min(highest[root, cost], limit)
            for limit, cost in self._lower_limits(value):
                lowest[root, cost] = max(lowest[root, cost], limit)
        for (root, cost), limit in highest.items():
            equations.penalize_above([(root, 1)], limit, cost)
        for (root, cost), limit in lowest.items():
            equations.penalize_below([(root, 1)], limit, cost)
        for key in (*moving, *(("setting", name) for name in dict.fromkeys(self._freedom.settings.values()))):
            self._penalize_distance([(key, 1)], _MOVE)

    def _upper_limits(self, value: Value) -> Iterator[tuple[float, float]]:
        if not (peak := self._windows.peak(value)):
            return
        peak += abs(self._offsets.get(value, (0.0,))[0])
        headrooms = {self._freedom.headroom: _OVERFLOW, WANTED_HEADROOM: _LITTLE_HEADROOM}
        for headroom, cost in ({1: _OVERFLOW} if value.is_constant else headrooms).items():
            yield math.floor(math.log2(LARGEST["float16"] / peak / headroom)), cost

    def _lower_limits(self, value: Value) -> Iterator[tuple[float, float]]:
        windows = self._windows
        if value in self._offsets:
            offset, total = self._offsets[value]
            typical = extent.typical if (extent := windows.extent(total)) else 0.0
            for share, cost in _OFFSET_SHARES.items() if typical else ():
                yield min(math.ceil(math.log2(share * abs(offset) / typical)), 0), cost
        if value.is_constant:
            found = [windows.of_operand(reader, value) for reader in self._laws.readers[value]]
        else:
            producer = self._graph.producer(value)
            is_held = producer and value in self._observed.half and value in self._laws[producer].outputs
            found = [windows.of_output(value)] if is_held else []
        for window in found if windows.extent(value) else ():
            yield from ((window.low, _UNDERFLOW), (window.precise, _FEW_BITS))

    def _penalize_distance(self, terms: list[tuple[Hashable, float]], cost: float) -> None:
        self._equations.penalize_above(terms, 0, cost)
        self._equations.penalize_below(terms, 0, cost)

    def _is_float32(self, node: Node) -> bool:
        results = self._laws[node].results
        return bool(results) and not is_move(node) and not any(map(self._observed.half.__contains__, results))

    def _obstacle(self, by_root: Mapping[Hashable, int]) -> str | None:
        def overflows(value: Value) -> bool:
            after = self._windows.peak(value) * 2.0 ** by_root[self._equations.root(value)]
            return after * (1 if value.is_constant else SMALLEST_HEADROOM) > LARGEST["float16"]

        if not (unfit := list(filter(overflows, self._graph.values.values()))):
            return None
        value = next(filter(self._equations.why_pinned, unfit), unfit[0])
        layer = self._graph.producer(value) or next(iter(self._graph.readers(value)))
        cause = self._equations.why_pinned(value)
        why = f"it has the scale of {cause}" if cause else "no weight beside it can take a factor"
        return f"a value in {layer.name} reaches {self._windows.peak(value):,.0f}, and {why}"
