"""Rules for reductions, scans, sorting and products."""

import math
from collections.abc import Sequence
from functools import partial
from typing import Any

from llgrad.ir.dtype import BOOL, FLOAT64, INT64
from llgrad.ir.index import high
from llgrad.ir.ops import ELEMENTWISE, Op, Size
from llgrad.ir.uop import UOp
from llgrad.lower.fusion.queries import owner
from llgrad.ops import reductions, sorting
from llgrad.ops.axes import Axes, resolve_axes, static
from llgrad.ops.contraction import matmul
from llgrad.ops.elementwise import power, widen
from llgrad.ops.indexing import gather
from llgrad.ops.movement import iota, permute, unsqueeze
from llgrad.ops.reductions import reduce, total
from llgrad.ops.wrappers import contiguous
from llgrad.torch.rules.pointwise import convert, scaled
from llgrad.torch.rules.shapes import axis_of
from llgrad.torch.rules.table import Operation, rule

MANY_USES = 64  # of each element of a factor, beside which storing it costs little

Dims = int | Sequence[int] | None


def _axes(x: UOp, dims: Dims) -> Axes:
    """The axes that `dims` names. An empty list means all of them."""
    return resolve_axes(None if isinstance(dims, Sequence) and not dims else dims, len(x.shape))


def _combine(how: Op, op: Operation, x: UOp, dims: Dims = None, *_: Any) -> UOp:
    return reduce(convert(op, x), how, _axes(x, dims))


def _truth(how: Op, op: Operation, x: UOp, dims: Dims = None, *_: Any) -> UOp:
    return reduce(x.cast(BOOL), how, resolve_axes(dims, len(x.shape)))


def _position(how: Op, op: Operation, x: UOp, dim: int | None, *_: Any) -> UOp:
    return reductions.arg_extreme(x, how, _axes(x, dim))


def _extreme(how: Op, op: Operation, x: UOp, dim: int, *_: Any) -> list[UOp]:
    return [_combine(how, op, x, dim), _position(how, op, x, dim)]


def _scan(how: Op, op: Operation, x: UOp, dim: int, *_: Any) -> UOp:
    return reductions.scan(convert(op, x), how, axis_of(x, dim))


rule("sum.dim_IntList")(partial(_combine, Op.ADD))
rule("prod.dim_int")(partial(_combine, Op.MUL))
rule("sum")(lambda op, x, dtype: _combine(Op.ADD, op, x))
rule("prod")(lambda op, x, dtype: _combine(Op.MUL, op, x))
rule("any any.dim any.dims")(partial(_truth, Op.MAX))
rule("all all.dim all.dims")(partial(_truth, Op.MIN))
rule("cumsum")(partial(_scan, Op.ADD))
rule("cumprod")(partial(_scan, Op.MUL))
for _name, _how in ("max", Op.MAX), ("min", Op.MIN):
    rule(f"{_name}.default a{_name}")(partial(_combine, _how))
    rule(f"arg{_name}")(partial(_position, _how))
    rule(f"{_name}.dim")(partial(_extreme, _how))


@rule("mean.dim")
def _mean(op: Operation, x: UOp, dims: Dims, *_: Any) -> UOp:
    return reductions.mean(x.cast(op.working), _axes(x, dims))


@rule("var.correction")
def _variance(op: Operation, x: UOp, dims: Dims, correction: float | None, *_: Any) -> UOp:
    return reductions.variance(x, _axes(x, dims), 1 if correction is None else correction)


rule("mean")(lambda op, x, dtype: _mean(op, x, None))
rule("var_mean.correction")(lambda op, *args: [_variance(op, *args), _mean(op, *args)])
rule("_softmax")(lambda op, x, dim, _: reductions.softmax(widen(x), _axes(x, dim)))
rule("_log_softmax")(lambda op, x, dim, _: reductions.log_softmax(widen(x), _axes(x, dim)))


@rule("_safe_softmax")
def _safe_softmax(op: Operation, x: UOp, dim: int, dtype: Any) -> UOp:
    """A softmax in which a row that is all -inf gives zeros."""
    x, axes = widen(x.cast(op.dtype)), _axes(x, dim)
    row_max = reduce(x, Op.MAX, axes)
    is_empty = row_max.eq(-math.inf)
    weights = (x - is_empty.where(0, row_max)).apply(Op.EXP)
    return weights * (1 / is_empty.where(1, total(weights, axes)))


@rule("sort.default")
def _sort(op: Operation, x: UOp, dim: int, descending: bool) -> Sequence[UOp]:
    return sorting.sort(x, axis_of(x, dim), descending)


@rule("topk")
def _topk(op: Operation, x: UOp, k: int, dim: int, largest: bool, *_: Any) -> Sequence[UOp]:
    return sorting.sort(x, axis_of(x, dim), largest, static(k))


rule("sort.stable")(lambda op, x, stable, *args: _sort(op, x, *args))

# Products


def _factor(x: UOp, uses: Size) -> UOp:
    """A factor of a product, stored first if it has no plain strides and has many `uses`."""
    if x.op is Op.PERMUTE:
        return permute(_factor(x.src[0], uses), x.arg)
    source = owner(x).op
    is_plain = source not in ELEMENTWISE and source is not Op.PERMUTE
    return x if is_plain or high(uses) < MANY_USES else contiguous(x)


@rule("mm bmm mv dot")
def _product(op: Operation, a: UOp, b: UOp) -> UOp:
    if min(len(a.shape), len(b.shape)) > 1:
        a, b = _factor(a, b.shape[-1]), _factor(b, a.shape[-2])
    return matmul(widen(a), widen(b))


@rule("addmm baddbmm addmv")
def _product_and_sum(op: Operation, c: UOp, a: UOp, b: UOp, beta: Any, alpha: Any) -> UOp:
    """alpha * (a @ b) + beta * c. With a `beta` of 0, not even a NaN in `c` counts."""
    product = scaled(op, _product(op, a, b), alpha)
    return product if beta == 0 else product + scaled(op, c, beta)


def _distances(a: UOp, b: UOp, p: float) -> UOp:
    gaps, last = abs(widen(a) - widen(b)), (max(len(a.shape), len(b.shape)) - 1,)
    if p == math.inf:
        return reduce(gaps, Op.MAX, last)
    if p == 0:
        return total(gaps.apply(Op.CEIL).apply(Op.MIN, 1), last)
    return power(total(power(gaps, gaps.like(p)), last), gaps.like(1 / p))


@rule("_cdist_forward")
def _cdist(op: Operation, a: UOp, b: UOp, p: float, mode: Any) -> UOp:
    return _distances(unsqueeze(a, len(a.shape) - 1), unsqueeze(b, len(b.shape) - 2), p)


@rule("_pdist_forward")
def _pdist(op: Operation, x: UOp, p: float) -> UOp:
    """The distances between all pairs of rows.

    Pairs are counted from the end, where successive rows have 1, 2, 3, ... of them.
    """
    rows, pairs = static(x.shape[0]), static(op.shape[0])
    back = pairs - 1 - iota((pairs, 1))
    root = (back * 8 + 1).cast(FLOAT64).apply(Op.SQRT)
    later = (root.cast(INT64) - 1) // 2
    first, second = rows - 2 - later, rows - 1 - (back - later * (later + 1) // 2)
    features = iota(x.shape[1:])
    return _distances(gather(x, [first, features]), gather(x, [second, features]), p)
