"""Memory order, as NumPy would have it. It decides which reshapes are views.

An order lists the axes from the outermost to the innermost. None is row-major.
"""

from collections.abc import Sequence
from typing import Any

from llgrad.engine.cache import LRUCache
from llgrad.engine.cell import Cell
from llgrad.ir.dtype import DType
from llgrad.ir.ops import Op
from llgrad.ir.uop import UOp
from llgrad.numpy.base import WRITABLE, Array, Role, Unsupported, over
from llgrad.ops.axes import Axes
from llgrad.tensor import view as views

# How many views are remembered. A function seldom has more, and each takes about a kilobyte.
KNOWN_VIEWS = 2048

_REORDERING = (Op.PERMUTE, Op.WINDOW)
_placements: LRUCache[UOp, Any] = LRUCache(KNOWN_VIEWS)
_orders: LRUCache[tuple[Any, ...], tuple[Axes | None]] = LRUCache(KNOWN_VIEWS)


def placement(array: Array) -> tuple[int, tuple[int, ...]]:
    """The first element's position in the cell, and the strides, in elements."""
    view = array._layout()
    found: Any = _placements.get(view)
    if found is None:
        found = views.layout(view)
        if views.is_fixed(view):  # one with run-time sizes holds only for one trace
            _placements[view] = found
    return found  # type: ignore[no-any-return]


def strided(
    cell: Cell,
    offset: int,
    shape: Sequence[int],
    strides: Sequence[int],
    role: Role = WRITABLE,
    dtype: DType | None = None,
) -> Array:
    """The Array with this placement in a cell. Strides may be negative, zero or overlapping."""
    return over(cell, views.placed(cell.value, offset, shape, strides, dtype), role)


def _may_be_reordered(array: Array) -> bool:
    view = array._view
    while view is not None and view.src:
        if view.op in _REORDERING:
            return True
        view = view.src[0]
    return False


def _unless_row_major(order: Sequence[int]) -> Axes | None:
    return None if list(order) == sorted(order) else tuple(order)


def common_order(arrays: Sequence[Array]) -> Axes | None:
    """The order of an elementwise result: what the operands agree on, and else row-major."""
    for array in arrays:
        if array._view is not None and _may_be_reordered(array):
            break
    else:
        return None
    if _is_one_transpose(arrays):
        return (1, 0)
    key = tuple([array._view or array._extents for array in arrays])
    if (known := _orders.get(key)) is None:
        known = (_vote(arrays),)
        if all(array._layout() in _placements for array in arrays):
            _orders[key] = known
    return known[0]


def _is_one_transpose(arrays: Sequence[Array]) -> bool:
    """Whether the result is column-major at any size, because of one transposed matrix of run-time
    size."""
    view = max(arrays, key=lambda array: array.ndim)._view
    if view is None or view.op is not Op.PERMUTE or view.src[0].src or view.arg != (1, 0):
        return False
    # A vector affects the order only if it broadcasts the matrix.
    ignored = 0 if 1 in view.shape else 1
    return not views.is_fixed(view) and all(x._view is view or x.ndim <= ignored for x in arrays)


def _vote(arrays: Sequence[Array]) -> Axes | None:
    """NumPy's rule for the order of a result: sort the axes by stride, where all the operands
    agree."""
    rank = max(array.ndim for array in arrays)
    table = [
        [0] * (rank - array.ndim)
        + [0 if n == 1 else abs(stride) for n, stride in zip(array.shape, placement(array)[1])]
        for array in arrays
    ]
    order: list[int] = []
    for axis in reversed(range(rank)):
        # Each axis sinks inwards, past the axes that every operand strides further along.
        place = 0
        for position, other in enumerate(order):
            votes = [row[other] > row[axis] for row in table if row[other] and row[axis]]
            if not all(votes):
                break
            if votes:
                place = position + 1
        order.insert(place, axis)
    return _unless_row_major(order)


def is_contiguous(array: Array, order: str = "C") -> bool:
    if (array._view is None and order == "C") or 0 in array._extents:
        return True
    axes, expected = list(zip(array.shape, placement(array)[1])), 1
    for extent, stride in reversed(axes) if order == "C" else axes:
        if extent != 1 and stride != expected:
            return False
        expected *= extent
    return True


def order_by_strides(strides: Sequence[int]) -> Axes | None:
    return _unless_row_major(sorted(range(len(strides)), key=lambda axis: -abs(strides[axis])))


def named_order(letter: Any, rank: int, model: Array | None = None) -> Axes | None:
    """The order that "C", "F", or for a copy of a `model` also "A" or "K", stands for."""
    if letter not in (("C", "F") if model is None else ("C", "F", "A", "K")):
        raise Unsupported(f"order={letter!r}")
    if model is not None and letter in "AK":
        if is_contiguous(model):
            return None
        if is_contiguous(model, "F"):
            letter = "F"
        elif letter == "K":
            return order_by_strides(placement(model)[1])
    return _unless_row_major(range(rank)[::-1]) if letter == "F" else None
