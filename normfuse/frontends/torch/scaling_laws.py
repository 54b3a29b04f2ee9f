"""How scale crosses each ATen operator, and which of them take a narrow float type."""

import math
import re
from collections.abc import Callable, Iterator

import numpy as np
import torch
from torch import fx

from normfuse import torch_internals
from normfuse.frontends.torch.aliasing import Aliases
from normfuse.frontends.torch.read_node import AtenNode
from normfuse.passes.ir.graph import Graph, Node, Value, constant
from normfuse.passes.precision import laws
from normfuse.passes.precision.laws import Factor, Law, Role, Slot
from normfuse.passes.precision.operations import WIDE, Operation, WideReason
from normfuse.passes.rounding import LARGEST

TAKE_THEIR_TYPE = {
    "aten::type_as": "other",
    **dict.fromkeys(
        (
            f"aten::{name}"
            for kind in ("zeros", "ones", "full", "empty")
            for name in (f"{kind}_like", f"new_{kind}")
        ),
        "self",
    ),
}
"""From this argument, whose numbers they do not read."""
_LAYERS = re.compile(r"linear|conv|matmul|\w*mm\b|einsum|scaled_dot")
_READ_SIZES = ("aten::sym_size", "aten::sym_numel", "aten::sym_stride")

Stated = Law | Callable[[AtenNode], Law | None]


def operations_of(module: fx.GraphModule, graph: Graph) -> Iterator[Operation]:
    views = _views_among_results(module.graph)
    for node in graph.original:
        if node.operator not in _READ_SIZES:
            call = AtenNode(node.host, graph.values, list(node.outputs))
            yield _operation(node, call, is_convertible=node.host not in views)


def _operation(node: Node, call: AtenNode, *, is_convertible: bool) -> Operation:
    outputs = [value if value.host else None for value in node.outputs]
    if torch_internals.schema(node.host.target) is None:
        sources: dict[Slot, Value] = {each: call.values[each] for each in node.host.all_input_nodes}
        has_body = isinstance(node.host.target, torch_internals.HigherOrderOperator)
        reason = WideReason.BODY if has_body else WideReason.UNSUPPORTED
        role = Role.MATMUL if has_body and _holds_layers(node.host) else Role.OTHER
        return Operation.of(node, Law(role), sources, outputs, obstacle=reason)
    operands = _tensors(call)
    law = _law(call) if is_convertible and _only_first_is_read(node, call) else None
    if law and any(value.dtype == WIDE for value in operands.values()):
        named = {*law.addends, *(slot for factor in law.factors for slot in factor.slots)}
        numbers = {name: x for name, x in call.arguments.items() if isinstance(x, int | float)}
        operands |= {
            name: constant(name, np.array(float(x)), WIDE) for name, x in numbers.items() if name in named
        }
        if any(_is_beyond_half(x) for name, x in numbers.items() if name not in named):
            law = None
    eps = torch.finfo(torch.float32).eps if call["eps"] is None else call["eps"]
    if not call.is_literal("eps"):
        law, eps = None, 0.0
    obstacle = None if law else WideReason.UNSUPPORTED
    if call["training"] or call["use_input_stats"]:  # Torch rounds these statistics to the input's type.
        obstacle = WideReason.STATISTICS
    return Operation.of(node, law or Law(), operands, outputs, epsilon=eps, obstacle=obstacle)


def _holds_layers(node: fx.Node) -> bool:
    """Whether the bodies of a higher-order operator hold a matrix product."""
    attributes = (each for each in node.all_input_nodes if each.op == "get_attr")
    bodies = (getattr(node.graph.owning_module, str(each.target), None) for each in attributes)
    calls = [each for body in bodies if isinstance(body, fx.GraphModule) for each in body.graph.nodes]
    return any(_LAYERS.match(getattr(each.target, "__name__", "")) or _holds_layers(each) for each in calls)


def _is_beyond_half(number: float) -> bool:
    return isinstance(number, float) and LARGEST["float16"] < abs(number) < math.inf


def _only_first_is_read(node: Node, call: AtenNode) -> bool:
    """A norm's statistics have a type of their own."""
    return "norm" not in call.operator or not any(value.host for value in node.outputs[1:])


