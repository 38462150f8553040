"""Reductions and scans."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from llgrad.ir.dtype import (
    BOOL,
    FLOAT64,
    INT64,
    UINT64,
    DType,
    is_complex,
    is_inexact,
    real_dtype,
)
from llgrad.ir.ops import Op
from llgrad.ir.uop import UOp, identity
from llgrad.numpy import complex_order
from llgrad.numpy.base import Array, Unsupported, arranged, fresh, result
from llgrad.numpy.casts import convert
from llgrad.numpy.dispatch import deliver, implements
from llgrad.numpy.formulas import COMBINERS
from llgrad.numpy.layout import common_order
from llgrad.numpy.masked import Masked, compact, compact_if_sparse, spread
from llgrad.numpy.operands import as_array, one_axis, some_axes, supported
from llgrad.ops import reductions
from llgrad.ops.axes import Axes, reduced_shape, with_extent
from llgrad.ops.creation import full
from llgrad.ops.elementwise import is_nan, safe_root, squared_size, widen
from llgrad.ops.movement import concat, expand, flatten, permute, squeeze
from llgrad.ops.wrappers import check

# Takes the values, the axes, and which of the values count (None for all). The axes stay.
Reducer = Callable[[UOp, Axes, UOp | None], UOp]


def reduced(
    build: Reducer, a: Array, axis: Any, keepdims: Any, out: Any = None, skip_nan: bool = False
) -> Array:
    """Apply a reduction in the operand's memory order.

    A masked operand mostly needn't be compacted.
    """
    axes, counted = some_axes(axis, a.ndim), None
    if type(keepdims) not in (bool, int):
        raise Unsupported(f"keepdims={keepdims!r}")
    compact_if_sparse(a)
    if type(a) is Masked and 0 in axes and not keepdims:
        a, mask = a._selection
        axes = (*range(mask.ndim), *[axis + mask.ndim - 1 for axis in axes[1:]])
        counted = expand(spread(mask, a.ndim), a._extents)
    x, order = a.uop, common_order([a])
    if skip_nan and is_inexact(x.dtype):
        counted = ~is_nan(x) if counted is None else counted & ~is_nan(x)
    if order is None:
        node = build(x, axes, counted)
        return deliver(result(node if keepdims else squeeze(node, axes), a._cell.device), out)
    moved = tuple(sorted(map(order.index, axes)))
    node = build(permute(x, order), moved, None if counted is None else permute(counted, order))
    if not keepdims:
        kept = [axis for axis in order if axis not in axes]
        node, order = squeeze(node, moved), tuple(map(sorted(kept).index, kept))
    return deliver(
        result(node, a._cell.device, order if list(order) != sorted(order) else None), out
    )


def _accumulator(a: Array, dtype: Any) -> DType:
    if dtype is not None:
        return supported(dtype)
    return a.dtype if is_inexact(a.dtype) else UINT64 if a.dtype.kind == "u" else INT64


def _combined(op: Op, dtype: DType, x: UOp, axes: Axes, counted: UOp | None) -> UOp:
    x = convert(x, dtype)
    return reductions.reduce(
        x if counted is None else counted.where(x, identity(op, dtype)), op, axes
    )


def _total(op: Op, skip_nan: bool = False) -> Callable[..., Array]:
    def total(
        a: Any, axis: Any = None, dtype: Any = None, out: Any = None, keepdims: Any = False
    ) -> Array:
        build = partial(_combined, op, _accumulator(a := as_array(a), dtype))
        return reduced(build, a, axis, keepdims, out, skip_nan)

    return total


def _extreme(op: Op, skip_nan: bool = False) -> Callable[..., Array]:
    def build(x: UOp, axes: Axes, counted: UOp | None) -> UOp:
        if is_complex(x.dtype) and counted is None:
            return complex_order.extreme(x, op, axes)
        if counted is None or reductions.count(x, axes) == 0:
            return reductions.extreme(x, op, axes)
        node = reductions.extreme(counted.where(x, identity(op, x.dtype)), op, axes)
        found = reductions.reduce(counted, Op.MAX, axes)
        if skip_nan:
            return found.where(node, math.nan)
        return check(node, reductions.reduce_all(found, Op.MIN), reductions.EMPTY_REDUCTION)

    def extreme(a: Any, axis: Any = None, out: Any = None, keepdims: Any = False) -> Array:
        if skip_nan:
            compact(a)  # an empty selection is an error, and not NaN
        return reduced(build, as_array(a), axis, keepdims, out, skip_nan)

    return extreme


def _truth(op: Op) -> Callable[..., Array]:
    def truth(a: Any, axis: Any = None, out: Any = None, keepdims: Any = False) -> Array:
        return reduced(partial(_combined, op, BOOL), as_array(a), axis, keepdims, out)

    return truth


def _count(counted: UOp, axes: Axes, dtype: DType) -> UOp:
    return reductions.total(counted.cast(INT64), axes).cast(dtype)


def _average(x: UOp, axes: Axes, counted: UOp | None) -> UOp:
    if counted is None:
        return reductions.mean(x, axes)
    return reductions.total(counted.where(x, 0), axes) / _count(counted, axes, x.dtype)


def _floating(a: Array, dtype: Any) -> DType:
    if dtype is None:
        return a.dtype if is_inexact(a.dtype) else FLOAT64
    if not is_inexact(supported(dtype)):
        raise Unsupported("an integer dtype")
    return supported(dtype)


def _mean(skip_nan: bool) -> Callable[..., Array]:
    def mean(
        a: Any, axis: Any = None, dtype: Any = None, out: Any = None, keepdims: Any = False
    ) -> Array:
        dtype = _floating(a := as_array(a), dtype)

        def build(x: UOp, axes: Axes, counted: UOp | None) -> UOp:
            return _average(widen(x.cast(dtype)), axes, counted).cast(dtype)

        return reduced(build, a, axis, keepdims, out, skip_nan)

    return mean


def _dispersion(root: bool, skip_nan: bool) -> Callable[..., Array]:
    def dispersion(
        a: Any,
        axis: Any = None,
        dtype: Any = None,
        out: Any = None,
        ddof: Any = 0,
        keepdims: Any = False,
        *,
        correction: Any = None,
    ) -> Array:
        if correction is not None and ddof != 0:
            raise Unsupported("both ddof and correction")
        if dtype is not None and is_complex(supported(dtype)):
            raise Unsupported("a complex dtype")
        dtype = _floating(a := as_array(a), dtype)
        lost = (ddof if correction is None else correction) + 0.0

        def build(x: UOp, axes: Axes, counted: UOp | None) -> UOp:
            x = widen(x.cast(dtype))
            if counted is None:
                plain = reductions.deviation if root else reductions.variance
                return plain(x, axes, float(lost)).cast(real_dtype(dtype))
            centered = counted.where(x - _average(x, axes, counted), 0)
            freedom = (_count(counted, axes, real_dtype(x.dtype)) - float(lost)).apply(Op.MAX, 0)
            node = reductions.total(squared_size(centered), axes) / freedom
            node = freedom.eq(0).where(math.nan, node) if skip_nan else node
            return (safe_root(node) if root else node).cast(real_dtype(dtype))

        return reduced(build, a, axis, keepdims, out, skip_nan)

    return dispersion


def _position(op: Op) -> Callable[..., Array]:
    def position(a: Any, axis: Any = None, out: Any = None, *, keepdims: Any = False) -> Array:
        a = as_array(a)
        axes = some_axes(None if axis is None else one_axis(axis, a.ndim), a.ndim)
        find = complex_order.position if is_complex(a.dtype) else reductions.arg_extreme
        node = expand(find(a.uop, op, axes), reduced_shape(a._extents, axes))
        return deliver(result(node if keepdims else squeeze(node, axes), a._cell.device), out)

    return position


def along_one(a: Array, axis: Any) -> tuple[UOp, int]:
    """The node and the axis to work along. With no axis, that is the flattened array's."""
    return (flatten(a.uop), 0) if axis is None else (a.uop, one_axis(axis, a.ndim))


