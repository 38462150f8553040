"""Sort keys: values as integers in the same order, and back. NaN is last, and -0.0 is below 0."""

from llgrad.ir.dtype import BOOL, INT32, SIGNED, DType, is_float, limits
from llgrad.ir.uop import UOp


def encoded(x: UOp) -> UOp:
    """The sort key of `x`, as an int32 or an int64. All NaNs have the same key."""
    signed = SIGNED[x.dtype.itemsize]
    key = x.cast(INT32) if x.dtype == BOOL else _recoded(x.bitcast(signed), x.dtype)
    key = x.ne(x).where(limits(signed)[1], key) if is_float(x.dtype) else key
    return key.cast(INT32) if signed.itemsize < 4 else key


def decoded(key: UOp, dtype: DType) -> UOp:
    """The value of `dtype` that has this key."""
    if dtype == BOOL:
        return key.ne(0)
    return _recoded(key.cast(SIGNED[dtype.itemsize]), dtype).bitcast(dtype)


def _recoded(bits: UOp, dtype: DType) -> UOp:
    """From a value's bits to its key, or back."""
    least, greatest = limits(bits.dtype)
    if is_float(dtype):
        return (bits < 0).where(bits ^ greatest, bits)
    return bits ^ least if dtype.kind == "u" else bits
