"""The ATen operators that no fold crosses, as far as rescaling and conversion have to know them."""

import re

import numpy as np
from torch import fx

from normfuse.frontends.lifted import Lifted, data_first, each_of, einsum
from normfuse.frontends.torch.read_node import AtenNode
from normfuse.frontends.torch.read_ops import Lifting, call_inputs
from normfuse.passes.ir import ops
from normfuse.passes.ir.graph import Value, constant
from normfuse.passes.remarks import Reason

_LAYERS = re.compile(r"linear|conv|matmul|\w*mm\b|einsum|scaled_dot")


def holds_layers(node: fx.Node) -> bool:
    """Whether the bodies of a higher-order operator hold a matrix product."""
    attributes = (each for each in node.all_input_nodes if each.op == "get_attr")
    bodies = (getattr(node.graph.owning_module, str(each.target), None) for each in attributes)
    calls = [each for body in bodies if isinstance(body, fx.GraphModule) for each in body.graph.nodes]
    return any(_LAYERS.match(getattr(each.target, "__name__", "")) or holds_layers(each) for each in calls)


def _arguments(call: AtenNode, names: str) -> list[Value]:
    """The tensors among these arguments. Beside a float tensor, a number is a constant of its type."""
    given = [(name, call[name]) for name in names.split()]
    items = [(name, item) for name, x in given for item in (x if isinstance(x, list | tuple) else [x])]
    tensors = [item for _, item in items if isinstance(item, Value)]
    dtype = next((value.dtype for value in tensors if value.is_float), None)
    numbers = [(name, item) for name, item in items if dtype and isinstance(item, int | float)]
    return [*tensors, *(constant(name, np.array(float(number)), dtype) for name, number in numbers)]


def _of(kind: type[ops.OverData], names: str = "self input") -> Lifting:
    """A lifting to `kind` whose data operands are the arguments in `names` that the operator has."""

    def lift(call: AtenNode) -> Lifted:
        data = _arguments(call, names)
        return data_first(kind(data=len(data)), data, call_inputs(call))

    return lift


def _scatter(call: AtenNode) -> ops.Op | Lifted | None:
    kind = ops.Accumulate if call["accumulate"] or "add" in call.operator else ops.Select
    return None if call["reduce"] else _of(kind, "self src source value values")(call)


def _product(factors: str, addend: str = "") -> Lifting:
    def lift(call: AtenNode) -> Lifted:
        data = _arguments(call, factors)
        is_outer = call.operator == "aten::outer" or (not addend and call.x.dims[-1:] == (1,))
        is_plain = call.operator in ("aten::matmul", "aten::mm", "aten::bmm")
        op = ops.MatMul(factors=len(data), has_sums=not is_outer, is_plain=is_plain)
        return data_first(op, [*data, *_arguments(call, addend)], call_inputs(call))

    return lift


def _einsum(call: AtenNode) -> Lifted:
    return data_first(einsum(call["equation"], len(call["tensors"])), call["tensors"], call_inputs(call))


def _attention(call: AtenNode) -> Lifted:
    data = [call[name] for name in ("query", "key", "value", "attn_mask")]
    return data_first(ops.Attention(), data, call_inputs(call))


def _same_type(call: AtenNode) -> ops.Op | None:
    return ops.Select() if call.x.dtype == call.y.dtype else None


_BY_NAME: dict[str, Lifting] = {
    **each_of(
        """squeeze movedim moveaxis tensor_split gather take_along_dim repeat tile repeat_interleave roll flip
        tril triu diagonal channel_shuffle unfold im2col to _to_copy""",
        _same_type,
    ),
    **each_of("embedding", lambda _: ops.Gather(axis=0)),
    **each_of("index index_select", lambda _: ops.Gather()),
    **each_of("cat concat concatenate", _of(ops.Select, "tensors")),
    **each_of("where", _of(ops.Select, "self other")),
    **each_of("masked_fill pad constant_pad_nd", _of(ops.Select, "self value")),
    **each_of(
        "copy slice_scatter select_scatter index_put index_copy index_add masked_scatter scatter scatter_add",
        _scatter,
    ),
    **each_of(
        "maximum minimum max min clamp clip clamp_min clamp_max", _of(ops.Homogeneous, "self other min max")
    ),
    **each_of(
        "topk sort amin avg_pool{}d max_pool{}d_with_indices adaptive_max_pool{}d", _of(ops.Homogeneous)
    ),
    **each_of("grid_sampler grid_sampler_{}d", _of(ops.Interpolate)),
    **each_of("cos tan", lambda _: ops.Periodic()),
    **each_of("floor ceil round trunc frac fmod remainder floor_divide", lambda _: ops.Round()),
    **each_of("cumsum", _of(ops.Accumulate)),
    **each_of("eq ne lt le gt ge", _of(ops.Compare, "self other")),
    **each_of("argmax argmin argsort sign isnan isinf isfinite", _of(ops.Compare)),
    **each_of(
        "matmul mm bmm _grouped_mm mv dot outer tensordot", _product("self other mat2 vec vec2 tensor")
    ),
    **each_of("addmm baddbmm", _product("mat1 mat2 batch1 batch2", addend="self")),
    **each_of("linear conv{}d conv_transpose{}d convolution", _product("input weight", addend="bias")),
    **each_of("einsum", _einsum),
    **each_of("softmax _softmax _safe_softmax", lambda _: ops.Softmax(Reason.NONLINEAR)),
    **each_of("scaled_dot_product_attention", _attention),
    **each_of("lstm gru rnn_tanh rnn_relu lstm_cell gru_cell bilinear", lambda _: ops.OtherLayer()),
    **each_of("full_like empty_like new_empty", lambda _: ops.ShapeOf()),
}
OPAQUE = {f"aten::{name}": lifting for name, lifting in _BY_NAME.items()}
