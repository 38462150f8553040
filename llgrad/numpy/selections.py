"""Functions whose results are as long as a mask has true elements."""

from functools import partial
from typing import Any

import numpy as np

from llgrad.ir.dtype import BOOL
from llgrad.ir.shape import numel
from llgrad.ir.uop import UOp
from llgrad.numpy.base import Array, Unsupported, fresh
from llgrad.numpy.dispatch import deliver, implements
from llgrad.numpy.masked import positions_of
from llgrad.numpy.operands import arrays, as_array, one_axis
from llgrad.numpy.reductions import along_one
from llgrad.numpy.sorting import MAX_KEYS, ordered
from llgrad.ops import distinct
from llgrad.ops.axes import is_negative
from llgrad.ops.indexing import select, unravel
from llgrad.ops.movement import flatten, move_axis, reshape, stack


def _positions(a: Array) -> UOp:
    return positions_of(a.uop.cast(BOOL), a._cell.device)


def _indices(a: Array) -> list[UOp]:
    if not a.ndim:
        raise Unsupported("no axes")
    return unravel(_positions(a), a._extents)


@implements(np.flatnonzero)
def _flatnonzero(a: Any) -> Array:
    return fresh(_positions(a := as_array(a)), a._cell.device)


@implements(np.nonzero)
def nonzero(a: Any) -> tuple[Array, ...]:
    """As in NumPy, the results are the columns of one array."""
    if len(indices := _indices(a := as_array(a))) == 1:
        return (fresh(indices[0], a._cell.device),)
    table = fresh(stack(indices, 1), a._cell.device)
    return tuple([table[:, axis] for axis in range(a.ndim)])


@implements(np.argwhere)
def _argwhere(a: Any) -> Array:
    return fresh(stack(_indices(a := as_array(a)), 0), a._cell.device, (1, 0))


@implements(np.compress)
def compress(condition: Any, a: Any, axis: Any = None, out: Any = None) -> Array:
    condition, a = arrays(condition, a)
    (x, along), (length,) = along_one(a, axis), condition._extents
    if is_negative(x.shape[along] - length):
        raise Unsupported("a condition that is longer than the axis")
    indices = [_positions(condition) if at == along else None for at in range(len(x.shape))]
    return deliver(fresh(select(x.shape, indices, known=[along]).read(x), a._cell.device), out)


@implements(np.extract)
def _extract(condition: Any, arr: Any) -> Array:
    condition, arr = arrays(condition, arr)
    return compress(condition.ravel(), arr)


@implements(np.unique)
def _unique(
    ar: Any,
    return_index: Any = False,
    return_inverse: Any = False,
    return_counts: Any = False,
    axis: Any = None,
    *,
    equal_nan: Any = True,
) -> Any:
    a = ordered(ar)
    device, along = a._cell.device, None if axis is None else one_axis(axis, a.ndim)
    x = flatten(a.uop) if along is None else move_axis(a.uop, along, 0)
    width = numel(x.shape[1:])
    if x.shape[1:] and not (isinstance(width, int) and 0 < width <= MAX_KEYS):
        raise Unsupported("long rows")
    items = reshape(x, (x.shape[0], width)) if x.shape[1:] else x
    has_order = bool(return_index or return_inverse)
    found = distinct.distinct(
        items, partial(positions_of, device=device), has_order, bool(equal_nan)
    )
    order = None if not along else (along, *[k for k in range(a.ndim) if k != along])
    values = fresh(reshape(found.values, (found.values.shape[0], *x.shape[1:])), device, order)
    inverse = reshape(found.inverse, a._extents) if along is None else found.inverse
    wanted = zip(
        (found.firsts, inverse, found.counts), (return_index, return_inverse, return_counts)
    )
    others = [fresh(node, device) for node, is_wanted in wanted if is_wanted]
    return (values, *others) if others else values


def _unique_with(function: Any, *options: bool) -> None:
    kind = type(function(np.zeros(1)))
    implements(function)(lambda x, /: kind(*_unique(x, *options, equal_nan=False)))


_unique_with(np.unique_all, True, True, True)
_unique_with(np.unique_inverse, False, True, False)
_unique_with(np.unique_counts, False, False, True)
