"""The graph that the passes work on.

A value never changes its meaning, and a node never changes at all. A rewrite gives existing values new
producers, with fresh values in between, so any earlier producer of a value stays a valid way to compute it.
"""

from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, Generic, TypeVar

import numpy as np

from normfuse.passes.ir import ops
from normfuse.passes.ir.shapes import Dim, Shape, elements

FLOATS = ("float16", "bfloat16", "float32", "float64")
OpT = TypeVar("OpT", bound=ops.Op, covariant=True)


@dataclass(eq=False)
class Value:
    """A tensor. A fact that is None is unknown."""

    name: str
    """Its name in the user's model. For a value that a pass made, a suggestion."""
    dtype: str | None
    shape: Shape | None
    load: Callable[[], np.ndarray] | None = None
    """Reads or computes a constant. Fresh constants give float64, and are rounded when they are written."""
    count: Dim | None = None
    """The run-time size that this value holds as its only element."""
    host: Any = None
    """The framework's object for it: an ONNX value or an fx node. None if a pass made it."""
    source: "Value | None" = None
    """The operator's own operand, if a reader has reshaped, repeated or scaled that to get this constant."""
    has_fixed_name: bool = False
    """Set if a pass made it, and writers must keep its name, by which it is measured or checked."""

    @property
    def is_constant(self) -> bool:
        return self.load is not None

    @property
    def is_float(self) -> bool:
        return self.dtype in FLOATS

    @property
    def is_numeric(self) -> bool:
        return self.is_float or str(self.dtype).startswith(("int", "uint", "bool"))

    @property
    def dims(self) -> Shape:
        """The shape, where a guard has already shown that it is known."""
        assert self.shape is not None
        return self.shape

    def array(self) -> np.ndarray:
        assert self.load is not None
        return np.asarray(self.load(), dtype=np.float64)

    def scalar(self) -> float | None:
        return self.array().item() if self.is_constant and elements(self.shape) == 1 else None

    def fresh(self) -> "Value":
        """A new run-time value of the same type."""
        return Value(self.name, self.dtype, self.shape)


def constant(name: str, array: np.ndarray, dtype: str | None) -> Value:
    return Value(name, dtype, array.shape, lambda: array)


@dataclass(frozen=True)
class Subject:
    """A norm in the user's model, which gets exactly one remark."""

    position: int
    name: str = field(compare=False)
    kind: str = field(compare=False)


class _Operand:
    """The input that has this attribute's name in the op's `OPERANDS`."""

    def __set_name__(self, owner: type, name: str) -> None:
        self._name = name

    def __get__(self, node: "Node", owner: type) -> Value | None:
        return node.inputs[node.op.OPERANDS.index(self._name)]


@dataclass(frozen=True, eq=False)
class Node(Generic[OpT]):
    op: OpT
    inputs: tuple[Value | None, ...]
    outputs: tuple[Value, ...]
    name: str
    """The layer's name in the user's model."""
    position: int
    """No node stands before one that it reads from. New nodes share the position of one that they replace."""
    host: Any = None
    """The ONNX or fx node that it was read from, or that it is a changed copy of."""
    subjects: tuple[Subject, ...] = ()
    parts: tuple["Node", ...] = ()
    """Set on a *view*: a node that only says what these nodes compute. Unless rewritten, they are written."""
    operator: str = ""
    """The name of the operator of `host`, such as "MatMul" or "aten::layer_norm"."""
    keeps_operator: bool = False
    """Set if it differs from `host` only in its operands, types and epsilon, and is written as a copy."""

    weight = _Operand()
    bias = _Operand()
    gain = _Operand()
    pre_bias = _Operand()
    residual = _Operand()
    scale = _Operand()
    shift = _Operand()

    def with_operands(self, **changes: Value | None) -> "Node":
        named = zip(self.op.OPERANDS, self.inputs, strict=True)
        return replace(self, inputs=tuple(changes.get(name, value) for name, value in named))

    def with_input(self, old: Value, new: Value) -> "Node":
        return replace(self, inputs=tuple(new if value is old else value for value in self.inputs))

    @property
    def native(self) -> str:
        """The framework's operator, as long as the node is one."""
        return "" if self.host is None else self.operator

    @property
    def x(self) -> Value:
        assert self.inputs[0] is not None
        return self.inputs[0]

    @property
    def y(self) -> Value:
        return self.outputs[0]

    @cached_property
    def operands(self) -> tuple[Value, ...]:
        return tuple(value for value in self.inputs if value is not None)

    @property
    def primitives(self) -> tuple["Node", ...]:
        """The nodes that the framework would run for this one."""
        return self.parts or (self,)