def _tensors(call: AtenNode) -> dict[Slot, Value]:
    """By name, or by name and position in a list."""
    found: dict[Slot, Value] = {}
    unread = TAKE_THEIR_TYPE.get(call.operator, "other" if call.operator == "aten::expand_as" else None)
    for name, given in call.arguments.items():
        items = enumerate(given) if isinstance(given, list | tuple) else ()
        found |= {(name, index): item for index, item in items if isinstance(item, Value)}
        if isinstance(given, Value) and name != unread:
            found[name] = given
    return found


def _law(call: AtenNode) -> Law | None:
    """None if it is not known to take a narrow type."""
    if stated := _LAWS.get(call.operator):
        return stated(call) if callable(stated) else stated
    is_pointwise = call.operator.startswith("aten::") and torch.Tag.pointwise in call.node.target.tags  # type: ignore[union-attr]
    return (
        Law() if is_pointwise and call.y.dtype in (WIDE, "bool") and "special" not in call.operator else None
    )


def _views_among_results(graph: fx.Graph) -> set[fx.Node]:
    """Results that share their memory have to go on doing so, which a cast of each would end."""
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


def _move(call: AtenNode) -> Law | None:
    """Not a view of the same bits as another type."""
    return laws.tied(Role.MOVE, "self") if call.x.dtype == call.y.dtype else None


def _cast(call: AtenNode) -> Law | None:
    if isinstance(call["other"], Value) and call.operator == "aten::to":
        return None
    return laws.tied(Role.MOVE, "self") if call.y.dtype == WIDE else Law()


def _concat(call: AtenNode) -> Law:
    return laws.tied(Role.MOVE, *(("tensors", index) for index in range(len(call["tensors"]))))


def _matmul(call: AtenNode) -> Law:
    """Rotary embeddings multiply positions by frequencies as a column times a row, which is no layer."""
    role = Role.OTHER if (call.x.shape or ())[-1:] == (1,) else Role.MATMUL
    return laws.product(role, "self", "other", "mat2", "vec", "tensor")


def _einsum(call: AtenNode) -> Law:
    return laws.einsum(call["equation"], *(("tensors", index) for index in range(len(call["tensors"]))))


def _power(call: AtenNode) -> Law:
    exponent = call["exponent"]
    return laws.power("self", exponent if isinstance(exponent, int | float) else None)


def _vector_norm(call: AtenNode) -> Law | None:
    order = call["ord"] if "ord" in call.arguments else call["p"]
    is_of_vectors = call.operator != "aten::linalg_norm" or len(call["dim"] or call.x.dims) == 1
    return laws.tied(Role.REDUCTION, "self") if order in (None, 1, 2, math.inf) and is_of_vectors else None


def _batch_norm(call: AtenNode) -> Law:
    if call["training"] or call["use_input_stats"]:
        return Law(Role.NORM) if call["running_mean"] else laws.norm(("input",), "weight", "bias")
    return laws.batch_norm("input", "running_mean", "running_var", "weight", "bias")


def _scatter(call: AtenNode) -> Law | None:
    return None if call["reduce"] else laws.tied(Role.OTHER, "self", "src", "source", "value", "values")


def _each(names: str, law: Stated) -> dict[str, Stated]:
    return {f"aten::{name}": law for name in names.split()}


def _each_rank(names: str, law: Stated) -> dict[str, Stated]:
    return {name.format(rank): law for name in _each(names, law) for rank in (1, 2, 3)}


