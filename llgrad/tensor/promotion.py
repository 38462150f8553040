"""PyTorch's rules for the dtype of a result.

The kinds rank bool < integer < float < complex. A scalar, or a tensor with no axes, matters only if
its kind is above that of the other operands.
"""

from collections.abc import Iterable
from functools import cache
from typing import Any

import numpy as np

from llgrad.ir.dtype import (
    BOOL,
    COMPLEX64,
    FLOAT32,
    INT64,
    DType,
    Scalar,
    as_dtype,
    complex_dtype,
    is_complex,
    is_float,
    is_half,
    is_inexact,
    limits,
    real_dtype,
)
from llgrad.ir.uop import UOp, const

_RANKS = {"b": 0, "i": 1, "u": 1, "f": 2, "V": 2, "c": 3}
DEFAULTS: dict[type, DType] = {bool: BOOL, int: INT64, float: FLOAT32, complex: COMPLEX64}


def rank(dtype: DType) -> int:
    return _RANKS[dtype.kind]


@cache
def promote(a: DType, b: DType) -> DType:
    if is_complex(a) or is_complex(b):
        return complex_dtype(floating(promote(real_dtype(a), real_dtype(b))))
    if a == b or _RANKS[a.kind] != _RANKS[b.kind]:
        return a if _RANKS[a.kind] >= _RANKS[b.kind] else b
    if is_float(a):
        return FLOAT32 if a.itemsize == b.itemsize else a if a.itemsize > b.itemsize else b
    common = np.promote_types(a, b)
    if is_float(common):
        raise TypeError(f"no integer holds both {a} and {b}: cast one of them")
    return common


def result_type(operands: Iterable[UOp | Scalar]) -> DType:
    tiers: list[DType | None] = [None, None, None]  # with axes, without axes, Python scalars
    for operand in operands:
        if isinstance(operand, UOp):
            tier, dtype = 0 if operand.shape else 1, operand.dtype
        else:
            tier, dtype = 2, DEFAULTS[type(operand)]
        known = tiers[tier]
        tiers[tier] = dtype if known is None or known is dtype else promote(known, dtype)
    result = None
    for found in tiers:
        if found is not None and (result is None or _RANKS[found.kind] > _RANKS[result.kind]):
            # Only a complex number outranks a float, whose precision it takes.
            result = complex_dtype(result) if result is not None and is_float(result) else found
    assert result is not None
    return result


def floating(dtype: DType) -> DType:
    return dtype if is_inexact(dtype) else FLOAT32


def half_name(spelling: Any) -> str:
    """The name of a dtype, which must be one of the halves."""
    if not is_half(dtype := as_dtype(spelling)):
        raise TypeError(f"mixed precision is in bfloat16 or float16, not {dtype.name}")
    return dtype.name


def accumulating(dtype: DType) -> DType:
    """The dtype of a sum or a product."""
    return dtype if is_inexact(dtype) or (dtype.kind, dtype.itemsize) == ("u", 8) else INT64


def fits(value: Scalar, dtype: DType) -> bool:
    low, high = limits(real_dtype(dtype))
    return dtype.kind not in "iu" or low <= value <= high


def as_node(operand: UOp | Scalar, dtype: DType) -> UOp:
    if isinstance(operand, UOp):
        return operand.cast(dtype)
    if hasattr(operand, "as_node"):  # a number that a jitted function gets at run time
        return operand.as_node(dtype)  # type: ignore[no-any-return]
    if type(operand) is int and not -(2**63) <= operand < 2**64 and not is_inexact(dtype):
        raise OverflowError(f"{operand} is too large for {dtype}")
    return const(operand, dtype)
