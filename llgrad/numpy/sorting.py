"""Sorting."""

from typing import Any

import numpy as np

from llgrad.ir.uop import UOp
from llgrad.numpy.base import Array, Unsupported, arranged, fresh, writable
from llgrad.numpy.dispatch import implements
from llgrad.numpy.layout import named_order
from llgrad.numpy.operands import as_array, one_axis
from llgrad.numpy.reductions import along_one
from llgrad.ops import sorting


def _operand(a: Array, axis: Any, kind: Any, stable: Any) -> tuple[UOp, int]:
    """A stable sort serves for every kind."""
    kinds = ("quicksort", "mergesort", "heapsort", "stable")
    if kind is not None and (stable is not None or kind not in kinds):
        raise Unsupported(f"kind={kind!r}")
    return along_one(a, axis)


@implements(np.sort)
def sort(
    a: Any, axis: Any = -1, kind: Any = None, *, stable: Any = None, descending: bool = False
) -> Array:
    x, along = _operand(a := as_array(a), axis, kind, stable)
    order = None if axis is None else named_order("K", a.ndim, a)
    return arranged(sorting.sort(x, along, descending)[0], a._cell.device, order)


def sort_in_place(a: Array, axis: Any = -1, kind: Any = None, *, stable: Any = None) -> None:
    writable(a)._write(sort(a, one_axis(axis, a.ndim), kind, stable=stable).uop)


@implements(np.argsort)
def argsort(
    a: Any, axis: Any = -1, kind: Any = None, *, stable: Any = None, descending: bool = False
) -> Array:
    x, along = _operand(a := as_array(a), axis, kind, stable)
    return fresh(sorting.argsort(x, along, descending), a._cell.device)