_LAWS: dict[str, Stated] = {
    **_each(
        """reshape view _unsafe_view flatten unflatten squeeze unsqueeze contiguous clone alias detach expand
        expand_as broadcast_to permute transpose swapaxes swapdims mT t numpy_T movedim moveaxis slice narrow
        select split split_with_sizes chunk unsafe_split tensor_split unbind gather take_along_dim repeat tile
        repeat_interleave roll flip tril triu diagonal pixel_shuffle pixel_unshuffle channel_shuffle unfold
        im2col lift_fresh_copy""",
        _move,
    ),
    **_each(
        "index index_select", lambda call: laws.tied(Role.LOOKUP if call.x.is_constant else Role.MOVE, "self")
    ),
    **_each("to _to_copy type_as", _cast),
    **_each("cat concat concatenate stack", _concat),
    **_each("where", laws.tied(Role.MOVE, "self", "other")),
    **_each("masked_fill pad constant_pad_nd", laws.tied(Role.MOVE, "self", "value")),
    **_each_rank("reflection_pad{}d replication_pad{}d", _move),
    **_each(
        """copy slice_scatter select_scatter index_put index_copy index_add masked_scatter scatter
        scatter_add""",
        _scatter,
    ),
    **_each("embedding", laws.tied(Role.LOOKUP, "weight")),
    **_each("add sub subtract rsub", laws.tied(Role.SUM, "self", "other")),
    **_each("maximum clamp clip clamp_min", laws.tied(Role.FLOOR, "self", "other", "min", "max")),
    **_each("minimum clamp_max max min", laws.tied(Role.OTHER, "self", "other", "max")),
    **_each("neg abs relu leaky_relu prelu _prelu_kernel cumsum topk sort", laws.tied(Role.OTHER, "self")),
    **_each_rank(
        """avg_pool{}d adaptive_avg_pool{}d _adaptive_avg_pool{}d max_pool{}d max_pool{}d_with_indices
        adaptive_max_pool{}d upsample_nearest{}d _upsample_nearest_exact{}d upsample_linear1d
        upsample_bilinear2d upsample_bicubic2d upsample_trilinear3d""",
        lambda call: laws.tied(Role.OTHER, next(iter(call.arguments))),
    ),
    **_each("mean sum amax amin std std_mean", laws.tied(Role.REDUCTION, "self")),
    **_each("var", laws.power("self", 2, Role.REDUCTION)),
    **_each("var_mean", Law(Role.REDUCTION, (Factor(("self",), 2),), passed=(1,))),
    **_each("linalg_vector_norm linalg_norm norm", _vector_norm),
    **_each("mul multiply", laws.product(Role.OTHER, "self", "other")),
    **_each("outer", laws.product(Role.OTHER, "self", "vec2")),
    **_each(
        "div divide true_divide",
        lambda call: Law() if call["rounding_mode"] else laws.quotient("self", "other"),
    ),
    **_each("addcmul", laws.product(Role.OTHER, "tensor1", "tensor2", addends=("self",))),
    **_each("pow", _power),
    **_each("square", laws.power("self", 2)),
    **_each("sqrt", laws.power("self", 0.5)),
    **_each("rsqrt", laws.power("self", -0.5)),
    **_each("reciprocal", laws.power("self", -1)),
    **_each("eq ne lt le gt ge", laws.comparison("self", "other")),
    **_each("argmax argmin argsort sign isnan isinf isfinite", laws.comparison("self")),
    **_each(
        "linear conv1d conv2d conv3d conv_transpose1d conv_transpose2d conv_transpose3d convolution",
        laws.product(Role.MATMUL, "input", "weight", addends=("bias",)),
    ),
    **_each("matmul mm bmm mv dot", _matmul),
    **_each(
        "addmm baddbmm", laws.product(Role.MATMUL, "mat1", "mat2", "batch1", "batch2", addends=("self",))
    ),
    **_each("tensordot", laws.product(Role.MATMUL, "self", "other")),
    **_each("einsum", _einsum),
    **_each("scaled_dot_product_attention", Law(Role.MATMUL, (Factor(("value",)),), logits=("attn_mask",))),
    **_each("lstm gru rnn_tanh rnn_relu lstm_cell gru_cell bilinear", Law(Role.MATMUL)),
    **_each("softmax _softmax _safe_softmax", Law(logits=("self",))),
    **_each(
        """gelu silu glu elu selu celu mish softplus hardtanh relu6 hardswish hardsigmoid log_sigmoid
        log_softmax _log_softmax logsumexp""",
        Law(),
    ),
    **_each(
        "layer_norm native_layer_norm rms_norm _fused_rms_norm group_norm native_group_norm",
        laws.norm(("input",), "weight", "bias"),
    ),
    **_each("batch_norm native_batch_norm _native_batch_norm_legit_no_training instance_norm", _batch_norm),
}
