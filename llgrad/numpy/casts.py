"""Casts to integers, with NumPy's results and errors for the numbers that don't fit.

NumPy leaves such a float to the C compiler. In practice it wraps around within the range of some
wider integer, and gives a fixed value on each side of that range, and another for NaN. The range
and the values depend on the processor, so they are found by trying the installed NumPy.
"""

import math
from functools import cache
from typing import NamedTuple

import numpy as np

from llgrad.engine.cell import this_thread
from llgrad.engine.evaluate import run_checks
from llgrad.ir.dtype import INT32, INT64, DType, is_float, is_integer, limits
from llgrad.ir.index import high
from llgrad.ir.shape import numel
from llgrad.ir.uop import UOp, const
from llgrad.lower.machine import bare_cast
from llgrad.numpy.base import SCALAR, Array, result
from llgrad.ops.bounds import bounds
from llgrad.ops.elementwise import is_nan, widen
from llgrad.ops.failures import ERRORS
from llgrad.ops.quantiles import BAD_QUANTILE
from llgrad.ops.reductions import EMPTY_REDUCTION
from llgrad.ops.wrappers import check

# A failed check in a graph always raises IndexError. `numpy_error` converts it by its message.
DOES_NOT_FIT = "a scalar that is stored in an integer array is NaN or out of bounds"

# NumPy casts this many elements at a time. For uint32, its loop over fewer gives other values.
VECTOR_LENGTH = 4


class _DoesNotFit(ValueError, OverflowError):
    """Both of the errors that NumPy raises: ValueError for NaN, and OverflowError for other
    numbers."""


def numpy_error(error: BaseException) -> BaseException:
    """The exception that NumPy raises in place of the IndexError of a failed check."""
    bad_values = [(message, ValueError) for message in (EMPTY_REDUCTION, BAD_QUANTILE)]
    for message, kind in (ERRORS | dict(bad_values) | {DOES_NOT_FIT: _DoesNotFit}).items():
        if error.args == (message,):
            return kind(message)
    return error


class _Overflow(NamedTuple):
    """How NumPy casts floats that don't fit.

    Those between `least` and `greatest` wrap around, and the others give `below`, `above` or `nan`.
    """

    least: float
    greatest: float
    below: int
    above: int
    nan: int


@cache
def _overflow(source: DType, target: DType, is_vector: bool) -> _Overflow:
    def probe(number: float) -> int:
        with np.errstate(all="ignore"):
            return int(np.full(64 if is_vector else 1, number, source).astype(target)[0])

    def edge(*ends: float) -> float:
        """The first end beyond which all floats give what infinity does."""
        sign, step = math.copysign(1, ends[-1]), 1 + float(np.finfo(source).eps)
        beyond = [probe(end * step + sign) for end in ends[:-1]]
        return next(x for k, x in enumerate(ends) if set(beyond[k:]) <= {probe(sign * math.inf)})

    least, greatest = edge(-1.0, -(2.0**31), -(2.0**63)), edge(2.0**31, 2.0**32, 2.0**63, 2.0**64)
    return _Overflow(least, greatest, *map(probe, (-math.inf, math.inf, math.nan)))


def convert(x: UOp, dtype: DType) -> UOp:
    """`x.astype(dtype)`."""
    if not (is_float(x.dtype) and is_integer(dtype)):
        return x.cast(dtype)
    found = _overflow(x.dtype, dtype, high(numel(x.shape)) >= VECTOR_LENGTH)
    x, least, greatest = widen(x), found.least, found.greatest
    is_narrow = dtype.itemsize <= 4 and least >= -(2.0**31) and greatest <= 2.0**32
    through, top = (INT32, 2.0**31) if is_narrow else (INT64, 2.0**63)
    outside = {found.below, found.above, found.nan}
    if least == -greatest and outside == {const(int(least), dtype).arg}:
        return bare_cast((abs(x) < greatest).where(x, least), through).cast(dtype)  # x86-64's way
    if greatest > top:  # the upper half of an unsigned range
        lowered = bare_cast((x < top).where(x, x - top), through)
        value = (x < top).where(lowered, lowered ^ limits(through)[0])
    else:
        value = bare_cast(x, through)
    value = (x > least).where((x < greatest).where(value, found.above), found.below)
    return (value if found.nan == found.below else is_nan(x).where(found.nan, value)).cast(dtype)


def as_element(value: Array, dtype: DType) -> UOp:
    """Convert a value that is assigned to a view, or is an item of a list.

    In those places NumPy refuses a scalar that a signed dtype can't hold. It casts anything else.
    """
    x, device = value.uop, value._cell.device
    if value._role is not SCALAR or dtype.kind != "i" or np.can_cast(x.dtype, dtype):
        return convert(x, dtype)
    least, greatest = limits(dtype)
    if is_float(x.dtype):
        x = widen(x)
        fits = (x - least > -1) & (x < greatest + 1)
    elif least <= (known := bounds(x))[0] and known[1] <= greatest:
        return x.cast(dtype)
    else:
        fits = x <= greatest if x.dtype.kind == "u" else x.cast(dtype).cast(x.dtype).eq(x)
    # In a cell, so that a trace keeps the check.
    node = result(check(x.cast(dtype), fits, DOES_NOT_FIT), device).uop
    if not this_thread.trace:
        run_checks(node, device)
    return node
