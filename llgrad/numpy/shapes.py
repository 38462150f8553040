"""Functions that give views, where NumPy's do."""

import inspect
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_tuple
from numpy.lib.stride_tricks import sliding_window_view

from llgrad.ir.dtype import is_complex, real_dtype
from llgrad.ir.ops import Op, Shape
from llgrad.ir.shape import MAX_RANK, numel
from llgrad.numpy.base import READ_ONLY, SCALAR, Array, Unsupported, alias, fresh, result
from llgrad.numpy.creation import asarray, duplicate, full_like
from llgrad.numpy.dispatch import implements
from llgrad.numpy.layout import is_contiguous, placement
from llgrad.numpy.operands import (
    arrays,
    as_array,
    extents,
    integer,
    integers,
    one_axis,
    some_axes,
    supported,
)
from llgrad.ops import movement
from llgrad.tensor import view as views
from llgrad.tensor.promotion import DEFAULTS


@implements(np.reshape)
def reshape(a: Any, /, shape: Any, order: Any = "C", *, copy: bool | None = None) -> Array:
    return _reshape(as_array(a), extents(shape), order, copy)


def _reshape(a: Array, shape: Shape, order: Any = "C", copy: bool | None = None) -> Array:
    if order == "F":
        return transpose(_reshape(transpose(a), shape[::-1], "C", copy))
    if order != "C" or len(shape) > MAX_RANK:
        raise Unsupported(f"order={order!r}")
    shape = movement.fill_in_shape(shape, a._extents)
    view = movement.reshape(a._layout(), shape)
    if copy or (a._view is not None and views.layout(view) is None):
        if copy is False or a._role is SCALAR:
            raise Unsupported(f"copy={copy}")
        return _reshape(duplicate(a, a.dtype, "C"), shape)
    return alias(a, view)


@implements(np.ravel)
def ravel(a: Any, order: Any = "C") -> Array:
    return _reshape(a := asarray(a), (numel(a._extents),), order, not is_contiguous(a, order))


def flatten(a: Array, order: Any = "C") -> Array:
    return _reshape(asarray(a), (numel(a._extents),), order, True)


@implements(np.transpose)
def transpose(a: Any, axes: Any = None) -> Array:
    a = as_array(a)
    order = range(a.ndim)[::-1] if axes is None else normalize_axis_tuple(integers(axes), a.ndim)
    return alias(a, movement.permute(a._layout(), tuple(order)))


@implements(np.swapaxes)
def swapaxes(a: Any, axis1: Any, axis2: Any) -> Array:
    order = list(range((a := as_array(a)).ndim))
    first, second = one_axis(axis1, a.ndim), one_axis(axis2, a.ndim)
    order[first], order[second] = second, first
    return transpose(a, order)


@implements(np.matrix_transpose, np.linalg.matrix_transpose)
def matrix_transpose(x: Any, /) -> Array:
    return swapaxes(x, -1, -2)


@implements(np.squeeze)
def squeeze(a: Any, axis: Any = None) -> Array:
    shape = (a := as_array(a)).shape
    axes = [k for k, n in enumerate(shape) if n == 1] if axis is None else some_axes(axis, a.ndim)
    if any(shape[k] != 1 for k in axes):
        raise Unsupported("an axis whose extent isn't 1")
    return alias(a, movement.squeeze(a._layout(), tuple(axes))) if axes else a


@implements(np.expand_dims)
def expand_dims(a: Any, axis: Any) -> Array:
    a, axis = asarray(a), integers(axis)
    new, old = some_axes(axis, rank := a.ndim + len(axis)), iter(a._extents)
    return _reshape(a, tuple([1 if k in new else next(old) for k in range(rank)]))


def _at_least(*keys: Any) -> Callable[..., Any]:
    """Build `atleast_1d` or the like.

    `keys` has the subscript that adds axes, for each rank that is too low.
    """

    def raised(*values: Any) -> Any:
        found = [a[keys[a.ndim]] if a.ndim < len(keys) else a for a in map(asarray, values)]
        return found[0] if len(found) == 1 else tuple(found)

    return raised


atleast_1d = implements(np.atleast_1d)(_at_least(None))
atleast_2d = implements(np.atleast_2d)(_at_least((None, None), None))
atleast_3d = implements(np.atleast_3d)(_at_least((None,) * 3, (None, ..., None), (..., None)))


@implements(np.broadcast_to)
def broadcast_to(array: Any, shape: Any) -> Array:
    a = as_array(array)
    return alias(a, movement.expand(a._layout(), extents(shape)), READ_ONLY)


@implements(np.broadcast_arrays)
def _broadcast_arrays(*args: Any) -> tuple[Array, ...]:
    given = [asarray(a) for a in arrays(*args)]
    shape = np.broadcast_shapes(*[a.shape for a in given])
    return tuple([alias(a, movement.expand(a._layout(), shape)) for a in given])


