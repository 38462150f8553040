"""The operations that AOTAutograd writes in terms of others, before the rules see a graph."""

import math
from collections.abc import Callable
from functools import cache
from typing import Any

import torch
from torch._decomp import get_decompositions
from torch.nn import functional

from llgrad.torch.rules import find_rule

# Beyond those that lead to the core operations, PyTorch's decompositions of these are used.
_FURTHER = """
    _batch_norm_no_update _batch_norm_with_update_functional adaptive_max_pool2d adaptive_max_pool3d
    batch_norm_backward dist grid_sampler_2d linalg_vector_norm narrow_copy native_batch_norm
    permute_copy unbind_copy upsample_bicubic2d upsample_bilinear2d upsample_linear1d
    upsample_nearest1d upsample_nearest2d upsample_nearest3d upsample_trilinear3d
"""
_MASKS_KEYS = 1  # the type of a mask of shape (batch, keys)


@cache
def decompositions() -> dict[Any, Callable[..., Any]]:
    aten = torch.ops.aten
    table = dict(torch.export.default_decompositions().items())
    table |= get_decompositions([getattr(aten, name) for name in _FURTHER.split()])
    table[aten._native_multi_head_attention.default] = _multi_head_attention
    table[aten._transformer_encoder_layer_fwd.default] = _encoder_layer
    return {target: function for target, function in table.items() if not find_rule(target)}


# For inference, `nn.MultiheadAttention` and `nn.TransformerEncoderLayer` are each one operation,
# which PyTorch has no decomposition of.


def _multi_head_attention(
    query: Any,
    key: Any,
    value: Any,
    width: int,
    heads: int,
    weight: Any,
    bias: Any,
    out_weight: Any,
    out_bias: Any,
    mask: Any = None,
    need_weights: bool = True,
    average_attn_weights: bool = True,
    mask_type: int | None = None,
) -> Any:
    """The decomposition of multi-head attention. A nonzero in the mask hides its key."""
    q, k, v = (
        functional.linear(*operands).unflatten(2, (heads, width // heads)).transpose(1, 2)
        for operands in zip((query, key, value), weight.chunk(3), bias.chunk(3))
    )
    if mask is not None:
        mask = (mask[:, None, None] if mask_type == _MASKS_KEYS else mask) != 0
    if need_weights:
        scores = q @ k.mT / math.sqrt(width // heads)
        weights = (scores if mask is None else scores.masked_fill(mask, -math.inf)).softmax(-1)
        sums, weights = weights @ v, weights.mean(1) if average_attn_weights else weights
    else:
        sums = functional.scaled_dot_product_attention(q, k, v, None if mask is None else ~mask)
        weights = query.new_empty(0)
    return functional.linear(sums.transpose(1, 2).flatten(2), out_weight, out_bias), weights


def _encoder_layer(x: Any, *args: Any, mask: Any = None, mask_type: int | None = None) -> Any:
    attending, (is_gelu, is_norm_first, epsilon) = args[:6], args[6:9]
    first_norm, second_norm, up, down = (args[at : at + 2] for at in range(9, 17, 2))
    mask, mask_type = [*args[17:], *[mask, mask_type][len(args[17:]) :]][:2]

    def attend(y: Any) -> Any:
        options = {"mask": mask, "need_weights": False, "mask_type": mask_type}
        return _multi_head_attention(y, y, y, *attending, **options)[0]

    def feed_forward(y: Any) -> Any:
        activation = functional.gelu if is_gelu else functional.relu
        return functional.linear(activation(functional.linear(y, *up)), *down)

    for layer, parameters in (attend, first_norm), (feed_forward, second_norm):
        if is_norm_first:
            x = x + layer(functional.layer_norm(x, x.shape[-1:], *parameters, epsilon))
        else:
            x = functional.layer_norm(x + layer(x), x.shape[-1:], *parameters, epsilon)
    return x
