"""ATen calls as the Python bindings that eager models use, which cost less than `torch.ops`."""

import operator
import sys
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import fx, nn

from normfuse import torch_internals
from normfuse.frontends.torch.functional import arguments
from normfuse.frontends.torch.packing import Share, pack_weights
from normfuse.runtime.torch.convolution import conv_relu

aten = torch.ops.aten

# Each of these takes its operator's arguments in the operator's order, and picks the same overload.
_TORCH = """
    conv1d conv2d conv3d conv_transpose1d conv_transpose2d conv_transpose3d convolution embedding prelu
    batch_norm layer_norm group_norm instance_norm rms_norm native_layer_norm native_group_norm
    max_pool1d max_pool2d max_pool3d avg_pool1d adaptive_avg_pool1d
    cat stack where einsum rsub zeros ones full arange zeros_like ones_like full_like lstm gru
"""
_NN = """
    linear gelu gelu_ silu silu_ mish mish_ elu elu_ leaky_relu leaky_relu_ relu6 relu6_ hardtanh hardtanh_
    glu hardswish hardswish_ hardsigmoid hardsigmoid_ softplus pad scaled_dot_product_attention
    avg_pool2d avg_pool3d adaptive_avg_pool2d upsample_nearest2d upsample_bilinear2d
"""
_METHODS = """
    add add_ sub sub_ mul mul_ div div_ neg pow sqrt rsqrt exp log abs sin cos erf square reciprocal
    relu relu_ sigmoid sigmoid_ tanh tanh_ clamp clamp_ clamp_min softmax log_softmax masked_fill masked_fill_
    eq ne lt le gt ge matmul mm bmm addmm baddbmm mean sum cumsum gather index_select roll repeat
    reshape flatten squeeze unsqueeze transpose permute t expand expand_as select narrow unbind chunk
    split_with_sizes contiguous clone detach type_as copy_
"""
_METHOD_NAMES = {name: name for name in _METHODS.split()} | {"sym_size": "size"}


def executable(module: fx.GraphModule, share: Share = lambda _, __, make: make()) -> Callable[..., Any]:
    """Turn a graph into a function with its weights bound, saving a microsecond of `__getattr__` for each."""
    graph, attributes = fx.Graph(), module.graph.find_nodes(op="get_attr")
    copies = {node: graph.placeholder(f"_held_{node.name}") for node in attributes}
    held = {copies[node]: operator.attrgetter(str(node.target))(module) for node in attributes}
    graph.output(graph.graph_copy(module.graph, copies))
    for node in graph.find_nodes(op="call_function", target=torch.ops.aten.clone.default):
        # Hook-based weight norm stores its result in the layer on every call. That copy can wait for a write.
        if node.args[0] in held and len(node.args) == 1 and not node.kwargs and _is_result(node):
            node.target = torch_internals.lazy_clone
    pack_weights(graph, held, share)
    use_bindings(graph)
    return partial(fx.GraphModule(nn.Module(), graph).forward, *held.values())


def _is_result(node: fx.Node) -> bool:
    return all(user.op == "output" or user.target is torch.ops.aten.contiguous.default for user in node.users)


def use_bindings(graph: fx.Graph) -> None:
    functions = {name: getattr(torch, name) for name in _TORCH.split()}
    functions |= {name: getattr(torch_internals.nn_bindings, name) for name in _NN.split()}
    for node in list(graph.nodes):
        op = node.target
        if op is torch.ops.normfuse.conv_relu.default:
            node.target = conv_relu
        if not isinstance(op, torch_internals.OpOverload) or op.namespace != "aten":
            continue
        if torch_internals.operator_name(op) in functions:
            node.target = functions[torch_internals.operator_name(op)]
        elif op is aten.slice.Tensor:
            node.target, node.args, node.kwargs = operator.getitem, (node.args[0], _index(node)), {}
        elif op is aten.to.dtype:
            _call_method(node, "to")
        elif (
            torch_internals.operator_name(op) in _METHOD_NAMES
            and str(torch_internals.schema(op).arguments[0].type) == "Tensor"
        ):
            _call_method(node, _METHOD_NAMES[torch_internals.operator_name(op)])


def _call_method(node: fx.Node, name: str) -> None:
    if isinstance(node.args[0], fx.Node):
        with node.graph.inserting_before(node):
            node.replace_all_uses_with(node.graph.call_method(name, node.args, node.kwargs))
        node.graph.erase_node(node)


def _index(node: fx.Node) -> tuple[object, ...]:
    named = arguments(node)
    axis, whole = named["dim"], slice(None)
    part = slice(named["start"], None if named["end"] == sys.maxsize else named["end"], named["step"])
    return (*[whole] * axis, part) if axis >= 0 else (..., part, *[whole] * (-1 - axis))
