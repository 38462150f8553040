"""Rules for operations that read or write at positions that are themselves tensors."""

from collections.abc import Sequence
from typing import Any

from llgrad.ir.dtype import BOOL, INT64
from llgrad.ir.ops import Op, Size
from llgrad.ir.shape import numel
from llgrad.ir.uop import UOp
from llgrad.ops import indexing, losses
from llgrad.ops.creation import full
from llgrad.ops.elementwise import widen
from llgrad.ops.indexing import Selection, gather, update
from llgrad.ops.movement import at_least_1d, expand, flatten, iota, reshape, unsqueeze
from llgrad.ops.reductions import reduce_all, scan, size_as
from llgrad.ops.wrappers import check
from llgrad.torch.rules.pointwise import scaled
from llgrad.torch.rules.shapes import axis_of
from llgrad.torch.rules.table import Operation, operand, pull_back, rule

_SCATTER_MODES = {None: None, "add": "sum", "multiply": "prod"}
_REDUCTIONS = ("none", "mean", "sum")  # by ATen's numbers


def _rows(x: UOp, dim: int, index: UOp) -> Selection:
    """Whole slices along one axis. Negative indices are errors."""
    shape, axis = x.shape or (1,), axis_of(x, dim)
    index, valid = indexing.validate(index, shape[axis], wrap=False)
    return indexing.select(shape, [*[None] * axis, index], known=[axis])._replace(valid=valid)


def _advanced(x: UOp, indices: Sequence[UOp | None]) -> Selection:
    given = {axis: index for axis, index in enumerate(indices) if index is not None}
    if any(index.dtype.itemsize == 1 for index in given.values()):
        raise ValueError("how many elements a mask picks depends on data")
    return indexing.select(x.shape, indices, in_front=max(given) - min(given) >= len(given))


def _write(x: UOp, selection: Selection, values: UOp, combine: Op | None = None) -> UOp:
    positions = gather(iota(x.shape or (1,)), selection.indices)
    values = indexing.fit(values.cast(x.dtype), positions.shape)
    return selection.checked(update(at_least_1d(x), positions, values, combine))


rule("index _unsafe_index")(lambda op, x, indices: _advanced(x, indices).read(x))
rule("index_select")(lambda op, x, dim, index: _rows(x, dim, index).read(at_least_1d(x)))
rule("embedding")(lambda op, weight, index, *_: _rows(weight, 0, index).read(weight))


@rule("index_put _unsafe_index_put")
def _index_put(op: Operation, x: UOp, indices: Sequence[Any], values: UOp, adds: bool) -> UOp:
    *skipped, mask = indices
    is_lone_mask = mask is not None and mask.dtype == BOOL and all(i is None for i in skipped)
    if is_lone_mask and numel(values.shape) == 1 and not adds:
        if mask.shape != x.shape[len(skipped) :][: len(mask.shape)]:
            raise IndexError(f"a mask of shape {mask.shape} doesn't fit shape {x.shape}")
        after = (1,) * (len(x.shape) - len(skipped) - len(mask.shape))
        return reshape(mask, mask.shape + after).where(reshape(values, ()).cast(x.dtype), x)
    return _write(x, _advanced(x, indices), values, Op.ADD if adds else None)


@rule("index_copy")
def _index_copy(op: Operation, x: UOp, dim: int, index: UOp, source: UOp) -> UOp:
    return _write(x, _rows(x, dim, at_least_1d(index)), source)


@rule("index_add")
def _index_add(op: Operation, x: UOp, dim: int, index: UOp, source: UOp, alpha: Any) -> UOp:
    selection = _rows(x, dim, at_least_1d(index))
    return _write(widen(x), selection, scaled(op, source, alpha), Op.ADD)


@rule("embedding_dense_backward")
def _embedding_gradient(
    op: Operation, g: UOp, index: UOp, rows: Size, padding: int, by_frequency: bool
) -> UOp:
    g, index = widen(g), index.cast(INT64)
    column = unsqueeze(index, len(index.shape))
    if by_frequency:
        counts = update(full((rows,), 0, g.dtype), index, g.like(1), Op.ADD)
        g = g / gather(counts, [column])
    if padding != -1:
        g = column.eq(operand(padding, INT64)).where(0, g)
    zeros = full(op.shape, 0, g.dtype)
    return _write(zeros, _rows(zeros, 0, index), g, Op.ADD)


@rule("gather")
def _gather(op: Operation, x: UOp, dim: int, index: UOp, sparse: bool) -> UOp:
    x = at_least_1d(x)
    return indexing.select_along(x.shape, at_least_1d(index), axis_of(x, dim)).read(x)


@rule("scatter_reduce.two")
def _scatter(
    op: Operation, x: UOp, dim: int, index: UOp, source: Any, how: Any, include_self: bool = True
) -> UOp:
    if 0 in index.shape:
        return x
    given = at_least_1d(x), at_least_1d(index), axis_of(x, dim), operand(source, x.dtype)
    return indexing.scatter(*given, how, include_self)


rule("scatter_add")(lambda op, x, dim, index, source: _scatter(op, x, dim, index, source, "sum"))


@rule("scatter.src scatter.value scatter.reduce scatter.value_reduce")
def _plain_scatter(
    op: Operation, x: UOp, dim: int, index: UOp, source: Any, how: Any = None
) -> UOp:
    return _scatter(op, x, dim, index, source, _SCATTER_MODES[how])


@rule("masked_scatter")
def _masked_scatter(op: Operation, x: UOp, mask: UOp, source: UOp) -> UOp:
    mask = expand(mask, op.shape)
    counts = reshape(scan(flatten(mask).cast(INT64), Op.ADD, 0), op.shape)
    is_enough = reduce_all(counts <= size_as(numel(source.shape), INT64), Op.MIN)
    values = mask.where(gather(flatten(source), [counts - 1]), x)
    return check(values, is_enough, "the source has too few elements")


def _likelihood(logs: UOp, labels: UOp, weight: UOp | None, reduction: int, ignored: int) -> UOp:
    axis = int(len(logs.shape) > 1)
    labels = labels if axis else reshape(labels, ())
    how = _REDUCTIONS[reduction]
    return losses.negative_log_likelihood(logs, labels, axis, how, weight, ignored)


@rule("nll_loss_forward nll_loss2d_forward")
def _nll_loss(
    op: Operation, logs: UOp, labels: UOp, weight: UOp | None, reduction: int, ignored: int
) -> list[UOp | None]:
    """The loss, and the total weight of the labels that count, if the loss is reduced."""
    loss, labels = _likelihood(logs, labels, weight, reduction, ignored), labels.cast(INT64)
    shares = operand(1, op.working) if weight is None else gather(widen(weight), [labels])
    counted = reduce_all(labels.eq(ignored).where(0, shares), Op.ADD)
    return [loss, counted if reduction or len(logs.shape) == 1 else None]


@rule("nll_loss_backward nll_loss2d_backward")
def _nll_loss_gradient(op: Operation, g: UOp, logs: UOp, *args: Any) -> UOp | None:
    return pull_back(lambda x: _likelihood(x, *args[:-1]), [logs], g)[0]
