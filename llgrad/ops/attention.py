"""Scaled dot-product attention: two contractions around a softmax."""

import math
from collections.abc import Callable

from llgrad.ir.dtype import BOOL, is_float
from llgrad.ir.ops import Op, Shape
from llgrad.ir.shape import broadcast
from llgrad.ir.uop import UOp
from llgrad.ops.axes import static
from llgrad.ops.contraction import contract, matmul
from llgrad.ops.elementwise import widen
from llgrad.ops.movement import coordinate, expand, reshape, unsqueeze
from llgrad.ops.reductions import reduce, softmax, total
from llgrad.ops.wrappers import detach


def attend(
    query: UOp,
    key: UOp,
    value: UOp,
    mask: UOp | None,
    scale: float | None,
    causal: bool,
    grouped: bool,
    drop: Callable[[UOp], UOp],
) -> UOp:
    """Operands are (..., heads, positions, features). `drop` is applied to the weights.

    With `grouped`, each head of `key` and `value` serves a run of the query's heads.
    """
    shape = _scores_shape(query, key, value, grouped)
    if mask is not None:
        mask = _fitted_mask(mask, shape)
    if grouped:
        query = _split_heads(query, key)
        mask = None if mask is None else _split_heads(mask, key)
        key, value = (unsqueeze(x, len(x.shape) - 2) for x in (key, value))
    if scale is None:
        scale = 1 / math.sqrt(static(query.shape[-1]) or 1)
    last = max(len(query.shape), len(key.shape)) - 1
    rows, columns = unsqueeze(query, len(query.shape) - 1), unsqueeze(key, len(key.shape) - 2)
    scores = contract(rows, columns, (last + 1,)) * scale
    if mask is not None:
        is_bool = mask.dtype == BOOL
        scores = mask.where(scores, -math.inf) if is_bool else scores + mask.cast(scores.dtype)
    if causal:
        scores = (coordinate(shape[-2:], 1) <= coordinate(shape[-2:], 0)).where(scores, -math.inf)
    axes = (len(scores.shape) - 1,)
    weights = softmax(scores, axes) if mask is None else _softmax_or_zeros(scores, axes)
    result = matmul(drop(weights), widen(value)).cast(query.dtype)
    return reshape(result, (*shape[:-1], value.shape[-1]))


def _scores_shape(query: UOp, key: UOp, value: UOp, grouped: bool) -> Shape:
    q, k, v = query.shape, key.shape, value.shape
    problem = f"query {q}, key {k} and value {v} don't fit"
    if min(map(len, (q, k, v))) < 2 + grouped or q[-1] != k[-1] or k[-2] != v[-2]:
        raise ValueError(problem)
    if grouped:
        if k[-3] != v[-3] or k[-3] == 0 or q[-3] % k[-3] != 0:
            raise ValueError(f"{problem}: the heads of key and value must divide the query's")
        k, v = ((*shape[:-3], 1, *shape[-2:]) for shape in (k, v))
    try:
        return (*broadcast(broadcast(q[:-2], k[:-2]), v[:-2]), q[-2], k[-2])
    except ValueError:
        hint = "" if grouped else ": to share heads, pass enable_gqa=True"
        raise ValueError(problem + hint) from None


def _fitted_mask(mask: UOp, shape: Shape) -> UOp:
    if mask.dtype != BOOL and not is_float(mask.dtype):
        raise TypeError(f"a mask holds bools to select by, or floats to add, not {mask.dtype}")
    try:
        return expand(mask, shape)
    except ValueError:
        raise ValueError(f"a mask of shape {mask.shape} doesn't fit scores {shape}") from None


def _split_heads(x: UOp, key: UOp) -> UOp:
    groups = key.shape[-3]
    return reshape(x, (*x.shape[:-3], groups, x.shape[-3] // groups, *x.shape[-2:]))


def _softmax_or_zeros(scores: UOp, axes: tuple[int]) -> UOp:
    """A row in which everything is masked gives zeros, where softmax would give NaN."""
    peak = reduce(detach(scores), Op.MAX, axes)
    empty = peak.eq(-math.inf)
    weights = (scores - empty.where(0, peak)).apply(Op.EXP)
    return weights * (1 / empty.where(1, total(weights, axes)))
