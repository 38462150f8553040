"""NumPy's order of complex numbers: by the real parts, and then by the imaginary ones."""

import math

from llgrad.ir.dtype import INT32
from llgrad.ir.ops import Op
from llgrad.ir.shape import numel
from llgrad.ir.uop import UOp, complex_of, identity
from llgrad.ops import sorting
from llgrad.ops.axes import Axes
from llgrad.ops.elementwise import is_nan
from llgrad.ops.indexing import along_axis, gather
from llgrad.ops.movement import iota, reshape
from llgrad.ops.reductions import arg_extreme, reduce


def precedes(op: Op, a: UOp, b: UOp) -> UOp:
    """`a < b` or `a <= b`, as `op` is LT or LE."""
    by_real = (a.real < b.real) & ~is_nan(a.imag) & ~is_nan(b.imag)
    return by_real | (a.real.eq(b.real) & a.imag.apply(op, b.imag))


def position(z: UOp, op: Op, axes: Axes) -> UOp:
    """The first position of a NaN, or else of the MAX or the MIN."""
    leads = z.real.eq(reduce(z.real, op, axes))
    wins = leads & z.imag.eq(reduce(leads.where(z.imag, identity(op, z.imag.dtype)), op, axes))
    return arg_extreme(is_nan(z).where(2, wins.cast(INT32)), Op.MAX, axes)


def extreme(z: UOp, op: Op, axes: Axes) -> UOp:
    """The greatest or the least element, as `position` finds it."""
    shape = tuple([extent if axis in axes else 1 for axis, extent in enumerate(z.shape)])
    is_chosen = reshape(iota((numel(shape),)), shape).eq(position(z, op, axes))
    return complex_of(
        *[reduce(is_chosen.where(x, -math.inf), Op.MAX, axes) for x in (z.real, z.imag)]
    )


def argsort(z: UOp, axis: int) -> UOp:
    """A stable sort by each key in turn. Numbers with a NaN in either part come last."""
    order = sorting.argsort(z.imag, axis)
    for key in (z.real, is_nan(z)):
        step = sorting.argsort(gather(key, along_axis(order, axis)), axis)
        order = gather(order, along_axis(step, axis))
    return order


def sort(z: UOp, axis: int) -> UOp:
    return gather(z, along_axis(argsort(z, axis), axis))
