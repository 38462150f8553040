"""Reductions, scans and what is built from them. Reduced axes stay, with extent 1."""

import math

from llgrad.ir.dtype import BOOL, INT64, DType, is_complex, is_float, real_dtype
from llgrad.ir.index import as_value, nonnegative
from llgrad.ir.ops import Op, Reduction, Shape, Size
from llgrad.ir.shape import numel
from llgrad.ir.uop import UOp, const
from llgrad.ops.axes import Axes, static
from llgrad.ops.elementwise import (
    is_infinite,
    is_nan,
    logaddexp,
    rsqrt,
    safe_root,
    squared_size,
    widen,
    widened,
)
from llgrad.ops.movement import iota, narrow, pad, reshape
from llgrad.ops.wrappers import check, detach, with_gradient

EMPTY_REDUCTION = "zero-size array to a reduction operation which has no identity"


def combining(combine: Op, dtype: DType) -> Op:
    """The operation that combines values of a dtype. For bools, ADD is MAX and MUL is MIN."""
    return {Op.ADD: Op.MAX, Op.MUL: Op.MIN}.get(combine, combine) if dtype == BOOL else combine


def reduce(x: UOp, combine: Op, axes: Axes) -> UOp:
    """Combine along ascending `axes` by ADD, MUL, MAX or MIN. No elements give the identity."""
    return _accumulate(Op.REDUCE, x, combine, axes)


def scan(x: UOp, combine: Op, axis: int) -> UOp:
    """Each element combined with those before it."""
    return _accumulate(Op.SCAN, x, combine, (axis,) if x.shape else ())


def _accumulate(op: Op, x: UOp, combine: Op, axes: Axes) -> UOp:
    axes = tuple([axis for axis in axes if x.shape[axis] != 1])
    if not axes:
        return x
    wide, combine = widen(x), combining(combine, x.dtype)
    return UOp(op, wide.dtype, (wide,), Reduction(combine, axes)).cast(x.dtype)


def total(x: UOp, axes: Axes) -> UOp:
    return reduce(x, Op.ADD, axes)


def reduce_all(x: UOp, combine: Op) -> UOp:
    """Every element combined, as a scalar."""
    return reshape(reduce(x, combine, tuple(range(len(x.shape)))), ())


def sum_to(x: UOp, shape: Shape) -> UOp:
    """The adjoint of broadcasting `shape` to `x`'s."""
    if x.shape == shape:
        return x
    aligned = (1,) * (len(x.shape) - len(shape)) + shape
    return reshape(total(x, tuple([axis for axis, n in enumerate(aligned) if n == 1])), shape)


def count(x: UOp, axes: Axes) -> Size:
    return numel(tuple([x.shape[axis] for axis in axes]))


def size_as(size: Size, dtype: DType) -> UOp:
    return const(size, dtype) if isinstance(size, int) else as_value(size).cast(dtype)


def extreme(x: UOp, combine: Op, axes: Axes) -> UOp:
    """The MAX or MIN along some axes, which raises if they are empty."""
    if count(x, axes) == 0:
        raise ValueError(f"{combine.name.lower()} over an empty axis of shape {x.shape}")
    return check(reduce(x, combine, axes), nonnegative(count(x, axes) - 1), EMPTY_REDUCTION)


def arg_extreme(x: UOp, combine: Op, axes: Axes) -> UOp:
    """The first position of the MAX or MIN, or of a NaN, counted row-major within `axes`."""
    x = widen(detach(x))
    found = x.eq(extreme(x, combine, axes))
    if is_float(x.dtype):
        found = found | is_nan(x)
    shape = tuple([extent if axis in axes else 1 for axis, extent in enumerate(x.shape)])
    positions = reshape(iota((numel(shape),)), shape)
    return reduce(found.where(positions, size_as(numel(shape) - 1, INT64)), Op.MIN, axes)


@widened
def mean(x: UOp, axes: Axes) -> UOp:
    return total(x, axes) / size_as(count(x, axes), x.dtype)