class Graph:
    """Nodes with their producers and readers. It remembers the parts of views, for `settle`."""

    def __init__(
        self,
        nodes: Iterable[Node],
        outputs: Iterable[Value],
        inputs: Iterable[Value] = (),
        values: dict[Any, Value] | None = None,
    ) -> None:
        self.original = tuple(nodes)
        self.as_read = frozenset(self.original)
        self.values = values or {}
        """By their hosts. Also the constants that a reader took into an op, such as stored statistics."""
        self.outputs = frozenset(outputs)
        self.inputs = frozenset(inputs)
        """What the user feeds the model: empty for the body of a branch or loop."""
        self._nodes: dict[Node, None] = {}
        self._producer: dict[Value, Node] = {}
        self._readers: dict[Value, dict[Node, None]] = {}
        self._written_by: dict[Value, Node] = {}
        self._queries: list[Value] | None = None
        self.edits: list[Node] = []
        """The nodes that were removed or added, for the worklist to take."""
        self.replace((), self.original)
        # A node that was unused from the start has to stay: it may be an assertion.
        unread = (node for node in self.original if not any(map(self.is_used, node.outputs)))
        self.roots = (*self.outputs, *(node.y for node in unread))
        """The values that every version of the graph has to compute."""

    def __contains__(self, node: Node) -> bool:
        return node in self._nodes

    def __len__(self) -> int:
        return len(self._nodes)

    def __iter__(self) -> Iterator[Node]:
        return iter(sorted(self._nodes, key=_position))

    def nodes_of(self, kind: Any) -> list[Node]:
        """The nodes whose op is of a class, or of a union of them, in order."""
        return sorted((node for node in self._nodes if isinstance(node.op, kind)), key=_position)

    @contextmanager
    def recording(self) -> Iterator[list[Value]]:
        """Collect the values whose producer or readers are asked for."""
        self._queries = []
        try:
            yield self._queries
        finally:
            self._queries = None

    def producer(self, value: Value) -> Node | None:
        if self._queries is not None:
            self._queries.append(value)
        return self._producer.get(value)

    def readers(self, value: Value) -> Collection[Node]:
        if self._queries is not None:
            self._queries.append(value)
        return self._readers.get(value, {}).keys()

    def is_used(self, value: Value) -> bool:
        return value in self.outputs or bool(self.readers(value))

    def sole_reader(self, value: Value) -> Node | None:
        """The one node that needs the value's elements, if nothing else does."""
        readers = (node for node in self.readers(value) if not isinstance(node.op, ops.ShapeOf))
        first, second = next(readers, None), next(readers, None)
        return first if second is None and value not in self.outputs else None

    def private_producer(self, value: Value) -> Node | None:
        """The producer of a value that has a sole reader."""
        return self.producer(value) if self.sole_reader(value) else None

    def replace(self, removed: Iterable[Node], added: Iterable[Node]) -> None:
        for node in removed:
            self.edits.append(node)
            del self._nodes[node]
            for value in node.operands:
                self._readers[value].pop(node, None)
            for value in node.outputs:
                del self._producer[value]
        for node in added:
            self.edits.append(node)
            self._nodes[node] = None
            for value in node.operands:
                self._readers.setdefault(value, {})[node] = None
            for value in node.outputs:
                self._producer[value] = node
                if not node.parts:
                    self._written_by[value] = node

    def prune(self) -> bool:
        """Remove dead nodes, and say whether a live tensor lost a reader."""
        needed = {value for node in self.settle() for value in node.outputs}
        dead = [node for node in self._nodes if needed.isdisjoint(node.outputs)]
        self.replace(dead, ())
        return any(value.is_float and self.is_used(value) for node in dead for value in node.operands)

    def live(self) -> list[Node]:
        """The nodes that the outputs need, in order, with views as they are."""
        return self._needed(lambda value: self._producer.get(value) or self._written_by.get(value))

    def settle(self) -> list[Node]:
        """The nodes to write, in order: views give way to their parts, and what is no longer read goes."""
        return self._needed(self._written_by.get)

    def flattened(self) -> list[Node]:
        """The nodes to write, with one producer a value even where a node stays for some of its outputs."""

        def own_outputs(node: Node) -> tuple[Value, ...]:
            return tuple(y if self._written_by[y] is node else y.fresh() for y in node.outputs)

        pairs = ((node, own_outputs(node)) for node in self.settle())
        return [
            node if outputs == node.outputs else replace(node, outputs=outputs) for node, outputs in pairs
        ]

    def _needed(self, producer: Callable[[Value], Node | None]) -> list[Node]:
        def sources(values: Iterable[Value]) -> Iterable[Node]:
            return filter(None, map(producer, values))

        needed = sorted(ancestry(sources(self.roots), lambda node: sources(node.operands)), key=_position)
        return ancestry(needed, lambda node: sources(node.operands))


def _position(node: Node) -> int:
    return node.position


def ancestry(starts: Iterable[Any], parents: Callable[[Any], Iterable[Any]]) -> list[Any]:
    """`starts` and all that they depend on, each after its parents. No depth is too deep for it."""
    order: list[Any] = []
    seen: set[Any] = set()
    stack: list[tuple[Any, Iterator[Any]]] = [(None, iter(starts))]
    while stack:
        item, pending = stack[-1]
        parent = next((parent for parent in pending if parent not in seen), None)
        if parent is None:
            order.append(item)
            stack.pop()
        else:
            seen.add(parent)
            stack.append((parent, iter(parents(parent))))
    return order[:-1]
