"""Values that follow from a few numbers, and so need no memory."""

import math

from llgrad.ir.dtype import BOOL, FLOAT32, FLOAT64, DType, Scalar, is_float
from llgrad.ir.ops import Shape, Size
from llgrad.ir.uop import UOp, const
from llgrad.ops.axes import is_negative
from llgrad.ops.movement import coordinate, expand, iota

_FIXED_BITS = 62  # of an int64, which leaves room for the sign and for rounding up


def checked(shape: Shape) -> Shape:
    if any(map(is_negative, shape)):
        raise ValueError(f"shape {shape} has a negative size")
    return shape


def full(shape: Shape, value: Scalar, dtype: DType) -> UOp:
    return expand(const(value, dtype), checked(shape))


def zeros_like(x: UOp) -> UOp:
    return expand(const(0, x.dtype), x.shape)


def eye(rows: Size, columns: Size, dtype: DType) -> UOp:
    shape = checked((rows, columns))
    return coordinate(shape, 0).eq(coordinate(shape, 1)).cast(dtype)


def arange(start: float, stop: float, step: float, dtype: DType) -> UOp:
    if step == 0 or not all(map(math.isfinite, (start, stop, step))):
        raise ValueError(f"can't count from {start} to {stop} in steps of {step}")
    if isinstance(start, int) and isinstance(stop, int) and isinstance(step, int):
        count = -((start - stop) // step)
    else:
        count = math.ceil((stop - start) / step)
    return _progression(start, step, max(count, 0), dtype)


def linspace(start: float, stop: float, count: int, dtype: DType) -> UOp:
    """Evenly spaced values. Each half counts from its own end, so that both ends are exact."""
    position = iota(checked((count,)))
    step = (stop - start) / max(count - 1, 1)
    if not is_float(dtype) and math.isfinite(step):
        return _progression(start, step, count, dtype)
    working = FLOAT64 if dtype == FLOAT64 else FLOAT32
    rising = position.cast(working) * step + start
    falling = stop - (count - 1 - position).cast(working) * step
    return (position < max(count // 2, 1)).where(rising, falling).cast(dtype)


def _progression(start: float, step: float, count: int, dtype: DType) -> UOp:
    """`start + position * step` to float64's accuracy, using float64 only for a float64 result."""
    values = iota(checked((count,)))
    is_whole = start % 1 == step % 1 == 0 and abs(start) + abs(step) * count < 2**63
    if is_whole or (isinstance(start, int) and isinstance(step, int)):
        start, step = int(start), int(step)
    elif dtype == FLOAT64:
        values = values.cast(FLOAT64)
    else:
        return _in_fixed_point(start, step, count, dtype)
    values = values if step == 1 else values * step
    return (values if start == 0 else values + start).cast(dtype)


def _in_fixed_point(start: float, step: float, count: int, dtype: DType) -> UOp:
    """A progression in int64s that count units of 2**-point."""
    # Counted from the value nearest to 0, so that no other loses bits by cancelling.
    origin = round(max(min(-start / step, count - 1), 0)) if step else 0
    nearest, position = origin * step + start, iota((count,)) - origin
    point = _FIXED_BITS - math.frexp(abs(nearest) + abs(step) * count)[1]
    units = position * round(math.ldexp(step, point)) + round(math.ldexp(nearest, point))
    if not is_float(dtype) and dtype != BOOL and point > 0:
        # Ten steps of 0.7 must reach 7, though the float is a little less than 0.7.
        slack = min(count + (1 << _FIXED_BITS - 52), 1 << max(point - 4, 0))
        whole = (abs(units) + slack) >> min(point, 63)
        return (units < 0).where(-whole, whole).cast(dtype)
    # In two factors, since one could be too small for float32.
    values = units.cast(FLOAT32) * 2.0 ** -(point // 2) * 2.0 ** (point // 2 - point)
    return position.eq(0).where(const(nearest, FLOAT32), values).cast(dtype)
