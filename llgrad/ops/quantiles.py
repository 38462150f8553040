"""Medians and quantiles along the last axis, with the roundings of NumPy's.

The methods are those of Hyndman and Fan, "Sample quantiles in statistical packages", 1996.
"""

import math

from llgrad.ir.dtype import INT64, DType, is_float
from llgrad.ir.ops import Op
from llgrad.ir.uop import UOp
from llgrad.ops import sorting
from llgrad.ops.elementwise import is_nan, widen
from llgrad.ops.movement import iota, narrow, reshape
from llgrad.ops.reductions import reduce, size_as, total
from llgrad.ops.wrappers import check, detach

BAD_QUANTILE = "Quantiles must be in the range [0, 1]"

# The alpha and beta of the methods that interpolate between plotting positions.
_POSITIONS = {
    "interpolated_inverted_cdf": (0, 1),
    "hazen": (0.5, 0.5),
    "weibull": (0, 0),
    "median_unbiased": (1 / 3, 1 / 3),
    "normal_unbiased": (3 / 8, 3 / 8),
}
_ROUNDINGS = {"lower": Op.FLOOR, "higher": Op.CEIL, "nearest": Op.ROUND}


def count_values(rows: UOp, skip_nan: bool) -> UOp:
    if not (skip_nan and is_float(rows.dtype)):
        return size_as(rows.shape[-1], INT64)
    return reshape(total((~is_nan(rows)).cast(INT64), (len(rows.shape) - 1,)), rows.shape[:-1])


def nan_unless_skipped(rows: UOp, result: UOp, skip_nan: bool) -> UOp:
    """`result`, with NaN for each row that holds one, unless NaNs are skipped."""
    if skip_nan or not is_float(rows.dtype):
        return result
    found = reduce(is_nan(rows), Op.MAX, (len(rows.shape) - 1,))
    return reshape(found, rows.shape[:-1]).where(math.nan, result)


def median(rows: UOp, dtype: DType, skip_nan: bool) -> UOp:
    count = count_values(rows, skip_nan)
    if count.op is Op.CONST and count.arg % 2:
        middle = sorting.ranked(rows, count.like(count.arg // 2)).cast(dtype)
    else:
        pair = _neighbours(rows, (count - 1) >> 1, count >> 1, count)
        lower, upper = (widen(x.cast(dtype)) for x in pair)
        middle = (count & 1).eq(1).where(lower, (lower + upper) / 2).cast(dtype)
    return nan_unless_skipped(rows, middle, skip_nan)


def quantile(rows: UOp, q: UOp, method: str, dtype: DType, skip_nan: bool) -> UOp:
    """The quantiles `q` of each row. The axes of `q` come first in the result."""
    q = reshape(q, q.shape and (*q.shape, *[1] * (len(rows.shape) - 1)))
    count = count_values(rows, skip_nan)
    place = _place(q, count, method)
    rank = detach(place).apply(Op.FLOOR)
    whole, weight = rank.cast(INT64), place - rank
    if method in _ROUNDINGS or method in ("inverted_cdf", "closest_observation"):
        stays = weight.eq(0) & (whole & 1).eq(1) if method[0] == "c" else weight.eq(0)
        result = sorting.ranked(rows, _within(stays.where(whole, whole + 1), count)).cast(dtype)
        return nan_unless_skipped(rows, result, skip_nan)
    if method == "averaged_inverted_cdf":
        weight = weight.eq(0).where(0.5, weight.like(1))
    lower, upper = _neighbours(rows, whole, whole + 1, count)
    gap = (upper - lower).cast(dtype)
    forward = lower.cast(dtype) + gap * weight.cast(dtype)
    backward = upper.cast(dtype) - gap * (1 - weight).cast(dtype)
    return nan_unless_skipped(rows, (weight >= 0.5).where(backward, forward), skip_nan)


def checked(q: UOp) -> UOp:
    is_valid = reduce((q >= 0) & (q <= 1), Op.MIN, tuple(range(len(q.shape))))
    return check(q, reshape(is_valid, ()), BAD_QUANTILE)


def _place(q: UOp, count: UOp, method: str) -> UOp:
    """Where a quantile lies among the sorted values."""
    n, span = count.cast(q.dtype), (count - 1).cast(q.dtype) * q
    if method in _POSITIONS:
        alpha, beta = _POSITIONS[method]
        return n * q + (alpha + q * (1 - alpha - beta)) - 1
    if method in _ROUNDINGS:
        return span.apply(_ROUNDINGS[method])
    return {
        "linear": span,
        "midpoint": 0.5 * (span.apply(Op.FLOOR) + span.apply(Op.CEIL)),
        "inverted_cdf": n * q - 1,
        "averaged_inverted_cdf": n * q - 1,
        "closest_observation": n * q - 1 - 0.5,
    }[method]


def _within(rank: UOp, count: UOp) -> UOp:
    return rank.apply(Op.MIN, count - 1).apply(Op.MAX, 0)


def _neighbours(rows: UOp, lower: UOp, upper: UOp, count: UOp) -> list[UOp]:
    """The values of two ranks, which one selection finds."""
    which = iota((2, *[1] * max(len(lower.shape), len(rows.shape) - 1)))
    pair = sorting.ranked(rows, _within(which.eq(0).where(lower, upper), count))
    return [reshape(narrow(pair, 0, at, 1), pair.shape[1:]) for at in range(2)]
