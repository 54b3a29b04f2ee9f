"""A graph as rescaling sees it: every operator with its float32 operands, and the law that relates them."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from enum import StrEnum
from functools import cached_property

from normfuse.passes.ir.graph import Graph, Node, Value
from normfuse.passes.precision.laws import Law, Role, Slot

WIDE = "float32"


class WideReason(StrEnum):
    """Why an operator stays float32. The values are stable: reports store them."""

    detail: str

    def __new__(cls, code: str, detail: str = "") -> "WideReason":
        member = str.__new__(cls, code)
        member._value_ = code
        member.detail = detail
        return member

    RANGE = "range", "no power of two brings its values into range"
    BOUND = "bound", "it holds float32's largest or lowest number, and no softmax follows"
    OUTPUT = "output", "the multiplication after it gives an output that is too large for float16"
    MASK = "mask", "it may hold a mask's large number, and does more than add it to scores"
    UNMEASURED = "unmeasured", "its values could not be measured"
    BODY = "body", "it has a body, which takes and gives float32"
    UNSUPPORTED = "unsupported", "the operator is not known to take the type"
    SKIPPED = "skipped", "it is on the skip list"
    STATISTICS = "statistics", "it holds the statistics or the epsilon of a norm"
    INTERFACE = "interface", "it passes an input on to an output, as for a cache"
    PREPARATION = "preparation", "it prepares inputs, positions or masks, before any layer"


@dataclass(frozen=True, eq=False)
class Operation:
    node: Node
    law: Law
    """It names only slots of `operands`."""
    operands: Mapping[Slot, Value]
    """A number that torch takes as it is, such as the 2 of `x * 2`, is a constant with no host."""
    results: tuple[Value, ...]
    passed: tuple[Value, ...]
    """The outputs that `law.passed` names, which are not among `results`."""
    fixed: Collection[Slot]
    """The operands that are float32 whatever the others are, such as the scales of a resize."""
    epsilon: float
    obstacle: WideReason | None

    @staticmethod
    def of(
        node: Node,
        law: Law,
        operands: Mapping[Slot, Value],
        outputs: Sequence[Value | None],
        *,
        fixed: Collection[Slot] = (),
        epsilon: float = 0.0,
        obstacle: WideReason | None = None,
    ) -> "Operation":
        """From all operands and the outputs that are read, of any type."""
        floats = {slot: value for slot, value in operands.items() if _is_wide(value)}
        tensors = [*filter(_is_tensor, operands.values()), *filter(None, outputs)]
        if any(value.is_float and not _is_wide(value) for value in tensors):
            obstacle = obstacle or WideReason.UNSUPPORTED
            law = Law(law.role)
        others = operands.keys() - floats.keys()
        ties = (factor.slots for factor in law.factors if not floats.keys().isdisjoint(factor.slots))
        # An integer that is added to a float cannot be scaled with it.
        if any(others.intersection(slots) for slots in (*ties, law.addends)):
            law = Law(law.role)
        present = (replace(f, slots=tuple(slot for slot in f.slots if slot in floats)) for f in law.factors)
        law = replace(
            law,
            factors=tuple(factor for factor in present if factor.slots),
            addends=tuple(slot for slot in law.addends if slot in floats),
        )
        given = {index: value for index, value in enumerate(outputs) if value and _is_wide(value)}
        passed = tuple(given.pop(index) for index in law.passed if index in given)
        return Operation(node, law, floats, tuple(given.values()), passed, fixed, epsilon, obstacle)

    @property
    def outputs(self) -> tuple[Value, ...]:
        return (*self.results, *self.passed)

    @cached_property
    def pinned(self) -> list[Slot]:
        named = {*self.law.addends, *(slot for factor in self.law.factors for slot in factor.slots)}
        return [slot for slot in self.operands if slot not in named]

    @property
    def is_tie(self) -> bool:
        """Whether its results simply have the exponent of its one factor."""
        return [factor.power for factor in self.law.factors] == [1]

    @cached_property
    def run_time_operands(self) -> set[Value]:
        return {value for value in self.operands.values() if not value.is_constant}

    def without_law(self) -> "Operation":
        law = Law(self.law.role, logits=self.law.logits)
        return replace(self, law=law, results=self.outputs, passed=())


class Operations:
    """Those of one graph that run on each call, in order."""

    def __init__(self, graph: Graph, operations: Iterable[Operation]) -> None:
        self.graph = graph
        self.in_order: list[Operation] = []
        self.producers: dict[Value, Operation] = {}
        """Also of constants, such as a transposed weight."""
        self.readers: dict[Value, list[tuple[Operation, Slot]]] = defaultdict(list)
        for operation in operations:
            self.producers.update(dict.fromkeys(operation.outputs, operation))
            if (operation.operands or operation.outputs) and not operation.node.y.is_constant:
                self.in_order.append(operation)
                for slot, value in operation.operands.items():
                    self.readers[value].append((operation, slot))

    @cached_property
    def masked(self) -> set[Value]:
        """The sums and layout changes that only a softmax reads in the end. They may hold a mask."""
        found: set[Value] = set()
        for operation in reversed(self.in_order):
            if operation.law.role in (Role.SUM, Role.MOVE):
                found.update(value for value in operation.results if self._reaches_only(value, found))
        return found

    def are_logits(self, value: Value) -> bool:
        return self._reaches_only(value, self.masked)

    def may_mask(self, operation: Operation, slot: Slot) -> bool:
        """Whether only a softmax will read this operand."""
        return _enters(operation, slot, self.masked)

    def _reaches_only(self, value: Value, masked: set[Value]) -> bool:
        readers = self.readers[value]
        is_inner = bool(readers) and value not in self.graph.outputs
        return is_inner and all(_enters(*reader, masked) for reader in readers)


def _enters(operation: Operation, slot: Slot, masked: set[Value]) -> bool:
    return slot in operation.law.logits or (bool(operation.results) and masked.issuperset(operation.results))


def _is_tensor(value: Value) -> bool:
    """A number that torch computes at run time is read as float64, but takes the type of its neighbours."""
    return not (value.dtype == "float64" and value.shape == ())


def _is_wide(value: Value) -> bool:
    return value.dtype == WIDE
