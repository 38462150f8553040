"""The functions of `scipy.special` that are compiled."""

import inspect
import math
import sys
from functools import partial
from typing import Any

import numpy as np

from llgrad.ir.dtype import FLOAT32, FLOAT64
from llgrad.numpy.base import Array, Unsupported, fresh
from llgrad.numpy.dispatch import implements
from llgrad.numpy.masked import map_elements
from llgrad.numpy.operands import (
    as_array,
    common_dtype,
    device_of,
    integer,
    operands,
    promotes_as,
)
from llgrad.numpy.ufuncs import loop_dtypes, store
from llgrad.ops import special
from llgrad.ops.wrappers import detach

MAX_ORDER = 8  # of `polygamma`, whose code grows with the square of it

_SAME_NAME = """entr erf erfc erfcinv erfcx erfinv expit gamma gammaln log_expit log_ndtr logit ndtr
    ndtri xlog1py xlogy"""
_UFUNCS = {name: getattr(special, name) for name in _SAME_NAME.split()} | {"psi": special.digamma}


def _apply(name: str, *inputs: Any, out: Any = None, dtype: Any = None) -> Array:
    """Call one of SciPy's ufuncs, in the dtypes that its own tables choose."""
    ufunc = inspect.unwrap(getattr(sys.modules["scipy.special"], name))
    if len(inputs) != ufunc.nin:
        raise Unsupported("a positional out")
    values, device = operands(inputs)
    dtypes = loop_dtypes(
        ufunc, None if dtype is None else np.dtype(dtype), *map(promotes_as, values)
    )
    if dtypes[0] not in (FLOAT32, FLOAT64):
        raise Unsupported(f"dtype {dtypes[0]}")
    value = map_elements(_UFUNCS[name], values, dtypes, device)
    return value if out is None else store(value, out)


for _name in _UFUNCS:
    implements(f"scipy.special.{_name}")(partial(_apply, _name))


@implements("scipy.special.polygamma")
def _polygamma(n: Any, x: Any) -> Array:
    order, x = integer(n), as_array(x)
    if not 0 <= order <= MAX_ORDER or x.dtype != FLOAT64:
        raise Unsupported(f"order {order} of {x.dtype}")
    node = special.polygamma(x.uop, order) if order else special.digamma(x.uop)
    return fresh(node, device_of((x,)))


def _as_floats(*given: Any) -> list[Array]:
    """The operands in one float dtype. Narrow ones are refused: SciPy's versions disagree there."""
    values, device = operands(given)
    dtype = common_dtype(values)
    if dtype.kind not in "fi" or dtype.itemsize < 4:
        raise Unsupported(f"dtype {dtype}")
    dtype = dtype if dtype.kind == "f" else FLOAT64
    return [as_array(x, device).astype(dtype, copy=False) for x in values]


def _detached(x: Array) -> Array:
    return map_elements(detach, (x,), (x.dtype,), device_of((x,)))


def _maximum(x: Array, axis: Any) -> Array:
    """The greatest values, by which the others are shifted. No result depends on that."""
    return _detached(x.max(axis, keepdims=True))


def _finite_maximum(x: Any, axis: Any) -> Any:
    maximum = _maximum(x, axis)
    return np.where(np.isfinite(maximum), maximum, 0)


@implements("scipy.special.softmax")
def _softmax(x: Any, axis: Any = None) -> Any:
    (x,) = _as_floats(x)
    powers = np.exp(x - _maximum(x, axis))
    return powers / powers.sum(axis, keepdims=True)


@implements("scipy.special.log_softmax")
def _log_softmax(x: Any, axis: Any = None) -> Any:
    (x,) = _as_floats(x)
    shifted = x - _finite_maximum(x, axis)
    return shifted - np.log(np.exp(shifted).sum(axis, keepdims=True))


def _unshifted_sum(a: Any, weights: Any, maximum: Any, axis: Any) -> tuple[Any, Any]:
    """The sum of `weights * exp(a)`, with no exponential, and where that is right: where the sum
    is infinite or NaN, or all of its terms vanish."""
    info = np.finfo(a.dtype)
    vanishes, overflows = math.log(info.smallest_subnormal) - math.log(2), math.log(info.max)
    powers = np.where(a <= overflows, np.where(a > vanishes, info.eps, 0), a * math.inf)
    total = _detached((weights * powers).sum(axis, keepdims=True))
    return total, ~np.isfinite(total) | (maximum <= vanishes)


@implements("scipy.special.logsumexp")
def _logsumexp(
    a: Any, axis: Any = None, b: Any = None, keepdims: bool = False, return_sign: bool = False
) -> Any:
    """The greatest terms are summed apart, so that a result near 0 keeps the others' bits."""
    given = _as_floats(a) if b is None else np.broadcast_arrays(*_as_floats(a, b))
    a, *weights = map(np.atleast_1d, given)
    maximum = _finite_maximum(np.where(weights[0] == 0, -math.inf, a) if weights else a, axis)
    if weights:  # a term whose weight is 0 counts for nothing, even if it is NaN
        unshifted, is_right = _unshifted_sum(a, weights[0], maximum, axis)
        a = np.where((weights[0] == 0) & ~(a <= maximum), -math.inf, a)
    is_maximum = (a == maximum).astype(a.dtype)
    ones, rest = (
        (x * weights[0] if weights else x).sum(axis, keepdims=True)
        for x in (is_maximum, np.exp(a - maximum) - is_maximum)
    )
    total = ones + rest
    is_near_one = (ones == 1) & (rest > -1)
    is_empty = (ones == 0) & (rest == 0)  # as for a state that can't be reached. It has no slope
    size = np.where(is_near_one | is_empty, 1, abs(total) if return_sign else total)
    value = np.log1p(np.where(is_near_one, rest, 0)) + np.log(size) + maximum
    value = np.where(is_empty, -math.inf, value)
    if weights:  # SciPy takes a result that isn't finite from the plain formula
        is_kept = np.isfinite(value) | ~is_right
        total = np.where(is_kept, total, unshifted)
        value = np.where(is_kept, value, np.log(abs(unshifted) if return_sign else unshifted))
    results = [x if keepdims else x.squeeze(axis)[()] for x in (value, np.sign(total))]
    return tuple(results) if return_sign else results[0]
