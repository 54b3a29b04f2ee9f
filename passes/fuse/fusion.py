"""A norm with elementwise neighbours on both sides, and the one kernel call that computes them all.

Taking a neighbour saves a pass over a tensor, so a fusion grows for as long as a call can be made of it.
"""

from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import groupby

import numpy as np

from normfuse.passes import expression
from normfuse.passes.committer import skips
from normfuse.passes.expression import Expression, applied
from normfuse.passes.fuse.elementwise import expression_of, is_elementwise
from normfuse.passes.ir import norms, ops
from normfuse.passes.ir.graph import Graph, Node, Value, ancestry
from normfuse.passes.ir.shapes import Shape, align, broadcasts_to, may_equal, static
from normfuse.passes.recognize.affines import as_affine
from normfuse.passes.recognize.surroundings import is_copy
from normfuse.passes.spec import MOST_OPERANDS, MOST_OUTPUTS, KernelSpec
from normfuse.passes.target import RuntimeCosts

_MOST_NEIGHBOURS = 16
_MOST_STEPS = 48
"""The most operations in all of a kernel's expressions together. More would not fit in registers."""


@dataclass(frozen=True)
class Fusion:
    graph: Graph
    norm: Node
    """A `Norm` whose parameters have the shape of the channels, or a `ResponseNorm`."""
    spec: KernelSpec
    """The spec of the norm alone, without its neighbours."""
    replaced: tuple[Node, ...]
    """The nodes that `norm` stands for."""
    runtime: RuntimeCosts
    neighbours: tuple[Node, ...] = ()

    def grown(self, allows: Callable[[KernelSpec], bool], skip: Collection[str]) -> "Fusion":
        """Extend this fusion by each neighbour whose spec `allows` accepts, unless it matches `skip`."""
        fusion, refused = self, set[Node]()
        while len(fusion.neighbours) < _MOST_NEIGHBOURS:
            node = next((node for node in fusion._candidates() if node not in refused), None)
            if node is None:
                break
            larger = replace(fusion, neighbours=(*fusion.neighbours, node))
            is_skipped = any(skips(glob, each.name) for glob in skip for each in (node, *node.parts))
            if not is_skipped and larger.call and allows(larger.call.op.spec):
                fusion = larger
            else:
                refused.add(node)
        return fusion

    @cached_property
    def nodes(self) -> tuple[Node, ...]:
        return (*self.replaced, *self.neighbours)

    @cached_property
    def call(self) -> Node[ops.Kernel] | None:
        """The kernel call.

        None if no kernel takes these operands, or it has no valid position in the graph.
        """
        x = self._x
        if x is None:
            return None
        outputs = [value for value in self._computed if self._is_needed(value, x)]
        outputs.sort(key=lambda value: not self._follows_norm(value))
        after = [self._expression(value) for value in outputs]
        steps = [len(list(expression.functions(each))) for each in (self._before, *after)]
        if not after or sum(steps) > _MOST_STEPS or not self._share_a_shape(outputs):
            return None
        names = self._names(x, after)
        spec = replace(
            self.spec,
            before=expression.show(self._before, names.get),
            after=tuple(expression.show(each, {**names, self._before: "before"}.get) for each in after),
            float32_sum=self.spec.float32_sum or self._could_overflow_midway(),
        )
        given = {name: value for value, name in names.items() if isinstance(value, Value)}
        if len(spec.operands) > MOST_OPERANDS or len(outputs) > MOST_OUTPUTS:
            return None
        if any(v.dtype != spec.dtype or v.shape is None or v.count is not None for v in given.values()):
            return None
        if not self._reads_in_place([given[name] for name in spec.tensors]):
            return None
        given |= {name: self._vector(given[name]) for name in spec.parameters if name in given}
        operands = (given.get(name) or getattr(self.norm, name) for name in spec.operands)
        inputs = tuple(materialized(self.graph, value) for value in operands)
        position = position_for(self.graph, self.nodes, inputs, outputs)
        if position is None and self.neighbours:
            return None
        subjects = (*self.norm.subjects, *(each for node in self.neighbours for each in node.subjects))
        position = self.norm.position if position is None else position
        return Node(ops.Kernel(spec), inputs, tuple(outputs), self.norm.name, position, subjects=subjects)

    def _could_overflow_midway(self) -> bool:
        """True if rounding each float16 step before the norm might overflow where the model does not.

        ONNX Runtime runs a whole chain of such steps in float32, and torch does so within one operator.
        """
        steps = list(expression.functions(self._before))
        rounds_alike = not self.runtime.widens_float16_chains and set(steps) <= {"add", "sub"}
        return self.spec.dtype == "float16" and len(steps) > 1 and not rounds_alike

    # Choosing the next neighbour.

    def _candidates(self) -> Iterator[Node]:
        """Yield the neighbours that could be fused next.

        Readers come before producers, because only a reader can move the call to a later position.
        """
        graph, computed = self.graph, self._computed
        for value in filter(self._follows_norm, computed):
            for node in graph.readers(value):
                is_live = node not in self.nodes and graph.is_used(node.y)
                if not is_live or not self._may_be_full_size(node.y) or not is_elementwise(node):
                    continue
                # A copy may exist to change the layout, and fusing one that only duplicates an output saves
                # nothing.
                if not is_copy(node) or (graph.sole_reader(value) and node.y not in graph.outputs):
                    yield node
        for value in expression.operands(*computed.values()) + expression.operands(self._before):
            source = graph.producer(value) if isinstance(value, Value) else None
            if (
                source
                and self._may_be_full_size(value)
                and is_elementwise(source)
                and self._is_worth_fusing(source)
            ):
                yield source

    def _is_worth_fusing(self, producer: Node) -> bool:
        """True if fusing `producer` pays.

        A value with other readers must be written anyway, and then only a sum does.
        """
        value = producer.y
        is_private = value not in self.graph.outputs and not list(self._other_readers(value, self._x))
        return is_private or (value is self._before and self._gives_sum(producer))

    def _gives_sum(self, node: Node) -> bool:
        """True if `node` is a sum, perhaps behind a no-op cast or an affine, as in residual blocks."""
        affine = None if isinstance(node.op, ops.Sum) else as_affine(node)
        if affine or (is_copy(node) and node.y not in self.graph.outputs):
            source = self.graph.private_producer(affine[0] if affine else node.x)
            return source is not None and is_elementwise(source) and self._gives_sum(source)
        return isinstance(node.op, ops.Sum | ops.MultiplyAdd)

    # Building the expressions.

    @cached_property
    def _producers(self) -> dict[Value, Node]:
        return {node.y: node for node in self.neighbours}

    @cached_property
    def _before(self) -> Expression:
        return self._with_operands(self._expression(self.norm.x), ("add", "pre_bias"), ("add", "residual"))

    @cached_property
    def _known(self) -> dict[Value, Expression]:
        return {}

    @cached_property
    def _computed(self) -> dict[Value, Expression]:
        """The expression of each value that the fused nodes compute, starting with the one fused last."""
        values = (*self.norm.outputs, *(node.y for node in self.neighbours))
        return {value: self._expression(value) for value in reversed(values)}

    def _expression(self, value: Value) -> Expression:
        if value not in self._known:
            found: Expression = value
            if value is self.norm.y:
                found = self._with_operands("norm", ("mul", "scale"), ("add", "shift"))
            elif value in self.norm.outputs:
                found = self._before
            elif value in self._producers:
                found = expression_of(self._producers[value], self._expression)
            self._known[value] = found
        return self._known[value]

    def _with_operands(self, result: Expression, *steps: tuple[str, str]) -> Expression:
        for function, name in steps if isinstance(self.norm.op, ops.Norm) else ():
            if value := getattr(self.norm, name):
                result = applied(function, result, self._expression(value))
        return result

    def _follows_norm(self, value: Value) -> bool:
        return "norm" in expression.operands(self._expression(value))

    # Choosing the operands and outputs.

    @cached_property
    def _x(self) -> Value | None:
        """The operand that becomes the kernel's `x`, and has its shape.

        In `residual + gate * x`, a factor is preferred to the addend.
        """
        found = [
            use
            for use in expression.uses(self._before)
            if not use[0].is_constant and self._may_be_full_size(use[0])
        ]
        best = min(found, key=lambda use: (not self._is_full_size(use[0]), use[1] == "add"), default=None)
        return self.norm.x if not self.neighbours else best and best[0]

    def _names(self, x: Value, after: list[Expression]) -> dict[Expression, str]:
        """Name each operand after its first use, such as "residual" or "gate"."""
        names: dict[Expression, str] = {"norm": "norm", x: "x"}
        counts = Counter[str]()
        for each in (self._before, *after):
            for value, function in expression.uses(each):
                if value not in names:
                    stem = self._operand_role(value, function in ("add", "sub"), each is self._before)
                    counts[stem] += 1
                    names[value] = f"{stem}{counts[stem] if counts[stem] > 1 else ''}"
        return names

    def _operand_role(self, value: Value, is_added: bool, is_early: bool) -> str:
        if self._is_vector(value):
            return "factor" if not is_added else "pre_bias" if is_early else "offset"
        if is_early or self._may_be_full_size(value):
            return "residual" if is_added else "gate"
        return "shift" if is_added else "scale"

    @cached_property
    def _channel_shape(self) -> tuple[int, ...] | None:
        """The shape of a tensor that varies only along the norm's channels, if that shape is static."""
        full = self.norm.y.dims
        axes = norms.channel_axes(self.spec, len(full))
        return static(size if axis in axes else 1 for axis, size in enumerate(full))

    def _is_pre_bias(self, value: Value) -> bool:
        return isinstance(self.norm.op, ops.Norm) and value is self.norm.pre_bias

    def _is_vector(self, value: Value) -> bool:
        if self._is_pre_bias(value):
            return True
        shape, own = self._channel_shape, static(value.shape)
        if not value.is_constant or not shape or own is None or len(own) > len(shape):
            return False
        return all(size in (1, full) for size, full in zip(align(own, len(shape)), shape, strict=True))

    def _vector(self, value: Value) -> Value:
        shape, channels = self._channel_shape, self.spec.channels
        if self._is_pre_bias(value) or (self.spec.axis == -1 and value.shape == (channels,)):
            return value
        assert shape is not None
        return Value(
            value.name, value.dtype, (channels,), lambda: np.broadcast_to(value.array(), shape).ravel()
        )

    def _reads_in_place(self, tensors: list[Value]) -> bool:
        """True if a kernel's strides can express how `tensors` broadcast, so that none has to be expanded."""
        full = self.norm.y.dims
        channels = norms.channel_axes(self.spec, len(full))
        others = [axis for axis in range(len(full)) if axis not in channels]
        if self.spec.axis == 1 or self.spec.kind in ("group", "response"):
            return levels_of_broadcast(tensors, full, others[1:]) <= 1
        return (
            levels_of_broadcast(tensors, full, others) <= 2
            and levels_of_broadcast(tensors, full, channels) <= 1
        )

    def _share_a_shape(self, outputs: list[Value]) -> bool:
        """True if every output has the shape that all operands broadcast to, which is what a kernel writes.

        Dynamic sizes are often equal without being known to be. If an operand after the norm proves larger
        than the norm's input, the input is repeated, which changes no statistic except that of a response
        norm.
        """
        if all(map(self._is_full_size, outputs)):
            return True
        read = [set(expression.operands(self._expression(value))) for value in outputs]
        late = set().union(*read) - {"norm", *expression.operands(self._before)}
        doubtful = {value for value in late if not broadcasts_to(value.shape, self.norm.y.dims)}
        can_repeat = self.spec.kind != "response" and all(map(self._may_be_full_size, outputs))
        return can_repeat and all({"norm", *doubtful} <= each for each in read)

    def _is_full_size(self, value: Value) -> bool:
        """True if `value` is certain to have the shape and dtype of the kernel's outputs."""
        is_sum = value is self.norm.x and self._expression(value) is self._before
        same_shape = is_sum or value in self.norm.outputs or value.shape == self.norm.y.shape
        return same_shape and value.dtype == self.spec.dtype

    def _may_be_full_size(self, value: Value) -> bool:
        return value.dtype == self.spec.dtype and may_equal(value.shape, self.norm.y.dims)

    def _is_needed(self, value: Value, x: Value) -> bool:
        """True if the kernel must output `value`.

        That includes a value with no reader, which the model keeps.
        """
        is_unread = not self.graph.readers(value)
        return is_unread or value in self.graph.outputs or any(self._other_readers(value, x))

    def _other_readers(self, value: Value, x: Value | None) -> Iterator[Node]:
        """Readers of `value` outside this fusion, except shape-only readers that can use `x`."""
        source = self.graph.producer(x) if x else None
        for reader in self.graph.readers(value):
            can_read_x = x and x.shape == value.shape and (not source or source.position < reader.position)
            if reader not in self.nodes and not (isinstance(reader.op, ops.ShapeOf) and can_read_x):
                yield reader