@implements(sliding_window_view)
def _sliding_window_view(
    x: Any, window_shape: Any, axis: Any = None, *, writeable: bool = False
) -> Array:
    view, sizes = (x := asarray(x))._layout(), integers(window_shape)
    axes = range(x.ndim) if axis is None else [one_axis(k, x.ndim) for k in integers(axis)]
    for along, size in zip(axes, sizes, strict=True):
        view = movement.window(view, along, size)
    return alias(x, view, None if writeable else READ_ONLY)


@implements(np.diagonal)
def diagonal(a: Any, offset: Any = 0, axis1: Any = 0, axis2: Any = 1) -> Array:
    a, offset = as_array(a), integer(offset)
    pair = normalize_axis_tuple((integer(axis1), integer(axis2)), a.ndim)
    a = transpose(a, [*[axis for axis in range(a.ndim) if axis not in pair], *pair])
    a = a[..., max(-offset, 0) :, max(offset, 0) :]
    return alias(a, views.diagonal(a._layout(), a._cell.value, a.dtype), READ_ONLY)


@implements(np.real)
def real(val: Any) -> Array:
    return _part(val, Op.REAL) if is_complex((val := as_array(val)).dtype) else val


def _part(z: Array, op: Op) -> Array:
    if z._role is SCALAR:
        return result(z.uop.real if op is Op.REAL else z.uop.imag, z._cell.device)
    return alias(z, views.part(z._layout(), op, z.dtype))


def view(a: Array, dtype: Any = None) -> Array:
    """`ndarray.view`: with the same dtype, or between a complex dtype and its float."""
    dtype = a.dtype if dtype is None else supported(dtype)
    if dtype == a.dtype:
        return alias(a, a._layout())
    if real_dtype(dtype) != real_dtype(a.dtype) or (a.shape[-1] != 1 and placement(a)[1][-1] != 1):
        raise Unsupported(f"a view of {a.dtype} as {dtype}")
    if views.layout(retyped := views.reinterpreted(a._layout(), dtype)) is None:
        raise Unsupported("pairs at odd places")
    return alias(a, retyped)


@implements(np.imag)
def imag(val: Any) -> Array:
    if is_complex((val := as_array(val)).dtype):
        return _part(val, Op.IMAG)
    zeros = full_like(val, 0)
    zeros._role = SCALAR if val._role is SCALAR else READ_ONLY
    return zeros


def _by_subscripts(function: Any) -> None:
    """Implement a function by NumPy's own code, which uses only subscripts, shapes
    and transposes."""
    plain = inspect.unwrap(function)
    implements(function)(lambda a, *args, **kwargs: plain(asarray(a), *args, **kwargs))


_BY_SUBSCRIPTS = "moveaxis rollaxis flip split array_split hsplit vsplit dsplit unstack"
for _name in _BY_SUBSCRIPTS.split():
    _by_subscripts(getattr(np, _name))


@implements(np.fliplr)
def _fliplr(m: Any) -> Array:
    return as_array(m)[:, ::-1]


@implements(np.flipud)
def _flipud(m: Any) -> Array:
    return as_array(m)[::-1]


@implements(np.take_along_axis)
def _take_along_axis(arr: Any, indices: Any, axis: Any = -1) -> Array:
    arr, indices = arrays(arr, indices)
    arr, axis = (flatten(arr), 0) if axis is None else (arr, one_axis(axis, arr.ndim))
    if indices.ndim != arr.ndim or indices.dtype.kind not in "iu":
        raise Unsupported("these indices")
    key = [fresh(movement.coordinate(arr._extents, k), arr._cell.device) for k in range(arr.ndim)]
    key[axis] = indices
    return arr[tuple(key)]  # type: ignore[no-any-return]


def _asks_only(function: Any, answer: Callable[..., Any]) -> None:
    implements(function)(lambda a, *args, **kwargs: answer(as_array(a), *args, **kwargs))


_asks_only(np.shape, lambda a: a.shape)
_asks_only(np.ndim, lambda a: a.ndim)
_asks_only(np.size, inspect.unwrap(np.size))
_asks_only(np.iscomplexobj, lambda a: is_complex(a.dtype))
_asks_only(np.isrealobj, lambda a: not is_complex(a.dtype))


def _kind(value: Any) -> Any:
    """A substitute for a value that promotes in the same way, and needs nothing computed."""
    if isinstance(value, Array):
        return value.dtype
    return value.__class__() if type(value) in DEFAULTS else value


def _dtypes_for_arrays(function: Any) -> None:
    implements(function)(lambda *args, **kwargs: function(*map(_kind, args), **kwargs))


for _function in (np.result_type, np.can_cast, np.finfo, np.iinfo):
    _dtypes_for_arrays(_function)
