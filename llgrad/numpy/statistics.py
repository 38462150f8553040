"""Weighted means and covariances."""

from typing import Any

import numpy as np

from llgrad.ir.dtype import FLOAT64, INT64
from llgrad.numpy.base import Array, Unsupported
from llgrad.numpy.dispatch import implements
from llgrad.numpy.host_calls import read_integer
from llgrad.numpy.joining import concatenate
from llgrad.numpy.operands import arrays, as_array, common_dtype, integer, one_axis
from llgrad.numpy.shapes import atleast_2d, diagonal
from llgrad.numpy.ufuncs import apply


@implements(np.average)
def _average(a: Any, axis: Any = None, weights: Any = None, *, keepdims: Any = False) -> Any:
    if weights is None:
        return as_array(a).mean(axis, keepdims=keepdims)
    a, weights = arrays(a, weights)
    if weights.shape != a.shape:
        axis = one_axis(axis, a.ndim)
        if weights.shape != (a.shape[axis],):
            raise Unsupported("weights of another shape")
        weights = weights.reshape([n if k == axis else 1 for k, n in enumerate(a.shape)])
    dtype = common_dtype((a, weights))
    dtype = dtype if a.dtype.kind in "fc" else np.result_type(dtype, FLOAT64)
    scale = weights.sum(axis, dtype, keepdims=keepdims)
    vanishes = apply(np.equal, scale, 0).any().uop.cast(INT64)
    if read_integer("np.average, which checks its weights", vanishes, a._cell.device):
        raise Unsupported("weights that sum to zero")
    return apply(np.multiply, a, weights, dtype=dtype).sum(axis, keepdims=keepdims) / scale


def _variables(a: Array, rowvar: Any) -> Array:
    """The data as a matrix with a row for each variable."""
    if a.ndim > 2 or not a.size or (a.ndim == 2 and not rowvar and len(a) == 1):
        raise Unsupported("this shape")  # NumPy's versions differ on the last
    return atleast_2d(a if rowvar else a.T).astype(np.result_type(a.dtype, FLOAT64), copy=False)  # type: ignore[no-any-return]


@implements(np.cov)
def _cov(m: Any, y: Any = None, rowvar: Any = True, bias: Any = False, ddof: Any = None) -> Any:
    x, *others = [_variables(a, rowvar) for a in (arrays(m) if y is None else arrays(m, y))]
    x = concatenate([x, *others]) if others else x
    freedom = x.shape[1] - (int(not bias) if ddof is None else integer(ddof))
    if freedom <= 0:
        raise Unsupported("too few observations")
    centered = x - x.mean(1, keepdims=True)
    return (centered @ centered.T.conj() * (1 / freedom)).squeeze()


@implements(np.corrcoef)
def _corrcoef(x: Any, y: Any = None, rowvar: Any = True) -> Any:
    covariance = _cov(x, y, rowvar)
    if not covariance.ndim:
        return covariance / covariance
    deviations = apply(np.sqrt, diagonal(covariance))
    return (covariance / deviations[:, None] / deviations).clip(-1, 1)
