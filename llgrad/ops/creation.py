"""Values that follow from a few numbers, and so need no memory."""

import math

from llgrad.ir.dtype import FLOAT64, DType, Scalar, is_float
from llgrad.ir.ops import Shape
from llgrad.ir.uop import UOp, const
from llgrad.ops.axes import is_negative
from llgrad.ops.movement import coordinate, expand, iota


def checked(shape: Shape) -> Shape:
    if any(map(is_negative, shape)):
        raise ValueError(f"shape {shape} has a negative size")
    return shape


def full(shape: Shape, value: Scalar, dtype: DType) -> UOp:
    return expand(const(value, dtype), checked(shape))


def zeros_like(x: UOp) -> UOp:
    return expand(const(0, x.dtype), x.shape)


def eye(rows: int, columns: int, dtype: DType) -> UOp:
    shape = checked((rows, columns))
    return coordinate(shape, 0).eq(coordinate(shape, 1)).cast(dtype)


def arange(start: float, stop: float, step: float, dtype: DType) -> UOp:
    if step == 0 or not all(map(math.isfinite, (start, stop, step))):
        raise ValueError(f"can't count from {start} to {stop} in steps of {step}")
    if isinstance(start, int) and isinstance(stop, int) and isinstance(step, int):
        values = iota(checked((max(0, -((start - stop) // step)),)))
    else:
        values = iota(checked((max(0, math.ceil((stop - start) / step)),))).cast(FLOAT64)
    values = values if step == 1 else values * step
    return (values if start == 0 else values + start).cast(dtype)


def linspace(start: float, stop: float, count: int, dtype: DType) -> UOp:
    """Each half counts from its own end, so that both ends are exact."""
    position = iota(checked((count,)))
    step = (stop - start) / max(count - 1, 1)
    working = dtype if is_float(dtype) and dtype.itemsize >= 4 else FLOAT64
    rising = position.cast(working) * step + start
    falling = stop - (count - 1 - position).cast(working) * step
    return (position < max(count // 2, 1)).where(rising, falling).cast(dtype)