def materialized(graph: Graph, value: Value) -> Value:
    """`value`, or a stored copy if it is a constant derived from a tensor's dtype or shape.

    That tensor may be an output of the kernel, and reading it would make a cycle.
    """

    def sources(each: Value) -> tuple[Value, ...]:
        node = graph.producer(each) if each.is_constant else None
        return node.operands if node else ()

    is_derived = value.is_constant and not all(each.is_constant for each in ancestry([value], sources))
    return Value(value.name, value.dtype, value.shape, value.load) if is_derived else value


def levels_of_broadcast(values: Collection[Value], full: Shape, axes: Iterable[int]) -> int:
    """How many strides it takes to broadcast `values` over these `axes` of the shape `full`.

    Neighbouring axes share a stride if every value varies, or repeats, along both.
    """
    shapes = [align(value.dims, len(full))[-len(full) :] for value in values]
    return len(list(groupby([shape[axis] == 1 for shape in shapes] for axis in axes if full[axis] != 1)))


def position_for(
    graph: Graph, nodes: Collection[Node], inputs: Iterable[Value], outputs: Iterable[Value]
) -> int | None:
    """A position for one node that replaces `nodes`: after its producers and before its readers, or None."""
    producers = [node for value in inputs if not value.is_constant and (node := graph.producer(value))]
    readers = [node.position for value in outputs for node in graph.readers(value) if node not in nodes]
    position = min([max(node.position for node in nodes), *readers])
    is_early = all(node not in nodes and all(node.position < each for each in readers) for node in producers)
    return position if is_early else None
