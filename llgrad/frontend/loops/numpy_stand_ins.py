"""NumPy's functions that have no graph, as plain loops. Large arrays are left to NumPy."""

from typing import Any

import numpy as np

from llgrad.frontend.loops.context import LoopContext
from llgrad.frontend.loops.scalars import is_dynamic
from llgrad.frontend.loops.stand_ins import require, stands_in
from llgrad.frontend.loops.values import is_ndarray
from llgrad.ir.index import high, product
from llgrad.lower.control.arrays import MAX_SORTED
from llgrad.lower.control.facts import usual

MAX_ELEMENTS = 2048  # past this, NumPy's vector sort gains more than a call from Python costs


def _rank(t: LoopContext, a: Any) -> int | None:
    return len(t.array(a).shape) if is_ndarray(a) else None


def _have_array(t: LoopContext, a: Any, b: Any, /, *others: Any, **options: Any) -> bool:
    return any(is_ndarray(x) or is_dynamic(x) for x in (a, b))


@stands_in(_have_array, np.allclose)
def _are_close(*args: Any, **options: Any) -> bool:
    return bool(np.all(np.isclose(*args, **options)))


@stands_in(lambda t, a, b, /: is_ndarray(a) and is_ndarray(b), np.array_equal)
def _are_equal(a: Any, b: Any) -> bool:
    if a.ndim != b.ndim:
        return False
    require(a.shape == b.shape)
    return bool((a == b).all())


# Positions


@stands_in(lambda t, a, /: bool(_rank(t, a)), np.flatnonzero)
def _flat_positions(a: Any) -> Any:
    flat, found, count = a.ravel(), np.empty(a.size + 1, np.intp), 0
    for at in range(a.size):
        found[count] = at
        count += 1 if flat[at] else 0
    return found[:count].copy()


@stands_in(lambda t, a, /: bool(_rank(t, a)), np.nonzero, np.where, np.ndarray.nonzero)
def _positions(a: Any) -> tuple[Any, ...]:
    """As in NumPy, they are the columns of one array."""
    rest = _flat_positions(a)
    if a.ndim == 1:
        return (rest,)
    points = np.empty((len(rest), a.ndim), np.intp)
    for axis in reversed(range(a.ndim)):
        rest, points[:, axis] = rest // a.shape[axis], rest % a.shape[axis]
    return tuple([points[:, axis] for axis in range(a.ndim)])


@stands_in(lambda t, a, /: bool(_rank(t, a)), np.argwhere)
def _points(a: Any) -> Any:
    return np.array(_positions(a)).T


def selected(a: Any, mask: Any) -> Any:
    """`a[mask]`, in memory."""
    require(a.shape[: mask.ndim] == mask.shape)
    return a[_positions(mask)]


# Order


def _is_short(t: LoopContext, a: Any, /) -> bool:
    if not _rank(t, a) or t.array(a).dtype.kind not in "iuf":
        return False
    t.is_doubtful = True
    return usual(product(t.array(a).shape)) <= MAX_ELEMENTS


@stands_in(_is_short, np.median)
def _median(a: Any) -> Any:
    """By Hoare's selection. The other middle element is the greatest of those before it."""
    items, middle = a.flatten(), a.size // 2
    require(a.size and not np.isnan(items).any())
    low, high = 0, a.size - 1
    while low < high:
        pivot, i, j = items[middle], low, high
        while i <= j:
            while items[i] < pivot:
                i += 1
            while pivot < items[j]:
                j -= 1
            if i <= j:
                items[i], items[j] = items[j], items[i]
                i, j = i + 1, j - 1
        low, high = i if j < middle else low, j if middle < i else high
    if a.size % 2:
        return items[middle : middle + 1].mean()
    return np.array([items[:middle].max(), items[middle]]).mean()


def _is_long_line(t: LoopContext, a: Any, /, *, kind: Any = None) -> bool:
    return _rank(t, a) == 1 and high(t.array(a).shape[0]) > MAX_SORTED and _is_short(t, a)


@stands_in(_is_long_line, np.argsort, np.ndarray.argsort)
def _order(a: Any, kind: Any = None) -> Any:
    """A stable merge sort."""
    require(not np.isnan(a).any())
    count, width = len(a), 1
    order, merged = np.arange(count), np.empty(count, np.intp)
    while width < count:
        start = 0
        while start < count:
            middle, end = min(start + width, count), min(start + 2 * width, count)
            i, j = start, middle
            for k in range(start, end):
                left, right = order[min(i, count - 1)], order[min(j, count - 1)]
                is_right = int((j < end) & ((i >= middle) | (a[right] < a[left])))
                merged[k] = left + (right - left) * is_right
                i, j = i + 1 - is_right, j + is_right
            start = end
        order, merged, width = merged, order, 2 * width
    return order


@stands_in(_is_long_line, np.sort)
def _sorted(a: Any, kind: Any = None) -> Any:
    return a[_order(a)]
