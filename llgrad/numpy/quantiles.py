"""Medians, percentiles and quantiles."""

from functools import partial
from typing import Any

import numpy as np

from llgrad.ir.dtype import FLOAT64, DType, is_float
from llgrad.ir.uop import UOp
from llgrad.numpy.base import Array, Unsupported, arranged, result
from llgrad.numpy.dispatch import deliver, implements
from llgrad.numpy.masked import compact
from llgrad.numpy.operands import as_array, is_literal, some_axes, supported
from llgrad.numpy.reductions import reduced
from llgrad.numpy.sorting import ordered
from llgrad.ops import quantiles
from llgrad.ops.axes import Axes, reduced_shape
from llgrad.ops.movement import reshape
from llgrad.ops.sorting import as_rows
from llgrad.tensor.promotion import DEFAULTS

# Before 2.4, NumPy rounds a Python number to the array's dtype before it finds a rank.
_NARROWS_Q = np.lib.NumpyVersion(np.__version__) < "2.4.0"


def _sample(a: Any) -> Array:
    compact(a := ordered(a))
    if not a.ndim or not all(a.shape):
        raise Unsupported("no axes, or no elements")
    return a  # type: ignore[no-any-return]


def _median(
    skip_nan: bool,
    a: Any,
    axis: Any = None,
    out: Any = None,
    overwrite_input: Any = False,
    keepdims: Any = False,
) -> Array:
    a = _sample(a)
    dtype = a.dtype if is_float(a.dtype) else FLOAT64

    def along(x: UOp, axes: Axes, counted: UOp | None) -> UOp:
        return reshape(
            quantiles.median(as_rows(x, axes), dtype, skip_nan), reduced_shape(x.shape, axes)
        )

    return reduced(along, a, axis, keepdims, out)


def _quantile(
    function: Any,
    a: Any,
    q: Any,
    axis: Any = None,
    out: Any = None,
    overwrite_input: Any = False,
    method: Any = "linear",
    keepdims: Any = False,
) -> Array:
    a = _sample(a)
    given, is_percent = as_array(q, a._cell.device), "percentile" in function.__name__
    # NumPy gives the dtype, and checks the method and any numbers that are known now.
    is_weak, is_known = type(q) in DEFAULTS, is_literal([q])
    example = (
        q if is_known else q.__class__(0) if is_weak else np.zeros(given.ndim * (1,), given.dtype)
    )
    dtype: DType = supported(function(np.zeros(2, a.dtype), example, method=method).dtype)
    if given.ndim > 1 or not given.size or given.dtype.kind not in "iuf":
        raise Unsupported("these quantiles")
    is_whole = not (is_float(given.dtype) or is_percent)
    node = given.uop.cast(given.dtype if is_float(given.dtype) else FLOAT64)
    if _NARROWS_Q and is_weak and is_float(a.dtype):
        node = node.cast(a.dtype)
    node = node / 100 if is_percent else node
    axes, skip_nan = some_axes(axis, a.ndim), function.__name__.startswith("nan")
    found = quantiles.quantile(
        as_rows(a.uop, axes),
        q=node if is_known else quantiles.checked(node),
        method="lower" if is_whole and method == "linear" else method,
        dtype=dtype,
        skip_nan=skip_nan,
    )
    found = reshape(found, (*node.shape, *reduced_shape(a.uop.shape, axes))) if keepdims else found
    if not given.ndim:
        return deliver(result(found, a._cell.device), out)
    rank = len(found.shape)  # NumPy's nan forms store each row's quantiles side by side
    order = (*range(1, rank), 0) if skip_nan and rank > 1 else None
    return deliver(arranged(found, a._cell.device, order), out)


implements(np.median)(partial(_median, False))
implements(np.nanmedian)(partial(_median, True))
for _function in (np.percentile, np.quantile, np.nanpercentile, np.nanquantile):
    implements(_function)(partial(_quantile, _function))
