"""Fuse the rotary embedding after a query or key norm: q * cos + rotated(q) * sin.

`rotated` exchanges the halves of each head, or the two channels of each pair, and negates some. Its spelling
does not matter: the channels' numbers are sent through the model's own slices, reshapes and stacks.
"""

from dataclasses import dataclass, replace

import numpy as np

from normfuse.passes.fuse.fusion import levels_of_broadcast, materialized, position_for
from normfuse.passes.fuse.layout import stays_for_a_shape
from normfuse.passes.ir import norms, ops
from normfuse.passes.ir.graph import Graph, Node, Value, constant
from normfuse.passes.ir.shapes import align, elements, may_equal, static
from normfuse.passes.plans import Answer, Plan
from normfuse.passes.recognize.affines import as_affine
from normfuse.passes.recognize.surroundings import is_copy
from normfuse.passes.spec import KernelSpec, exchanges
from normfuse.passes.target import Target
from normfuse.passes.trials import KernelTrial, Trials

_PRODUCT, _ADD = ops.Product((1, 1)), ops.Sum((1, 1))
_MOST_NODES = 24
"""The most nodes that are followed in search of one rotation."""


@dataclass(frozen=True)
class Rotary:
    nodes: tuple[Node, ...]
    """The nodes that compute the embedding. The last one gives its result."""
    order: tuple[int, ...]
    """The permutation applied to the norm's output before the rotation, usually to put the heads first."""
    cos: Value
    sin: Value
    exchange: str
    """Which channels change places, as a name in `spec.EXCHANGES`."""
    signs: np.ndarray
    """For each channel, the sign applied to the channel that moves into its place."""

    def after(self, spec: KernelSpec) -> KernelSpec | None:
        """`spec` with the rotation added, or None if `spec` does more than normalize rows."""
        if not spec.is_by_rows or (spec.before, spec.after, spec.then) != ("x", ("norm",), None):
            return None
        rotation = f"norm * table + {self.exchange} * factor * table2"
        return replace(spec, after=(rotation,), float32_tables=self.cos.dtype != spec.dtype)


def take_rotary(graph: Graph, kernel: Node[ops.Kernel], target: Target) -> Answer:
    """Fuse the rotary embedding that follows a norm's kernel into that kernel."""
    rotary = rotary_after(graph, kernel.y) if kernel.op.spec.is_by_rows else None
    return _rotate(graph, kernel, (kernel,), rotary, target) if rotary else None


def rotate_joined(
    graph: Graph, concat: Node[ops.Concat], target: Target, label: str, trials: Trials
) -> Answer:
    """Give a kernel to the rotary embedding of concatenated normalized streams, as in joint attention."""
    sources = [graph.producer(value) for value in concat.operands]
    if not all(node and isinstance(node.op, ops.Kernel) and node.op.spec.is_row_norm for node in sources):
        return None
    x, site = concat.y, f"{label}rotary{concat.position}"
    rotary, trial = rotary_after(graph, x), trials.get(site, KernelTrial())
    if rotary is None or trial.veto or x.dtype not in norms.KERNEL_DTYPES:
        return None
    spec = KernelSpec("affine", len(rotary.signs), dtype=str(x.dtype), schedule=trial.schedule)
    identity = Node(ops.Kernel(spec, site), (x,), (x,), concat.name, concat.position)
    return _rotate(graph, identity, (), rotary, target)


def _rotate(
    graph: Graph, kernel: Node[ops.Kernel], replaced: tuple[Node, ...], rotary: Rotary, target: Target
) -> Answer:
    """Plan the kernel with `rotary` in it.

    It rotates before the transpose, so the tables are transposed back.
    """
    spec = rotary.after(kernel.op.spec)
    if spec is None or not target.runs(spec):
        return None
    removed, result = (*replaced, *rotary.nodes), rotary.nodes[-1].y
    position = position_for(graph, removed, (*kernel.operands, rotary.cos, rotary.sin), (result,))
    if position is None or stays_for_a_shape(graph, removed[:-1], kernel.x):
        return None
    added: list[Node] = []

    def transposed(x: Value, order: tuple[int, ...], y: Value | None = None) -> Value:
        if order == tuple(sorted(order)):
            return x
        shape = align(x.dims, len(order))
        turned = y or Value(x.name, x.dtype, tuple(shape[axis] for axis in order))
        if x.is_constant:
            turned.load = lambda: x.array().reshape(shape).transpose(order)  # type: ignore[arg-type]
        else:
            added.append(Node(ops.Transpose(order), (x,), (turned,), kernel.name, position))
        return turned

    back = tuple(np.argsort(rotary.order).tolist())
    signs = constant(f"{kernel.name}.signs", rotary.signs, spec.dtype)
    cos, sin = (transposed(materialized(graph, table), back) for table in (rotary.cos, rotary.sin))
    inputs = (*kernel.operands, cos, signs, sin)
    y = (
        result
        if back == tuple(sorted(back))
        else Value(kernel.y.name, spec.dtype, tuple(result.dims[axis] for axis in back))
    )
    added.append(
        Node(replace(kernel.op, spec=spec), inputs, (y,), kernel.name, position, None, kernel.subjects)
    )
    transposed(y, rotary.order, result)
    return Plan(removed, tuple(added), kernel.subjects, None, "with the rotary embedding")


