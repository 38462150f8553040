"""Lazy, compiled arrays that behave as NumPy's, and the Array API standard's namespace.

NumPy's own functions take Arrays too, so only `array` and the standard's names are here.
"""

import sys as _sys
import typing as _typing

import numpy as _np

from llgrad.numpy import fft, linalg, methods, standard
from llgrad.numpy.base import Array
from llgrad.numpy.standard import (
    argsort,
    broadcast_arrays,
    clip,
    count_nonzero,
    expm1,
    finfo,
    from_dlpack,
    meshgrid,
    sort,
    unique_values,
)

__array_api_version__ = "2024.12"
__array_namespace_info__ = standard.NamespaceInfo
methods.install_namespace(_sys.modules[__name__])

_UNCHANGED = """
    bool int8 int16 int32 int64 uint8 uint16 uint32 uint64 float16 float32 float64 complex64
    complex128
    e inf nan newaxis pi isdtype
"""
_FUNCTIONS = """
    abs acos acosh add all any arange argmax argmin array asarray asin asinh astype atan atan2
    atanh bitwise_and bitwise_invert bitwise_left_shift bitwise_or bitwise_right_shift bitwise_xor
    broadcast_to can_cast ceil concat conj copysign cos cosh cumulative_prod
    cumulative_sum diff divide empty empty_like equal exp expand_dims eye flip floor
    floor_divide full full_like greater greater_equal hypot iinfo imag isfinite isinf isnan less
    less_equal linspace log log10 log1p log2 logaddexp logical_and logical_not logical_or
    logical_xor matmul matrix_transpose max maximum mean min minimum moveaxis multiply negative
    nextafter nonzero not_equal ones ones_like permute_dims positive pow prod real reciprocal
    remainder repeat reshape result_type roll round searchsorted sign signbit sin sinh sqrt square
    squeeze stack std subtract sum take take_along_axis tan tanh tensordot tile tril triu trunc
    unique_all unique_counts unique_inverse unstack var vecdot where zeros zeros_like
"""
_FROM_NUMPY = {
    **{name: getattr(_np, name) for name in _UNCHANGED.split()},
    **{name: standard.on_arrays(getattr(_np, name)) for name in _FUNCTIONS.split()},
}
globals().update(_FROM_NUMPY)

__all__ = [
    "Array",
    "argsort",
    "broadcast_arrays",
    "clip",
    "count_nonzero",
    "expm1",
    "fft",
    "finfo",
    "from_dlpack",
    "linalg",
    "meshgrid",
    "sort",
    "unique_values",
]
__all__ += list(_FROM_NUMPY)

if _typing.TYPE_CHECKING:

    def __getattr__(name: str) -> _typing.Any: ...
