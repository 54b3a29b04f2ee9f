"""Which ATen operators take a 16-bit type."""

import math
from collections.abc import Container

import torch
from torch import fx

from normfuse import torch_internals
from normfuse.frontends.torch import functional
from normfuse.frontends.torch.aliasing import Aliases
from normfuse.passes.ir import ops
from normfuse.passes.ir.graph import Node
from normfuse.passes.remarks import Float32Reason
from normfuse.passes.rounding import LARGEST
from normfuse.passes.target import TypeSupport

_UNTAGGED = ("batch_norm", "glu", "log_sigmoid", "log_softmax", "_log_softmax", "logsumexp", "mean", "sum")
"""Operators that take 16-bit types, although they may be read as opaque and are not tagged as pointwise."""
_FLOAT32_ONLY = ("_upsample_bilinear2d_aa", "norm_except_dim")


def support(node: Node, shared_views: Container[fx.Node]) -> TypeSupport:
    origin = node.origin
    if origin is None:
        return TypeSupport()
    if origin in shared_views:
        return TypeSupport(Float32Reason.UNSUPPORTED, scales=False)
    if not node.operator.startswith("aten::"):
        return TypeSupport(Float32Reason.BODY if isinstance(node.op, ops.Body) else Float32Reason.UNSUPPORTED)
    arguments = functional.arguments(origin)
    if arguments.get("training") or arguments.get("use_input_stats"):
        return TypeSupport(Float32Reason.STATISTICS)  # Torch rounds these statistics to the input's type.
    scaled = {value.name for value in node.operands if value.origin is None}
    is_too_large = any(_is_beyond_half(number) for name, number in arguments.items() if name not in scaled)
    return TypeSupport(Float32Reason.UNSUPPORTED if is_too_large or not _is_known(node) else None)


def _is_known(node: Node) -> bool:
    name = torch_internals.operator_name(node.origin.target)
    if name in _FLOAT32_ONLY or isinstance(node.op, ops.Dequantize):
        return False
    if isinstance(node.op, ops.Reduce):
        return "other" not in node.op.statistics
    if type(node.op) is not ops.Opaque or name in _UNTAGGED:
        return True
    is_pointwise = torch.Tag.pointwise in node.origin.target.tags and "special" not in name
    return is_pointwise and node.y.dtype in ("float32", "bool")


def _is_beyond_half(number: object) -> bool:
    return isinstance(number, float) and LARGEST["float16"] < abs(number) < math.inf


def views_among_results(graph: fx.Graph) -> set[fx.Node]:
    """The views by which results share their memory, which a cast or a multiplication of each would end."""
    aliases, results = Aliases(graph), graph.output_node().all_input_nodes
    sharing: dict[fx.Node, list[fx.Node]] = {}
    for result in results:
        for owner in aliases.owners[result]:
            sharing.setdefault(owner, []).append(result)
    views: set[fx.Node] = set()
    for owner, found in sharing.items():
        for view in found if len(found) > 1 else ():
            while view is not owner and owner in aliases.owners[view] and view.all_input_nodes:
                views.add(view)
                view = view.all_input_nodes[0]
    return views
