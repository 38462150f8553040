"""Functions that copy elements into a new arrangement."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from llgrad.ir.dtype import BOOL, INT64
from llgrad.ir.uop import UOp, number_of
from llgrad.numpy.base import Array, Unsupported, arranged, fresh, writable
from llgrad.numpy.creation import array, asarray, eye
from llgrad.numpy.dispatch import deliver, implements
from llgrad.numpy.layout import common_order, named_order
from llgrad.numpy.operands import (
    arrays,
    as_array,
    common_dtype,
    constant,
    integer,
    integers,
    one_axis,
    operands,
    supported,
)
from llgrad.numpy.shapes import atleast_1d, atleast_2d, atleast_3d, diagonal, expand_dims, ravel
from llgrad.ops import movement
from llgrad.ops.axes import with_extent
from llgrad.ops.creation import full


def _pieces(sequence: Any) -> list[Array]:
    if not isinstance(sequence, list | tuple | Array | np.ndarray) or not len(sequence):
        raise Unsupported("no sequence of arrays")
    return arrays(*sequence)


@implements(np.concatenate)
def concatenate(sequence: Any, /, axis: Any = 0, out: Any = None, *, dtype: Any = None) -> Array:
    pieces = _pieces(sequence)
    if axis is None:
        if any(isinstance(item, int | float) for item in sequence):
            raise Unsupported("Python numbers")
        pieces, axis = list(map(ravel, pieces)), 0
    if dtype is not None and out is not None:
        raise Unsupported("both out= and dtype=")
    dtype = common_dtype(pieces) if dtype is None else supported(dtype)
    if not all(np.can_cast(kind, dtype, "same_kind") for kind in {a.dtype for a in pieces}):
        raise Unsupported("this cast")
    node = movement.concat([a.uop.cast(dtype) for a in pieces], one_axis(axis, pieces[0].ndim))
    return deliver(arranged(node, pieces[0]._cell.device, common_order(pieces)), out)


@implements(np.stack)
def _stack(arrays: Any, axis: Any = 0, out: Any = None, *, dtype: Any = None) -> Array:
    pieces = _pieces(arrays)
    if len({piece._extents for piece in pieces}) > 1:
        raise Unsupported("shapes that differ")
    return concatenate([expand_dims(a, integer(axis)) for a in pieces], axis, out, dtype=dtype)


def _stacking(raised: Callable[[Array], Array], axis: int) -> Callable[..., Array]:
    def join(tup: Any, *, dtype: Any = None) -> Array:
        pieces = list(map(raised, _pieces(tup)))
        return concatenate(pieces, min(axis, pieces[0].ndim - 1), dtype=dtype)

    return join


implements(np.vstack)(_stacking(atleast_2d, 0))
implements(np.hstack)(_stacking(atleast_1d, 1))
implements(np.dstack)(_stacking(atleast_3d, 2))
implements(np.column_stack)(_stacking(lambda a: a if a.ndim > 1 else atleast_2d(a).T, 1))


def join_items(as_columns: bool, items: Sequence[Any]) -> Array:
    """`np.r_[items]` or `np.c_[items]`, without slices and directives."""
    values, device = operands(items)
    dtype = common_dtype(values)
    pieces = [x if isinstance(x, Array) else fresh(constant(x, dtype), device) for x in values]
    pieces = [x.astype(dtype, copy=False) for x in map(atleast_1d, pieces)]
    if as_columns:
        return concatenate([x if x.ndim > 1 else x[:, None] for x in pieces], -1)
    return concatenate(pieces)


@implements(np.append)
def _append(arr: Any, values: Any, axis: Any = None) -> Array:
    return concatenate(arrays(arr, values), axis)


@implements(np.insert)
def _insert(arr: Any, obj: Any, values: Any, axis: Any = None) -> Array:
    """`np.insert` at one position of a vector."""
    a = as_array(arr)
    if a.ndim != 1 or axis not in (None, 0) or type(obj) is not int or abs(obj) > len(a):
        raise Unsupported("several positions or axes")
    if np.ndim(values) > 1:
        raise Unsupported("a matrix of values")
    new = fresh(full((np.size(values),), 0, a.dtype), a._cell.device)
    new[:] = asarray(values, a.dtype)
    return concatenate([a[:obj], new, a[obj:]])


@implements(np.tile)
def _tile(A: Any, reps: Any) -> Array:
    a, counts = as_array(A), integers(reps)
    if set(counts) <= {1}:
        return array(a, ndmin=len(counts))
    return fresh(movement.tile(a.uop, (1,) * (a.ndim - len(counts)) + counts), a._cell.device)


@implements(np.repeat)
def _repeat(a: Any, repeats: Any, axis: Any = None) -> Array:
    a, axis = (ravel(a), 0) if axis is None else (as_array(a), axis)
    if np.ndim(repeats):
        raise Unsupported("a count for each element")
    node = movement.repeat_each(a.uop, integer(repeats), one_axis(axis, a.ndim))
    return fresh(node, a._cell.device)


@implements(np.roll)
def _roll(a: Any, shift: Any, axis: Any = None) -> Array:
    a = as_array(a)
    if axis is None:
        return _roll(ravel(a), shift, 0).reshape(a.shape)  # type: ignore[no-any-return]
    node, shifts, axes = a.uop, integers(shift), integers(axis)
    for by, along in zip(shifts, axes) if len(shifts) == len(axes) else np.broadcast(shifts, axes):
        node = movement.roll(node, int(by), one_axis(along, a.ndim))
    return arranged(node, a._cell.device, named_order("K", a.ndim, a))


def _mirrored(x: UOp, axis: int, before: int, after: int) -> UOp:
    extent = integer(x.shape[axis])
    if max(before, after) > extent:
        raise Unsupported("padding wider than the array")
    head, tail = (
        movement.narrow(x, axis, 0, before),
        movement.narrow(x, axis, extent - after, after),
    )
    return movement.concat([movement.flip(head, (axis,)), x, movement.flip(tail, (axis,))], axis)


def _pairs(value: Any, rank: int) -> Sequence[Any]:
    """A `pad` argument as a pair (before, after) for each axis."""
    return np.broadcast_to(value, (rank, 2)).tolist()  # type: ignore[no-any-return]


_MODES = {"edge": "replicate", "reflect": "reflect", "wrap": "circular"}


@implements(np.pad)
def _pad(array: Any, pad_width: Any, mode: Any = "constant", **options: Any) -> Array:
    a = as_array(array)
    node, widths = a.uop, [(integer(i), integer(j)) for i, j in _pairs(pad_width, a.ndim)]
    if min(map(min, widths)) < 0 or set(options) - (
        {"constant_values"} if mode == "constant" else set()
    ):
        raise Unsupported("these arguments")
    if mode == "constant":
        fills = _pairs(options.get("constant_values", 0), a.ndim)
        fills = [[number_of(constant(fill, a.dtype)) for fill in pair] for pair in fills]
        if len({repr(fill) for pair in fills for fill in pair}) == 1:
            node = movement.pad(node, widths, fill=fills[0][0])
        else:
            for axis, sides in enumerate(map(zip, widths, fills)):
                head, tail = (full(with_extent(node.shape, axis, n), x, a.dtype) for n, x in sides)
                node = movement.concat([head, node, tail], axis)
    elif mode == "symmetric":
        for axis, pair in enumerate(widths):
            node = _mirrored(node, axis, *pair)
    elif mode in _MODES:
        node = movement.pad(node, widths, _MODES[mode])
    else:
        raise Unsupported(f"mode={mode!r}")
    return arranged(node, a._cell.device, named_order("A", a.ndim, a))


def _triangle(upper: bool) -> Callable[..., Array]:
    def triangle(m: Any, k: Any = 0) -> Array:
        m, k = as_array(m), constant(integer(k), INT64).arg
        return fresh(movement.triangle(m.uop, k, upper), m._cell.device)

    return triangle


implements(np.triu)(_triangle(True))
implements(np.tril)(_triangle(False))


@implements(np.diag)
def _diag(v: Any, k: Any = 0) -> Array:
    v, k = as_array(v), integer(k)
    if v.ndim == 2:
        return diagonal(v, k)
    (length,) = integers(v.shape)
    row = movement.pad(v.uop, [(max(k, 0), max(-k, 0))])
    chosen = eye(length + abs(k), None, k, BOOL, device=v._cell.device).uop
    return fresh(chosen.where(row, 0), v._cell.device)


@implements(np.fill_diagonal)
def _fill_diagonal(a: Any, val: Any) -> None:
    rows, columns = integers(writable(a).shape)
    if np.ndim(val):
        raise Unsupported("several values")
    places = fresh(movement.iota((min(rows, columns),)), a._cell.device)
    a[places, places] = val


@implements(np.rot90)
def _rot90(m: Any, k: Any = 1, axes: Any = (0, 1)) -> Array:
    m, (first, second) = asarray(m), axes
    if one_axis(first, m.ndim) == one_axis(second, m.ndim):
        raise Unsupported("equal axes")
    rotated = m[...]
    for _ in range(integer(k) % 4):
        rotated = np.flip(rotated, second).swapaxes(first, second)
    return rotated  # type: ignore[no-any-return]
