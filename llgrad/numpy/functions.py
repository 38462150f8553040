"""Elementwise functions that aren't ufuncs, and formulas that are built from other functions."""

import math
from typing import Any

import numpy as np

from llgrad.ir.dtype import BOOL, FLOAT64, is_complex, limits
from llgrad.ir.ops import Op
from llgrad.ir.uop import UOp, complex_of
from llgrad.numpy.base import WRITABLE, Array, Unsupported, arranged, fresh
from llgrad.numpy.creation import asarray, full_like
from llgrad.numpy.dispatch import deliver, implements
from llgrad.numpy.joining import concatenate
from llgrad.numpy.layout import named_order
from llgrad.numpy.masked import map_elements
from llgrad.numpy.operands import (
    arrays,
    as_array,
    common_dtype,
    device_of,
    integer,
    node_of,
    one_axis,
    operands,
)
from llgrad.numpy.selections import nonzero
from llgrad.numpy.shapes import broadcast_to
from llgrad.numpy.ufuncs import apply, store
from llgrad.ops import elementwise
from llgrad.ops.wrappers import detach, with_gradient

SINC_POWERS = {4: 10, 8: 18}  # terms of the Taylor series of sinc's derivatives, by a float's bytes


@implements(np.where)
def where(condition: Any, /, *branches: Any) -> Any:
    if not branches:
        return nonzero(condition)
    if len(branches) != 2:
        raise Unsupported("one branch")
    values, device = operands((condition, *branches))
    dtype = common_dtype(values[1:])
    chosen = map_elements(UOp.where, values, (BOOL, dtype, dtype), device)
    chosen._role = WRITABLE
    return chosen


@implements(np.select)
def _select(condlist: Any, choicelist: Any, default: Any = 0) -> Array:
    conditions = arrays(*condlist)
    (*choices, default, _), device = operands((*choicelist, default, conditions[0]))
    if any(condition.dtype != BOOL for condition in conditions):
        raise Unsupported("conditions that aren't bools")
    dtype = common_dtype((*choices, default))
    node = node_of(default, dtype)
    for condition, choice in zip(conditions[::-1], choices[::-1], strict=True):
        node = condition.uop.where(node_of(choice, dtype), node)
    return fresh(node, device)


_ABSENT: Any = object()


@implements(np.clip)
def _clip(
    a: Any, a_min: Any = _ABSENT, a_max: Any = _ABSENT, out: Any = None, **named: Any
) -> Array:
    if a_min is _ABSENT and a_max is _ABSENT:
        return clip(a, out=out, **named)
    if a_min is _ABSENT or a_max is _ABSENT:
        raise Unsupported("one bound")
    return clip(a, a_min, a_max, out, **named)


def clip(a: Any, min: Any = None, max: Any = None, out: Any = None) -> Array:
    a = as_array(a)
    if a.dtype.kind in "iu":  # a Python integer beyond the dtype's range is no bound
        least, greatest = limits(a.dtype)
        min = None if type(min) is int and min <= least else min
        max = None if type(max) is int and max >= greatest else max
    if min is None and max is None:
        return apply(np.positive, a, out=out)
    values, device = operands([x for x in (a, min, max) if x is not None])

    def build(x: UOp, *bounds: UOp) -> UOp:
        return elementwise.clamp(
            x, None if min is None else bounds[0], None if max is None else bounds[-1]
        )

    clipped = map_elements(build, values, [common_dtype(values)] * len(values), device)
    return clipped if out is None else store(clipped, out)


def _joined(real: Array, imag: Array) -> Array:
    return map_elements(complex_of, (real, imag), (real.dtype,) * 2, device_of((real,)))


@implements(np.angle)
def _angle(z: Any, deg: Any = False) -> Array:
    z = as_array(z)
    angle = apply(np.arctan2, z.imag, z.real) if is_complex(z.dtype) else apply(np.arctan2, 0, z)
    return angle * (180 / math.pi) if deg else angle


