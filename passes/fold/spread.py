"""Find out whether the whole region around a per-channel map absorbs it, and plan the change.

Every value `v` in the region is replaced by some `v'`. Toward the inputs the search asks producers to *make*
`v' = map(v)`. Toward the outputs readers are *owed* a map, `v = map(v')`. A value that is made differently
owes its other readers the inverse. Nothing is built until every debt has found an absorber.
"""

import heapq
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import count

import numpy as np

from normfuse.passes import int8
from normfuse.passes.fold.absorbing import ABSORBERS, absorb, into_quantized_layer
from normfuse.passes.fold.crossing import TRANSFERS, assemble, other_axis, piece
from normfuse.passes.ir import ops
from normfuse.passes.ir.graph import Graph, Node, Value, constant
from normfuse.passes.ir.maps import ChannelMap
from normfuse.passes.ir.shapes import align, elements, spans, static
from normfuse.passes.notes import Note, Topic
from normfuse.passes.plans import Veto
from normfuse.passes.precision import check_inverse, check_join, check_storable, mean_cancels
from normfuse.passes.recognize.quantization import dequantizer, is_quantized_weight
from normfuse.passes.remarks import Reason
from normfuse.passes.target import Target

_BACKWARD, _FORWARD = 0, 1


@dataclass
class Allowance:
    """Keeps a pass linear in time: each search gets `own` steps, and then draws on `shared` ones."""

    shared: int
    own: int = 16

    def step(self, taken: int, node: Node) -> None:
        self.shared -= taken > self.own
        if taken > self.own and self.shared < 0:
            raise Veto(Reason.TOO_FAR, node, f"the region that it would change reaches beyond {node.name}")


