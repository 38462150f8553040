"""Element types. They are NumPy's; bfloat16 comes from ml_dtypes, imported on first use."""

import math
import struct
from functools import cache
from typing import Any

import numpy as np

DType = np.dtype[Any]
Scalar = bool | int | float

BOOL: DType = np.dtype(np.bool_)
INT8: DType = np.dtype(np.int8)
INT16: DType = np.dtype(np.int16)
INT32: DType = np.dtype(np.int32)
INT64: DType = np.dtype(np.int64)
UINT8: DType = np.dtype(np.uint8)
UINT16: DType = np.dtype(np.uint16)
UINT32: DType = np.dtype(np.uint32)
UINT64: DType = np.dtype(np.uint64)
FLOAT16: DType = np.dtype(np.float16)
FLOAT32: DType = np.dtype(np.float32)
FLOAT64: DType = np.dtype(np.float64)
COMPLEX64: DType = np.dtype(np.complex64)
COMPLEX128: DType = np.dtype(np.complex128)
VOID: DType = np.dtype("S0")  # the dtype of a statement, which has no value
POINTER: DType = np.dtype(object)  # an address, which a routine may carry round a loop

SIGNED = {1: INT8, 2: INT16, 4: INT32, 8: INT64}  # by size in bytes
UNSIGNED = {1: UINT8, 2: UINT16, 4: UINT32, 8: UINT64}

_INEXACT = (FLOAT16, FLOAT32, FLOAT64, COMPLEX64, COMPLEX128)
_SUPPORTED = {dtype: dtype for dtype in (BOOL, *SIGNED.values(), *UNSIGNED.values(), *_INEXACT)}


@cache
def bfloat16() -> DType:
    import ml_dtypes

    dtype: DType = np.dtype(ml_dtypes.bfloat16)
    return dtype


def as_dtype(spelling: Any) -> DType:
    """The element type that `spelling` names, in native byte order, or a TypeError."""
    if isinstance(spelling, str) and spelling == "bfloat16":
        return bfloat16()
    dtype = np.dtype(spelling)
    if (known := _SUPPORTED.get(dtype if dtype.isnative else dtype.newbyteorder())) is not None:
        return known
    if dtype.name == "bfloat16":
        return bfloat16()
    raise TypeError(
        f"unsupported dtype {dtype}: use bool, an integer, a float of 16 to 64 bits, "
        "complex64 or complex128"
    )


def is_float(dtype: DType) -> bool:
    return dtype.kind in "fV"  # NumPy files bfloat16 under V


def is_complex(dtype: DType) -> bool:
    return dtype.kind == "c"


def is_inexact(dtype: DType) -> bool:
    """Whether it is a float or is complex."""
    return dtype.kind in "fVc"


def real_dtype(dtype: DType) -> DType:
    """The dtype of a complex number's parts. A real dtype is returned unchanged."""
    return dtype if dtype.kind != "c" else FLOAT32 if dtype.itemsize == 8 else FLOAT64


def complex_dtype(dtype: DType) -> DType:
    """The narrowest complex dtype that holds a float, or a complex number."""
    return COMPLEX128 if real_dtype(dtype).itemsize == 8 else COMPLEX64


def is_half(dtype: DType) -> bool:
    return dtype.itemsize == 2 and is_float(dtype)


def is_integer(dtype: DType) -> bool:
    return dtype.kind in "iu"


@cache
def limits(dtype: DType) -> tuple[Scalar, Scalar]:
    """The least and the greatest value, which are infinite for a float."""
    if is_float(dtype):
        return -math.inf, math.inf
    if dtype == BOOL:
        return False, True
    bits = 8 * dtype.itemsize
    return (0, 2**bits - 1) if dtype.kind == "u" else (-(2 ** (bits - 1)), 2 ** (bits - 1) - 1)


def convert(value: Scalar, dtype: DType) -> Scalar:
    """Cast a Python scalar to `dtype`: floats round or saturate, and integers wrap."""
    if is_float(dtype):
        return _round(float(value), dtype)
    if dtype == BOOL:
        return bool(value)
    low, high = limits(dtype)
    if isinstance(value, float):
        return 0 if math.isnan(value) else int(max(low, min(high, value)))
    return int((value - low) % (high - low + 1) + low)


def exact_text(value: Scalar) -> str:
    """The `repr` of a scalar, but with the sign of a NaN."""
    return "-nan" if value != value and math.copysign(1, value) < 0 else repr(value)


# For each float narrower than Python's: significant bits, and the least and greatest exponent.
_FORMATS = {"e": (11, -13, 16), "E": (8, -125, 128), "f": (24, -125, 128)}
_SINGLE = struct.Struct("f")


def _round(value: float, dtype: DType) -> float:
    if dtype.itemsize == 8 or not math.isfinite(value):
        return value
    if dtype is FLOAT32 and abs(value) < 3e38:  # the usual case, four times faster
        return _SINGLE.unpack(_SINGLE.pack(value))[0]  # type: ignore[no-any-return]
    bits, least, greatest = _FORMATS[dtype.char]
    exponent = math.frexp(value)[1]
    unit = 2.0 ** (max(exponent, least) - bits)
    size = round(abs(value) / unit) * unit
    return math.copysign(size if size < 2.0**greatest else math.inf, value)