implements(np.iscomplex)(lambda x: apply(np.not_equal, as_array(x).imag, 0))
implements(np.isreal)(lambda x: apply(np.equal, as_array(x).imag, 0))


@implements(np.round, np.around)
def round_(a: Any, decimals: Any = 0, out: Any = None) -> Array:
    a, decimals = as_array(a), integer(decimals)
    if a.dtype.kind in "iu" and decimals >= 0:
        is_copy = np.round(integers := np.arange(1)) is not integers  # from NumPy 2.4 on
        return deliver(apply(np.positive, a) if is_copy else a, out)
    if is_complex(a.dtype):
        return deliver(_joined(round_(a.real, decimals), round_(a.imag, decimals)), out)
    if a.dtype.kind != "f" or abs(decimals) > 22:  # beyond that, powers of ten aren't exact
        raise Unsupported(f"{decimals} decimals of {a.dtype}")
    scale = 10.0 ** abs(decimals)
    if decimals == 0:
        return deliver(np.rint(a), out)
    return deliver(np.rint(a * scale) / scale if decimals > 0 else np.rint(a / scale) * scale, out)


@implements(np.nan_to_num)
def _nan_to_num(x: Any, *, nan: Any = 0.0, posinf: Any = None, neginf: Any = None) -> Array:
    x = as_array(x)
    if is_complex(x.dtype):
        return _joined(
            *[_nan_to_num(y, nan=nan, posinf=posinf, neginf=neginf) for y in (x.real, x.imag)]
        )
    if x.dtype.kind != "f":
        return x.copy("K")[()]  # type: ignore[no-any-return]
    largest = float(np.finfo(x.dtype).max)
    fills = nan, largest if posinf is None else posinf, -largest if neginf is None else neginf
    values, device = operands((x, *fills))

    def build(x: UOp, nan: UOp, high: UOp, low: UOp) -> UOp:
        return x.ne(x).where(nan, x.eq(math.inf).where(high, x.eq(-math.inf).where(low, x)))

    return map_elements(build, values, [x.dtype] * 4, device)


@implements(np.isclose)
def _isclose(a: Any, b: Any, rtol: Any = 1e-5, atol: Any = 1e-8, equal_nan: bool = False) -> Array:
    (a, b), _ = operands((a, b))
    b = b.astype(common_dtype((b, 1.0))) if isinstance(b, Array) else b + 0.0
    near = apply(np.less_equal, abs(a - b), atol + rtol * abs(b))
    close: Array = near & (abs(b) < math.inf) | apply(np.equal, a, b)
    return apply(np.logical_or, close, (a != a) & (b != b)) if equal_nan else close


@implements(np.allclose)
def _allclose(*args: Any, **kwargs: Any) -> bool:
    return bool(_isclose(*args, **kwargs).all())


@implements(np.sinc)
def _sinc(x: Any) -> Array:
    angle = math.pi * as_array(x)
    return map_elements(_sine_ratio, (angle,), (angle.dtype,), device_of((angle,)))