def _running(op: Op, skip_nan: bool = False) -> Callable[..., Array]:
    def running(a: Any, axis: Any = None, dtype: Any = None, out: Any = None) -> Array:
        x, along = along_one(a := as_array(a), axis)
        if skip_nan and is_inexact(x.dtype):
            x = is_nan(x).where(identity(op, x.dtype), x)
        same = dtype is None and op in (Op.MAX, Op.MIN)
        node = reductions.scan(x if same else convert(x, _accumulator(a, dtype)), op, along)
        order = None if axis is None else common_order([a])
        return deliver(arranged(node, a._cell.device, order), out)

    return running


def _cumulative(op: Op) -> Callable[..., Array]:
    def cumulative(
        x: Any, /, *, axis: Any = None, dtype: Any = None, include_initial: bool = False
    ) -> Array:
        if axis is None and as_array(x).ndim > 1:
            raise Unsupported("no axis")
        totals = _running(op)(x, axis, dtype)
        if not include_initial:
            return totals
        node, along = along_one(totals, axis)
        start = full(with_extent(node.shape, along, 1), op is Op.MUL, node.dtype)
        return fresh(concat([start, node], along), totals._cell.device)

    return cumulative


for _name, _op in (("sum", Op.ADD), ("prod", Op.MUL)):
    implements(getattr(np, _name))(_total(_op))
    implements(getattr(np, f"nan{_name}"))(_total(_op, skip_nan=True))
    implements(getattr(np, f"cum{_name}"))(_running(_op))
    implements(getattr(np, f"nancum{_name}"))(_running(_op, skip_nan=True))
    implements(getattr(np, f"cumulative_{_name}"))(_cumulative(_op))
