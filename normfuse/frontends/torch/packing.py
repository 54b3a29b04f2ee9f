"""Convolution weights in oneDNN's own blocked layout, into which torch otherwise copies them in every call.

A packed weight cannot be read, saved or exported. So the writer only marks a convolution, and its weight is
packed when the graph becomes a function.
"""

from collections.abc import Callable, Hashable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, fx

from normfuse import torch_internals
from normfuse.frontends.torch.functional import arguments

Share = Callable[[Tensor, Hashable, Callable[[], Tensor]], Tensor]
"""A cache that gives one result for tensors with equal values and keys, and makes it on a miss."""

_INPUT_SIZE = "normfuse.packed_for"


def mark(conv: fx.Node, shape: Sequence[Any]) -> None:
    """Mark a convolution's float32 weight to be packed for an input of this shape. Other sizes still work."""
    sizes = [size if isinstance(size, int) else size.node.hint for size in shape]
    # Torch takes a quicker way than oneDNN's for a single position.
    if conv.target is torch.ops.aten.conv2d.default and all(sizes) and sizes[2:] != [1, 1]:
        conv.meta[_INPUT_SIZE] = sizes


def pack_weights(graph: fx.Graph, held: dict[fx.Node, Any], share: Share) -> None:
    """Gives each marked convolution a packed weight. `held` has the values of the graph's first inputs."""
    if not (torch.backends.mkldnn.is_available() and torch.backends.mkldnn.enabled):
        return
    for conv in [node for node in graph.nodes if _INPUT_SIZE in node.meta]:
        named = arguments(conv)
        if (weight := named["weight"]) not in held or len(weight.users) > 1 or not held[weight].is_cpu:
            continue
        sizes = (tuple([*named[name]] * 2)[:2] for name in ("padding", "stride", "dilation"))
        settings, dense = (*sizes, named["groups"]), held[weight]
        held[weight] = share(
            dense,
            settings,
            partial(torch_internals.pack_conv_weight, dense, *settings, conv.meta[_INPUT_SIZE]),
        )
        conv.target = torch_internals.conv_with_packed_weight
        conv.args, conv.kwargs = (named["input"], weight, named["bias"], *settings, "none", [], ""), {}
