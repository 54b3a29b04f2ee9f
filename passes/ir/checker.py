"""The invariants of a graph between any two passes. Only the tests check them."""

from collections.abc import Iterator, Sequence

from normfuse.passes.ir import ops
from normfuse.passes.ir.graph import Graph, Node, Value
from normfuse.passes.ir.shapes import elements, static


class MalformedGraph(AssertionError):
    """A graph breaks an invariant, which means that a pass or a frontend has a bug."""


def check(graph: Graph, nodes: Sequence[Node] | None = None) -> None:
    """Raise `MalformedGraph` unless the graph's live nodes, or else `nodes`, are a valid program."""
    faults = [*_index_faults(graph), *_program_faults(graph, nodes or graph.live())]
    if faults:
        raise MalformedGraph("\n".join(faults))


def _index_faults(graph: Graph) -> Iterator[str]:
    for node in graph:
        if any(graph.producer(value) is not node for value in node.outputs):
            yield f"{node.name} is not the only producer of its outputs"
        if any(node not in graph.readers(value) for value in node.operands):
            yield f"{node.name} is not listed as a reader of its inputs"


def _program_faults(graph: Graph, nodes: Sequence[Node]) -> Iterator[str]:
    computed = {value for node in (*graph.original, *nodes) for value in node.outputs}
    defined: set[Value] = set()

    def is_available(value: Value) -> bool:
        is_external = value not in computed and (value.origin is not None or value.is_constant)
        return value in defined or is_external

    for node in nodes:
        for value in node.operands:
            if not is_available(value):
                yield f"{node.name} reads {value.name} before anything computes it"
        yield from (f"{node.name} {fault}" for fault in _node_faults(node))
        defined.update(node.outputs)
    yield from (f"nothing computes the output {v.name}" for v in graph.outputs if not is_available(v))


def _node_faults(node: Node) -> Iterator[str]:
    op = node.op
    if op.OPERANDS and len(node.inputs) != len(op.OPERANDS):
        yield f"does not have the inputs {', '.join(op.OPERANDS)}"
    elif isinstance(op, ops.Sum | ops.Product):
        if len(op.coefficients if isinstance(op, ops.Sum) else op.exponents) != len(node.operands):
            yield "does not have one coefficient or exponent for each input"
    elif node.inputs and node.inputs[0] and node.x.shape is not None:
        yield from _shape_faults(node, len(node.x.shape))
    # Torch would promote the types of a converted node that did not agree, and ONNX would refuse it.
    has_one_type = isinstance(op, ops.Linear | ops.Sum | ops.Product | ops.Concat | ops.MatMul | ops.Select)
    types = {value.dtype for value in (*node.operands, *node.outputs)}
    if node.y.has_fixed_name and has_one_type and "float32" in types and types & {"float16", "bfloat16"}:
        yield "mixes float32 with a 16-bit type"


def _shape_faults(node: Node, rank: int) -> Iterator[str]:
    op, x, y = node.op, static(node.x.shape), static(node.y.shape)
    if isinstance(op, ops.Norm | ops.Reduce | ops.Pool) and not set(op.axes) <= set(range(max(rank, 1))):
        yield "has an axis that its input lacks"
    if isinstance(op, ops.Transpose) and sorted(op.order) != list(range(rank)):
        yield "does not permute its input's axes"
    if isinstance(op, ops.Affine) and op.map.rank != rank:
        yield "has a scale and shift of another rank than its input"
    if x is not None and y is not None:
        keeps_shape = isinstance(op, ops.Affine | ops.Cast | ops.Function)
        if (keeps_shape and x != y) or (isinstance(op, ops.Reshape) and elements(x) != elements(y)):
            yield f"cannot give the shape {y} from {x}"
