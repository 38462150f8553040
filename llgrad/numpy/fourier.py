"""`np.fft` and `scipy.fft`, each with its own dtypes, defaults and memory order."""

import os
from collections.abc import Sequence
from functools import cache, partial
from typing import Any

import numpy as np

from llgrad.ir.dtype import FLOAT16, FLOAT32, FLOAT64, is_complex, is_inexact
from llgrad.ir.uop import UOp
from llgrad.numpy.base import Array, Unsupported, fresh
from llgrad.numpy.dispatch import call, deliver, implements
from llgrad.numpy.layout import named_order
from llgrad.numpy.operands import as_array, device_of, integer, integers, one_axis
from llgrad.numpy.scipy_names import declare
from llgrad.ops import cosine, fourier
from llgrad.ops.axes import Axes
from llgrad.ops.movement import permute

Sizes = Sequence[int] | None

declare("scipy.fft.next_fast_len", "scipy.fft.prev_fast_len")


def _floats(x: Array) -> UOp:
    return x.uop.cast(
        FLOAT32 if x.dtype == FLOAT16 else x.dtype if is_inexact(x.dtype) else FLOAT64
    )


def _transform(
    kind: str, x: Array, s: Sizes, axes: Axes, norm: Any, order: Axes | None = None
) -> Array:
    """A transform of some kind along `axes`. `order` is the result's order in memory."""
    node, device = _floats(x), device_of((x,))
    if order is not None:
        node, axes = permute(node, order), tuple(map(order.index, axes))
    return fresh(fourier.fourier(node, kind, s, axes, norm, device), device, order)


def _one_length(n: Any) -> Sizes:
    if n is not None and integer(n) < 1:
        raise Unsupported("no data points")
    return None if n is None else [integer(n)]


def _axes(x: Array, s: Sizes, axes: Any) -> Axes:
    given = range(-x.ndim if s is None else -len(s), 0) if axes is None else integers(axes)
    return tuple([one_axis(axis, x.ndim) for axis in given])


# NumPy


@cache
def _keeps_order() -> bool:
    """Whether this NumPy's transforms keep their input's memory order.

    Earlier ones give row-major.
    """
    return bool(np.fft.fft(np.ones((2, 2), order="F")).flags.f_contiguous)


def _numpy_nd(
    kind: str, a: Any, s: Any = None, axes: Any = None, norm: Any = None, out: Any = None
) -> Array:
    a = as_array(a)
    if a.dtype == FLOAT16 or (s is not None and axes is None):
        raise Unsupported("float16, or s= without axes=")
    if any(x is not None and not np.iterable(x) for x in (s, axes)):
        raise Unsupported("a number in place of a sequence")
    s = None if s is None else integers(s)
    if out is not None and len(axes := _axes(a, s, axes)) > 1:
        raise Unsupported("out= for several axes")
    order = named_order("K", a.ndim, a) if a._view is not None and _keeps_order() else None
    return deliver(_transform(kind, a, s, _axes(a, s, axes), norm, order), out)


def _numpy_1d(
    kind: str, a: Any, n: Any = None, axis: Any = -1, norm: Any = None, out: Any = None
) -> Array:
    if kind == "hfft" and out is not None:
        raise Unsupported("out=")
    return _numpy_nd(kind, a, _one_length(n), (axis,), norm, out)


def _numpy_2d(
    kind: str, a: Any, s: Any = None, axes: Any = (-2, -1), norm: Any = None, out: Any = None
) -> Array:
    if out is not None:
        raise Unsupported("out=")
    return _numpy_nd(kind, a, s, axes, norm)


for _kind in fourier.KINDS:
    for _suffix, _form in (("", _numpy_1d), ("2", _numpy_2d), ("n", _numpy_nd)):
        if hasattr(np.fft, _kind + _suffix):
            implements(getattr(np.fft, _kind + _suffix))(partial(_form, _kind))


# SciPy. Its functions may overwrite their input, and ours never do.


def _scipy_axes(x: Array, s: Any, axes: Any, workers: Any) -> tuple[Sizes, Axes]:
    s = None if s is None else integers(s)
    axes = _axes(x, s, axes)
    has_workers = workers is None or (integer(workers) and workers >= -(os.cpu_count() or 1))
    if len(set(axes)) < len(axes) or not has_workers:
        raise Unsupported("a repeated axis, or no workers")
    return s, axes