class Spread:
    """One attempt to be rid of `affine`, backward or forward. Every method may raise a `Veto`."""

    def __init__(self, graph: Graph, affine: Node, *, backward: bool, whole: Sequence[Node]) -> None:
        """`whole` holds the graph's nodes that compute `affine`, or that `affine` is a part of."""
        assert isinstance(affine.op, ops.Affine)
        self.graph, self.affine, self.backward = graph, affine, backward
        self.made: dict[Value, ChannelMap] = {}
        self.owed: dict[Value, ChannelMap] = {}
        self.nodes: dict[Node, None] = {}
        self.notes: list[Note] = []
        self._constants: dict[tuple[Node, Value], ChannelMap] = {}
        self._queue: list[tuple[int, int, int, Node]] = []
        self._serial = count()
        kept, changed = (affine.y, affine.x) if backward else (affine.x, affine.y)
        self.replacements = {changed: kept}
        self._visited = set(whole)
        for value in {kept, *(v for node in whole for v in (*node.operands, *node.outputs))} - {changed}:
            self.made[value] = ChannelMap.identity(len(value.shape or ()))
        (self._make if backward else self._owe)(changed, affine.op.map, affine)

    def plan(self, allowance: Allowance, target: Target) -> dict[Node, Node]:
        """Each node of the region, with the node that replaces it."""
        while self._queue:
            direction, _, _, node = heapq.heappop(self._queue)
            if node in self._visited:
                continue
            allowance.step(len(self.nodes), node)
            self._visited.add(node)
            self.nodes[node] = None
            if not isinstance(node.op, (*ABSORBERS, ops.ShapeOf)):
                self._cross(node, backward=direction == _BACKWARD)
        return {old: new for node in self.nodes for old, new in self._rebuild(node, target).items()}

    def _cross(self, node: Node, *, backward: bool) -> None:
        try:
            self._check_crossable(node)
            (self._cross_backward if backward else self._cross_forward)(node)
        except Veto as veto:
            if backward == self.backward or veto.reason not in (Reason.NO_ABSORBER, Reason.NONLINEAR):
                raise
            # Against the direction of the fold, the trouble is that the node is involved at all.
            role = "is added to it" if backward else "reads a value that would change"
            raise Veto(
                Reason.READ_ELSEWHERE, node, f"{node.name} {role}, and cannot make up for that"
            ) from veto

    def _make(self, value: Value, wanted: ChannelMap, reader: Node) -> None:
        if value.is_constant:
            if not self._constants.setdefault((reader, value), wanted).equals(wanted):
                raise _conflict(value, reader)
        elif self._assign(self.made, value, wanted, reader):
            if (producer := self.graph.producer(value)) is None:
                raise Veto(Reason.NO_ABSORBER, reader, f"it would have to change the input {value.name}")
            heapq.heappush(self._queue, (_BACKWARD, -producer.position, next(self._serial), producer))
            self._notify_readers(value)

    def _owe(self, value: Value, debt: ChannelMap, producer: Node) -> None:
        if self._assign(self.owed, value, debt, producer):
            self._notify_readers(value)

    def _assign(self, maps: dict[Value, ChannelMap], value: Value, new: ChannelMap, node: Node) -> bool:
        """Record a value's map, and say whether that is news that its neighbours must hear."""
        if value in self.made or value in self.owed:
            known = maps.get(value) or self._debt(value)
            if not (known.equals(new) if value in maps else known.is_identity and new.is_identity):
                raise _conflict(value, node)
            return False
        maps[value] = new
        if new.is_identity and value not in self.replacements:
            return False
        if value in self.graph.outputs:
            reason = Reason.READ_ELSEWHERE if self.backward else Reason.NO_ABSORBER
            raise Veto(reason, node, f"it would change the output {value.name}")
        self.replacements.setdefault(value, value.fresh())
        return True

    def _notify_readers(self, value: Value) -> None:
        for reader in self.graph.readers(value):
            heapq.heappush(self._queue, (_FORWARD, reader.position, next(self._serial), reader))

    def _debt(self, value: Value) -> ChannelMap:
        if value in self.made:
            return self.made[value].inverse
        return self.owed.get(value) or ChannelMap.identity(len(value.dims))

    def _check_crossable(self, node: Node) -> None:
        if not isinstance(node.op, (*TRANSFERS, ops.Sum, ops.Concat, ops.Split)):
            reason = node.op.reason if isinstance(node.op, ops.Opaque) and not node.op.norm else None
            reason = Reason.QUANTIZED if isinstance(node.op, ops.Dequantize) else reason
            raise Veto(reason or Reason.NO_ABSORBER, node, f"it cannot cross {node.name}")
        values = (*_data(node), *node.outputs)
        if any(value.shape is None or 0 in value.shape for value in values):
            raise Veto(Reason.UNKNOWN_SHAPE, node, f"the shapes at {node.name} are unknown")
        if any(value.dtype != self.affine.y.dtype for value in values):
            raise Veto(Reason.PRECISION, node, f"{node.name} changes the dtype")

    def _cross_backward(self, node: Node) -> None:
        op = node.op
        after = next(self.made[value] for value in node.outputs if value in self.replacements)
        if isinstance(op, ops.Sum):
            self._share_out(node, op, after)
        elif isinstance(op, ops.Concat):
            places = _places(node, op) if after.varies_along([op.axis]) else [range(0)] * len(node.inputs)
            for value, span in zip(node.operands, places, strict=True):
                self._make(value, piece(after, op.axis, span), node)
        elif isinstance(op, ops.Split):
            self._make_whole(node, op, after)
        else:
            self._make(node.x, TRANSFERS[type(op)].backward(op, node, after), node)

    def _make_whole(self, node: Node, op: ops.Split, after: ChannelMap) -> None:
        size = elements([node.x.dims[op.axis]])
        # Along an axis of positions rather than channels, the map has to be the same throughout.
        if op.positions is not None and size and (op.axis in after.axes or not after.axes):
            pairs = zip(op.positions, node.outputs, strict=True)
            after = assemble([(span, self.made[y]) for span, y in pairs if y in self.made], op.axis, size)
        self._make(node.x, after, node)
        for value, part in zip(node.outputs, _pieces(node, op, after), strict=True):
            if value not in self.made:
                self._owe(value, part.inverse, node)
            elif not self.made[value].equals(part):
                raise _conflict(value, node)

    def _share_out(self, node: Node, op: ops.Sum, after: ChannelMap) -> None:
        """The scale goes to every addend, and the shift to the one most likely to take it."""
        addends = node.operands
        taker = max(addends, key=lambda value: (addends.count(value) == 1, self._welcome(value)))
        weight = sum(c for c, value in zip(op.coefficients, addends, strict=True) if value is taker)
        if not weight:
            raise _conflict(taker, node)
        for value in addends:
            share = ChannelMap.of(after.scale, after.shift / weight if value is taker else 0.0)
            self._make(value, _on_addend(node, value, share), node)

    def _welcome(self, value: Value) -> int:
        """A guess at how easily `value` takes a shift."""
        for _ in range(8):
            if value.is_constant or (producer := self.graph.producer(value)) is None:
                return 3 * value.is_constant
            if isinstance(producer.op, ABSORBERS):
                return 2 + (self.graph.sole_reader(value) is not None)
            pads = isinstance(producer.op, ops.Pool) and producer.op.takes == "zeros"
            if pads or isinstance(producer.op, ops.Function | ops.Opaque | ops.Dequantize):
                return 0
            value = producer.x
        return 1

    def _cross_forward(self, node: Node) -> None:
        if not any(value in self.replacements for value in _data(node)):
            raise Veto(Reason.NO_ABSORBER, node, f"it cannot cross {node.name}")
        op = node.op
        if isinstance(op, ops.Sum):
            debts = [self._add_up(node, op)]
        elif isinstance(op, ops.Concat):
            debts = [_join(node, op, [self._settled_debt(value, node) for value in node.operands])]
        elif isinstance(op, ops.Split):
            debts = _pieces(node, op, self._debt(node.x))
        else:
            debts = [TRANSFERS[type(op)].forward(op, node, self._debt(node.x))]
        for value, debt in zip(node.outputs, debts, strict=True):
            self._owe(value, debt, node)

    def _settled_debt(self, value: Value, reader: Node) -> ChannelMap:
        """The value's debt, which from now on may not change."""
        if value not in self.made and value not in self.owed:
            self._make(value, ChannelMap.identity(len(value.dims)), reader)
        return self._debt(value)

    def _add_up(self, node: Node, op: ops.Sum) -> ChannelMap:
        """sum(s * v + t) = s * sum(v) + sum(t), once every addend has been brought to the scale `s`."""
        rank = len(node.y.dims)
        first = next(value for value in node.operands if value in self.replacements)
        common = ChannelMap.of(self._debt(first).scale, 0.0, rank)
        shift = np.zeros(())
        for coefficient, value in zip(op.coefficients, node.operands, strict=True):
            if value not in self.made and value not in self.owed:
                if common.scales:
                    check_inverse(common, self.affine)
                self._make(value, _on_addend(node, value, common.inverse), node)
            elif not self._debt(value).without_shift().equals(common):
                raise _conflict(value, node)
            else:
                shift = shift + coefficient * self._debt(value).shift
        return ChannelMap.of(common.scale, shift, rank)

    def _rebuild(self, node: Node, target: Target) -> dict[Node, Node]:
        others = node.operands[len(_data(node)) :]
        if any(value in self.replacements for value in others) and not isinstance(node.op, ops.ShapeOf):
            raise Veto(Reason.NO_ABSORBER, node, f"{node.name} does not read it as data")
        inputs = tuple(value and self._operand(node, value) for value in node.inputs)
        outputs = tuple(self.replacements.get(value, value) for value in node.outputs)
        rebuilt = replace(node, inputs=inputs, outputs=outputs)
        if not isinstance(node.op, ABSORBERS):
            return {node: rebuilt}
        before = self._debt(node.x) if node.x in self.replacements else None
        after = self.made[node.y] if node.y in self.replacements else None
        if quantized := [value for value in others if dequantizer(self.graph, value)]:
            is_layer = isinstance(node.op, ops.Linear) and quantized == [others[0]]
            is_stored = is_layer and is_quantized_weight(self.graph, others[0])
            if not (is_stored and after and after.scales and not before):
                raise Veto(Reason.QUANTIZED, node, f"the weights of {node.name} are quantized")
            changes, layer = into_quantized_layer(self.graph, rebuilt, after)
            return changes | {node: layer}
        if before and not before.is_identity:
            if self.backward:
                check_inverse(before, self.affine)
            if isinstance(node.op, ops.Linear):
                self._note_risks(node, before)
        return {node: absorb(rebuilt, before, after, target, self.notes)}

    def _note_risks(self, layer: Node, before: ChannelMap) -> None:
        """The layer will read values that are not normalized, which a narrower type may not resolve."""
        op = self.affine.op
        assert isinstance(op, ops.Affine)
        # Going backward, the layer gets the normalized values, and only its weights spread.
        if int8.input_widens(before.without_shift() if self.backward else before, op.typical_size):
            self.notes.append(Note(Topic.INT8, layer.name))
        is_wide = self.affine.y.dtype in ("float32", "float64")
        if is_wide and not self.backward and mean_cancels(op, "float16", already_rounded=False):
            self.notes.append(Note(Topic.FLOAT16, self.affine.name))

    def _operand(self, node: Node, value: Value) -> Value:
        wanted = self._constants.get((node, value))
        if wanted is None or wanted.is_identity:
            return self.replacements.get(value, value)
        check_join(value.array(), wanted.scale, wanted.shift, node)
        changed = value.array() * wanted.scale + wanted.shift
        check_storable(changed, value, node)
        return constant(value.name, changed, value.dtype)