for _name, _op, _truth_name in (("max", Op.MAX, "any"), ("min", Op.MIN, "all")):
    implements(getattr(np, _name), getattr(np, f"a{_name}"))(_extreme(_op))
    implements(getattr(np, f"nan{_name}"))(_extreme(_op, skip_nan=True))
    implements(getattr(np, f"arg{_name}"))(_position(_op))
    implements(getattr(np, _truth_name))(_truth(_op))
for _prefix in ("", "nan"):
    implements(getattr(np, f"{_prefix}mean"))(_mean(bool(_prefix)))
    implements(getattr(np, f"{_prefix}var"))(_dispersion(False, bool(_prefix)))
    implements(getattr(np, f"{_prefix}std"))(_dispersion(True, bool(_prefix)))


@implements(np.ptp)
def _ptp(a: Any, axis: Any = None, *, keepdims: Any = False) -> Array:
    greatest, least = (_extreme(op)(a, axis, None, keepdims) for op in (Op.MAX, Op.MIN))
    return greatest - least


@implements(np.count_nonzero)
def _count_nonzero(a: Any, axis: Any = None, *, keepdims: Any = False) -> Array | int:
    count = _total(Op.ADD)(as_array(a).astype(BOOL), axis, keepdims=keepdims)
    is_int = not hasattr(np.count_nonzero(0), "dtype")  # before NumPy 2.3
    return int(count) if is_int and axis is None and not keepdims else count


def reduce(
    ufunc: np.ufunc, array: Any, axis: Any = 0, dtype: Any = None, out: Any = None, **options: Any
) -> Array:
    (out,) = out if type(out) is tuple else (out,)
    if ufunc in (np.add, np.multiply):
        return _total(COMBINERS[ufunc])(array, axis, dtype, out, **options)
    if dtype is not None or ufunc not in _REDUCERS:
        raise Unsupported("no compiled form")
    return _REDUCERS[ufunc](array, axis, out, **options)


_REDUCERS: dict[np.ufunc, Callable[..., Array]] = {
    np.maximum: _extreme(Op.MAX),
    np.minimum: _extreme(Op.MIN),
    np.fmax: _extreme(Op.MAX, skip_nan=True),
    np.fmin: _extreme(Op.MIN, skip_nan=True),
    np.logical_or: _truth(Op.MAX),
    np.logical_and: _truth(Op.MIN),
}


def accumulate(ufunc: np.ufunc, array: Any, axis: Any = 0, dtype: Any = None) -> Array:
    if ufunc not in COMBINERS:
        raise Unsupported("no compiled form")
    return _running(COMBINERS[ufunc])(array, one_axis(axis, as_array(array).ndim), dtype)
