"""Scaled dot-product attention, which is two contractions around a softmax, and its gradient."""

import math
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from llgrad.ir.dtype import BOOL, DType, is_float
from llgrad.ir.index import Index, high, nonnegative
from llgrad.ir.ops import Op, Shape
from llgrad.ir.shape import broadcast, numel
from llgrad.ir.uop import GRAD, TRUE, UOp, both
from llgrad.lower.backend import AttentionShape, Backend
from llgrad.lower.composite import Composite, Labels, keeps_kernel, operands_of, results_of
from llgrad.lower.fusion.chaining import MAX_WIDTH
from llgrad.lower.kernel import fold
from llgrad.ops.axes import static
from llgrad.ops.contraction import contract, matmul
from llgrad.ops.elementwise import widen
from llgrad.ops.linalg import transposed
from llgrad.ops.movement import coordinate, expand, reshape, squeeze, unsqueeze
from llgrad.ops.random import Dropout, is_huge
from llgrad.ops.reductions import reduce, softmax, total
from llgrad.ops.wrappers import contiguous, detach


def attend(
    query: UOp,
    key: UOp,
    value: UOp,
    mask: UOp | None,
    scale: float | None,
    causal: bool,
    grouped: bool,
    backend: Backend,
    dropout: tuple[UOp, float] | None = None,
) -> UOp:
    """Attention on operands of shape (..., heads, positions, features).

    With `grouped`, each head of `key` and `value` serves a run of the query's heads. `dropout` is
    a generator's state, and the probability of dropping a weight.
    """
    shape, dtype = _scores_shape(query, key, value, grouped), query.dtype
    masks = [] if mask is None else [_fitted_mask(mask, shape)]
    if grouped:
        query, *masks = (_split_heads(x, key) for x in (query, *masks))
        key, value = (unsqueeze(x, len(x.shape) - 2) for x in (key, value))
    if scale is None:
        scale = 1 / math.sqrt(static(query.shape[-1]) or 1)
    given = [query, key, value]
    query, key, value = map(widen, given)
    masks = [x if x.dtype == BOOL else x.cast(query.dtype) for x in masks]
    operands = [query, key, value, query.like(scale), *masks]
    weights = (*broadcast(query.shape[:-2], key.shape[:-2]), *shape[-2:])
    if dropout:
        operands += Dropout.of(*dropout, masks[0].shape if masks else weights, query.dtype)
    attention = ScaledAttention(causal, bool(masks), bool(dropout), is_huge(shape))
    has_gradient = (query.flags | key.flags | value.flags | (masks[0].flags if masks else 0)) & GRAD
    used, is_alike = [1] if has_gradient else [0], all(x.dtype == dtype for x in given)
    if is_alike and keeps_kernel(attention, [*given, *operands[3:]], used, backend):
        operands[:3] = given  # halves stay as they are, if the backend's kernels round to them
    if not has_gradient:
        result = attention.result(operands, 0)
    elif not (masks and masks[0].flags & GRAD) and keeps_kernel(attention, operands, [1], backend):
        result = attention(*operands)[0]
    else:  # the gradient needs the weights in memory, so they may as well be kept for it
        result = attention.expand(operands, 0)
    return reshape(result.cast(dtype), (*shape[:-1], value.shape[-1]))


class _NamedOperands(NamedTuple):
    query: UOp
    key: UOp
    value: UOp
    scale: UOp
    visible: UOp  # a mask of bools, or TRUE
    bias: UOp | None  # a mask of floats
    dropout: Dropout | None

    def scores(self, products: UOp) -> UOp:
        return products * self.scale if self.bias is None else products * self.scale + self.bias


