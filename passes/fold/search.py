"""Find out whether the whole region around a per-channel affine absorbs it, and plan the change.

Every value `v` in the region is replaced by some `v'`. Backward, a producer is asked to *apply* the affine:
`v' = A(v)`. Forward, the affine is *deferred* to the readers: `v = A(v')`. Where a producer applies one, its
inverse is deferred to the value's other readers. Nothing is built until every affine has found an absorber.
"""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from normfuse.passes import int8
from normfuse.passes.analysis.origins import dequantizer, is_quantized_weight, layout_source, upstream
from normfuse.passes.analysis.solver import Direction, Solver
from normfuse.passes.fold.absorbing import ABSORBERS, absorb, into_quantized_layer
from normfuse.passes.fold.crossing import TRANSFERS, assemble, other_axis, piece
from normfuse.passes.ir import ops
from normfuse.passes.ir.graph import Graph, Node, Value, constant
from normfuse.passes.ir.maps import ChannelMap
from normfuse.passes.ir.shapes import align, elements, spans, static
from normfuse.passes.notes import Note, Topic
from normfuse.passes.plans import Veto
from normfuse.passes.remarks import Reason
from normfuse.passes.rounding import check_inverse, check_join, check_shift_fits, check_storable, mean_cancels
from normfuse.passes.target import Target

_SHIFT_LOOKBACK = 8


