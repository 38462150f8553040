"""Rules for attention and its gradient, on (batch, heads, positions, features).

Each head of the keys may serve several of the queries', so all operands get an axis for those.
"""

import math
from typing import Any

from llgrad.ir.dtype import BOOL, UINT64
from llgrad.ir.ops import Op
from llgrad.ir.uop import UOp
from llgrad.ops.attention import ScaledAttention, ScaledAttentionGradient
from llgrad.ops.axes import static
from llgrad.ops.creation import full
from llgrad.ops.elementwise import widen
from llgrad.ops.movement import expand, reshape, squeeze
from llgrad.ops.random import Dropout, is_huge
from llgrad.ops.reductions import sum_to, total
from llgrad.torch.rules.table import rule


def _grouped(x: UOp, key: UOp) -> UOp:
    (batch, heads, *rest), groups = x.shape, key.shape[1]
    return reshape(widen(x), (batch, groups, heads // groups, *rest))


def _composite(q: UOp, k: UOp, v: UOp, *settings: Any) -> tuple[ScaledAttention, list[UOp]]:
    """The operation, and its operands."""
    dropout, is_causal, mask, scale, *state = settings
    if k.shape != v.shape or (q.shape[0], q.shape[3]) != (k.shape[0], k.shape[3]):
        raise ValueError(f"query {q.shape}, key {k.shape} and value {v.shape} don't fit")
    operands = [_grouped(x, k) for x in (q, k, v)]
    dtype, weights = operands[0].dtype, (*operands[0].shape[:4], k.shape[2])
    operands.append(operands[0].like(1 / math.sqrt(static(q.shape[3])) if scale is None else scale))
    if mask is not None:
        mask = mask if mask.dtype == BOOL else mask.cast(dtype)
        operands.append(_grouped(expand(mask, (*q.shape[:3], k.shape[2])), k))
    if dropout:
        (given,) = state
        operands += Dropout.of(given.cast(UINT64), dropout, weights, dtype)
    return ScaledAttention(is_causal, mask is not None, bool(dropout), is_huge(weights)), operands


@rule("llgrad.attention")
def attention(op: Any, q: UOp, *rest: Any) -> list[UOp]:
    """The weighted sums, each row's maximum score, and 1 / its sum of exponentials."""
    composite, operands = _composite(q, *rest)
    shapes = q.shape, q.shape[:3], q.shape[:3]
    return [reshape(composite.result(operands, at), shape) for at, shape in enumerate(shapes)]


@rule("llgrad.attention_backward")
def attention_gradient(op: Any, g: UOp, q: UOp, k: UOp, v: UOp, *rest: Any) -> list[UOp]:
    composite, operands = _composite(q, k, v, *rest[3:])
    g, sums, row_max, share = (_grouped(x, k) for x in (g, *rest[:3]))
    mean_slope = squeeze(total(g * sums, (4,)), (4,))
    found = ScaledAttentionGradient(composite)(*operands, g, row_max, share, mean_slope)
    return [reshape(sum_to(y, x.shape), z.shape) for y, x, z in zip(found, operands, (q, k, v))]


# PyTorch's own operation keeps each row's two statistics as one logsumexp.


@rule("_scaled_dot_product_flash_attention_for_cpu")
def _flash(op: Any, *args: Any) -> list[UOp]:
    sums, row_max, share = attention(op, *args)
    return [sums, row_max - share.apply(Op.LOG)]


@rule("_scaled_dot_product_flash_attention_for_cpu_backward")
def _flash_gradient(op: Any, *args: Any) -> list[UOp]:
    logsumexp = args[5]
    return attention_gradient(op, *args[:6], full(logsumexp.shape, 1, logsumexp.dtype), *args[6:])
