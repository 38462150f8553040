"""Sorting and partitioning."""

from collections.abc import Callable
from typing import Any

import numpy as np

from llgrad.ir.dtype import INT64, is_complex, is_float
from llgrad.ir.index import high
from llgrad.ir.uop import UOp
from llgrad.numpy import complex_order
from llgrad.numpy.base import Array, Unsupported, fresh, writable
from llgrad.numpy.dispatch import implements
from llgrad.numpy.layout import named_order
from llgrad.numpy.operands import arrays, as_array, constant, integers, one_axis
from llgrad.numpy.reductions import along_one
from llgrad.ops import distinct, sorting
from llgrad.ops.axes import as_number, is_int_proxy
from llgrad.ops.indexing import along_axis, gather
from llgrad.ops.movement import move_axis, permute
from llgrad.ops.reductions import size_as

MAX_KEYS = 16  # the most keys of a lexical order. Each takes a sort


def ordered(a: Any) -> Array:
    if is_complex((a := as_array(a)).dtype):
        raise Unsupported("complex numbers")
    return a  # type: ignore[no-any-return]


def _is_stable(kind: Any, stable: Any) -> bool:
    kinds = ("quicksort", "mergesort", "heapsort", "stable")
    if kind is not None and (stable is not None or kind not in kinds):
        raise Unsupported(f"kind={kind!r}")
    return bool(stable) or kind in ("mergesort", "stable")


def _rearranged(a: Array, axis: Any, build: Callable[[UOp, int], UOp]) -> Array:
    """A copy in the same memory order, with each line along an axis rearranged."""
    x, along = along_one(a, axis)
    order = None if axis is None else named_order("K", a.ndim, a)
    if order is not None:
        x, along = permute(x, order), order.index(along)
    return fresh(build(x, along), a._cell.device, order)


@implements(np.sort)
def sort(
    a: Any, axis: Any = -1, kind: Any = None, *, stable: Any = None, descending: bool = False
) -> Array:
    """`np.sort`. Stability matters only for zeros of both signs."""
    if is_complex((a := as_array(a)).dtype) and not descending:
        _is_stable(kind, stable)
        return _rearranged(a, axis, complex_order.sort)
    a = ordered(a)
    if (_is_stable(kind, stable) and is_float(a.dtype)) or descending:
        return _rearranged(a, axis, lambda x, along: sorting.sort(x, along, descending)[0])
    return _rearranged(a, axis, sorting.sort_values)


def in_place(function: Callable[..., Array], place: int) -> Callable[..., None]:
    """The in-place method for a function.

    Its axis is the argument at `place`, and can't be None.
    """

    def method(a: Array, *args: Any, **options: Any) -> None:
        one_axis(args[place] if args[place:] else options.get("axis", -1), a.ndim)
        writable(a)._write(function(a, *args, **options).uop)

    return method


@implements(np.argsort)
def argsort(
    a: Any, axis: Any = -1, kind: Any = None, *, stable: Any = None, descending: bool = False
) -> Array:
    _is_stable(kind, stable)
    if is_complex((a := as_array(a)).dtype) and not descending:
        return fresh(complex_order.argsort(*along_one(a, axis)), a._cell.device)
    x, along = along_one(a := ordered(a), axis)
    return fresh(sorting.argsort(x, along, descending), a._cell.device)


@implements(np.lexsort)
def _lexsort(keys: Any) -> Array:
    if not 0 < len(keys) <= MAX_KEYS:
        raise Unsupported("so many keys")
    given = [*map(ordered, arrays(*keys))]
    if any(x.ndim != 1 or x._extents != given[0]._extents for x in given):
        raise Unsupported("keys that aren't vectors of one length")
    return fresh(distinct.lexical_order([x.uop for x in given]), given[0]._cell.device)


def _partition_order(x: UOp, axis: int, kth: Any, kind: Any) -> UOp | None:
    """The indices that partition an axis, or None if a whole sort is as quick."""
    length, places = as_number(x.shape[axis]), (kth,) if is_int_proxy(kth) else integers(kth)
    if kind != "introselect" or not places or not all(-length <= k < length for k in places):
        raise Unsupported("these arguments")
    if not sorting.is_worth_selecting(x, axis, len(places)):
        return None
    size = size_as(x.shape[axis], INT64)
    ranks = [(k < 0).where(k + size, k) for k in (constant(k, INT64) for k in places)]
    order = sorting.partition_order(sorting.as_rows(x, (axis,)), ranks)
    return move_axis(order, len(x.shape) - 1, axis)


@implements(np.partition)
def partition(a: Any, kth: Any, axis: Any = -1, kind: Any = "introselect") -> Array:
    def build(x: UOp, along: int) -> UOp:
        order = _partition_order(x, along, kth, kind)
        if order is None or high(x.shape[along]) < sorting.LONG_VALUES:
            return sorting.sort_values(x, along)
        return gather(x, along_axis(order, along))

    return _rearranged(ordered(a), axis, build)


@implements(np.argpartition)
def _argpartition(a: Any, kth: Any, axis: Any = -1, kind: Any = "introselect") -> Array:
    x, along = along_one(a := ordered(a), axis)
    order = _partition_order(x, along, kth, kind)
    return fresh(sorting.argsort(x, along) if order is None else order, a._cell.device)
