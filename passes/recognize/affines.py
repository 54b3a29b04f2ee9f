"""Arithmetic with constants, seen as per-channel affines and as the biases of layers."""

from dataclasses import replace

import numpy as np

from normfuse.passes.analysis.origins import is_quantized_weight, layout_source
from normfuse.passes.ir import ops
from normfuse.passes.ir.graph import Graph, Node, Subject, Value
from normfuse.passes.ir.maps import ChannelMap
from normfuse.passes.ir.shapes import broadcasts_to, static
from normfuse.passes.plans import Answer, Veto, view
from normfuse.passes.recognize.look_alikes import takes_root
from normfuse.passes.recognize.surroundings import is_plain_norm
from normfuse.passes.remarks import Reason
from normfuse.passes.rounding import check_join


def as_affine(node: Node) -> tuple[Value, ops.Affine] | None:
    """The input and the op, if the node is a per-channel affine of one run-time value."""
    op = node.op
    if isinstance(op, ops.Affine):
        return node.x, op
    if isinstance(op, ops.MultiplyAdd):
        return _multiply_add(node, op)
    if not isinstance(op, ops.Sum | ops.Product):
        return None
    weights = op.coefficients if isinstance(op, ops.Sum) else op.exponents
    terms = list(zip(node.operands, weights, strict=True))
    variables = [(value, weight) for value, weight in terms if not value.is_constant]
    if len(variables) != 1:
        return None
    ((x, weight),) = variables
    constants = [(value, weight) for value, weight in terms if value.is_constant]
    if x.shape is None or not _are_channel_constants(node, x, [value for value, _ in constants]):
        return None
    if isinstance(op, ops.Sum):
        found = ChannelMap.of(weight, sum(value.array() * c for value, c in constants), len(x.shape))
    elif weight == 1:
        found = ChannelMap.of(
            np.prod([value.array() ** e for value, e in constants], axis=0), 0, len(x.shape)
        )
    else:
        return None
    return (x, ops.Affine(found)) if np.isfinite([found.scale, found.shift]).all() else None


def _multiply_add(node: Node, op: ops.MultiplyAdd) -> tuple[Value, ops.Affine] | None:
    shift, *factors = node.operands
    x, scale = sorted(factors, key=lambda value: value.is_constant)
    if x.is_constant or x.shape is None or not _are_channel_constants(node, x, [scale, shift]):
        return None
    found = ChannelMap.of(op.factor * scale.array(), shift.array(), len(x.shape))
    fits = len(found.axes) <= 1 and np.isfinite([found.scale, found.shift]).all()
    return (x, ops.Affine(found)) if fits else None


def _are_channel_constants(node: Node, x: Value, parameters: list[Value]) -> bool:
    """True if `parameters` are per-channel constants that leave the shape and dtype of `x` unchanged."""
    fit = (v.is_constant and _is_per_channel(v) and broadcasts_to(v.shape, x.dims) for v in parameters)
    return x.is_float and x.dtype == node.y.dtype and all(fit)


def _is_per_channel(value: Value) -> bool:
    shape = static(value.shape)
    return shape is not None and 0 not in shape and sum(size != 1 for size in shape) <= 1


def layer_bias(graph: Graph, node: Node[ops.Dense]) -> Answer:
    """View a constant that is added to a matrix product as its bias."""
    if node.op.writes_axis != -1 or node.bias or node.y.is_constant:
        return None
    adder = graph.sole_reader(node.y)
    if adder is None or adder.op != ops.Sum((1, 1)) or as_affine(adder) is None:
        return None
    bias = next(value for value in adder.operands if value.is_constant)
    if set(bias.dims[:-1]) - {1}:
        return None
    return view([node, adder], replace(node.with_operands(bias=bias), outputs=adder.outputs))


def affine_chain(graph: Graph, node: Node[ops.Affine | ops.Sum | ops.Product | ops.MultiplyAdd]) -> Answer:
    """View a chain of affines along one axis as one affine."""
    if node.y.is_constant or (found := as_affine(node)) is None:
        return None
    x, op = found
    if not node.subjects and is_quantized_weight(graph, x):
        # A runtime recognizes a quantized weight only while its zero points and scales stay apart.
        return None
    chain = [node]
    while (reader := graph.sole_reader(chain[-1].y)) and (after := as_affine(reader)):
        then = after[1].map
        if len({*op.map.axes, *then.axes}) > 1:
            break
        try:
            check_join(op.map.shift, then.scale, then.shift, reader)
        except Veto:
            break
        chain.append(reader)
        op = op.then(after[1])
    subjects = tuple(subject for link in chain for subject in link.subjects)
    if len(chain) == 1 and subjects and isinstance(node.op, ops.Affine):
        return None
    if not subjects and (kind := _kind(graph, x, chain)):
        subjects = (Subject(node.position, node.name, kind),)
    name = subjects[0].name if subjects else node.name
    return view(chain, Node(op, (x,), chain[-1].outputs, name, chain[-1].position, subjects=subjects))


def _kind(graph: Graph, x: Value, chain: list[Node]) -> str | None:
    """The kind of norm to report a chain as.

    None if it is no norm, such as a lone bias or a scalar factor.
    """
    found = [affine[1].map for link in chain if (affine := as_affine(link))]
    if not any(part.scales and part.axes for part in found):
        return None
    if is_input(graph, x):
        return "input scaling"
    if norm_behind(graph, x) or takes_root(graph, x):
        return None
    constants = (value for link in chain for value in link.operands if value.is_constant)
    return (
        "frozen batch norm" if any(takes_root(graph, value) for value in constants) else "per-channel scale"
    )


def is_input(graph: Graph, x: Value) -> bool:
    return layout_source(graph, x) in graph.inputs


def norm_behind(graph: Graph, x: Value) -> Node | None:
    """The norm that produces `x`, if an affine of `x` would be that norm's weight and bias."""
    producer = graph.private_producer(layout_source(graph, x))
    op = producer and producer.op
    is_fused = isinstance(op, ops.Opaque) and op.reason == Reason.ALREADY_FUSED
    is_norm = is_fused or isinstance(op, ops.ResponseNorm) or (producer and is_plain_norm(producer))
    return producer if is_norm else None