def rotary_after(graph: Graph, value: Value) -> Rotary | None:
    """The rotary embedding that is the only reader of `value`, behind any copies and transposes."""
    if not value.shape or not isinstance(size := value.shape[-1], int) or size % 2:
        return None
    steps, order = list[Node](), tuple(range(len(value.dims)))
    while (step := graph.sole_reader(value)) and (is_copy(step) or isinstance(step.op, ops.Transpose)):
        order = tuple(order[axis] for axis in step.op.order) if isinstance(step.op, ops.Transpose) else order
        steps, value = [*steps, step], step.y
    if order[-1] != len(order) - 1 or value in graph.outputs or value.shape is None:
        return None
    numbers, rearranging = _channel_numbers(graph, value, size)
    readers = (node for each in numbers for node in graph.readers(each) if node not in rearranging)
    products = list(dict.fromkeys(node for node in readers if not isinstance(node.op, ops.ShapeOf)))
    ending = _sum_of(graph, products, value)
    if not ending or not graph.outputs.isdisjoint(numbers):
        return None
    terms = {}
    for product in products:
        factor, table = sorted(product.operands, key=lambda operand: operand not in numbers)
        name = _exchange_in(numbers[factor]) if numbers[factor].shape == (size,) else None
        if name and table not in numbers and _is_table(table, value, order):
            terms[name] = table, np.sign(numbers[factor]).astype(float)
    if len(terms) != 2 or "norm" not in terms:
        return None
    cos, _ = terms.pop("norm")
    exchange, (sin, signs) = terms.popitem()
    outermost_first = [order.index(axis) for axis in range(len(order) - 1)]
    if cos.dtype != sin.dtype or levels_of_broadcast((cos, sin), value.dims, outermost_first) > 3:
        return None
    return Rotary((*steps, *rearranging, *products, *ending), order, cos, sin, exchange, signs)


def _sum_of(graph: Graph, products: list[Node], like: Value) -> list[Node]:
    """The sum of two products that only it reads, and any cast to the dtype of `like`.

    Empty if there is none.
    """
    if [node.op for node in products] != [_PRODUCT, _PRODUCT]:
        return []
    total = graph.sole_reader(products[0].y)
    if not total or total.op != _ADD or total is not graph.sole_reader(products[1].y):
        return []
    cast = graph.sole_reader(total.y) if total.y.dtype != like.dtype else None
    nodes = [total, cast] if cast and isinstance(cast.op, ops.Cast) else [total]
    return nodes if nodes[-1].y.dtype == like.dtype and may_equal(total.y.shape, like.dims) else []


def _exchange_in(numbers: np.ndarray) -> str | None:
    """The name of this channel order in a kernel's expression: "norm", one of the exchanges, or None."""
    if (numbers == np.arange(len(numbers)) + 1).all():
        return "norm"
    return next(
        (name for name, order in exchanges(len(numbers)).items() if (abs(numbers) - 1 == order).all()), None
    )


def _is_table(table: Value, value: Value, order: tuple[int, ...]) -> bool:
    if not table.shape or table.shape[-1] != value.dims[-1] or len(table.shape) > len(value.dims):
        return False
    can_transpose = table.is_constant or len(table.shape) == len(order) or order == tuple(sorted(order))
    return can_transpose and table.dtype in (value.dtype, "float32")


def _channel_numbers(graph: Graph, source: Value, size: int) -> tuple[dict[Value, np.ndarray], list[Node]]:
    """Trace the values that only rearrange and negate the channels of `source`, and the nodes that give them.

    Each value maps to an array for one row, which holds the signed, 1-based number of each source channel.
    """
    numbers: dict[Value, np.ndarray] = {source: np.arange(size) + 1}
    nodes: list[Node] = []
    pending, leading = [source], len(source.dims) - 1

    def has_the_same_rows(value: Value) -> bool:
        if value.shape is None or static(value.shape[leading:]) is None:
            return False
        return may_equal(value.shape[:leading], source.dims[:-1]) and value.dtype in (source.dtype, "float32")

    while pending and len(nodes) < _MOST_NODES:
        for node in graph.readers(pending.pop()):
            is_new = node not in nodes and all(map(has_the_same_rows, node.outputs))
            if is_new and (rows := _rearranged(node, numbers, leading)):
                nodes.append(node)
                for value, row in zip(node.outputs, rows, strict=True):
                    numbers[value] = row.reshape(value.dims[leading:])  # type: ignore[arg-type]
                pending += node.outputs
    return numbers, nodes


def _rearranged(node: Node, numbers: dict[Value, np.ndarray], leading: int) -> list[np.ndarray] | None:
    """The channel numbers of a node's outputs, or None if it does more than move or negate within a row."""
    op = node.op
    if isinstance(op, ops.Concat | ops.Stack):
        if op.axis < leading or not numbers.keys() >= set(node.operands):
            return None
        join = np.stack if isinstance(op, ops.Stack) else np.concatenate
        return [join([numbers[value] for value in node.operands], op.axis - leading)]
    if affine := as_affine(node):
        x, found = affine[0], affine[1].map
        return [-numbers[x]] if x in numbers and not found.shifts and (found.scale == -1).all() else None
    if node.x not in numbers:
        return None
    row = numbers[node.x]
    if isinstance(op, ops.Reshape | ops.Cast):
        return [row] if elements(node.y.dims[leading:]) == row.size else None
    if isinstance(op, ops.Split) and op.positions and op.axis >= leading:
        return [row.take(list(positions), op.axis - leading) for positions in op.positions]
    if isinstance(op, ops.Reduce) and op.picked and op.axes[0] >= leading:
        return [row.take(position, op.axes[0] - leading) for position in op.picked]
    return None
