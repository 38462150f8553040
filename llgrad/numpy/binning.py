"""Functions that place values among sorted edges, or count them in bins."""

from typing import Any

import numpy as np

from llgrad.engine.cell import this_thread
from llgrad.ir.dtype import FLOAT64, INT64, is_complex
from llgrad.ir.index import high
from llgrad.ir.ops import Op
from llgrad.ir.shape import numel
from llgrad.ir.uop import GRAD, UOp
from llgrad.numpy.base import Array, Unsupported, fresh, result
from llgrad.numpy.dispatch import implements
from llgrad.numpy.host_calls import host_call, read_integer
from llgrad.numpy.operands import arrays, as_array, common_dtype, integer, integers
from llgrad.ops import searching, sorting
from llgrad.ops.bounds import bounds
from llgrad.ops.creation import full
from llgrad.ops.elementwise import is_infinite, is_nan, quotient_or_zero
from llgrad.ops.indexing import gather, update
from llgrad.ops.movement import flatten, iota, narrow, reshape
from llgrad.ops.reductions import reduce_all, size_as
from llgrad.ops.wrappers import check, contiguous, detach, pass_through, with_gradient

# With fewer edges or values, or many more edges than values, a search is unrolled, and fuses.
# Otherwise it gets a kernel of its own, which reads all the edges once and is faster on sorted
# values.
MANY_EDGES, EDGES_PER_VALUE = 64, 8


def _search(edges: UOp, x: UOp, right: bool) -> UOp:
    """How many edges come before each value."""
    (count,), many = map(high, edges.shape), high(numel(x.shape))
    if is_complex(x.dtype):
        raise Unsupported("complex numbers")
    if min(count, many) < MANY_EDGES or count > EDGES_PER_VALUE * many:
        return searching.bisect(detach(edges), detach(x), right)
    keys = contiguous(sorting.sort_keys(detach(edges))), flatten(sorting.sort_keys(detach(x)))
    return reshape(searching.Bisection(right).result(keys, 0), x.shape)


@implements(np.searchsorted)
def searchsorted(a: Any, v: Any, side: Any = "left") -> Array:
    a, v = arrays(a, v)
    dtype, right = common_dtype((a, v)), {"left": False, "right": True}[side]
    return result(_search(a.uop.cast(dtype), v.uop.cast(dtype), right), a._cell.device)


@implements(np.digitize)
def _digitize(x: Any, bins: Any, right: Any = False) -> Array:
    x, bins = arrays(x, bins)
    (_,) = bins.shape
    rises = (bins[:-1] <= bins[1:]).all().uop.cast(INT64)
    if not read_integer("np.digitize, which checks its bins", rises, x._cell.device):
        raise Unsupported("bins that don't rise")
    return searchsorted(bins, x, "left" if right else "right")


@implements(np.interp)
def _interp(x: Any, xp: Any, fp: Any) -> Array:
    x, xp, fp = arrays(x, xp, fp)
    (count,) = integers(xp.uop.shape)
    if count == 0 or fp.uop.shape != xp.uop.shape:
        raise Unsupported("no points, or lengths that differ")
    if count == 1:
        return interp_of_any_length(x, xp, fp)
    inner = narrow(xp.uop.cast(FLOAT64), 0, 1, count - 2)
    place = _search(inner, x.uop.cast(FLOAT64), right=True)
    return _between(place, place + 1, x, xp, fp)


def interp_of_any_length(x: Any, xp: Any, fp: Any) -> Array:
    """`np.interp` for one point or more, whose number may be known only at run time."""
    x, xp, fp = arrays(x, xp, fp)
    last = size_as(xp.uop.shape[0] - 1, INT64)
    after = _search(xp.uop.cast(FLOAT64), x.uop.cast(FLOAT64), right=True)
    after = after.apply(Op.MAX, 1).apply(Op.MIN, last)
    return _between((after - 1).apply(Op.MAX, 0), after, x, xp, fp)


def _between(first: UOp, second: UOp, *given: Array) -> Array:
    """Interpolate between the points at two positions, which are equal if there is only one."""
    x, xp, fp = (a.uop.cast(FLOAT64) for a in given)
    x0, x1, f0, f1 = (gather(table, (at,)) for table in (xp, fp) for at in (first, second))
    slope = (f1 - f0) / (x1 - x0)
    value = slope * (x - x0) + f0
    # Next to an infinity, NumPy computes from the other end of the segment.
    value = is_nan(value).where(slope * (x - x1) + f1, value)
    value = (is_nan(value) & f0.eq(f1)).where(f0, value)
    value = (x >= x1).where(f1, (x <= x0).where(f0, value))
    if value.flags & GRAD:
        value = with_gradient(value, (_segment(x, x0, x1, f0, f1),), pass_through)
    return result(is_nan(x).where(first.eq(second).where(f0, x), value), given[0]._cell.device)