def _sine_ratio(t: UOp, order: int = 0) -> UOp:
    """sin(t) / t, or its derivative of some order."""
    if order == 0:
        return with_gradient(t.eq(0).where(1, t.apply(Op.SIN) / t), (t,), _sine_ratio_gradient, 0)
    value = t.apply(Op.SIN) * (1 / t)
    for n in range(1, order + 1):  # the nth derivative of t * value = sin(t)
        wave = t.apply(Op.COS if n % 2 else Op.SIN)
        value = ((wave if n % 4 < 2 else -wave) - (value * n if n > 1 else value)) * (1 / t)
    # Near 0 that formula cancels, so use the series.
    powers = range(order % 2, SINC_POWERS[t.dtype.itemsize], 2)
    terms = [(-1) ** ((k + order) // 2) / (math.factorial(k) * (k + order + 1)) for k in powers]
    series = t.like(terms.pop())
    while terms:
        series = series.apply(Op.FMA, t * t, terms.pop())
    value = (abs(t) < 1).where(series * t if order % 2 else series, value)
    return with_gradient(value, (t,), _sine_ratio_gradient, order)


def _sine_ratio_gradient(node: UOp, gradient: UOp, order: int) -> tuple[UOp]:
    return (gradient * _sine_ratio(elementwise.widen(node.src[1]), order + 1).cast(node.dtype),)


def _part(a: Array, axis: int, start: int | None, stop: int | None) -> Array:
    return a[(*[slice(None)] * axis, slice(start, stop))]


@implements(np.diff)
def _diff(
    a: Any, n: Any = 1, axis: Any = -1, prepend: Any = _ABSENT, append: Any = _ABSENT
) -> Array:
    if integer(n) <= 0:
        raise Unsupported(f"n={n}")
    axis = one_axis(axis, (a := as_array(a)).ndim)
    pieces = arrays(*[x for x in (prepend, a, append) if x is not _ABSENT])
    if len(pieces) > 1:
        edge = (*a.shape[:axis], 1, *a.shape[axis + 1 :])
        a = concatenate([x if x.ndim else broadcast_to(x, edge) for x in pieces], axis)
    for _ in range(n):
        change = np.not_equal if a.dtype == BOOL else np.subtract
        a = apply(change, _part(a, axis, 1, None), _part(a, axis, None, -1))
    return a  # type: ignore[no-any-return]


@implements(np.gradient)
def _gradient(f: Any, *spacings: Any, axis: Any = None) -> Any:
    """`np.gradient` for even spacing, with first-order differences at the edges."""
    f = asarray(f)
    given = range(f.ndim) if axis is None else axis if isinstance(axis, tuple) else (axis,)
    axes = [one_axis(k, f.ndim) for k in given]
    spacings = spacings * len(axes) if len(spacings) == 1 else spacings or (1.0,) * len(axes)
    if any(map(np.ndim, spacings)) or len(set(axes)) < len(axes) or f.dtype == BOOL:
        raise Unsupported("coordinates")
    f, slopes = f if f.dtype.kind in "fc" else f.astype(FLOAT64), []
    for k, step in zip(axes, spacings, strict=True):
        if f.shape[k] < 2:
            raise Unsupported("too few points")
        first = (_part(f, k, 1, 2) - _part(f, k, 0, 1)) / step
        inner = (_part(f, k, 2, None) - _part(f, k, None, -2)) / (2.0 * step)
        last = (_part(f, k, -1, None) - _part(f, k, -2, -1)) / step
        slope = concatenate([first, inner, last], k, dtype=f.dtype)
        slopes.append(arranged(slope.uop, f._cell.device, named_order("K", f.ndim, f)))
    return slopes[0] if len(slopes) == 1 else tuple(slopes)


@implements(np.trapezoid)
def _trapezoid(y: Any, x: Any = None, dx: Any = 1.0, axis: Any = -1) -> Array:
    axis = one_axis(axis, (y := as_array(y)).ndim)
    if x is not None:
        (_,) = (x := arrays(x, y)[0]).shape
        dx = _diff(x)[(..., *[None] * (y.ndim - axis - 1))]
    areas = apply(np.multiply, dx, _part(y, axis, 1, None) + _part(y, axis, None, -1)) / 2.0
    return areas.sum(axis)  # type: ignore[no-any-return]


@implements(np.polyval)
def _polyval(p: Any, x: Any) -> Array:
    p, x = arrays(p, x)
    value = full_like(x, 0)
    # The first product is 0 or NaN. Its gradient would be NaN wherever a power overflows.
    constant = map_elements(detach, (x,), (x.dtype,), device_of((x,)))
    for power in range(len(p)):
        value = value * (x if power else constant) + p[power]
    return value