@dataclass(frozen=True)
class ScaledAttention(Composite):
    """Attention as a composite, with three results.

    They are the weighted sums, each row's maximum score, and the reciprocal of its sum of
    exponentials. The last two are the row's logsumexp in parts: as one number, the sum would be
    lost beside a mask of -1e30.

    Halves are computed in float32, and the weighted sums are rounded once.
    """

    causal: bool
    masked: bool  # a row in which everything is masked then gives zeros, and not NaN
    dropped: bool
    huge: bool  # whether dropout's positions need more than 32 bits

    @cached_property
    def labels(self) -> Labels:
        others = ("rk",) * self.masked + ("rk", "", "", "", "") * self.dropped
        return Labels(("rd", "kd", "kc", "", *others), ("rc", "r", "r"))

    def dtype(self, operands: Sequence[UOp], result: int) -> DType:
        return (widen(operands[0]) if result else operands[0]).dtype

    def named(self, operands: Sequence[UOp]) -> _NamedOperands:
        query, key, value = map(widen, operands[:3])
        # A number that differs within the batch gets the axes of the scores.
        scale, *others = [
            reshape(x, (*x.shape, 1, 1)) if x.shape and not labels else x
            for x, labels in zip(operands[3:], self.labels.operands[3:])
        ]
        mask = others.pop(0) if self.masked else TRUE
        visible, bias = (mask, None) if mask.dtype == BOOL else (TRUE, mask)
        return _NamedOperands(
            query, key, value, scale, visible, bias, Dropout(*others) if others else None
        )

    def scores(self, x: _NamedOperands) -> tuple[UOp, UOp]:
        """Which scores are visible, and the scores, which are -inf elsewhere."""
        scores, visible = x.scores(_products(x.query, x.key)), x.visible
        if self.causal:
            rows, keys = (coordinate(scores.shape[-2:], axis) for axis in (0, 1))
            visible = both(visible, keys <= rows)
        return visible, _chosen(visible, scores, -math.inf)

    def statistics(self, scores: UOp) -> tuple[UOp, UOp]:
        row_max = reduce(detach(scores), Op.MAX, _last(scores))
        empty = row_max.eq(-math.inf)
        row_max = empty.where(0, row_max)
        powers = total((scores - row_max).apply(Op.EXP), _last(scores))
        return row_max, 1 / (empty.where(1, powers) if self.masked else powers)

    def weights(self, scores: UOp) -> UOp:
        if not self.masked:
            return softmax(scores, _last(scores))
        row_max, share = self.statistics(scores)
        return (scores - row_max).apply(Op.EXP) * share

    def dropped_out(self, x: _NamedOperands, weights: UOp) -> UOp:
        if x.dropout is None:
            return weights
        kept = x.dropout.is_kept(self.huge)
        return weights * (contiguous(kept) if kept.shape else kept).where(x.dropout.scale, 0)

    def expand(self, operands: Sequence[UOp], result: int) -> UOp:
        _, scores = self.scores(x := self.named(operands))
        if result:
            return squeeze(self.statistics(scores)[result - 1], _last(scores))
        return matmul(self.dropped_out(x, self.weights(scores)), x.value).cast(operands[0].dtype)

    def gradient(self, node: UOp, gradient: UOp) -> Sequence[UOp | None] | None:
        operands = operands_of(node)
        if node.arg.result or any(x.flags & GRAD for x in operands[3:]):
            return None
        saved, last = (results_of(node) or self(*operands))[1:], _last(node)
        mean_slope = squeeze(total(widen(detach(gradient)) * widen(detach(node)), last), last)
        return ScaledAttentionGradient(self)(*operands, gradient, *map(detach, saved), mean_slope)

    def has_kernel(self, operands: Sequence[UOp], used: Collection[int], backend: Backend) -> bool:
        if not self.dropped and not any(used):
            return False  # the expansion becomes one kernel too, with what follows it
        batch, extents = self.domain(operands)
        rows, keys, depth, width = (high(extents[label]) for label in "rkdc")
        shape = AttentionShape(operands[0].dtype, high(numel(batch)), rows, keys, depth, width)
        return max(shape.depth, shape.width) <= MAX_WIDTH and backend.trains_attention(shape)

    def at_point(self, x: _NamedOperands, axes: Mapping[str, Index]) -> tuple[UOp, UOp]:
        """At the kernel stage: whether a score is visible, and the score."""
        visible = both(x.visible, nonnegative(axes["r"] - axes["k"]) if self.causal else TRUE)
        return visible, x.scores(fold(Op.ADD, x.query * x.key, [axes["d"]]))

    def kernel(self, operands: Sequence[UOp], axes: Mapping[str, Index]) -> Sequence[UOp]:
        visible, score = self.at_point(x := self.named(operands), axes)
        sources = (_chosen(visible, score, -math.inf), x.value)
        factors = [x.dropout.is_kept(self.huge).where(x.dropout.scale, 0)] if x.dropout else []
        term = UOp(Op.SOFTMAX, score.dtype, (*sources, *factors), self.masked)
        sums = fold(Op.SOFTMAX, term, [axes["k"]])
        statistics = [UOp(Op.RESULT, sums.dtype, (sums,), at) for at in (1, 2)]
        return sums.cast(operands[0].dtype), *statistics