def _scipy_nd(
    kind: str,
    x: Any,
    s: Any = None,
    axes: Any = None,
    norm: Any = None,
    overwrite_x: bool = False,
    workers: Any = None,
) -> Array:
    return _transform(kind, x := as_array(x), *_scipy_axes(x, s, axes, workers), norm)


def _scipy_1d(kind: str, x: Any, n: Any = None, axis: Any = -1, *args: Any, **named: Any) -> Array:
    return _scipy_nd(kind, x, _one_length(n), (axis,), *args, **named)


def _scipy_2d(
    kind: str, x: Any, s: Any = None, axes: Any = (-2, -1), *args: Any, **named: Any
) -> Array:
    return _scipy_nd(kind, x, s, axes, *args, **named)


def _trigonometric_nd(
    name: str,
    x: Any,
    type: Any = 2,
    s: Any = None,
    axes: Any = None,
    norm: Any = None,
    overwrite_x: bool = False,
    workers: Any = None,
    orthogonalize: Any = None,
) -> Array:
    s, axes = _scipy_axes(x := as_array(x), s, axes, workers)
    lengths, is_inverse, is_sine = fourier.lengths_of(x.uop, s, axes), name[0] == "i", "dst" in name
    kind = {1: 1, 2: 2 + is_inverse, 3: 3 - is_inverse, 4: 4}[integer(type)]
    if is_complex(x.dtype) or (kind == 1 and not is_sine and min(lengths) < 2):
        raise Unsupported("complex input, or one point")
    power = fourier.scaling(norm, is_inverse)
    is_orthogonal, node = norm == "ortho" if orthogonalize is None else orthogonalize, _floats(x)
    for length, axis in zip(lengths, axes):
        node = fourier.fitted(node, axis, length)
        node = cosine.trigonometric(node, axis, is_sine, kind, power, bool(is_orthogonal))
    return fresh(node, device_of((x,)))


def _trigonometric_1d(
    name: str, x: Any, type: Any = 2, n: Any = None, axis: Any = -1, *args: Any, **named: Any
) -> Array:
    return _trigonometric_nd(name, x, type, _one_length(n), (axis,), *args, **named)


for _kind in fourier.KINDS:
    for _suffix, _scipys in (("", _scipy_1d), ("2", _scipy_2d), ("n", _scipy_nd)):
        implements(f"scipy.fft.{_kind}{_suffix}")(partial(_scipys, _kind))
for _kind in ("dct", "idct", "dst", "idst"):
    implements(f"scipy.fft.{_kind}")(partial(_trigonometric_1d, _kind))
    implements(f"scipy.fft.{_kind}n")(partial(_trigonometric_nd, _kind))


# Helpers


def _shift(sign: int, x: Any, axes: Any = None) -> Any:
    if not (axes := _axes(x := as_array(x), None, axes)):
        raise Unsupported("no axes")
    return np.roll(x, [sign * (x.shape[axis] // 2) for axis in axes], axes)


implements(np.fft.fftshift, "scipy.fft.fftshift")(partial(_shift, 1))
implements(np.fft.ifftshift, "scipy.fft.ifftshift")(partial(_shift, -1))


def _spacing(n: int, d: Any) -> Any:
    if n < 1 or (not isinstance(d, Array) and d == 0):
        raise Unsupported("no points, or no spacing")
    return 1.0 / (n * d)


@implements(np.fft.fftfreq, "scipy.fft.fftfreq")
def fftfreq(n: Any, d: Any = 1.0, *, device: Any = None) -> Any:
    k = call(np.arange, (n := integer(n),), {"device": device})
    return np.where(k < (n + 1) // 2, k, k - n) * _spacing(n, d)


@implements(np.fft.rfftfreq, "scipy.fft.rfftfreq")
def rfftfreq(n: Any, d: Any = 1.0, *, device: Any = None) -> Any:
    return call(np.arange, (integer(n) // 2 + 1,), {"device": device}) * _spacing(integer(n), d)