class FoldSearch:
    """One attempt to fold `affine`, backward or forward. Every method may raise a `Veto`."""

    def __init__(
        self, graph: Graph, affine: Node[ops.Affine], *, backward: bool, whole: Sequence[Node], reach: int
    ) -> None:
        """Start the search.

        `whole` holds the graph's nodes that compute `affine`, or that it is a part of.
        """
        self.graph, self.affine, self.backward = graph, affine, backward
        self.applied: dict[Value, ChannelMap] = {}
        self.deferred: dict[Value, ChannelMap] = {}
        self.notes: list[Note] = []
        self._constants: dict[tuple[Node, Value], ChannelMap] = {}
        self._solver: Solver[ChannelMap] = Solver(graph, reach, exclude=whole)
        kept, changed = (affine.y, affine.x) if backward else (affine.x, affine.y)
        self.replacements = {changed: kept}
        for value in {kept, *(v for node in whole for v in (*node.operands, *node.outputs))} - {changed}:
            self.applied[value] = ChannelMap.identity(len(value.shape or ()))
        (self._apply if backward else self._defer)(changed, affine.op.map, affine)

    def plan(self, target: Target) -> dict[Node, Node]:
        """Run the search, and map each node that has to change to its replacement."""
        for node, direction in self._solver:
            if not isinstance(node.op, (*ABSORBERS, ops.ShapeOf)):
                self._cross(node, backward=direction is Direction.BACKWARD)
        if last := self._solver.stopped_at:
            raise Veto(Reason.TOO_FAR, last, f"the region that it would change reaches beyond {last.name}")
        self._check_undone_shifts()
        return {old: new for node in self._solver.region for old, new in self._rebuild(node, target).items()}

    def _check_undone_shifts(self) -> None:
        """Veto a shift that another reader subtracts again, if it would swamp the shifted value."""
        absorbers = [node for node in self._solver.region if isinstance(node.op, ABSORBERS)]
        readers = (node for node in absorbers if node.x in self.replacements)
        if not self.backward or not any(self._pending(node.x).shifts for node in readers):
            return
        for node in absorbers:
            if node.y in self.replacements and node.y in self.applied:
                check_shift_fits(self.applied[node.y], node, self.affine)

    def _cross(self, node: Node, *, backward: bool) -> None:
        try:
            self._check_crossable(node)
            (self._cross_backward if backward else self._cross_forward)(node)
        except Veto as veto:
            if backward == self.backward or veto.reason not in (Reason.NO_ABSORBER, Reason.NONLINEAR):
                raise
            # This node is off the fold's path: it only shares a value with it.
            role = "is added to it" if backward else "reads a value that would change"
            raise Veto(Reason.READ_ELSEWHERE, node, f"{node.name} {role}, and cannot compensate") from veto

    def _apply(self, value: Value, wanted: ChannelMap, reader: Node) -> None:
        if value.is_constant:
            if not self._constants.setdefault((reader, value), wanted).equals(wanted):
                raise _conflict(value, reader)
        elif self._assign(self.applied, value, wanted, reader):
            if self.graph.producer(value) is None:
                raise Veto(Reason.NO_ABSORBER, reader, f"it would have to change the input {value.name}")
            self._solver.state(value, wanted, Direction.BOTH)

    def _defer(self, value: Value, pending: ChannelMap, producer: Node) -> None:
        if self._assign(self.deferred, value, pending, producer):
            self._solver.state(value, pending, Direction.FORWARD)

    def _assign(self, maps: dict[Value, ChannelMap], value: Value, new: ChannelMap, node: Node) -> bool:
        """Record a value's affine, and say whether its producer or readers have to change."""
        if value in self.applied or value in self.deferred:
            known = maps.get(value) or self._pending(value)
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

    def _pending(self, value: Value) -> ChannelMap:
        if value in self.applied:
            return self.applied[value].inverse
        return self.deferred.get(value) or ChannelMap.identity(len(value.dims))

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
        after = next(self.applied[value] for value in node.outputs if value in self.replacements)
        if isinstance(op, ops.Sum):
            self._apply_to_addends(node, op, after)
        elif isinstance(op, ops.Concat):
            places = _places(node, op) if after.varies_along([op.axis]) else [range(0)] * len(node.inputs)
            for value, span in zip(node.operands, places, strict=True):
                self._apply(value, piece(after, op.axis, span), node)
        elif isinstance(op, ops.Split):
            self._apply_before_split(node, op, after)
        else:
            self._apply(node.x, TRANSFERS[type(op)].backward(op, node, after), node)

    def _apply_before_split(self, node: Node, op: ops.Split, after: ChannelMap) -> None:
        size = elements([node.x.dims[op.axis]])
        # Along an axis that does not hold the channels, the whole input has to get the same affine.
        if op.positions is not None and size and (op.axis in after.axes or not after.axes):
            pairs = zip(op.positions, node.outputs, strict=True)
            after = assemble(
                [(span, self.applied[y]) for span, y in pairs if y in self.applied], op.axis, size
            )
        self._apply(node.x, after, node)
        for value, part in zip(node.outputs, _pieces(node, op, after), strict=True):
            if value not in self.applied:
                self._defer(value, part.inverse, node)
            elif not self.applied[value].equals(part):
                raise _conflict(value, node)

    def _apply_to_addends(self, node: Node, op: ops.Sum, after: ChannelMap) -> None:
        """Apply the scale to every addend, and the shift to the addend that is most likely to absorb it."""
        addends = node.operands
        shifted = max(addends, key=lambda value: (addends.count(value) == 1, self._shift_preference(value)))
        weight = sum(c for c, value in zip(op.coefficients, addends, strict=True) if value is shifted)
        if not weight:
            raise _conflict(shifted, node)
        for value in addends:
            share = ChannelMap.of(after.scale, after.shift / weight if value is shifted else 0.0)
            self._apply(value, _on_addend(node, value, share), node)

    def _shift_preference(self, value: Value) -> int:
        """A guess at how easily `value` absorbs a shift, from 0 to 3. A wrong one can only lose a fold."""
        for node in () if value.is_constant else upstream(self.graph, value, _first_input, _SHIFT_LOOKBACK):
            if isinstance(node.op, ABSORBERS):
                return 2 + (self.graph.sole_reader(value) is not None)
            pads = isinstance(node.op, ops.Pool) and node.op.takes == "zeros"
            if pads or isinstance(node.op, ops.Function | ops.Opaque | ops.Dequantize):
                return 0
            if (value := node.x).is_constant:
                break
        return 3 if value.is_constant else int(self.graph.producer(value) is not None)

    def _cross_forward(self, node: Node) -> None:
        if not any(value in self.replacements for value in _data(node)):
            raise Veto(Reason.NO_ABSORBER, node, f"it cannot cross {node.name}")
        op = node.op
        if isinstance(op, ops.Sum):
            results = [self._defer_past_sum(node, op)]
        elif isinstance(op, ops.Concat):
            results = [_join(node, op, [self._fixed_pending(value, node) for value in node.operands])]
        elif isinstance(op, ops.Split):
            results = _pieces(node, op, self._pending(node.x))
        else:
            results = [TRANSFERS[type(op)].forward(op, node, self._pending(node.x))]
        for value, pending in zip(node.outputs, results, strict=True):
            self._defer(value, pending, node)

    def _fixed_pending(self, value: Value, reader: Node) -> ChannelMap:
        """The affine deferred to the readers of `value`.

        If there is none yet, it is pinned to the identity.
        """
        if value not in self.applied and value not in self.deferred:
            self._apply(value, ChannelMap.identity(len(value.dims)), reader)
        return self._pending(value)

    def _defer_past_sum(self, node: Node, op: ops.Sum) -> ChannelMap:
        """sum(s * v + t) = s * sum(v) + sum(t), once every addend has been brought to the scale `s`."""
        rank = len(node.y.dims)
        first = next(value for value in node.operands if value in self.replacements)
        common = ChannelMap.of(self._pending(first).scale, 0.0, rank)
        shift = np.zeros(())
        for coefficient, value in zip(op.coefficients, node.operands, strict=True):
            if value not in self.applied and value not in self.deferred:
                if common.scales:
                    check_inverse(common, self.affine)
                self._apply(value, _on_addend(node, value, common.inverse), node)
            elif not self._pending(value).without_shift().equals(common):
                raise _conflict(value, node)
            else:
                shift = shift + coefficient * self._pending(value).shift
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
        before = self._pending(node.x) if node.x in self.replacements else None
        after = self.applied[node.y] if node.y in self.replacements else None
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
        """Note where `layer` will read unnormalized values, which int8 or float16 may not resolve."""
        op = self.affine.op
        # Scikit-learn's linear models are operators that no tool quantizes or converts.
        can_be_quantized = layer.x.dtype != "float64" and not getattr(layer.op, "has_postprocessing", False)
        if (
            can_be_quantized
            and not self.backward
            and self._scales_input()
            and int8.features_differ_widely(op)
        ):
            self.notes.append(Note(Topic.RAW_FEATURES, layer.name))
        # Going backward, the layer gets the normalized values, and only its weights spread.
        if int8.input_widens(before.without_shift() if self.backward else before, op.typical_size):
            self.notes.append(Note(Topic.INT8, layer.name))
        is_full_precision = self.affine.y.dtype in ("float32", "float64")
        if is_full_precision and not self.backward and mean_cancels(op, "float16", already_rounded=False):
            self.notes.append(Note(Topic.FLOAT16, self.affine.name))

    def _scales_input(self) -> bool:
        """Whether the affine standardizes what the user feeds the model, or columns of that."""
        is_scaler = any(subject.kind == "input scaling" for subject in self.affine.subjects)
        return is_scaler or layout_source(self.graph, self.affine.x) in self.graph.inputs

    def _operand(self, node: Node, value: Value) -> Value:
        wanted = self._constants.get((node, value))
        if wanted is None or wanted.is_identity:
            return self.replacements.get(value, value)
        check_join(value.array(), wanted.scale, wanted.shift, node)
        changed = value.array() * wanted.scale + wanted.shift
        check_storable(changed, value, node)
        return constant(value.name, changed, value.dtype)


def _first_input(node: Node) -> tuple[Value]:
    return (node.x,)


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
    """Move an affine of a sum to one addend. Raises a `Veto` if the addend is broadcast along its axes."""
    if addend.is_constant:
        return share
    shape = align(addend.dims, share.rank)
    if any(shape[axis] != share.scale.shape[axis] for axis in share.axes):
        raise other_axis(node)
    return share.moved(lambda array: array.reshape(array.shape[share.rank - len(addend.dims) :]))