@dataclass(frozen=True)
class ScaledAttentionGradient(Composite):
    """The gradients of the query, the key and the value.

    After attention's operands come its result's gradient, its two statistics, and each row's sum
    of the result times its gradient. The last three only save work, so the expansion ignores them,
    and its own gradient is the second derivative.
    """

    attention: ScaledAttention

    @cached_property
    def labels(self) -> Labels:
        return Labels((*self.attention.labels.operands, "rc", "r", "r", "r"), ("rd", "kd", "kc"))

    def expand(self, operands: Sequence[UOp], result: int) -> UOp:
        attention, incoming, dtype = self.attention, widen(operands[-4]), operands[0].dtype
        visible, scores = attention.scores(x := attention.named(operands[:-4]))
        weights = attention.weights(scores)
        if result == 2:
            return matmul(transposed(attention.dropped_out(x, weights)), incoming).cast(dtype)
        slopes = attention.dropped_out(x, _products(incoming, x.value))
        slopes = weights * (slopes - total(slopes * weights, _last(slopes)))
        slopes = _chosen(visible, slopes, 0) * x.scale
        sums = matmul(transposed(slopes), x.query) if result else matmul(slopes, x.key)
        return sums.cast(dtype)

    def has_kernel(self, operands: Sequence[UOp], used: Collection[int], backend: Backend) -> bool:
        return self.attention.has_kernel(operands[:-4], [1], backend)

    def kernel(self, operands: Sequence[UOp], axes: Mapping[str, Index]) -> Sequence[UOp]:
        x = self.attention.named(operands[:-4])
        incoming, row_max, share, mean_slope = map(widen, operands[-4:])
        visible, score = self.attention.at_point(x, axes)
        weight = (score - row_max).apply(Op.EXP) * share
        slope = self.attention.dropped_out(x, fold(Op.ADD, incoming * x.value, [axes["c"]]))
        slope = _chosen(visible, weight * (slope - mean_slope) * x.scale, 0)
        weight = _chosen(visible, self.attention.dropped_out(x, weight), 0)
        sums = ((slope * x.key, "k"), (slope * x.query, "r"), (weight * incoming, "r"))
        return [fold(Op.ADD, term, [axes[label]]).cast(operands[0].dtype) for term, label in sums]


def _products(rows: UOp, columns: UOp) -> UOp:
    """rows @ columns.T"""
    last = max(len(rows.shape), len(columns.shape))
    rows, columns = unsqueeze(rows, len(rows.shape) - 1), unsqueeze(columns, len(columns.shape) - 2)
    return contract(rows, columns, (last,))


def _last(x: UOp) -> tuple[int]:
    return (len(x.shape) - 1,)


def _chosen(visible: UOp, x: UOp, otherwise: float) -> UOp:
    return x if visible is TRUE else visible.where(x, otherwise)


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
