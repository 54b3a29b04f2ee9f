"""Apply a placement: rebuild each node on scaled and converted operands, adding casts and multiplications."""

import re
from dataclasses import dataclass, replace
from itertools import chain, count

import numpy as np

from normfuse.passes.ir import ops
from normfuse.passes.ir.graph import Graph, Node, Value, constant
from normfuse.passes.precision.laws import FLOAT32, Laws, is_move, op_at, shape_sources
from normfuse.passes.precision.masks import Masks
from normfuse.passes.precision.placing import Placement
from normfuse.passes.rounding import LARGEST

# What a mask holds in place of float32's lowest number. A score that is added to it leaves it finite.
_MASKED = {"float16": -(2.0**15), "bfloat16": -(2.0**127)}
_LARGEST_STEP = 14
"""The largest exponent of one added multiplication, whose factor has to fit float16 too."""


class Names:
    """Gives new values names that are unique in the model, and the same in every compilation of it."""

    def __init__(self, graph: Graph, label: str) -> None:
        self._taken = {value.name for value in graph.values.values()}
        # Two branches may both convert a value from outside.
        self._mark = "" if graph.inputs else re.sub(r"\W", "", label)

    def fix(self, value: Value, suffix: str) -> None:
        stem = re.sub(r"\W", "_", f"{value.name}_{suffix}{self._mark}", flags=re.ASCII)
        numbered = (f"{stem}{number}" for number in count(2))
        value.name = next(name for name in chain([stem], numbered) if name not in self._taken)
        value.has_fixed_name = True
        self._taken.add(value.name)


@dataclass(frozen=True)
class _Form:
    """The exponent and dtype in which a value is held. The default is the original value."""

    exponent: int = 0
    dtype: str = FLOAT32
    is_mask: bool = False