def _data(node: Node) -> tuple[Value, ...]:
    return node.operands if isinstance(node.op, ops.Sum | ops.Concat) else node.operands[:1]


def _conflict(value: Value, node: Node) -> Veto:
    return Veto(Reason.READ_ELSEWHERE, node, f"{node.name} needs {value.name} as it is")


def _pieces(node: Node, op: ops.Split, whole: ChannelMap) -> list[ChannelMap]:
    if op.positions is not None:
        return [piece(whole, op.axis, span) for span in op.positions]
    if whole.varies_along([op.axis]):
        raise Veto(Reason.UNKNOWN_SHAPE, node, f"{node.name} splits its channels at run time")
    return [whole] * len(node.outputs)


def _join(node: Node, op: ops.Concat, pieces: list[ChannelMap]) -> ChannelMap:
    if all(part.equals(pieces[0]) and not part.varies_along([op.axis]) for part in pieces):
        return pieces[0]
    places = _places(node, op)
    return assemble(list(zip(places, pieces, strict=True)), op.axis, places[-1].stop)


def _places(node: Node, op: ops.Concat) -> list[range]:
    sizes = static(value.dims[op.axis] for value in node.operands)
    if sizes is None:
        raise Veto(Reason.UNKNOWN_SHAPE, node, f"{node.name} joins pieces of run-time sizes")
    return list(spans(sizes))


def _on_addend(node: Node, addend: Value, share: ChannelMap) -> ChannelMap:
    """A map of a sum as a map of one addend, which must not be broadcast along the map's axes."""
    if addend.is_constant:
        return share
    shape = align(addend.dims, share.rank)
    if any(shape[axis] != share.scale.shape[axis] for axis in share.axes):
        raise other_axis(node)
    return share.moved(lambda array: array.reshape(array.shape[share.rank - len(addend.dims) :]))