@widened
def variance(x: UOp, axes: Axes, correction: float = 0) -> UOp:
    centered = x - mean(x, axes)
    elements = count(x, axes)
    if isinstance(elements, int):
        freedom = const(max(elements - correction, 0), real_dtype(x.dtype))
    else:
        freedom = (size_as(elements, real_dtype(x.dtype)) - correction).apply(Op.MAX, 0)
    return total(squared_size(centered), axes) / freedom


@widened
def deviation(x: UOp, axes: Axes, correction: float = 0) -> UOp:
    return safe_root(variance(x, axes, correction))


@widened
def normalize(x: UOp, axes: Axes, epsilon: float) -> UOp:
    """(x - mean) / sqrt(variance + epsilon), as in layer, batch and group normalization."""
    if is_complex(x.dtype):
        raise TypeError("normalization is not defined for complex numbers")
    scale = rsqrt(variance(x, axes) + epsilon)
    return with_gradient((x - mean(x, axes)) * scale, (x, scale), _normalize_gradient, axes)


def _normalize_gradient(node: UOp, gradient: UOp, axes: Axes) -> tuple[UOp, None]:
    scale = node.src[2]
    return (gradient - mean(gradient, axes) - node * mean(gradient * node, axes)) * scale, None


def _minus_max(x: UOp, axes: Axes) -> UOp:
    return x - reduce(x, Op.MAX, axes)


@widened
def softmax(x: UOp, axes: Axes) -> UOp:
    weights = _minus_max(x, axes).apply(Op.EXP)
    return with_gradient(weights * (1 / total(weights, axes)), (x,), _softmax_gradient, axes)


def _softmax_gradient(node: UOp, gradient: UOp, axes: Axes) -> tuple[UOp]:
    return (node * (gradient - total(gradient * node, axes)),)


@widened
def log_softmax(x: UOp, axes: Axes) -> UOp:
    shifted = _minus_max(x, axes)
    value = shifted - total(shifted.apply(Op.EXP), axes).apply(Op.LOG)
    return with_gradient(value, (x,), _log_softmax_gradient, axes)


def _log_softmax_gradient(node: UOp, gradient: UOp, axes: Axes) -> tuple[UOp]:
    return (gradient - node.apply(Op.EXP) * total(gradient, axes),)


@widened
def logsumexp(x: UOp, axes: Axes) -> UOp:
    largest = reduce(detach(x), Op.MAX, axes)
    largest = is_infinite(largest).where(0, largest)
    return total((x - largest).apply(Op.EXP), axes).apply(Op.LOG) + largest


@widened
def logcumsumexp(x: UOp, axis: int) -> UOp:
    """log(cumsum(exp(x))), in passes that each double the terms that an element has summed."""
    length = static(x.shape[axis]) if x.shape else 0
    for step in range(max(length - 1, 0).bit_length()):
        widths = [(1 << step if k == axis else 0, 0) for k in range(len(x.shape))]
        x = logaddexp(x, narrow(pad(x, widths, fill=-math.inf), axis, 0, length))
    return x


def vector_norm(x: UOp, axes: Axes, order: float) -> UOp:
    """The vector norm of an order along some axes. Its gradient is 0 at the zero vector."""
    wide = widen(x)
    if order == 2:
        norm = safe_root(total(squared_size(wide), axes))
    elif math.isinf(order):
        norm = extreme(abs(wide), Op.MAX if order > 0 else Op.MIN, axes)
    elif order in (0, 1):
        norm = total(abs(wide) if order else wide.ne(0).cast(real_dtype(wide.dtype)), axes)
    else:
        norm = _power_of_size(total(_power_of_size(abs(wide), order), axes), 1 / order)
    return norm.cast(real_dtype(x.dtype))


def _power_of_size(x: UOp, exponent: float) -> UOp:
    """A power of a non-negative x, with no gradient at 0, where the slope may be infinite."""
    at_zero = 0 if exponent > 0 else math.inf
    return x.eq(0).where(at_zero, x.eq(0).where(1, x).apply(Op.POW, exponent))
