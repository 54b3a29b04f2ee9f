"""Decompositions of torch's fused attention and encoder-layer operators, which cannot be rescaled inside.

A model that is converted to 16 bits is traced with these in their place. They take the same arguments.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

_PADDING = 1
"""The `mask_type` of a key padding mask, which has one row for each sequence."""


def _attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    width: int,
    heads: int,
    in_weight: Tensor,
    in_bias: Tensor,
    out_weight: Tensor,
    out_bias: Tensor,
    mask: Tensor | None,
    needs_weights: bool,
    averages: bool,
    mask_type: int | None,
) -> tuple[Tensor, Tensor | None]:
    projections = map(F.linear, (query, key, value), in_weight.chunk(3), in_bias.chunk(3))
    q, k, v = (each.unflatten(-1, (heads, -1)).transpose(1, 2) for each in projections)
    if mask is not None:  # The fused operator masks each position that is not zero.
        mask = (mask[:, None, None] if mask_type == _PADDING else mask) != 0
    if needs_weights:
        scores = (q * (width / heads) ** -0.5) @ k.mT
        weights = (scores if mask is None else scores.masked_fill(mask, -torch.inf)).softmax(-1)
        mixed, shown = weights @ v, weights.mean(1) if averages else weights
    else:
        mixed, shown = F.scaled_dot_product_attention(q, k, v, None if mask is None else ~mask), None
    return F.linear(mixed.transpose(1, 2).flatten(2), out_weight, out_bias), shown


def _encoder_layer(x: Tensor, width: int, heads: int, *arguments: Any) -> Tensor:
    in_weight, in_bias, out_weight, out_bias, uses_gelu, norms_first, eps = arguments[:7]
    projections = in_weight, in_bias, out_weight, out_bias
    first_norm, second_norm, up, down = (arguments[start : start + 2] for start in (7, 9, 11, 13))
    mask, mask_type = arguments[15:]

    def attend(x: Tensor) -> Tensor:
        return _attention(x, x, x, width, heads, *projections, mask, False, False, mask_type)[0]

    def feed_forward(x: Tensor) -> Tensor:
        return F.linear((F.gelu if uses_gelu else F.relu)(F.linear(x, *up)), *down)

    for block, (weight, bias) in ((attend, first_norm), (feed_forward, second_norm)):
        if norms_first:
            x = x + block(F.layer_norm(x, (width,), weight, bias, eps))
        else:
            x = F.layer_norm(x + block(x), (width,), weight, bias, eps)
    return x


DECOMPOSITIONS: dict[str, Callable[..., Any]] = {
    "_native_multi_head_attention": _attention,
    "_transformer_encoder_layer_fwd": _encoder_layer,
}
