"""Rewrite an instance norm whose variance is unbiased over a dynamic size, as in AdaIN."""

from dataclasses import replace

import numpy as np

from normfuse.passes.ir import norms, ops
from normfuse.passes.ir.graph import Graph, Node, Value, constant
from normfuse.passes.ir.shapes import elements
from normfuse.passes.operators import has_operator
from normfuse.passes.plans import Answer, Plan
from normfuse.passes.rounding import BITS
from normfuse.passes.target import Target


def correct_outside(graph: Graph, node: Node[ops.Norm], target: Target) -> Answer:
    """unbiased_norm(x) = norm(c * x) / c, where c = sqrt(n / (n - correction))"""
    op, dtype = node.op, node.y.dtype
    if not op.correction or op.groups or norms.kind(node) != "instance norm":
        return None
    norm = replace(node, op=replace(op, correction=0.0), parts=())
    # In half precision, c * x would round away the low bits of an input with a large mean.
    if node.x.dtype != dtype or BITS[str(dtype)] < BITS["float32"] or not has_operator(norm, target):
        return None
    factor = Value(f"{node.y.name}.correction", dtype, ())
    steps: list[Node] = [
        Node(ops.Correction(op.axes, op.correction), (node.x,), (factor,), node.name, node.position)
    ]

    def times_factor(value: Value, exponent: int) -> Value:
        product = ops.Product((1, exponent))
        steps.append(Node(product, (value, factor), (value.fresh(),), node.name, node.position))
        return steps[-1].y

    name = "weight" if elements(node.x.dims[1:2]) and not node.scale else "scale"
    if name == "weight":
        norm = norms.broadcast_parameters(norm, range(1, 2), fill=("weight",))
    weight = getattr(norm, name) or constant(f"{node.name}.scale", np.ones(()), dtype)
    norm = norm.with_operands(x=times_factor(node.x, 1), **{name: times_factor(weight, -1)})
    return Plan((node,), (*steps, norm), node.subjects, None, "its unbiased variance is corrected outside")