def _segment(x: UOp, x0: UOp, x1: UOp, f0: UOp, f1: UOp) -> UOp:
    """The interpolation in a form to differentiate: it has a slope at knots, and no 0 / 0."""
    is_flat = (x < x0) | (x > x1) | x0.eq(x1) | is_infinite(x1 - x0)
    start = (is_flat & ((x >= x1) | is_infinite(x0))).where(f1, f0)
    return start + quotient_or_zero(x - x0, x1 - x0, is_flat) * is_flat.where(0, f1 - f0)


def _tally(places: UOp, weights: UOp | None, length: int) -> UOp:
    weights = places.like(1) if weights is None else weights
    return update(full((length,), 0, weights.dtype), places, weights, Op.ADD)


@implements(np.bincount)
def _bincount(x: Any, /, weights: Any = None, minlength: Any = 0) -> Array:
    x, *others = arrays(x) if weights is None else arrays(x, weights)
    length, (count,) = integer(minlength), integers(x.shape)
    if not np.can_cast(x.dtype, INT64) or length < 0 or not count:
        raise Unsupported("these arguments")
    if others and others[0].shape != x.shape:
        raise Unsupported("weights of another shape")
    places = x.uop.cast(INT64)
    least, greatest = bounds(places)
    if least < 0 or greatest >= length:
        # Read just one number, which seldom changes, so that a jitted function can guess it.
        last = x.max().uop.cast(INT64).apply(Op.MAX, length - 1)
        needed = (x.min().uop.cast(INT64) < 0).where(-1, last + 1)
        length = read_integer("np.bincount, whose length depends on data", needed, x._cell.device)
        if length <= 0:
            raise Unsupported("a negative element")
    weights = others[0].uop.cast(FLOAT64) if others else None
    return fresh(_tally(places, weights, length), x._cell.device)


@implements(np.histogram)
def _histogram(
    a: Any, bins: Any = 10, range: Any = None, *, weights: Any = None
) -> tuple[Array, Array]:
    """`np.histogram`, for bins of equal width.

    Arithmetic finds a value's bin to within one, and the edges then decide.
    """
    if isinstance(bins, Array) or (a := as_array(a)).dtype.kind == "b":
        raise Unsupported("given edges, or bools")
    if weights is not None and (weights := as_array(weights)).dtype != FLOAT64:
        raise Unsupported(f"weights of {weights.dtype}")
    if weights is not None and weights.shape != a.shape:
        raise Unsupported("weights of another shape")
    count, device = integer(bins), a._cell.device
    edges = _edges(a, count, range)
    x, first, last = flatten(a.uop).cast(FLOAT64), edges[0].uop, edges[-1].uop
    place = ((x - first) / (last - first) * count).cast(INT64)
    place = place.apply(Op.MAX, 0).apply(Op.MIN, count - 1)
    below, above = x < gather(edges.uop, (place,)), x >= gather(edges.uop, (place + 1,))
    place = (place - below.cast(INT64) + above.cast(INT64)).apply(Op.MIN, count - 1)
    amounts = None if weights is None else flatten(weights.uop)
    counts = _tally(((first <= x) & (x <= last)).where(place, count), amounts, count + 1)
    return fresh(narrow(counts, 0, 0, count), device), edges


def _edges(a: Array, count: int, range: Any) -> Array:
    if range is not None and all(type(end) in (int, float) for end in range):
        found = np.histogram_bin_edges(np.empty(0, a.dtype), count, range)
    elif range is None and a.dtype == FLOAT64 and count > 0 and this_thread.trace is not None:
        # If the check fails, the plain function runs, and so raises NumPy's own error.
        first, last = a.min().uop, a.max().uop
        margin = first.eq(last).cast(FLOAT64) / 2
        first, last = first - margin, last + margin
        steps = iota((count + 1,))
        edges = steps.eq(count).where(last, steps.cast(FLOAT64) * ((last - first) / count) + first)
        rises = narrow(edges, 0, 0, count) < narrow(edges, 0, 1, count)
        checked = check(edges, reduce_all(rises, Op.MIN), "a histogram's range can't be divided")
        return fresh(checked, a._cell.device)
    else:
        reason = "np.histogram, whose range depends on data"
        ends = np.stack([a.min(), a.max()])
        found = host_call(reason, np.histogram_bin_edges, (ends, count, range), wrap=False)
    if found.dtype != FLOAT64:
        raise Unsupported(f"edges of {found.dtype}")
    return as_array(found, a._cell.device)
