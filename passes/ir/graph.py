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
    """A tensor in the graph. A dtype or shape of None is unknown."""

    name: str
    """The name in the user's model, or a suggested name if a pass made the value."""
    dtype: str | None
    shape: Shape | None
    load: Callable[[], np.ndarray] | None = None
    """Loads or computes the array of a constant. New constants are float64, and are rounded when written."""
    count: Dim | None = None
    """The run-time size that this value holds as its only element."""
    origin: Any = None
    """The ONNX value or fx node that this value was read from. None if a pass made it."""
    source: "Value | None" = None
    """The operator's original operand, if the frontend made this constant by reshaping or scaling it."""
    has_fixed_name: bool = False
    """True if a pass made this value and writers must keep its name, by which it is measured or checked."""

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
        """The shape, for callers that have already checked that it is known."""
        assert self.shape is not None
        return self.shape

    def array(self) -> np.ndarray:
        assert self.load is not None
        return np.asarray(self.load(), dtype=np.float64)

    def scalar(self) -> float | None:
        return self.array().item() if self.is_constant and elements(self.shape) == 1 else None

    def fresh(self) -> "Value":
        """A new run-time value with the same name, dtype and shape."""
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
    """A descriptor for the node's input that has the attribute's name in `op.OPERANDS`."""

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
    """The place in topological order. A new node shares the position of a node that it replaces."""
    origin: Any = None
    """The ONNX or fx node that this node was read from, or is a changed copy of."""
    subjects: tuple[Subject, ...] = ()
    parts: tuple["Node", ...] = ()
    """The original nodes behind a *view*, a node that only summarizes what they compute.

    They are written in its place unless a rule rewrites it.
    """
    operator: str = ""
    """The name of the operator of `origin`, such as "MatMul" or "aten::layer_norm"."""
    keeps_operator: bool = False
    """True if the node is written as a copy of `origin`, with only other operands, dtypes and epsilon."""

    weight = _Operand()
    bias = _Operand()
    weight = _Operand()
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
        """The name of the framework's operator, or "" if the node no longer corresponds to one."""
        return "" if self.origin is None else self.operator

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
    """Nodes, indexed by the values that they produce and read.

    It also keeps the parts of views for writing.
    """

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
        """The value for each ONNX or fx original, including constants that became part of an op."""
        self.outputs = frozenset(outputs)
        self.inputs = frozenset(inputs)
        """The model's inputs. The body of a branch or a loop has none."""
        self._nodes: dict[Node, None] = {}
        self._producer: dict[Value, Node] = {}
        self._readers: dict[Value, dict[Node, None]] = {}
        self._written_by: dict[Value, Node] = {}
        self._queries: list[Value] | None = None
        self.edits: list[Node] = []
        """The nodes removed or added since the worklist last cleared this list."""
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
        """The nodes whose op is an instance of `kind`, in order."""
        return sorted((node for node in self._nodes if isinstance(node.op, kind)), key=_position)

    @contextmanager
    def recording(self) -> Iterator[list[Value]]:
        """Record every value whose producer or readers are looked up inside this block."""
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
        """The only node that reads the elements of `value`.

        None if there are others, or it is a graph output.
        """
        readers = (node for node in self.readers(value) if not isinstance(node.op, ops.ShapeOf))
        first, second = next(readers, None), next(readers, None)
        return first if second is None and value not in self.outputs else None

    def private_producer(self, value: Value) -> Node | None:
        """The producer of `value`, or None unless `value` has a sole reader."""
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
        needed = {value for node in self.expanded() for value in node.outputs}
        dead = [node for node in self._nodes if needed.isdisjoint(node.outputs)]
        self.replace(dead, ())
        return any(value.is_float and self.is_used(value) for node in dead for value in node.operands)

    def live(self) -> list[Node]:
        """The nodes that the outputs need, in order, with views left unexpanded."""
        return self._needed(lambda value: self._producer.get(value) or self._written_by.get(value))

    def expanded(self) -> list[Node]:
        """The nodes to write, in order, with views expanded into their parts and dead nodes left out."""
        return self._needed(self._written_by.get)

    def flattened(self) -> list[Node]:
        """The nodes to write, with exactly one producer for each value.

        A node that stays for only some of its outputs gets fresh values for the others.
        """

        def own_outputs(node: Node) -> tuple[Value, ...]:
            return tuple(y if self._written_by[y] is node else y.fresh() for y in node.outputs)

        pairs = ((node, own_outputs(node)) for node in self.expanded())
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
    """`starts` and all their ancestors, in topological order. It uses no recursion, so any depth works."""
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