class Rewriter:
    def __init__(self, laws: Laws, masks: Masks, placement: Placement, dtype: str, names: Names) -> None:
        """Prepare to rebuild the graph with its converted nodes in `dtype`. With float32, no type changes."""
        self._laws, self._masks, self._placement = laws, masks, placement
        self._dtype, self._names = dtype, names
        self._active, self._roots = set(laws.nodes), set(laws.graph.roots)
        self._own: dict[Value, _Form] = {}
        """The form in which a value's producer gives it, if that is not the value itself."""
        self._made: dict[tuple[Value, _Form], Value] = {}
        self.nodes: list[Node] = []
        """The new graph so far."""

    def rewrite(self, node: Node) -> Node:
        """Append and return the next node in its new form, adding the casts and multiplications it needs."""
        reads, is_active = self._placement.reads.get(node, {}), node in self._active
        dtype = self._dtype if is_active and node not in self._placement.in_float32 else FLOAT32
        forms = {}
        for value in self._laws[node].operands if is_active else ():
            is_converted = dtype != FLOAT32 == self._own.get(value, _Form()).dtype
            forms[value] = _Form(
                reads.get(value, 0), dtype, is_converted and self._masks.is_held_by(value, node)
            )
        inputs = self._inputs(node, forms)
        outputs = tuple(self._result(value, dtype) for value in node.outputs) if is_active else node.outputs
        is_same = (inputs, outputs) == (node.inputs, node.outputs)
        new = node if is_same else self._copy(node, op_at(node, reads), inputs, outputs)
        self.nodes.append(new)
        for value in filter(self._roots.__contains__, node.outputs):
            self._get(value, _Form(), node)
        return new

    def _inputs(self, node: Node, forms: dict[Value, _Form]) -> tuple[Value | None, ...]:
        """The node's inputs in the given forms. One read only for its shape keeps the form that it has."""
        forms = {value: self._own.get(value, _Form()) for value in shape_sources(node)} | forms
        return tuple(value and self._get(value, forms.get(value, _Form()), node) for value in node.inputs)

    def _copy(
        self, node: Node, op: ops.Op, inputs: tuple[Value | None, ...], outputs: tuple[Value, ...]
    ) -> Node:
        is_as_read = node in self._laws.graph.as_read
        return replace(node, op=op, inputs=inputs, outputs=outputs, keeps_operator=is_as_read)

    def _result(self, value: Value, dtype: str) -> Value:
        form = _Form(self._placement.exponents.get(value, 0), dtype)
        if value.dtype != FLOAT32 or form == _Form():
            return value
        self._own[value] = form
        # A value that is only rounded still holds what its name stands for.
        held = self._made[value, form] = Value(value.name, dtype, value.shape, has_fixed_name=True)
        if form.exponent:
            self._names.fix(held, "scaled")
        return held

    def _get(self, value: Value, form: _Form, reader: Node) -> Value:
        if form == _Form() and value not in self._own:
            return value
        if (value, form) not in self._made:
            self._made[value, form] = (self._constant if value.is_constant else self._convert)(
                value, form, reader
            )
        return self._made[value, form]

    def _constant(self, value: Value, form: _Form, reader: Node) -> Value:
        """A constant in the given form. A transposed weight stays a transpose, so that readers can share it.

        In float32 all arithmetic on constants stays too, since the runtime may round it differently.
        """
        source = self._laws.graph.producer(value)
        if source is None or not self._laws[source].operands:
            return _stored(value, form)
        law = self._laws[source]
        factor = next((factor for factor in law.factors if factor.power == 1), None)
        can_repeat = form.dtype == FLOAT32 or (is_move(source) and source not in self._laws.obstacles)
        if not (factor and can_repeat and len(source.outputs) == 1):
            keeps_arithmetic = form.dtype == FLOAT32 and not is_move(source)
            return self._convert(value, form, reader) if keeps_arithmetic else _stored(value, form)
        moved = dict.fromkeys((*factor.values, *law.addends), form.exponent)
        inputs, result = self._inputs(source, dict.fromkeys(moved, form)), _stored(value, form)
        self.nodes.append(self._copy(source, op_at(source, moved), inputs, (result,)))
        return result

    def _convert(self, value: Value, form: _Form, reader: Node) -> Value:
        """Add the casts and multiplications that bring a value into `form`.

        They multiply in the wider type.
        """
        own = self._own.get(value, _Form())
        x = self._made.get((value, own), value)
        steps: list[tuple[ops.Op, str, tuple[Value, ...]]] = []
        dtype = FLOAT32 if FLOAT32 in (own.dtype, form.dtype) else form.dtype
        if own.dtype != dtype:
            steps.append((ops.Cast(), dtype, ()))
        distance = form.exponent - own.exponent
        while distance:
            step = min(max(distance, -_LARGEST_STEP), _LARGEST_STEP)
            steps.append((ops.Product((1, 1)), dtype, (constant("factor", np.array(2.0**step), dtype),)))
            distance -= step
        if form.is_mask:
            steps.append((ops.RaiseFinite(_MASKED[form.dtype]), dtype, ()))
        if form.dtype != dtype:
            steps.append((ops.Cast(), form.dtype, ()))
        if form == _Form() and x.name == value.name:
            self._names.fix(x, own.dtype)
        for index, (op, dtype, operands) in enumerate(steps, 1):
            y = value
            if index < len(steps) or form != _Form():
                y = Value(value.name, dtype, value.shape)
                self._names.fix(y, dtype if isinstance(op, ops.Cast) else "scaled")
            self.nodes.append(Node(op, (x, *operands), (y,), reader.name, reader.position))
            x = y
        return x


def in_type(value: Value, dtype: str) -> Value:
    """A constant in a 16-bit type. Its numbers saturate, so that a bound stays finite."""
    return _stored(value, _Form(0, dtype))


def _stored(value: Value, form: _Form) -> Value:
    name = f"{value.name}.{'scaled' if form.dtype == FLOAT32 else form.dtype}"
    source = value.source and _stored(value.source, form)
    return Value(name, form.dtype, value.shape, _Scaled(value, form), source=source)


@dataclass(frozen=True)
class _Scaled:
    """Loads a constant in another form.

    Equal loaders give equal arrays, so two graphs can share the array.
    """

    value: Value
    form: _Form

    def __call__(self) -> np.ndarray:
        form = self.form
        assert self.value.load is not None
        array = np.ldexp(self.value.load(), form.exponent) if form.exponent else self.value.load()
        if form.dtype == FLOAT32:
            return np.asarray(array)
        lowest, largest = _MASKED[form.dtype] if form.is_mask else -LARGEST[form.dtype], LARGEST[form.dtype]
        if not array.size or lowest <= array.min() <= array.max() <= largest:
            return np.asarray(array)
        return np.where(np.isfinite(array), np.clip(array, lowest, largest), array)
